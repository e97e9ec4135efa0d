//! The text that tasks stream to their watchers. It is stored in batches, and only for a short time.
//!
//! A handler writes into an [`OutgoingText`], a [`TextWriter`] stores that, and each watcher has a [`TextReader`].
//!
//! Each task has one subject, and each write states where it expects that subject to end. So a writer notices whatever
//! else has happened there: an earlier attempt, a start that crashed, a second copy of the handler, a restored broker,
//! or expiry. It answers all of them in one way, with a batch that replaces the task's text.

mod outgoing;
mod reader;
mod writer;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub(crate) use self::outgoing::{OutgoingText, SentText, Within};
pub(crate) use self::reader::{StoredBatch, TextPosition, TextReader};
pub(crate) use self::writer::TextWriter;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::{Bus, HealthIssue};

/// A batch is removed after this time, or when the stream is full and it is the oldest.
pub(in crate::bus) const TEXT_RETENTION: Duration = Duration::from_secs(3600);

/// A stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Batch {
    /// Whether watchers must drop the task's earlier text. `offset` is then 0.
    pub replaces: bool,
    /// How many characters of the task's text come before this batch.
    pub offset: u64,
    pub text: String,
}

/// Whether a request has failed because the broker is set up for a release that stores no text. Nothing may wait for
/// the operator to change that.
async fn is_unsupported(bus: &Bus) -> bool {
    let provisioning = bus.provisioning();
    bus.health.has(HealthIssue::Permission)
        || (matches!(provisioning.has_stream(StreamKind::Text).await, Ok(false))
            && matches!(provisioning.is_done().await, Ok(true)))
}
