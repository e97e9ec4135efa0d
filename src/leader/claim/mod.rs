//! Deciding whether a message makes this replica the owner of a run.
//!
//! This file has the loop that locks the run within the replica and logs the claim. `prepare` has one round of that
//! loop: it reads the run's log, and works out what the message means for the run as it is now.

mod prepare;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use self::prepare::Prepared;
use super::admission::{Queue, RunPermit};
use super::owner::{Command, MailboxItem, MovedChild, Owner};
use super::registry::{LocalOwner, LockOutcome, RunLock};
use super::replay::{LogContents, RunKey};
use super::submission::Submission;
use super::{Leader, crash_loop};
use crate::bus::{Appended, Delivery};
use crate::error::Result;
use crate::protocol::{Address, Cause, Refusal, Timestamp};
use crate::replica::{AckAction, Permit};
use crate::run::{Input, Run};

/// What a message asks of a run.
pub(super) enum Request {
    Submission(Box<Submission>),
    /// A CANCEL, an ANSWER or a SIGNAL. Without an input, it is a wake-up that does not say which nested run has moved
    /// on.
    Control {
        address: Address,
        input: Option<Input>,
        from_leader: bool,
    },
    /// A wake-up. `child` is the nested run that has moved on, if that is the reason for it.
    Wake {
        address: Address,
        child: Option<String>,
    },
}

/// The handler of one message, from its arrival until it has produced an [`Owner`] or is no longer needed.
pub(super) struct Claimant<'a> {
    leader: &'a Arc<Leader>,
    delivery: &'a Delivery,
    key: RunKey,
    request: Request,
    /// Counts the message against the limit of its lane.
    permit: Permit,
    /// Counts the run against `leader.concurrency` and the memory budget.
    run_permit: Option<RunPermit>,
    /// Whether to treat the run as new without reading its log.
    assume_new: bool,
    /// The sequence of the run's queued TASK, if this message starts the run in its place.
    replaced_task: Option<u64>,
    /// When the guard of the claim is first checked, if one has been set.
    guarded_until: Option<Timestamp>,
}

enum ClaimOutcome {
    /// The claim is logged, and this replica owns the run.
    Claimed(Box<Owner>, RunLock),
    /// The message has produced no owner, and this is what to do with it.
    Done(AckAction),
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
            Request::Control { address, .. } | Request::Wake { address, .. } => {
                (address.root.clone(), address.run.clone())
            }
        };
        // Nearly every first delivery of a TASK is for a new run. If this one is not, the first append fails.
        let assume_new =
            delivery.count == 1 && matches!(request, Request::Submission(_)) && !leader.is_old_message(delivery);
        Box::new(Self {
            leader,
            delivery,
            key,
            request,
            permit,
            run_permit,
            assume_new,
            replaced_task: None,
            guarded_until: None,
        })
    }

    /// Claims the run if the message calls for that, and drives it. Returns what to do with the message.
    pub async fn claim_and_drive(mut self: Box<Self>) -> Result<AckAction> {
        if self.run_permit.is_some() {
            self.permit.release();
        }
        match Box::pin(self.claim()).await? {
            ClaimOutcome::Claimed(owner, run_lock) => {
                // This frees the lane's permit and the request, which the run does not need while it is driven.
                drop(self);
                owner.drive(run_lock).await
            }
            ClaimOutcome::Done(action) => Ok(action),
        }
    }

    async fn claim(&mut self) -> Result<ClaimOutcome> {
        let leader = self.leader;
        loop {
            let run_lock = match leader.registry.lock_run(&self.key).await {
                LockOutcome::Acquired(run_lock) => run_lock,
                LockOutcome::Owned(owner, owner_exit) => {
                    if let Some(action) = Box::pin(self.pass_to_local_owner(owner)).await? {
                        return Ok(ClaimOutcome::Done(action));
                    }
                    self.assume_new = false;
                    if leader.replica.stopping.run_until_cancelled(owner_exit.wait()).await.is_none() {
                        return Ok(ClaimOutcome::Done(AckAction::HandBack(Duration::ZERO)));
                    }
                    continue;
                }
            };
            match self.prepare_with_crash_guard().await? {
                Prepared::Owner(mut owner) => {
                    let replaced_task = self.replaced_task.take();
                    self.guard_if_needed(&owner.run).await?;
                    if owner.commit().await? == Appended::Stored {
                        // The append may have taken so long that the message was delivered again, or the guard removed.
                        self.guard_if_needed(&owner.run).await?;
                        // Left in the queue, the TASK would take up room there, and would start the run again if it
                        // outlasted the run's log.
                        if let Some(task) = replaced_task {
                            Box::pin(leader.bus.inboxes().withdraw(task)).await;
                        }
                        return Ok(ClaimOutcome::Claimed(owner, run_lock));
                    }
                    self.run_permit = Box::pin(owner.abandon_claim()).await?;
                }
                Prepared::Done(action) => return Ok(ClaimOutcome::Done(action)),
                Prepared::NeedsRoom { queue, bytes, deadline } => {
                    // Other messages about the run, such as a cancel, must be able to claim it during the wait.
                    drop(run_lock);
                    if !Box::pin(self.wait_for_room(&queue, bytes, deadline)).await {
                        return Ok(ClaimOutcome::Done(AckAction::HandBack(Duration::ZERO)));
                    }
                }
                Prepared::Retry => {}
            }
            self.assume_new = false;
        }
    }

    /// See [`claim_guard`](super::claim_guard). A TASK needs none, since it is not acknowledged without a trace.
    async fn guard_if_needed(&mut self, run: &Run) -> Result<()> {
        if !matches!(self.request, Request::Submission(_))
            && run.is_active()
            && self.guarded_until.is_none_or(|until| until <= Timestamp::now())
            && self.delivery.may_have_twin()
        {
            let message = self.delivery.raw.sequence;
            self.guarded_until = Some(Box::pin(self.leader.guard_claim(&self.key, message)).await?);
        }
        Ok(())
    }

    /// Handles a message about a run that this replica owns already. Returns `None` if the message must be handled
    /// again once that owner has exited.
    async fn pass_to_local_owner(&mut self, owner: LocalOwner) -> Result<Option<AckAction>> {
        let message = self.delivery.raw.sequence;
        let (input, moved_child) = match &self.request {
            // The broker has redelivered the owner's own message. Both deliveries renew the same lease.
            _ if self.is_this_message(owner.message) => {
                self.run_permit = None;
                self.permit.release();
                return Ok(None);
            }
            Request::Submission(submission) => {
                self.run_permit = None;
                return match self.leader.replay(&self.key).await? {
                    LogContents::Run(replayed) if !self.is_current_claim_of(&replayed.run) => {
                        self.handle_duplicate(submission, &replayed.run).await.map(Some)
                    }
                    _ => Ok(None),
                };
            }
            Request::Control { input: Some(input), .. } => (Some(input.clone()), MovedChild::None),
            Request::Control { input: None, .. } => (None, MovedChild::Unknown),
            Request::Wake { child: Some(child), .. } => (None, MovedChild::Named(child.clone())),
            Request::Wake { child: None, .. } => (None, MovedChild::None),
        };
        let (done, logged) = oneshot::channel();
        let is_suspect = crash_loop::is_suspect(self.delivery);
        let command = Command { message, input, moved_child, is_suspect, done };
        let _ = owner.mailbox.send(Box::new(MailboxItem::Command(command)));
        Ok(logged.await.ok().map(|()| AckAction::Ack))
    }

    /// Whether `message` is the sequence of this message, or of the TASK of which this one is the queued copy.
    fn is_this_message(&self, message: u64) -> bool {
        let original = match &self.request {
            Request::Submission(submission) => submission.moved_from(),
            _ => None,
        };
        message == self.delivery.raw.sequence || Some(message) == original
    }

    /// Whether the run's latest claim was made under this message.
    fn is_current_claim_of(&self, run: &Run) -> bool {
        run.owning_message().is_some_and(|message| self.is_this_message(message))
    }

    /// Waits until the run is admitted or its deadline has come. Returns false if the message should go to another
    /// leader instead.
    async fn wait_for_room(&mut self, queue: &Arc<Queue>, bytes: u64, deadline: Option<Timestamp>) -> bool {
        let leader = self.leader;
        self.permit.release();
        let peer_may_have_room = async {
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
            () = peer_may_have_room => return false,
            () = leader.replica.stopping.cancelled() => return false,
        }
        true
    }

    /// Handles a TASK for a run that another message has started. The TASK is refused if it asks for something else.
    async fn handle_duplicate(&self, submission: &Submission, run: &Run) -> Result<AckAction> {
        if !submission.conflicts_with(self.leader, &run.start).await? {
            return Ok(AckAction::Ack);
        }
        let why = format!("run {} exists already, with another target or input", self.run_id());
        Ok(self.leader.refuse(self.delivery, Refusal::new(Cause::Conflict, why)).await)
    }

    fn root_id(&self) -> &str {
        &self.key.0
    }

    fn run_id(&self) -> &str {
        &self.key.1
    }
}
