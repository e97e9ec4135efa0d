//! Operations: what a handler asks its run's owner to do, and the journal through which it learns the results.
//!
//! OPERATIONS and JOURNAL frames are not stored. The run's log is the only record, so either side may lose a frame,
//! and the replica then asks again.
//!
//! A new kind of operation is a variant of [`Action`]. The leader starts it in `run/decide/operations.rs`, and a
//! replica digests it in `agent/host/operations/asked.rs`. Handlers reach it through `agent/api/workflow.rs` and the
//! worker protocol, and each `Trial` must answer it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ContractId, EDITION_OF_APPROVED_CALLS, EDITION_OF_OPERATIONS, Payload, TaskError};

/// OPERATIONS: a replica asks for new operations on behalf of an attempt. The leader always replies with a JOURNAL.
///
/// A frame without requests asks for the journal from `seen` on. After any other, the leader goes on from the last
/// page that it sent to this replica.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Operations {
    /// The replica to which the journal is sent.
    pub replica: String,
    /// How many entries of the task's journal the replica has.
    pub seen: usize,
    pub requests: Vec<OperationRequest>,
}

/// One operation that a handler asks for. It is also a stored format, as a part of the run's log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct OperationRequest {
    /// Identifies the operation within its task. It is a digest of the name, of what is asked, and of how often the
    /// handler has asked for the very same before. So every replay arrives at the same id, in any order of arrival.
    pub id: String,
    pub name: String,
    /// How many operations of this name the replica knows the task to have before this one. If the log has another
    /// number, the replica has missed something, and the leader ignores the request.
    pub ordinal: usize,
    /// A digest of what is asked, without durations and timeouts.
    pub subject: String,
    pub action: Action,
}

/// What an operation does.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Action {
    Call {
        target: String,
        input: Payload,
        undo: Option<String>,
    },
    Sleep {
        duration_ms: u64,
    },
    /// Takes the next signal that has the operation's name. `schema` is a JSON Schema for its payload.
    WaitFor {
        schema: Option<Payload>,
        timeout_ms: Option<u64>,
    },
    Ask {
        question: String,
        show: Payload,
        schema: Option<Payload>,
        timeout_ms: Option<u64>,
    },
    /// Holds one tool call for a person. Its output is the arguments to use, which fit `schema` if the person has
    /// edited them. A rejection is an error with the code `rejected`.
    Approve {
        tool: String,
        arguments: Payload,
        schema: Payload,
        /// Why the tool's rule could not be decided, if that is why the call is held.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        doubt: Option<String>,
    },
    /// Starts all of these, and cancels the rest when one ends.
    First {
        of: Vec<Contender>,
    },
}

/// One of the operations of an [`Action::First`]. It cannot be a `First` itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contender {
    pub name: String,
    pub action: Action,
}

impl Action {
    /// With these limits, any one request fits into a frame and into a log entry.
    pub const MAX_CONTENDERS: usize = 16;
    pub const MAX_QUESTION_BYTES: usize = 4000;
    const MAX_TOOL_BYTES: usize = 400;

    pub fn payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Call { input, .. } => vec![input],
            Self::Sleep { .. } => Vec::new(),
            Self::WaitFor { schema, .. } => schema.iter().collect(),
            Self::Ask { show, schema, .. } => [show].into_iter().chain(schema).collect(),
            Self::Approve { arguments, schema, .. } => vec![arguments, schema],
            Self::First { of } => of.iter().flat_map(|contender| contender.action.payloads()).collect(),
        }
    }

    /// The name of the handler's method. It is a part of a stored digest, so it must never change.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Call { .. } => "call",
            Self::Sleep { .. } => "sleep",
            Self::WaitFor { .. } => "wait_for",
            Self::Ask { .. } => "ask",
            Self::Approve { .. } => "approve",
            Self::First { .. } => "first",
        }
    }

    /// The first edition of leaders that can read this action in a log.
    pub fn edition(&self) -> u32 {
        match self {
            Self::Approve { .. } => EDITION_OF_APPROVED_CALLS,
            Self::First { of } => of.iter().map(|one| one.action.edition()).fold(EDITION_OF_OPERATIONS, u32::max),
            _ => EDITION_OF_OPERATIONS,
        }
    }

    /// What is asked, for a person who compares two operations. Without `write_ms`, a sleep's duration is left out.
    pub fn describe(&self, write_ms: Option<fn(u64) -> Value>) -> Value {
        let kind = self.kind();
        match self {
            Self::Call { target, input, .. } => json!({"kind": kind, "target": target, "input": input.to_value()}),
            Self::Sleep { duration_ms } => match write_ms {
                Some(write) => json!({"kind": kind, "duration": write(*duration_ms)}),
                None => json!({"kind": kind}),
            },
            Self::WaitFor { .. } => json!({"kind": kind}),
            Self::Ask { question, show, .. } => json!({"kind": kind, "question": question, "show": show.to_value()}),
            Self::Approve { tool, arguments, .. } => {
                json!({"kind": kind, "tool": tool, "arguments": arguments.to_value()})
            }
            Self::First { of } => {
                let named = |Contender { name, action }: &Contender| {
                    let mut described = action.describe(write_ms);
                    described["name"] = name.as_str().into();
                    described
                };
                json!({"kind": kind, "of": of.iter().map(named).collect::<Value>()})
            }
        }
    }

    /// Checks the rules that need no manifest. Both the replica and the leader apply them.
    pub fn check(&self, name: &str) -> Result<(), String> {
        check_operation_name(name)?;
        match self {
            Self::Ask { question, .. } if question.trim().is_empty() => Err("its question is empty".to_owned()),
            Self::Ask { question, .. } if question.len() > Self::MAX_QUESTION_BYTES => {
                Err(format!("its question has over {} bytes; put the rest in `show`", Self::MAX_QUESTION_BYTES))
            }
            Self::Approve { tool, .. } if tool.len() > Self::MAX_TOOL_BYTES => {
                Err(format!("the name of its tool has over {} bytes", Self::MAX_TOOL_BYTES))
            }
            Self::First { of } if !(1..=Self::MAX_CONTENDERS).contains(&of.len()) => {
                Err(format!("`first` takes 1 to {} operations, and has {}", Self::MAX_CONTENDERS, of.len()))
            }
            Self::First { of } => of.iter().try_for_each(|Contender { name, action }| match action {
                Self::First { .. } => Err("one `first` cannot be inside another; list all in one".to_owned()),
                action => action.check(name),
            }),
            _ => Ok(()),
        }
    }
}

/// Checks the name of an operation or of a signal.
pub(crate) fn check_operation_name(name: &str) -> Result<(), String> {
    if (1..=128).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err("a name has 1 to 128 bytes of printable text".to_owned())
}

/// JOURNAL: a part of a task's journal, which only grows. The leader sends an entry only once it is in the log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JournalPage {
    /// The position of the first of `entries`.
    pub from: usize,
    /// The length of the whole journal. If the page ends before that, the replica asks for the rest.
    pub total: usize,
    pub entries: Vec<JournalEntry>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum JournalEntry {
    Opened {
        id: String,
        name: String,
        subject: String,
    },
    Ended {
        id: String,
        result: Box<OperationResult>,
    },
    /// A person has ruled that this operation stands for whatever a replay asks under its name.
    Accepted {
        id: String,
    },
}

/// How an operation ended. For a `first`, it is the winner's result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct OperationResult {
    pub output: Payload,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contract: Option<ContractId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<TaskError>,
    /// Whether a `wait_for` or an `ask` has reached its timeout.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub timed_out: bool,
    /// For a `first`: the position of the winner.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub winner: Option<usize>,
}

/// Added to a RESULT when the handler has not ended, but was dropped because it could only wait.
///
/// The RESULT itself is a retryable failure, so that a leader which does not know this field never takes it for an
/// output.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Suspension {
    /// How many entries of the journal the handler has had. It is resumed when an operation ends after those.
    pub seen: usize,
    /// Whether it waits for something that no leader has confirmed. It is then resumed at once, and asks again.
    pub unconfirmed: bool,
    /// The replica's own record of the chunks and the usage that a resume must not report again.
    pub reported: Option<Payload>,
    /// The id of a recorded operation under whose name the handler has now asked for something else. The RESULT's
    /// output describes what it asked for.
    pub changed: Option<String>,
}

/// Added to a TASK whose handler has asked for operations or been suspended before.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Resumption {
    /// The attempt's number as the handler sees it. The number in the address also counts suspensions.
    pub attempt: u32,
    /// The length of the journal when the TASK was sent.
    pub journal: usize,
    /// [`Suspension::reported`] of the suspension that this TASK ends.
    pub reported: Option<Payload>,
}
