//! The live frames that an owner receives about its run: results, ACKs and progress from agents, and announcements
//! from other leaders. A lost frame cannot strand the run, because effects also poll the store.

use std::time::Duration;

use tokio::time::Instant;

use super::Owner;
use super::mailbox::Batch;
use crate::bus::Notification;
use crate::error::Result;
use crate::leader::Leader;
use crate::protocol::{Ack, Address, Body, LEADER, Progress, Timestamp};
use crate::run::{Effect, Input};
use crate::text::clip;

/// How long a new owner waits for its own announcement before it relays progress anyway.
const ANNOUNCEMENT_TIMEOUT: Duration = Duration::from_secs(1);

/// Keeps two owners from relaying the same progress to clients.
///
/// Relaying is the one thing that an owner does without the log, so a failed append cannot stop it. Instead, a new
/// owner announces its claim among the agents' frames: the old owner relays what comes before the announcement, and
/// the new one what comes after. In case the announcement is lost, an owner that relays also checks the log regularly.
pub(super) struct RelayFence {
    /// Nothing is relayed before this time. It is cleared when the owner receives its own announcement.
    closed_until: Option<Instant>,
    log_checked_at: Instant,
    /// The time of the latest reconnect, as of the last check of the log.
    reconnected_at: Option<Timestamp>,
}

impl RelayFence {
    pub fn new(leader: &Leader) -> Self {
        Self { closed_until: None, log_checked_at: Instant::now(), reconnected_at: leader.bus.link().restored_at }
    }
}

impl Owner {
    /// Tells the previous owner to stop relaying. See [`RelayFence`].
    pub(super) async fn announce_claim(&mut self) {
        self.relay_fence.closed_until = Some(Instant::now() + ANNOUNCEMENT_TIMEOUT);
        let ack = Ack { replica: self.leader.replica.id.clone(), extensions: 0 };
        self.leader.bus.live().send_to_leader(&self.address(), Body::Ack(ack)).await;
    }

    pub(super) async fn handle_notification(&mut self, notification: Notification, batch: &mut Batch) -> Result<()> {
        let Notification::Frame(frame) = notification else { return Ok(()) };
        if let Body::Ack(ack) = &frame.body
            && frame.from == LEADER
        {
            return self.handle_leader_ack(&frame.address, ack, batch).await;
        }
        // A frame counts only if it is from the agent that was given the task, or is a CANCEL to that agent.
        let agent = if matches!(frame.body, Body::Cancel(_)) { &frame.to } else { &frame.from };
        let Some(task) = self.run.in_flight(&frame.address).filter(|task| self.run.result_sender(*task) == agent)
        else {
            return Ok(());
        };
        let attempt = frame.address.attempt;
        match &frame.body {
            Body::Ack(ack) => {
                let replica = clip(&ack.replica, 200);
                batch.inputs.push(Input::Acked { task, attempt, replica, extensions: ack.extensions });
            }
            Body::Operations(operations) => {
                Box::pin(self.handle_operations(task, &frame.address, operations.clone(), batch)).await?;
            }
            Body::Result(_) => batch.inputs.push(self.leader.load_result(task, &frame).await?),
            Body::Progress(progress) if progress.chunk.is_some() && self.run.keeps_agents_quiet() => {}
            Body::Progress(progress) if self.may_relay(batch).await? => {
                let progress =
                    Progress { step: Some(self.run.step_of(task).to_owned()), wake: None, ..progress.clone() };
                self.leader.bus.live().send_to_watchers(&frame.address, progress).await;
            }
            // Another owner has put the CANCEL in the slot. This owner's append of it will fail, and so stop it.
            Body::Cancel(_) if !self.effects.contains_key(&Effect::CancelAttempt { task, attempt }) => {
                batch.inputs.push(self.leader.load_result(task, &frame).await?);
            }
            // This includes a CANCEL from this owner's own `Effect::CancelAttempt`, which reports the CANCEL once it
            // has also told the agent.
            _ => {}
        }
        Ok(())
    }

    /// A leader sends an ACK to say that a nested run has parked, or to announce a claim.
    async fn handle_leader_ack(&mut self, address: &Address, ack: &Ack, batch: &mut Batch) -> Result<()> {
        match self.run.in_flight(address) {
            // The task's nested run has parked.
            Some(task) => {
                if let Some(running) = self.effects.get(&Effect::SendTask { task, attempt: address.attempt }) {
                    running.poll_now();
                }
            }
            // The ACK is about a nested run that this run no longer waits for.
            None if address.task != address.run => {}
            None if ack.replica == self.leader.replica.id => self.relay_fence.closed_until = None,
            None => batch.is_superseded |= !self.is_still_owner().await?,
        }
        Ok(())
    }

    async fn may_relay(&mut self, batch: &mut Batch) -> Result<bool> {
        let reconnected_at = self.leader.bus.link().restored_at;
        let is_check_due = self.relay_fence.log_checked_at.elapsed() > self.leader.bus.limits.lease.0 / 2
            || self.relay_fence.reconnected_at != reconnected_at;
        if !batch.is_superseded && is_check_due {
            batch.is_superseded = !self.is_still_owner().await?;
            self.relay_fence.log_checked_at = Instant::now();
            self.relay_fence.reconnected_at = reconnected_at;
        }
        Ok(!batch.is_superseded && self.relay_fence.closed_until.is_none_or(|until| until <= Instant::now()))
    }
}
