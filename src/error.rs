//! The one error type that leaves the library.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What went wrong, coarsely enough to act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, the manifest or the input is wrong. Nothing was queued, and trying again will not help.
    Usage,
    /// The broker could not be reached, or refused. Trying again may help.
    Broker,
    /// The broker did not accept the credentials, or a TLS certificate was not accepted. Trying again will not help.
    Denied,
    /// The inbox holds as many waiting tasks as it may. Nothing was dropped; try again later.
    InboxFull,
    /// Something stored cannot be read: a broken log, a missing chunk, a newer format.
    Unreadable,
    /// The operating system refused.
    System,
}

/// An error with its cause and, where there is one, its remedy.
#[derive(Clone, thiserror::Error)]
#[error("{message}{}", remedy.as_ref().map(|remedy| format!("\nhelp: {remedy}")).unwrap_or_default())]
pub struct Error {
    kind: ErrorKind,
    message: String,
    remedy: Option<String>,
    excerpt: Option<Box<Excerpt>>,
}

/// The place in a file that an error is about.
#[derive(Debug, Clone)]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub(crate) struct Excerpt {
    pub file: String,
    pub text: String,
    pub span: std::ops::Range<usize>,
}

impl Error {
    /// The kind of error, to match on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The cause.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What to do about it.
    pub fn remedy(&self) -> Option<&str> {
        self.remedy.as_deref()
    }

    /// Whether the same call may succeed later.
    pub fn is_retryable(&self) -> bool {
        matches!(self.kind, ErrorKind::Broker | ErrorKind::InboxFull)
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), remedy: None, excerpt: None }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn broker(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Broker, message)
    }

    pub(crate) fn unreadable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unreadable, message)
    }

    pub(crate) fn system(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::System, message)
    }

    pub(crate) fn help(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Says what was being done when the error came.
    pub(crate) fn within(self, doing: impl fmt::Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    /// Points the error at a place in a file. The line goes into the message, so that plain logs have it too.
    pub(crate) fn at(mut self, excerpt: Excerpt) -> Self {
        let line = excerpt.text.bytes().take(excerpt.span.start).filter(|byte| *byte == b'\n').count() + 1;
        self.message = format!("{}:{line}: {}", excerpt.file, self.message);
        self.excerpt = Some(Box::new(excerpt));
        self
    }

    #[cfg(feature = "cli")]
    pub(crate) fn excerpt(&self) -> Option<&Excerpt> {
        self.excerpt.as_deref()
    }
}

/// A `main` that returns an error prints its `Debug` form, so that form is the readable one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::printable(&self.to_string()))
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
