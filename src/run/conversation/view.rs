//! A conversation as users see it. The HTTP API gives these types as JSON, so you may add fields, but never change one.
//! Their doc comments are published as the descriptions in the OpenAPI schemas.

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use crate::chat::record::OfferedTool;
use crate::protocol::{Timestamp, Usage};

/// A part of the conversation of a task or of a team. A text or a value that is too long is cut short, and says so.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "Conversation")]
pub(crate) struct ConversationPage {
    pub kind: ConversationKind,
    /// The agent or the team.
    pub agent: String,
    /// Whether it may still go on.
    pub is_open: bool,
    /// The request, if the first turn has no `setup`: the model has not answered, or an earlier release stored it.
    /// It is then the task's input, without anything that was added to it.
    pub request: Option<Content>,
    pub turns: Vec<Turn>,
    /// If there are more turns: the value of `from` that gets them.
    pub next: Option<u64>,
    /// For a `handler`: the first 50 of its operations.
    pub operations: Vec<Call>,
    pub operations_total: usize,
    /// What its calls to models have used, as far as the run's log has it.
    pub usage: Option<Usage>,
    /// Why the latest attempt has failed, if it has.
    pub error: Option<String>,
    /// The task whose `progress` events continue the conversation.
    pub streaming_task_id: Option<String>,
    /// With `?text=true`: all that this task has streamed, if that was in the last hour.
    pub streamed_text: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ConversationKind {
    /// A `model` agent.
    Model,
    /// The model that leads a team.
    Team,
    /// Any other task. It has turns only where a Rust handler has asked its model.
    #[default]
    Handler,
}

/// A text, and the files that go with it.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "ConversationContent")]
pub(crate) struct Content {
    pub text: String,
    /// Each is a `$file`. One that is not kept, or is too large to send here, has its `size` in place of `base64`.
    pub files: Vec<Value>,
}

/// One answer of the model, with what led to it and what came of it.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "ConversationTurn")]
pub(crate) struct Turn {
    /// The value of `from` that begins with this turn.
    pub position: u64,
    /// Whether it is the first of its conversation. A Rust handler has one conversation for each question.
    pub is_first: bool,
    /// Set for the first turn, and for one whose setup a deploy or a tool's server has changed.
    pub setup: Option<SetupView>,
    /// What Muster has told the model since its last turn, such as a request to repair its answer.
    pub told: Vec<String>,
    /// The model that has answered. Earlier releases did not keep it.
    pub model: Option<String>,
    #[schemars(with = "Option<Timestamp>")]
    pub ended_at: Option<String>,
    /// For a team: the step that called the model.
    pub step: Option<String>,
    /// The model's reasoning or its summary, as far as the server has sent any as text.
    pub reasoning: String,
    pub text: String,
    /// Whether the answer hit the token limit.
    pub cut_off: bool,
    /// What the model was not shown, because its server would not take it.
    pub caveats: Vec<String>,
    pub calls: Vec<Call>,
    pub usage: Usage,
    /// How many code points of the task's streamed text are this turn's.
    pub streamed: usize,
    /// That text, if it is not `text`. An answer in JSON may be rewritten after it has been streamed.
    pub streamed_as: Option<String>,
}

/// What a model was sent before its first turn.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "ConversationSetup")]
pub(crate) struct SetupView {
    /// The system message, with `${NAME}` in place of the value of a variable.
    pub system: String,
    /// How many earlier turns of the session came before the request.
    pub history_turns: usize,
    /// With `?history=true`: the messages of those turns.
    pub history: Option<Vec<PastMessage>>,
    pub request: Content,
    /// Null for a team's turn that an earlier release has stored.
    pub tools: Option<Vec<OfferedTool>>,
    /// The schema of the answer, as JSON text.
    pub schema: Option<String>,
    /// Where this differs from what was sent.
    pub caveats: Vec<String>,
}

/// A message from an earlier turn of the session.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "ConversationMessage")]
pub(crate) struct PastMessage {
    /// `user` or `assistant`.
    #[schemars(extend("enum" = ["user", "assistant"]))]
    pub role: &'static str,
    pub content: Content,
    pub calls: Vec<Call>,
}

/// A model's call of a tool, or an operation of a handler.
#[derive(Debug, Default, Serialize, JsonSchema)]
#[schemars(rename = "ToolCall")]
pub(crate) struct Call {
    pub name: String,
    pub kind: CallKind,
    /// As the model wrote them. Null if they could not be parsed.
    pub arguments: Value,
    /// If they could not be parsed: the reason, and the start of their text.
    pub arguments_error: Option<String>,
    /// The status of a step. `skipped` is for a call that the model wrote when it could call no tools.
    pub status: &'static str,
    /// What the model was told, once the call has ended. It is an error if `status` is `failed`.
    pub result: Option<Content>,
    pub approval: Option<Approval>,
    /// The step of this run that the call became.
    pub step: Option<String>,
    /// The task of that step.
    pub task_id: Option<String>,
    /// Set if that step is a run of its own.
    pub nested_run_id: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ToolCallKind")]
pub(crate) enum CallKind {
    /// A tool of an MCP server.
    Mcp,
    /// One of Muster's own tools.
    BuiltIn,
    /// A question to a person.
    Question,
    /// An agent, a workflow or a team.
    Target,
    /// Muster has refused it, and told the model why.
    Refused,
    /// An operation of a handler that is neither a call nor a question.
    Operation,
    /// It is not stored.
    #[default]
    Unknown,
}

/// A person's say on a tool call.
#[derive(Debug, Serialize, JsonSchema)]
#[schemars(rename = "ToolCallApproval")]
pub(crate) struct Approval {
    pub wait_id: String,
    /// `waiting`, `approved`, `edited`, `rejected`, or `closed` if nobody answered before the call was given up.
    #[schemars(extend("enum" = ["waiting", "approved", "edited", "rejected", "closed"]))]
    pub status: &'static str,
    pub by: Option<String>,
    pub reason: Option<String>,
    /// For `edited`: the arguments that the person has put in place of the model's.
    pub arguments: Value,
}
