//! Which versions of which agents a run's results come from.

use std::collections::HashMap;
use std::fmt;

use crate::protocol::{Nested, Outcome, Status};
use crate::run::Run;
use crate::run::event::At;

/// Gives today's version of an agent, a workflow or a team, if it can be told. It is also given the recorded one.
pub(crate) type VersionToday<'a> = &'a dyn Fn(&str, &str) -> Option<String>;

/// What stands against reusing a result, with the name of the agent that it is about.
pub(crate) enum Comparison {
    Changed(String),
    Unknown(String),
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Changed(name) => write!(f, "`{name}` has changed, so its work is done again"),
            Self::Unknown(name) => {
                write!(f, "no live replica of `{name}` gives its version, so it counts as unchanged")
            }
        }
    }
}

/// Each name and version that has a part in a result of `agent`.
fn versions_in<'a>(agent: &'a str, outcome: &'a Outcome) -> impl Iterator<Item = (&'a str, &'a str)> {
    let inner = outcome.metadata.nested.iter().flat_map(|nested| &nested.versions);
    let inner = inner.flat_map(|(name, versions)| versions.iter().map(move |version| (&**name, &**version)));
    outcome.metadata.agent_version.as_deref().map(|version| (agent, version)).into_iter().chain(inner)
}

impl Run {
    /// For the result that it hands to its parent.
    pub(crate) fn as_nested(&self) -> Nested {
        let mut nested = Nested { run_id: self.start.run_id.clone(), ..Nested::default() };
        for attempt in self.attempts.iter().filter(|attempt| attempt.outcome.status != Status::Failed) {
            for (name, version) in versions_in(&attempt.agent, &attempt.outcome) {
                nested.versions.entry(name.to_owned()).or_default().insert(version.to_owned());
            }
        }
        nested
    }

    /// The units whose results are not known to be of today's versions. A result with no version is not among them.
    pub(crate) fn compare_versions(&self, today: VersionToday) -> HashMap<At, Comparison> {
        let mut known = HashMap::new();
        let mut comparisons = HashMap::new();
        for attempt in self.attempts.iter().filter(|attempt| attempt.outcome.status != Status::Failed) {
            // A gate or a revise loop leaves results that were not taken.
            let At { step, item } = attempt.at;
            let taken = self.steps.get(step).and_then(|step| step.units().get(item.unwrap_or(0))?.outcome());
            let (taken, metadata) = (taken.map(|taken| &taken.metadata), &attempt.outcome.metadata);
            if taken
                .is_none_or(|taken| taken.agent_version != metadata.agent_version || taken.nested != metadata.nested)
            {
                continue;
            }
            for (name, recorded) in versions_in(&attempt.agent, &attempt.outcome) {
                match known.entry((name, recorded)).or_insert_with(|| today(name, recorded)) {
                    Some(version) if version == recorded => {}
                    Some(_) => _ = comparisons.insert(attempt.at, Comparison::Changed(name.to_owned())),
                    None => _ = comparisons.entry(attempt.at).or_insert_with(|| Comparison::Unknown(name.to_owned())),
                }
            }
        }
        comparisons
    }
}
