//! The `review` contract: from the reviewer to the leader, and back to the writer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::citation::Citation;

/// Whether a draft is true to the documents that it cites.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Review {
    pub verdict: Verdict,
    /// What was checked and found, in one sentence.
    #[serde(default)]
    pub summary: String,
    /// What must change. Empty if the draft is approved.
    pub reasons: Vec<Reason>,
    /// Passages faulted in earlier rounds. The writer sees only the last review, and must not bring them back.
    #[serde(default)]
    pub withdrawn: Vec<Citation>,
}

/// The outcome of a review.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Verdict {
    Approved,
    NeedsRevision,
}

/// One thing that is wrong with a draft.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Reason {
    pub fault: Fault,
    /// The fault in words.
    #[schemars(length(min = 1))]
    pub detail: String,
    /// The citation of the statement at fault; null if the fault is in the brief as a whole.
    #[serde(default)]
    pub citation: Option<Citation>,
}

/// The kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    OutsideFolder,
    UnreadableFile,
    LinesOutOfRange,
    ChangedNumber,
    ChangedNegation,
    Unsupported,
    WrongTopic,
    TextMismatch,
}
