//! `muster contracts diff`: compares two versions of a contract.

use clap::Args;
use serde_json::json;

use super::findings::Findings;
use super::recorded::PreparedCheck;
use super::version::NamedVersion;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, print_json, print_line, print_table};
use crate::cli::system::Connection;
use crate::contract::Reference;
use crate::contract::diff::{self, Diff, Verdict};
use crate::error::Result;
use crate::spec::HumanDuration;

#[derive(Args)]
pub(crate) struct DiffArgs {
    /// A schema file, or a reference such as findings@1
    old: String,
    /// A schema file, or a reference such as findings@1.1.0
    new: String,
    /// Also hold the payloads of OLD against NEW, from the runs that were submitted within this long, such as 7d
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    recorded: Option<HumanDuration>,
    /// The versions whose recorded payloads OLD stands for, if it is a file that does not tell
    #[arg(long, value_name = "REFERENCE", requires = "recorded")]
    contract: Option<Reference>,
}

pub(crate) async fn diff(globals: &Globals, args: &DiffArgs) -> Result<Exit> {
    let project = args.recorded.map(|_| globals.project()).transpose()?;
    let mut catalog = project.as_ref().map(|project| project.system.catalog.clone());
    let old = NamedVersion::load(globals, &mut catalog, &args.old)?;
    let new = NamedVersion::load(globals, &mut catalog, &args.new)?;
    let Some((window, project)) = args.recorded.zip(project) else { return Ok(report(globals, &old, &new, None)) };
    let check = PreparedCheck::new(globals, &project.system.catalog, [&old, &new], args.contract.as_ref(), window)?;
    Connection::with(project, async |connection| {
        let findings = check.run(globals, &connection.client).await?;
        Ok(report(globals, &old, &new, Some(&findings)))
    })
    .await
}

fn report(globals: &Globals, old: &NamedVersion, new: &NamedVersion, findings: Option<&Findings>) -> Exit {
    let diff = diff::diff(&old.schema, &new.schema);
    let judgement = diff.judge(old.version.as_ref(), new.version.as_ref());
    // Recorded payloads can show that a change breaks, and never that it is safe.
    let has_refusals = findings.is_some_and(|findings| findings.evidence.refused > 0);
    let ok = judgement.ok && judgement.version_ok != Some(false) && !has_refusals;
    if globals.json {
        let comparison = json!({
            "old": old.argument, "new": new.argument, "ok": ok, "changes": diff.changes, "warnings": diff.warnings,
            "new_reads_old": diff.new_reads_old, "old_reads_new": diff.old_reads_new, "needs": judgement.needs,
            "version_ok": judgement.version_ok, "deploy_first": judgement.deploy_first, "summary": judgement.summary,
        });
        match findings {
            Some(findings) => findings.print_as_json(&comparison, diff.new_reads_old),
            None => print_json(&comparison),
        }
    } else {
        print_changes(&diff);
        print_line(&judgement.summary);
        if let Some(findings) = findings {
            findings.print(diff.new_reads_old);
        }
    }
    if ok { Exit::Success } else { Exit::Failed }
}

fn print_changes(diff: &Diff) {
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
}
