//! `muster schedules`: lists, runs, pauses and resumes schedules.

use clap::Subcommand;
use serde_json::json;

use super::shared::follow::{StartArgs, check_detach, follow_or_detach};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_json, print_table};
use crate::cli::system::{Connection, finish_pending_work};
use crate::client::{ScheduleReport, SkippedTimes};
use crate::error::Result;
use crate::run::schedule::SkipReason;

#[derive(Subcommand)]
pub(crate) enum SchedulesCommand {
    /// Show each schedule with its next time, its last run, and the last time that it skipped
    List,
    /// Start a run of a schedule now, even if it is paused
    Run {
        /// A schedule of the manifest
        name: String,
        #[command(flatten)]
        start: StartArgs,
    },
    /// Skip a schedule's times until it is resumed
    Pause {
        /// A schedule of the manifest
        name: String,
    },
    /// Go on with a schedule's next time
    Resume {
        /// A schedule of the manifest
        name: String,
    },
}

pub(crate) async fn schedules(globals: &Globals, command: SchedulesCommand) -> Result<Exit> {
    match command {
        SchedulesCommand::List => list(globals).await,
        SchedulesCommand::Run { name, start } => run(globals, &name, &start).await,
        SchedulesCommand::Pause { name } => set_paused(globals, &name, true).await,
        SchedulesCommand::Resume { name } => set_paused(globals, &name, false).await,
    }
}

async fn list(globals: &Globals) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        let schedules = connection.client.schedules().await?;
        if globals.json {
            print_json(&json!({"schedules": schedules}));
            return Ok(Exit::Success);
        }
        if schedules.is_empty() {
            note("The manifest has no schedules. A table [schedules.NAME] with `target` and `cron` adds one.");
            return Ok(Exit::Success);
        }
        print_table(["SCHEDULE", "TARGET", "WHEN", "NEXT", "LAST", "STATUS", "SKIPPED"], schedules.iter().map(row));
        if connection.is_transient() {
            note("Nothing is running. Schedules start their runs under `muster dev`, or in a deployment.");
        } else {
            schedules.iter().for_each(note_trouble);
        }
        Ok(Exit::Success)
    })
    .await
}

fn row(schedule: &ScheduleReport) -> [String; 7] {
    let when = match (&schedule.cron, &schedule.every) {
        (Some(cron), _) => format!("{cron} ({})", schedule.timezone),
        (None, every) => format!("every {}", every.as_deref().unwrap_or_default()),
    };
    let next = if schedule.paused { Some("paused".to_owned()) } else { schedule.next.clone() };
    let last = schedule.last.as_ref();
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
    [
        schedule.name.clone(),
        schedule.target.clone(),
        when,
        or_dash(next),
        or_dash(last.map(|run| run.scheduled_at.clone())),
        or_dash(last.and_then(|run| run.status).map(|status| status.to_string())),
        or_dash(schedule.skipped.last().map(describe_skip)),
    ]
}

fn describe_skip(SkippedTimes { last, count, reason, .. }: &SkippedTimes) -> String {
    let reason = match reason {
        SkipReason::Overlap => "overlap",
        SkipReason::Late => "late",
        SkipReason::Paused => "paused",
        SkipReason::BadInput => "bad input",
    };
    match count {
        Some(1) => format!("{last} ({reason})"),
        Some(count) => format!("{count} up to {last} ({reason})"),
        None => format!("many up to {last} ({reason})"),
    }
}

fn note_trouble(schedule: &ScheduleReport) {
    let name = &schedule.name;
    if let Some(problem) = &schedule.problem {
        note(format_args!("`{name}`: {problem}"));
    }
    if let [first, _, ..] = &schedule.queued[..] {
        note(format_args!("`{name}`: {} times wait for their turn, from {first} on", schedule.queued.len()));
    }
    if let Some(SkippedTimes { last, detail: Some(detail), .. }) = schedule.skipped.last() {
        note(format_args!("`{name}` skipped {last}: {detail}"));
    }
}

async fn run(globals: &Globals, name: &str, start: &StartArgs) -> Result<Exit> {
    let project = globals.project()?;
    let target = project.system.schedule(name)?.target.clone();
    check_detach(&project, start).await?;
    Connection::with(project, async |connection| {
        connection.start_programs(&target).await?;
        let client = connection.client.clone();
        let watch = tokio::select! {
            submitted = client.run_schedule(name) => submitted?,
            error = connection.wait_for_failure() => return Err(error),
        };
        let exit = follow_or_detach(globals, connection, watch, start).await?;
        if exit != Exit::Unfinished {
            finish_pending_work(connection).await?;
        }
        Ok(exit)
    })
    .await
}

async fn set_paused(globals: &Globals, name: &str, paused: bool) -> Result<Exit> {
    let project = globals.project()?;
    project.system.schedule(name)?;
    Connection::with(project, async |connection| {
        let client = connection.client.clone();
        // Only a leader creates the stream that keeps the pause.
        if !client.bus.provisioning().is_done().await? {
            connection.start_programs("").await?;
        }
        let schedule = if paused { client.pause_schedule(name).await? } else { client.resume_schedule(name).await? };
        match &schedule.next {
            _ if globals.json => print_json(&schedule),
            _ if globals.quiet => {}
            Some(next) => note(format_args!("schedule `{name}` goes on at {next}")),
            None => note(format_args!("schedule `{name}` is paused")),
        }
        Ok(Exit::Success)
    })
    .await
}
