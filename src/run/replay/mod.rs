//! The logic of `muster replay`, which gives a recorded task to an agent again and compares the results.
//!
//! Each task is replayed by an ordinary run of that agent, whose start holds a [`Recording`].
//!
//! | File | Holds |
//! |---|---|
//! | `recording` | the stored format of a recording, and of the calls in it |
//! | `record` | reading the recordings from a log |
//! | `playback` | what a run keeps of its recording, and sends its task. `decide/replay.rs` answers operations. |
//! | `changes` | the fields and the calls that differ |
//! | `impact`, `trial` | what a new result would have done to the rest of the recorded run |

#[cfg(feature = "cli")]
mod changes;
#[cfg(feature = "cli")]
mod impact;
mod playback;
#[cfg(feature = "cli")]
mod record;
mod recording;
#[cfg(feature = "cli")]
mod trial;

#[cfg(feature = "cli")]
pub(crate) use changes::{CallChange, FieldChange, changed_calls, changed_fields, is_ignored};
#[cfg(feature = "cli")]
pub(crate) use impact::{Break, Flip, Impact};
pub(super) use playback::Playback;
#[cfg(feature = "cli")]
pub(crate) use record::{EndedTask, RecordedTask, recorded_tasks};
pub(crate) use recording::{Call, RecordedTool, Recording, UNRECORDED};
