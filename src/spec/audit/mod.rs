//! The checks of `muster check` that need only the definitions: whether the versions of contracts are numbered
//! correctly, and whether each handoff fits. Unlike `System::check`, these do not stop a manifest from loading.
//!
//! This file checks the versions and the migrations. `handoff` checks the workflows, with the schemas that `composed`
//! builds and the contracts that `producer` finds. `direct` and `fit` compare two sides of a handoff.

mod composed;
mod direct;
mod fit;
mod handoff;
mod producer;

use serde::Serialize;

pub(crate) use handoff::direct_handoffs;
pub(crate) use producer::Producer;

use super::System;
use crate::contract::diff::diff;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Level {
    Error,
    Warning,
}

/// One error or warning that `muster check` reports.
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
    [check_versions(system), check_migrations(system), handoff::check(system), check_retention(system)].concat()
}

/// Elsewhere, a retention of zero often means no limit.
fn check_retention(system: &System) -> Vec<Finding> {
    if !system.limits.retention.0.is_zero() {
        return Vec::new();
    }
    let message = "each run is removed as soon as it has finished, perhaps before its client has read the result";
    vec![Finding::warning("limits.retention", message, "to keep runs for good, give a long time such as \"3650d\"")]
}

/// Compares each version of a contract with the one before it.
fn check_versions(system: &System) -> Vec<Finding> {
    let contracts: Vec<_> = system.catalog.all().collect();
    let mut findings = Vec::new();
    for (old, new) in contracts.iter().zip(contracts.iter().skip(1)).filter(|(old, new)| old.id.name == new.id.name) {
        let changes = diff(&old.schema, &new.schema);
        let judgement = changes.judge(Some(&old.id.version), Some(&new.id.version));
        if !judgement.ok || judgement.version_ok == Some(false) {
            let listed = changes.changes.iter().map(|change| format!("\n  {}: {}", change.path, change.text));
            let message = format!("{}{}", judgement.summary, listed.collect::<String>());
            let remedy = format!("see `muster contracts diff {} {}`", old.id, new.id);
            findings.push(Finding::error(new.id.to_string(), message, remedy));
        }
        // The warnings are about removed fields. If a migration converts the old version, no reader sees those.
        if system.catalog.migration_from(&old.id).is_none() {
            for warning in &changes.warnings {
                let remedy = "make sure that nobody reads it, or add a migration that renames or drops it";
                findings.push(Finding::warning(new.id.to_string(), warning, remedy));
            }
        }
    }
    findings
}

/// Warns about each target that accepts two majors of a contract with no migration between them.
fn check_migrations(system: &System) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (name, interface) in &system.interfaces {
        let shapes: Vec<_> = interface.accepts.handler_versions(&system.catalog).map(|contract| &contract.id).collect();
        for (new, old) in shapes.iter().zip(shapes.iter().skip(1)).filter(|(new, old)| new.name == old.name) {
            let contract = &old.name;
            let (from, to) = (old.version.major, new.version.major);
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
