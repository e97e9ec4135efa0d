//! What a Rust handler returns.

use std::error::Error;
use std::fmt;
use std::ops::Deref;

use serde_json::Value;

use crate::protocol::{ErrorClass, State, States, TaskError, code};

/// A task's output, and how far it can be trusted.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Reply<O> {
    /// The output, which is checked against the agent's `produces` before it is stored.
    pub output: O,
    /// How sure the agent is of the output, from 0 to 1.
    pub confidence: f64,
    /// The evidence that the output is based on.
    pub sources: Vec<String>,
    /// What a reader of the run's output should know.
    pub caveats: Vec<String>,
    /// Whether the output is less than what was asked for.
    pub partial: bool,
    pub(crate) changes: States,
    /// Whether a confidence of 1 was stated, as opposed to being the default.
    pub(crate) is_certain: bool,
}

/// A stated confidence of 1 equals the default, since a run treats the two alike.
impl<O: PartialEq> PartialEq for Reply<O> {
    fn eq(&self, other: &Self) -> bool {
        let Self { output, confidence, sources, caveats, partial, changes, is_certain: _ } = self;
        *output == other.output
            && *confidence == other.confidence
            && *sources == other.sources
            && *caveats == other.caveats
            && *partial == other.partial
            && *changes == other.changes
    }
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
            is_certain: false,
        }
    }

    /// Sets the confidence. One outside 0 to 1 is a contract violation.
    #[must_use]
    pub fn confidence(self, confidence: f64) -> Self {
        Self { confidence, is_certain: confidence == 1.0, ..self }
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

/// Why a handler has no reply. `?` turns any other error into a retryable failure, and
/// [`Failure::from_boxed`] does so for a boxed or an `anyhow` one.
#[derive(Debug, Clone, PartialEq)]
pub struct Failure(pub(crate) TaskError);

impl Failure {
    /// Another attempt may succeed. The leader makes one after a pause, up to `max_attempts`.
    pub fn retryable(message: impl fmt::Display) -> Self {
        Self(TaskError::retryable(code::AGENT, message.to_string()))
    }

    /// No attempt will succeed, so the step fails at once.
    pub fn permanent(message: impl fmt::Display) -> Self {
        Self(TaskError::permanent(code::AGENT, message.to_string()))
    }

    /// A retryable failure, as `?` gives, for an error that `?` cannot convert: a `Box<dyn Error>` of any sort, an
    /// `anyhow::Error`, or the like. Its message has the whole chain of causes.
    ///
    /// ```
    /// # use muster::Failure;
    /// # fn load() -> anyhow::Result<String> { Ok(String::new()) }
    /// let text = load().map_err(Failure::from_boxed)?;
    /// # Ok::<(), Failure>(())
    /// ```
    pub fn from_boxed(error: impl Deref<Target: Error>) -> Self {
        Self::from(&*error)
    }

    /// Sets the code that callers match on, in place of `agent_error`. A code has 1 to 64 bytes.
    ///
    /// ```
    /// let failure = muster::Failure::permanent("there is no blue one left").with_code("out_of_stock");
    /// assert_eq!(failure.code(), "out_of_stock");
    /// ```
    #[must_use]
    pub fn with_code(self, code: impl AsRef<str>) -> Self {
        Self(self.0.with_own_code(code.as_ref()))
    }

    /// The `code` that the run's error will have.
    pub fn code(&self) -> &str {
        &self.0.code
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

impl<E: Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let mut message = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| (*cause).source()).map(ToString::to_string) {
            // Many errors repeat the message of their source.
            if !message.contains(&cause) {
                message = format!("{message}: {cause}");
            }
        }
        Self::retryable(if message.is_empty() { std::any::type_name::<E>() } else { &message })
    }
}

#[cfg(test)]
mod tests {
    use anyhow::Context;

    use super::*;

    #[test]
    fn any_error_keeps_its_chain_of_causes_and_says_each_once() {
        let inner = || std::io::Error::other("disk full");
        let wrapped = Err::<(), _>(inner()).context("cannot save").context("order 7").unwrap_err();
        assert_eq!(Failure::from_boxed(wrapped), Failure::retryable("order 7: cannot save: disk full"));
        let (plain, sendable): (Box<dyn Error>, Box<dyn Error + Send + Sync>) = (inner().into(), inner().into());
        assert_eq!(Failure::from_boxed(plain), Failure::retryable("disk full"));
        assert_eq!(Failure::from_boxed(sendable), Failure::retryable("disk full"));
        let ours = crate::error::Error::system("cannot write: disk full").caused_by(inner());
        assert_eq!(Failure::from(ours).to_string(), "cannot write: disk full");
    }

    #[test]
    fn a_code_that_cannot_be_used_is_named() {
        for code in ["", "newer_contract", &"x".repeat(65)] {
            let failure = Failure::permanent("no luck").with_code(code);
            assert_eq!(failure.code(), "agent_error");
            assert!(failure.to_string().starts_with(&format!("no luck (the code {code:?} is not used")), "{failure}");
        }
    }
}
