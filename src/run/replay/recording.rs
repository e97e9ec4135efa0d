//! The recording of one task. It is a stored format, as a part of the log of the run that replays it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::chat::ToolOutput;
use crate::protocol::{Action, ContractId, File, Outcome, Payload, RecordedRequest, Shared, TaskError};
use crate::run::request_digest;
use crate::text::clip;

/// The code of the error with which a call ends if it has no recording.
pub(crate) const UNRECORDED: &str = "unrecorded";

/// What a task was given besides its input, and what its calls gave.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Recording {
    pub version: u32,
    pub step: Option<String>,
    /// The input of its run, unless that is large and so has a `stored_request`.
    pub request: Value,
    pub stored_request: Option<RecordedRequest>,
    pub steps: Value,
    pub revision: Option<Value>,
    pub shared: Option<Shared>,
    pub operations: Vec<RecordedOperation>,
    /// The calls that a model agent has made by itself, without an operation.
    pub tools: Vec<RecordedTool>,
    /// The task's own output. It is kept for the comparison, which may outlast the recorded run.
    pub output: Value,
}

impl Recording {
    pub const VERSION: u32 = 1;

    pub(super) fn read(stored: &Payload) -> Result<Self, String> {
        let recording: Self = stored.parse().map_err(|error| format!("its recording is unreadable: {error}"))?;
        if recording.version > Self::VERSION {
            return Err("its recording is from a later release".to_owned());
        }
        Ok(recording)
    }

    pub fn check(stored: &Payload) -> Result<(), String> {
        Self::read(stored).map(drop)
    }
}

/// Something that a handler or a model has asked for.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Call {
    /// `tool`, `call`, `ask`, `approve`, `wait_for`, `first` or `sleep`.
    pub kind: String,
    /// The tool, the target or the signal. It is empty for the other kinds.
    pub name: String,
    /// The arguments, the input or the question.
    pub input: Value,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RecordedOperation {
    pub call: Call,
    pub output: Value,
    pub contract: Option<ContractId>,
    pub error: Option<TaskError>,
    pub timed_out: bool,
    /// For a `first`: the position of the winner, whose result this is.
    pub winner: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct RecordedTool {
    pub call: Call,
    pub output: ToolOutput,
}

impl Call {
    pub fn of_tool(name: &str, arguments: Value) -> Self {
        Self { kind: "tool".to_owned(), name: name.to_owned(), input: arguments }
    }

    /// The name that the handler gave counts only for a signal. A model agent's names depend on its earlier calls.
    pub fn of_operation(name: &str, action: &Action) -> Self {
        let (name, input) = match action {
            Action::Call { target, input, .. } => (target.as_str(), input.to_value()),
            Action::Approve { tool, arguments, .. } => (tool.as_str(), arguments.to_value()),
            Action::Ask { question, show, .. } => ("", json!({"question": question, "show": show.to_value()})),
            Action::WaitFor { .. } => (name, Value::Null),
            Action::Sleep { .. } => ("", Value::Null),
            Action::First { of } => {
                ("", of.iter().map(|contender| json!(Self::of_operation(&contender.name, &contender.action))).collect())
            }
        };
        Self { kind: action.kind().to_owned(), name: name.to_owned(), input }
    }

    /// Equal for calls that are the same, whatever the order of their keys. Each of `ignored` is `NAME.KEY`, and leaves
    /// that key of the input out if the call has that name. A question has the name `ask` here.
    pub fn digest(&self, ignored: &[String]) -> String {
        let mut input = self.input.clone();
        if let Some(fields) = input.as_object_mut() {
            fields.retain(|key, _| !ignored.contains(&self.argument_name(key)));
        }
        request_digest(&format!("{}\0{}", self.kind, self.name), &Payload::new(input))
    }

    /// A key of the input, as `NAME.KEY`.
    pub fn argument_name(&self, key: &str) -> String {
        format!("{}.{key}", if self.name.is_empty() { &self.kind } else { &self.name })
    }

    /// The error with which this call ends if it has no recording.
    pub fn unrecorded(&self) -> TaskError {
        let input = clip(&File::without_content(&self.input).to_string(), 300);
        let what = match self.kind.as_str() {
            "ask" => format!("the question {input}"),
            "wait_for" => format!("the signal `{}`", self.name),
            "approve" => format!("an approval of `{}` with {input}", self.name),
            "first" => format!("the first of {input}"),
            _ => format!("a call of `{}` with {input}", self.name),
        };
        TaskError::permanent(UNRECORDED, format!("the recording has no answer to {what}"))
    }
}

impl RecordedOperation {
    /// How `asked` ends, which matches this operation's call. `runs_tools` says whether the handler would really run a
    /// tool that is approved, which it may then do only with the arguments that a person has seen.
    pub(in crate::run) fn outcome(&self, asked: &Call, runs_tools: bool) -> Outcome {
        match &self.error {
            Some(error) => Outcome::failed(error.clone()),
            // The two may differ in an ignored argument, which must not look like a person's edit.
            None if asked.kind == "approve" && !runs_tools && self.output == self.call.input => {
                Outcome::complete(Payload::new(asked.input.clone()))
            }
            None => Outcome { contract: self.contract.clone(), ..Outcome::complete(Payload::new(self.output.clone())) },
        }
    }
}
