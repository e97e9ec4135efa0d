//! How an owner gives a run up: because the run has finished or parked, or because another replica has claimed it.

use std::time::Duration;

use super::Owner;
use crate::bus::{Alarm, Appended, ControlNotice, DueTicket, IndexRecord, Resume, TicketHolder, retry_forever};
use crate::error::Result;
use crate::leader::admission::RunPermit;
use crate::leader::replay::{LogContents, Replayed, RunKey};
use crate::leader::telemetry::spans;
use crate::protocol::{Ack, Body, LEADER, Timestamp};
use crate::replica::AckAction;
use crate::run::{ParkedFor, RunStatus};
use crate::text::printable;

/// A run that waits for a replica or a key is woken at least this often, in case the wake-up that it waits for was
/// lost.
const FALLBACK_WAKE_INTERVAL: Duration = Duration::from_secs(3600);

impl Owner {
    /// A client finds a nested run only by its index record, so that must be there before a wait of the run is listed.
    /// A run that has been parked has one. An owner that has been superseded learns of it again at its next append.
    pub(in crate::leader) async fn make_findable(&self) -> Result<()> {
        if self.run.start.parent.is_some() && !self.was_seen_parked {
            self.update_index().await?;
        }
        Ok(())
    }

    /// Writes the run's status to the index. A parent that has seen this run parked may have parked too, so the parent
    /// is woken if the status may matter to it.
    ///
    /// [`Appended::Superseded`] means that the broker has lost entries of the log, and this owner must stop.
    pub(super) async fn update_index(&self) -> Result<Appended> {
        let run = &self.run;
        let start = &run.start;
        let status = run.status();
        let record = IndexRecord::of(run, self.log.first, self.log.last);
        let is_lost = retry_forever("write the index", || async {
            if self.log.is_lost_in_outage().await? {
                return Ok(true);
            }
            self.leader.bus.index().put(&record).await?;
            self.log.is_lost_in_outage().await
        });
        if is_lost.await? {
            retry_forever("mend the index after a restore", || self.take_back_writes()).await?;
            return Ok(Appended::Superseded);
        }
        let matters_to_parent = run.was_ever_parked_for(ParkedFor::Replica)
            || run.was_ever_parked_for(ParkedFor::Suspension)
            || (run.was_ever_parked_for(ParkedFor::Person) && status != RunStatus::Waiting);
        if let Some(parent) = start.parent.as_ref().filter(|_| self.was_seen_parked && matters_to_parent) {
            let notice = ControlNotice::ChildMoved(start.run_id.clone());
            self.leader.send_or_store_notice(&start.root_id, &parent.run_id, notice).await?;
        }
        Ok(Appended::Stored)
    }

    /// A write that is under way when the broker stops may reach a broker that was restored from a backup. The run's
    /// record and its alarm are then ahead of its log, and would keep the right ones out.
    async fn take_back_writes(&self) -> Result<()> {
        let bus = &self.leader.bus;
        let (root_id, run_id) = (&self.run.start.root_id, &self.run.start.run_id);
        bus.alarms().clear(root_id, run_id).await?;
        if bus.index().rewrite(root_id, run_id).await?.is_some_and(|run| run.parked_for().is_some()) {
            // The run sets its own alarm when it parks again.
            bus.alarms().set(&Alarm::at(Timestamp::now(), root_id, run_id)).await?;
        }
        Ok(())
    }

    /// Does the last writes for a run that has finished or parked. Each is safe to repeat, and is repeated if the
    /// replica dies before it acknowledges the message.
    pub async fn release(mut self: Box<Self>, key: &RunKey) -> Result<AckAction> {
        self.effects.clear();
        if self.payloads.is_reserved() {
            self.release_payloads();
        }
        if self.run.finished.is_some() {
            self.finalize().await?;
        } else if let Some(alarm) = self.parking_alarm() {
            retry_forever("set an alarm", || self.leader.bus.alarms().set(&alarm)).await?;
        }
        if self.update_index().await? == Appended::Superseded {
            // If the backup has this message, the run goes on under it.
            return Ok(AckAction::Leave);
        }
        if self.run.finished.is_some() {
            return Ok(AckAction::Ack);
        }
        if let Some(slot) = self.parent_slot()
            && matches!(self.run.parked_for(), Some(ParkedFor::Person | ParkedFor::Replica | ParkedFor::Suspension))
        {
            // This tells the parent sooner that the run has parked. The parent also polls the index.
            let ack = Ack { replica: self.leader.replica.id.clone(), extensions: 0 };
            self.leader.bus.live().send_to_leader(&slot, Body::Ack(ack)).await;
        }
        let mut action = AckAction::Ack;
        if self.run.parked_for() == Some(ParkedFor::Room)
            && let Err(error) = self.leader.enqueue_wake_up(&self.queue, &self.address(), self.run.footprint()).await
        {
            action = self.leader.retry_enqueue_later(&error);
        }
        self.cache_state(key);
        Ok(action)
    }

    /// Frees a finished run's keys, gives its result to its parent, removes its alarm and its mark for attention, and
    /// emits its span.
    async fn finalize(&self) -> Result<()> {
        let bus = &self.leader.bus;
        let run = &self.run;
        let start = &run.start;
        let Some(finished) = &run.finished else { return Ok(()) };
        self.leader.wait_until_released(&run.timed_out_attempts(None)).await;
        for (target, ticket) in run.remaining_tickets() {
            retry_forever("free a key", || self.leader.leave_queue(target, &ticket, &start.run_id)).await?;
        }
        if let Some(slot) = self.parent_slot() {
            let mut outcome = finished.outcome.clone();
            outcome.metadata.received.clone_from(&start.received);
            let result = Body::Result(Box::new(outcome));
            retry_forever("store a nested run's result", || bus.results().create(LEADER, &slot, result.clone()))
                .await?;
        } else if run.needed_a_person() {
            retry_forever("write the index", || bus.waits().clear_attention(&start.root_id)).await?;
        }
        if run.was_ever_parked() || run.has_deadline() {
            retry_forever("clear an alarm", || bus.alarms().clear(&start.root_id, &start.run_id)).await?;
        }
        spans::emit_run(run);
        let run_id = start.run_id.as_str();
        let trace_id = start.trace.split('-').nth(1);
        tracing::info!(run_id, trace_id, "{} is {}", printable(&start.target), finished.status);
        Ok(())
    }

    /// The alarm that wakes a parked run. A run needs one only if it has a timer or a deadline, or waits for a replica
    /// or a key.
    fn parking_alarm(&self) -> Option<Alarm> {
        let run = &self.run;
        let timers = run.timers();
        let start = &run.start;
        if let Some((key, submitted)) = run.key_when_due() {
            let holder = TicketHolder::of_submit(&start.run_id, &start.target);
            let joins = DueTicket { key: key.to_owned(), holder, seed: start.seed.clone(), submitted };
            let alarm = Alarm::at(timers.at?, &start.root_id, &start.run_id);
            return Some(Alarm { joins: Some(Box::new(joins)), log_position: self.log.last, ..alarm });
        }
        let deadline = run.deadline();
        let needs_fallback = run.parked_for() == Some(ParkedFor::Replica) || run.waits_for_key();
        let fallback_at = needs_fallback.then(|| Timestamp::now() + FALLBACK_WAKE_INTERVAL);
        let resume_at = earliest(timers.at, fallback_at);
        let wake_at = earliest(resume_at, deadline)?;
        let resume =
            Resume { queue: self.queue.lane.clone(), bytes: run.footprint(), deadline, untaken: timers.untaken };
        Some(Alarm {
            resume: resume_at.is_some().then(|| Box::new(resume)),
            log_position: self.log.last,
            ..Alarm::at(wake_at, &run.start.root_id, &run.start.run_id)
        })
    }

    /// Ends the owner, and caches the run's state if it matches the log.
    fn cache_state(self: Box<Self>, key: &RunKey) {
        let Self { leader, log, mut run, mut payloads, unlogged, is_ahead_of_log, .. } = *self;
        if unlogged.is_empty() && !is_ahead_of_log {
            payloads.add(run.take_new_payloads());
            leader.registry.cache(key, Replayed { log, run, payloads });
        }
    }

    /// Ends an owner whose first commit has failed, and undoes its changes to the index of waits. Returns its permit,
    /// for the next try.
    pub async fn abandon_claim(mut self: Box<Self>) -> Result<Option<RunPermit>> {
        let leader = self.leader.clone();
        let run_permit = self.run_permit.take();
        let touched_waits = std::mem::take(&mut self.touched_waits);
        let key = (self.run.start.root_id.clone(), self.run.start.run_id.clone());
        drop(self);
        if !touched_waits.is_empty()
            && let LogContents::Run(replayed) = leader.replay(&key).await?
        {
            leader.reindex_waits(&replayed.run, touched_waits).await?;
        }
        Ok(run_permit)
    }

    /// Ends an owner whose run another replica has claimed, or whose log the broker has lost.
    ///
    /// The message is acknowledged only if the run is now claimed under a different one. If the new claim is under this
    /// same message, its lease belongs to the new owner, and even handing it back would disturb that owner.
    pub(super) async fn step_down(mut self: Box<Self>, key: &RunKey) -> Result<AckAction> {
        let leader = self.leader.clone();
        let message = self.message;
        let touched_waits = std::mem::take(&mut self.touched_waits);
        self.cache_state(key);
        let replayed = match leader.replay_from_cache(key).await {
            Ok(LogContents::Run(replayed)) => replayed,
            Ok(LogContents::Empty(_)) => return Ok(AckAction::Leave),
            // This happens when the new owner's key is not known here. That owner may hold the message.
            Err(error) => {
                tracing::warn!("{error}");
                return Ok(AckAction::Leave);
            }
        };
        leader.reindex_waits(&replayed.run, touched_waits).await?;
        let run = &replayed.run;
        let is_under_other_message = run.was_claimed_under(message) && run.owning_message() != Some(message);
        leader.registry.cache(key, replayed);
        Ok(if is_under_other_message { AckAction::Ack } else { AckAction::Leave })
    }
}

/// The earliest of the times that are given.
fn earliest(a: Option<Timestamp>, b: Option<Timestamp>) -> Option<Timestamp> {
    [a, b].into_iter().flatten().min()
}
