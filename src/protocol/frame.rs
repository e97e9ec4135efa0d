//! Frames: the envelope that every method shares, its encoding, and who may send which method.

use semver::Version;
use serde::{Deserialize, Serialize, Serializer};

use super::{
    Ack, Answer, Cancel, Cause, ForgetBody, Heartbeat, JournalPage, LEADER, Message, OPERATOR, Operations, Outcome,
    Payload, Progress, Refusal, SignalBody, TaskBody, Timestamp, codec,
};

/// The version of the protocol that this build speaks.
pub(crate) const SCHEMA_VERSION: Version = Version::new(1, 0, 0);

/// A new UUIDv7. Those of one process sort in the order in which they were made.
pub(crate) fn new_id() -> String {
    uuid::Uuid::now_v7().to_string()
}

/// One attempt at one task of one run.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Address {
    /// The outermost run. Everything stored is keyed by it, and expires with it.
    pub root: String,
    pub run: String,
    pub task: String,
    pub attempt: u32,
    pub session: Option<String>,
}

impl Address {
    /// The address of a run as a whole, as in a submit or a cancel.
    pub fn of_run(root: &str, run: &str) -> Self {
        Self { root: root.to_owned(), run: run.to_owned(), task: run.to_owned(), attempt: 1, session: None }
    }

    /// This is false for the handling of a message, which belongs to no run, and so has no result slot and no leader.
    pub fn is_in_run(&self) -> bool {
        !self.root.is_empty()
    }

    /// The slot in which a parent asks a nested run to stop, if that run may have work to undo. The parent must go on
    /// waiting for such a run, so it leaves the run's result slot free. A nested run never has a second attempt.
    pub fn stop_slot(&self) -> Self {
        Self { attempt: 2, ..self.clone() }
    }

    /// How heartbeats name the attempt.
    pub fn key(&self) -> String {
        format!("{}.{}", self.task, self.attempt)
    }
}

/// The content of a frame, with one variant for each method.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Body {
    Task(Box<TaskBody>),
    Ack(Ack),
    Progress(Progress),
    Result(Box<Outcome>),
    Heartbeat(Box<Heartbeat>),
    Cancel(Cancel),
    Answer(Answer),
    Message(Box<Message>),
    Operations(Operations),
    Journal(JournalPage),
    Signal(Box<SignalBody>),
    Forget(ForgetBody),
}

impl Body {
    pub fn method(&self) -> &'static str {
        match self {
            Self::Task(_) => "TASK",
            Self::Ack(_) => "ACK",
            Self::Progress(_) => "PROGRESS",
            Self::Result(_) => "RESULT",
            Self::Heartbeat(_) => "HEARTBEAT",
            Self::Cancel(_) => "CANCEL",
            Self::Answer(_) => "ANSWER",
            Self::Message(_) => "MESSAGE",
            Self::Operations(_) => "OPERATIONS",
            Self::Journal(_) => "JOURNAL",
            Self::Signal(_) => "SIGNAL",
            Self::Forget(_) => "FORGET",
        }
    }

    fn decode(method: &str, bytes: &[u8]) -> Result<Self, Refusal> {
        #[derive(Deserialize)]
        struct BodyOnly<T> {
            body: T,
        }
        fn body<T: serde::de::DeserializeOwned>(bytes: &[u8]) -> Result<T, Refusal> {
            codec::decode_checked::<BodyOnly<T>>(bytes).map(|only| only.body)
        }
        match method {
            "TASK" => body(bytes).map(Self::Task),
            "ACK" => body(bytes).map(Self::Ack),
            "PROGRESS" => body(bytes).map(Self::Progress),
            "RESULT" => body(bytes).map(Self::Result),
            "HEARTBEAT" => body(bytes).map(Self::Heartbeat),
            "CANCEL" => body(bytes).map(Self::Cancel),
            "ANSWER" => body(bytes).map(Self::Answer),
            "MESSAGE" => body(bytes).map(Self::Message),
            "OPERATIONS" => body(bytes).map(Self::Operations),
            "JOURNAL" => body(bytes).map(Self::Journal),
            "SIGNAL" => body(bytes).map(Self::Signal),
            "FORGET" => body(bytes).map(Self::Forget),
            other => Err(Refusal::new(Cause::UnknownMethod, format!("method `{other}` is unknown to this release"))),
        }
    }

    pub fn payloads(&self) -> Vec<&Payload> {
        match self {
            Self::Task(task) => {
                let context = task.context.iter().flat_map(|c| [&c.request, &c.steps].into_iter().chain(&c.revision));
                let reported = task.resumption.iter().flat_map(|resumption| &resumption.reported);
                let recording = task.replay.iter().flat_map(|replay| &replay.recording);
                let own = [&task.input].into_iter().chain(&task.plan).chain(&task.shared);
                own.chain(context).chain(reported).chain(recording).collect()
            }
            Self::Result(outcome) => outcome.payloads(),
            Self::Answer(answer) => answer.payload.iter().collect(),
            Self::Operations(asked) => asked.requests.iter().flat_map(|request| request.action.payloads()).collect(),
            Self::Signal(signal) => signal.payload().into_iter().collect(),
            // A journal refers only to payloads that its run's log has stored already.
            Self::Journal(_)
            | Self::Ack(_)
            | Self::Progress(_)
            | Self::Heartbeat(_)
            | Self::Cancel(_)
            | Self::Forget(_)
            | Self::Message(_) => Vec::new(),
        }
    }
}

impl Serialize for Body {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Task(body) => body.serialize(serializer),
            Self::Ack(body) => body.serialize(serializer),
            Self::Progress(body) => body.serialize(serializer),
            Self::Result(body) => body.serialize(serializer),
            Self::Heartbeat(body) => body.serialize(serializer),
            Self::Cancel(body) => body.serialize(serializer),
            Self::Answer(body) => body.serialize(serializer),
            Self::Message(body) => body.serialize(serializer),
            Self::Operations(body) => body.serialize(serializer),
            Self::Journal(body) => body.serialize(serializer),
            Self::Signal(body) => body.serialize(serializer),
            Self::Forget(body) => body.serialize(serializer),
        }
    }
}

/// One message between Muster's processes.
///
/// The sender calls [`Frame::encode`], and signs the bytes with [`Sealed`](super::Sealed). The receiver opens the seal,
/// calls [`Frame::decode`], and then [`Frame::check_authority`] with the signer's name. A frame must not be acted on
/// before that last check, because the signature alone does not show that its sender may send it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Frame {
    pub message_id: String,
    pub from: String,
    pub to: String,
    pub address: Address,
    pub timestamp: Timestamp,
    pub body: Body,
}

/// The encoded form of a frame. It is generic so that encoding can borrow, and decoding can skip the body at first.
#[derive(Serialize, Deserialize)]
struct Envelope<S, B> {
    message_id: S,
    schema_version: Version,
    method: S,
    from: S,
    to: S,
    root_id: Option<S>,
    run_id: Option<S>,
    task_id: Option<S>,
    attempt: Option<u32>,
    session_id: Option<S>,
    timestamp: Timestamp,
    body: B,
}

impl Frame {
    /// The longest id, in bytes. Ids become tokens of NATS subjects, whose length is limited.
    pub const MAX_ID: usize = 128;

    pub fn encode(&self) -> Vec<u8> {
        let Address { root, run, task, attempt, session } = &self.address;
        let [root_id, run_id, task_id] = [root, run, task].map(|id| Some(id.as_str()).filter(|id| !id.is_empty()));
        codec::encode(&Envelope {
            message_id: self.message_id.as_str(),
            schema_version: SCHEMA_VERSION,
            method: self.body.method(),
            from: &self.from,
            to: &self.to,
            root_id,
            run_id,
            task_id,
            attempt: Some(*attempt).filter(|attempt| *attempt > 0),
            session_id: session.as_deref(),
            timestamp: self.timestamp,
            body: &self.body,
        })
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        // Another major version may have a different envelope. Such a frame should be refused for its version, and not
        // as malformed, so the version is also read by itself.
        #[derive(Deserialize)]
        struct Versioned {
            schema_version: Version,
        }
        let envelope = codec::decode::<Envelope<String, serde::de::IgnoredAny>>(bytes);
        let schema_version = match &envelope {
            Ok(envelope) => envelope.schema_version.clone(),
            Err(_) => codec::decode::<Versioned>(bytes)?.schema_version,
        };
        if schema_version.major != SCHEMA_VERSION.major {
            let detail = format!("schema_version {schema_version} is not {}.x", SCHEMA_VERSION.major);
            return Err(Refusal::new(Cause::UnknownVersion, detail));
        }
        let envelope = envelope?;
        let run = envelope.run_id.unwrap_or_default();
        let frame = Self {
            body: Body::decode(&envelope.method, bytes)?,
            message_id: envelope.message_id,
            from: envelope.from,
            to: envelope.to,
            address: Address {
                root: envelope.root_id.unwrap_or_else(|| run.clone()),
                run,
                task: envelope.task_id.unwrap_or_default(),
                attempt: envelope.attempt.unwrap_or_default(),
                session: envelope.session_id,
            },
            timestamp: envelope.timestamp,
        };
        frame.check_values().map_err(|detail| Refusal::new(Cause::Malformed, detail))?;
        Ok(frame)
    }

    fn check_values(&self) -> Result<(), String> {
        let Address { root, run, task, session, .. } = &self.address;
        let in_a_run = !matches!(self.body, Body::Heartbeat(_) | Body::Message(_));
        if in_a_run {
            Self::check_id("root_id", root)?;
            Self::check_id("run_id", run)?;
            Self::check_id("task_id", task)?;
        }
        Self::check_id("message_id", &self.message_id)?;
        if let Some(session) = session {
            Self::check_id("session_id", session)?;
        }
        match &self.body {
            Body::Result(outcome) if !(0.0..=1.0).contains(&outcome.confidence) => {
                Err(format!("confidence {} is not between 0 and 1", outcome.confidence))
            }
            _ if root.is_empty() && !run.is_empty() => Err("root_id is empty, and run_id is not".to_owned()),
            _ => Ok(()),
        }
    }

    fn check_id(name: &str, id: &str) -> Result<(), String> {
        if !(1..=Self::MAX_ID).contains(&id.len()) {
            return Err(format!("{name} must have 1 to {} bytes, and has {}", Self::MAX_ID, id.len()));
        }
        Ok(())
    }

    /// Checks that the sender is the one who signed, and may send this method to this recipient.
    pub fn check_authority(&self, signer: &str) -> Result<(), Refusal> {
        if self.from != signer {
            return Err(Refusal::new(
                Cause::Forged,
                format!("signed by `{signer}` but claims to be from `{}`", self.from),
            ));
        }
        let from = self.from.as_str();
        let to = self.to.as_str();
        let allowed = match &self.body {
            // Any agent may send the leader a TASK here. The leader then checks it against the agent's `may_start`.
            Body::Task(_) => from == LEADER || to == LEADER,
            Body::Message(message) if message.sender != from => {
                return Err(Refusal::new(
                    Cause::Forged,
                    format!("signed by `{from}` but claims to be from `{}`", message.sender),
                ));
            }
            Body::Message(message) => message.recipient == to && ![LEADER, OPERATOR].contains(&from),
            Body::Cancel(_) => from == LEADER || (from == OPERATOR && to == LEADER),
            Body::Answer(_) | Body::Forget(_) => from == OPERATOR && to == LEADER,
            Body::Ack(_) | Body::Result(_) => from != OPERATOR && to == LEADER,
            Body::Progress(_) => from == LEADER || (from != OPERATOR && to == LEADER),
            Body::Heartbeat(_) => from != OPERATOR,
            Body::Operations(_) => ![LEADER, OPERATOR].contains(&from) && to == LEADER,
            Body::Journal(_) => from == LEADER,
            Body::Signal(signal) => to == LEADER && from == if signal.is_from_operator() { OPERATOR } else { LEADER },
        };
        if allowed {
            return Ok(());
        }
        Err(Refusal::new(Cause::NotAllowed, format!("`{from}` may not send {} to `{to}`", self.body.method())))
    }
}
