//! `muster check`.

use serde_json::json;

use crate::cli::output::{Exit, counted, out, out_json};
use crate::cli::system::connection::Connection;
use crate::cli::{Globals, args};
use crate::error::Result;
use crate::manifest::Project;
use crate::spec::audit::{Finding, Level, audit};

pub(crate) async fn check(globals: &Globals, args: &args::Check) -> Result<Exit> {
    let project = globals.project()?;
    let system = &project.system;
    let mut findings = [audit(system), project.lint_migrations()].concat();
    findings.extend(project.reconcile_lockfile(false, args.accept_edits)?);
    let counts = [
        (system.agents.len(), "agent"),
        (system.workflows.len(), "workflow"),
        (system.catalog.all().count(), "contract version"),
    ];
    let teams = (!system.teams.is_empty()).then_some((system.teams.len(), "team"));
    let counts = counts[..2].iter().chain(&teams).chain(&counts[2..]);
    let checked = counts.map(|(count, what)| counted(*count, what)).collect::<Vec<_>>().join(", ");
    if !args.live {
        return conclude(globals, args, &project, &findings, &checked);
    }
    Connection::with(project, async |session| {
        findings.extend(session.client.audit_live().await?);
        let replicas =
            session.client.replica_statuses().await?.iter().filter(|seen| seen.is_alive(&session.client.bus)).count();
        if replicas == 0 {
            let remedy = "if a system is deployed, set NATS_URL to its broker and check the manifest's `name`";
            findings.push(Finding::warning("--live", "no replica is running, so none was checked", remedy));
        }
        let checked = format!("{checked}, against {}", counted(replicas, "running replica"));
        conclude(globals, args, &session.client.project, &findings, &checked)
    })
    .await
}

fn conclude(
    globals: &Globals,
    args: &args::Check,
    project: &Project,
    findings: &[Finding],
    checked: &str,
) -> Result<Exit> {
    let ok = findings.iter().all(|finding| finding.level != Level::Error);
    // A version that fails the check is still being written, and will be edited again.
    project.reconcile_lockfile(ok || args.accept_edits, args.accept_edits)?;
    if globals.json {
        out_json(&json!({"ok": ok, "findings": findings}));
    } else {
        for Finding { level, place, message, remedy } in findings {
            out(format_args!(
                "{}: {place}: {message}\n  help: {remedy}",
                if *level == Level::Error { "error" } else { "warning" }
            ));
        }
        out(format_args!("{}: {checked}", if ok { "ok" } else { "not ok" }));
    }
    Ok(if ok { Exit::Success } else { Exit::Failed })
}
