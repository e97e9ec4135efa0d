//! Requests for runs: checking, submitting and retrying them.

use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{BROKER_TIMEOUT, Client, Found, Watch};
use crate::bus::{IndexRecord, Log};
use crate::contract::Lane;
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{
    Address, Body, ContractId, EDITION_OF_SCHEDULING, Frame, Labels, Payload, Priority, Retry, TaskBody, Timestamp,
    check_labels, new_id,
};
use crate::run::{Report, dry_run, request_digest};
use crate::spec::{Key, KeySource, System};
use crate::telemetry::TraceParent;
use crate::text::suggest;

/// What to run, and on what.
#[derive(Debug, Clone)]
#[must_use]
pub struct Request {
    target: String,
    input: Payload,
    id: Option<String>,
    session: Option<String>,
    trace: Option<TraceParent>,
    retry: Option<Retry>,
    labels: Labels,
    priority: Priority,
    start: Option<StartTime>,
}

/// When a delayed run starts.
#[derive(Debug, Clone, Copy)]
enum StartTime {
    /// Counted from the submit.
    After(Duration),
    At(SystemTime),
}

impl StartTime {
    fn resolve(self) -> Timestamp {
        match self {
            Self::After(delay) => Timestamp::now() + delay,
            Self::At(time) => time.into(),
        }
    }
}

impl Request {
    /// A run of an agent, a workflow or a team.
    pub fn new(target: impl Into<String>, input: impl Into<Value>) -> Self {
        Self {
            target: target.into(),
            input: Payload::new(input.into()),
            id: None,
            session: None,
            trace: None,
            retry: None,
            labels: Labels::new(),
            priority: Priority::Normal,
            start: None,
        }
    }

    /// Names the run, which makes the request safe to repeat: a second one joins the first, which keeps its own
    /// labels, priority and start time.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Makes the run part of a conversation that spans runs.
    pub fn session(self, session: impl Into<String>) -> Self {
        Self { session: Some(session.into()), ..self }
    }

    /// Adds a label, by which the run can be found. Its nested runs have the label too.
    pub fn label(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(name.into(), value.into());
        self
    }

    /// Says how urgent the run is.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Starts the run once this much time has passed since its submit. Until then it is pending, and can be cancelled.
    pub fn after(self, delay: Duration) -> Self {
        Self { start: Some(StartTime::After(delay)), ..self }
    }

    /// Starts the run at this time, or at once if the time has passed.
    pub fn at(self, time: SystemTime) -> Self {
        Self { start: Some(StartTime::At(time)), ..self }
    }

    /// Puts the run's trace under a W3C `traceparent`. As that standard asks, an invalid one is ignored.
    pub fn traceparent(self, traceparent: &str) -> Self {
        Self { trace: TraceParent::parse(traceparent), ..self }
    }

    /// Drops the parsed input and keeps only its text, which may take a twentieth of the memory.
    #[cfg(feature = "cli")]
    pub(crate) fn compact(self) -> Self {
        self.input.release();
        self
    }

    #[cfg(feature = "cli")]
    pub(crate) fn target(&self) -> &str {
        &self.target
    }

    /// Makes every check that needs no broker. Returns the contract version of the input.
    pub(crate) fn check(&self, system: &System) -> Result<Option<ContractId>> {
        self.check_with_key(system).map(|(contract, _)| contract)
    }

    /// Also returns the run's key, if its target has `per_key`.
    fn check_with_key(&self, system: &System) -> Result<(Option<ContractId>, Option<Key>)> {
        system.target(&self.target)?;
        if let Some(id) = &self.id {
            check_id("a run", id)?;
        }
        if let Some(session) = &self.session {
            check_id("a session", session)?;
        }
        check_labels(&self.labels).map_err(|why| Error::usage(why).help("correct the labels"))?;
        let contract = dry_run(system, &self.target, &self.input).map_err(|error| {
            let hint = if self.input.value().is_string() {
                "; text is sent as one JSON string, and --input takes an object"
            } else {
                ""
            };
            Error::usage_of(UsageKind::InvalidInput, format!("cannot run `{}`: {}", self.target, error.message))
                .help(format!("correct the input{hint}"))
        })?;
        let source = KeySource {
            input: &self.input,
            contract: contract.as_ref(),
            session: self.session.as_deref(),
            labels: &self.labels,
        };
        let key = system.key_of(&self.target, &source).map_err(|error| {
            let (cause, remedy) = error.message.rsplit_once("; ").unwrap_or((&error.message, ""));
            Error::usage_of(UsageKind::InvalidInput, cause).help(remedy)
        })?;
        Ok((contract, key))
    }
}

pub(crate) fn check_id(what: &str, id: &str) -> Result<()> {
    if (1..=Frame::MAX_ID).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::usage(format!("{id:?} cannot be the id of {what}"))
        .help(format!("use 1 to {} bytes of printable text", Frame::MAX_ID)))
}

/// Whether runs of a target must start in the order of their submits, so that whoever submits many must keep to theirs.
pub(crate) fn keeps_order(system: &System, target: &str) -> bool {
    system.per_key(target).is_some()
}

pub(super) fn conflict(run_id: &str) -> Error {
    Error::conflict(format!("run `{run_id}` exists already, with another target or input"))
        .help("give the new run another id")
}

/// Whether a watch receives the progress that agents report. Leaving it out costs the broker less.
#[derive(Clone, Copy)]
enum Progress {
    Include,
    Omit,
}

/// A request that the broker has stored.
struct Submitted {
    watch: Watch,
    /// The index record that lists the run as pending, or `None` if the request has joined an earlier one.
    record: Option<IndexRecord>,
}

impl Client {
    /// Checks a request and queues it. Once this returns, the run goes on until it ends or waits for a person,
    /// whichever processes crash.
    ///
    /// The [`Watch`] may be dropped; the run goes on.
    pub async fn submit(&self, request: Request) -> Result<Watch> {
        let Submitted { watch, record } = self.enqueue(request, Progress::Include).await?;
        self.index_as_pending(record).await;
        Ok(watch)
    }

    /// Starts a run, and waits until it has ended or waits for a person. This costs less than [`Self::submit`] followed
    /// by [`Watch::finish`].
    ///
    /// If the future is dropped, a run that is queued already goes on. If it is dropped within the first second, the
    /// run cannot be found by its id until a leader has taken it.
    pub async fn run(&self, request: Request) -> Result<Report> {
        let Submitted { mut watch, record } = self.enqueue(request, Progress::Omit).await?;
        // A leader nearly always takes and indexes the run before anybody looks for it, so the write is put off.
        if let Ok(report) = tokio::time::timeout(Duration::from_secs(1), watch.wait_for_report()).await {
            return report;
        }
        if !watch.has_begun() {
            self.index_as_pending(record).await;
        }
        watch.wait_for_report().await
    }

    /// As [`Self::run`], but indexes the run at once, so that it can be found even if the caller is interrupted.
    /// `stored` is called once the broker has the request.
    #[cfg(feature = "cli")]
    pub(crate) async fn run_indexed(&self, request: Request, stored: impl FnOnce()) -> Result<Report> {
        let Submitted { watch, record } = self.enqueue(request, Progress::Omit).await?;
        stored();
        self.index_as_pending(record).await;
        watch.finish().await
    }

    /// A failure is only logged. The run is accepted without this record, and is indexed when a leader takes it.
    async fn index_as_pending(&self, record: Option<IndexRecord>) {
        if let Some(record) = record
            && let Err(error) = self.bus.index().put(&record).await
        {
            tracing::warn!("the run is queued, but is not listed yet: {}", error.message());
        }
    }

    /// The future is boxed so that it is compiled in this crate, and not again in each caller's.
    fn enqueue(&self, request: Request, progress: Progress) -> BoxFuture<'_, Result<Submitted>> {
        Box::pin(self.check_and_send(request, progress))
    }

    async fn check_and_send(&self, request: Request, progress: Progress) -> Result<Submitted> {
        let (contract, key) = request.check_with_key(&self.project.system)?;
        let Request { target, input, id, session, trace, retry, labels, priority, start } = request;
        if !labels.is_empty() {
            self.require_leaders_of(EDITION_OF_SCHEDULING, "labels").await?;
        }
        if start.is_some() {
            self.require_leaders_of(EDITION_OF_SCHEDULING, "delayed starts").await?;
        }
        if !priority.is_normal() {
            self.require_leaders_of(EDITION_OF_SCHEDULING, "priorities").await?;
        }
        let run_id = id.clone().unwrap_or_else(new_id);
        // Only an id that the caller chose can be in use already. The digest shows whether that is the same request.
        let digest = id.is_some().then(|| request_digest(&target, &input));
        // From here on, only the input's text is needed.
        if input.size() > Payload::INLINE {
            input.release();
        }
        // A copy is sent, because a clone of the request may start another run, which must store the input again.
        let input = input.unstored_copy();
        if let Some(expected) = &digest {
            self.bus.provisioning().wait_until_done(BROKER_TIMEOUT).await?;
            match Box::pin(self.try_find(&run_id)).await? {
                None | Some((_, Found::Refused(_))) => {}
                Some((log, found)) => {
                    if let Found::Pending(earlier) = &found {
                        let _held = self.bus.hold_in_memory(&run_id, "the input", [earlier.input.clone()]).await?;
                        if request_digest(&earlier.target, &earlier.input) != *expected {
                            return Err(conflict(&run_id));
                        }
                    }
                    let watch = Box::pin(Watch::new(self, &run_id, log, found.started(), digest)).await?;
                    return Ok(Submitted { watch, record: None });
                }
            }
        }
        let address = Address { session, ..Address::of_run(&run_id, &run_id) };
        let listener = match progress {
            Progress::Include => self.bus.live().watch_run(&address).await?,
            Progress::Omit => self.bus.live().watch_log(&address).await?,
        };
        let mut watch = Watch::before_submit(self, &run_id, Log::new(&self.bus, &run_id, &run_id, 0), listener, digest);
        let task = TaskBody {
            input,
            contract,
            target: Some(target),
            retry,
            labels,
            priority,
            start_at: start.map(StartTime::resolve),
            ..TaskBody::default()
        };
        let record = IndexRecord::pending(&address, &task, Timestamp::now(), 0);
        let trace = trace.map(|trace| trace.to_string());
        let lane = Lane::runs(0).with_priority(priority);
        // A delayed run joins the queue of its key when it is due.
        let message = match key.filter(|_| start.is_none()) {
            Some(key) => Box::pin(self.send_with_ticket(&key, &lane, &address, task, trace.as_deref())).await?,
            None => self.send(&lane, &address, Body::Task(Box::new(task)), trace.as_deref()).await?,
        };
        watch.message = Some(message);
        Ok(Submitted { watch, record: Some(IndexRecord { message: Some(message), ..record }) })
    }

    /// Starts a new run from one that has ended, reusing its finished steps and items. With `from`, that step runs
    /// again, and so do all the steps that depend on it.
    pub async fn retry(&self, run_id: &str, from: Option<&str>) -> Result<Watch> {
        let (_, earlier) = self.find(run_id).await?;
        self.submit(self.retry_request(run_id, earlier, from).await?).await
    }

    /// As [`Self::retry`], with an id for the new run. Returns whether that run was there already.
    pub(super) async fn retry_as(&self, run_id: &str, from: Option<&str>, id: &str) -> Result<bool> {
        // The retry may have had its effects, so a second one is not made unasked.
        if Log::find_tombstone(&self.bus, id, id).await?.is_some() {
            return Err(Error::conflict(format!("its retry `{id}` has ended, and was forgotten"))
                .help("to run it once more, give its id to `muster runs retry`"));
        }
        let (_, earlier) = self.find(run_id).await?;
        let request = self.retry_request(run_id, earlier, from).await?.id(id);
        let Submitted { record, .. } = self.enqueue(request, Progress::Omit).await?;
        let has_joined = record.is_none();
        self.index_as_pending(record).await;
        Ok(has_joined)
    }

    /// The request for a retry of a run, to which the caller may add an id.
    pub(crate) async fn retry_request(&self, run_id: &str, found: Found, from: Option<&str>) -> Result<Request> {
        if let Found::Refused(_) = found {
            return Err(Error::conflict(format!("run `{run_id}` never began, and its input is not kept"))
                .help("submit it again"));
        }
        let run = found.started();
        if run.as_ref().is_some_and(|run| run.start.replay.is_some()) {
            return Err(Error::conflict(format!(
                "run `{run_id}` is a part of a replay, and a retry would do it in earnest"
            ))
            .help("use `muster replay` again"));
        }
        if run.as_ref().is_some_and(|run| run.finished.is_none() && run.is_ending()) {
            return Err(Error::conflict(format!(
                "run `{run_id}` has not ended: it is still stopping its steps, or undoing them"
            ))
            .help("wait until the undo has ended, and settle any escalation of it"));
        }
        let Some(run) = run.filter(|run| run.finished.is_some()) else {
            return Err(Error::conflict(format!("run `{run_id}` has not ended"))
                .help("settle what it waits for, or cancel it first"));
        };
        let start = &run.start;
        let steps = self.project.system.plan(&start.target)?.workflow(&start.target).steps;
        if let Some(from) = from.filter(|from| steps.iter().all(|step| step.id != *from)) {
            let remedy = suggest(from, steps.iter().map(|step| &step.id));
            return Err(
                Error::not_found(format!("`{}` has no step `{from}` in the manifest", start.target)).help(remedy)
            );
        }
        let retry = Some(Retry { run_id: run_id.to_owned(), from: from.map(str::to_owned), undone: false });
        self.bus.blobs().load(&start.root_id, vec![&start.input]).await?;
        let input = start.input.unstored_copy();
        Ok(Request {
            session: start.session.clone(),
            retry,
            input,
            labels: start.labels.clone(),
            priority: start.priority,
            ..Request::new(&start.target, Value::Null)
        })
    }
}
