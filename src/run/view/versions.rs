//! Which versions of which agents a run's results come from.

use std::collections::HashMap;
use std::fmt;

use crate::protocol::{Nested, Outcome, Status};
use crate::run::Run;
use crate::run::event::UnitId;

/// Takes the name of an agent, a workflow or a team, and the version that a result has recorded for it. Returns the
/// current version, if that is known.
pub(crate) type CurrentVersion<'a> = &'a dyn Fn(&str, &str) -> Option<String>;

/// Why a result may be out of date. Each case has the name of the agent that it is about.
pub(crate) enum VersionChange {
    Changed(String),
    Unknown(String),
}

impl fmt::Display for VersionChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed(name) => write!(f, "`{name}` has changed, so its work is done again"),
            Self::Unknown(name) => {
                write!(f, "no live replica of `{name}` gives its version, so it counts as unchanged")
            }
        }
    }
}

/// The name and the version of everything that worked on a result of `agent`, including the agents of a nested run.
fn versions_in<'a>(agent: &'a str, outcome: &'a Outcome) -> impl Iterator<Item = (&'a str, &'a str)> {
    let inner = outcome.metadata.nested.iter().flat_map(|nested| &nested.versions);
    let inner = inner.flat_map(|(name, versions)| versions.iter().map(move |version| (&**name, &**version)));
    outcome.metadata.agent_version.as_deref().map(|version| (agent, version)).into_iter().chain(inner)
}

impl Run {
    /// The versions behind this run, for the result that it returns to its parent.
    pub(in crate::run) fn as_nested(&self) -> Nested {
        let mut nested = Nested { run_id: self.start.run_id.clone(), ..Nested::default() };
        for attempt in self.attempts.iter().filter(|attempt| attempt.outcome.status != Status::Failed) {
            for (name, version) in versions_in(&attempt.agent, &attempt.outcome) {
                nested.versions.entry(name.to_owned()).or_default().insert(version.to_owned());
            }
        }
        nested
    }

    /// Finds the units whose results are not known to come from the current versions. A result that has recorded no
    /// version is left out.
    pub(in crate::run) fn compare_versions(&self, current_version: CurrentVersion) -> HashMap<UnitId, VersionChange> {
        let mut current_versions = HashMap::new();
        let mut changes = HashMap::new();
        for attempt in self.attempts.iter().filter(|attempt| attempt.outcome.status != Status::Failed) {
            // A gate or a revise loop leaves results that were not accepted, and their versions do not matter.
            let at = attempt.at;
            let accepted = self.steps.get(at.step).and_then(|step| step.units().get(at.index())?.outcome());
            let metadata = &attempt.outcome.metadata;
            let has_accepted_versions = accepted.is_some_and(|accepted| {
                accepted.metadata.agent_version == metadata.agent_version && accepted.metadata.nested == metadata.nested
            });
            if !has_accepted_versions {
                continue;
            }
            for (name, recorded) in versions_in(&attempt.agent, &attempt.outcome) {
                match current_versions.entry((name, recorded)).or_insert_with(|| current_version(name, recorded)) {
                    Some(version) if version == recorded => {}
                    Some(_) => {
                        changes.insert(at, VersionChange::Changed(name.to_owned()));
                    }
                    None => {
                        changes.entry(at).or_insert_with(|| VersionChange::Unknown(name.to_owned()));
                    }
                }
            }
        }
        changes
    }
}
