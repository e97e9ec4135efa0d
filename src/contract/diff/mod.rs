//! Compares two schemas: what changed, and whether each side can still read the other's payloads.
//!
//! The *writer* is the schema that a payload was made for, and the *reader* is the one that it is checked against.
//! `walk` answers one question: could a payload of the writer fail the reader? It uses `objects` for fields, `limits`
//! for bounds and patterns, and `relate` for quick tests, and reports each way to fail as a `finding`.
//!
//! A diff asks that question in both directions, so a verdict of "compatible" depends on that one walk alone. `change`
//! pairs the findings and puts them into words, and `version_bump` turns them into a version and an order of
//! deployment. `rust_type` is a separate, more lenient comparison of a Rust type with its contract.

mod change;
mod finding;
mod limits;
mod objects;
mod relate;
mod rust_type;
mod version_bump;
mod walk;

#[cfg(test)]
mod tests;

use serde::Serialize;

pub(crate) use self::change::Change;
pub(crate) use self::rust_type::{Side, disagreements};
use super::schema::Schema;

/// Whether a reader takes a writer's payloads. Ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    /// No payload that is valid for the writer fails the reader.
    Safe,
    /// The same, provided that the writer sends only fields that its schema declares.
    SafeIfDeclared,
    Undecided,
    Breaks,
}

impl Verdict {
    pub(crate) fn is_compatible(self) -> bool {
        self <= Verdict::SafeIfDeclared
    }

    fn worst(verdicts: impl IntoIterator<Item = Verdict>) -> Verdict {
        verdicts.into_iter().max().unwrap_or(Verdict::Safe)
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Diff {
    pub(crate) changes: Vec<Change>,
    pub(crate) warnings: Vec<String>,
    pub(crate) new_reads_old: Verdict,
    pub(crate) old_reads_new: Verdict,
    /// Whether the documents differ at all, if only in a description.
    pub(crate) edited: bool,
}

pub(crate) fn diff(old: &Schema, new: &Schema) -> Diff {
    let pairs = change::pair(walk::findings(old, new), walk::findings(new, old));
    let changes: Vec<_> = pairs.iter().map(change::Pair::as_edit).collect();
    Diff {
        warnings: pairs.iter().filter_map(change::Pair::warning).collect(),
        new_reads_old: Verdict::worst(changes.iter().map(|change| change.new_reads_old)),
        old_reads_new: Verdict::worst(changes.iter().map(|change| change.old_reads_new)),
        changes,
        edited: old.json() != new.json(),
    }
}

/// What may stop `reader` from taking a payload of `writer`; empty when nothing does.
/// The writer counts as the old side, so each change's verdict is in `new_reads_old`.
pub(crate) fn reads(reader: &Schema, writer: &Schema) -> Vec<Change> {
    let pairs = change::pair(walk::findings(writer, reader), walk::findings(reader, writer));
    pairs.iter().filter_map(change::Pair::as_handoff).collect()
}
