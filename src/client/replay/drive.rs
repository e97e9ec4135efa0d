//! Replays the cases of a plan, a few at a time, and keeps the replay's record up to date.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::case::{Ended, LoadedSource, Replayer};
use super::plan::{ReplayOptions, ReplayPlan, Source};
use super::report::{Case, ReplayReport, StoredReplay, Summary};
use crate::bus::Log;
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Budget;
use crate::protocol::Timestamp;
use crate::run::replay::{RecordedTask, recorded_tasks};
use crate::sync::lock;

/// How long work is repeated while the broker is unavailable.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(60);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// A replay that has gone as far as it can.
#[derive(Default, Serialize)]
pub(crate) struct Replayed {
    #[serde(flatten)]
    pub report: ReplayReport,
    /// The worst first.
    pub cases: Vec<Case>,
    pub skipped: Vec<Skipped>,
    /// The runs of the cases that wait for a person or a signal.
    pub waiting: Vec<String>,
    /// The `NAME.KEY` of the arguments in the recorded calls that were read.
    #[serde(skip)]
    pub argument_names: BTreeSet<String>,
}

/// A recorded task that could not be replayed, or a whole run that could not be read.
#[derive(Debug, Clone, Serialize)]
pub(crate) struct Skipped {
    pub run_id: String,
    pub task_id: Option<String>,
    pub why: String,
}

/// One task of a source, or the reason why it cannot be replayed.
type Job = Result<(Arc<LoadedSource>, RecordedTask), Skipped>;

impl Client {
    /// `progress` is called with the number of inputs that are dealt with. After an error or an interruption, a plan
    /// that resumes goes on from there.
    pub(crate) async fn replay(
        &self,
        options: &ReplayOptions,
        plan: ReplayPlan,
        progress: impl Fn(usize),
    ) -> Result<Replayed> {
        let ReplayPlan { mut stored, done, sources, is_resumed, unreadable, .. } = plan;
        if !is_resumed {
            stored.first_sequence = self.bus.results().last_sequence().await?;
        }
        let mut found = Replayed { cases: done, skipped: unreadable, ..Replayed::default() };
        self.save(&mut stored, &found).await?;
        let id = stored.report.replay_id.clone();
        let argument_names = &Mutex::default();
        let replayer = Replayer { client: self, id: &id, options, argument_names };
        let replay_one = async |job: Job| match job {
            Ok((source, task)) => through_outage(|| Box::pin(replayer.replay(&source, &task))).await,
            Err(skipped) => Ok(Ended::Skipped(skipped)),
        };
        // A case waits for the bus's budget while its source is held, so sources have the quarter that the bus leaves.
        let budget = &Budget::new(self.bus.memory_limits.budget / 4);
        let jobs = stream::iter(&sources)
            .then(|source| through_outage(|| Box::pin(self.load_jobs(source, &options.agent, budget))));
        let jobs = jobs.map_ok(|jobs| stream::iter(jobs).map(Ok::<_, Error>)).try_flatten();
        let mut endings = std::pin::pin!(jobs.map_ok(replay_one).try_buffer_unordered(options.concurrency));
        let mut dealt_with = found.cases.len();
        let mut saved_at = Instant::now();
        while let Some(ended) = endings.try_next().await? {
            match ended {
                Ended::Compared { case, sequence } => {
                    // A broker that is restored from a copy goes back to lower sequences.
                    stored.first_sequence = stored.first_sequence.min(sequence);
                    found.cases.push(*case);
                }
                Ended::Waiting { run_id } => found.waiting.push(run_id),
                Ended::Skipped(skipped) => found.skipped.push(skipped),
            }
            dealt_with += 1;
            progress(dealt_with);
            if saved_at.elapsed() >= SAVE_INTERVAL {
                self.save(&mut stored, &found).await?;
                saved_at = Instant::now();
            }
        }
        stored.report.finished = found.waiting.is_empty();
        stored.last_sequence = through_outage(|| self.bus.results().last_sequence()).await?;
        self.save(&mut stored, &found).await?;
        Case::sort(&mut found.cases);
        Ok(Replayed { report: stored.report, argument_names: lock(argument_names).clone(), ..found })
    }

    async fn save(&self, stored: &mut StoredReplay, found: &Replayed) -> Result<()> {
        let summary = Summary::of(&found.cases, stored.report.judge.is_some());
        stored.report.summary = Summary { skipped: found.skipped.len(), waiting: found.waiting.len(), ..summary };
        stored.report.updated_at = Timestamp::now().to_string();
        let stored = &*stored;
        through_outage(|| self.bus.replays().put(&stored.report.replay_id, stored)).await
    }

    /// The run's payloads stay in memory until the last of its jobs is dropped.
    async fn load_jobs(&self, source: &Source, agent: &str, budget: &Budget) -> Result<Vec<Job>> {
        let (loaded, tasks, why_missing) = match self.load_source(source, agent, budget).await {
            Ok((loaded, tasks)) => (Some(Arc::new(loaded)), tasks, "its task is at work again".to_owned()),
            Err(error) if error.is_retryable() => return Err(error),
            Err(error) => (None, Vec::new(), error.message().to_owned()),
        };
        let mut missing = source.tasks.clone();
        let wanted = tasks.into_iter().filter(|task| missing.remove(&task.ended.address.task));
        let mut jobs: Vec<Job> = wanted.filter_map(|task| Some(Ok((loaded.clone()?, task)))).collect();
        let skip = |task| Err(Skipped { run_id: source.run.clone(), task_id: Some(task), why: why_missing.clone() });
        jobs.extend(missing.into_iter().map(skip));
        Ok(jobs)
    }

    async fn load_source(
        &self,
        source: &Source,
        agent: &str,
        budget: &Budget,
    ) -> Result<(LoadedSource, Vec<RecordedTask>)> {
        let events = Log::read_events(&self.bus, &source.root, &source.run).await?;
        if events.is_empty() {
            return Err(Error::not_found("its run has just expired, or been forgotten"));
        }
        let payloads: Vec<_> = events.iter().flat_map(|(_, event)| event.payloads()).cloned().collect();
        let held = self.bus.hold_within(budget, &source.root, "its run", payloads).await?;
        let (run, tasks) = recorded_tasks(&events, agent).map_err(Error::unreadable)?;
        Ok((LoadedSource { run, _held: held }, tasks))
    }
}

/// Repeats work that is safe to repeat: for as long as the leader's inbox is full, and through an outage of the broker.
async fn through_outage<T, F: Future<Output = Result<T>>>(work: impl Fn() -> F) -> Result<T> {
    let mut failing_since = None;
    loop {
        let began = Instant::now();
        match work().await {
            Err(error) if error.kind() == ErrorKind::InboxFull => failing_since = None,
            Err(error) if error.is_retryable() => {
                // Work that has gone well for a long time has met a new outage.
                let since = failing_since.filter(|_| began.elapsed() < OUTAGE_TIMEOUT).unwrap_or_else(Instant::now);
                if since.elapsed() > OUTAGE_TIMEOUT {
                    return Err(error);
                }
                failing_since = Some(since);
            }
            result => return result,
        }
        sleep(Duration::from_millis(250)).await;
    }
}
