//! Submitting, watching and inspecting runs.

mod answer;
#[cfg(feature = "cli")]
pub(crate) mod fleet;
#[cfg(feature = "cli")]
mod gate;
#[cfg(feature = "cli")]
pub(crate) mod listing;
mod mail;
mod request;
#[cfg(feature = "cli")]
pub(crate) mod usage;
mod watch;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use answer::Answer;
pub use mail::MessageReport;
pub use request::Request;
pub(crate) use request::check_id;
pub use watch::{Update, Watch};

use crate::bus::{Bus, Log, Patience};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::manifest::{Project, Reader};
use crate::protocol::{Address, Body, Cancel, LEADER, OPERATOR, Timestamp};
use crate::run::{Report, Run, RunStatus, Waiting};

/// Starts runs and looks at them, as the identity `operator`. Clones share one connection.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> Result<(), muster::Error> {
/// let client = muster::Client::connect().await?;
/// let report = client.run(muster::Request::new("brief", "What is a lease?")).await?;
/// println!("{}: {}", report.status, report.output);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Client {
    pub(crate) bus: Bus,
    pub(crate) project: Arc<Project>,
}

impl Client {
    /// Finds the manifest and the broker as an agent does: through `MUSTER_MANIFEST` and `NATS_URL`, else the
    /// project around the current folder and its `muster dev`.
    pub async fn connect() -> Result<Self> {
        Self::open(Arc::new(Project::find_for(Reader::Client, None)?), OPERATOR, None).await
    }

    /// Connects to the system of one manifest on one broker.
    pub async fn connect_to(manifest: impl AsRef<Path>, url: &str) -> Result<Self> {
        Self::open(Arc::new(Project::find_for(Reader::Client, Some(manifest.as_ref()))?), OPERATOR, Some(url)).await
    }

    pub(crate) async fn open(project: Arc<Project>, identity: &str, url: Option<&str>) -> Result<Self> {
        Ok(Self { bus: Bus::connect(&project, identity, url, Patience::GiveUp).await?, project })
    }

    /// For a server, which may start before its broker.
    pub(crate) async fn open_patiently(project: Arc<Project>, url: Option<&str>) -> Result<Self> {
        Ok(Self { bus: Bus::connect(&project, OPERATOR, url, Patience::Wait).await?, project })
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.bus.link().up
    }

    /// Waits until a leader has created the streams.
    pub(crate) async fn await_ready(&self, patience: Duration) -> Result<()> {
        self.bus.await_provisioned(patience).await
    }

    /// Everything that is known about a run now.
    pub async fn report(&self, run_id: &str) -> Result<Report> {
        match self.find(run_id).await? {
            (_, Found::Started(run)) => self.report_of(&run).await,
            (_, Found::Pending(report)) => Ok(*report),
        }
    }

    /// Follows a run from its start, however far it has come.
    pub async fn watch(&self, run_id: &str) -> Result<Watch> {
        let (log, found) = self.find(run_id).await?;
        Watch::new(self, run_id, log, found.started(), None).await
    }

    /// Asks for a run to be cancelled, and returns once that request is stored. A run that has ended stays as it is.
    pub async fn cancel(&self, run_id: &str, reason: &str) -> Result<()> {
        match self.find(run_id).await? {
            (_, Found::Started(run)) if run.finished.is_some() => Ok(()),
            (log, _) => {
                let cancel = Cancel { reason: crate::text::clip(reason, 4000), timed_out: false };
                self.send(&Lane::control(), &Address::of_run(log.root(), run_id), Body::Cancel(cancel), None)
                    .await
                    .map(drop)
            }
        }
    }

    pub(crate) async fn find(&self, run_id: &str) -> Result<(Log, Found)> {
        let unknown = || {
            Error::usage(format!("there is no run `{run_id}`")).help("`muster runs list` shows the runs that are kept")
        };
        if check_id("a run", run_id).is_err() || !self.bus.is_provisioned().await? {
            return Err(unknown());
        }
        self.try_find(run_id).await?.ok_or_else(unknown)
    }

    async fn try_find(&self, run_id: &str) -> Result<Option<(Log, Found)>> {
        // Read before the log: a TASK that is gone by now has left a log behind.
        let message = self.bus.listing(run_id, run_id).await?.and_then(|listing| listing.message);
        let queued = match message {
            Some(message) => self.bus.queued(message).await?,
            None => None,
        };
        let (log, run) = Log::find(&self.bus, run_id).await?;
        if let Some(run) = run {
            return Ok(Some((log, Found::Started(Box::new(run)))));
        }
        let Some((stored, Ok(frame))) = queued.map(|queued| (queued.raw.time, queued.frame)) else { return Ok(None) };
        let (Body::Task(task), Ok(())) = (&frame.body, self.bus.unpack(&frame).await?) else { return Ok(None) };
        let report =
            Report::pending(run_id, task.target.as_deref().unwrap_or_default(), task.input.value().clone(), stored);
        Ok((frame.address.task == run_id).then(|| (log, Found::Pending(Box::new(report)))))
    }

    /// A run's report, with the waits of the runs inside it.
    pub(crate) async fn report_of(&self, run: &Run) -> Result<Report> {
        let mut report = run.report();
        report.waiting = self.waits_of(run).await?;
        // A leader is about to wake it: a nested run has had its answer, or a deadline has passed.
        if report.status == RunStatus::Waiting && report.waiting.is_empty() {
            report.summary = report.summary.replacen("waiting", "running", 1);
            report.status = RunStatus::Running;
        }
        Ok(report)
    }

    /// Past its deadline a run waits for nobody, even if no leader has been there to end it.
    pub(crate) async fn waits_of(&self, run: &Run) -> Result<Vec<Waiting>> {
        let in_time = |run: &Run| run.deadline().is_none_or(|deadline| Timestamp::now() < deadline);
        if !in_time(run) {
            return Ok(Vec::new());
        }
        let mut waits = run.open_waits();
        let mut nested = run.nested_runs();
        nested.reverse();
        while let Some((step, item, run_id)) = nested.pop() {
            let Some(inner) = Box::pin(Log::read(&self.bus, &run.start.root_id, &run_id)).await?.1.filter(in_time)
            else {
                continue;
            };
            let path = |inner: Option<String>| inner.map_or_else(|| step.clone(), |inner| format!("{step}/{inner}"));
            let adopt =
                |wait: Waiting| Waiting { step: Some(path(wait.step.clone())), item: item.or(wait.item), ..wait };
            waits.extend(inner.open_waits().into_iter().map(adopt));
            nested.extend(
                inner.nested_runs().into_iter().rev().map(|(inner, at, id)| (path(Some(inner)), item.or(at), id)),
            );
        }
        Ok(waits)
    }

    /// Stores a frame in the leader's inbox. It rides out a short outage; a full inbox refuses at once.
    async fn send(&self, lane: &Lane, address: &Address, body: Body, trace: Option<&str>) -> Result<u64> {
        let (deadline, once) = (tokio::time::Instant::now() + PATIENCE, crate::protocol::new_id());
        loop {
            match self.bus.send(LEADER, lane, address, body.clone(), trace, Some(&once)).await {
                Err(error) if error.kind() == crate::ErrorKind::Broker && tokio::time::Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                settled => return settled,
            }
        }
    }
}

/// How long a client waits for a broker that is restarting, or a leader that has yet to create the streams.
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) enum Found {
    Pending(Box<Report>),
    Started(Box<Run>),
}

impl Found {
    pub fn started(self) -> Option<Run> {
        match self {
            Self::Started(run) => Some(*run),
            Self::Pending(_) => None,
        }
    }
}
