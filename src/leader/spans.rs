//! The spans of a run and of its attempts, made from what the log says.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;

use crate::protocol::Outcome;
use crate::run::{Attempt, Run, RunStatus, Start};
use crate::telemetry::{Span, TraceParent};

/// The `traceparent` that an attempt's TASK carries.
pub(super) fn of_attempt(start: &Start, key: &str) -> TraceParent {
    TraceParent::derive(TraceParent::parse(&start.trace), key)
}

/// How many of a run's attempts a new owner can leave alone. An owner that was killed took its last batch of spans
/// with it, and a span that is sent twice does less harm than children without a parent.
pub(super) fn surely_exported(run: &Run, replica: &str) -> usize {
    const IN_DOUBT: Duration = Duration::from_secs(2);
    let interrupted = run.status() != RunStatus::Waiting && run.owner().is_some_and(|(owner, _)| owner != replica);
    match run.attempts.last().filter(|_| interrupted) {
        Some(last) => run.attempts.partition_point(|attempt| last.ended_at.since(attempt.ended_at) > IN_DOUBT),
        None => run.attempts.len(),
    }
}

pub(super) fn attempt(start: &Start, attempt: &Attempt) {
    Span::emit(|| {
        let parent = TraceParent::parse(&start.trace).filter(|_| attempt.number > 0)?;
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", "invoke_agent"),
            KeyValue::new("gen_ai.agent.name", attempt.agent.clone()),
            KeyValue::new("muster.step", attempt.step.clone()),
            KeyValue::new("muster.task.id", attempt.task_id.clone()),
            KeyValue::new("muster.attempt", i64::from(attempt.number)),
        ];
        attributes.extend(describe(start, &attempt.outcome));
        Some(Span {
            id: TraceParent::derive(Some(parent), &format!("{}.{}", attempt.task_id, attempt.number)),
            parent: Some(parent),
            name: format!("invoke_agent {}", attempt.agent),
            kind: SpanKind::Client,
            start: attempt.sent_at,
            end: attempt.ended_at,
            attributes,
            fault: attempt.outcome.fault(),
        })
    });
}

pub(super) fn run(run: &Run) {
    Span::emit(|| {
        let (start, finished) = (&run.start, run.finished.as_ref()?);
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", "invoke_workflow"),
            KeyValue::new("muster.status", finished.status.to_string()),
        ];
        attributes.extend(describe(start, &finished.outcome));
        Some(Span {
            id: TraceParent::parse(&start.trace)?,
            parent: start.caller_trace.as_deref().and_then(TraceParent::parse),
            name: format!("invoke_workflow {}", start.target),
            kind: SpanKind::Internal,
            start: start.created_at,
            end: finished.at,
            attributes,
            fault: finished.outcome.fault(),
        })
    });
}

fn describe(start: &Start, outcome: &Outcome) -> impl Iterator<Item = KeyValue> {
    let contract = outcome.contract.as_ref().map(|contract| KeyValue::new("muster.contract", contract.to_string()));
    [KeyValue::new("muster.run.id", start.run_id.clone()), KeyValue::new("muster.confidence", outcome.confidence)]
        .into_iter()
        .chain(contract)
        .chain(outcome.metadata.usage.iter().flat_map(crate::telemetry::tokens).collect::<Vec<_>>())
}
