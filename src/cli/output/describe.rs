//! Runs and waits, in words.

use super::{indented, out, quoted, readable, table};
use crate::protocol::Usage;
use crate::run::{Report, RunError, RunStatus, StepResult, Waiting};
use crate::text::clip;

pub(crate) fn report(report: &Report) {
    let (usage, link) = (report.usage.as_ref().map(usage), trace_link(report));
    let facts = [
        ("run", Some(&report.run_id)),
        ("target", Some(&report.target)),
        ("status", Some(&report.summary)),
        ("created", Some(&report.created_at)),
        ("finished", report.finished_at.as_ref()),
        ("parent", report.parent_run_id.as_ref()),
        ("session", report.session_id.as_ref()),
        ("trace", link.as_ref().or(report.trace_id.as_ref())),
        ("models", usage.as_ref()),
        ("input", Some(&clip(&report.input.to_string(), 300))),
    ];
    for (name, value) in facts.iter().filter_map(|(name, value)| Some((name, (*value)?))) {
        out(format_args!("{name:9}{value}"));
    }
    if !report.steps.is_empty() {
        out("");
        let results = |id: &str| report.results.iter().filter(|result| result.step == id).count().to_string();
        let rows = report
            .steps
            .iter()
            .map(|step| [step.id.clone(), step.agent.clone(), results(&step.id), super::progress::state(step)]);
        table(["STEP", "AGENT", "RESULTS", "STATUS"], rows);
    }
    let section = |title: &str, lines: Vec<String>| {
        lines.is_empty() || out(format_args!("\n{title}\n{}", indented(&lines.join("\n"), 2)))
    };
    let decisions =
        report.decisions.iter().map(|d| format!("{} {}{}", d.timestamp, place(d.step.as_deref(), d.item), d.text));
    section("Decisions", decisions.collect());
    let repeated = report.results.iter().filter(|result| result.starts.len() > 1);
    section("Started more than once", repeated.flat_map(starts).collect());
    section("Errors", report.errors.iter().map(error).collect());
    section("Caveats", report.caveats.clone());
    section("Waiting", report.waiting.iter().map(|waiting| wait(waiting, Some(2000))).collect());
    if matches!(report.status, RunStatus::Complete | RunStatus::Partial) {
        section(
            &format!("Output (confidence {:.2})", report.confidence.unwrap_or_default()),
            vec![readable(&report.output)],
        );
    }
}

fn starts(result: &StepResult) -> impl Iterator<Item = String> {
    result.starts.iter().map(|start| {
        let (place, attempt) = (place(Some(&result.step), result.item), result.attempt);
        let replica = start.replica.as_ref().map(|replica| format!(" on {replica}")).unwrap_or_default();
        let at = start.started_at.as_ref().map(|at| format!(" at {at}")).unwrap_or_default();
        format!("{place}attempt {attempt} began{replica}{at}: {}", start.ended.replace('_', " "))
    })
}

pub(super) fn trace_link(report: &Report) -> Option<String> {
    crate::telemetry::trace_link(report.trace_id.as_ref()?)
}

pub(crate) fn usage(usage: &Usage) -> String {
    let about = if usage.estimated { "about " } else { "" };
    let cost = usage.cost.map(|cost| format!(", cost {cost:.4}")).unwrap_or_default();
    format!("{about}{} tokens in, {} out{cost}", usage.input_tokens, usage.output_tokens)
}

/// `step[item]: `, or nothing for the run as a whole.
pub(crate) fn place(step: Option<&str>, item: Option<usize>) -> String {
    step.map(|step| format!("{step}{}: ", item.map(|item| format!("[{item}]")).unwrap_or_default())).unwrap_or_default()
}

pub(crate) fn error(error: &RunError) -> String {
    format!("{}{}", place(error.step.as_deref(), error.item), error.message)
}

/// What waits, its payload, and the commands that settle it.
pub(crate) fn wait(wait: &Waiting, limit: Option<usize>) -> String {
    let (id, payload) = (quoted(&wait.id), readable(&wait.payload));
    let shown = clip(&payload, limit.unwrap_or(usize::MAX));
    let rest = if shown == payload { String::new() } else { format!("\nSee all of it:  muster escalations show {id}") };
    let commands = match wait.wait_kind {
        kind if kind.is_approval() => {
            format!("muster runs approve {id}\n            or  muster runs reject {id} --reason \"…\"")
        }
        kind if kind.is_violation() => format!("muster escalations resolve {id} --retry | --payload JSON | --fail"),
        _ => format!("muster escalations resolve {id} --retry | --accept | --payload JSON | --fail"),
    };
    let place = place(wait.step.as_deref(), wait.item);
    format!(
        "{} {}\n{place}{}\n{}{rest}\nSettle it with  {commands}",
        wait.kind,
        wait.id,
        wait.reason,
        indented(&shown, 4)
    )
}
