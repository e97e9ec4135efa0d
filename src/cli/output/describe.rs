//! Describes runs, steps, errors and waits in words, for people to read.

use super::format::{indented, shell_quoted, value_as_text};
use super::print::{print_line, print_table};
use crate::protocol::Usage;
use crate::run::{Report, RunError, RunStatus, StepReport, StepResult, Waiting};
use crate::text::clip;

/// Prints a whole report, as `muster runs show` does.
pub(crate) fn print_report(report: &Report) {
    print_facts(report);
    print_steps(report);
    print_sections(report);
}

fn print_facts(report: &Report) {
    let usage = report.usage.as_ref().map(usage);
    let link = trace_link(report);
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
    for (name, value) in facts {
        if let Some(value) = value {
            print_line(format_args!("{name:9}{value}"));
        }
    }
}

fn print_steps(report: &Report) {
    if !report.steps.is_empty() {
        print_line("");
        let count_results = |id: &str| report.results.iter().filter(|result| result.step == id).count().to_string();
        let rows = report
            .steps
            .iter()
            .map(|step| [step.id.clone(), step.agent.clone(), count_results(&step.id), step_state(step)]);
        print_table(["STEP", "AGENT", "RESULTS", "STATUS"], rows);
    }
}

fn print_sections(report: &Report) {
    let decisions =
        report.decisions.iter().map(|d| format!("{} {}{}", d.timestamp, place(d.step.as_deref(), d.item), d.text));
    print_section("Decisions", decisions.collect());
    let repeated = report.results.iter().filter(|result| result.starts.len() > 1);
    print_section("Started more than once", repeated.flat_map(starts).collect());
    print_section("Errors", report.errors.iter().map(error).collect());
    print_section("Caveats", report.caveats.clone());
    print_section("Waiting", report.waiting.iter().map(|waiting| wait(waiting, Some(2000))).collect());
    if matches!(report.status, RunStatus::Complete | RunStatus::Partial) {
        print_section(
            &format!("Output (confidence {:.2})", report.confidence.unwrap_or_default()),
            vec![value_as_text(&report.output)],
        );
    }
}

fn print_section(title: &str, lines: Vec<String>) {
    if !lines.is_empty() {
        print_line(format_args!("\n{title}\n{}", indented(&lines.join("\n"), 2)));
    }
}

/// Returns a line for each time that an attempt was started.
fn starts(result: &StepResult) -> impl Iterator<Item = String> {
    result.starts.iter().map(|start| {
        let place = place(Some(&result.step), result.item);
        let attempt = result.attempt;
        let replica = start.replica.as_ref().map(|replica| format!(" on {replica}")).unwrap_or_default();
        let at = start.started_at.as_ref().map(|at| format!(" at {at}")).unwrap_or_default();
        format!("{place}attempt {attempt} began{replica}{at}: {}", start.ended.replace('_', " "))
    })
}

pub(crate) fn trace_link(report: &Report) -> Option<String> {
    crate::telemetry::trace_link(report.trace_id.as_ref()?)
}

pub(crate) fn usage(usage: &Usage) -> String {
    let about = if usage.estimated { "about " } else { "" };
    let cost = usage.cost.map(|cost| format!(", cost {cost:.4}")).unwrap_or_default();
    format!("{about}{} tokens in, {} out{cost}", usage.input_tokens, usage.output_tokens)
}

/// Returns the prefix `step: ` or `step[item]: `, or an empty string for the run as a whole.
pub(crate) fn place(step: Option<&str>, item: Option<usize>) -> String {
    match (step, item) {
        (Some(step), Some(item)) => format!("{step}[{item}]: "),
        (Some(step), None) => format!("{step}: "),
        (None, _) => String::new(),
    }
}

pub(crate) fn error(error: &RunError) -> String {
    format!("{}{}", place(error.step.as_deref(), error.item), error.message)
}

/// Describes an approval or an escalation, with its payload clipped to `limit`, and the commands that answer it.
pub(crate) fn wait(wait: &Waiting, limit: Option<usize>) -> String {
    let id = shell_quoted(&wait.id);
    let payload = value_as_text(&wait.payload);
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

/// Describes a step's status, with its count of items, its confidence and the reason for a stall where it has them.
pub(super) fn step_state(step: &StepReport) -> String {
    let items = step.items.zip(step.items_done).map(|(all, done)| format!(", {done} of {all} items"));
    let confidence = step.confidence.map(|confidence| format!(", confidence {confidence:.2}"));
    let stalled = step.stalled.as_ref().map(|why| format!(", waiting because {why}"));
    [Some(step.status.to_owned()), items, confidence, stalled].into_iter().flatten().collect()
}
