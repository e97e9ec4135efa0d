//! What `--recorded` has found, as JSON and in words.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::output::{counted, one_line, print_line, print_table, try_print_line};
use crate::client::recorded::{Evidence, PathRefusals};
use crate::contract::diff::Verdict;
use crate::spec::HumanDuration;

/// The most paths, and the most runs and payloads that were not checked, that the text shows. JSON has them all.
const MAX_LISTED: usize = 10;

#[derive(Serialize)]
pub(super) struct Findings {
    pub window: HumanDuration,
    pub retention: HumanDuration,
    /// The versions whose payloads were checked.
    pub contract: String,
    pub against: String,
    pub migrations: Vec<String>,
    /// Whether the new version is a later major, to which no migration files lead.
    pub lacks_migration: bool,
    #[serde(flatten)]
    pub evidence: Evidence,
}

#[derive(Serialize)]
struct DiffJson<'a> {
    schema_version: &'static str,
    #[serde(flatten)]
    comparison: &'a Value,
    recorded: RecordedJson<'a>,
}

#[derive(Serialize)]
struct RecordedJson<'a> {
    summary: String,
    warnings: Vec<String>,
    #[serde(flatten)]
    findings: &'a Findings,
}

impl Findings {
    /// Prints the comparison of the schemas with the key `recorded` added. It prints line by line, because a list of
    /// every refusal would take several times its own memory as one JSON value.
    pub fn print_as_json(&self, comparison: &Value, new_reads_old: Verdict) {
        let recorded = RecordedJson { summary: self.summary(new_reads_old), warnings: self.warnings(), findings: self };
        let document = DiffJson { schema_version: "1.0.0", comparison, recorded };
        let mut printer = LinePrinter::default();
        // Only a closed standard output can fail this, which commands ignore.
        if serde_json::to_writer_pretty(&mut printer, &document).is_ok() {
            let _ = writeln!(printer);
        }
    }

    pub fn print(&self, new_reads_old: Verdict) {
        let through = match &self.migrations[..] {
            [] => String::new(),
            migrations => format!(", through {}", migrations.join(" and ")),
        };
        print_line(format_args!(
            "\nRecorded in the last {}: {} of {} in {}, held against {}{through}.",
            self.window,
            counted(self.evidence.checked, "payload"),
            self.contract,
            counted(self.evidence.runs, "run"),
            self.against,
        ));
        let paths = self.evidence.paths();
        if !paths.is_empty() {
            print_paths(&paths);
        }
        for warning in self.warnings() {
            print_line(format_args!("warning: {warning}"));
        }
        self.print_unchecked();
        print_line(self.summary(new_reads_old));
    }

    /// What limits the worth of the evidence.
    fn warnings(&self) -> Vec<String> {
        let Self { window, retention, contract, evidence, .. } = self;
        let mut warnings = Vec::new();
        if window > retention {
            warnings.push(format!(
                "finished runs are kept for {retention} (`limits.retention`), so the last {window} are not all there"
            ));
        }
        if self.lacks_migration {
            warnings.push(format!(
                "no migration file leads from {contract} to {}, so the payloads were checked as they are; \
                 a migration in an agent's code is not run",
                self.against
            ));
        }
        for (version, count) in &evidence.other_versions {
            let payloads = counted(*count, "payload");
            warnings.push(format!("left out: {payloads} of {version}; give that version as OLD to check it"));
        }
        if evidence.already_migrated > 0 {
            let inputs = counted(evidence.already_migrated, "input");
            warnings.push(format!("left out: {inputs} of {contract} that a workflow or a team kept only as migrated"));
        }
        if evidence.with_old_defaults > 0 {
            let inputs = counted(evidence.with_old_defaults, "input");
            warnings.push(format!(
                "{inputs} had to be checked with the old defaults filled in, which can hide a missing field"
            ));
        }
        warnings
    }

    fn print_unchecked(&self) {
        let unchecked = &self.evidence.unchecked;
        for entry in unchecked.iter().take(MAX_LISTED) {
            let step = entry.step.as_deref().map(|step| format!(", step {}", with_item(step, entry.item)));
            let text = format!("run {}{}: {}", entry.run_id, step.unwrap_or_default(), entry.why);
            print_line(format_args!("not checked: {}", one_line(&text, 400)));
        }
        if unchecked.len() > MAX_LISTED {
            print_line(format_args!("not checked: {} more, which --json lists", unchecked.len() - MAX_LISTED));
        }
    }

    fn summary(&self, new_reads_old: Verdict) -> String {
        let Evidence { checked, refused, unchecked, .. } = &self.evidence;
        let payloads = counted(*checked, "recorded payload");
        let mut summary = match (checked, refused) {
            (0, _) => "No payload was checked, so there is no evidence either way.".to_owned(),
            _ => format!("{refused} of {payloads} would be refused."),
        };
        if !unchecked.is_empty() {
            summary += &format!(" {} of the runs and payloads could not be checked.", unchecked.len());
        }
        if *checked > 0 && *refused == 0 && !new_reads_old.is_compatible() {
            summary += " That is evidence and no proof, so the verdict stands.";
        }
        summary
    }
}

/// Passes each whole line to [`try_print_line`], which makes it safe for a terminal.
#[derive(Default)]
struct LinePrinter {
    line: Vec<u8>,
}

impl Write for LinePrinter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        for &byte in bytes {
            if byte != b'\n' {
                self.line.push(byte);
            } else if try_print_line(String::from_utf8_lossy(&self.line)) {
                self.line.clear();
            } else {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn print_paths(paths: &[&PathRefusals]) {
    let listed = &paths[..paths.len().min(MAX_LISTED)];
    print_line("");
    let rows = listed.iter().map(|path| [path.path.clone(), path.count.to_string(), path.expected.clone()]);
    print_table(["PATH", "REFUSED", "EXPECTED"], rows);
    if paths.len() > listed.len() {
        print_line(format_args!("… and {} more, which --json lists", paths.len() - listed.len()));
    }
    print_line("");
    let rows = listed.iter().flat_map(|path| &path.examples).map(|example| {
        let origin = &example.origin;
        [
            origin.root_run_id.clone(),
            origin.step.as_deref().map_or("-".to_owned(), |step| with_item(step, origin.item)),
            json!(origin.kind).as_str().unwrap_or_default().replace('_', " "),
            example.path.clone(),
            example.actual.clone(),
        ]
    });
    print_table(["EXAMPLE RUN", "STEP", "PAYLOAD", "PATH", "GOT"], rows);
    print_line("");
}

fn with_item(step: &str, item: Option<usize>) -> String {
    item.map_or_else(|| step.to_owned(), |item| format!("{step}[{item}]"))
}
