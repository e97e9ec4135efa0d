//! One message from delivery to its `consumed` event.

use std::sync::Arc;
use std::time::Duration;

use opentelemetry::trace::SpanKind;
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Host;
use super::job::Job;
use super::watchdog::oversee;
use crate::bus::Delivery;
use crate::error::Result;
use crate::mail::{Mailer, MessageEvent};
use crate::protocol::{Address, ErrorClass, Message, Origin, Payload, TaskContext, TaskError, Timestamp, code, new_id};
use crate::replica::{AckAction, Hold, Permit};
use crate::telemetry::{Span, TraceParent};

impl Host {
    pub async fn take_message(self: Arc<Self>, post: Arc<Mailer>, delivery: Delivery, slot: Permit) -> AckAction {
        match post.open(&delivery.raw) {
            Ok(message) => self.receive(&post, &delivery, slot, &message).await.unwrap_or_else(|error| {
                tracing::error!("cannot take in a message: {error}");
                AckAction::HandBack(self.bus.limits.lease.0)
            }),
            Err(refusal) => {
                self.bus.dead_letters().record(&delivery.raw, &refusal).await;
                AckAction::Ack
            }
        }
    }

    async fn receive(
        &self,
        post: &Mailer,
        delivery: &Delivery,
        mut slot: Permit,
        message: &Message,
    ) -> Result<AckAction> {
        let parent = delivery.trace.as_deref().and_then(TraceParent::parse);
        let mut job = self.job_for(message, TraceParent::derive(parent, &new_id()));
        let cause = job.speaker(None).cause;
        if !post.admit(message, delivery.raw.time, &cause).await? {
            return Ok(AckAction::Ack);
        }
        // The broker keeps a message that waits for long, and a replica one that waits for a tick. Neither takes a slot.
        let wait = message.deliver_at.map_or(Duration::ZERO, |at| at.since(Timestamp::now()));
        if wait > self.bus.limits.lease.0 * 2 {
            return Ok(AckAction::HandBack(wait.min(Duration::from_secs(3600))));
        }
        let Some(hold) =
            self.replica.stopping.run_until_cancelled(self.await_due(post, &mut slot, message, wait)).await
        else {
            return Ok(AckAction::HandBack(Duration::ZERO));
        };
        if post.recorded(&message.id, "consumed").await?.is_some() {
            return Ok(AckAction::Ack);
        }
        let start = Timestamp::now();
        post.deliver(message, &cause).await?;

        let kept = self.agent.message_policy.keeps(message, self.handlers.message.is_some());
        if kept == Ok(true) {
            post.remember(message, &cause).await?;
        }
        job.cancelled = hold.cancelled.child_token();
        let trace = job.trace;
        let handled = self.handle(post, job, slot).await?;
        let fault = handled
            .clone()
            .err()
            .and_then(|(_, fault)| fault)
            .or(kept.err().map(|why| TaskError::permanent(code::TEMPLATE, why)));
        Span::emit(|| {
            let (name, attributes) = (
                format!("process {}", message.recipient),
                crate::telemetry::messaging("process", &message.recipient, &message.id),
            );
            Some(Span {
                id: trace,
                parent,
                name,
                kind: SpanKind::Consumer,
                start,
                end: Timestamp::now(),
                attributes,
                fault: fault.clone(),
            })
        });
        if let Some(fault) = &fault {
            tracing::warn!(
                "message {}: {}",
                crate::text::printable(&message.id),
                crate::text::printable(&fault.message)
            );
        }
        if let Err((Some(pause), _)) = handled {
            return Ok(AckAction::HandBack(pause));
        }
        if post.recorded(&message.id, "remembered").await?.is_none() {
            post.record(MessageEvent::new("ignored", &message.id, &cause)).await?;
        }
        let consumed = MessageEvent::new("consumed", &message.id, &cause);
        post.record(fault.into_iter().fold(consumed, |event, fault| event.because(&fault.code, &fault.message)))
            .await?;
        Ok(AckAction::Ack)
    }

    /// Waits until the message is due, and no replica is at work on a copy of it.
    async fn await_due(&self, post: &Mailer, slot: &mut Permit, message: &Message, wait: Duration) -> Hold {
        if !wait.is_zero() || !post.has_reached(message.deliver_tick).await {
            slot.release();
            sleep(wait).await;
            post.await_tick(message.deliver_tick).await;
        }
        loop {
            slot.occupy().await;
            if let Some(hold) = self.replica.hold(&message.id).filter(|_| !self.is_held_elsewhere(&message.id)) {
                return hold;
            }
            slot.release();
            sleep(self.bus.limits.renewal() / 5).await;
        }
    }

    /// The error has the pause before the next start, if there is to be one, and what went wrong.
    async fn handle(
        &self,
        post: &Mailer,
        mut job: Job,
        mut slot: Permit,
    ) -> Result<Result<(), (Option<Duration>, Option<TaskError>)>> {
        let Some(handler) = &self.handlers.message else { return Ok(Ok(())) };
        let (id, started) = (job.address.task.clone(), post.count_start(&job.address.task).await?);
        let attempt = started.counted;
        if attempt > self.agent.max_attempts.max(self.bus.limits.deliveries.get()) {
            let why =
                format!("its handler was started {} times, and did not finish (`limits.deliveries`)", attempt - 1);
            return Ok(Err((None, Some(TaskError::permanent(code::CRASH_LOOP, why)))));
        }
        let reports;
        (job.progress, reports) = mpsc::channel(256);
        job.address.attempt = attempt;
        // A handler that awaits a reply gives up its slot, which the reply may need.
        let mut waiting = job.tally.waiting.subscribe();
        let make_room = async {
            if waiting.wait_for(|count| *count > 0).await.is_ok() {
                slot.release();
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            outcome = oversee(&self.replica, handler, job, reports, self.agent.timeout.0) => outcome,
            () = make_room => None,
        };
        Ok(match outcome.map(|outcome| outcome.fault()) {
            None => {
                post.excuse_start(&id, &started).await?;
                Err((Some(Duration::ZERO), None))
            }
            Some(None) => Ok(()),
            Some(Some(fault)) => {
                let again = fault.class == ErrorClass::Retryable && attempt < self.agent.max_attempts;
                Err((again.then(|| Duration::from_millis(500) * 2_u32.pow((attempt - 1).min(7))), Some(fault)))
            }
        })
    }

    /// The handling of a message is a task in no run.
    fn job_for(&self, message: &Message, trace: TraceParent) -> Job {
        Job {
            address: Address { task: message.id.clone(), ..Address::default() },
            step: None,
            input: Payload::of(message),
            contract: None,
            context: TaskContext::default(),
            shared: None,
            tokens_left: None,
            origin: Some(Origin { message_id: message.id.clone(), hops: message.hops }),
            trace,
            setting: self.setting.clone(),
            tally: Arc::default(),
            progress: mpsc::channel(1).0,
            cancelled: Default::default(),
        }
    }
}
