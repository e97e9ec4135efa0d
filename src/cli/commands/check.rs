//! `muster check`: checks the manifest and the contracts, and with `--live` compares them with the running system.

use clap::Args;
use indexmap::IndexMap;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, print_json, print_line};
use crate::cli::system::Connection;
use crate::error::{Result, UsageKind};
use crate::manifest::Project;
use crate::protocol::Timestamp;
use crate::spec::audit::{Finding, Level, audit};
use crate::spec::{Schedule, System};

/// How many of each schedule's next times are printed.
const NEXT_TIMES: usize = 3;

#[derive(Args)]
pub(crate) struct CheckArgs {
    /// Also hold the manifest against the running replicas and the queued tasks, before a deploy
    #[arg(long)]
    live: bool,
    /// Take contract files that were edited in place as they are now
    #[arg(long)]
    accept_edits: bool,
}

pub(crate) async fn check(globals: &Globals, args: &CheckArgs) -> Result<Exit> {
    let project = globals.project()?;
    let system = &project.system;
    let mut findings = [audit(system), project.lint_migrations(), try_scheduled_inputs(&project)].concat();
    findings.extend(project.reconcile_lockfile(false, args.accept_edits)?);
    let checked = describe_counts(system);
    if !args.live {
        return finish_check(globals, args, &project, &findings, &checked);
    }
    Connection::with(project, async |connection| {
        findings.extend(connection.client.audit_live().await?);
        let replicas = connection
            .client
            .replica_statuses()
            .await?
            .iter()
            .filter(|replica| replica.is_alive(&connection.client.bus))
            .count();
        if replicas == 0 {
            let remedy = "if a system is deployed, set NATS_URL to its broker and check the manifest's `name`";
            findings.push(Finding::warning("--live", "no replica is running, so none was checked", remedy));
        }
        let checked = format!("{checked}, against {}", counted(replicas, "running replica"));
        finish_check(globals, args, &connection.client.project, &findings, &checked)
    })
    .await
}

/// Builds each schedule's input for its next time. One that reads a variable which is not set here is left out, since
/// only the leader needs that variable.
fn try_scheduled_inputs(project: &Project) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, schedule) in &project.system.schedules {
        if let Some(time) = schedule.timing.after(Timestamp::now())
            && let Err(error) = project.scheduled_input(name, time)
            && error.usage_kind() == Some(UsageKind::InvalidInput)
        {
            let remedy = error.remedy().unwrap_or_default();
            findings.push(Finding::error(format!("schedules.{name}"), error.message(), remedy));
        }
    }
    findings
}

/// The next times of each schedule, by its name.
fn next_times(system: &System) -> IndexMap<&str, Vec<String>> {
    let mut next = IndexMap::new();
    for (name, Schedule { timing, .. }) in &system.schedules {
        let times = timing.all_after(Timestamp::now()).take(NEXT_TIMES);
        next.insert(name.as_str(), times.map(|time| timing.format(time)).collect());
    }
    next
}

/// Says how many agents, workflows, teams, schedules and contract versions the system has.
fn describe_counts(system: &System) -> String {
    let mut counts = vec![counted(system.agents.len(), "agent"), counted(system.workflows.len(), "workflow")];
    if !system.teams.is_empty() {
        counts.push(counted(system.teams.len(), "team"));
    }
    if !system.schedules.is_empty() {
        counts.push(counted(system.schedules.len(), "schedule"));
    }
    counts.push(counted(system.catalog.all().count(), "contract version"));
    counts.join(", ")
}

/// Updates the lockfile, prints the findings, and returns the exit code.
fn finish_check(
    globals: &Globals,
    args: &CheckArgs,
    project: &Project,
    findings: &[Finding],
    checked: &str,
) -> Result<Exit> {
    let ok = findings.iter().all(|finding| finding.level != Level::Error);
    // After a failed check, new contract versions stay out of the lockfile, because their author will edit them again.
    // `--accept-edits` records them in any case.
    project.reconcile_lockfile(ok || args.accept_edits, args.accept_edits)?;
    let next_times = next_times(&project.system);
    if globals.json {
        let schedules: Vec<_> = next_times.iter().map(|(name, next)| json!({"name": name, "next": next})).collect();
        print_json(&json!({"ok": ok, "findings": findings, "schedules": schedules}));
    } else {
        for (name, next) in &next_times {
            print_line(format_args!("schedule `{name}` runs next at {}", next.join(", ")));
        }
        for Finding { level, place, message, remedy } in findings {
            print_line(format_args!(
                "{}: {place}: {message}\n  help: {remedy}",
                if *level == Level::Error { "error" } else { "warning" }
            ));
        }
        print_line(format_args!("{}: {checked}", if ok { "ok" } else { "not ok" }));
    }
    Ok(if ok { Exit::Success } else { Exit::Failed })
}
