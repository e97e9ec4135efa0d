//! Conversations with a model, in the same terms for every provider. Model agents and teams both use them. There is no
//! I/O here: the providers are in `crate::model`.
//!
//! `turns` has the types of a request and of its answer. `prompt` builds the first messages, and `answer` checks the
//! final answer against its contract. The other files read what a model wrote: `json` finds JSON in text, `raw` takes
//! JSON apart without parsing its values, and `names` matches the names of tools.
//!
//! `targets` and `ask` are the tools that Muster itself offers, and `tool_output` shapes what any tool returns.
//! `native` keeps a turn in its provider's own form.
//!
//! `checkpoints` and `history` have what a conversation stores in order to go on. `record` has what it stores only to
//! be shown, and `reasoning` finds the part of a turn's reasoning that can be.

mod answer;
mod ask;
pub(crate) mod checkpoints;
mod files;
pub(crate) mod history;
mod json;
mod names;
mod native;
mod prompt;
mod raw;
mod reasoning;
pub(crate) mod record;
mod targets;
mod tool_output;
mod turns;

pub(crate) use answer::{AnswerShape, repair_request};
pub(crate) use ask::{ask_tool, read_question};
pub(crate) use files::{attach_files, refer_to_files_by_name, split_files, user_messages};
pub(crate) use json::find_json;
pub(crate) use names::{match_name, offer_names};
pub(crate) use native::{NativeTurn, TurnForm};
pub(crate) use prompt::{Prompt, as_text, quoted};
pub(crate) use raw::RawJson;
pub(crate) use targets::{describe_targets, takes_text, target_input, target_tool};
pub(crate) use tool_output::ToolOutput;
pub(crate) use turns::{Chat, Completion, Message, Tool, ToolCall, ToolChoice, or_placeholder};
