//! Asking for a run.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::Value;

use super::{Client, Found, PATIENCE, Watch};
use crate::bus::{IndexRecord, Log};
use crate::contract::Lane;
use crate::error::{Error, Result, UsageKind};
use crate::protocol::{Address, Body, ContractId, Frame, Payload, Retry, TaskBody, Timestamp, new_id};
use crate::run::{Report, dry_run, request_digest};
use crate::spec::System;
use crate::telemetry::TraceParent;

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
        }
    }

    /// Names the run, which makes the request safe to repeat: a second one joins the first.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Makes the run part of a conversation that spans runs.
    pub fn session(self, session: impl Into<String>) -> Self {
        Self { session: Some(session.into()), ..self }
    }

    /// Puts the run's trace under a W3C `traceparent`. As that standard asks, an invalid one is ignored.
    pub fn traceparent(self, traceparent: &str) -> Self {
        Self { trace: TraceParent::parse(traceparent), ..self }
    }

    /// Keeps only the text of the input, which may take a twentieth of the memory, until the request is submitted.
    #[cfg(feature = "cli")]
    pub(crate) fn compact(self) -> Self {
        self.input.release();
        self
    }

    /// Everything that can be known to be wrong without a broker. Returns the contract version of the input.
    pub(crate) fn check(&self, system: &System) -> Result<Option<ContractId>> {
        system.target(&self.target)?;
        self.id.as_deref().map_or(Ok(()), |id| check_id("a run", id))?;
        self.session.as_deref().map_or(Ok(()), |id| check_id("a session", id))?;
        dry_run(system, &self.target, &self.input).map_err(|fault| {
            let hint = if self.input.value().is_string() {
                "; text is sent as one JSON string, and --input takes an object"
            } else {
                ""
            };
            Error::usage_of(UsageKind::InvalidInput, format!("cannot run `{}`: {}", self.target, fault.message))
                .help(format!("correct the input{hint}"))
        })
    }
}

pub(crate) fn check_id(what: &str, id: &str) -> Result<()> {
    if (1..=Frame::MAX_ID).contains(&id.len()) && !id.contains(char::is_control) {
        return Ok(());
    }
    Err(Error::usage(format!("{id:?} cannot be the id of {what}"))
        .help(format!("use 1 to {} bytes of printable text", Frame::MAX_ID)))
}

pub(super) fn conflict(run_id: &str) -> Error {
    Error::conflict(format!("run `{run_id}` exists already, with another target or input"))
        .help("give the new run another id")
}

impl Client {
    /// Checks a request and queues it. Once this returns, the run ends or waits for a person, whatever crashes.
    ///
    /// The [`Watch`] may be dropped; the run goes on.
    pub async fn submit(&self, request: Request) -> Result<Watch> {
        let (watch, pending) = self.queue(request, true).await?;
        self.list_pending(pending).await;
        Ok(watch)
    }

    /// Makes a run, and waits until it has ended or waits for a person. It costs less than [`Self::submit`] and
    /// [`Watch::finish`]. If the future is dropped, a run that is queued goes on; if that is in its first second, the
    /// run can be found only once a leader has taken it.
    pub async fn run(&self, request: Request) -> Result<Report> {
        let (mut watch, pending) = self.queue(request, false).await?;
        // Nearly every run is taken, and listed by its leader, before anybody could look for it.
        if let Ok(report) = tokio::time::timeout(Duration::from_secs(1), watch.conclude()).await {
            return report;
        }
        self.list_pending(pending.filter(|_| !watch.has_begun())).await;
        watch.conclude().await
    }

    /// As [`Self::run`], for a caller that may be interrupted and must leave every run where it can be found.
    #[cfg(feature = "cli")]
    pub(crate) async fn run_listed(&self, request: Request) -> Result<Report> {
        let (watch, pending) = self.queue(request, false).await?;
        self.list_pending(pending).await;
        watch.finish().await
    }

    /// The run is accepted either way. Without this record it is only unseen until a leader takes it.
    async fn list_pending(&self, listing: Option<IndexRecord>) {
        if let Some(listing) = listing
            && let Err(error) = self.bus.index().put(&listing).await
        {
            tracing::warn!("the run is queued, but is not listed yet: {}", error.message());
        }
    }

    /// Returns the record that lists the run as pending, unless the request has joined an earlier one. Boxed, so that
    /// it is compiled here and not in the caller's crate.
    fn queue(&self, request: Request, with_progress: bool) -> BoxFuture<'_, Result<(Watch, Option<IndexRecord>)>> {
        Box::pin(self.check_and_send(request, with_progress))
    }

    async fn check_and_send(&self, request: Request, with_progress: bool) -> Result<(Watch, Option<IndexRecord>)> {
        let contract = request.check(&self.project.system)?;
        let Request { target, input, id, session, trace, retry } = request;
        let (run_id, digest) =
            (id.clone().unwrap_or_else(new_id), id.as_ref().map(|_| request_digest(&target, &input)));
        // From here on only its text is needed. A copy is sent, since a clone of the request may make another run.
        if input.size() > Payload::INLINE {
            input.release();
        }
        let input = input.unstored_copy();
        if let Some(asked) = &digest {
            self.bus.provisioning().wait_until_done(PATIENCE).await?;
            match Box::pin(self.try_find(&run_id)).await? {
                None | Some((_, Found::Refused(_))) => {}
                Some((log, found)) => {
                    if let Found::Pending(known) = &found {
                        let _held = self.bus.hold(&run_id, "the input", [known.input.clone()]).await?;
                        if request_digest(&known.target, &known.input) != *asked {
                            return Err(conflict(&run_id));
                        }
                    }
                    return Ok((Box::pin(Watch::new(self, &run_id, log, found.started(), digest)).await?, None));
                }
            }
        }
        let address = Address { session, ..Address::of_run(&run_id, &run_id) };
        let listener = if with_progress {
            self.bus.live().watch_run(&address).await?
        } else {
            self.bus.live().watch_log(&address).await?
        };
        let mut watch = Watch::before_submit(self, &run_id, Log::new(&self.bus, &run_id, &run_id, 0), listener, digest);
        let task = TaskBody { input, contract, target: Some(target.clone()), retry, ..TaskBody::default() };
        let trace = trace.map(|trace| trace.to_string());
        let message = self.send(&Lane::runs(0), &address, Body::Task(Box::new(task)), trace.as_deref()).await?;
        watch.message = Some(message);
        Ok((watch, Some(IndexRecord::pending(&run_id, &run_id, &target, Timestamp::now(), message))))
    }

    /// Makes a new run of a finished one that reuses its finished steps and items. With `from`, that step and all
    /// that follow from it run again.
    pub async fn retry(&self, run_id: &str, from: Option<&str>) -> Result<Watch> {
        let found = self.find(run_id).await?.1;
        if let Found::Refused(_) = found {
            return Err(Error::conflict(format!("run `{run_id}` never began, and its input is not kept"))
                .help("submit it again"));
        }
        let Some(run) = found.started().filter(|run| run.finished.is_some()) else {
            return Err(Error::conflict(format!("run `{run_id}` has not ended"))
                .help("settle what it waits for, or cancel it first"));
        };
        let start = &run.start;
        let steps = self.project.system.plan(&start.target)?.workflow(&start.target).steps;
        if let Some(from) = from.filter(|from| steps.iter().all(|step| step.id != *from)) {
            let remedy = crate::text::suggest(from, steps.iter().map(|step| &step.id));
            return Err(Error::not_found(format!("`{}` has no step `{from}`", start.target)).help(remedy));
        }
        let retry = Some(Retry { run_id: run_id.to_owned(), from: from.map(str::to_owned) });
        self.bus.blobs().load(&start.root_id, vec![&start.input]).await?;
        let input = start.input.unstored_copy();
        self.submit(Request {
            session: start.session.clone(),
            retry,
            input,
            ..Request::new(&start.target, Value::Null)
        })
        .await
    }
}
