//! Seeing one attempt through on the broker: into its inbox, and back out of its slot.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::Leader;
use crate::bus::persist;
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Body, Cancel, Fault, Frame, LEADER, code};
use crate::run::{Dispatch, Input, RunStatus};

/// Boxed, since the channel of every run sets room aside for 32.
pub(super) type Inputs = mpsc::UnboundedSender<Box<Input>>;

pub(super) struct Attempt {
    pub leader: Arc<Leader>,
    pub dispatch: Dispatch,
    pub inputs: Inputs,
}

impl Leader {
    pub(super) async fn returned(&self, task: usize, frame: &Frame) -> Result<Input> {
        let outcome = Box::new(persist("load a result", || self.bus.outcome(frame)).await?);
        Ok(Input::Returned { task, attempt: frame.address.attempt, outcome, message_id: frame.message_id.clone() })
    }
}

impl Attempt {
    /// `inherited` says that an earlier owner may have dispatched the attempt already.
    pub async fn see_through(mut self, trace: Option<String>, inherited: bool) {
        let returned = self.await_result(trace.as_deref(), inherited).await;
        self.conclude(returned);
    }

    /// Ends the attempt by winning its slot, so that a cancel cannot race a success.
    pub async fn abort(self, cancel: Cancel) {
        let (leader, Dispatch { task, to, address, body, .. }) = (&self.leader, &self.dispatch);
        let aborted = async {
            let winner =
                persist("cancel a task", || leader.bus.fill_slot(to, address, Body::Cancel(cancel.clone()))).await?;
            match &winner.body {
                Body::Cancel(_) if body.target.is_some() => {
                    leader.control(&address.root, &address.task, winner.body.clone()).await?
                }
                Body::Cancel(_) if to != LEADER => {
                    leader.bus.tell_agent(to, address, winner.body.clone()).await;
                    if let Some(message) = self.message_in_inbox().await? {
                        leader.bus.withdraw(message).await;
                    }
                }
                _ => {}
            }
            leader.returned(*task, &winner).await
        };
        self.conclude(aborted.await);
    }

    pub fn conclude(&self, returned: Result<Input>) {
        self.tell(returned.unwrap_or_else(|error| Input::Fail(Fault::permanent(code::REFUSED, error.to_string()))));
    }

    /// The result usually reaches the owner as a notification, which ends this. Polling is for when it does not.
    async fn await_result(&mut self, trace: Option<&str>, inherited: bool) -> Result<Input> {
        let (leader, nested) = (self.leader.clone(), self.dispatch.to == LEADER);
        let (bus, tick) = (&leader.bus, leader.bus.limits.heartbeat.0);
        // Nothing announces that a nested run has parked, so those are looked at sooner and more often.
        let (mut pause, longest) = if nested { (tick / 10, tick * 5) } else { (tick * 2, tick * 30) };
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
                self.stalled(self.missing_replica());
            }
            tokio::select! {
                () = sleep(due.saturating_duration_since(Instant::now()).min(tick).max(Duration::from_millis(1))) => {}
                () = restored => due = Instant::now(),
            }
        }
    }

    /// The slot is read after the inbox: a replica stores its result before it acknowledges, so a task that is in
    /// neither, in that order, is really gone.
    async fn look(&mut self, trace: Option<&str>) -> Result<Option<Input>> {
        let (leader, Dispatch { task, to, address, .. }) = (self.leader.clone(), self.dispatch.clone());
        let mut somewhere = self.message_in_inbox().await?.is_some()
            || leader.fleet.any(&to, |replica| replica.held.contains(&address.key()));
        if let Some(frame) = persist("read a slot", || leader.bus.read_slot(&to, &address)).await? {
            return leader.returned(task, &frame).await.map(Some);
        }
        if to == LEADER
            && let Some(listing) =
                persist("read the index", || leader.bus.listing(&address.root, &address.task)).await?
        {
            somewhere = true;
            if listing.status == RunStatus::Waiting {
                self.tell(Input::Blocked { task, attempt: address.attempt });
            }
        }
        if !somewhere {
            self.publish(trace).await?;
        }
        Ok(None)
    }

    async fn message_in_inbox(&self) -> Result<Option<u64>> {
        let Some(message) = self.dispatch.message else { return Ok(None) };
        let queued = persist("read an inbox", || self.leader.bus.queued(message)).await?;
        Ok(queued
            .filter(|queued| queued.frame.as_ref().is_ok_and(|frame| frame.address == self.dispatch.address))
            .map(|_| message))
    }

    async fn publish(&mut self, trace: Option<&str>) -> Result<()> {
        let (bus, Dispatch { task, to, lane, address, body, message }) = (&self.leader.bus, &self.dispatch);
        // Once a message is known to be gone, its id would only make the broker drop the new one.
        let once = message.is_none().then(|| address.key());
        let message = persist("dispatch a task", || async {
            bus.open_lane(to, lane).await?;
            let sent = bus.send(to, lane, address, Body::Task(Box::new(body.clone())), trace, once.as_deref()).await;
            sent.inspect_err(|error| {
                if error.kind() == ErrorKind::InboxFull {
                    self.stalled(Some(format!("the inbox of `{to}` is full")));
                }
            })
        });
        let (task, attempt, message) = (*task, address.attempt, message.await?);
        self.dispatch.message = Some(message);
        self.tell(Input::Queued { task, attempt, message });
        Ok(())
    }

    fn missing_replica(&self) -> Option<String> {
        let Dispatch { to, lane, body, .. } = &self.dispatch;
        let fleet = &self.leader.fleet;
        if fleet
            .any(to, |replica| Lane::served_with(replica.accepts.iter().map(|offer| &offer.contract)).contains(lane))
        {
            return None;
        }
        Some(match &body.contract {
            Some(contract) if fleet.any(to, |_| true) => format!("no live replica of `{to}` takes {contract}"),
            _ => format!("`{to}` has no live replica"),
        })
    }

    fn stalled(&self, reason: Option<String>) {
        self.tell(Input::Stalled { task: self.dispatch.task, attempt: self.dispatch.address.attempt, reason });
    }

    /// The owner may have let the run go; the next one finds everything in the store.
    pub fn tell(&self, input: Input) {
        let _ = self.inputs.send(Box::new(input));
    }
}
