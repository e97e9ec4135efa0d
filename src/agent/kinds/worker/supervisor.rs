//! Starts the worker, serves its jobs, and restarts it whenever it dies.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::connection::Connection;
use super::isolation::Dispatcher;
use super::process::WorkerProcess;
use crate::agent::host::job::{Handler, Handlers, STOP_GRACE};
use crate::agent::host::serve::{HandlerStatus, serve_with_status};
use crate::agent::host::startup::{check_types, description_of, version_of};
use crate::error::Result;
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env};
use crate::pause::Pause;
use crate::replica::{Signals, probes};
use crate::text::printable;

const MIN_RESTART_PAUSE: Duration = Duration::from_millis(50);
const MAX_RESTART_PAUSE: Duration = Duration::from_secs(5);
/// After this many failed restarts in a row the host exits, so that its own supervisor shows the failure.
const MAX_FAILED_STARTS: u32 = 5;

struct Supervisor {
    project: Arc<Project>,
    name: String,
    command: UserCommand,
}

struct Started {
    worker: WorkerProcess,
    takes_messages: bool,
    version: String,
    description: Option<String>,
}

pub(crate) async fn serve(project: Arc<Project>, name: &str, command: UserCommand) -> Result<()> {
    let supervisor = Supervisor { project: project.clone(), name: name.to_owned(), command };
    let mut signals = Signals::listen()?;
    // The worker may take minutes to load, and the health probes must be answered during that time.
    probes::listen().await?;
    let Started { worker, takes_messages, version, description } = tokio::select! {
        started = supervisor.start() => started?,
        () = signals.next() => return Ok(()),
    };
    let (current, connection) = watch::channel(Some(worker.connection.clone()));
    let is_debugged = env::var(env::DEBUGGER_VARIABLE).is_some();
    // A breakpoint in an async handler stops the event loop, which then answers no cancel.
    let cancel_timeout = if is_debugged { Duration::MAX } else { project.system.limits.drain.0.max(STOP_GRACE) };
    let dispatcher = Dispatcher::new(connection, cancel_timeout);
    let timeout = project.system.agent(name)?.timeout.0;
    let handler = |kind| {
        let handler = dispatcher.handler(kind);
        if is_debugged { without_timeout(handler, timeout) } else { handler }
    };
    let handlers = Handlers { task: handler("task"), message: takes_messages.then(|| handler("message")) };
    let status = watch::Sender::new(HandlerStatus { version, description, problem: None });
    let done = CancellationToken::new();
    let serving = async {
        let _done = done.drop_guard_ref();
        serve_with_status(project, name, handlers, status.subscribe()).await
    };
    tokio::try_join!(serving, supervisor.supervise(worker, &current, &status, &done)).map(drop)
}

/// Pauses the timeout of each job, here and at the leader, so that a person may sit at a breakpoint. The pause begins
/// only when it is needed, because a paused handler of a message lets the next message in.
fn without_timeout(handler: Handler, timeout: Duration) -> Handler {
    Box::new(move |job| {
        let activity = job.activity.clone();
        let work = handler(job);
        Box::pin(async move {
            let paused = async {
                sleep(timeout / 2).await;
                let _pause = Pause::new(&activity.waiting);
                std::future::pending().await
            };
            tokio::select! {
                outcome = work => outcome,
                never = paused => never,
            }
        })
    })
}

impl Supervisor {
    async fn start(&self) -> Result<Started> {
        let system = &self.project.system;
        let (worker, ready) = WorkerProcess::start(&self.command, &system.limits).await?;
        let [accepts, produces] = [ready.accepts, ready.produces].map(|schema| schema.unwrap_or_else(|| json!({})));
        check_types(system, &self.name, accepts, produces)?;
        let version = version_of(system, &self.name, ready.version.as_ref().and_then(Value::as_str))?;
        let description = description_of(system, &self.name, ready.description.as_ref().and_then(Value::as_str));
        Ok(Started { worker, takes_messages: ready.messages, version, description })
    }

    /// Restarts the worker whenever it dies, until the host is `done`.
    async fn supervise(
        &self,
        mut worker: WorkerProcess,
        current: &watch::Sender<Option<Arc<Connection>>>,
        status: &watch::Sender<HandlerStatus>,
        done: &CancellationToken,
    ) -> Result<()> {
        let mut pause = MIN_RESTART_PAUSE;
        loop {
            let connection = worker.connection.clone();
            let started_at = Instant::now();
            done.run_until_cancelled(worker.await_failure()).await;
            current.send_replace(None);
            let exit_report = worker.stop().await;
            connection.close(exit_report.clone());
            if done.is_cancelled() {
                return Ok(());
            }
            tracing::warn!("starting the worker again: {}", printable(exit_report.lines().next().unwrap_or_default()));
            if connection.has_finished_a_job() || started_at.elapsed() > MAX_RESTART_PAUSE {
                pause = MIN_RESTART_PAUSE;
            }
            // Tasks wait for the restart with their timeouts paused. If it takes longer than a lease, the replica is
            // suspended, so that they go to another replica.
            let suspend_if_slow = async {
                sleep(self.project.system.limits.lease.0).await;
                let how = exit_report.lines().next().unwrap_or_default();
                let problem = format!("its worker has not said `ready` since {how}");
                status.send_modify(|status| status.problem = Some(problem));
                std::future::pending().await
            };
            let restarted = tokio::select! {
                restarted = self.restart(&mut pause) => restarted?,
                () = done.cancelled() => return Ok(()),
                never = suspend_if_slow => never,
            };
            worker = restarted.worker;
            status.send_replace(HandlerStatus {
                version: restarted.version,
                description: restarted.description,
                problem: None,
            });
            current.send_replace(Some(worker.connection.clone()));
        }
    }

    async fn restart(&self, pause: &mut Duration) -> Result<Started> {
        let mut failures = 0;
        loop {
            sleep(*pause).await;
            *pause = (*pause * 2).min(MAX_RESTART_PAUSE);
            failures += 1;
            match self.start().await {
                Ok(started) => return Ok(started),
                Err(error) if failures == MAX_FAILED_STARTS => return Err(error),
                Err(error) => tracing::warn!("{}", printable(error.message().lines().next().unwrap_or_default())),
            }
        }
    }
}
