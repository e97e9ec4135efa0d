//! Conversations with a model, in the same terms for every provider: what it is told, and whether its answer holds.
//! No I/O.

mod answer;
mod json;
mod names;
mod prompt;
mod raw;
mod turns;

pub(crate) use answer::{Shape, complaint};
pub(crate) use json::find_json;
pub(crate) use names::{match_name, offer_names};
pub(crate) use prompt::{Prompt, as_text, quoted};
pub(crate) use raw::RawJson;
pub(crate) use turns::{Chat, Completion, Message, Tool, ToolCall, or_placeholder};
