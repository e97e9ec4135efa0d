//! Submitting, watching and inspecting runs.

mod answer;
#[cfg(feature = "cli")]
mod deploy_check;
#[cfg(feature = "cli")]
pub(crate) mod fleet;
#[cfg(feature = "cli")]
pub(crate) mod listing;
mod mail;
mod pending;
mod request;
#[cfg(feature = "cli")]
pub(crate) mod usage;
pub(crate) mod waits;
mod watch;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use answer::Answer;
pub use mail::MessageReport;
pub use request::Request;
pub(crate) use request::check_id;
pub use watch::{Update, Watch};

use crate::bus::{Bus, ConnectMode, Log};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::manifest::{Project, Reader};
use crate::protocol::{Address, Body, Cancel, LEADER, OPERATOR, Place};
use crate::run::{Report, Run, RunStatus};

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
    /// When the leaders were last seen to trust this client's key.
    trusted_at: Arc<Mutex<Option<tokio::time::Instant>>>,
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
        Ok(Self {
            bus: Bus::connect(&project, identity, url, ConnectMode::GiveUp).await?,
            project,
            trusted_at: Arc::default(),
        })
    }

    /// For a server, which may start before its broker.
    pub(crate) async fn open_patiently(project: Arc<Project>, url: Option<&str>) -> Result<Self> {
        Ok(Self {
            bus: Bus::connect(&project, OPERATOR, url, ConnectMode::Wait).await?,
            project,
            trusted_at: Arc::default(),
        })
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.bus.link().up
    }

    /// Waits until a leader has created the streams.
    pub(crate) async fn await_ready(&self, patience: Duration) -> Result<()> {
        self.bus.provisioning().wait_until_done(patience).await
    }

    /// Everything that is known about a run now.
    pub async fn report(&self, run_id: &str) -> Result<Report> {
        self.with_report(run_id, |report| report).await
    }

    /// A report can be large, and counts against the budget of memory until `use_it` returns.
    pub(crate) async fn with_report<T>(&self, run_id: &str, use_it: impl FnOnce(Report) -> T) -> Result<T> {
        match self.find(run_id).await? {
            (_, Found::Started(run)) => self.with_report_of(&run, use_it).await,
            (log, Found::Pending(pending)) => {
                let _held = self.bus.hold(log.root(), "the run's input", [pending.input.clone()]).await?;
                let mut report = Report::pending(run_id, &pending.target, pending.input.to_value(), pending.stored_at);
                if pending.is_queued {
                    report.summary = "pending: it waits for its turn".to_owned();
                }
                Ok(use_it(report))
            }
            (_, Found::Refused(report)) => Ok(use_it(*report)),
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
            (_, Found::Refused(_)) => Ok(()),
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
            Error::not_found(format!("there is no run `{run_id}`"))
                .help("`muster runs list` shows the runs that are kept")
        };
        if check_id("a run", run_id).is_err() || !self.bus.provisioning().is_done().await? {
            return Err(unknown());
        }
        self.try_find(run_id).await?.ok_or_else(unknown)
    }

    /// A run's report, with the waits of the runs inside it.
    pub(crate) async fn with_report_of<T>(&self, run: &Run, use_it: impl FnOnce(Report) -> T) -> Result<T> {
        let waits = self.waits_within(run, Place::default()).await?;
        let payloads = run.report_payloads().into_iter().chain(waits.iter().map(|wait| wait.payload().clone()));
        let _held = self.bus.hold(&run.start.root_id, "the run's report", payloads.collect::<Vec<_>>()).await?;
        let mut report = run.report_with(&waits);
        // A leader is about to wake it: a nested run has had its answer, or a deadline has passed.
        if report.status == RunStatus::Waiting && report.waiting.is_empty() {
            report.summary = report.summary.replacen("waiting", "running", 1);
            report.status = RunStatus::Running;
        }
        Ok(use_it(report))
    }

    /// The target of a run, which as a rule takes no look at its log.
    #[cfg(feature = "cli")]
    pub(crate) async fn target_of(&self, root: &str) -> Result<String> {
        match self.bus.index().get(root, root).await? {
            Some(listing) => Ok(listing.target),
            None => self.with_report(root, |report| report.target).await,
        }
    }

    /// Stores a frame in the leader's inbox. It rides out a short outage; a full inbox refuses at once.
    async fn send(&self, lane: &Lane, address: &Address, body: Body, trace: Option<&str>) -> Result<u64> {
        self.check_trust().await?;
        let (deadline, once) = (tokio::time::Instant::now() + PATIENCE, crate::protocol::new_id());
        loop {
            let restored = self.bus.restored();
            let sent = tokio::select! {
                biased;
                sent = self.bus.inboxes().send(LEADER, lane, address, body.clone(), trace, Some(&once)) => sent,
                // No answer will come to what was sent before, and waiting for one would use up all the patience.
                () = restored => Err(Error::broker("the connection was lost before the broker confirmed the request")
                    .help("it may have been stored; `muster runs list` shows the runs")),
            };
            match sent {
                Err(error)
                    if error.kind() == crate::error::ErrorKind::Broker && tokio::time::Instant::now() < deadline =>
                {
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
    Pending(pending::Pending),
    /// It is listed, but its request has left the inbox and begun nothing.
    Refused(Box<Report>),
    Started(Box<Run>),
}

impl Found {
    pub fn started(self) -> Option<Run> {
        match self {
            Self::Started(run) => Some(*run),
            Self::Pending(_) | Self::Refused(_) => None,
        }
    }
}
