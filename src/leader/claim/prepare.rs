//! One try at a claim: reading the run's log, and making the first decision if the message calls for an owner.

use std::sync::Arc;
use std::time::Duration;

use super::{Claimant, Request};
use crate::bus::{Log, WorkingSet, retry_forever};
use crate::error::{Error, ErrorKind, Result};
use crate::leader::Leader;
use crate::leader::admission::{Arrival, Queue, RunPermit};
use crate::leader::crash_loop::{self, Stage, Strike, Verdict};
use crate::leader::owner::{Owner, Unblock};
use crate::leader::replay::{LogContents, Replayed};
use crate::leader::submission::Submission;
use crate::protocol::{Address, Cause, LEADER, Refusal, Timestamp};
use crate::replica::AckAction;
use crate::run::{Effect, Event, Fleet, Input, KeyInput, Run};

/// How long the message of a run with [`Verdict::Skip`] stays away.
const SKIP_DELAY: Duration = Duration::from_secs(3600);

pub(super) enum Prepared {
    /// An owner that has made its first decision, and has yet to log it.
    Owner(Box<Owner>),
    /// The message needs no owner, and this is what to do with it.
    Done(AckAction),
    /// The run was under way when its leader went, so it waits for room here, ahead of the runs in its queue.
    NeedsRoom { queue: Arc<Queue>, bytes: u64, deadline: Option<Timestamp> },
    /// The store changed while it was being read.
    Retry,
}

/// Where the TASK of a pending run is. A run is pending until a leader has started it.
enum PendingTask {
    /// The index names no TASK for the run, or it was not asked.
    None,
    /// The TASK is in the inbox at this sequence.
    Queued(Box<Submission>, u64),
    /// The index names this sequence, but the TASK is no longer there.
    Gone(u64),
}

impl Claimant<'_> {
    /// Calls [`Self::prepare`], under a [`Strike`] if the run is suspected of killing leaders.
    pub(super) async fn prepare_with_crash_guard(&mut self) -> Result<Prepared> {
        if !crash_loop::is_suspect(self.delivery) {
            return self.prepare(Verdict::Proceed).await;
        }
        let leader = self.leader;
        let address = Address::of_run(self.root_id(), self.run_id());
        let stage = if self.run_permit.is_some() { Stage::Claim } else { Stage::Arrival };
        let strike = Box::pin(Strike::add(leader, address, stage, || ())).await?;
        if strike.verdict() != Verdict::Proceed {
            let refusal = Refusal::new(Cause::CrashLoop, crash_loop::set_aside_error(self.run_id()).message);
            leader.bus.dead_letters().record(&self.delivery.raw, &refusal).await;
        }
        let prepared = match strike.verdict() {
            Verdict::Skip => Ok(Prepared::Done(AckAction::HandBack(SKIP_DELAY))),
            verdict => Box::pin(self.prepare(verdict)).await,
        };
        let passed: &[Stage] = match (strike.verdict(), &prepared) {
            (Verdict::Proceed, Ok(Prepared::Owner(_))) => &[Stage::Arrival, Stage::Claim],
            (Verdict::Proceed, Ok(Prepared::NeedsRoom { .. })) => &[Stage::Arrival],
            _ => &[],
        };
        strike.remove(passed).await?;
        prepared
    }

    async fn prepare(&mut self, verdict: Verdict) -> Result<Prepared> {
        let leader = self.leader;
        let (root, run_id) = self.key.clone();
        // The TASK is looked for before the log is read. So a TASK that is gone has either left a log, or has moved.
        let pending_task = if self.applies_to_queued_run() {
            Box::pin(leader.find_pending_task(&root, &run_id)).await?
        } else {
            PendingTask::None
        };
        let contents = if self.assume_new {
            LogContents::Empty(Log::new(&leader.bus, &root, &run_id, 0))
        } else {
            match Box::pin(leader.replay_from_cache(&self.key)).await {
                Err(error) if error.kind() == ErrorKind::Unreadable && Box::pin(self.is_for_removed_run()).await? => {
                    return Ok(Prepared::Done(self.discard("is not known").await));
                }
                contents => contents?,
            }
        };
        let log = match contents {
            LogContents::Run(replayed) => return Box::pin(self.prepare_existing_run(replayed, verdict)).await,
            LogContents::Empty(log) if log.forgotten_at().is_some() => {
                return Ok(Prepared::Done(Box::pin(leader.discard_for_forgotten_run(&root)).await));
            }
            LogContents::Empty(log) => log,
        };
        match (&self.request, pending_task) {
            (Request::Submission(submission), _) => {
                if Box::pin(leader.may_have_outlasted_its_run(self.delivery)).await? {
                    return Ok(Prepared::Done(AckAction::Leave));
                }
                // A stale TASK need not fail a nested run: the parent signs a new one when it finds this one gone.
                if let Err(refusal) = leader.bus.frames().check_fresh(&submission.frame, &self.delivery.raw)
                    && submission.frame.from == LEADER
                {
                    return Ok(Prepared::Done(leader.refuse(self.delivery, refusal).await));
                }
                // An older leader could not read the log of such a run, so the run stays pending until those have gone.
                if leader.has_leader_before(crate::protocol::EDITION)
                    && leader
                        .project
                        .system
                        .plan(submission.target())
                        .is_ok_and(|plan| leader.has_leader_before(plan.edition()))
                    && submission.frame.address.root == run_id
                {
                    return Ok(Prepared::Done(AckAction::HandBack(leader.bus.limits.lease.0)));
                }
                if submission.has_prelude(leader) && leader.has_leader_before(crate::protocol::EDITION_OF_SCHEDULING) {
                    return Ok(Prepared::Done(AckAction::HandBack(leader.bus.limits.lease.0)));
                }
                if self.run_permit.is_none() && verdict == Verdict::Proceed && submission.moved_from().is_none() {
                    match leader.request_admission(submission) {
                        Some(Arrival::MustQueue(pending_move, turn)) => {
                            return Box::pin(leader.move_to_queue(self.delivery, submission, pending_move, turn))
                                .await
                                .map(Prepared::Done);
                        }
                        Some(Arrival::Admitted(run_permit)) => self.run_permit = Some(run_permit),
                        None => {}
                    }
                }
                let run_permit = self.run_permit.take();
                self.prepare_new_run(submission, log, None, verdict, run_permit).await
            }
            // The run is started out of turn, so that its log can record the signal, or how it ended.
            (request, PendingTask::Queued(submission, message)) => {
                let input = match request {
                    Request::Control { input, .. } => input.clone(),
                    _ => None,
                };
                self.replaced_task = Some(message);
                Box::pin(self.prepare_new_run(&submission, log, input, verdict, None)).await
            }
            (_, PendingTask::Gone(message)) if leader.pending_sequence(&root, &run_id).await? != Some(message) => {
                Ok(Prepared::Retry)
            }
            _ => Ok(Prepared::Done(self.discard("is not known").await)),
        }
    }

    /// Whether a killed broker has brought the message back, with a part of the log of its expired run. Retention
    /// keeps a log for which a message waits, so each would keep the other for good.
    async fn is_for_removed_run(&self) -> Result<bool> {
        let is_remnant = || Log::is_remnant(&self.leader.bus, self.root_id(), self.run_id());
        Ok(self.leader.is_old_message(self.delivery) && retry_forever("read a run's log", is_remnant).await?)
    }

    /// Whether the message is a cancel, a signal, or the wake-up for a deadline. These come by the control lane, and
    /// also apply to a run that is still queued.
    fn applies_to_queued_run(&self) -> bool {
        match &self.request {
            Request::Control { input, .. } => matches!(input, Some(Input::Cancel { .. } | Input::Signal(_))),
            Request::Wake { child, .. } => child.is_none() && self.run_permit.is_none(),
            Request::Submission(_) => false,
        }
    }

    /// Makes the first decision of a run whose log is empty.
    async fn prepare_new_run(
        &self,
        submission: &Submission,
        log: Log,
        input: Option<Input>,
        verdict: Verdict,
        run_permit: Option<RunPermit>,
    ) -> Result<Prepared> {
        let mut payloads = WorkingSet::new(self.root_id());
        let (start, error) = match verdict {
            Verdict::Proceed => Box::pin(self.leader.build_start(submission, &mut payloads)).await?,
            _ => (submission.partial_start(), Some(crash_loop::set_aside_error(self.run_id()))),
        };
        let run = Run::new(start.clone())
            .map(Box::new)
            .map_err(|why| Error::unreadable(format!("cannot start run {}: {why}", start.run_id)))?;
        let mut owner = Owner::new(self.leader, self.delivery, Replayed { log, run, payloads }, run_permit);
        let is_replay = start.replay.is_some();
        owner.add_unlogged(Event::Started(Box::new(start)));
        if is_replay {
            owner.add_unlogged(Event::Replaying {});
        }
        let mut inputs = Vec::from_iter(input);
        inputs.extend(error.map(Input::Fail));
        // A nested run that was cancelled before it began gives out no task, which it would have to call interrupted.
        if let Some(slot) = submission.stop_slot() {
            inputs.extend(Box::pin(self.leader.cancel_in_slot(&slot)).await?);
        }
        owner.claim(Unblock::Nothing, inputs).await?;
        Ok(Prepared::Owner(owner))
    }

    /// Claims a run that has a log, unless the message has nothing to add to it.
    async fn prepare_existing_run(&mut self, replayed: Replayed, verdict: Verdict) -> Result<Prepared> {
        let leader = self.leader;
        let run = &replayed.run;
        let is_current_claim = self.is_current_claim_of(run);
        // The owner that parked the run may acknowledge this message at any moment, which would leave a new claim
        // without a lease. So only the writes that park the run are repeated.
        let is_being_parked = is_current_claim && run.parked_for().is_some() && verdict == Verdict::Proceed;
        // The guard of a claim sends such a message if the owner has died before its last writes.
        let may_be_from_guard = matches!(self.request, Request::Control { input: None, .. });
        if is_being_parked
            || (may_be_from_guard && run.finished.is_some() && leader.lacks_last_writes(&replayed).await?)
        {
            let owner = Owner::new(leader, self.delivery, replayed, None);
            return Box::pin(owner.release(&self.key)).await.map(Prepared::Done);
        }
        let mut unblock = Unblock::Nothing;
        let mut inputs = Vec::new();
        let without_claim = match &self.request {
            // The message's input was logged together with its claim, so it is not applied again.
            _ if is_current_claim => self.room_needed_to_resume(run, verdict),
            Request::Submission(submission) => Some(Prepared::Done(self.handle_duplicate(submission, run).await?)),
            _ if run.was_claimed_under(self.delivery.raw.sequence) => Some(Prepared::Done(AckAction::Ack)),
            _ if run.finished.is_some() => Some(Prepared::Done(self.discard("had ended already").await)),
            // A run that has yet to log the ticket will check it afterwards.
            Request::Control { input: Some(Input::Key(KeyInput::Notice(notice))), .. } if !run.heeds(notice) => {
                Some(Prepared::Done(AckAction::Ack))
            }
            Request::Control { input: Some(input), .. } => {
                inputs.push(input.clone());
                None
            }
            Request::Control { input: None, .. } => {
                unblock = Unblock::AllTasks;
                None
            }
            // The claim is needed even if the run has an owner, which may be about to log that the child is parked.
            Request::Wake { child: Some(child), .. } => match run.task_of_child(child) {
                Some(task) => {
                    unblock = Unblock::Task(task);
                    None
                }
                None => Some(Prepared::Done(AckAction::Ack)),
            },
            // The run is awake already, and the owner that parks it next will arrange its next wake-up.
            Request::Wake { child: None, .. } if run.is_active() && !is_overdue(run) => {
                Some(Prepared::Done(AckAction::Ack))
            }
            Request::Wake { child: None, .. } => None,
        };
        if let Some(prepared) = without_claim {
            leader.registry.cache(&self.key, replayed);
            return Ok(prepared);
        }
        if verdict == Verdict::SetAside {
            inputs.push(Input::Fail(crash_loop::set_aside_error(self.run_id())));
        }
        let mut owner = Owner::new(leader, self.delivery, replayed, self.run_permit.take());
        owner.claim(unblock, inputs).await?;
        Ok(Prepared::Owner(owner))
    }

    /// For a run whose own message was redelivered. Returns `None` if the run can be claimed without waiting for room.
    fn room_needed_to_resume(&self, run: &Run, verdict: Verdict) -> Option<Prepared> {
        if self.run_permit.is_some() || verdict != Verdict::Proceed || is_overdue(run) {
            return None;
        }
        let queue = self.leader.admission.queue_of(run);
        let bytes = run.footprint();
        let has_work = run.is_active() && run.effects().iter().any(Effect::needs_permit);
        has_work.then(|| Prepared::NeedsRoom { queue, bytes, deadline: run.deadline() })
    }

    /// Discards a message about a run that is unknown or has ended. A client's message becomes a dead letter,
    /// in which `why` follows the run's id.
    async fn discard(&self, why: &str) -> AckAction {
        match self.request {
            Request::Control { from_leader: false, .. } => {
                let refusal = Refusal::new(Cause::Conflict, format!("run {} {why}", self.run_id()));
                self.leader.refuse(self.delivery, refusal).await
            }
            _ => AckAction::Ack,
        }
    }
}

fn is_overdue(run: &Run) -> bool {
    run.deadline().is_some_and(|deadline| deadline <= Timestamp::now())
}

impl Leader {
    /// The inbox sequence of a pending run's TASK, according to the index.
    async fn pending_sequence(&self, root: &str, run: &str) -> Result<Option<u64>> {
        let record = retry_forever("read the index", || self.bus.index().get(root, run)).await?;
        Ok(record.and_then(|record| record.message))
    }

    async fn find_pending_task(&self, root: &str, run: &str) -> Result<PendingTask> {
        let Some(message) = self.pending_sequence(root, run).await? else { return Ok(PendingTask::None) };
        let queued = retry_forever("read the inbox", || self.bus.inboxes().get(message)).await?;
        Ok(match queued.and_then(|queued| self.open_submission(&queued.raw, None).ok()) {
            Some(found) if found.frame.address.task == run => PendingTask::Queued(Box::new(found), message),
            _ => PendingTask::Gone(message),
        })
    }
}
