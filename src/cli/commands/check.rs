//! `muster check`: checks the manifest and the contracts, and with `--live` compares them with the running system.

use clap::Args;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, print_json, print_line};
use crate::cli::system::Connection;
use crate::error::Result;
use crate::manifest::Project;
use crate::spec::System;
use crate::spec::audit::{Finding, Level, audit};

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
    let mut findings = [audit(system), project.lint_migrations()].concat();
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

/// Says how many agents, workflows, teams and contract versions the system has.
fn describe_counts(system: &System) -> String {
    let mut counts = vec![counted(system.agents.len(), "agent"), counted(system.workflows.len(), "workflow")];
    if !system.teams.is_empty() {
        counts.push(counted(system.teams.len(), "team"));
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
    if globals.json {
        print_json(&json!({"ok": ok, "findings": findings}));
    } else {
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
