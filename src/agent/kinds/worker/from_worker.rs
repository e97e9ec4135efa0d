//! Parses the lines that a worker writes to its host. No I/O.

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::agent::host::operations::unreadable_result;
use crate::json;
use crate::protocol::{
    Changes, ContractId, ErrorClass, Mismatch, Outcome, Payload, Side, States, Status, TaskError, Violation, code,
};
use crate::text::clip;

pub(super) const PROTOCOL_VERSION: u32 = 1;

/// One line of a worker's standard output.
#[derive(Debug, PartialEq)]
pub(super) enum Line {
    Ready(Result<Ready, String>),
    /// An event of the job with this id.
    Job(u64, Event),
    /// A line that is not part of the protocol.
    Stray,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Ready {
    pub protocol: u32,
    /// Whether the worker has a handler for messages.
    #[serde(default)]
    pub messages: bool,
    /// Whether the worker keeps large values between jobs.
    #[serde(default)]
    pub cache: bool,
    pub accepts: Option<Value>,
    pub produces: Option<Value>,
    /// The version of the agent, as its author gives it.
    pub version: Option<Value>,
    /// What the agent does, as its code says.
    pub description: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Event {
    Progress(Progress),
    Emit(Emit),
    Log(Printed),
    Usage(Used),
    Call(Call),
    Waiting(Waiting),
    /// The worker has finished the job.
    Ended(Ending),
    /// A line that cannot be read, and that the job cannot do without.
    Unreadable(TaskError),
    /// A `result`, `failure` or `call` that follows other text on its line. It may be only a copy in a log.
    Misplaced(TaskError),
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Progress {
    pub fraction: Option<f64>,
    #[serde(default)]
    pub note: String,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Emit {
    pub text: String,
    /// The checkpoints whose work has made it.
    #[serde(default)]
    pub within: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Used {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cost: Option<f64>,
    pub within: Vec<String>,
}

/// A piece of what the job has printed.
#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Printed {
    pub text: String,
}

/// The job can do nothing until one of these calls is answered.
#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Waiting {
    pub calls: Vec<u64>,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Call {
    pub call: u64,
    pub method: String,
    pub params: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Ending {
    Result(Finished),
    Failure(Failed),
    Unreadable(TaskError),
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Finished {
    output: Value,
    confidence: Option<f64>,
    /// Earlier SDKs send a confidence of 1 where their handler has stated none, so a stated 1 needs this too.
    certain: bool,
    sources: Vec<String>,
    caveats: Vec<String>,
    partial: bool,
    changes: States,
    turn: Option<Value>,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Failed {
    class: Option<ErrorClass>,
    code: Option<String>,
    message: String,
    mismatches: Vec<Mismatch>,
    /// With a contract violation: the operation whose result the handler cannot read.
    operation: Option<String>,
    /// Anything but a string is ignored, since a worker may have had its own use for the key before it meant this.
    traceback: Value,
}

impl Ending {
    pub fn traceback(&self) -> Option<&str> {
        match self {
            Self::Failure(failed) => failed.traceback.as_str().filter(|text| !text.trim().is_empty()),
            Self::Result(_) | Self::Unreadable(_) => None,
        }
    }

    /// Removes what a result adds to the agent's history.
    pub fn take_turn(&mut self) -> Option<Value> {
        if let Self::Result(finished) = self { finished.turn.take() } else { None }
    }

    /// `contract` is that of the job's input.
    pub fn into_outcome(self, contract: Option<&ContractId>) -> Outcome {
        match self {
            Self::Result(Finished { output, confidence, certain, sources, caveats, partial, changes, .. }) => Outcome {
                status: if partial { Status::Partial } else { Status::Complete },
                confidence: confidence.unwrap_or(1.0),
                is_certain: certain,
                sources,
                caveats,
                changes: Changes::of(changes),
                ..Outcome::complete(Payload::new(output))
            },
            Self::Failure(Failed {
                class: Some(ErrorClass::ContractViolation),
                message,
                mut mismatches,
                operation,
                ..
            }) => {
                mismatches.truncate(20);
                if mismatches.is_empty() {
                    let what = if operation.is_some() { "a result" } else { "an input" };
                    mismatches.push(Mismatch::new("$", format!("{what} that the worker can read"), message));
                }
                Outcome::failed(match operation {
                    Some(name) => unreadable_result(&clip(&name, 140), Violation::new(Side::Output, None, mismatches)),
                    None => Violation::new(Side::Input, contract, mismatches).into(),
                })
            }
            Self::Failure(Failed { class, code, message, .. }) => {
                let error = TaskError::new(class.unwrap_or(ErrorClass::Retryable), code::AGENT, message);
                Outcome::failed(match code.filter(|code| !code.is_empty()) {
                    Some(code) => error.with_own_code(&code),
                    None => error,
                })
            }
            Self::Unreadable(error) => Outcome::failed(error),
        }
    }
}

/// The `type` and `id` of a line, which can often be read even if the rest of the line cannot.
#[derive(Default)]
struct Head {
    kind: Option<String>,
    id: Option<u64>,
}

impl<'de> Visitor<'de> for &mut Head {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while (self.kind.is_none() || self.id.is_none())
            && let Some(key) = fields.next_key::<String>()?
        {
            match key.as_str() {
                "type" => self.kind = fields.next_value()?,
                "id" => self.id = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

impl Head {
    fn of(line: &[u8]) -> Self {
        let read = |line: &[u8]| {
            let mut head = Self::default();
            let _ = serde_json::Deserializer::from_slice(line).deserialize_map(&mut head);
            head
        };
        match read(line) {
            head if head.kind.is_some() && head.id.is_some() => head,
            // A NaN or an Infinity, which JSON does not allow, may come before the two keys.
            _ => read(String::from_utf8_lossy(line).replace("NaN", "0").replace("Infinity", "0").as_bytes()),
        }
    }
}

/// Parses a whole line. The users' values, which are in `exact_fields`, must arrive unchanged. The rest of the line is
/// only displayed, so a broken character there is replaced.
fn parse_body<T: DeserializeOwned>(line: &[u8], is_cut: bool, exact_fields: &[&str]) -> Result<T, TaskError> {
    if is_cut {
        return Err(TaskError::permanent(code::LIMIT, "the worker wrote more than `limits.payload` allows"));
    }
    json::check_where(line, |path| exact_fields.iter().any(|name| json::is_in_field(path, name))).map_err(|lossy| {
        TaskError::permanent(code::AGENT, format!("the worker wrote a value that cannot be kept: {lossy}"))
    })?;
    let line = json::replace_half_surrogates(line);
    let read = match exact_fields {
        [] => serde_json::from_str(&String::from_utf8_lossy(&line)),
        _ => serde_json::from_slice(&line),
    };
    read.map_err(|error| TaskError::permanent(code::AGENT, format!("the worker wrote an unreadable line: {error}")))
}

/// Looks for a `result`, `failure` or `call` that begins in the middle of a line that is not part of the protocol.
fn find_misplaced(line: &[u8]) -> Line {
    let found = memchr::memmem::find_iter(line, b"{\"").take(16).filter(|start| *start > 0).find_map(|start| {
        let Head { kind, id } = Head::of(&line[start..]);
        let kind = kind.filter(|kind| matches!(kind.as_str(), "result" | "failure" | "call"))?;
        let before = clip(&String::from_utf8_lossy(&line[..start]), 80);
        let why = format!("the worker wrote {before:?} and a `{kind}` on one line; write other text to standard error");
        Some(Line::Job(id?, Event::Misplaced(TaskError::permanent(code::AGENT, why))))
    });
    found.unwrap_or(Line::Stray)
}

/// A line that names its job and then cannot be read fails that job, which would otherwise wait for its timeout.
/// `is_cut` says that `line` is only the start of a line that was too long.
pub(super) fn parse(line: &[u8], is_cut: bool) -> Line {
    let head = Head::of(line);
    let (id, event) = match (head.kind.as_deref(), head.id) {
        (Some("ready"), _) => return Line::Ready(parse_body(line, is_cut, &[]).map_err(|error| error.message)),
        (Some("progress"), Some(id)) => match parse_body(line, is_cut, &[]) {
            Ok(progress) => (id, Event::Progress(progress)),
            Err(_) => return Line::Stray,
        },
        (Some("log"), Some(id)) => match parse_body(line, is_cut, &[]) {
            Ok(printed) => (id, Event::Log(printed)),
            Err(_) => return Line::Stray,
        },
        (Some("emit"), Some(id)) => (id, parse_body(line, is_cut, &[]).map_or_else(Event::Unreadable, Event::Emit)),
        (Some("usage"), Some(id)) => (id, parse_body(line, is_cut, &[]).map_or_else(Event::Unreadable, Event::Usage)),
        (Some("waiting"), Some(id)) => {
            (id, parse_body(line, is_cut, &[]).map_or_else(Event::Unreadable, Event::Waiting))
        }
        (Some("call"), Some(id)) => {
            (id, parse_body(line, is_cut, &["params"]).map_or_else(Event::Unreadable, Event::Call))
        }
        (Some("result"), Some(id)) => (
            id,
            Event::Ended(
                parse_body(line, is_cut, &["output", "changes", "turn"])
                    .map_or_else(Ending::Unreadable, Ending::Result),
            ),
        ),
        (Some("failure"), Some(id)) => {
            (id, Event::Ended(parse_body(line, is_cut, &[]).map_or_else(Ending::Unreadable, Ending::Failure)))
        }
        (None, _) => return find_misplaced(line),
        _ => return Line::Stray,
    };
    Line::Job(id, event)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn outcome(line: &str, is_cut: bool) -> Outcome {
        match parse(line.as_bytes(), is_cut) {
            Line::Job(7, Event::Ended(ending)) => ending.into_outcome(None),
            other => panic!("{line} gave {other:?}"),
        }
    }

    #[test]
    fn what_is_not_of_the_protocol_is_stray() {
        let lines: [&[u8]; 7] =
            [b"", b"loading", b"\xff\xfe", b"[1]", b"{}", br#"{"type":"result"}"#, br#"{"type":"later","id":7}"#];
        for line in lines {
            assert_eq!(parse(line, false), Line::Stray);
        }
    }

    #[test]
    fn keys_come_in_any_order_and_unknown_ones_are_ignored() {
        let read = outcome(r#"{"output":{"id":1},"later":[],"partial":true,"id":7,"type":"result"}"#, false);
        assert_eq!((read.status, read.confidence, &*read.output.value()), (Status::Partial, 1.0, &json!({"id": 1})));
    }

    #[test]
    fn a_result_that_cannot_be_read_fails_its_job() {
        let start = r#"{"type":"result","id":7,"output":"#;
        for rest in ["NaN}", r#"1,"confidence":"high"}"#, &"[".repeat(500)] {
            assert_eq!(outcome(&format!("{start}{rest}"), false).error.unwrap().class, ErrorClass::Permanent);
        }
        assert_eq!(outcome(&format!("{start}\"xx"), true).error.unwrap().code, code::LIMIT);
    }

    #[test]
    fn a_value_is_exact_or_refused_and_the_words_around_it_are_mended() {
        let message = |line: &str| outcome(line, false).error.unwrap().message;
        assert!(message(r#"{"id":7,"output":{"n":[NaN]},"type":"result"}"#).contains("at $.output.n[0], NaN"));
        let changes = r#"{"type":"result","id":7,"changes":{"session_state":{"k":18446744073709551617}}}"#;
        assert!(message(changes).contains("at $.changes.session_state.k, the integer"));
        assert_eq!(message(r#"{"type":"failure","id":7,"message":"cut \ud83d"}"#), "cut \u{fffd}");
        let read =
            outcome(r#"{"type":"result","id":7,"confidence":0.33333333333333333333,"caveats":["\ud83d"]}"#, false);
        assert_eq!((read.confidence, read.caveats), (1.0 / 3.0, vec!["\u{fffd}".to_owned()]));
    }

    #[test]
    fn a_failure_is_retryable_unless_it_says_otherwise() {
        let error = |rest: &str| outcome(&format!(r#"{{"type":"failure","id":7{rest}}}"#), false).error.unwrap();
        assert_eq!(error("").class, ErrorClass::Retryable);
        assert_eq!(error(r#","code":"newer_contract""#).code, code::AGENT);
        assert_eq!(error(r#","class":"contract_violation""#).violation.unwrap().side, Side::Input);
    }

    #[test]
    fn fuzz_the_worker_protocol() {
        let samples = [
            r#"{"type":"ready","protocol":1,"messages":true,"accepts":{"type":"object"}}"#,
            r#"{"type":"progress","id":1,"fraction":0.5,"note":"half"}"#,
            r#"{"type":"call","id":1,"call":2,"method":"talk","params":{"to":"eve","content":"hi"}}"#,
            r#"{"type":"waiting","id":1,"calls":[2,3]}"#,
            r#"{"type":"emit","id":1,"text":"so","within":["call"]}"#,
            r#"{"type":"log","id":1,"text":"so\n"}"#,
            r#"{"type":"usage","id":1,"input_tokens":1,"output_tokens":2,"cost":0.1}"#,
            r#"{"type":"result","id":1,"output":[1],"confidence":0.5,"sources":["a"],"changes":{"session_state":{"k":1}}}"#,
            r#"{"type":"failure","id":1,"class":"contract_violation","mismatches":[{"path":"$","expected":"a","actual":"b"}]}"#,
        ];
        crate::fuzz::fuzz("worker", samples.map(Vec::from).into(), |line| {
            let cut = parse(line, true);
            assert!(!matches!(cut, Line::Job(_, Event::Ended(Ending::Result(_)))), "a cut line is a result");
            match parse(line, false) {
                Line::Job(_, Event::Ended(ending)) => {
                    let outcome = ending.into_outcome(None);
                    assert_eq!(outcome.task_error().is_some(), outcome.error.is_some(), "a failure has no reason");
                    let complaint = |error: TaskError| {
                        error.message.split(['"', '`']).next().map(|words| words.replace(char::is_numeric, ""))
                    };
                    format!("{:?} {:?}", outcome.status, outcome.error.and_then(complaint))
                }
                Line::Job(_, event) => format!("{:?}", std::mem::discriminant(&event)),
                other => format!("{:?}", std::mem::discriminant(&other)),
            }
        });
    }
}
