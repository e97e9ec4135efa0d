//! How an owner lets a run go: because it has ended, because it has parked, or because another has claimed it.

use std::time::Duration;

use super::Owner;
use crate::bus::{Alarm, IndexRecord, Resume, Signal, retry_forever};
use crate::error::Result;
use crate::leader::admission::RunPermit;
use crate::leader::claim::Read;
use crate::leader::registry::{Key, Replayed};
use crate::leader::telemetry::spans;
use crate::protocol::{Ack, Body, LEADER, Timestamp};
use crate::replica::AckAction;
use crate::run::{ParkedFor, RunStatus};

/// A run that waits for a replica is looked at this often, in case whatever should have woken it was lost.
const LAST_RESORT: Duration = Duration::from_secs(3600);

impl Owner {
    /// Brings the index up to date. A parent that has seen this run parked may be parked itself, so it is woken.
    pub async fn list(&self) -> Result<()> {
        let (run, start, status) = (&self.run, &self.run.start, self.run.status());
        let listing = IndexRecord {
            status,
            updated_at: Timestamp::now(),
            first_sequence: self.log.first,
            last_sequence: self.log.last,
            message: None,
            received: start.received.clone(),
            stalled: run.stalled().filter(|_| run.parked_for() == Some(ParkedFor::Replica)).cloned(),
            ..IndexRecord::pending(&start.root_id, &start.run_id, &start.target, start.created_at, 0)
        };
        retry_forever("write the index", || self.leader.bus.index().put(&listing)).await?;
        let was_stalled = run.was_ever_parked_for(ParkedFor::Replica);
        let is_news = was_stalled || (run.was_ever_parked_for(ParkedFor::Person) && status != RunStatus::Waiting);
        match &start.parent {
            Some(parent) if self.was_seen_parked && is_news => {
                self.leader.signal(&start.root_id, &parent.run_id, Signal::ChildMoved(start.run_id.clone())).await
            }
            _ => Ok(()),
        }
    }

    /// The run is finished or parked. All of this may be done twice, and is, if the replica dies before its ack.
    pub async fn release(mut self: Box<Self>, key: &Key) -> Result<AckAction> {
        self.effects.clear();
        if self.payloads.is_reserved() {
            self.release_payloads();
        }
        if self.run.finished.is_some() {
            self.wind_up().await?;
            return self.list().await.map(|()| AckAction::Ack);
        }
        if let Some(alarm) = self.alarm() {
            retry_forever("set an alarm", || self.leader.bus.alarms().set(&alarm)).await?;
        }
        self.list().await?;
        let waits_for_long = matches!(self.run.parked_for(), Some(ParkedFor::Person | ParkedFor::Replica));
        if let Some(slot) = self.parent_slot().filter(|_| waits_for_long) {
            // Only a shortcut: the parent also polls the index.
            let ack = Ack { replica: self.leader.replica.id.clone(), extensions: 0 };
            self.leader.bus.live().send_to_leader(&slot, Body::Ack(ack)).await;
        }
        let mut disposal = AckAction::Ack;
        if self.run.parked_for() == Some(ParkedFor::Room)
            && let Err(error) = self.leader.wake_in_turn(&self.queue, &self.address(), self.run.footprint()).await
        {
            disposal = self.leader.try_later(&error);
        }
        self.keep_state(key);
        Ok(disposal)
    }

    async fn wind_up(&self) -> Result<()> {
        let (bus, run, start) = (&self.leader.bus, &self.run, &self.run.start);
        let Some(finished) = &run.finished else { return Ok(()) };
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
        spans::run(run);
        let (run_id, trace_id) = (start.run_id.as_str(), start.trace.split('-').nth(1));
        tracing::info!(run_id, trace_id, "{} is {}", crate::text::printable(&start.target), finished.status);
        Ok(())
    }

    fn alarm(&self) -> Option<Alarm> {
        let (run, timers, deadline) = (&self.run, self.run.timers(), self.run.deadline());
        let last_resort = (run.parked_for() == Some(ParkedFor::Replica)).then(|| Timestamp::now() + LAST_RESORT);
        let resume_at = timers.at.into_iter().chain(last_resort).min();
        let resume =
            Resume { queue: self.queue.lane.clone(), bytes: run.footprint(), deadline, untaken: timers.untaken };
        Some(Alarm {
            resume: resume_at.map(|_| Box::new(resume)),
            log_position: self.log.last,
            ..Alarm::at(resume_at.into_iter().chain(deadline).min()?, &run.start.root_id, &run.start.run_id)
        })
    }

    fn keep_state(self: Box<Self>, key: &Key) {
        let Self { leader, log, mut run, mut payloads, unlogged, is_ahead_of_log, .. } = *self;
        if unlogged.is_empty() && !is_ahead_of_log {
            payloads.add(run.take_new_payloads());
            leader.registry.keep(key, Replayed { log, run, payloads });
        }
    }

    /// Its claim has lost to another's. Returns its permit, for the next try.
    pub async fn give_up(mut self: Box<Self>) -> Result<Option<RunPermit>> {
        let (leader, run_permit, waits) =
            (self.leader.clone(), self.run_permit.take(), std::mem::take(&mut self.indexed_waits));
        let key = (self.run.start.root_id.clone(), self.run.start.run_id.clone());
        drop(self);
        if !waits.is_empty()
            && let Read::Run(replayed) = leader.read(&key).await?
        {
            leader.reindex_waits(&replayed.run, waits).await?;
        }
        Ok(run_permit)
    }

    /// Another owner has claimed the run, or the store has lost it. If the claim is under this very message, the
    /// message is that owner's lease now.
    pub async fn let_go(mut self: Box<Self>, key: &Key) -> Result<AckAction> {
        let (leader, message, waits) = (self.leader.clone(), self.message, std::mem::take(&mut self.indexed_waits));
        self.keep_state(key);
        let replayed = match leader.read_kept(key).await {
            Ok(Read::Run(replayed)) => replayed,
            Ok(Read::Empty(_)) => return Ok(AckAction::Leave),
            // As when the other's key is not known here. If that one holds the message, a word would disturb it.
            Err(error) => {
                tracing::warn!("{error}");
                return Ok(AckAction::Leave);
            }
        };
        leader.reindex_waits(&replayed.run, waits).await?;
        let run = &replayed.run;
        let elsewhere = run.was_claimed_under(message) && run.owner().is_some_and(|owner| owner.1 != message);
        leader.registry.keep(key, replayed);
        Ok(if elsewhere { AckAction::Ack } else { AckAction::Leave })
    }
}
