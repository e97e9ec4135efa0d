//! Describes runs, steps, errors and waits in words, for people to read.

use std::collections::HashMap;

use super::format::{indented, shell_quoted, value_as_text};
use super::print::{print_line, print_table};
use crate::protocol::{File, Usage};
use crate::run::{Report, RunError, RunStatus, StepReport, StepResult, Suspended, TaskLog, WaitKind, Waiting};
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
    let labels = labels(&report.labels);
    let facts = [
        ("run", Some(&report.run_id)),
        ("target", Some(&report.target)),
        ("status", Some(&report.summary)),
        ("created", Some(&report.created_at)),
        ("finished", report.finished_at.as_ref()),
        ("parent", report.parent_run_id.as_ref()),
        ("session", report.session_id.as_ref()),
        ("labels", labels.as_ref()),
        ("trace", link.as_ref().or(report.trace_id.as_ref())),
        ("models", usage.as_ref()),
        ("input", Some(&clip(&File::without_content(&report.input).to_string(), 300))),
    ];
    for (name, value) in facts {
        if let Some(value) = value {
            print_line(format_args!("{name:9}{value}"));
        }
    }
}

fn print_steps(report: &Report) {
    let mut results = HashMap::<&str, usize>::new();
    for result in &report.results {
        *results.entry(&result.step).or_default() += 1;
    }
    let row = |step: &StepReport| {
        let agent = if step.agent.is_empty() { format!("({})", step.kind) } else { step.agent.clone() };
        [step.id.clone(), agent, results.get(step.id.as_str()).unwrap_or(&0).to_string(), step_state(step)]
    };
    let (operations, steps): (Vec<_>, Vec<_>) = report.steps.iter().partition(|step| step.parent.is_some());
    if !steps.is_empty() {
        print_line("");
        print_table(["STEP", "AGENT", "RESULTS", "STATUS"], steps.into_iter().map(row));
    }
    if !operations.is_empty() {
        let with_parent = |step: &StepReport| {
            let [id, agent, results, status] = row(step);
            [id, step.parent.clone().unwrap_or_default(), agent, results, status]
        };
        print_line("");
        print_table(["OPERATION", "FROM", "AGENT", "RESULTS", "STATUS"], operations.into_iter().map(with_parent));
    }
}

fn print_sections(report: &Report) {
    let decisions =
        report.decisions.iter().map(|d| format!("{} {}{}", d.timestamp, place(d.step.as_deref(), d.item), d.text));
    print_section("Decisions", decisions.collect());
    let repeated = report.results.iter().filter(|result| result.starts.len() > 1);
    print_section("Started more than once", repeated.flat_map(starts).collect());
    print_section("Errors", report.errors.iter().map(error).collect());
    print_section("Logs of failed attempts", report.logs.iter().map(task_log).collect());
    print_section("Caveats", report.caveats.clone());
    print_section("Waiting", report.waiting.iter().map(|waiting| wait(waiting, Some(2000))).collect());
    print_section("Suspended", report.suspended.iter().map(|entry| suspended(entry, &report.run_id)).collect());
    print_section("Interrupted", interrupted(report));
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

/// `None` if there are no labels.
pub(crate) fn labels(labels: &crate::protocol::Labels) -> Option<String> {
    let pairs: Vec<String> = labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
    (!pairs.is_empty()).then(|| pairs.join(", "))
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

/// A heading, with the output and the traceback indented below it, so that no line of theirs can pass for a heading.
pub(crate) fn task_log(log: &TaskLog) -> String {
    let TaskLog { agent, attempt, timestamp, .. } = log;
    let place = place(Some(&log.step), log.item);
    let mut lines = vec![format!("{place}{agent}, attempt {attempt}, {} at {timestamp}", log.ended.replace('_', " "))];
    if log.truncated {
        lines.push("  … earlier output is not kept".to_owned());
    }
    let texts = [log.printed.as_str(), log.traceback.as_deref().unwrap_or_default()];
    lines.extend(texts.into_iter().filter(|text| !text.is_empty()).map(|text| indented(text, 2)));
    lines.join("\n")
}

/// What follows the errors of a run: the traceback of its last failure, and the command that shows the rest.
pub(crate) fn last_failure(report: &Report) -> Option<String> {
    let last = report.logs.last().filter(|_| !report.errors.is_empty())?;
    let command = format!("See what its tasks printed with  muster logs {}", shell_quoted(&report.run_id));
    // The error of a task whose worker has died says as much already.
    let is_new = |traceback: &&String| !report.errors.iter().any(|error| error.message.contains(*traceback));
    Some(match last.traceback.as_ref().filter(is_new) {
        Some(traceback) => format!("\n{}\n\n{command}", indented(traceback, 2)),
        None => command,
    })
}

/// Describes a wait for a person, with its payload clipped to `limit`, and the commands that answer it.
pub(crate) fn wait(wait: &Waiting, limit: Option<usize>) -> String {
    let id = shell_quoted(&wait.id);
    let is_question = wait.wait_kind == WaitKind::Question;
    let mut lines = vec![
        format!("{} {}", wait.kind, wait.id),
        format!("{}{}", place(wait.step.as_deref(), wait.item), wait.reason),
    ];
    let mut is_clipped = false;
    let mut shown = |text: String| {
        let shown = clip(&text, limit.unwrap_or(usize::MAX));
        is_clipped |= shown != text;
        shown
    };
    if !(is_question && wait.payload.is_null()) {
        lines.push(indented(&shown(value_as_text(&wait.payload)), 4));
    }
    if is_question && !wait.schema.is_null() {
        lines.push(format!("The answer must fit  {}", shown(wait.schema.to_string())));
    }
    lines.extend(wait.until.iter().map(|until| format!("It is open until {until}")));
    if is_clipped {
        lines.push(format!("See all of it:  muster escalations show {id}"));
    }
    lines.push(format!("Settle it with  {}", commands(wait, &id)));
    lines.join("\n")
}

fn commands(wait: &Waiting, id: &str) -> String {
    const OR: &str = "\n            or  ";
    let resolve = format!("muster escalations resolve {id}");
    let explained = |[retry, accept, fail]: [&str; 3]| {
        format!("{resolve} --retry   ({retry}){OR}{resolve} --accept  ({accept}){OR}{resolve} --fail    ({fail})")
    };
    match wait.wait_kind {
        WaitKind::Question => format!("muster runs answer {id} \"…\" | --input JSON"),
        WaitKind::UndoFailed => explained(["try the undo again", "it was done by hand", "give this undo up"]),
        WaitKind::ChangedOperation => {
            explained(["replay the handler, after a fix", "go on with the recorded operation", "fail the run"])
        }
        WaitKind::UnreadableResult => {
            format!("{resolve} --retry   (replay the handler, after a fix){OR}{resolve} --fail    (fail the run)")
        }
        WaitKind::ApproveCall => {
            let approve = format!("muster runs approve {id}");
            format!(
                "{approve}{OR}{approve} --input JSON   (with other arguments){OR}muster runs reject {id} --reason \"…\""
            )
        }
        kind if kind.is_approval() => format!("muster runs approve {id}{OR}muster runs reject {id} --reason \"…\""),
        kind if kind.is_violation() => format!("{resolve} --retry | --payload JSON | --fail"),
        _ => format!("{resolve} --retry | --accept | --payload JSON | --fail"),
    }
}

/// Says what a step of the run `run_id` sleeps or waits for, and which command ends that.
pub(crate) fn suspended(entry: &Suspended, run_id: &str) -> String {
    let place = place(entry.step.as_deref(), entry.item);
    let until = entry.until.as_ref().map(|until| format!(" until {until}")).unwrap_or_default();
    let run = shell_quoted(run_id);
    if entry.kind == "sleep" {
        return format!("{place}sleeps{until}\n  End it now with  muster runs wake {run}");
    }
    let name = &entry.name;
    if entry.kind == "start" {
        let time = entry.until.as_deref().unwrap_or_default();
        return format!("starts at {time}\n  Call it off with  muster runs cancel {run}");
    }
    if entry.kind == "key" {
        let holders = match entry.held_by.as_slice() {
            [] => String::new(),
            [holder] => {
                format!(", which run {holder} has\n  See that run with  muster runs show {}", shell_quoted(holder))
            }
            holders => format!(", which these runs have: {}", clip(&holders.join(", "), 400)),
        };
        return format!("{place}waits for the key {name:?}{holders}");
    }
    let command = format!("muster runs signal {run} {} --input JSON", shell_quoted(name));
    format!("{place}waits for the signal `{name}`{until}\n  Send it with  {command}")
}

/// Returns a line for each attempt that was cut off, so that nobody knows whether it has had its effect.
fn interrupted(report: &Report) -> Vec<String> {
    let lines = report.interrupted.iter().map(|attempt| {
        let place = place(Some(&attempt.step), attempt.item);
        let undo = attempt.undo.as_ref().map(|undo| format!("; its undo `{undo}` was not called")).unwrap_or_default();
        format!("{place}`{}` was stopped with its outcome unknown{undo}", attempt.agent)
    });
    lines.collect()
}

/// Describes a step's status, with its count of items, its confidence and the reason for a stall where it has them.
pub(super) fn step_state(step: &StepReport) -> String {
    let items = step.items.zip(step.items_done).map(|(all, done)| format!(", {done} of {all} items"));
    let confidence =
        step.confidence.filter(|_| !step.agent.is_empty()).map(|confidence| format!(", confidence {confidence:.2}"));
    let stalled = step.stalled.as_ref().map(|why| format!(", waiting because {why}"));
    [Some(step.status.to_owned()), items, confidence, stalled].into_iter().flatten().collect()
}
