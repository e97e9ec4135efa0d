//! Which jobs share a worker, so that its death fails only the job that caused it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{RwLock, watch};

use super::link::{Link, Lost};
use crate::agent::host::job::{Handler, Job};
use crate::pause::Pause;
use crate::protocol::{Outcome, TaskError, Timestamp, code};
use crate::sync::lock;

/// One that is forgotten is found again, at the price of one more death.
const MOST_CULPRITS: usize = 1024;

pub(super) struct Company {
    /// `None` between two lives.
    link: watch::Receiver<Option<Arc<Link>>>,
    /// Shared by ordinary jobs, and taken whole by a suspect.
    floor: RwLock<()>,
    /// The ids of the tasks that a worker died of while they ran alone.
    culprits: Mutex<VecDeque<String>>,
    patience: Duration,
}

impl Company {
    /// `patience` is how long a worker may take to answer a cancel.
    pub fn new(link: watch::Receiver<Option<Arc<Link>>>, patience: Duration) -> Arc<Self> {
        Arc::new(Self { link, floor: RwLock::new(()), culprits: Mutex::default(), patience })
    }

    /// `kind` is `task` or `message`.
    pub fn handler(self: &Arc<Self>, kind: &'static str) -> Handler {
        let company = self.clone();
        Box::new(move |job| {
            let company = company.clone();
            // Detached, since a cancelled job keeps its place until the worker lets go of it.
            let work = tokio::spawn(async move { company.run(kind, &job).await });
            work.map(|ran| ran.unwrap_or_else(|error| Err(crate::agent::kinds::rust::panicked(error))))
                .map(|ran| ran.unwrap_or_else(Outcome::failed))
                .boxed()
        })
    }

    async fn run(&self, kind: &str, job: &Job) -> Result<Outcome, TaskError> {
        let is_culprit = lock(&self.culprits).contains(&job.address.task);
        // A worker that is slow to start again has its tasks handed back before one of them could be tried alone.
        let mut alone = is_culprit || lock(&job.tally.starts).is_suspect;
        loop {
            let _place = match alone {
                true => (None, Some(await_paused(job, self.floor.write()).await?)),
                false => (Some(await_paused(job, self.floor.read()).await?), None),
            };
            let link = await_paused(job, self.next_link()).await?;
            let link = link.ok_or_else(|| TaskError::retryable(code::AGENT, "the worker's host is stopping"))?;
            let started_at = *lock(&job.tally.starts).present.insert(Timestamp::now());
            match link.run(kind, job, self.patience).await {
                Ok(outcome) => return Ok(outcome),
                Err(Lost::Interrupted) => {}
                Err(Lost::Died(_)) if !alone => {
                    let mut starts = lock(&job.tally.starts);
                    starts.died.push(started_at);
                    (starts.present, alone) = (None, true);
                }
                Err(Lost::Died(epitaph)) => {
                    if !is_culprit {
                        let mut culprits = lock(&self.culprits);
                        culprits.push_front(job.address.task.clone());
                        culprits.truncate(MOST_CULPRITS);
                    }
                    return Err(TaskError::retryable(
                        code::AGENT,
                        format!("the worker died of this {kind}: {epitaph}"),
                    ));
                }
            }
            // The handler starts from its top, and what it says again must get the ids that it had.
            lock(&job.tally.said).clear();
        }
    }

    async fn next_link(&self) -> Option<Arc<Link>> {
        self.link.clone().wait_for(Option::is_some).await.ok()?.clone()
    }
}

/// The job's timeout stands still if there is any wait. A pause costs two frames, so none is made for nothing.
async fn await_paused<T>(job: &Job, wait: impl Future<Output = T>) -> Result<T, TaskError> {
    let paused = async {
        let _pause = Pause::new(&job.tally.waiting);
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
