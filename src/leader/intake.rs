//! Serving the lanes of the leader's inbox: each message is checked, turned into a [`Request`] and given to a
//! [`Claimant`].
//!
//! | Lane | Carries | Handler |
//! |---|---|---|
//! | one for each depth of nesting | TASKs that ask for runs | `handle_submission` |
//! | a queue for each target and depth | TASKs and wake-ups that wait for room | `handle_queued` |
//! | control | cancels, answers, signals, requests to forget, and wake-ups that must not wait | `handle_control` |

use std::sync::Arc;
use std::time::Duration;

use super::Leader;
use super::admission::{Arrival, Ticket};
use super::claim::{Claimant, Request};
use super::submission::Submission;
use crate::bus::{Delivery, retry_forever};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Answer, Body, Cause, Domain, ForgetBody, Frame, LEADER, Refusal, Sealed, SignalBody, Wake};
use crate::replica::{AckAction, Permit};
use crate::run::{BASE_FOOTPRINT, Input, KeyInput};
use crate::sync::lock;
use crate::telemetry::export_lag;
use crate::text::clip;

/// How many messages of the control lane are handled at once. Each needs its [`Permit`] only until it is logged.
const CONTROL_PERMITS: usize = 32;
/// How many messages of each other lane are handled at once. Each needs its [`Permit`] only until its run has been
/// admitted, or has moved to its queue.
const INTAKE_PERMITS: usize = 256;

/// What a message of the control lane asks for.
enum Control {
    Run(Box<Request>),
    Forget { request: String, body: ForgetBody },
}

impl Leader {
    /// Starts serving a lane of the leader's inbox, unless this replica serves it already.
    pub(super) fn serve_lane(self: &Arc<Self>, lane: &Lane) {
        if !lock(&self.served_lanes).insert(lane.clone()) {
            return;
        }
        let leader = self.clone();
        let replica = self.replica.clone();
        let lane = lane.clone();
        self.lane_loops.spawn(async move {
            let lanes = vec![lane.clone()];
            if lane.queue_of().is_some() {
                let queue = leader.admission.queue(lane);
                let gate = Some(queue.gate());
                let handle =
                    move |delivery, permit| leader.clone().handle_queued(delivery, permit, queue.ticket_from_lane());
                replica.serve(lanes, INTAKE_PERMITS, gate, handle).await;
            } else if lane == Lane::control() {
                let handle = move |delivery, permit| leader.clone().handle_control(delivery, permit);
                replica.serve(lanes, CONTROL_PERMITS, None, handle).await;
            } else {
                let handle = move |delivery, permit| leader.handle_submission(delivery, permit);
                replica.serve(lanes, INTAKE_PERMITS, None, handle).await;
            }
        });
    }

    /// Handles a TASK, which may be for a new run, for a run that was submitted twice, or for one whose owner has gone.
    ///
    /// A new run gets its `RunPermit` or its turn in a queue before the future is returned. That is what keeps runs in
    /// the order in which they were submitted.
    fn handle_submission(
        self: &Arc<Self>,
        delivery: Delivery,
        permit: Permit,
    ) -> impl Future<Output = AckAction> + use<> {
        let opened = self.open_submission(&delivery.raw, delivery.trace.as_deref()).map(Box::new);
        let arrival = match &opened {
            Ok(submission) if delivery.count == 1 => self.request_admission(submission),
            _ => None,
        };
        let leader = self.clone();
        async move {
            let handled = match (opened, arrival) {
                _ if leader.replica.stopping.is_cancelled() => Ok(AckAction::HandBack(Duration::ZERO)),
                (Err(refusal), _) => Ok(Box::pin(leader.refuse(&delivery, refusal)).await),
                (Ok(submission), Some(Arrival::MustQueue(pending_move, turn))) => {
                    Box::pin(leader.move_to_queue(&delivery, &submission, pending_move, turn)).await
                }
                (Ok(submission), arrival) => {
                    let run_permit = arrival.and_then(Arrival::into_permit);
                    let request = Request::Submission(submission);
                    Claimant::new(&leader, &delivery, request, permit, run_permit).claim_and_drive().await
                }
            };
            Box::pin(leader.finish_handling(&delivery, handled)).await
        }
    }

    /// Asks for room for a new run. Returns `None` for a run that will fail at once, and so needs none. A run that may
    /// have to wait for its time or its key asks only after that, so that it delays no other.
    pub(super) fn request_admission(&self, submission: &Submission) -> Option<Arrival> {
        if submission.has_prelude(self) {
            return None;
        }
        let lane = submission.queue_lane(self)?;
        Some(self.admission.queue(lane).arrive(submission.estimated_bytes()))
    }

    /// Handles a TASK or a wake-up that has reached the front of its queue.
    async fn handle_queued(self: Arc<Self>, delivery: Delivery, permit: Permit, ticket: Ticket) -> AckAction {
        let handled = match self.open_queued(&delivery) {
            Ok((bytes, request)) => match self.replica.stopping.run_until_cancelled(ticket.admit(bytes)).await {
                Some(run_permit) => {
                    Claimant::new(&self, &delivery, request, permit, Some(run_permit)).claim_and_drive().await
                }
                None => Ok(AckAction::HandBack(Duration::ZERO)),
            },
            Err(refusal) => Ok(Box::pin(self.refuse(&delivery, refusal)).await),
        };
        Box::pin(self.finish_handling(&delivery, handled)).await
    }

    /// Handles a CANCEL, an ANSWER, a SIGNAL, a FORGET or a wake-up. It takes effect at once, however full the run's
    /// queue is.
    async fn handle_control(self: Arc<Self>, delivery: Delivery, mut permit: Permit) -> AckAction {
        let handled = match Box::pin(self.open_control(&delivery)).await {
            _ if self.replica.stopping.is_cancelled() => Ok(AckAction::HandBack(Duration::ZERO)),
            Ok(Ok(Control::Run(request))) => {
                Claimant::new(&self, &delivery, *request, permit, None).claim_and_drive().await
            }
            Ok(Ok(Control::Forget { request, body })) => {
                permit.release();
                Box::pin(self.forget(&request, body)).await
            }
            Ok(Err(refusal)) => Ok(Box::pin(self.refuse(&delivery, refusal)).await),
            Err(error) => Err(error),
        };
        Box::pin(self.finish_handling(&delivery, handled)).await
    }

    fn open_fresh_frame(&self, delivery: &Delivery) -> Result<Frame, Refusal> {
        let frame = self.bus.frames().open_mine(&delivery.raw)?;
        self.bus.frames().check_fresh(&frame, &delivery.raw)?;
        Ok(frame)
    }

    /// Reads a message of a queue. Returns the bytes of memory that its run asks for, and the request.
    fn open_queued(&self, delivery: &Delivery) -> Result<(u64, Request), Refusal> {
        let frame = self.open_fresh_frame(delivery)?;
        match &frame.body {
            Body::Task(task) if frame.from == LEADER && task.moved.is_some() => {
                let submission = Box::new(self.open_submission(&delivery.raw, delivery.trace.as_deref())?);
                Ok((submission.estimated_bytes(), Request::Submission(submission)))
            }
            Body::Progress(progress) if frame.from == LEADER && progress.wake.is_some() => {
                let bytes = progress.wake.as_ref().map_or(0, |wake| wake.bytes).max(BASE_FOOTPRINT);
                Ok((bytes, Request::Wake { address: frame.address, child: None }))
            }
            other => {
                Err(Refusal::new(Cause::NotAllowed, format!("this {} does not belong in a queue", other.method())))
            }
        }
    }

    /// Reads a message of the control lane. The inner error refuses the message, and the outer one means that it could
    /// not be checked.
    async fn open_control(&self, delivery: &Delivery) -> Result<Result<Control, Refusal>> {
        let frame = match self.open_fresh_frame(delivery) {
            Ok(frame) => frame,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if let Err(refusal) = retry_forever("check an answer", || self.bus.frames().check_limits(&frame)).await? {
            return Ok(Err(refusal));
        }
        if matches!(&frame.body, Body::Signal(body) if matches!(**body, SignalBody::Send(_))) {
            self.replica.stopping.run_until_cancelled(self.await_earlier_signal(delivery, &frame.address.run)).await;
        }
        Ok(match frame.body {
            Body::Forget(body) => match body.check() {
                Ok(()) => Ok(Control::Forget { request: frame.address.run, body }),
                Err(why) => Err(Refusal::new(Cause::Malformed, why)),
            },
            _ => control_request(frame).map(|request| Control::Run(Box::new(request))),
        })
    }

    /// Records a refused message as a dead letter, and as a rule removes it from the inbox. The exception is a message
    /// that another leader has signed with a key that is unknown here: it may be all that keeps a run alive.
    pub(super) async fn refuse(&self, delivery: &Delivery, refusal: Refusal) -> AckAction {
        let raw = &delivery.raw;
        self.bus.dead_letters().record(raw, &refusal).await;
        let may_be_from_peer = refusal.cause == Cause::UnknownKey
            && Sealed::self_signed(Domain::Frame, &raw.subject, &raw.payload).is_some_and(|seal| seal.signer == LEADER);
        if may_be_from_peer { AckAction::HandBack(self.bus.limits.lease.0) } else { AckAction::Ack }
    }

    /// The last step of every handler. After an error, such as a log that this replica cannot read, the message is
    /// handed back. The run then halts but loses nothing, and a later deployment may be able to continue it.
    async fn finish_handling(&self, delivery: &Delivery, handled: Result<AckAction>) -> AckAction {
        // The ack waits until the run's last spans are exported. If this replica dies before that, the message is
        // redelivered and another replica emits them.
        if let (Ok(AckAction::Ack), Some(lag)) = (&handled, export_lag()) {
            self.replica.stopping.run_until_cancelled(tokio::time::sleep(lag)).await;
        }
        match handled {
            Ok(action) => action,
            Err(error) => {
                let refusal = Refusal::new(Cause::Unreadable, error.to_string());
                self.bus.dead_letters().record(&delivery.raw, &refusal).await;
                AckAction::HandBack(self.bus.limits.lease.0)
            }
        }
    }
}

fn control_request(Frame { address, body, from, .. }: Frame) -> Result<Request, Refusal> {
    let from_leader = from == LEADER;
    let input = match body {
        Body::Cancel(cancel) => Some(Input::Cancel { reason: cancel.reason }),
        Body::Answer(answer) => {
            let by = clip(&answer.by, 4000);
            let reason = answer.reason.as_ref().map(|reason| clip(reason, 4000));
            Some(Input::Answer(Box::new(Answer { by, reason, ..answer })))
        }
        Body::Signal(signal) => {
            if let Err(why) = signal.check() {
                return Err(Refusal::new(Cause::Malformed, why));
            }
            Some(Input::Signal(signal))
        }
        Body::Progress(progress) if from_leader => match progress.wake {
            Some(Wake { key: Some(notice), .. }) => Some(Input::Key(KeyInput::Notice(notice))),
            Some(wake) => return Ok(Request::Wake { address, child: wake.child }),
            None => None,
        },
        other => {
            let why = format!("this {} does not belong in the control lane", other.method());
            return Err(Refusal::new(Cause::NotAllowed, why));
        }
    };
    Ok(Request::Control { address, input, from_leader })
}
