//! The spans and metrics of one replica's work on one attempt.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;

use super::state::Host;
use crate::protocol::{Frame, Outcome, TaskBody, TaskError, Timestamp, code};
use crate::run::RunStatus;
use crate::telemetry::{METRICS, Span, TraceParent, content, messaging};

/// A shorter wait in the inbox gets no span of its own, which would be too thin to see. It is only an attribute.
const MIN_WAIT_FOR_SPAN: Duration = Duration::from_millis(100);

pub(super) struct ProcessedTask<'a> {
    pub frame: &'a Frame,
    pub task: &'a TaskBody,
    pub queued_at: Timestamp,
    pub taken_at: Timestamp,
    pub parent: Option<TraceParent>,
    pub trace: TraceParent,
}

impl Host {
    /// `outcome` is `None` if the attempt was cancelled or handed back.
    pub fn record_telemetry(&self, processed: ProcessedTask<'_>, outcome: Option<&Outcome>) {
        let ProcessedTask { frame, task, queued_at, taken_at, parent, trace } = processed;
        let agent = self.bus.identity();
        let waited = taken_at.since(queued_at);
        let end = Timestamp::now();
        let is_suspended = outcome.is_some_and(|outcome| outcome.suspension.is_some());
        let status = match outcome {
            _ if is_suspended => code::SUSPENDED.to_owned(),
            Some(outcome) => RunStatus::from(outcome.status).to_string(),
            None => RunStatus::Cancelled.to_string(),
        };
        if task.replay.is_none() {
            METRICS.inbox_wait.add(&[("agent", agent)], waited);
            METRICS.task_duration.add(&[("agent", agent), ("status", &status)], end.since(taken_at));
        }
        Span::emit(|| {
            (waited >= MIN_WAIT_FOR_SPAN).then(|| Span {
                id: trace.child("wait"),
                parent,
                name: format!("wait in inbox {agent}"),
                kind: SpanKind::Internal,
                start: queued_at,
                end: taken_at,
                attributes: Vec::new(),
                error: None,
            })
        });
        Span::emit(|| {
            // The message id is the attempt's key, which stays the same when the frame is signed again.
            let mut attributes = messaging("process", agent, &frame.address.key());
            attributes.extend([
                KeyValue::new("muster.run.id", frame.address.run.clone()),
                KeyValue::new("muster.attempt", i64::from(frame.address.attempt)),
                KeyValue::new("muster.replica", self.replica.id.clone()),
                KeyValue::new("muster.inbox.wait_ms", waited.as_millis() as i64),
            ]);
            if let Some(contract) = &task.contract {
                attributes.push(KeyValue::new("muster.contract", contract.to_string()));
            }
            if task.input.missing().is_none() {
                attributes.extend(content("muster.input", &task.input.value()));
            }
            if is_suspended {
                attributes.push(KeyValue::new("muster.suspended", true));
            } else {
                attributes.extend(outcome.and_then(|outcome| content("muster.output", &outcome.output.value())));
            }
            let error = match outcome {
                _ if is_suspended => None,
                Some(outcome) => outcome.task_error(),
                None => Some(TaskError::permanent(code::CANCELLED, "")),
            };
            Some(Span {
                id: trace,
                parent,
                name: format!("process {agent}"),
                kind: SpanKind::Consumer,
                start: taken_at,
                end,
                attributes,
                error,
            })
        });
    }
}
