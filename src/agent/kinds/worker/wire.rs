//! The lines that a worker and its host exchange. No I/O.

use std::collections::VecDeque;

use serde::de::{DeserializeOwned, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::agent::host::job::Job;
use crate::json;
use crate::protocol::{
    Blob, Changes, ContractId, ErrorClass, Mismatch, Outcome, Payload, Side, States, Status, TaskError, Violation, code,
};
use crate::text::clip;

pub(super) const VERSION: u32 = 1;

/// One line of a worker's standard output.
#[derive(Debug, PartialEq)]
pub(super) enum Line {
    Ready(Result<Ready, String>),
    /// About the job with this id.
    About(u64, Event),
    /// Not of the protocol.
    Stray,
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Ready {
    pub protocol: u32,
    #[serde(default)]
    pub messages: bool,
    /// It keeps large values between jobs.
    #[serde(default)]
    pub cache: bool,
    pub accepts: Option<Value>,
    pub produces: Option<Value>,
    /// Of the agent, as its author gives it.
    pub version: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Event {
    Progress(Progress),
    Call(Call),
    /// The worker has done with the job.
    Ended(Ending),
    /// A call that cannot be read, and so cannot be answered.
    Garbled(TaskError),
    /// A line that ends with something that needs an answer, after other text. It may be only a copy for a log.
    Misplaced(TaskError),
}

#[derive(Debug, PartialEq, Deserialize)]
pub(super) struct Progress {
    pub fraction: Option<f64>,
    #[serde(default)]
    pub note: String,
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
    Garbled(TaskError),
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Finished {
    output: Value,
    confidence: Option<f64>,
    sources: Vec<String>,
    caveats: Vec<String>,
    partial: bool,
    changes: States,
}

#[derive(Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Failed {
    class: Option<ErrorClass>,
    code: Option<String>,
    message: String,
    mismatches: Vec<Mismatch>,
}

impl Ending {
    /// `contract` is that of the job's input.
    pub fn into_outcome(self, contract: Option<&ContractId>) -> Outcome {
        match self {
            Self::Result(Finished { output, confidence, sources, caveats, partial, changes }) => Outcome {
                status: if partial { Status::Partial } else { Status::Complete },
                confidence: confidence.unwrap_or(1.0),
                sources,
                caveats,
                changes: Changes::of(changes),
                ..Outcome::complete(Payload::new(output))
            },
            Self::Failure(Failed { class: Some(ErrorClass::ContractViolation), message, mut mismatches, .. }) => {
                mismatches.truncate(20);
                if mismatches.is_empty() {
                    mismatches.push(Mismatch::new("$", "an input that the worker can read", message));
                }
                Outcome::failed(Violation::new(Side::Input, contract, mismatches).into())
            }
            Self::Failure(Failed { class, code, message, .. }) => {
                let fault = TaskError::new(class.unwrap_or(ErrorClass::Retryable), code::AGENT, message);
                Outcome::failed(match code.filter(|code| !code.is_empty()) {
                    Some(code) => fault.with_own_code(&code),
                    None => fault,
                })
            }
            Self::Garbled(fault) => Outcome::failed(fault),
        }
    }
}

/// What a line says of itself, as far as it can be read.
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
            // A number that JSON lacks may stand before them.
            _ => read(String::from_utf8_lossy(line).replace("NaN", "0").replace("Infinity", "0").as_bytes()),
        }
    }
}

/// Users' values must be exact. In the rest of a line, which is only shown, a broken character is replaced.
fn body<T: DeserializeOwned>(line: &[u8], is_cut: bool, values: &[&str]) -> Result<T, TaskError> {
    if is_cut {
        return Err(TaskError::permanent(code::LIMIT, "the worker wrote more than `limits.payload` allows"));
    }
    json::check_where(line, |path| values.iter().any(|name| json::is_in_field(path, name))).map_err(|unkept| {
        TaskError::permanent(code::AGENT, format!("the worker wrote a value that cannot be kept: {unkept}"))
    })?;
    let line = json::replace_half_surrogates(line);
    let read = match values {
        [] => serde_json::from_str(&String::from_utf8_lossy(&line)),
        _ => serde_json::from_slice(&line),
    };
    read.map_err(|error| TaskError::permanent(code::AGENT, format!("the worker wrote an unreadable line: {error}")))
}

/// For a line that is not of the protocol: the job whose `result`, `failure` or `call` begins in the middle of it.
fn misplaced(line: &[u8]) -> Line {
    let found = memchr::memmem::find_iter(line, b"{\"").take(16).filter(|start| *start > 0).find_map(|start| {
        let Head { kind, id } = Head::of(&line[start..]);
        let kind = kind.filter(|kind| matches!(kind.as_str(), "result" | "failure" | "call"))?;
        let before = clip(&String::from_utf8_lossy(&line[..start]), 80);
        let why = format!("the worker wrote {before:?} and a `{kind}` on one line; write other text to standard error");
        Some(Line::About(id?, Event::Misplaced(TaskError::permanent(code::AGENT, why))))
    });
    found.unwrap_or(Line::Stray)
}

/// A line that starts well and then cannot be read fails its job, which would else wait for its timeout.
/// `is_cut` says that this is only the start of a line that was too long.
pub(super) fn parse(line: &[u8], is_cut: bool) -> Line {
    let head = Head::of(line);
    let (id, event) = match (head.kind.as_deref(), head.id) {
        (Some("ready"), _) => return Line::Ready(body(line, is_cut, &[]).map_err(|fault| fault.message)),
        (Some("progress"), Some(id)) => match body(line, is_cut, &[]) {
            Ok(progress) => (id, Event::Progress(progress)),
            Err(_) => return Line::Stray,
        },
        (Some("call"), Some(id)) => (id, body(line, is_cut, &["params"]).map_or_else(Event::Garbled, Event::Call)),
        (Some("result"), Some(id)) => {
            (id, Event::Ended(body(line, is_cut, &["output", "changes"]).map_or_else(Ending::Garbled, Ending::Result)))
        }
        (Some("failure"), Some(id)) => {
            (id, Event::Ended(body(line, is_cut, &[]).map_or_else(Ending::Garbled, Ending::Failure)))
        }
        (None, _) => return misplaced(line),
        _ => return Line::Stray,
    };
    Line::About(id, event)
}

/// The large values that one life of a worker has been sent and still keeps, with the last used at the back.
#[derive(Default)]
pub(super) struct Cache(VecDeque<Blob>);

impl Cache {
    const MOST_VALUES: usize = 256;
    const MOST_BYTES: u64 = 32 << 20;
    /// A job's request and steps stay whatever their size, or each item of a `for_each` would bring them again.
    const FEWEST_VALUES: usize = 2;

    /// Returns whether the value is new, and so has to be sent.
    fn insert(&mut self, blob: &Blob) -> bool {
        let known = self.0.iter().rposition(|known| known == blob).and_then(|index| self.0.remove(index));
        self.0.push_back(blob.clone());
        known.is_none()
    }

    /// Removes and returns the values that no longer fit.
    fn trim(&mut self) -> Vec<Blob> {
        let mut bytes = 0;
        let newest_first = self.0.iter().rev().take(Self::MOST_VALUES);
        let fitting = newest_first.take_while(|blob| {
            bytes += blob.size;
            bytes <= Self::MOST_BYTES
        });
        let excess = self.0.len().saturating_sub(fitting.count().max(Self::FEWEST_VALUES));
        self.0.drain(..excess).collect()
    }
}

/// The lines that start a job, in order. `kind` is `task` or `message`, and `cache` is what the worker keeps, if it can.
pub(super) fn start(kind: &str, id: u64, job: &Job, mut cache: Option<&mut Cache>) -> Vec<String> {
    let mut rest = job.describe();
    rest["task_id"] = job.address.task.as_str().into();
    rest["attempt"] = job.address.attempt.into();
    rest["traceparent"] = job.trace.to_string().into();
    // The large parts have their text already, so it is spliced in.
    let mut line = format!(r#"{{"type":"{kind}","id":{id},"input":{},"#, &*job.input.text());
    let mut lines = Vec::new();
    for (key, part) in [("request", &job.context.request), ("steps", &job.context.steps)] {
        let (Some(cache), Some(blob)) = (cache.as_deref_mut(), part.blob()) else {
            line += &format!(r#""{key}":{},"#, &*part.text());
            continue;
        };
        let digest = json!(blob.digest);
        if cache.insert(blob) {
            lines.push(format!(r#"{{"type":"cache","digest":{digest},"value":{}}}"#, &*part.text()));
        }
        rest["cached"][key] = digest;
    }
    lines.push(line + &rest.to_string()[1..]);
    let evicted = cache.map(Cache::trim).unwrap_or_default();
    lines.extend(evicted.iter().map(|blob| json!({"type": "evict", "digest": blob.digest}).to_string()));
    lines
}

pub(super) fn cancel(id: u64) -> String {
    json!({"type": "cancel", "id": id}).to_string()
}

pub(super) fn answer(id: u64, call: u64, answer: Result<Value, TaskError>) -> String {
    let (key, value) = answer.map_or_else(|fault| ("error", json!(fault)), |value| ("value", value));
    json!({"type": "answer", "id": id, "call": call, key: value}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(line: &str, is_cut: bool) -> Outcome {
        match parse(line.as_bytes(), is_cut) {
            Line::About(7, Event::Ended(ending)) => ending.into_outcome(None),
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
        let fault = |rest: &str| outcome(&format!(r#"{{"type":"failure","id":7{rest}}}"#), false).error.unwrap();
        assert_eq!(fault("").class, ErrorClass::Retryable);
        assert_eq!(fault(r#","code":"newer_contract""#).code, code::AGENT);
        assert_eq!(fault(r#","class":"contract_violation""#).violation.unwrap().side, Side::Input);
    }

    #[test]
    fn the_cache_is_bounded_and_evicts_what_was_used_longest_ago() {
        let blob = |number: usize, size: u64| Blob { digest: number.to_string(), size };
        let mut cache = Cache::default();
        assert!((0..Cache::MOST_VALUES).all(|number| cache.insert(&blob(number, 1))));
        assert!(!cache.insert(&blob(0, 1)) && cache.trim().is_empty());
        assert!(cache.insert(&blob(1000, 1)));
        assert_eq!(cache.trim(), [blob(1, 1)]);

        let huge = [blob(1001, Cache::MOST_BYTES), blob(1002, Cache::MOST_BYTES)];
        assert!(huge.iter().all(|blob| cache.insert(blob)));
        assert_eq!(cache.trim().len(), Cache::MOST_VALUES);
        assert_eq!(cache.0, huge);
    }

    #[test]
    fn fuzz_the_worker_protocol() {
        let samples = [
            r#"{"type":"ready","protocol":1,"messages":true,"accepts":{"type":"object"}}"#,
            r#"{"type":"progress","id":1,"fraction":0.5,"note":"half"}"#,
            r#"{"type":"call","id":1,"call":2,"method":"talk","params":{"to":"eve","content":"hi"}}"#,
            r#"{"type":"result","id":1,"output":[1],"confidence":0.5,"sources":["a"],"changes":{"session_state":{"k":1}}}"#,
            r#"{"type":"failure","id":1,"class":"contract_violation","mismatches":[{"path":"$","expected":"a","actual":"b"}]}"#,
        ];
        crate::fuzz::fuzz("worker", samples.map(Vec::from).into(), |line| {
            let cut = parse(line, true);
            assert!(!matches!(cut, Line::About(_, Event::Ended(Ending::Result(_)))), "a cut line is a result");
            match parse(line, false) {
                Line::About(_, Event::Ended(ending)) => {
                    let outcome = ending.into_outcome(None);
                    assert_eq!(outcome.fault().is_some(), outcome.error.is_some(), "a failure has no reason");
                    let complaint = |fault: TaskError| {
                        fault.message.split(['"', '`']).next().map(|words| words.replace(char::is_numeric, ""))
                    };
                    format!("{:?} {:?}", outcome.status, outcome.error.and_then(complaint))
                }
                Line::About(_, event) => format!("{:?}", std::mem::discriminant(&event)),
                other => format!("{:?}", std::mem::discriminant(&other)),
            }
        });
    }
}
