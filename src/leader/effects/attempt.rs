//! Seeing one attempt through on the broker: into its inbox, and back out of its slot.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::bus::{Signal, retry_forever};
use crate::error::{ErrorKind, Result};
use crate::leader::Leader;
use crate::leader::owner::{Mailbox, Note};
use crate::protocol::{Body, Cancel, Frame, LEADER, TaskError, code};
use crate::run::{Dispatch, Input, RunStatus};

/// How an effect tells its owner what it has found.
#[derive(Clone)]
pub(super) struct Reporter {
    pub mailbox: Mailbox,
    pub effect: u64,
    /// Has the effect look at the store now, and not at its next poll.
    pub look_now: Arc<Notify>,
}

impl Reporter {
    /// The owner may have let the run go; the next one finds everything in the store.
    pub fn tell(&self, input: Input) {
        let _ = self.mailbox.send(Box::new(Note::Input(self.effect, input)));
    }
}

pub(crate) struct Attempt {
    pub leader: Arc<Leader>,
    pub dispatch: Dispatch,
    reporter: Reporter,
    /// Why the task left its inbox without a result, the last time that it was looked for.
    refused: Option<String>,
    /// Why nobody takes a task of its nested run, likewise.
    child_stalled: Option<String>,
}

impl Leader {
    pub(crate) async fn returned(&self, task: usize, frame: &Frame) -> Result<Input> {
        let outcome = Box::new(retry_forever("load a result", || self.bus.results().outcome(frame)).await?);
        Ok(Input::Returned { task, attempt: frame.address.attempt, outcome, message_id: frame.message_id.clone() })
    }
}

impl Attempt {
    pub fn new(leader: &Arc<Leader>, dispatch: Dispatch, reporter: Reporter) -> Self {
        Self { leader: leader.clone(), dispatch, reporter, refused: None, child_stalled: None }
    }

    /// `inherited` says that an earlier owner may have dispatched the attempt already.
    pub async fn see_through(mut self, trace: Option<String>, inherited: bool) {
        let returned = self.await_result(trace.as_deref(), inherited).await;
        self.conclude(returned);
    }

    /// Ends the attempt by winning its slot, so that a cancel cannot race a success.
    pub async fn abort(self, cancel: Cancel) {
        let (leader, Dispatch { task, to, address, body, .. }) = (&self.leader, &self.dispatch);
        let aborted = async {
            let winner = retry_forever("cancel a task", || {
                leader.bus.results().create(to, address, Body::Cancel(cancel.clone()))
            })
            .await?;
            match &winner.body {
                Body::Cancel(cancel) if body.target.is_some() => {
                    leader.signal(&address.root, &address.task, Signal::Cancel(cancel.clone())).await?
                }
                Body::Cancel(_) if to != LEADER => {
                    leader.bus.live().send_to_agent(to, address, winner.body.clone()).await;
                    if let Some(message) = self.message_in_inbox().await? {
                        leader.bus.inboxes().withdraw(message).await;
                    }
                }
                _ => {}
            }
            leader.returned(*task, &winner).await
        };
        self.conclude(aborted.await);
    }

    pub fn conclude(&self, returned: Result<Input>) {
        self.tell(returned.unwrap_or_else(|error| Input::Fail(TaskError::permanent(code::REFUSED, error.to_string()))));
    }

    /// The result usually reaches the owner as a notification, which ends this. Polling is for when it does not.
    async fn await_result(&mut self, trace: Option<&str>, inherited: bool) -> Result<Input> {
        let (leader, nested) = (self.leader.clone(), self.dispatch.to == LEADER);
        let (bus, tick) = (&leader.bus, leader.bus.limits.heartbeat.0);
        let (mut pause, longest) = (tick * 2, tick * 30);
        let mut was_stalled = true;
        let (began, mut due) = (Instant::now(), Instant::now());
        if !inherited {
            Box::pin(self.publish(trace)).await?;
            due += pause;
        }
        loop {
            let restored = bus.restored();
            if due <= Instant::now() {
                if let Some(returned) = Box::pin(self.look(trace)).await? {
                    return Ok(returned);
                }
                pause = (pause * 2).min(longest);
                due = Instant::now() + pause;
            }
            if !nested && began.elapsed() >= tick * 2 {
                let Dispatch { to, lane, body, .. } = &self.dispatch;
                self.stalled(self.refused.clone().or_else(|| leader.why_untaken(to, lane, body.contract.as_ref())));
            }
            if nested && (self.child_stalled.is_some() || was_stalled) {
                was_stalled = self.child_stalled.is_some();
                self.stalled(self.child_stalled.clone());
            }
            tokio::select! {
                () = sleep(due.saturating_duration_since(Instant::now()).min(tick).max(Duration::from_millis(1))) => {}
                () = restored => due = Instant::now(),
                () = self.reporter.look_now.notified() => due = Instant::now(),
            }
        }
    }

    /// The slot is read after the inbox: a replica stores its result before it acknowledges, so a task that is in
    /// neither, in that order, is really gone.
    async fn look(&mut self, trace: Option<&str>) -> Result<Option<Input>> {
        let (leader, Dispatch { task, to, address, .. }) = (self.leader.clone(), self.dispatch.clone());
        let mut somewhere = self.message_in_inbox().await?.is_some()
            || leader.fleet.any(&to, |replica| replica.held.contains(&address.key()));
        if let Some(frame) = retry_forever("read a slot", || leader.bus.results().get(&to, &address)).await? {
            return leader.returned(task, &frame).await.map(Some);
        }
        if to == LEADER
            && let Some(listing) =
                retry_forever("read the index", || leader.bus.index().get(&address.root, &address.task)).await?
        {
            // While it is pending, its TASK has moved to the queue of its target.
            somewhere |= match listing.message {
                Some(message) => retry_forever("read an inbox", || leader.bus.inboxes().get(message)).await?.is_some(),
                None => true,
            };
            match listing.status {
                RunStatus::Waiting => self.tell(Input::Blocked { task, attempt: address.attempt }),
                _ => self.child_stalled = listing.stalled,
            }
        }
        self.refused = match self.dispatch.message.filter(|_| !somewhere && to != LEADER) {
            Some(message) => self.why_refused(message).await,
            None => None,
        };
        if !somewhere {
            self.publish(trace).await?;
        }
        Ok(None)
    }

    async fn message_in_inbox(&self) -> Result<Option<u64>> {
        let Some(message) = self.dispatch.message else { return Ok(None) };
        let queued = retry_forever("read an inbox", || self.leader.bus.inboxes().get(message)).await?;
        Ok(queued
            .filter(|queued| queued.frame.as_ref().is_ok_and(|frame| frame.address == self.dispatch.address))
            .map(|_| message))
    }

    async fn publish(&mut self, trace: Option<&str>) -> Result<()> {
        let (bus, Dispatch { task, to, lane, address, body, message }) = (&self.leader.bus, &self.dispatch);
        // Once a message is known to be gone, its id would only make the broker drop the new one.
        let once = message.is_none().then(|| address.key());
        let began = Instant::now();
        let message = retry_forever("dispatch a task", || async {
            let sent = async {
                bus.lanes().open(to, lane).await?;
                bus.inboxes().send(to, lane, address, Body::Task(Box::new(body.clone())), trace, once.as_deref()).await
            };
            sent.await.inspect_err(|error| match error.kind() {
                ErrorKind::InboxFull => self.stalled(Some(format!("the inbox of `{to}` is full"))),
                _ if bus.link().up && began.max(bus.link().since).elapsed() > bus.limits.heartbeat.0 * 2 => {
                    let why = bus.problem().unwrap_or_else(|| error.message().to_owned());
                    self.stalled(Some(format!("the task cannot be sent to `{to}`: {why}")));
                }
                _ => {}
            })
        });
        let (task, attempt, message) = (*task, address.attempt, message.await?);
        self.dispatch.message = Some(message);
        self.tell(Input::Queued { task, attempt, message });
        Ok(())
    }

    /// Why a task that was in its inbox has left it with no result that can be believed.
    async fn why_refused(&self, message: u64) -> Option<String> {
        let (bus, Dispatch { to, address, .. }) = (&self.leader.bus, &self.dispatch);
        if let Ok(Some(letter)) = bus.dead_letters().refusal_in_inbox(to, Some(message)).await {
            return Some(format!(
                "`{to}` has refused the task ({}): {}",
                letter.cause,
                crate::text::clip(&letter.detail, 600)
            ));
        }
        let refusal = bus.results().refusal_in_slot(to, address).await.ok()??;
        Some(format!("the leader has refused the result of `{to}` ({}): {}", refusal.cause, refusal.detail))
    }

    fn stalled(&self, reason: Option<String>) {
        self.tell(Input::Stalled { task: self.dispatch.task, attempt: self.dispatch.address.attempt, reason });
    }

    pub fn tell(&self, input: Input) {
        self.reporter.tell(input);
    }
}
