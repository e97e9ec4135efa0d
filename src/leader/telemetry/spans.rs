//! The spans of a run and of its attempts, made from what the log says.

use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;

use crate::protocol::{Answer, LEADER, Outcome, TaskError, Timestamp, code};
use crate::run::{Attempt, Run, Start};
use crate::telemetry::{Span, TraceParent, export_lag, messaging, tokens};

/// The span of an attempt, by its key.
pub(crate) fn of_attempt(start: &Start, key: &str) -> TraceParent {
    TraceParent::derive(TraceParent::parse(&start.trace), key)
}

/// The span whose `traceparent` an attempt's TASK carries.
pub(crate) fn of_send(attempt: TraceParent) -> TraceParent {
    attempt.child("send")
}

/// How many of a run's attempts a new owner can leave alone. An owner that was killed took its last batch of spans
/// with it, and a span that is sent twice does less harm than children without a parent.
pub(crate) fn surely_exported(run: &Run, replica: &str, message: u64) -> usize {
    const IN_DOUBT: Duration = Duration::from_secs(2);
    let released = |claimed_under| run.parked_for().is_some() && claimed_under != message;
    let interrupted = run.owner().is_some_and(|(owner, claimed_under)| owner != replica && !released(claimed_under));
    match run.attempts.last().filter(|_| interrupted) {
        Some(last) => run.attempts.partition_point(|attempt| last.ended_at.since(attempt.ended_at) > IN_DOUBT),
        None => run.attempts.len(),
    }
}

pub(crate) fn attempt(start: &Start, attempt: &Attempt) {
    let parent = export_lag().and_then(|_| TraceParent::parse(&start.trace));
    let Some(parent) = parent.filter(|parent| parent.is_sampled() && attempt.number > 0) else { return };
    let Attempt { agent, sent_at, ended_at, outcome, .. } = attempt;
    let key = format!("{}.{}", attempt.task_id, attempt.number);
    let id = TraceParent::derive(Some(parent), &key);
    let emit = |(id, parent), name, kind, (start, end), attributes, fault| {
        Span::emit(|| Some(Span { id, parent: Some(parent), name, kind, start, end, attributes, fault }));
    };

    let who = if agent == LEADER { &start.target } else { agent };
    let mut attributes = vec![
        KeyValue::new("gen_ai.operation.name", "invoke_agent"),
        KeyValue::new("gen_ai.agent.name", who.clone()),
        KeyValue::new("muster.step", attempt.step.clone()),
        KeyValue::new("muster.task.id", attempt.task_id.clone()),
        KeyValue::new("muster.attempt", i64::from(attempt.number)),
    ];
    attributes.extend(describe(start, outcome));
    emit(
        (id, parent),
        format!("invoke_agent {who}"),
        SpanKind::Client,
        (*sent_at, *ended_at),
        attributes,
        outcome.fault(),
    );
    if agent == LEADER {
        return;
    }
    let (send, times) = (of_send(id), (*sent_at, attempt.queued_at.unwrap_or(*sent_at)));
    emit((send, id), format!("send {agent}"), SpanKind::Producer, times, messaging("send", agent, &key), None);

    // A replica that died never ended its span, though it may have exported that span's children.
    let ends = attempt.starts.iter().skip(1).map(|(_, next)| next).chain([ended_at]);
    for ((replica, began), end) in attempt.starts.iter().zip(ends) {
        let timed_out = outcome.error.as_ref().is_some_and(|fault| fault.code == code::TIMEOUT);
        if outcome.metadata.replica.as_ref().map_or(timed_out, |finisher| finisher != replica) {
            let mut attributes = messaging("process", agent, &key);
            attributes.push(KeyValue::new("muster.replica", replica.clone()));
            let fault = Some(TaskError::retryable("interrupted", "the replica gave no result"));
            emit(
                (send.child(replica), send),
                format!("process {agent}"),
                SpanKind::Consumer,
                (*began, *end),
                attributes,
                fault,
            );
        }
    }
}

/// The time for which a run has waited for a person.
pub(crate) fn wait(run: &Run, answer: &Answer, answered_at: Timestamp) {
    Span::emit(|| {
        let (parent, (kind, asked_at)) = (TraceParent::parse(&run.start.trace)?, run.wait_began(answer.wait)?);
        Some(Span {
            id: parent.child(&format!("wait {}", answer.wait)),
            parent: Some(parent),
            name: format!("wait for {}", if kind.is_approval() { "approval" } else { "escalation" }),
            kind: SpanKind::Internal,
            start: asked_at,
            end: answered_at,
            attributes: vec![KeyValue::new("muster.run.id", run.start.run_id.clone())],
            fault: None,
        })
    });
}

pub(crate) fn run(run: &Run) {
    Span::emit(|| {
        let (start, finished) = (&run.start, run.finished.as_ref()?);
        let mut attributes = vec![
            KeyValue::new("gen_ai.operation.name", "invoke_workflow"),
            KeyValue::new("gen_ai.workflow.name", start.target.clone()),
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
        .chain(outcome.metadata.usage.iter().flat_map(tokens).collect::<Vec<_>>())
}
