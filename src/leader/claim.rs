//! Deciding whether a message in hand makes this replica the owner of a run.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Leader;
use super::admission::{Arrival, Queue, RunPermit};
use super::crash_loop::{self, Trial, Verdict};
use super::owner::{Command, Note, Owner};
use super::registry::{Entered, Key, LocalOwner, Place, Replayed};
use super::submission::Submission;
use crate::bus::{Appended, Delivery, Log, WorkingSet, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::protocol::{Address, Cause, LEADER, Refusal, Timestamp};
use crate::replica::{AckAction, Permit};
use crate::run::{Effect, Event, Input, Run};

/// What a message asks of a run.
pub(super) enum Request {
    Submission(Box<Submission>),
    /// A CANCEL or an ANSWER. With no input, it is a wake-up that does not say which nested run has moved on.
    Control {
        address: Address,
        input: Option<Input>,
        from_leader: bool,
    },
    /// With the nested run that has moved on, if that is why.
    Wake(Address, Option<String>),
}

/// One message, from its arrival until its run no longer needs it.
pub(super) struct Claimant<'a> {
    leader: &'a Arc<Leader>,
    delivery: &'a Delivery,
    key: Key,
    request: Request,
    permit: Permit,
    run_permit: Option<RunPermit>,
    /// Whether the run may be taken for a new one without a look at its log.
    may_be_new: bool,
    /// The queued TASK in whose place this message begins the run.
    replaces: Option<u64>,
}

enum Prepared {
    /// It has made its first decision, and has yet to log it.
    Owner(Box<Owner>),
    Done(AckAction),
    /// The run was under way when its leader went, so it goes ahead of its queue.
    NeedsRoom {
        queue: Arc<Queue>,
        bytes: u64,
        deadline: Option<Timestamp>,
    },
    /// The store changed while it was read.
    LookAgain,
}

/// A log is either empty or has a run.
#[expect(clippy::large_enum_variant, reason = "it is taken apart as soon as it is returned")]
pub(super) enum Read {
    Empty(Log),
    Run(Replayed),
}

impl<'a> Claimant<'a> {
    pub fn new(
        leader: &'a Arc<Leader>,
        delivery: &'a Delivery,
        request: Request,
        permit: Permit,
        run_permit: Option<RunPermit>,
    ) -> Box<Self> {
        let key = match &request {
            Request::Submission(submission) => {
                (submission.frame.address.root.clone(), submission.frame.address.task.clone())
            }
            Request::Control { address, .. } | Request::Wake(address, _) => (address.root.clone(), address.run.clone()),
        };
        // Nearly every first delivery of a TASK is of a new run, and the first append finds out if it is not.
        let may_be_new = delivery.count == 1 && matches!(request, Request::Submission(_));
        Box::new(Self { leader, delivery, key, request, permit, run_permit, may_be_new, replaces: None })
    }

    pub async fn see_through(mut self: Box<Self>) -> Result<AckAction> {
        if self.run_permit.is_some() {
            self.permit.release();
        }
        match Box::pin(self.claim()).await? {
            Ok((owner, place)) => {
                drop(self);
                owner.drive(place).await
            }
            Err(disposal) => Ok(disposal),
        }
    }

    /// The error says what becomes of a message that does not make an owner.
    async fn claim(&mut self) -> Result<Result<(Box<Owner>, Place), AckAction>> {
        let leader = self.leader;
        loop {
            let place = match leader.registry.enter(&self.key).await {
                Entered::First(place) => place,
                Entered::Owned(owner, departure) => {
                    if let Some(disposal) = Box::pin(self.hand_to(owner)).await? {
                        return Ok(Err(disposal));
                    }
                    self.may_be_new = false;
                    if leader.replica.stopping.run_until_cancelled(departure.happened()).await.is_none() {
                        return Ok(Err(AckAction::HandBack(Duration::ZERO)));
                    }
                    continue;
                }
            };
            match self.prepare_guarded().await? {
                Prepared::Owner(mut owner) => {
                    let replaced = self.replaces.take();
                    if owner.commit().await? == Appended::Stored {
                        // It would keep its place in the queue, and begin the run anew if it outlasted the log.
                        if let Some(task) = replaced {
                            Box::pin(leader.bus.inboxes().withdraw(task)).await;
                        }
                        return Ok(Ok((owner, place)));
                    }
                    self.run_permit = Box::pin(owner.give_up()).await?;
                }
                Prepared::Done(disposal) => return Ok(Err(disposal)),
                Prepared::NeedsRoom { queue, bytes, deadline } => {
                    drop(place);
                    if !Box::pin(self.await_room(&queue, bytes, deadline)).await {
                        return Ok(Err(AckAction::HandBack(Duration::ZERO)));
                    }
                }
                Prepared::LookAgain => {}
            }
            self.may_be_new = false;
        }
    }

    /// Lets this leader's own owner of the run deal with the message. `None` if it must be dealt with once that has gone.
    async fn hand_to(&mut self, owner: LocalOwner) -> Result<Option<AckAction>> {
        let message = self.delivery.raw.sequence;
        let (input, child, names_no_child) = match &self.request {
            // The broker has delivered the owner's own message again. Both keep its lease.
            _ if self.is_own(owner.message) => {
                self.run_permit = None;
                self.permit.release();
                return Ok(None);
            }
            Request::Submission(submission) => {
                self.run_permit = None;
                return match self.leader.read(&self.key).await? {
                    Read::Run(replayed) if !replayed.run.owner().is_some_and(|owner| self.is_own(owner.1)) => {
                        self.repeated(submission, &replayed.run).await.map(Some)
                    }
                    _ => Ok(None),
                };
            }
            Request::Control { input, .. } => (input.clone(), None, input.is_none()),
            Request::Wake(_, child) => (None, child.clone(), false),
        };
        let (done, logged) = oneshot::channel();
        let is_suspect = crash_loop::is_suspect(self.delivery);
        let command = Command { message, input, child, names_no_child, is_suspect, done };
        let _ = owner.mailbox.send(Box::new(Note::Command(command)));
        Ok(logged.await.ok().map(|()| AckAction::Ack))
    }

    /// Whether a run that is claimed under `message` lives on the message in hand.
    fn is_own(&self, message: u64) -> bool {
        let original = if let Request::Submission(submission) = &self.request { submission.moved_from() } else { None };
        message == self.delivery.raw.sequence || Some(message) == original
    }

    /// Returns false if another leader should have the message.
    async fn await_room(&mut self, queue: &Arc<Queue>, bytes: u64, deadline: Option<Timestamp>) -> bool {
        let leader = self.leader;
        self.permit.release();
        let another_may_have_room = async {
            loop {
                tokio::time::sleep(leader.bus.limits.lease.0 * 6).await;
                if leader.has_live_peer() {
                    return;
                }
            }
        };
        tokio::select! {
            run_permit = queue.ticket().admit(bytes) => self.run_permit = Some(run_permit),
            () = tokio::time::sleep(deadline.unwrap_or_default().since(Timestamp::now())), if deadline.is_some() => {}
            () = another_may_have_room => return false,
            () = leader.replica.stopping.cancelled() => return false,
        }
        true
    }

    async fn prepare_guarded(&mut self) -> Result<Prepared> {
        if !crash_loop::is_suspect(self.delivery) {
            return self.prepare(Verdict::GoOn).await;
        }
        let (leader, (root, run_id)) = (self.leader, &self.key);
        let trial = Box::pin(Trial::begin(leader, Address::of_run(root, run_id), || ())).await?;
        if trial.verdict() != Verdict::GoOn {
            leader
                .bus
                .dead_letters()
                .record(&self.delivery.raw, &Refusal::new(Cause::CrashLoop, crash_loop::fault(run_id).message))
                .await;
        }
        let prepared = match trial.verdict() {
            Verdict::DoNotTouch => Ok(Prepared::Done(AckAction::HandBack(Duration::from_secs(3600)))),
            verdict => Box::pin(self.prepare(verdict)).await,
        };
        trial.survived().await?;
        prepared
    }

    async fn prepare(&mut self, verdict: Verdict) -> Result<Prepared> {
        let (leader, (root, run_id)) = (self.leader, self.key.clone());
        // A cancel and a deadline, which come by the control lane, also end a run that is still queued.
        let may_end_it = match &self.request {
            Request::Control { input, .. } => matches!(input, Some(Input::Cancel { .. })),
            Request::Wake(_, child) => child.is_none() && self.run_permit.is_none(),
            Request::Submission(_) => false,
        };
        // Read before the log: a TASK that is gone by now has left a log behind, or has moved.
        let pending = if may_end_it { Box::pin(leader.pending(&root, &run_id)).await? } else { Pending::No };
        let read = match self.may_be_new {
            true => Read::Empty(Log::new(&leader.bus, &root, &run_id, 0)),
            false => Box::pin(leader.read_kept(&self.key)).await?,
        };
        let log = match read {
            Read::Run(replayed) => return Box::pin(self.take_up(replayed, verdict)).await,
            Read::Empty(log) => log,
        };
        match (&self.request, pending) {
            (Request::Submission(submission), _) => {
                // A parent that finds its task gone signs a new one, so a nested run need not fail of this.
                if let Err(refusal) = leader.bus.frames().check_fresh(&submission.frame, &self.delivery.raw)
                    && submission.frame.from == LEADER
                {
                    return Ok(Prepared::Done(leader.refuse(self.delivery, refusal).await));
                }
                if self.run_permit.is_none() && verdict == Verdict::GoOn && submission.moved_from().is_none() {
                    match leader.arrive(submission) {
                        Some(Arrival::MustQueue(moving, turn)) => {
                            return Box::pin(leader.move_to_queue(self.delivery, submission, moving, turn))
                                .await
                                .map(Prepared::Done);
                        }
                        Some(Arrival::Admitted(run_permit)) => self.run_permit = Some(run_permit),
                        None => {}
                    }
                }
                let run_permit = self.run_permit.take();
                self.begin(submission, log, None, verdict, run_permit).await
            }
            (request, Pending::Queued(submission, message)) => {
                let input = if let Request::Control { input, .. } = request { input.clone() } else { None };
                self.replaces = Some(message);
                Box::pin(self.begin(&submission, log, input, verdict, None)).await
            }
            (_, Pending::Gone(message)) if leader.pending_message(&root, &run_id).await? != Some(message) => {
                Ok(Prepared::LookAgain)
            }
            _ => Ok(self.too_late("is not known").await),
        }
    }

    async fn begin(
        &self,
        submission: &Submission,
        log: Log,
        input: Option<Input>,
        verdict: Verdict,
        run_permit: Option<RunPermit>,
    ) -> Result<Prepared> {
        let mut payloads = WorkingSet::new(&self.key.0);
        let (start, fault) = match verdict {
            Verdict::GoOn => Box::pin(self.leader.start_of(submission, &mut payloads)).await?,
            _ => (submission.outline(), Some(crash_loop::fault(&self.key.1))),
        };
        let run = Run::new(start.clone())
            .map(Box::new)
            .map_err(|why| Error::unreadable(format!("cannot start run {}: {why}", start.run_id)))?;
        let mut owner = Owner::new(self.leader, self.delivery, Replayed { log, run, payloads }, run_permit);
        owner.unlogged.push((Timestamp::now(), Event::Started(Box::new(start))));
        owner.claim(Some(Vec::new()), input.into_iter().chain(fault.map(Input::Fail)).collect()).await?;
        Ok(Prepared::Owner(owner))
    }

    /// The run has a log.
    async fn take_up(&mut self, replayed: Replayed, verdict: Verdict) -> Result<Prepared> {
        let (leader, run) = (self.leader, &replayed.run);
        let lives_on_this = run.owner().is_some_and(|owner| self.is_own(owner.1));
        if lives_on_this && run.parked_for().is_some() && verdict == Verdict::GoOn {
            // Whoever parked it may acknowledge this message at any moment, which would leave a claim with no lease.
            let owner = Owner::new(leader, self.delivery, replayed, None);
            return Box::pin(owner.release(&self.key)).await.map(Prepared::Done);
        }
        let (mut unblocks, mut inputs) = (Some(Vec::new()), Vec::new());
        let instead = match &self.request {
            // What the message says was logged together with its claim.
            _ if lives_on_this => self.resume(run, verdict),
            Request::Submission(submission) => Some(Prepared::Done(self.repeated(submission, run).await?)),
            _ if run.was_claimed_under(self.delivery.raw.sequence) => Some(Prepared::Done(AckAction::Ack)),
            _ if run.finished.is_some() => Some(self.too_late("had ended already").await),
            Request::Control { input, .. } => {
                unblocks = unblocks.filter(|_| input.is_some());
                inputs.extend(input.clone());
                None
            }
            // Its owner may be about to log that the nested run is parked, so this claim is needed even if it has one.
            Request::Wake(_, Some(child)) => {
                unblocks = Some(run.task_of_child(child).into_iter().collect());
                run.task_of_child(child).is_none().then_some(Prepared::Done(AckAction::Ack))
            }
            // Whoever parks it next sees to its waking.
            Request::Wake(_, None) => (run.is_active() && !is_overdue(run)).then_some(Prepared::Done(AckAction::Ack)),
        };
        if let Some(instead) = instead {
            leader.registry.keep(&self.key, replayed);
            return Ok(instead);
        }
        inputs.extend((verdict == Verdict::SetAside).then(|| Input::Fail(crash_loop::fault(&self.key.1))));
        let mut owner = Owner::new(leader, self.delivery, replayed, self.run_permit.take());
        owner.claim(unblocks, inputs).await?;
        Ok(Prepared::Owner(owner))
    }

    /// The run's own message has come again. `None` if the run is to be claimed now.
    fn resume(&self, run: &Run, verdict: Verdict) -> Option<Prepared> {
        if self.run_permit.is_some() || verdict != Verdict::GoOn || is_overdue(run) {
            return None;
        }
        let (queue, bytes) = (self.leader.queue_of(run), run.footprint());
        let has_work = run.is_active() && run.effects().iter().any(Effect::needs_room);
        has_work.then(|| Prepared::NeedsRoom { queue, bytes, deadline: run.deadline() })
    }

    /// A TASK for a run that another message has begun.
    async fn repeated(&self, submission: &Submission, run: &Run) -> Result<AckAction> {
        if !submission.conflicts_with(self.leader, &run.start).await? {
            return Ok(AckAction::Ack);
        }
        let why = format!("run {} exists already, with another target or input", self.key.1);
        Ok(self.leader.refuse(self.delivery, Refusal::new(Cause::Conflict, why)).await)
    }

    async fn too_late(&self, why: &str) -> Prepared {
        Prepared::Done(match self.request {
            Request::Control { from_leader: false, .. } => {
                self.leader
                    .refuse(self.delivery, Refusal::new(Cause::Conflict, format!("run {} {why}", self.key.1)))
                    .await
            }
            _ => AckAction::Ack,
        })
    }
}

fn is_overdue(run: &Run) -> bool {
    run.deadline().is_some_and(|deadline| deadline <= Timestamp::now())
}

/// The TASK of a run that no leader has begun.
enum Pending {
    No,
    Queued(Box<Submission>, u64),
    /// It is no longer at this sequence.
    Gone(u64),
}

impl Leader {
    async fn pending_message(&self, root: &str, run: &str) -> Result<Option<u64>> {
        Ok(retry_forever("read the index", || self.bus.index().get(root, run))
            .await?
            .and_then(|listing| listing.message))
    }

    async fn pending(&self, root: &str, run: &str) -> Result<Pending> {
        let Some(message) = self.pending_message(root, run).await? else { return Ok(Pending::No) };
        let queued = retry_forever("read the inbox", || self.bus.inboxes().get(message)).await?;
        let found = queued.and_then(|queued| self.open_submission(&queued.raw, None).ok());
        Ok(found
            .filter(|found| found.frame.address.task == run)
            .map_or(Pending::Gone(message), |found| Pending::Queued(Box::new(found), message)))
    }

    pub(super) fn queue_of(&self, run: &Run) -> Arc<Queue> {
        self.admission.queue(Lane::queue(run.depth(), &run.start.target))
    }

    pub(super) async fn read(&self, (root, run): &Key) -> Result<Read> {
        Ok(match retry_forever("read a run's log", || Log::read(&self.bus, root, run)).await? {
            (log, Some(run)) => Read::Run(Replayed { log, run: Box::new(run), payloads: WorkingSet::new(root) }),
            (log, None) => Read::Empty(log),
        })
    }

    /// Goes on from the state that this leader has kept, if the log still begins with it.
    pub(super) async fn read_kept(&self, key: &Key) -> Result<Read> {
        if let Some(Replayed { mut log, run, payloads }) = self.registry.take_kept(key) {
            let mut run = Some(*run);
            if let (Ok(false), Some(run)) = (log.catch_up(&mut run).await, run) {
                return Ok(Read::Run(Replayed { log, run: Box::new(run), payloads }));
            }
        }
        self.read(key).await
    }
}
