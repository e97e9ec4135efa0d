//! Following a run. The log is the truth and notifications only say when to read it, so nothing logged is missed.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::Client;
use super::request::conflict;
use crate::bus::{Listener, Log, News, Raw};
use crate::error::Result;
use crate::protocol::{Address, Body, Progress};
use crate::run::{Decision, Report, Run, RunStatus, StepReport, StepResult};

/// Something that happened in a run. As JSON, `type` names the variant.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    /// A step has a new status.
    Step(StepReport),
    /// An agent reported progress. This alone is not logged, so a watcher that is away misses it.
    #[non_exhaustive]
    Progress {
        /// The run, which may be a nested one.
        run_id: String,
        /// The step in that run.
        step: String,
        /// From 0 to 1.
        fraction: Option<f64>,
        /// In words.
        note: Option<String>,
        /// A piece of the output.
        chunk: Option<String>,
    },
    /// An attempt has its result.
    Result(Box<StepResult>),
    /// The run or a person made a choice.
    Decision(Decision),
    /// The run has ended, or can do no more until a person answers. Nothing follows.
    Done(Box<Report>),
}

/// The updates of one run, from its start.
pub struct Watch {
    client: Client,
    run_id: String,
    log: Log,
    run: Option<Run>,
    /// The digest of the request that this client made under an id of its own choosing.
    expected: Option<String>,
    listener: Listener,
    /// Whether the store must be read.
    stale: bool,
    announced: VecDeque<Raw>,
    queue: VecDeque<Update>,
    results: usize,
    decisions: usize,
    steps: Vec<StepReport>,
    /// Whether a run that waits for a person counts as done.
    stop_at_wait: bool,
}

impl Watch {
    pub(super) async fn new(
        client: &Client,
        run_id: &str,
        log: Log,
        run: Option<Run>,
        expected: Option<String>,
    ) -> Result<Self> {
        let listener = client.bus.watch_run(&Address::of_run(log.root(), run_id)).await?;
        let watch = Self { run, stale: true, ..Self::before_submit(client, run_id, log, listener, expected) };
        watch.check_request()?;
        Ok(watch)
    }

    /// For a run that is about to be asked for, so that the listener hears all of it.
    pub(super) fn before_submit(
        client: &Client,
        run_id: &str,
        log: Log,
        listener: Listener,
        expected: Option<String>,
    ) -> Self {
        Self {
            listener,
            client: client.clone(),
            run_id: run_id.to_owned(),
            log,
            run: None,
            stale: expected.is_some(),
            expected,
            announced: VecDeque::new(),
            queue: VecDeque::new(),
            results: 0,
            decisions: 0,
            steps: Vec::new(),
            stop_at_wait: true,
        }
    }

    /// The id of the run.
    pub fn run_id(&self) -> &str {
        &self.run_id
    }

    /// Keeps watching while the run waits for a person, until it has ended.
    #[must_use]
    pub fn through_waits(self) -> Self {
        Self { stop_at_wait: false, ..self }
    }

    /// Leaves out the results and decisions that are in the log already.
    #[cfg(feature = "cli")]
    pub(crate) fn only_new(mut self) -> Self {
        self.note_changes();
        self.queue.retain(|update| matches!(update, Update::Step(_)));
        self
    }

    /// Leaves out the first results and decisions, which an earlier watch has given.
    #[cfg(feature = "cli")]
    pub(crate) fn after(self, results: usize, decisions: usize) -> Self {
        Self { results, decisions, ..self }
    }

    /// The next update. It waits out any outage of the broker, and is safe to cancel.
    pub async fn next(&mut self) -> Result<Update> {
        loop {
            if let Some(update) = self.queue.pop_front() {
                return Ok(update);
            }
            // Progress that has come already was sent before whatever the log has to say.
            while let Some(news) = self.listener.ready().await {
                if let Some(update) = self.hear(news) {
                    return Ok(update);
                }
            }
            self.refresh().await?;
            self.note_changes();
            if self.queue.is_empty()
                && let Some(update) = self.step().await?
            {
                return Ok(update);
            }
        }
    }

    /// Waits until the run has ended or waits for a person.
    pub async fn finish(mut self) -> Result<Report> {
        self.conclude().await
    }

    pub(super) fn has_begun(&self) -> bool {
        self.run.is_some()
    }

    /// Safe to cancel.
    pub(super) async fn conclude(&mut self) -> Result<Report> {
        loop {
            self.refresh().await?;
            if let Some(Update::Done(report)) = self.step().await? {
                return Ok(*report);
            }
        }
    }

    /// Waits until the log has something to say about a wait, or the run has ended.
    pub(super) async fn until(&mut self, settled: impl Fn(&Run) -> bool) -> Result<&Run> {
        self.refresh().await?;
        while !self.run.as_ref().is_some_and(|run| run.finished.is_some() || settled(run)) {
            self.listen().await;
            self.refresh().await?;
        }
        Ok(self.run.as_ref().expect("the loop ends only with a run"))
    }

    /// The end of the watch if it has come, else whatever the next notification brings.
    async fn step(&mut self) -> Result<Option<Update>> {
        let at_rest = |run: &&Run| run.finished.is_some() || (self.stop_at_wait && run.status() == RunStatus::Waiting);
        if let Some(run) = self.run.as_ref().filter(at_rest) {
            match self.client.report_of(run).await {
                Ok(report) if report.status != RunStatus::Running => {
                    return Ok(Some(Update::Done(Box::new(report.concealed()))));
                }
                Err(error) if !error.is_retryable() => return Err(error),
                _ => {}
            }
        }
        Ok(self.listen().await)
    }

    async fn listen(&mut self) -> Option<Update> {
        tokio::select! {
            news = self.listener.next() => return self.hear(news),
            () = self.client.bus.restored() => self.stale = true,
            () = tokio::time::sleep(Duration::from_secs(1)) => self.stale = true,
        }
        None
    }

    fn hear(&mut self, news: News) -> Option<Update> {
        let frame = match news {
            News::Logged(entry) => {
                self.announced.extend(entry);
                return None;
            }
            News::Frame(frame) => frame,
        };
        let Body::Progress(Progress { fraction, note, chunk, step }) = frame.body else { return None };
        Some(Update::Progress { run_id: frame.address.run, step: step.unwrap_or_default(), fraction, note, chunk })
    }

    async fn refresh(&mut self) -> Result<()> {
        while let Some(entry) = self.announced.front() {
            match self.log.follow(entry, &mut self.run).await {
                Err(error) if !error.is_retryable() => return Err(error),
                followed => self.stale |= !followed.unwrap_or(false),
            }
            self.announced.pop_front();
        }
        if self.stale {
            match Box::pin(self.log.catch_up(&mut self.run)).await {
                Err(error) if !error.is_retryable() => return Err(error),
                _ => self.stale = false,
            }
        }
        self.check_request()
    }

    /// Of two requests that race for one id, the leader takes the first.
    fn check_request(&self) -> Result<()> {
        match (&self.run, &self.expected) {
            // The leader could not read the request, so it has no digest. The run fails and says why.
            (Some(run), _) if run.start.request.is_empty() => Ok(()),
            (Some(run), Some(expected)) if run.start.request != *expected => Err(conflict(&self.run_id)),
            _ => Ok(()),
        }
    }

    fn note_changes(&mut self) {
        let Some(run) = &self.run else { return };
        let (mut results, decisions, steps) =
            (run.results_from(self.results), run.decisions_from(self.decisions), run.step_reports());
        (self.results, self.decisions) = (self.results + results.len(), self.decisions + decisions.len());
        results.iter_mut().for_each(StepResult::conceal);
        // Merged and not sorted: each kind keeps the order of the log, even where two leaders' clocks disagree.
        let mut decisions = decisions.into_iter().peekable();
        for result in results {
            while let Some(decision) = decisions.next_if(|decision| decision.timestamp < result.timestamp) {
                self.queue.push_back(Update::Decision(decision));
            }
            self.queue.push_back(Update::Result(Box::new(result)));
        }
        self.queue.extend(decisions.map(Update::Decision));
        self.queue.extend(steps.iter().filter(|step| !self.steps.contains(step)).cloned().map(Update::Step));
        self.steps = steps;
    }
}
