//! Answering an approval, an escalation or a question.

use std::time::Duration;

use serde_json::Value;

use super::{Client, Watch};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result, UsageKind};
use crate::manifest::env;
use crate::protocol::{self, Address, Body, Mismatch, Payload, Ruling, Side};
use crate::run::{WaitKind, Waiting, check_against};
use crate::text::clip;

/// A person's answer to an approval, an escalation or a question.
#[derive(Debug, Clone)]
#[must_use]
pub struct Answer(protocol::Answer);

impl Answer {
    fn new(ruling: Ruling) -> Self {
        let by = env::var("USER").or_else(|| env::var("LOGNAME")).unwrap_or_else(|| protocol::OPERATOR.to_owned());
        Self(protocol::Answer { wait: 0, ruling, by, reason: None, payload: None, key: None })
    }

    /// Approves a payload, or accepts one that a gate or a revise loop has escalated. It also accepts a recorded
    /// operation in place of a changed one, and an undo that has failed as done by hand.
    pub fn approve() -> Self {
        Self::new(Ruling::Approve)
    }

    /// Approves a tool call with other arguments than the model's. They must fit the wait's
    /// [`schema`](Waiting::schema).
    pub fn approve_with(arguments: impl Into<Value>) -> Self {
        Self(protocol::Answer { payload: Some(Payload::new(arguments.into())), ..Self::approve().0 })
    }

    /// Refuses an approval. The reason feeds the step's revise loop; without a loop, the step fails. For a tool call,
    /// the model reads the reason, and the run goes on.
    pub fn reject(reason: impl Into<String>) -> Self {
        Self::new(Ruling::Reject).reason(reason)
    }

    /// Settles an escalation by trying again, as after a deploy that fixes its cause.
    pub fn retry() -> Self {
        Self::new(Ruling::Retry)
    }

    /// Settles an escalation with a corrected payload.
    pub fn supply(payload: impl Into<Value>) -> Self {
        Self(protocol::Answer { payload: Some(Payload::new(payload.into())), ..Self::new(Ruling::Supply).0 })
    }

    /// Answers a question. The value must fit the question's [`schema`](Waiting::schema).
    pub fn value(value: impl Into<Value>) -> Self {
        Self(protocol::Answer { payload: Some(Payload::new(value.into())), ..Self::new(Ruling::Answer).0 })
    }

    /// Settles an escalation by failing the run. For an undo that has failed, it gives that undo up.
    pub fn fail() -> Self {
        Self::new(Ruling::Fail)
    }

    /// Adds a reason, for the log.
    pub fn reason(mut self, reason: impl Into<String>) -> Self {
        self.0.reason = Some(clip(&reason.into(), 3999));
        self
    }

    /// Names the person for the log, in place of the user's login name.
    pub fn by(mut self, person: impl Into<String>) -> Self {
        self.0.by = clip(&person.into(), 200);
        self
    }

    /// Lets [`Client::has_answered`] recognise this answer.
    #[cfg(feature = "cli")]
    pub(crate) fn key(mut self, key: Option<&[u8]>) -> Self {
        self.0.key = key.map(protocol::digest);
        self
    }
}

impl Client {
    /// Whether an answer with this key has settled a wait.
    #[cfg(feature = "cli")]
    pub(crate) async fn has_answered(&self, run_id: &str, wait: u32, key: &[u8]) -> Result<bool> {
        let run = self.find(run_id).await?.1.started();
        let logged = run.as_ref().and_then(|run| run.answer_to(wait)?.key.as_ref());
        Ok(logged == Some(&protocol::digest(key)))
    }

    /// Settles a wait. Returns true once the answer is in the log, or false if no leader has taken it within ten
    /// seconds; it is then stored, and takes effect when one does. An error means that it has no effect.
    pub async fn answer(&self, wait: &Waiting, answer: Answer) -> Result<bool> {
        self.check_answer(wait, &answer)?;
        // The payload is copied, because the caller may give one answer to several runs, and each must store it.
        let payload = answer.0.payload.as_ref().map(Payload::unstored_copy);
        let answer = protocol::Answer { wait: wait.number, payload, ..answer.0 };
        let (log, found) = self.find(&wait.run_id).await?;
        let address = Address::of_run(log.root(), &wait.run_id);
        let mut watch = Watch::new(self, &wait.run_id, log, found.started(), None).await?;
        let message = self.send(&Lane::control(), &address, Body::Answer(answer.clone()), None).await?;
        let settled = watch.wait_until(|run| !run.is_open(wait.number as usize));
        let Ok(run) = tokio::time::timeout(Duration::from_secs(10), settled).await else {
            let Some(why) = self.why_refused(message).await.ok().flatten() else { return Ok(false) };
            return Err(Error::new(ErrorKind::Denied, format!("the leader refused the answer ({why})"))
                .help("mend that, and answer again; the run still waits"));
        };
        let run = run?;
        let cause = match run.answer_to(wait.number) {
            // A leader of the first release drops the key.
            Some(logged)
                if *logged
                    == (protocol::Answer { key: logged.key.as_ref().and(answer.key.clone()), ..answer.clone() }) =>
            {
                return Ok(true);
            }
            Some(logged) => format!("{} settled {} first", logged.by, wait.id),
            None if run.has_timed_out(wait.number) => format!("{} timed out before the answer came", wait.id),
            None if !run.is_ending() => format!("{} was withdrawn before the answer came", wait.id),
            None => format!("run `{}` ended before the answer came", wait.run_id),
        };
        Err(Error::conflict(cause).help("`muster runs show` says where the run stands"))
    }

    /// Checks that the answer suits the kind of wait, and that its payload fits the limits and the contract.
    pub(crate) fn check_answer(&self, wait: &Waiting, Answer(answer): &Answer) -> Result<()> {
        if !wait.wait_kind.allows(answer) {
            let (kind, remedy) = match wait.wait_kind {
                WaitKind::ApproveInput | WaitKind::ApproveOutput if answer.ruling == Ruling::Approve => {
                    ("the approval of a step", "only a tool call can be edited; approve this as it is, or reject it")
                }
                kind if kind.is_approval() => ("an approval", "use `muster runs approve` or `muster runs reject`"),
                WaitKind::Question => ("a question", "use `muster runs answer`"),
                WaitKind::ChangedOperation | WaitKind::UndoFailed => {
                    ("an escalation", "use `muster escalations resolve` with --retry, --accept or --fail")
                }
                WaitKind::UnreadableResult => {
                    ("an escalation", "use `muster escalations resolve` with --retry or --fail")
                }
                _ => ("an escalation", "use `muster escalations resolve` with --retry, --payload or --fail"),
            };
            let message = format!("that does not settle {}, which is {kind}", wait.id);
            return Err(Error::usage(message).help(remedy));
        }
        let Some(payload) = &answer.payload else { return Ok(()) };
        let system = &self.project.system;
        let wrong = |why: String| {
            Error::usage_of(UsageKind::InvalidInput, format!("the payload does not settle {}: {why}", wait.id))
                .help("correct it; the run still waits")
        };
        system.limits.admit(payload).map_err(|why| wrong(format!("it {why}")))?;
        if !wait.schema.is_null() {
            let describe =
                |Mismatch { path, expected, actual }| format!("at {path}, expected {expected}, got {actual}");
            return check_against(wait.schema.clone(), None, &payload.value()).map_err(|violation| {
                wrong(violation.mismatches.into_iter().map(describe).collect::<Vec<_>>().join("; "))
            });
        }
        if matches!(wait.wait_kind, WaitKind::Question | WaitKind::ApproveCall) {
            return Ok(());
        }
        let interface = |name: &Option<String>| system.interfaces.get(name.as_deref()?);
        let checked = match wait.wait_kind {
            WaitKind::BadInput => {
                interface(&wait.consumer).map(|interface| interface.accepts.identify(payload, |_| false).map(drop))
            }
            _ => interface(&wait.producer)
                .and_then(|interface| interface.produces.as_ref())
                .map(|contract| contract.check(Side::Output, &payload.value())),
        };
        checked.unwrap_or(Ok(())).map_err(|violation| wrong(violation.to_string()))
    }
}
