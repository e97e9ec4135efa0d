//! [`Error`], the one error type that the library's calls return, and its kinds.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What went wrong, coarsely enough to act on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request, the manifest or the input is wrong. Nothing was queued, and trying again will not help.
    /// [`Error::usage_kind`] may say more.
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

/// The kinds of [`ErrorKind::Usage`] that a caller may want to tell apart.
///
/// ```no_run
/// # async fn look(client: muster::Client) -> Result<(), muster::Error> {
/// match client.report("order-42").await {
///     Ok(report) => println!("{}", report.status),
///     Err(error) if error.usage_kind() == Some(muster::UsageKind::NotFound) => println!("not started"),
///     Err(error) => return Err(error),
/// }
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum UsageKind {
    /// There is no such run, target, step, message or memory.
    NotFound,
    /// The request does not fit the state of a run: its id is taken, its wait is settled, or it cannot be retried.
    Conflict,
    /// A payload breaks its contract or a limit, or cannot be kept as it is.
    InvalidInput,
}

/// An error with its cause and, where there is one, its remedy.
///
/// The message is whole by itself. Where the error comes from the broker's client or the operating system,
/// [`source`](std::error::Error::source) gives theirs.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    usage_kind: Option<UsageKind>,
    message: String,
    remedy: Option<String>,
    excerpt: Option<Box<Excerpt>>,
    /// The source is only ever read, so it is safe to assert that it is unwind safe. That keeps `Error` unwind safe
    /// too.
    source: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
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

    /// For an error of the kind [`ErrorKind::Usage`]: which mistake it is, if it is one of those that have a name.
    pub fn usage_kind(&self) -> Option<UsageKind> {
        self.usage_kind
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
        Self { kind, usage_kind: None, message: message.into(), remedy: None, excerpt: None, source: None }
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn usage_of(usage_kind: UsageKind, message: impl Into<String>) -> Self {
        Self { usage_kind: Some(usage_kind), ..Self::usage(message) }
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::usage_of(UsageKind::NotFound, message)
    }

    pub(crate) fn conflict(message: impl Into<String>) -> Self {
        Self::usage_of(UsageKind::Conflict, message)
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

    /// Sets the remedy, which replaces any earlier one.
    pub(crate) fn help(mut self, remedy: impl Into<String>) -> Self {
        self.remedy = Some(remedy.into());
        self
    }

    /// Keeps the error of a lower layer as the source. The message must already include that error's text.
    pub(crate) fn caused_by(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Some(Arc::new(AssertUnwindSafe(source.into()))), ..self }
    }

    /// Puts what was being done in front of the message.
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

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        if let Some(remedy) = &self.remedy {
            write!(f, "\nhelp: {remedy}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.as_ref()?.0)
    }
}

/// A `main` that returns an error prints its `Debug` form, so that form is the readable one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&crate::text::printable(&self.to_string()))
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
