//! What recorded payloads say about a new version of a contract.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use crate::protocol::{ContractId, Mismatch};
use crate::run::handoffs::HandoffOrigin;

const EXAMPLES_PER_PATH: usize = 3;

/// The findings of [`RecordedCheck`](super::RecordedCheck). Lists have the newest run first.
#[derive(Default, Serialize)]
pub(crate) struct Evidence {
    /// The root runs that were read, with or without a payload of the contract.
    pub runs: usize,
    pub checked: usize,
    pub refused: usize,
    /// By the path and what was expected there.
    #[serde(serialize_with = "serialize_commonest_first")]
    paths: IndexMap<(String, String), PathRefusals>,
    /// Every refused payload, if the check was asked to list them.
    refusals: Vec<RefusedPayload>,
    /// How many payloads had each of the contract's other versions. They are not checked.
    pub other_versions: BTreeMap<String, usize>,
    /// The inputs that were sent as the old version, and that a workflow or a team has recorded only as migrated.
    pub already_migrated: usize,
    /// The inputs that were checked with the old version's defaults, because what was sent could not be worked out.
    pub with_old_defaults: usize,
    pub unchecked: Vec<Unchecked>,
}

/// The payloads that fail in the same way.
#[derive(Serialize)]
pub(crate) struct PathRefusals {
    /// It has `[]` for any index of an array.
    pub path: String,
    pub expected: String,
    /// A payload counts once, however many items of an array fail.
    pub count: usize,
    pub examples: Vec<Example>,
}

#[derive(Serialize)]
pub(crate) struct Example {
    #[serde(flatten)]
    pub origin: HandoffOrigin,
    pub path: String,
    pub actual: String,
}

#[derive(Serialize)]
struct RefusedPayload {
    #[serde(flatten)]
    origin: HandoffOrigin,
    /// The version that it was sent as.
    contract: String,
    mismatches: Vec<Mismatch>,
}

/// A payload that could not be loaded or a run that could not be read.
#[derive(Serialize)]
pub(crate) struct Unchecked {
    pub run_id: String,
    pub step: Option<String>,
    pub item: Option<usize>,
    pub why: String,
}

impl Evidence {
    /// The ways in which payloads fail, the commonest first.
    pub fn paths(&self) -> Vec<&PathRefusals> {
        commonest_first(&self.paths)
    }

    pub(super) fn count_refusal(&mut self, origin: &HandoffOrigin, mismatches: &[Mismatch]) {
        self.refused += 1;
        let mut counted = HashSet::new();
        for mismatch in mismatches {
            let key = (without_indexes(&mismatch.path), mismatch.expected.clone());
            if !counted.insert(key.clone()) {
                continue;
            }
            let refusals = self.paths.entry(key).or_insert_with_key(|(path, expected)| PathRefusals {
                path: path.clone(),
                expected: expected.clone(),
                count: 0,
                examples: Vec::new(),
            });
            refusals.count += 1;
            if refusals.examples.len() < EXAMPLES_PER_PATH {
                let Mismatch { path, actual, .. } = mismatch.clone();
                refusals.examples.push(Example { origin: origin.clone(), path, actual });
            }
        }
    }

    pub(super) fn list_refusal(&mut self, origin: HandoffOrigin, sent: &ContractId, mismatches: Vec<Mismatch>) {
        self.refusals.push(RefusedPayload { origin, contract: sent.to_string(), mismatches });
    }

    pub(super) fn add_unreadable_run(&mut self, run_id: String, why: String) {
        self.unchecked.push(Unchecked { run_id, step: None, item: None, why });
    }

    pub(super) fn add_unloadable_payload(&mut self, origin: HandoffOrigin, why: String) {
        self.unchecked.push(Unchecked { run_id: origin.root_run_id, step: origin.step, item: origin.item, why });
    }
}

fn commonest_first(paths: &IndexMap<(String, String), PathRefusals>) -> Vec<&PathRefusals> {
    let mut sorted: Vec<_> = paths.values().collect();
    sorted.sort_by_key(|&refusals| (Reverse(refusals.count), &refusals.path));
    sorted
}

fn serialize_commonest_first<S: Serializer>(
    paths: &IndexMap<(String, String), PathRefusals>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(commonest_first(paths))
}

/// Turns `$.claims[3].source` into `$.claims[].source`. A name in quotes stays as it is.
fn without_indexes(path: &str) -> String {
    let mut folded = String::with_capacity(path.len());
    let mut is_quoted = false;
    let mut is_escaped = false;
    for c in path.chars() {
        if !is_quoted && c.is_ascii_digit() && folded.ends_with('[') {
            continue;
        }
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        folded.push(c);
    }
    folded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_indexes_of_arrays_are_folded() {
        assert_eq!(without_indexes("$[10][2].line2[0]"), "$[][].line2[]");
        assert_eq!(without_indexes(r#"$["a[1]\"[2]\\"][3]"#), r#"$["a[1]\"[2]\\"][]"#);
    }
}
