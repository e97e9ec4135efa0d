//! The body of a FORGET.

use serde::{Deserialize, Serialize};

use super::Frame;

/// FORGET: the operator asks the leader to erase finished runs. The frame's `run_id` is an id for the request itself.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ForgetBody {
    /// The ids of root runs.
    pub runs: Vec<String>,
    /// A session to erase after the runs, if it has no run left then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
}

impl ForgetBody {
    /// Each request searches the inboxes, the dead letters and the messages once, so one should name many runs.
    pub const MAX_RUNS: usize = 500;

    pub fn check(&self) -> Result<(), String> {
        if self.runs.len() > Self::MAX_RUNS {
            return Err(format!("a FORGET names at most {} runs", Self::MAX_RUNS));
        }
        // A session's chunks are stored under a root that begins with a control character, which no run may name.
        let is_valid = |id: &String| (1..=Frame::MAX_ID).contains(&id.len()) && !id.contains(char::is_control);
        if !self.runs.iter().chain(&self.session).all(is_valid) {
            return Err(format!("an id has 1 to {} bytes of printable text", Frame::MAX_ID));
        }
        Ok(())
    }
}
