//! What `muster check` can tell from the definitions alone: whether versions are numbered right and handoffs fit.

mod handoff;
mod shape;

use serde::Serialize;

pub(crate) use handoff::direct_handoffs;

use super::System;
use crate::contract::diff::diff;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Error,
    Warning,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) struct Finding {
    pub level: Level,
    pub place: String,
    pub message: String,
    pub remedy: String,
}

impl Finding {
    pub fn error(place: impl Into<String>, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Error, place: place.into(), message: message.into(), remedy: remedy.into() }
    }

    pub fn warning(place: impl Into<String>, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { level: Level::Warning, ..Self::error(place, message, remedy) }
    }
}

pub(crate) fn audit(system: &System) -> Vec<Finding> {
    [versions(system), unmigrated(system), handoff::check(system)].concat()
}

/// Each version against the one before it.
fn versions(system: &System) -> Vec<Finding> {
    let (contracts, mut findings) = (system.catalog.all().collect::<Vec<_>>(), Vec::new());
    for (old, new) in contracts.iter().zip(contracts.iter().skip(1)).filter(|(old, new)| old.id.name == new.id.name) {
        let changes = diff(&old.schema, &new.schema);
        let judgement = changes.judge(Some(&old.id.version), Some(&new.id.version));
        if !judgement.ok || judgement.version_ok == Some(false) {
            let listed = changes.changes.iter().map(|change| format!("\n  {}: {}", change.path, change.text));
            let message = format!("{}{}", judgement.summary, listed.collect::<String>());
            findings.push(Finding::error(
                new.id.to_string(),
                message,
                format!("see `muster contracts diff {} {}`", old.id, new.id),
            ));
        }
        // Across a migration, nobody reads the removed field any more.
        for warning in changes.warnings.iter().filter(|_| system.catalog.lift(&old.id).is_none()) {
            findings.push(Finding::warning(
                new.id.to_string(),
                warning,
                "make sure that nobody reads it, or add a migration that renames or drops it",
            ));
        }
    }
    findings
}

fn unmigrated(system: &System) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, ports) in &system.ports {
        let shapes: Vec<_> = ports.accepts.shapes(&system.catalog).map(|contract| &contract.id).collect();
        for (new, old) in shapes.iter().zip(shapes.iter().skip(1)).filter(|(new, old)| new.name == old.name) {
            let (contract, from, to) = (&old.name, old.version.major, new.version.major);
            let message = format!(
                "no migration file lifts {contract}@{from} to {contract}@{to}, so its code must handle both shapes"
            );
            findings.push(Finding::warning(
                name,
                message,
                format!("add contracts/{contract}/{from}-to-{to}.json, or `migrate` in Rust"),
            ));
        }
    }
    findings
}
