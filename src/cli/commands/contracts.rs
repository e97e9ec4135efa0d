//! `muster contracts`: compares two versions of a contract, and shows which versions are in use.

use std::collections::BTreeMap;
use std::path::Path;

use clap::Subcommand;
use semver::Version;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_json, print_line, print_table};
use crate::cli::system::Connection;
use crate::client::usage::{Tally, Usage};
use crate::contract::diff::{self, Verdict};
use crate::contract::{Reference, Schema};
use crate::error::{Error, Result};
use crate::manifest::read_schema;
use crate::spec::HumanDuration;

#[derive(Subcommand)]
pub(crate) enum ContractsCommand {
    /// List the changes between two versions, and say whether the number is right and whom to deploy first
    #[command(after_help = "Exit codes: 0 all is well, 1 a change breaks or cannot be judged, 2 a bad file")]
    Diff {
        /// A schema file, or a reference such as findings@1
        old: String,
        /// A schema file, or a reference such as findings@1.1.0
        new: String,
    },
    /// Show who sent and accepted which version, and whether an old one can be dropped
    Usage {
        /// How far to look back
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = HumanDuration::parse)]
        since: HumanDuration,
    },
}

pub(crate) fn diff(globals: &Globals, old: &str, new: &str) -> Result<Exit> {
    let (old_schema, old_version) = load_schema(globals, old)?;
    let (new_schema, new_version) = load_schema(globals, new)?;
    let diff = diff::diff(&old_schema, &new_schema);
    let judgement = diff.judge(old_version.as_ref(), new_version.as_ref());
    let ok = judgement.ok && judgement.version_ok != Some(false);
    if globals.json {
        print_json(&json!({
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
            print_table(["PATH", "NEW READS OLD", "OLD READS NEW", "CHANGE"], rows);
            print_line("");
        }
        for warning in &diff.warnings {
            print_line(format_args!("warning: {warning}"));
        }
        print_line(&judgement.summary);
    }
    Ok(if ok { Exit::Success } else { Exit::Failed })
}

/// Loads a schema and its version. `name` is a reference to a contract of the project, or a file, whose name may give
/// the version.
fn load_schema(globals: &Globals, name: &str) -> Result<(Schema, Option<Version>)> {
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
    Connection::with(globals.project()?, async |connection| {
        let usage = connection.client.usage(since.0).await?;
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
            _ if globals.json => print_json(&json!({"since": since, "contracts": usage})),
            [] => note("This system has no contracts."),
            usage => {
                print_table(["CONTRACT", "SENT BY", "ACCEPTED BY", "LAST", "CAN BE DROPPED"], usage.iter().map(row))
            }
        }
        Ok(Exit::Success)
    })
    .await
}
