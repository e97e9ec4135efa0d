//! `muster check`.

use serde_json::json;

use super::output::{Exit, out, out_json};
use super::session::Session;
use super::{Globals, args};
use crate::error::Result;
use crate::spec::audit::{Finding, Level, audit};

pub(super) async fn check(globals: &Globals, args: &args::Check) -> Result<Exit> {
    let project = globals.project()?;
    let system = &project.system;
    let mut findings = [audit(system), project.lint_migrations()].concat();
    // A version that fails the check is still being written, and will be edited again.
    findings.extend(project.reconcile_ledger(args.accept_edits || passes(&findings), args.accept_edits)?);
    let counts = [
        (system.agents.len(), "agent"),
        (system.workflows.len(), "workflow"),
        (system.catalog.all().count(), "contract version"),
    ];
    let checked = counts.map(|(count, what)| format!("{count} {what}{}", if count == 1 { "" } else { "s" })).join(", ");
    if !args.live {
        return Ok(conclude(globals, &findings, &checked));
    }
    Session::with(project, async |session| {
        findings.extend(session.client.audit_live().await?);
        let replicas =
            session.client.sightings().await?.iter().filter(|seen| seen.is_alive(&session.client.bus)).count();
        Ok(conclude(globals, &findings, &format!("{checked}, against {replicas} running")))
    })
    .await
}

fn passes(findings: &[Finding]) -> bool {
    findings.iter().all(|finding| finding.level != Level::Error)
}

fn conclude(globals: &Globals, findings: &[Finding], checked: &str) -> Exit {
    let ok = passes(findings);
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
    if ok { Exit::Success } else { Exit::Failed }
}
