//! What the submitter of a run may say about it besides its input: how urgent it is, and its labels.

use std::collections::BTreeMap;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How urgent a run is. Its nested runs and its tasks have the same priority.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Priority {
    /// Its tasks pass those that wait.
    High,
    /// The default.
    #[default]
    Normal,
    /// Its tasks give way to the others, but still move.
    Low,
}

impl Priority {
    /// Highest first.
    pub(crate) const ALL: [Self; 3] = [Self::High, Self::Normal, Self::Low];

    /// The position in [`Self::ALL`].
    pub(crate) fn rank(self) -> usize {
        self as usize
    }

    pub(crate) fn is_normal(&self) -> bool {
        *self == Self::Normal
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The names and values by which a run can be found.
pub(crate) type Labels = BTreeMap<String, String>;

/// Each label costs a write, and all of them travel with the run's index record.
const MAX_LABELS: usize = 16;
const MAX_NAME_BYTES: usize = 64;
const MAX_VALUE_BYTES: usize = 256;

/// The error names the label at fault, and says what is allowed.
pub(crate) fn check_labels(labels: &Labels) -> Result<(), String> {
    if labels.len() > MAX_LABELS {
        return Err(format!("a run may have {MAX_LABELS} labels, and this one has {}", labels.len()));
    }
    for (name, value) in labels {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
        let shown = crate::text::clip(name, 80);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
            return Err(format!(
                "{shown:?} cannot be the name of a label: use 1 to {MAX_NAME_BYTES} letters, digits, `_`, `-`, `.` or `/`"
            ));
        }
        if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains(char::is_control) {
            return Err(format!("the label `{name}` needs a value of 1 to {MAX_VALUE_BYTES} bytes of printable text"));
        }
    }
    Ok(())
}
