//! What marks a run or a task as a part of `muster replay`.

use serde::{Deserialize, Serialize};

use super::{Blob, Payload};

/// It is also a stored format, as a part of the run's log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Replay {
    pub id: String,
    /// Whether a call that has no recording is made.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub live: bool,
    /// To an agent: whether this is the task that is replayed, as opposed to a call that it makes or a judge's task.
    /// Only then is the handler told.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_replayed: bool,
    /// The arguments in which a call may differ from a recorded one, each as `NAME.KEY`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ignored_arguments: Vec<String>,
    /// To the leader: what to run. The TASK has no `target` of its own, so that a leader which knows no replays refuses
    /// it, and does not run it in earnest.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    /// To the leader: what the recorded task was given, and what its calls gave. To an agent: only the calls of tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recording: Option<Payload>,
    /// To an agent: stands for `context.request`, if that is large.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<RecordedRequest>,
}

/// Where the large input of a recorded run is stored. A copy for each item of a list could fill the broker.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RecordedRequest {
    pub root: String,
    pub blob: Blob,
}

impl Replay {
    /// What a task or a nested run is told, if it has no recording of its own.
    pub fn notice(&self) -> Self {
        Self {
            id: self.id.clone(),
            live: self.live,
            ignored_arguments: self.ignored_arguments.clone(),
            ..Self::default()
        }
    }
}
