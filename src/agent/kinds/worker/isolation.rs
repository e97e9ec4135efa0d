//! Decides which jobs share the worker, so that its death fails only the job that caused it.
//!
//! When the worker dies, each job that it held is run again, alone. A job fails only if the worker dies while that job
//! runs alone.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;

use super::connection::{Connection, Lost};
use crate::agent::host::isolation::IsolationLock;
use crate::agent::host::job::{Handler, Job, panic_error};
use crate::pause::Pause;
use crate::process::LastLines;
use crate::protocol::{Outcome, TaskError, Timestamp, code};
use crate::sync::lock;

/// The number of culprits to remember. A forgotten one is found again, at the cost of one more death of the worker.
const MAX_CULPRITS: usize = 1024;

/// Gives jobs to whichever worker process is running. It lives as long as the host, across restarts of the worker.
pub(super) struct Dispatcher {
    /// `None` while the worker is being restarted.
    connection: watch::Receiver<Option<Arc<Connection>>>,
    isolation: IsolationLock,
    /// The ids of the tasks that were running alone when a worker died. Their next attempts run alone from the start.
    culprits: Mutex<VecDeque<String>>,
    cancel_timeout: Duration,
}

impl Dispatcher {
    /// `cancel_timeout` is how long a worker may take to answer a cancel.
    pub fn new(connection: watch::Receiver<Option<Arc<Connection>>>, cancel_timeout: Duration) -> Arc<Self> {
        Arc::new(Self { connection, isolation: IsolationLock::default(), culprits: Mutex::default(), cancel_timeout })
    }

    /// `kind` is `task` or `message`.
    pub fn handler(self: &Arc<Self>, kind: &'static str) -> Handler {
        let dispatcher = self.clone();
        Box::new(move |job| {
            let dispatcher = dispatcher.clone();
            // The work is spawned so that it outlives an aborted handler. A cancelled job must keep the isolation lock
            // until the worker has ended the job.
            let work = tokio::spawn(async move { dispatcher.run(kind, &job).await });
            work.map(|ran| ran.unwrap_or_else(|error| Err(panic_error(error))))
                .map(|ran| ran.unwrap_or_else(Outcome::failed))
                .boxed()
        })
    }

    async fn run(&self, kind: &str, job: &Job) -> Result<Outcome, TaskError> {
        let is_culprit = lock(&self.culprits).contains(&job.address.task);
        // If the worker restarts slowly, its tasks are handed back before any of them can be tried alone. They then
        // return as suspects.
        let mut alone = is_culprit || lock(&job.activity.starts).is_suspect;
        loop {
            let _isolation_guard = await_paused(job, self.isolation.acquire(alone)).await?;
            let connection = await_paused(job, self.await_connection()).await?;
            let connection =
                connection.ok_or_else(|| TaskError::retryable(code::AGENT, "the worker's host is stopping"))?;
            let started_at = *lock(&job.activity.starts).current.insert(Timestamp::now());
            if alone {
                // If the worker dies now, this job's error quotes its last lines, which must not be another job's.
                *lock(&connection.last_lines) = LastLines::default();
            }
            match connection.run(kind, job, self.cancel_timeout).await {
                Ok(outcome) => return Ok(outcome),
                Err(Lost::Interrupted) => {}
                Err(Lost::Died(_)) if !alone => {
                    let mut starts = lock(&job.activity.starts);
                    starts.died.push(started_at);
                    starts.current = None;
                    lock(&job.activity.log).worker_died();
                    alone = true;
                }
                Err(Lost::Died(exit_report)) => {
                    if !is_culprit {
                        let mut culprits = lock(&self.culprits);
                        culprits.push_front(job.address.task.clone());
                        culprits.truncate(MAX_CULPRITS);
                    }
                    lock(&job.activity.log).set_traceback(exit_report.clone());
                    return Err(TaskError::retryable(
                        code::AGENT,
                        format!("the worker died of this {kind}: {exit_report}"),
                    ));
                }
            }
            job.activity.restart();
        }
    }

    async fn await_connection(&self) -> Option<Arc<Connection>> {
        self.connection.clone().wait_for(Option::is_some).await.ok()?.clone()
    }
}

/// Awaits `wait` with the job's timeout paused. A pause costs two frames, so it is skipped if `wait` is ready at once.
async fn await_paused<T>(job: &Job, wait: impl Future<Output = T>) -> Result<T, TaskError> {
    let paused = async {
        let _pause = Pause::new(&job.activity.waiting);
        std::future::pending().await
    };
    let waited = async {
        tokio::select! {
            biased;
            got = wait => Ok(got),
            never = paused => never,
        }
    };
    job.unless_cancelled(waited).await
}
