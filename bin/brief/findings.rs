//! The `findings` contract: from the researcher to the writer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::citation::Citation;

/// The confidence from which evidence counts as an answer.
pub const ANSWER_THRESHOLD: f64 = 0.5;

/// What the documents say about a question.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Findings {
    /// The question as it was asked.
    #[schemars(length(min = 1))]
    pub question: String,
    /// Quotations, in the order in which a brief should use them.
    pub claims: Vec<Claim>,
    /// How well the best claim matches the question. Under 0.5, no answer was found.
    #[schemars(range(min = 0, max = 1))]
    pub confidence: f64,
    /// Words of the question that no document has.
    #[serde(default)]
    pub unknown_words: Vec<String>,
    /// What a reader should know about the search, such as files that were skipped.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// A quotation from one passage.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    /// Whole sentences without markup. Code follows on lines indented by four spaces.
    #[schemars(length(min = 1))]
    pub text: String,
    /// The heading or signature above the passage; empty if there is none.
    #[serde(default)]
    pub topic: String,
    #[serde(flatten)]
    pub citation: Citation,
    /// How well the passage, or the one that it continues, matches the question.
    #[schemars(range(min = 0, max = 1))]
    pub confidence: f64,
}
