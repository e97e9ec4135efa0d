//! Names for sets of contract versions: references in the manifest, and lanes in an inbox.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::protocol::{ContractId, Priority};

/// `findings@2`, `findings@2.1` or `findings@2.1.0`, which stands for every version that starts with those numbers.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reference {
    pub name: String,
    prefix: Vec<u64>,
}

impl Reference {
    pub fn matches(&self, id: &ContractId) -> bool {
        id.name == self.name && [id.version.major, id.version.minor, id.version.patch].starts_with(&self.prefix)
    }
}

impl From<&ContractId> for Reference {
    fn from(id: &ContractId) -> Self {
        Self { name: id.name.clone(), prefix: vec![id.version.major, id.version.minor, id.version.patch] }
    }
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('@').and_then(|(name, version)| {
            let prefix = version.split('.').map(|part| part.parse().ok()).collect::<Option<Vec<u64>>>()?;
            (!name.is_empty() && prefix.len() <= 3).then(|| Self { name: name.to_owned(), prefix })
        });
        parsed.ok_or_else(|| format!("`{text}` is not a contract reference such as `findings@2` or `findings@2.1.0`"))
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let version: Vec<String> = self.prefix.iter().map(u64::to_string).collect();
        write!(f, "{}@{}", self.name, version.join("."))
    }
}

/// A part of an inbox with a consumer of its own. A replica pulls only the lanes that it can serve.
///
/// Each lane of tasks or runs is for the normal priority, and has a twin for each of the others, such as `any@high`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Lane(String);

impl Lane {
    /// For tasks to an agent that, as far as the leader knows, has no contract. Every replica pulls it.
    pub fn any() -> Self {
        Self("any".to_owned())
    }

    /// For payloads that every replica of the same major version can read.
    pub fn major(id: &ContractId) -> Self {
        Self(format!("{}@{}", id.name, id.version.major))
    }

    /// For a payload that replicas with only older versions of the same major cannot read.
    pub fn exact(id: &ContractId) -> Self {
        Self(format!("{}@{}-{}-{}", id.name, id.version.major, id.version.minor, id.version.patch))
    }

    /// The leader's lane for new runs that are nested inside `depth` others.
    pub fn runs(depth: u32) -> Self {
        Self(format!("runs-{depth}"))
    }

    /// The leader's lane in which the runs of one target, at one depth, wait for their turn.
    pub fn queue(depth: u32, target: &str) -> Self {
        Self(format!("queue-{depth}-{target}"))
    }

    /// The depth, if this is a lane of [`Self::runs`], at any priority.
    pub fn depth_of_runs(&self) -> Option<u32> {
        let (name, _) = self.split_priority();
        name.strip_prefix("runs-")?.parse().ok().filter(|depth| name == Self::runs(*depth).0)
    }

    /// The depth and the target, if this is a lane of [`Self::queue`], at any priority.
    pub fn queue_of(&self) -> Option<(u32, &str)> {
        let (name, _) = self.split_priority();
        let (depth, target) = name.strip_prefix("queue-")?.split_once('-')?;
        let depth = depth.parse().ok()?;
        (name == Self::queue(depth, target).0).then_some((depth, target))
    }

    pub fn priority(&self) -> Priority {
        self.split_priority().1
    }

    /// The twin of this lane for a priority.
    pub fn with_priority(&self, priority: Priority) -> Self {
        Self([self.split_priority().0, suffix_of(priority)].concat())
    }

    /// The twin of this lane for the normal priority.
    pub fn normal(&self) -> Self {
        self.with_priority(Priority::Normal)
    }

    /// These lanes, each with its twins.
    pub fn at_every_priority(lanes: impl IntoIterator<Item = Self>) -> Vec<Self> {
        lanes.into_iter().flat_map(|lane| Priority::ALL.map(|priority| lane.with_priority(priority))).collect()
    }

    fn split_priority(&self) -> (&str, Priority) {
        let split_at = |priority| Some((self.0.strip_suffix(suffix_of(priority))?, priority));
        split_at(Priority::High).or_else(|| split_at(Priority::Low)).unwrap_or((&self.0, Priority::Normal))
    }

    /// The leader's lane for cancels, answers and wake-ups, which need no run permit.
    pub fn control() -> Self {
        Self("control".to_owned())
    }

    /// For messages from other agents.
    pub fn mail() -> Self {
        Self("mail".to_owned())
    }

    /// The normal lanes of a replica that knows these versions.
    pub fn served_with<'a>(versions: impl IntoIterator<Item = &'a ContractId>) -> Vec<Self> {
        let mut lanes = vec![Self::any()];
        for id in versions {
            lanes.push(Self::major(id));
            // No replica knows a version older than x.0.0, so nothing is ever sent to that lane.
            if id.version.minor > 0 || id.version.patch > 0 {
                lanes.push(Self::exact(id));
            }
        }
        lanes.sort();
        lanes.dedup();
        lanes
    }

    /// The lane as it is written in a subject or in the name of a consumer. `@` is replaced, because a NATS cluster
    /// garbles a delivery whose subject has one.
    pub fn token(&self) -> String {
        self.0.replace('@', "~")
    }

    pub fn from_token(token: &str) -> Self {
        Self(token.replace('~', "@"))
    }
}

/// No name has an `@`, and a version is a number, so no normal lane ends in one of the other suffixes.
fn suffix_of(priority: Priority) -> &'static str {
    match priority {
        Priority::High => "@high",
        Priority::Normal => "",
        Priority::Low => "@low",
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_never_taken_for_a_priority() {
        let lanes = Lane::at_every_priority([Lane::runs(0), Lane::queue(0, "a-high")]);
        let tokens: Vec<String> = lanes.iter().map(Lane::token).collect();
        let expected = "runs-0~high runs-0 runs-0~low queue-0-a-high~high queue-0-a-high queue-0-a-high~low";
        assert_eq!(tokens.join(" "), expected);
        for priority in Priority::ALL {
            let lane = Lane::from_token(&Lane::queue(2, "a-high").with_priority(priority).token());
            assert_eq!((lane.queue_of(), lane.priority()), (Some((2, "a-high")), priority));
            assert_eq!(Lane::runs(1).with_priority(priority).depth_of_runs(), Some(1));
        }
    }
}
