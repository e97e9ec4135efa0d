//! Following a run. The log is the truth and notifications only say when to read it, so nothing logged is missed.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;

use super::request::conflict;
use super::{Client, Found};
use crate::bus::{Listener, Log, Notification, Raw};
use crate::error::{Error, Result};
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
    /// Where the run's TASK was last seen, and how often in a row the store has had neither that nor a log.
    pub(super) message: Option<u64>,
    misses: u32,
    refusal: Option<Box<Report>>,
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
        let listener = client.bus.live().watch_run(&Address::of_run(log.root(), run_id)).await?;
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
            message: None,
            misses: 0,
            refusal: None,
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
        if let Some(run) = &self.run {
            (self.results, self.decisions) = (run.attempts.len(), run.decisions_from(0).len());
        }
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
            let update = match self.note_changes().await {
                Err(error) if error.is_retryable() => self.listen().await,
                Err(error) => return Err(error),
                Ok(()) if self.queue.is_empty() => self.step().await?,
                Ok(()) => None,
            };
            if let Some(update) = update {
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
        if let Some(report) = &self.refusal {
            return Ok(Some(Update::Done(report.clone())));
        }
        let at_rest = |run: &&Run| run.finished.is_some() || (self.stop_at_wait && run.status() == RunStatus::Waiting);
        if let Some(run) = self.run.as_ref().filter(at_rest) {
            match self.client.with_report_of(run, |report| report).await {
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

    fn hear(&mut self, news: Notification) -> Option<Update> {
        let frame = match news {
            Notification::Logged(entry) => {
                self.announced.extend(entry);
                return None;
            }
            Notification::Frame(frame) => frame,
        };
        let Body::Progress(Progress { fraction, note, chunk, step, .. }) = frame.body else { return None };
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
                Ok(_) if self.run.is_some() => self.misses = 0,
                caught_up => Box::pin(self.check_still_there(caught_up.is_ok())).await?,
            }
            self.stale = false;
        }
        self.check_request()
    }

    /// A run with no log must have a TASK. If it has neither for a few looks in a row, it will never end.
    async fn check_still_there(&mut self, has_read_the_store: bool) -> Result<()> {
        let client = &self.client;
        let looks = if client.bus.is_clustered() { 30 } else { 3 };
        let is_gone = match (has_read_the_store, self.message) {
            (false, _) => client.is_connected() && matches!(client.bus.provisioning().is_done().await, Ok(false)),
            (true, Some(message)) if !matches!(client.pending_at(message, &self.run_id).await, Ok(None)) => false,
            (true, _) => match client.try_find(&self.run_id).await {
                Ok(Some((_, Found::Pending(pending)))) => {
                    self.message = Some(pending.message);
                    false
                }
                // The record may still be that of an earlier request under the same id.
                Ok(Some((_, Found::Refused(report)))) if self.misses + 1 == looks => {
                    self.refusal = Some(report);
                    false
                }
                found => matches!(found, Ok(None | Some((_, Found::Refused(_))))),
            },
        };
        self.misses = if is_gone { self.misses + 1 } else { 0 };
        if self.misses < looks {
            return Ok(());
        }
        Err(Error::usage(format!("run `{}` is no longer on the broker", self.run_id))
            .help("it has expired, or the broker has come back empty or from an older copy; submit it again"))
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

    /// Queues the updates that are new. Of many large results it takes a few, and the others at the next call.
    async fn note_changes(&mut self) -> Result<()> {
        const BYTES: u64 = 256 * 1024;
        let Some(run) = &self.run else { return Ok(()) };
        let (first, mut bytes) = (self.results.min(run.attempts.len()), 0);
        let fitting = run.attempts[first..].iter().take_while(|attempt| {
            bytes += attempt.outcome.output.size();
            bytes - attempt.outcome.output.size() < BYTES
        });
        let taken = first..first + fitting.count();
        let outputs: Vec<_> =
            run.attempts[taken.clone()].iter().map(|attempt| attempt.outcome.output.clone()).collect();
        let _held = self.client.bus.hold(self.log.root(), "a result", outputs).await?;
        let are_all = taken.end == run.attempts.len();
        let (mut results, decisions) = (run.results(taken), run.decisions_from(self.decisions));
        self.results += results.len();
        results.iter_mut().for_each(StepResult::conceal);
        // Merged and not sorted: each kind keeps the order of the log, even where two leaders' clocks disagree.
        let mut decisions = decisions.into_iter().peekable();
        for result in results {
            while let Some(decision) = decisions.next_if(|decision| decision.timestamp < result.timestamp) {
                self.queue.push_back(Update::Decision(decision));
                self.decisions += 1;
            }
            self.queue.push_back(Update::Result(Box::new(result)));
        }
        if are_all {
            self.decisions += decisions.len();
            self.queue.extend(decisions.map(Update::Decision));
            let steps = run.step_reports();
            self.queue.extend(steps.iter().filter(|step| !self.steps.contains(step)).cloned().map(Update::Step));
            self.steps = steps;
        }
        Ok(())
    }
}
