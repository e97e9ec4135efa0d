//! What frames say about a place in the queue of a key, which `per_key` gives each run of a target.

use serde::{Deserialize, Serialize};

/// A place in the queue of a key.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct KeyTicket {
    /// The digest of the target and the key.
    pub key: String,
    /// The sequence of the ticket's record, which is also its rank in the queue.
    pub sequence: u64,
}

/// Tells a run that one of its tickets is at the front of its queue.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeyNotice {
    /// The number of the run's request for the key.
    pub request: usize,
    pub sequence: u64,
    /// The later run to which this one must give way. Without it, the run has the key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_by: Option<String>,
}
