//! Deciding whether a message in hand makes this replica the owner of a run.

use std::sync::Arc;

use super::Leader;
use super::drive::Owner;
use super::opening::Submission;
use crate::bus::{Delivery, Log, persist};
use crate::error::{Error, Result};
use crate::protocol::{Address, Body, Cause, Frame, LEADER, Refusal, Timestamp};
use crate::replica::{Disposal, Slot};
use crate::run::{Event, Input, Run};

enum Claim {
    Won(Box<Owner>),
    Lost(Disposal),
}

impl Leader {
    /// A TASK: a new run, the same run asked for again, or one whose owner has gone.
    pub(super) async fn take_run(self: Arc<Self>, delivery: Delivery, slot: Slot) -> Disposal {
        let handled = match self.open_submission(&delivery.raw, delivery.trace.as_deref()).map(Box::new) {
            Ok(submission) => {
                let claimed = Box::pin(self.claim_by_submission(&delivery, submission)).await;
                match claimed {
                    Ok(Claim::Won(owner)) => owner.drive().await,
                    Ok(Claim::Lost(disposal)) => Ok(disposal),
                    Err(error) => Err(error),
                }
            }
            Err(refusal) => Ok(Box::pin(self.refuse(&delivery, refusal)).await),
        };
        Box::pin(self.conclude(&delivery, slot, handled)).await
    }

    /// A CANCEL, an ANSWER or a wake-up. The receiver claims the run, since a parked run has no owner to tell.
    pub(super) async fn take_control(self: Arc<Self>, delivery: Delivery, mut slot: Slot) -> Disposal {
        let handled = match self
            .bus
            .open_mine(&delivery.raw)
            .and_then(|frame| self.bus.check_fresh(&frame, &delivery.raw).map(|()| frame))
        {
            Ok(frame) => self.claim_by_control(&delivery, &frame, &mut slot).await,
            Err(refusal) => Ok(self.refuse(&delivery, refusal).await),
        };
        self.conclude(&delivery, slot, handled).await
    }

    async fn claim_by_submission(self: &Arc<Self>, delivery: &Delivery, submission: Box<Submission>) -> Result<Claim> {
        let Address { root, task: run_id, .. } = &submission.frame.address;
        // Nearly every first delivery is of a new run, and the first append finds out if it is not.
        let mut known = if delivery.count == 1 {
            (Log::new(&self.bus, root, run_id, 0), None)
        } else {
            self.read(root, run_id).await?
        };
        loop {
            let claimed = match known {
                (log, None) => match self.bus.check_fresh(&submission.frame, &delivery.raw) {
                    // A parent that finds its task gone signs a new one, so a nested run need not fail of this.
                    Err(refusal) if submission.frame.from == LEADER => {
                        return Ok(Claim::Lost(self.refuse(delivery, refusal).await));
                    }
                    _ => Box::pin(self.begin(delivery, &submission, log, None)).await?,
                },
                (log, Some(run)) if run.owner().is_some_and(|(_, message)| message == delivery.raw.sequence) => {
                    Owner::claim(self, delivery, log, run, Vec::new(), Vec::new()).await?
                }
                (_, Some(run)) if submission.conflicts_with(self, &run.start).await? => {
                    let refusal = Refusal::new(
                        Cause::Conflict,
                        format!("run {run_id} exists already, with another target or input"),
                    );
                    return Ok(Claim::Lost(self.refuse(delivery, refusal).await));
                }
                (_, Some(_)) => return Ok(Claim::Lost(Disposal::Ack)),
            };
            match claimed {
                Some(owner) => return Ok(Claim::Won(owner)),
                None => known = self.read(root, run_id).await?,
            }
        }
    }

    async fn claim_by_control(
        self: &Arc<Self>,
        delivery: &Delivery,
        frame: &Frame,
        slot: &mut Slot,
    ) -> Result<Disposal> {
        let input = match (&frame.body, persist("load an answer", || self.bus.unpack(frame)).await?) {
            (_, Err(refusal)) => return Ok(self.refuse(delivery, refusal).await),
            (Body::Cancel(cancel), _) => Some(Input::Cancel { reason: cancel.reason.clone() }),
            (Body::Answer(answer), _) => {
                let clip = |text: &String| crate::text::clip(text, 4000);
                let (by, reason) = (clip(&answer.by), answer.reason.as_ref().map(clip));
                Some(Input::Answer(Box::new(crate::protocol::Answer { by, reason, ..answer.clone() })))
            }
            (Body::Progress(_), _) if frame.from == LEADER => None,
            (other, _) => {
                let refusal = Refusal::new(
                    Cause::NotAllowed,
                    format!("this {} does not belong in the control lane", other.method()),
                );
                return Ok(self.refuse(delivery, refusal).await);
            }
        };
        let (Address { root, run: run_id, .. }, message) = (&frame.address, delivery.raw.sequence);
        let too_late = async |why: &str| match frame.from == LEADER {
            true => Ok(Disposal::Ack),
            false => Ok(self.refuse(delivery, Refusal::new(Cause::Conflict, format!("run {run_id} {why}"))).await),
        };
        loop {
            // Read before the log: a TASK that is gone by now has left a log behind.
            let pending = self.pending(root, run_id).await?;
            let claimed = match (self.read(root, run_id).await?, pending) {
                // What the message says was logged together with its claim.
                ((log, Some(run)), _) if run.owner().is_some_and(|owner| owner.1 == message) => {
                    Owner::claim(self, delivery, log, run, Vec::new(), Vec::new()).await?
                }
                ((_, Some(run)), _) if run.was_claimed_under(message) => return Ok(Disposal::Ack),
                ((_, Some(run)), _) if run.finished.is_some() => return too_late("had ended already").await,
                ((log, Some(run)), _) => {
                    Owner::claim(self, delivery, log, run, Vec::new(), input.iter().cloned().collect()).await?
                }
                ((log, None), Some(submission)) if matches!(input, Some(Input::Cancel { .. })) => {
                    self.begin(delivery, &submission, log, input.clone()).await?
                }
                ((_, None), _) => return too_late("is not known").await,
            };
            if let Some(owner) = claimed {
                slot.release();
                return owner.drive().await;
            }
        }
    }

    async fn begin(
        self: &Arc<Self>,
        delivery: &Delivery,
        submission: &Submission,
        log: Log,
        input: Option<Input>,
    ) -> Result<Option<Box<Owner>>> {
        let (start, fault) = Box::pin(self.start_of(submission)).await?;
        let run = Run::new(start.clone())
            .map(Box::new)
            .map_err(|why| Error::unreadable(format!("cannot start run {}: {why}", start.run_id)))?;
        let started = vec![(Timestamp::now(), Event::Started(Box::new(start)))];
        Owner::claim(self, delivery, log, run, started, input.into_iter().chain(fault.map(Input::Fail)).collect()).await
    }

    /// The TASK of a run that no leader has taken yet.
    async fn pending(&self, root: &str, run: &str) -> Result<Option<Submission>> {
        let listing = persist("read the index", || self.bus.listing(root, run)).await?;
        let Some(message) = listing.and_then(|listing| listing.message) else { return Ok(None) };
        let queued = persist("read the inbox", || self.bus.queued(message)).await?;
        Ok(queued
            .and_then(|queued| self.open_submission(&queued.raw, None).ok())
            .filter(|found| found.frame.address.task == run))
    }

    pub(super) async fn read(&self, root: &str, run: &str) -> Result<(Log, Option<Box<Run>>)> {
        let (log, run) = persist("read a run's log", || Log::read(&self.bus, root, run)).await?;
        Ok((log, run.map(Box::new)))
    }

    async fn refuse(&self, delivery: &Delivery, refusal: Refusal) -> Disposal {
        self.bus.dead_letter(&delivery.raw, &refusal).await;
        Disposal::Ack
    }

    /// A log that this replica cannot read halts its run and loses nothing: a later deployment may be able to.
    async fn conclude(&self, delivery: &Delivery, slot: Slot, handled: Result<Disposal>) -> Disposal {
        drop(slot);
        // If this replica dies with the run's last spans unsent, the message comes back and another emits them.
        if let (Ok(Disposal::Ack), Some(lag)) = (&handled, crate::telemetry::export_lag()) {
            self.replica.stopping.run_until_cancelled(tokio::time::sleep(lag)).await;
        }
        match handled {
            Ok(disposal) => disposal,
            Err(error) => {
                self.bus.dead_letter(&delivery.raw, &Refusal::new(Cause::Unreadable, error.to_string())).await;
                Disposal::HandBack(self.bus.limits.lease.0)
            }
        }
    }
}
