//! What a Rust handler returns.

use std::fmt;

use serde_json::Value;

use crate::protocol::{ErrorClass, Fault, State, States, code};

/// A task's output, and how far it can be trusted.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Reply<O> {
    /// Checked against the agent's `produces` before it leaves.
    pub output: O,
    /// From 0 to 1.
    pub confidence: f64,
    /// What the output rests on.
    pub sources: Vec<String>,
    /// What a reader of the run's output should know.
    pub caveats: Vec<String>,
    /// Whether it is less than what was asked for.
    pub partial: bool,
    pub(super) changes: States,
}

impl<O> Reply<O> {
    /// A complete reply, with a confidence of 1.
    pub fn new(output: O) -> Self {
        Self {
            output,
            confidence: 1.0,
            sources: Vec::new(),
            caveats: Vec::new(),
            partial: false,
            changes: States::default(),
        }
    }

    /// Sets the confidence. One outside 0 to 1 is a contract violation.
    #[must_use]
    pub fn confidence(self, confidence: f64) -> Self {
        Self { confidence, ..self }
    }

    /// Adds sources: files, URLs, or whatever names the evidence.
    #[must_use]
    pub fn sources(mut self, sources: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.sources.extend(sources.into_iter().map(Into::into));
        self
    }

    /// Adds a caveat, which reaches the run's final output.
    #[must_use]
    pub fn caveat(mut self, caveat: impl Into<String>) -> Self {
        self.caveats.push(caveat.into());
        self
    }

    /// Sets one key of a state, once the leader accepts the reply. Null removes the key.
    #[must_use]
    pub fn set_state(mut self, state: State, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.changes.of(state).insert(key.into(), value.into());
        self
    }

    /// What [`Self::set_state`] has set a key to, for a test to look at.
    pub fn state_change(&self, state: State, key: &str) -> Option<&Value> {
        self.changes.0.get(&state)?.get(key)
    }

    /// Marks the reply, and so the run, as `partial`.
    #[must_use]
    pub fn partial(self) -> Self {
        Self { partial: true, ..self }
    }
}

/// Why a handler has no reply. `?` turns any other error into a retryable failure.
#[derive(Debug, Clone, PartialEq)]
pub struct Failure(pub(super) Fault);

impl Failure {
    /// Another attempt may succeed. The leader makes one after a pause, up to `max_attempts`.
    pub fn retryable(message: impl fmt::Display) -> Self {
        Self(Fault::retryable(code::AGENT, message.to_string()))
    }

    /// No attempt will succeed, so the step fails at once.
    pub fn permanent(message: impl fmt::Display) -> Self {
        Self(Fault::permanent(code::AGENT, message.to_string()))
    }

    /// Whether the leader would try again.
    pub fn is_retryable(&self) -> bool {
        self.0.class == ErrorClass::Retryable
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl<E: std::error::Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(error.source(), |cause| cause.source());
        Self::retryable(causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}")))
    }
}
