//! Submitting, watching and inspecting runs. The library's users, the commands and the HTTP server all do so through
//! [`Client`], and each file here adds the methods for one topic.
//!
//! | Files | Are for |
//! |---|---|
//! | `request`, `answer`, `signal`, `send` | asking for a run, answering a wait, signalling a run, and sending each |
//! | `find`, `watch`, `text` | finding a run by its id, and following it and its streamed text |
//! | `logs` | what the tasks of a run have printed, and their tracebacks |
//! | `forget` | erasing runs and sessions |
//! | `listing`, `waits`, `mail` | the lists of runs, dead letters, waits, messages and memories |
//! | `outline`, `conversation`, `overview` | what the page shows: the parts of a run, conversations, keys and charts |
//! | `recorded`, `replay` | holding recorded payloads against a contract, and giving recorded inputs to an agent |
//! | `schedules` | listing, pausing and resuming schedules, and running one by hand |
//! | `bulk`, `arguments` | cancelling and retrying by filter, and reading the labels and times that people write |
//! | `fleet`, `usage`, `deploy_check` | replicas and inboxes, the use of contracts, and `muster check --live` |
//!
//! A new query goes into the file of its topic, and reads the broker through a handle of the bus. It should ask
//! `provisioning().is_done()` first, since the streams do not exist until a leader has run. If it needs a new subject
//! or request, allow that for the operator in `bus/nats/permissions.rs`.

mod answer;
#[cfg(feature = "cli")]
pub(crate) mod arguments;
mod bulk;
#[cfg(feature = "cli")]
pub(crate) mod conversation;
#[cfg(feature = "cli")]
mod deploy_check;
mod find;
#[cfg(feature = "cli")]
pub(crate) mod fleet;
mod forget;
mod keys;
pub(crate) mod listing;
mod logs;
mod mail;
#[cfg(feature = "cli")]
pub(crate) mod outline;
#[cfg(feature = "cli")]
pub(crate) mod overview;
#[cfg(feature = "cli")]
pub(crate) mod recorded;
#[cfg(feature = "cli")]
pub(crate) mod replay;
mod request;
#[cfg(feature = "cli")]
mod schedules;
mod send;
mod signal;
mod text;
#[cfg(feature = "cli")]
pub(crate) mod usage;
pub(crate) mod waits;
mod watch;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use answer::Answer;
pub use bulk::{Bulk, BulkResult};
pub(crate) use find::Found;
pub use forget::{Forget, Forgotten, Kept};
pub use listing::{ListedRun, RunFilter, RunPage};
pub use logs::LogPage;
pub use mail::MessageReport;
pub use request::Request;
pub(crate) use request::{check_id, keeps_order};
#[cfg(feature = "cli")]
pub use schedules::{ScheduleReport, ScheduledRun, SkippedTimes};
use waits::Open;
pub use watch::{Update, Watch};

use crate::bus::{Bus, ConnectMode};
use crate::contract::Lane;
use crate::error::Result;
use crate::manifest::{Project, Reader};
use crate::protocol::{Address, Body, Cancel, OPERATOR, Place};
use crate::run::{OpenWait, Report, Run, RunStatus};
use crate::text::clip;

/// How long a client waits for a broker that is restarting, or for a leader that has yet to create the streams.
const BROKER_TIMEOUT: Duration = Duration::from_secs(10);

/// Starts runs and reads them, as the identity `operator`.
///
/// Make one client with [`connect`](Self::connect) or [`connect_to`](Self::connect_to), and clone it as needed. The
/// clones share one connection, which reconnects by itself if the broker restarts. To start a run, pass a [`Request`]
/// to [`run`](Self::run), which waits for the [`Report`], or to [`submit`](Self::submit), which returns a [`Watch`]
/// that gives updates as they happen. Both stop waiting when the run ends or needs a person. If it needs one, pass a
/// wait from [`Report::waiting`] to [`answer`](Self::answer), and follow the run again with [`watch`](Self::watch).
///
/// A submitted run does not depend on its client, so there is nothing to close, and dropping a client cancels nothing.
/// Any client can use a run's id to get its [`report`](Self::report), [`cancel`](Self::cancel) it, or
/// [`retry`](Self::retry) it once it has ended.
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
    /// When the leaders were last found to trust this client's key, or `None` if the last check failed or none was
    /// made.
    trusted_at: Arc<Mutex<Option<tokio::time::Instant>>>,
    /// An edition that no running leader was below, and when that was found.
    leaders_knew: Arc<Mutex<Option<(u32, tokio::time::Instant)>>>,
    last_listed: Arc<tokio::sync::Mutex<Option<send::ListedLeaders>>>,
    #[cfg(feature = "cli")]
    recent_runs: Arc<outline::RecentRuns>,
}

impl Client {
    /// Finds the manifest and the broker as an agent does, and connects. It uses `MUSTER_MANIFEST` and `NATS_URL` if
    /// they are set, and otherwise the project around the current folder and the broker of its `muster dev`.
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
            leaders_knew: Arc::default(),
            last_listed: Arc::default(),
            #[cfg(feature = "cli")]
            recent_runs: Arc::default(),
        })
    }

    /// Connects as the operator, and waits for as long as the broker is unreachable. A server may start before its
    /// broker.
    pub(crate) async fn open_waiting_for_broker(project: Arc<Project>, url: Option<&str>) -> Result<Self> {
        Ok(Self {
            bus: Bus::connect(&project, OPERATOR, url, ConnectMode::Wait).await?,
            project,
            trusted_at: Arc::default(),
            leaders_knew: Arc::default(),
            last_listed: Arc::default(),
            #[cfg(feature = "cli")]
            recent_runs: Arc::default(),
        })
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.bus.link().up
    }

    /// Waits until a leader has created the streams.
    pub(crate) async fn await_ready(&self, timeout: Duration) -> Result<()> {
        self.bus.provisioning().wait_until_done(timeout).await
    }

    /// Everything that is known about a run now.
    pub async fn report(&self, run_id: &str) -> Result<Report> {
        self.with_report(run_id, |report| report).await
    }

    /// Passes a run's report to `use_it`. A report can be large, so it counts against the memory budget until `use_it`
    /// returns.
    pub(crate) async fn with_report<T>(&self, run_id: &str, use_it: impl FnOnce(Report) -> T) -> Result<T> {
        match self.find(run_id).await? {
            (_, Found::Started(run)) => self.with_report_of(&run, use_it).await,
            (log, Found::Pending(pending)) => {
                let _held = self.bus.hold_in_memory(log.root(), "the run's input", [pending.input.clone()]).await?;
                let mut report = Report::pending(run_id, &pending.target, pending.input.to_value(), pending.stored_at);
                report.session_id = pending.session;
                report.labels = pending.labels;
                report.priority = pending.priority;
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
                let cancel = Cancel { reason: clip(reason, 4000), timed_out: false };
                self.send(&Lane::control(), &Address::of_run(log.root(), run_id), Body::Cancel(cancel), None).await?;
                Ok(())
            }
        }
    }

    /// As [`Self::with_report`], for a run that has been read already. The report includes the waits of its nested
    /// runs.
    pub(crate) async fn with_report_of<T>(&self, run: &Run, use_it: impl FnOnce(Report) -> T) -> Result<T> {
        let Open { waits, mut suspended } = self.open_within(run, Place::default()).await?;
        self.name_holders(&mut suspended).await?;
        let logs = self.logs_of_failures(run).await;
        let payloads = run.report_payloads().into_iter().chain(waits.iter().flat_map(OpenWait::payloads));
        let root = &run.start.root_id;
        let _held = match self.bus.hold_in_memory(root, "the run's report", payloads.collect::<Vec<_>>()).await {
            Ok(held) => held,
            Err(error) => return Err(self.unless_expired(root, error).await),
        };
        let mut report = Report { suspended, logs, ..run.report_with(&waits) };
        // If no wait is open, a nested run has had its answer or a deadline has passed, and a leader is about to wake
        // the run.
        if report.status == RunStatus::Waiting && report.waiting.is_empty() {
            report.summary = report.summary.replacen("waiting", "running", 1);
            report.status = RunStatus::Running;
        }
        Ok(use_it(report))
    }

    /// The target of a root run. The index usually has it, which saves reading the log.
    #[cfg(feature = "cli")]
    pub(crate) async fn target_of(&self, root: &str) -> Result<String> {
        match self.bus.index().get(root, root).await? {
            Some(record) => Ok(record.target),
            None => self.with_report(root, |report| report.target).await,
        }
    }
}
