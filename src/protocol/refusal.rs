//! Why Muster refused a message. A dead letter records this.

use std::fmt;

use serde::Serialize;

use crate::text::clip;

/// The kind of a [`Refusal`]. These names are the `cause` of a dead letter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    Unsigned,
    UnknownKey,
    RetiredKey,
    Forged,
    NotAllowed,
    Stale,
    Malformed,
    TooDeep,
    TooLarge,
    UnknownVersion,
    UnknownMethod,
    Unreadable,
    Conflict,
    CrashLoop,
    Undelivered,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The error for a message that Muster will not act on, however often it is delivered.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{cause}: {detail}")]
pub(crate) struct Refusal {
    pub cause: Cause,
    pub detail: String,
}

impl Refusal {
    /// The detail is clipped, because it may quote bytes from an untrusted sender.
    pub fn new(cause: Cause, detail: impl AsRef<str>) -> Self {
        Self { cause, detail: clip(detail.as_ref(), 600) }
    }
}
