//! What calls to models have used.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Tokens, time and cost of calls to models.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Calls that a model answered.
    pub calls: u64,
    /// Tokens sent.
    pub input_tokens: u64,
    /// Tokens received.
    pub output_tokens: u64,
    /// The time that the calls took, in milliseconds.
    pub model_ms: u64,
    /// In the currency of the manifest's prices. Absent if no model that was called has any.
    pub cost: Option<f64>,
    /// Whether a server gave no count, so that some tokens were estimated from the length of the text.
    pub estimated: bool,
}

impl Usage {
    pub(crate) fn tokens(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    pub(crate) fn add(&mut self, more: &Self) {
        self.calls = self.calls.saturating_add(more.calls);
        self.input_tokens = self.input_tokens.saturating_add(more.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(more.output_tokens);
        self.model_ms = self.model_ms.saturating_add(more.model_ms);
        self.cost = match (self.cost, more.cost) {
            (Some(own), Some(more)) => Some(own + more),
            (own, more) => own.or(more),
        };
        self.estimated |= more.estimated;
    }

    /// Returns `None` if no model was called.
    pub(crate) fn if_any(self) -> Option<Self> {
        (self.calls > 0).then_some(self)
    }
}
