//! From a message in one of the leader's lanes to a request about a run, with a permit if it needs one first.

use std::sync::Arc;
use std::time::Duration;

use super::Leader;
use super::admission::{Arrival, Move, Queue, Ticket};
use super::claim::{Claimant, Request};
use super::submission::Submission;
use crate::bus::{Alarm, Delivery, IndexRecord, Turn, retry_forever};
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Answer, Body, Cause, Domain, Frame, LEADER, Refusal, Sealed};
use crate::replica::{AckAction, Permit};
use crate::run::{BASE_FOOTPRINT, Input};
use crate::sync::lock;

/// Cancels, answers and wake-ups in hand at once. Each needs its slot only until it is logged.
const CONTROL_SLOTS: usize = 32;
/// Messages of another lane in hand at once. Each needs its slot only until it has a permit, or has moved to its queue.
const INTAKE_SLOTS: usize = 256;

impl Leader {
    /// Starts serving a lane of the leader's inbox, unless it does already.
    pub(super) fn serve_lane(self: &Arc<Self>, lane: &Lane) {
        if !lock(&self.lanes).insert(lane.clone()) {
            return;
        }
        let (leader, replica, lane) = (self.clone(), self.replica.clone(), lane.clone());
        self.lane_loops.spawn(async move {
            let lanes = vec![lane.clone()];
            if lane.queue_of().is_some() {
                let queue = leader.admission.queue(lane);
                let gate = Some(queue.gate());
                let take =
                    move |delivery, permit| leader.clone().take_queued(delivery, permit, queue.ticket_from_lane());
                replica.serve(lanes, INTAKE_SLOTS, gate, take).await;
            } else if lane == Lane::control() {
                replica
                    .serve(lanes, CONTROL_SLOTS, None, move |delivery, permit| {
                        leader.clone().take_control(delivery, permit)
                    })
                    .await;
            } else {
                replica
                    .serve(lanes, INTAKE_SLOTS, None, move |delivery, permit| leader.take_run(delivery, permit))
                    .await;
            }
        });
    }

    /// A TASK: a new run, the same run asked for again, or one whose owner has gone. New runs get their permits, or
    /// their places in a queue, before this returns, and so in the order in which they were submitted.
    fn take_run(self: &Arc<Self>, delivery: Delivery, permit: Permit) -> impl Future<Output = AckAction> + use<> {
        let opened = self.open_submission(&delivery.raw, delivery.trace.as_deref()).map(Box::new);
        let arrival =
            opened.as_ref().ok().filter(|_| delivery.count == 1).and_then(|submission| self.arrive(submission));
        let leader = self.clone();
        async move {
            let handled = match (opened, arrival) {
                _ if leader.replica.stopping.is_cancelled() => Ok(AckAction::HandBack(Duration::ZERO)),
                (Err(refusal), _) => Ok(Box::pin(leader.refuse(&delivery, refusal)).await),
                (Ok(submission), Some(Arrival::MustQueue(moving, turn))) => {
                    Box::pin(leader.move_to_queue(&delivery, &submission, moving, turn)).await
                }
                (Ok(submission), arrival) => {
                    let run_permit =
                        if let Some(Arrival::Admitted(run_permit)) = arrival { Some(run_permit) } else { None };
                    Claimant::new(&leader, &delivery, Request::Submission(submission), permit, run_permit)
                        .see_through()
                        .await
                }
            };
            Box::pin(leader.conclude(&delivery, handled)).await
        }
    }

    /// `None` for a run that will fail at once.
    pub(super) fn arrive(&self, submission: &Submission) -> Option<Arrival> {
        let lane = submission.queue(self)?;
        Some(self.admission.queue(lane).arrive(submission.bytes()))
    }

    /// A TASK or a wake-up that has waited for its turn.
    async fn take_queued(self: Arc<Self>, delivery: Delivery, permit: Permit, ticket: Ticket) -> AckAction {
        let opened = self.open_fresh(&delivery).and_then(|frame| match &frame.body {
            Body::Task(task) if frame.from == LEADER && task.moved.is_some() => {
                let submission = Box::new(self.open_submission(&delivery.raw, delivery.trace.as_deref())?);
                Ok((submission.bytes(), Request::Submission(submission)))
            }
            Body::Progress(progress) if frame.from == LEADER && progress.wake.is_some() => {
                let bytes = progress.wake.as_ref().map_or(0, |wake| wake.bytes).max(BASE_FOOTPRINT);
                Ok((bytes, Request::Wake(frame.address, None)))
            }
            other => {
                Err(Refusal::new(Cause::NotAllowed, format!("this {} does not belong in a queue", other.method())))
            }
        });
        let handled = match opened {
            Ok((bytes, request)) => match self.replica.stopping.run_until_cancelled(ticket.admit(bytes)).await {
                Some(run_permit) => {
                    Claimant::new(&self, &delivery, request, permit, Some(run_permit)).see_through().await
                }
                None => Ok(AckAction::HandBack(Duration::ZERO)),
            },
            Err(refusal) => Ok(Box::pin(self.refuse(&delivery, refusal)).await),
        };
        Box::pin(self.conclude(&delivery, handled)).await
    }

    /// A CANCEL, an ANSWER or a wake-up. It takes effect at once, however full the run's queue is.
    async fn take_control(self: Arc<Self>, delivery: Delivery, permit: Permit) -> AckAction {
        let handled = match Box::pin(self.open_control(&delivery)).await {
            _ if self.replica.stopping.is_cancelled() => Ok(AckAction::HandBack(Duration::ZERO)),
            Ok(Ok(request)) => Claimant::new(&self, &delivery, request, permit, None).see_through().await,
            Ok(Err(refusal)) => Ok(Box::pin(self.refuse(&delivery, refusal)).await),
            Err(error) => Err(error),
        };
        Box::pin(self.conclude(&delivery, handled)).await
    }

    fn open_fresh(&self, delivery: &Delivery) -> Result<Frame, Refusal> {
        let frame = self.bus.frames().open_mine(&delivery.raw)?;
        self.bus.frames().check_fresh(&frame, &delivery.raw).map(|()| frame)
    }

    async fn open_control(&self, delivery: &Delivery) -> Result<Result<Request, Refusal>> {
        let frame = match self.open_fresh(delivery) {
            Ok(frame) => frame,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if let Err(refusal) = retry_forever("check an answer", || self.bus.frames().check_limits(&frame)).await? {
            return Ok(Err(refusal));
        }
        let Frame { address, body, from, .. } = frame;
        let from_leader = from == LEADER;
        let input = match body {
            Body::Cancel(cancel) => Some(Input::Cancel { reason: cancel.reason }),
            Body::Answer(answer) => {
                let clip = |text: &String| crate::text::clip(text, 4000);
                let (by, reason) = (clip(&answer.by), answer.reason.as_ref().map(clip));
                Some(Input::Answer(Box::new(Answer { by, reason, ..answer })))
            }
            Body::Progress(progress) if from_leader => match progress.wake {
                Some(wake) => return Ok(Ok(Request::Wake(address, wake.child))),
                None => None,
            },
            other => {
                let why = format!("this {} does not belong in the control lane", other.method());
                return Ok(Err(Refusal::new(Cause::NotAllowed, why)));
            }
        };
        Ok(Ok(Request::Control { address, input, from_leader }))
    }

    /// Takes a TASK out of the way of other targets' runs. Its run stays pending.
    pub(super) async fn move_to_queue(
        self: &Arc<Self>,
        delivery: &Delivery,
        submission: &Submission,
        moving: Move,
        turn: Turn,
    ) -> Result<AckAction> {
        let (address, lane) = (&submission.frame.address, &moving.0.lane);
        self.open_queue(&moving.0).await?;
        if let Some(deadline) = self.project.system.workflows.get(submission.target()).and_then(|flow| flow.deadline) {
            let alarm = Alarm::at(delivery.raw.time + deadline.0, &address.root, &address.task);
            retry_forever("set an alarm", || self.bus.alarms().set(&alarm)).await?;
        }
        let message = match self
            .bus
            .inboxes()
            .send_in_order(lane, address, submission.moved(), delivery.trace.as_deref(), turn)
            .await
        {
            Ok(message) => message,
            Err(error) => return Ok(self.try_later(&error)),
        };
        moving.has_arrived();
        let listing =
            IndexRecord::pending(&address.root, &address.task, submission.target(), delivery.raw.time, message);
        retry_forever("write the index", || self.bus.index().put(&listing)).await?;
        Ok(AckAction::Ack)
    }

    /// Puts a parked run at the end of its queue.
    pub(super) async fn wake_in_turn(
        self: &Arc<Self>,
        queue: &Arc<Queue>,
        address: &Address,
        bytes: u64,
    ) -> Result<()> {
        self.open_queue(queue).await?;
        let wake = super::wake_up("its turn has come", crate::protocol::Wake { child: None, bytes });
        self.bus.inboxes().send(LEADER, &queue.lane, address, wake, None, None).await?;
        queue.add_to_backlog();
        Ok(())
    }

    async fn open_queue(self: &Arc<Self>, queue: &Queue) -> Result<()> {
        retry_forever("open a queue", || self.bus.lanes().open(LEADER, &queue.lane)).await?;
        self.serve_lane(&queue.lane);
        Ok(())
    }

    /// A message whose run cannot be queued stays where it is, and the broker offers it again.
    pub(super) fn try_later(&self, error: &crate::error::Error) -> AckAction {
        let limits = &self.bus.limits;
        AckAction::HandBack(if error.kind() == ErrorKind::InboxFull { limits.lease.0 } else { limits.renewal() })
    }

    /// What another leader has sent under a key that is unknown here may be all that keeps a run alive, so it stays.
    pub(super) async fn refuse(&self, delivery: &Delivery, refusal: Refusal) -> AckAction {
        let raw = &delivery.raw;
        self.bus.dead_letters().record(raw, &refusal).await;
        let may_be_a_peers = refusal.cause == Cause::UnknownKey
            && Sealed::self_signed(Domain::Frame, &raw.subject, &raw.payload).is_some_and(|seal| seal.signer == LEADER);
        if may_be_a_peers { AckAction::HandBack(self.bus.limits.lease.0) } else { AckAction::Ack }
    }

    /// A log that this replica cannot read halts its run and loses nothing: a later deployment may be able to.
    async fn conclude(&self, delivery: &Delivery, handled: Result<AckAction>) -> AckAction {
        // If this replica dies with the run's last spans unsent, the message comes back and another emits them.
        if let (Ok(AckAction::Ack), Some(lag)) = (&handled, crate::telemetry::export_lag()) {
            self.replica.stopping.run_until_cancelled(tokio::time::sleep(lag)).await;
        }
        match handled {
            Ok(disposal) => disposal,
            Err(error) => {
                self.bus
                    .dead_letters()
                    .record(&delivery.raw, &Refusal::new(Cause::Unreadable, error.to_string()))
                    .await;
                AckAction::HandBack(self.bus.limits.lease.0)
            }
        }
    }
}
