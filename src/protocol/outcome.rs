//! The body of a RESULT: how a task ended.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use schemars::JsonSchema;
use semver::Version;
use serde::{Deserialize, Serialize};

use super::{Payload, Suspension, Timestamp, Usage, codec};
use crate::text::clip;

/// The values of [`TaskError::code`] that the runtime gives or acts on.
pub(crate) mod code {
    pub const BUDGET: &str = "token_budget";
    pub const AGENT: &str = "agent_error";
    pub const CANCELLED: &str = "cancelled";
    /// A replay of a handler has asked for something else under the name of a recorded operation.
    pub const CHANGED_OPERATION: &str = "changed_operation";
    pub const UNREADABLE_RESULT: &str = "unreadable_result";
    pub const CONTRACT: &str = "contract_violation";
    pub const CRASH_LOOP: &str = "crash_loop";
    pub const DEADLINE: &str = "deadline";
    pub const EXHAUSTED: &str = "revisions_exhausted";
    /// A handler has asked for an operation with a name, a duration or a value that is not allowed.
    pub const INVALID_OPERATION: &str = "invalid_operation";
    /// The key of a target with `when_full = "reject"` is taken.
    pub const KEY_BUSY: &str = "key_busy";
    pub const LIMIT: &str = "limit";
    pub const LOW_CONFIDENCE: &str = "low_confidence";
    pub const MODEL: &str = "model_error";
    /// The input is of a newer minor version than the replica knows, and does not fit the one that it knows.
    pub const NEWER_CONTRACT: &str = "newer_contract";
    /// The `key` of a target's `per_key` has no value.
    pub const NO_KEY: &str = "no_key";
    pub const PANIC: &str = "panic";
    pub const REFUSED: &str = "refused";
    pub const REJECTED: &str = "rejected";
    /// A later run has taken the key, under `when_full = "replace"`.
    pub const REPLACED: &str = "replaced";
    /// The result is a [`Suspension`](super::Suspension).
    pub const SUSPENDED: &str = "suspended";
    pub const TEMPLATE: &str = "template";
    pub const TIMEOUT: &str = "timeout";
    pub const TOOL: &str = "tool_error";
}

/// One exact version of a contract.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct ContractId {
    pub name: String,
    pub version: Version,
}

impl fmt::Display for ContractId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.version)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "ResultStatus")]
pub(crate) enum Status {
    Complete,
    Partial,
    Failed,
}

/// How an attempt ended. A replica writes it into the attempt's result slot, and the leader logs it and decides what
/// follows. Steps and runs end with an `Outcome` too, combined from those of their parts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub status: Status,
    #[serde(default = "full_confidence")]
    pub confidence: f64,
    /// Whether the agent has itself stated a confidence of 1, which is also the default. Any other value can only
    /// have been stated, so few outcomes need this key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_certain: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub contract: Option<ContractId>,
    /// After an output violation, the output that was refused.
    #[serde(default)]
    pub output: Payload,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<TaskError>,
    /// [`Changes`](super::Changes) to the states, which take effect once the result is accepted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<Payload>,
    #[serde(default)]
    pub metadata: Metadata,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suspension: Option<Box<Suspension>>,
    /// From a nested run that has succeeded: what its parent must undo if that fails later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undo: Option<Payload>,
}

fn full_confidence() -> f64 {
    1.0
}

impl Outcome {
    /// The most bytes that the sources of a result may take, and likewise its caveats. With it, a result always
    /// fits one NATS message.
    pub const NOTES_LIMIT: usize = 64 * 1024;

    pub fn complete(output: Payload) -> Self {
        Self {
            status: Status::Complete,
            confidence: full_confidence(),
            is_certain: false,
            contract: None,
            output,
            sources: Vec::new(),
            caveats: Vec::new(),
            error: None,
            changes: None,
            metadata: Metadata::default(),
            suspension: None,
            undo: None,
        }
    }

    pub fn failed(error: TaskError) -> Self {
        Self { status: Status::Failed, confidence: 0.0, error: Some(error), ..Self::complete(Payload::default()) }
    }

    /// Sets the confidence that an agent has stated, if it has.
    pub fn with_confidence(self, stated: Option<f64>) -> Self {
        Self { confidence: stated.unwrap_or(full_confidence()), is_certain: stated == Some(full_confidence()), ..self }
    }

    /// The confidence of a success, unless it is only the default. Earlier releases did not mark a stated 1.
    pub fn stated_confidence(&self) -> Option<f64> {
        let is_stated = self.is_certain || self.confidence != full_confidence();
        (is_stated && self.status != Status::Failed).then_some(self.confidence)
    }

    pub fn payloads(&self) -> Vec<&Payload> {
        let reported = self.suspension.iter().flat_map(|suspension| &suspension.reported);
        [&self.output].into_iter().chain(&self.changes).chain(reported).chain(&self.undo).collect()
    }

    /// Checks that the parts that are not payloads are small enough to be logged in full.
    pub fn check_size(&self) -> Result<(), String> {
        for (name, notes) in [("sources", &self.sources), ("caveats", &self.caveats)] {
            let size: usize = notes.iter().map(|note| note.len() + 1).sum();
            if size > Self::NOTES_LIMIT {
                return Err(format!("its {name} take {size} bytes, and the limit is {}", Self::NOTES_LIMIT));
            }
        }
        let changed = self.suspension.as_ref().map(|suspension| &suspension.changed);
        match codec::encode(&(&self.contract, &self.error, &self.metadata, changed)).len() {
            size if size > 2 * Self::NOTES_LIMIT => Err(format!("its error and metadata take {size} bytes")),
            _ => Ok(()),
        }
    }

    /// Why the task failed, if it did. A peer may say `failed` and give no reason.
    pub fn task_error(&self) -> Option<TaskError> {
        let unexplained = || TaskError::permanent(code::AGENT, "the agent failed and gave no reason");
        (self.status == Status::Failed).then(|| self.error.clone().unwrap_or_else(unexplained))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Metadata {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replica: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received: Option<Received>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// The starts of this attempt before the one that gave the result, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub starts: Vec<StartRecord>,
    /// The version of the agent, workflow or team that gave the result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_version: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nested: Option<Box<Nested>>,
}

/// Added to the result of a nested run, so that a retry can tell whether it may reuse that result.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Nested {
    pub run_id: String,
    /// The versions of everything that worked for the run, at any depth, by name. A deploy during the run can give one
    /// name several.
    pub versions: BTreeMap<String, BTreeSet<String>>,
}

/// A start of an attempt that gave no result. The replica and the time of the first start are not always known.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct StartRecord {
    pub replica: Option<String>,
    pub started_at: Option<Timestamp>,
    pub ended: Interruption,
}

/// Why a start of an attempt gave no result.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Interruption {
    /// The replica gave the task back during an orderly stop, as in a deploy.
    HandedBack,
    /// The worker process died, and its replica did not.
    WorkerDied,
    /// The replica died, or was disconnected for longer than a lease.
    #[default]
    #[serde(other)]
    ReplicaLost,
}

impl fmt::Display for Interruption {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The contract version in which an agent received its input, and the migrations that it applied.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Received {
    pub contract: ContractId,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub producer: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub migrations: Vec<String>,
}

/// Decides what the leader does about an error: another attempt, a failed step, or an escalation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ErrorClass {
    Retryable,
    Permanent,
    ContractViolation,
}

/// Why a task, a step or a run failed. It is data that travels in results and is stored in the log.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskError {
    pub class: ErrorClass,
    #[serde(default)]
    pub code: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub violation: Option<Box<Violation>>,
}

impl TaskError {
    pub fn new(class: ErrorClass, code: &str, message: impl AsRef<str>) -> Self {
        Self { class, code: code.to_owned(), message: clip(message.as_ref(), 4000), violation: None }
    }

    pub fn retryable(code: &str, message: impl AsRef<str>) -> Self {
        Self::new(ErrorClass::Retryable, code, message)
    }

    pub fn permanent(code: &str, message: impl AsRef<str>) -> Self {
        Self::new(ErrorClass::Permanent, code, message)
    }

    /// Sets a code that a handler has chosen. A code that is not allowed is mentioned in the message instead.
    pub fn with_own_code(self, own: &str) -> Self {
        // The leader does not count an attempt that ends with `newer_contract`, so only the host may give it.
        if (1..=64).contains(&own.len()) && own != code::NEWER_CONTRACT {
            return Self { code: own.to_owned(), ..self };
        }
        let note = format!("a code has 1 to 64 bytes and is not `{}`", code::NEWER_CONTRACT);
        Self { message: format!("{} (the code {:?} is not used: {note})", self.message, clip(own, 80)), ..self }
    }
}

/// Which of a task's two payloads is meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Side {
    Input,
    Output,
}

/// How a payload breaks its contract.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Violation {
    pub side: Side,
    /// The contract that was broken; absent where a Rust type or the protocol itself was.
    #[serde(default)]
    pub contract: Option<ContractId>,
    pub mismatches: Vec<Mismatch>,
}

impl Violation {
    pub fn new(side: Side, contract: Option<&ContractId>, mut mismatches: Vec<Mismatch>) -> Self {
        for mismatch in &mut mismatches {
            for text in [&mut mismatch.path, &mut mismatch.expected, &mut mismatch.actual] {
                *text = clip(text, 500);
            }
        }
        Self { side, contract: contract.cloned(), mismatches }
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.side == Side::Input { "input" } else { "output" };
        match &self.contract {
            Some(contract) => write!(f, "the {side} breaks {contract}")?,
            None => write!(f, "the {side} has the wrong shape")?,
        }
        for (index, Mismatch { path, expected, actual }) in self.mismatches.iter().enumerate() {
            write!(f, "{} at {path}, expected {expected}, got {actual}", if index == 0 { ":" } else { ";" })?;
        }
        Ok(())
    }
}

impl From<Violation> for TaskError {
    fn from(violation: Violation) -> Self {
        let error = Self::new(ErrorClass::ContractViolation, code::CONTRACT, violation.to_string());
        Self { violation: Some(Box::new(violation)), ..error }
    }
}

/// One place where a payload differs from its contract.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Mismatch {
    pub path: String,
    pub expected: String,
    pub actual: String,
}

impl Mismatch {
    pub fn new(path: impl Into<String>, expected: impl Into<String>, actual: impl Into<String>) -> Self {
        Self { path: path.into(), expected: expected.into(), actual: actual.into() }
    }
}
