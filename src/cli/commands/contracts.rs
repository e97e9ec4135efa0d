//! `muster contracts`.

use std::collections::BTreeMap;
use std::path::Path;

use semver::Version;
use serde_json::json;

use crate::cli::Globals;
use crate::cli::output::{Exit, note, out, out_json, table};
use crate::cli::system::connection::Connection;
use crate::client::usage::{Tally, Usage};
use crate::contract::diff::{self, Verdict};
use crate::contract::{Reference, Schema};
use crate::error::{Error, Result};
use crate::manifest::read_schema;
use crate::spec::HumanDuration;

pub(crate) fn diff(globals: &Globals, old: &str, new: &str) -> Result<Exit> {
    let ((old_schema, old_version), (new_schema, new_version)) = (load(globals, old)?, load(globals, new)?);
    let diff = diff::diff(&old_schema, &new_schema);
    let judgement = diff.judge(old_version.as_ref(), new_version.as_ref());
    let ok = judgement.ok && judgement.version_ok != Some(false);
    if globals.json {
        out_json(&json!({
            "old": old, "new": new, "ok": ok, "changes": diff.changes, "warnings": diff.warnings,
            "new_reads_old": diff.new_reads_old, "old_reads_new": diff.old_reads_new,
            "needs": judgement.needs, "version_ok": judgement.version_ok, "deploy_first": judgement.deploy_first, "summary": judgement.summary,
        }));
    } else {
        let word = |verdict: Verdict| json!(verdict).as_str().unwrap_or_default().replace('_', " ");
        if !diff.changes.is_empty() {
            let rows = diff.changes.iter().map(|change| {
                [change.path.clone(), word(change.new_reads_old), word(change.old_reads_new), change.text.clone()]
            });
            table(["PATH", "NEW READS OLD", "OLD READS NEW", "CHANGE"], rows);
            out("");
        }
        for warning in &diff.warnings {
            out(format_args!("warning: {warning}"));
        }
        out(&judgement.summary);
    }
    Ok(if ok { Exit::Success } else { Exit::Failed })
}

/// A file, whose name may give its version, or a reference into the project.
fn load(globals: &Globals, name: &str) -> Result<(Schema, Option<Version>)> {
    let file = Path::new(name);
    match name.parse::<Reference>() {
        Ok(reference) if !file.exists() => {
            let catalog = globals.project()?.system.catalog;
            let contract = catalog.resolve(&reference).map_err(|(cause, remedy)| Error::usage(cause).help(remedy))?;
            Ok((contract.schema.clone(), Some(contract.id.version.clone())))
        }
        _ => Ok((read_schema(file)?, file.file_stem().and_then(|stem| stem.to_str()?.parse().ok()))),
    }
}

pub(crate) async fn usage(globals: &Globals, since: HumanDuration) -> Result<Exit> {
    Connection::with(globals.project()?, async |session| {
        let usage = session.client.usage(since.0).await?;
        let who = |tallies: &BTreeMap<String, Tally>| {
            tallies.iter().map(|(name, tally)| format!("{name} ({})", tally.count)).collect::<Vec<_>>().join(", ")
        };
        let row = |usage: &Usage| {
            let last = usage.sent.values().chain(usage.accepted.values()).map(|tally| tally.last).max();
            let verdict = format!("{}: {}", if usage.can_drop { "yes" } else { "no" }, usage.reason);
            [
                usage.contract.clone(),
                who(&usage.sent),
                who(&usage.accepted),
                last.map(|at| at.to_string()).unwrap_or_default(),
                verdict,
            ]
        };
        match &usage[..] {
            _ if globals.json => out_json(&json!({"since": since, "contracts": usage})),
            [] => note("This system has no contracts."),
            usage => table(["CONTRACT", "SENT BY", "ACCEPTED BY", "LAST", "CAN BE DROPPED"], usage.iter().map(row)),
        }
        Ok(Exit::Success)
    })
    .await
}
