//! The effects that send an attempt to an agent's inbox and wait for its result, and that cancel it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryFutureExt;
use tokio::time::{Instant, sleep};

use super::Reporter;
use crate::bus::{ControlNotice, retry_forever};
use crate::error::{Error, ErrorKind, Result};
use crate::leader::Leader;
use crate::leader::priority::StrandedCheck;
use crate::protocol::{Address, Body, Cancel, Frame, LEADER, TaskBody, TaskError, code};
use crate::run::{Dispatch, Input, RunStatus};
use crate::text::clip;

/// An owner that is slower than this may have lost the run to one that has sent the task long since.
const FIRST_SEND_WITHIN: Duration = Duration::from_secs(1);

/// Performs one effect on one attempt. Each `…_and_report` method is an effect, and ends by reporting the attempt's
/// result to the owner.
pub(super) struct AttemptDriver {
    pub leader: Arc<Leader>,
    pub dispatch: Dispatch,
    reporter: Reporter,
    /// Why the task had left its inbox without a result, as of the last poll.
    refusal_reason: Option<String>,
    /// Why no replica takes a task of the attempt's nested run, as of the last poll.
    child_stall_reason: Option<String>,
}

impl Leader {
    /// Turns the frame in a result slot into the input that ends its attempt.
    pub(in crate::leader) async fn load_result(&self, task: usize, frame: &Frame) -> Result<Input> {
        let outcome = Box::new(retry_forever("load a result", || self.bus.results().outcome(frame)).await?);
        Ok(Input::Returned { task, attempt: frame.address.attempt, outcome, message_id: frame.message_id.clone() })
    }

    /// The input that cancels a nested run, if its parent has put a CANCEL into this slot.
    pub(in crate::leader) async fn cancel_in_slot(&self, slot: &Address) -> Result<Option<Input>> {
        Ok(match retry_forever("read a slot", || self.bus.results().get(LEADER, slot)).await? {
            Some(Frame { body: Body::Cancel(cancel), .. }) => Some(Input::Cancel { reason: cancel.reason }),
            _ => None,
        })
    }
}

impl AttemptDriver {
    pub fn new(leader: Arc<Leader>, dispatch: Dispatch, reporter: Reporter) -> Self {
        Self { leader, dispatch, reporter, refusal_reason: None, child_stall_reason: None }
    }

    /// Sends the task and waits for its result. `assigned_at` is when this owner decided on it. Without that, an
    /// earlier effect or owner may have sent the task already, so it is looked for first.
    pub async fn dispatch_and_report(mut self, trace: Option<String>, assigned_at: Option<Instant>) {
        let result = self.send_and_poll(trace.as_deref(), assigned_at).await;
        self.report_result(result);
    }

    /// Ends the attempt by writing a CANCEL to its result slot. The slot keeps only its first frame, so a cancel cannot
    /// race a success. Whichever frame has won is reported. If the attempt `is_under_key`, that waits until it has
    /// stopped, so that the next run of the key does not overlap it.
    pub async fn abort_and_report(self, cancel: Cancel, is_under_key: bool) {
        let result = self.abort(&cancel, is_under_key).await;
        self.report_result(result);
    }

    /// Asks a nested run to stop, and leaves its result slot free for the result that it gives after its undo.
    pub async fn stop_and_report(self, cancel: Cancel) {
        let Dispatch { task, address, .. } = &self.dispatch;
        let slot = address.stop_slot();
        let stop = async {
            let write = || self.leader.bus.results().create(LEADER, &slot, Body::Cancel(cancel.clone()));
            retry_forever("cancel a nested run", write).await?;
            self.leader
                .send_or_store_notice(&address.root, &address.task, ControlNotice::Cancel(cancel.clone()))
                .await?;
            Ok(Input::StopSent { task: *task })
        };
        self.report_result(stop.await);
    }

    async fn abort(&self, cancel: &Cancel, is_under_key: bool) -> Result<Input> {
        let leader = &self.leader;
        let Dispatch { task, to, address, body, .. } = &self.dispatch;
        let winner =
            retry_forever("cancel a task", || leader.bus.results().create(to, address, Body::Cancel(cancel.clone())))
                .await?;
        match &winner.body {
            // A task that has a target is a nested run.
            Body::Cancel(cancel) if body.target.is_some() => {
                leader.send_or_store_notice(&address.root, &address.task, ControlNotice::Cancel(cancel.clone())).await?
            }
            Body::Cancel(_) if to != LEADER => {
                leader.bus.live().send_to_agent(to, address, winner.body.clone()).await;
                if let Some(message) = self.find_in_inbox().await? {
                    leader.bus.inboxes().withdraw(message).await;
                }
                if is_under_key {
                    self.wait_until_stopped(&winner.body).await;
                }
            }
            // Either a result has won, or the attempt is a call to a team's model, which has no agent to tell.
            _ => {}
        }
        leader.load_result(*task, &winner).await
    }

    /// The CANCEL is not stored on its way to the agent, so it is sent again for as long as the wait lasts.
    async fn wait_until_stopped(&self, cancel: &Body) {
        let Dispatch { to, address, .. } = &self.dispatch;
        let cancelled_at = Instant::now();
        while self.leader.may_still_hold(to, &address.key(), cancelled_at) {
            sleep(self.leader.bus.limits.heartbeat.0 / 4).await;
            self.leader.bus.live().send_to_agent(to, address, cancel.clone()).await;
        }
    }

    /// The result usually reaches the owner as a notification, and the owner then stops this effect. Polling is for
    /// when the notification is lost, and for finding out why a task is not being worked on.
    async fn send_and_poll(&mut self, trace: Option<&str>, assigned_at: Option<Instant>) -> Result<Input> {
        let leader = self.leader.clone();
        let is_nested_run = self.dispatch.to == LEADER;
        let heartbeat = leader.bus.limits.heartbeat.0;
        let mut poll_interval = heartbeat * 2;
        let max_poll_interval = heartbeat * 30;
        // This starts as true, so that a stall which an earlier owner has logged is cleared.
        let mut child_was_stalled = true;
        let started_at = Instant::now();
        let mut poll_at = Instant::now();
        let mut stranded_check = StrandedCheck::default();
        if assigned_at.is_some() {
            Box::pin(self.send_task(trace, assigned_at)).await?;
            poll_at += poll_interval;
        }
        loop {
            let reconnected = leader.bus.restored();
            let is_withdrawn = !is_nested_run && stranded_check.withdraw_if_stranded(&leader, &self.dispatch).await?;
            if is_withdrawn || poll_at <= Instant::now() {
                if let Some(result) = Box::pin(self.poll_once(trace)).await? {
                    return Ok(result);
                }
                poll_interval = (poll_interval * 2).min(max_poll_interval);
                poll_at = Instant::now() + poll_interval;
            }
            if !is_nested_run && started_at.elapsed() >= heartbeat * 2 {
                let Dispatch { to, lane, address, body, .. } = &self.dispatch;
                let why_unserved = || leader.why_unserved(to, lane, body.contract.as_ref());
                let why_delayed = || leader.why_delayed(to, &address.key());
                self.report_stall(self.refusal_reason.clone().or_else(why_unserved).or_else(why_delayed));
            }
            if is_nested_run && (self.child_stall_reason.is_some() || child_was_stalled) {
                child_was_stalled = self.child_stall_reason.is_some();
                self.report_stall(self.child_stall_reason.clone());
            }
            let pause = poll_at.saturating_duration_since(Instant::now()).min(heartbeat).max(Duration::from_millis(1));
            tokio::select! {
                () = sleep(pause) => {}
                () = reconnected => poll_at = Instant::now(),
                () = self.reporter.poll_requested.notified() => poll_at = Instant::now(),
            }
        }
    }

    /// Returns the result if there is one, and otherwise sends the task again if it has been lost.
    ///
    /// The inbox must be read before the result slot. A replica stores its result before it acknowledges the task, so
    /// only in that order is a task that is in neither really gone.
    async fn poll_once(&mut self, trace: Option<&str>) -> Result<Option<Input>> {
        let leader = self.leader.clone();
        let Dispatch { task, to, address, .. } = self.dispatch.clone();
        let mut task_exists = self.find_in_inbox().await?.is_some()
            || leader.fleet.any(&to, |replica| replica.held.contains(&address.key()));
        if let Some(frame) = retry_forever("read a slot", || leader.bus.results().get(&to, &address)).await? {
            return leader.load_result(task, &frame).await.map(Some);
        }
        if to == LEADER
            && let Some(child) =
                retry_forever("read the index", || leader.bus.index().get(&address.root, &address.task)).await?
        {
            // The index names a message while the nested run is pending: its TASK, moved to the queue of its target.
            task_exists |= match child.message {
                Some(message) => retry_forever("read an inbox", || leader.bus.inboxes().get(message)).await?.is_some(),
                None => true,
            };
            if child.status == RunStatus::Waiting || child.suspended {
                self.report(Input::Blocked { task, attempt: address.attempt, suspended: child.suspended });
            } else {
                self.child_stall_reason = child.stalled;
            }
        }
        self.refusal_reason = match self.dispatch.message {
            Some(message) if !task_exists && to != LEADER => self.find_refusal_reason(message).await,
            _ => None,
        };
        if !task_exists {
            self.send_task(trace, None).await?;
        }
        Ok(None)
    }

    /// The sequence of the attempt's TASK, if it is still in the inbox.
    async fn find_in_inbox(&self) -> Result<Option<u64>> {
        let Some(message) = self.dispatch.message else { return Ok(None) };
        let queued = retry_forever("read an inbox", || self.leader.bus.inboxes().get(message)).await?;
        let is_this_attempt =
            queued.is_some_and(|queued| queued.frame.is_ok_and(|frame| frame.address == self.dispatch.address));
        Ok(is_this_attempt.then_some(message))
    }

    async fn send_task(&mut self, trace: Option<&str>, mut assigned_at: Option<Instant>) -> Result<()> {
        let bus = &self.leader.bus;
        let Dispatch { task, to, address, body, message: earlier_message, .. } = &self.dispatch;
        // Only the first send has an id for deduplication. Once a message is known to be gone, the same id would make
        // the broker drop its replacement.
        let dedup_id = earlier_message.is_none().then(|| address.key());
        let started_at = Instant::now();
        let (this, dedup_id) = (&*self, dedup_id.as_deref());
        let message = retry_forever("dispatch a task", || {
            // A try that has failed may have been stored.
            let assigned_at = assigned_at.take();
            let send = async move {
                let lane = &this.leader.lane_for(&this.dispatch);
                bus.lanes().open(to, lane).await?;
                let first_send = to != LEADER && assigned_at.is_some_and(|at| at.elapsed() < FIRST_SEND_WITHIN);
                let body = Body::Task(Box::new(TaskBody { first_send, ..body.clone() }));
                bus.inboxes().send(to, lane, address, body, trace, dedup_id).await
            };
            send.inspect_err(|error| this.report_send_error(error, started_at))
        })
        .await?;
        let queued = Input::Queued { task: *task, attempt: address.attempt, message };
        self.dispatch.message = Some(message);
        self.report(queued);
        Ok(())
    }

    /// Reports the task as stalled if the inbox is full, or if sends keep failing although the broker is connected.
    fn report_send_error(&self, error: &Error, started_at: Instant) {
        let bus = &self.leader.bus;
        let to = &self.dispatch.to;
        if error.kind() == ErrorKind::InboxFull {
            self.report_stall(Some(format!("the inbox of `{to}` is full")));
        } else if bus.link().up && started_at.max(bus.link().since).elapsed() > bus.limits.heartbeat.0 * 2 {
            let why = bus.problem().unwrap_or_else(|| error.message().to_owned());
            self.report_stall(Some(format!("the task cannot be sent to `{to}`: {why}")));
        }
    }

    /// Why a task has left its inbox without a valid result: the agent has refused the task, or the leader the result.
    async fn find_refusal_reason(&self, message: u64) -> Option<String> {
        let bus = &self.leader.bus;
        let Dispatch { to, address, .. } = &self.dispatch;
        if let Ok(Some(letter)) = bus.dead_letters().refusal_in_inbox(to, Some(message)).await {
            return Some(format!("`{to}` has refused the task ({}): {}", letter.cause, clip(&letter.detail, 600)));
        }
        let Ok(Some(refusal)) = bus.results().refusal_in_slot(to, address).await else { return None };
        Some(format!("the leader has refused the result of `{to}` ({}): {}", refusal.cause, refusal.detail))
    }

    /// Reports why the task is not being worked on. `None` says that it is not stalled.
    pub fn report_stall(&self, reason: Option<String>) {
        self.report(Input::Stalled { task: self.dispatch.task, attempt: self.dispatch.address.attempt, reason });
    }

    /// An error here is one that no retry can fix, so it fails the run.
    pub fn report_result(&self, result: Result<Input>) {
        self.report(result.unwrap_or_else(|error| Input::Fail(TaskError::permanent(code::REFUSED, error.to_string()))));
    }

    pub fn report(&self, input: Input) {
        self.reporter.report(input);
    }
}
