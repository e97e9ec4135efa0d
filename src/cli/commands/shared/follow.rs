//! Follows a run to its end, with its progress on standard error and its result on standard output.

use std::time::{Duration, SystemTime};

use clap::Args;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, Progress, describe, note, print_json, print_line, shell_quoted, value_as_text};
use crate::cli::system::{Connection, will_be_transient};
use crate::client::{Client, Update, Watch};
use crate::error::{Error, Result};
use crate::manifest::Project;
use crate::protocol::File;
use crate::run::{Report, RunStatus};
use crate::spec::HumanDuration;
use crate::text::printable;

const FIRST_LOOK: Duration = Duration::from_millis(500);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS_AT_NESTED_WORK: Duration = Duration::from_millis(200);

// The options of a command that starts a run.
#[derive(Args, Default)]
pub(crate) struct StartArgs {
    /// Print the run's id once it is accepted, and leave it running
    #[arg(long, conflicts_with_all = ["wait", "stream"])]
    pub detach: bool,
    #[command(flatten)]
    follow: FollowArgs,
}

impl StartArgs {
    /// Whether an option is given that says how to follow a single run.
    pub fn is_for_one_run(&self) -> bool {
        self.follow.wait.is_some() || self.follow.stream
    }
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
    #[arg(skip)]
    stops_when_idle: bool,
}

impl FollowArgs {
    /// For a command that stays only so that a transient system can do what has become possible.
    pub fn until_idle() -> Self {
        Self { stops_when_idle: true, ..Self::default() }
    }
}

/// Has a local system start the programs of the root run that `run` belongs to, and returns that root's id.
pub(crate) async fn start_programs_of_root(connection: &mut Connection, run: &str) -> Result<String> {
    let client = connection.client.clone();
    let root = client.find(run).await?.0.root().to_owned();
    connection.start_programs(&client.target_of(&root).await?).await?;
    Ok(root)
}

/// Ends a command that has let a run go on. If the system stops when this command exits, the command follows the run,
/// which could otherwise not go on.
pub(crate) async fn follow_if_transient(globals: &Globals, connection: &mut Connection, root: &str) -> Result<Exit> {
    let client = connection.client.clone();
    if connection.is_transient() {
        return follow(globals, connection, client.watch(root).await?.only_new(), &FollowArgs::until_idle()).await;
    }
    if globals.json {
        print_json(&client.report(root).await?);
    }
    Ok(Exit::Success)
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
        if File::without_content(&report.output) != report.output {
            note("The output has files, which are shown here without their content. --json gives them whole.");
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
    // No update says what a run is suspended on, so its report is read when it has been quiet for a while.
    let mut quiet_for = FIRST_LOOK;
    let next_look = tokio::time::sleep(quiet_for);
    tokio::pin!(wait_limit, queued_notice, next_look);
    let mut awaits_first_update = true;
    loop {
        let update = tokio::select! {
            update = watch.next() => update.inspect_err(|_| hint.run_id = None)?,
            error = connection.wait_for_failure() => return Err(error),
            () = &mut wait_limit, if args.wait.is_some() => {
                Update::Done(Box::new(connection.client.report(watch.run_id()).await?.concealed()))
            }
            () = &mut queued_notice, if awaits_first_update && !progress.has_shown_suspended() => {
                progress.print_message("the run is queued, and waits for a leader to take it");
                if let Some(problem) = connection.client.problem_of_leaders().await {
                    note(format_args!("The leader has a problem: {}", printable(&problem)));
                }
                awaits_first_update = false;
                continue;
            }
            () = &mut next_look, if args.stops_when_idle || progress.may_be_suspended() => {
                quiet_for = (quiet_for * 2).min(LONGEST_BETWEEN_LOOKS);
                next_look.as_mut().reset(tokio::time::Instant::now() + quiet_for);
                // The watch waits out an outage, and reports any other failure.
                let Ok(report) = connection.client.report(watch.run_id()).await else { continue };
                if !(args.stops_when_idle && is_idle(&connection.client, &report).await) {
                    progress.show_suspended(&report);
                    continue;
                }
                Update::Done(Box::new(report.concealed()))
            }
        };
        quiet_for = FIRST_LOOK;
        next_look.as_mut().reset(tokio::time::Instant::now() + quiet_for);
        awaits_first_update = false;
        let has_time = args.wait.is_none() || !wait_limit.is_elapsed();
        match update {
            Update::Done(report) if has_time && would_stop_nested_work(connection, &report).await => {
                tokio::time::sleep(BETWEEN_LOOKS_AT_NESTED_WORK).await;
            }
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

/// Whether leaving now could stop a nested run at its work. A run stays `waiting` while a nested run acts on one answer
/// and still waits for another, and a transient system stops with the command.
async fn would_stop_nested_work(connection: &Connection, report: &Report) -> bool {
    let client = &connection.client;
    let system = &client.project.system;
    let is_nested = |name: &String| system.workflows.contains_key(name) || system.teams.contains_key(name);
    let has_nested_runs = report.steps.iter().any(|step| is_nested(&step.agent));
    if !connection.is_transient() || report.status != RunStatus::Waiting || !has_nested_runs {
        return false;
    }
    let wait_ids = |report: &Report| report.waiting.iter().map(|wait| wait.id.clone()).collect::<Vec<_>>();
    report_at_rest(client, &report.run_id).await.is_none_or(|now| wait_ids(&now) != wait_ids(report))
}

/// The run's report, if the leader has nothing more to do. It is read after that check, because the run may have gone
/// on just before.
async fn report_at_rest(client: &Client, run_id: &str) -> Option<Report> {
    if client.is_settled().await.ok()? { client.report(run_id).await.ok() } else { None }
}

/// Whether a run only sleeps or waits for signals, with no timer due within a minute.
async fn is_idle(client: &Client, report: &Report) -> bool {
    let is_far_off = |until: &String| {
        let soon = SystemTime::now() + Duration::from_secs(60);
        humantime::parse_rfc3339(until).is_ok_and(|until| until > soon)
    };
    // A key comes free by the work of another run, which may need the same processes.
    let is_long = |entry: &crate::run::Suspended| entry.kind != "key" && entry.until.as_ref().is_none_or(is_far_off);
    let is_suspended = |report: &Report| !report.suspended.is_empty() && report.suspended.iter().all(is_long);
    is_suspended(report)
        && report_at_rest(client, &report.run_id)
            .await
            .is_some_and(|now| now.steps == report.steps && is_suspended(&now))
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
    if let Some(failure) = describe::last_failure(report).filter(|_| !globals.quiet) {
        note(failure);
    }
    for wait in report.waiting.iter().take(SHOWN) {
        note(format_args!("\n{}\n", describe::wait(wait, Some(2000))));
    }
    for entry in report.suspended.iter().take(SHOWN) {
        note(describe::suspended(entry, &report.run_id));
    }
    let counts = [report.errors.len(), report.waiting.len(), report.suspended.len()];
    let more: usize = counts.iter().map(|count| count.saturating_sub(SHOWN)).sum();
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
