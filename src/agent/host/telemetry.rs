//! The spans and metrics of one replica's work on one attempt.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;

use super::Host;
use crate::protocol::{Frame, Outcome, TaskBody, TaskError, Timestamp, code};
use crate::run::RunStatus;
use crate::telemetry::{METRICS, Span, TraceParent, content, messaging};

/// A shorter wait in the inbox is only an attribute: as a span it would be too thin to see.
const NOTABLE_WAIT: Duration = Duration::from_millis(100);

pub(crate) struct Processed<'a> {
    pub frame: &'a Frame,
    pub task: &'a TaskBody,
    pub queued_at: Timestamp,
    pub taken_at: Timestamp,
    pub parent: Option<TraceParent>,
    pub trace: TraceParent,
}

impl Host {
    /// With no outcome, the attempt was cancelled or handed back.
    pub fn account(&self, work: Processed<'_>, outcome: Option<&Outcome>) {
        let Processed { frame, task, queued_at, taken_at, parent, trace } = work;
        let (agent, waited, end) = (self.bus.identity(), taken_at.since(queued_at), Timestamp::now());
        let status = outcome.map_or(RunStatus::Cancelled, |outcome| outcome.status.into());
        METRICS.inbox_wait.add(&[("agent", agent)], waited);
        METRICS.task_duration.add(&[("agent", agent), ("status", &status.to_string())], end.since(taken_at));
        Span::emit(|| {
            let (name, kind, attributes) = (format!("wait in inbox {agent}"), SpanKind::Internal, Vec::new());
            let span = Span {
                id: trace.child("wait"),
                parent,
                name,
                kind,
                start: queued_at,
                end: taken_at,
                attributes,
                fault: None,
            };
            (waited >= NOTABLE_WAIT).then_some(span)
        });
        Span::emit(|| {
            // The broker knows a TASK by its attempt, which stays the same when the frame is signed anew.
            let mut attributes = messaging("process", agent, &frame.address.key());
            attributes.extend([
                KeyValue::new("muster.run.id", frame.address.run.clone()),
                KeyValue::new("muster.attempt", i64::from(frame.address.attempt)),
                KeyValue::new("muster.replica", self.replica.id.clone()),
                KeyValue::new("muster.inbox.wait_ms", waited.as_millis() as i64),
            ]);
            attributes
                .extend(task.contract.iter().map(|contract| KeyValue::new("muster.contract", contract.to_string())));
            attributes
                .extend(task.input.missing().is_none().then(|| content("muster.input", &task.input.value())).flatten());
            attributes.extend(outcome.and_then(|outcome| content("muster.output", &outcome.output.value())));
            let fault = outcome.map_or_else(|| Some(TaskError::permanent(code::CANCELLED, "")), Outcome::fault);
            Some(Span {
                id: trace,
                parent,
                name: format!("process {agent}"),
                kind: SpanKind::Consumer,
                start: taken_at,
                end,
                attributes,
                fault,
            })
        });
    }
}
