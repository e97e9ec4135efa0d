//! The `draft` contract: from the writer to the reviewer.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::citation::Citation;

/// The line of a brief that starts its list of sources.
pub const SOURCES_HEADING: &str = "Sources:";

/// A cited brief, or the plain word that there is no answer.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Draft {
    /// The question as it was asked.
    #[schemars(length(min = 1))]
    pub question: String,
    /// False if the text says that the documents do not answer the question.
    pub answered: bool,
    /// The brief as a person reads it. The mark `[n]` cites the nth statement; a list of sources ends it.
    #[schemars(length(min = 1))]
    pub text: String,
    /// Everything that the text asserts.
    pub statements: Vec<Statement>,
    /// How well the evidence matches the question.
    #[schemars(range(min = 0, max = 1))]
    pub confidence: f64,
    /// Passages left out because a review faulted them.
    #[serde(default)]
    pub withdrawn: Vec<Citation>,
}

/// One assertion and the lines that it rests on.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Statement {
    /// What is asserted. Code follows on lines indented by four spaces.
    #[schemars(length(min = 1))]
    pub text: String,
    /// The heading or signature that it is about; empty if there is none.
    #[serde(default)]
    pub topic: String,
    #[serde(flatten)]
    pub citation: Citation,
}
