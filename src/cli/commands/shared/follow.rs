//! Follows a run to its end, with its progress on standard error and its result on standard output.

use clap::Args;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, Progress, describe, note, print_json, print_line, shell_quoted, value_as_text};
use crate::cli::system::{Connection, will_be_transient};
use crate::client::{Update, Watch};
use crate::error::{Error, Result};
use crate::manifest::Project;
use crate::run::{Report, RunStatus};
use crate::spec::HumanDuration;
use crate::text::printable;

// The options of a command that starts a run.
#[derive(Args, Default)]
pub(crate) struct StartArgs {
    /// Print the run's id once it is accepted, and leave it running
    #[arg(long, conflicts_with_all = ["wait", "stream"])]
    detach: bool,
    #[command(flatten)]
    follow: FollowArgs,
}

// The options of a command that follows a run.
#[derive(Args, Default)]
pub(crate) struct FollowArgs {
    /// Stop watching after this long, with exit code 3; the run goes on
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    wait: Option<HumanDuration>,
    /// Print each event as a line of JSON
    #[arg(long)]
    stream: bool,
}

/// Refuses `--detach` if the system would stop when this command exits.
pub(crate) async fn check_detach(project: &Project, start: &StartArgs) -> Result<()> {
    if start.detach && will_be_transient(project).await {
        return Err(Error::usage("--detach needs a system that keeps running")
            .help("start `muster dev` in another terminal, or set NATS_URL"));
    }
    Ok(())
}

/// Follows a run that has just been submitted. With `--detach`, only prints its id, or its report as JSON.
pub(crate) async fn follow_or_detach(
    globals: &Globals,
    connection: &mut Connection,
    watch: Watch,
    start: &StartArgs,
) -> Result<Exit> {
    if !start.detach {
        return follow(globals, connection, watch, &start.follow).await;
    }
    if globals.json {
        print_json(&connection.client.report(watch.run_id()).await?);
    } else {
        print_line(watch.run_id());
    }
    Ok(Exit::Success)
}

/// Watches a run, prints its result, and returns the exit code for its status.
pub(crate) async fn follow(
    globals: &Globals,
    connection: &mut Connection,
    watch: Watch,
    args: &FollowArgs,
) -> Result<Exit> {
    let report = watch_until_done(globals, connection, watch, args).await?;
    if args.stream {
        print_line(json!(Update::Done(Box::new(report.clone()))));
    } else if globals.json {
        print_json(&report);
    } else if matches!(report.status, RunStatus::Complete | RunStatus::Partial) {
        for result in report.results.iter().filter(|result| result.shown == Some(true) && result.error.is_null()) {
            print_line(format_args!("[{}]\n{}\n", result.step, value_as_text(&result.output)));
        }
        print_line(value_as_text(&report.output));
        if report.output.as_str().is_some_and(|text| printable(text) != text) {
            note("The output has control characters, which are spelled out here. --json gives it as it is.");
        }
    }
    print_summary(globals, &report);
    Ok(report.status.into())
}

/// When dropped, tells the user how to come back to an unfinished run. It works by `Drop` because Ctrl-C ends a command
/// by dropping its future.
struct ResumeHint {
    /// `None` if no hint is to be printed.
    run_id: Option<String>,
}

impl Drop for ResumeHint {
    fn drop(&mut self) {
        if let Some(run) = self.run_id.as_deref().map(shell_quoted) {
            note(format_args!(
                "The run is kept. Go on with `muster runs watch {run}`, or end it with `muster runs cancel {run}`."
            ));
        }
    }
}

/// Shows a run's updates until the run ends, it waits for a person, or `--wait` runs out. Returns its report.
pub(crate) async fn watch_until_done(
    globals: &Globals,
    connection: &mut Connection,
    mut watch: Watch,
    args: &FollowArgs,
) -> Result<Report> {
    let mut hint = ResumeHint { run_id: (!connection.is_disposable).then(|| watch.run_id().to_owned()) };
    let mut progress = Progress::new(watch.run_id(), globals.quiet || args.stream);
    let wait_limit = tokio::time::sleep(args.wait.map(|wait| wait.0).unwrap_or_default());
    let queued_notice = tokio::time::sleep(connection.client.bus.limits.dead_after.0 / 2);
    tokio::pin!(wait_limit, queued_notice);
    let mut awaits_first_update = true;
    loop {
        let update = tokio::select! {
            update = watch.next() => update.inspect_err(|_| hint.run_id = None)?,
            error = connection.wait_for_failure() => return Err(error),
            () = &mut wait_limit, if args.wait.is_some() => {
                Update::Done(Box::new(connection.client.report(watch.run_id()).await?.concealed()))
            }
            () = &mut queued_notice, if awaits_first_update => {
                progress.print_message("the run is queued, and waits for a leader to take it");
                awaits_first_update = false;
                continue;
            }
        };
        awaits_first_update = false;
        match update {
            Update::Done(report) => {
                if report.status.is_finished() || report.status == RunStatus::Waiting {
                    hint.run_id = None;
                }
                return Ok(*report);
            }
            update if args.stream => print_line(json!(update)),
            update => progress.show(&update),
        }
    }
}

/// Prints to standard error what the run's output does not show: its caveats, errors, open waits and status.
pub(crate) fn print_summary(globals: &Globals, report: &Report) {
    const SHOWN: usize = 10;
    for caveat in &report.caveats {
        note(format_args!("caveat: {caveat}"));
    }
    for error in report.errors.iter().take(SHOWN) {
        note(format_args!("error: {}", describe::error(error)));
    }
    for wait in report.waiting.iter().take(SHOWN) {
        note(format_args!("\n{}\n", describe::wait(wait, Some(2000))));
    }
    let more = report.errors.len().saturating_sub(SHOWN) + report.waiting.len().saturating_sub(SHOWN);
    if more > 0 {
        note(format_args!("… and {more} more; `muster runs show {}` has them all", shell_quoted(&report.run_id)));
    }
    if !globals.quiet {
        let confidence =
            report.confidence.map(|confidence| format!(", confidence {confidence:.2}")).unwrap_or_default();
        let state = match report.status {
            RunStatus::Failed => "has failed".to_owned(),
            status if status.is_finished() => format!("is {status}"),
            _ => format!("is {}", report.summary),
        };
        let usage = report.usage.map(|usage| format!("; {}", describe::usage(&usage))).unwrap_or_default();
        note(format_args!("run {} {state}{confidence}{usage}", report.run_id));
        if let Some(link) = describe::trace_link(report) {
            note(format_args!("trace {link}"));
        }
    }
}
