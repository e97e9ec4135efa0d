//! The path of one incoming message, from its delivery to its `consumed` event.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::SpanKind;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::job::Job;
use super::state::Host;
use super::watchdog::run_with_watchdog;
use crate::bus::Delivery;
use crate::error::Result;
use crate::mail::{Mailer, MessageEvent};
use crate::protocol::{Address, ErrorClass, Message, Origin, Payload, TaskContext, TaskError, Timestamp, code, new_id};
use crate::replica::{AckAction, HeldAttempt, Permit};
use crate::telemetry::{Span, TraceParent, messaging};
use crate::text::printable;

/// How one start of a message's handler ended.
enum HandlerResult {
    /// The handler succeeded, or the agent has none.
    Done,
    /// The replica stopped the handler. The message goes back to the inbox, and the start does not count.
    Interrupted,
    /// The handler failed, and is to be started again after the pause.
    Retry { pause: Duration, error: TaskError },
    /// The handler failed, and will not be started again.
    Failed(TaskError),
}

impl Host {
    pub async fn handle_message(self: Arc<Self>, mailer: Arc<Mailer>, delivery: Delivery, permit: Permit) -> AckAction {
        match mailer.open(&delivery.raw) {
            Ok(message) => self.process_message(&mailer, &delivery, permit, &message).await.unwrap_or_else(|error| {
                tracing::error!("cannot take in a message: {error}");
                AckAction::HandBack(self.bus.limits.lease.0)
            }),
            Err(refusal) => {
                self.bus.dead_letters().record(&delivery.raw, &refusal).await;
                AckAction::Ack
            }
        }
    }

    async fn process_message(
        &self,
        mailer: &Mailer,
        delivery: &Delivery,
        mut permit: Permit,
        message: &Message,
    ) -> Result<AckAction> {
        let parent = delivery.trace.as_deref().and_then(TraceParent::parse);
        let mut job = self.job_for(message, TraceParent::derive(parent, &new_id()));
        let cause = job.send_context(None).cause;
        if !mailer.admit(message, delivery.raw.time, &cause).await? {
            return Ok(AckAction::Ack);
        }
        // A message with a long delay waits in the broker. One with a short delay, or one that waits for a tick, waits
        // in this replica, without a permit.
        let wait = message.deliver_at.map_or(Duration::ZERO, |at| at.since(Timestamp::now()));
        if wait > self.bus.limits.lease.0 * 2 {
            return Ok(AckAction::HandBack(wait.min(Duration::from_secs(3600))));
        }
        let Some(hold) =
            self.replica.stopping.run_until_cancelled(self.await_due(mailer, &mut permit, message, wait)).await
        else {
            return Ok(AckAction::HandBack(Duration::ZERO));
        };
        if mailer.find_event(&message.id, "consumed").await?.is_some() {
            return Ok(AckAction::Ack);
        }
        let start = Timestamp::now();
        mailer.deliver(message, &cause).await?;

        let should_remember = self.agent.message_policy.keeps(message, self.handlers.message.is_some());
        if should_remember == Ok(true) {
            mailer.remember(message, &cause).await?;
        }
        job.cancelled = hold.cancelled.child_token();
        let trace = job.trace;
        let (hand_back_for, handler_error) = match self.run_message_handler(mailer, job, permit).await? {
            HandlerResult::Done => (None, None),
            HandlerResult::Interrupted => (Some(Duration::ZERO), None),
            HandlerResult::Retry { pause, error } => (Some(pause), Some(error)),
            HandlerResult::Failed(error) => (None, Some(error)),
        };
        let error = handler_error.or(should_remember.err().map(|why| TaskError::permanent(code::TEMPLATE, why)));
        Span::emit(|| {
            Some(Span {
                id: trace,
                parent,
                name: format!("process {}", message.recipient),
                kind: SpanKind::Consumer,
                start,
                end: Timestamp::now(),
                attributes: messaging("process", &message.recipient, &message.id),
                error: error.clone(),
            })
        });
        if let Some(error) = &error {
            tracing::warn!("message {}: {}", printable(&message.id), printable(&error.message));
        }
        if let Some(pause) = hand_back_for {
            return Ok(AckAction::HandBack(pause));
        }
        if mailer.find_event(&message.id, "remembered").await?.is_none() {
            mailer.record(MessageEvent::new("ignored", &message.id, &cause)).await?;
        }
        let mut consumed = MessageEvent::new("consumed", &message.id, &cause);
        if let Some(error) = error {
            consumed = consumed.with_reason(&error.code, &error.message);
        }
        mailer.record(consumed).await?;
        Ok(AckAction::Ack)
    }

    /// Waits until the message is due, and no replica is handling a copy of it.
    async fn await_due(&self, mailer: &Mailer, permit: &mut Permit, message: &Message, wait: Duration) -> HeldAttempt {
        if !wait.is_zero() || !mailer.has_reached(message.deliver_tick).await {
            permit.release();
            sleep(wait).await;
            mailer.await_tick(message.deliver_tick).await;
        }
        loop {
            permit.reacquire().await;
            if let Some(hold) = self.replica.hold(&message.id).filter(|_| !self.is_held_elsewhere(&message.id)) {
                return hold;
            }
            permit.release();
            sleep(self.bus.limits.renewal() / 5).await;
        }
    }

    async fn run_message_handler(&self, mailer: &Mailer, mut job: Job, mut permit: Permit) -> Result<HandlerResult> {
        let Some(handler) = &self.handlers.message else { return Ok(HandlerResult::Done) };
        let id = job.address.task.clone();
        let started = mailer.count_start(&id).await?;
        let attempt = started.counted;
        if attempt > self.agent.max_attempts.max(self.bus.limits.deliveries.get()) {
            let why =
                format!("its handler was started {} times, and did not finish (`limits.deliveries`)", attempt - 1);
            return Ok(HandlerResult::Failed(TaskError::permanent(code::CRASH_LOOP, why)));
        }
        let (progress, reports) = mpsc::channel(256);
        job.progress = progress;
        job.address.attempt = attempt;
        // A handler that is paused gives up its permit, since the reply that it waits for may need one.
        let mut waiting = job.activity.waiting.subscribe();
        let release_permit_when_paused = async {
            if waiting.wait_for(|count| *count > 0).await.is_ok() {
                permit.release();
            }
            pending().await
        };
        let handling = run_with_watchdog(&self.replica, handler, job, reports, false, self.agent.timeout.0, pending());
        let outcome = tokio::select! {
            outcome = handling => outcome,
            () = release_permit_when_paused => None,
        };
        let Some(outcome) = outcome else {
            mailer.record_handed_back_start(&id, &started).await?;
            return Ok(HandlerResult::Interrupted);
        };
        Ok(match outcome.task_error() {
            None => HandlerResult::Done,
            Some(error) if error.class == ErrorClass::Retryable && attempt < self.agent.max_attempts => {
                HandlerResult::Retry { pause: Duration::from_millis(500) * 2_u32.pow((attempt - 1).min(7)), error }
            }
            Some(error) => HandlerResult::Failed(error),
        })
    }

    /// A message is handled as a task that belongs to no run, and that has the message's id.
    fn job_for(&self, message: &Message, trace: TraceParent) -> Job {
        Job {
            address: Address { task: message.id.clone(), ..Address::default() },
            suspensions: 0,
            step: None,
            input: Payload::of(message),
            contract: None,
            context: TaskContext::default(),
            shared: None,
            tokens_left: None,
            origin: Some(Origin { message_id: message.id.clone(), hops: message.hops }),
            replay: None,
            trace,
            resources: self.resources.clone(),
            activity: Arc::default(),
            progress: mpsc::channel(1).0,
            cancelled: Default::default(),
        }
    }
}
