//! The jobs that one life of a worker holds.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::calls;
use super::wire::{self, Cache, Call, Event};
use crate::agent::host::job::Job;
use crate::protocol::{Outcome, TaskError, code};
use crate::sync::lock;

/// A worker that logs a line before it sends it does the two in quick succession.
const MISPLACED_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Link {
    /// Lines for its standard input. The host's concurrency bounds how many jobs wait here.
    outbox: UnboundedSender<String>,
    /// `None` once the worker is gone.
    jobs: Mutex<Option<HashMap<u64, UnboundedSender<Event>>>>,
    next_id: AtomicU64,
    /// `None` unless the worker has said that it keeps large values.
    cache: Mutex<Option<Cache>>,
    epitaph: OnceLock<String>,
    /// It has left a cancel unanswered for too long.
    pub stuck: CancellationToken,
    /// It has finished a job.
    pub has_worked: OnceLock<()>,
}

/// Why a job has no outcome.
pub(super) enum Lost {
    /// The worker died while it held the job.
    Died(String),
    /// The job is not to blame: the host ended the worker, or it never got the job.
    Interrupted,
}

impl Link {
    pub fn new(outbox: UnboundedSender<String>) -> Self {
        Self {
            outbox,
            jobs: Mutex::new(Some(HashMap::new())),
            next_id: AtomicU64::new(1),
            cache: Mutex::new(None),
            epitaph: OnceLock::new(),
            stuck: CancellationToken::new(),
            has_worked: OnceLock::new(),
        }
    }

    pub fn enable_cache(&self) {
        *lock(&self.cache) = Some(Cache::default());
    }

    /// The lock is held until the lines are queued, so that no other job's `evict` gets between them.
    fn start(&self, kind: &str, id: u64, job: &Job) {
        let mut cache = lock(&self.cache);
        wire::start(kind, id, job, cache.as_mut()).into_iter().for_each(|line| self.send(line));
    }

    /// A worker that no longer reads is about to be found dead.
    fn send(&self, line: String) {
        let _ = self.outbox.send(line);
    }

    pub fn dispatch(&self, id: u64, event: Event) {
        match (lock(&self.jobs).as_ref().and_then(|jobs| jobs.get(&id)), event) {
            (Some(job), event) => _ = job.send(event),
            (None, Event::Call(call)) => self.refuse(id, &call),
            // A thread that a handler left behind may still report.
            (None, _) => {}
        }
    }

    fn refuse(&self, id: u64, call: &Call) {
        self.send(wire::answer(id, call.call, Err(TaskError::permanent(code::CANCELLED, "the task is over"))));
    }

    /// Tells every job that the worker is gone, and how it went.
    pub fn close(&self, epitaph: String) {
        self.epitaph.get_or_init(|| epitaph);
        lock(&self.jobs).take();
    }

    /// Returns only once the worker has let go of the job, so that whoever runs next can be sure to run alone.
    /// `patience` is how long that may take after a cancel.
    pub async fn run(&self, kind: &str, job: &Job, patience: Duration) -> Result<Outcome, Lost> {
        let (id, (sender, mut events)) = (self.next_id.fetch_add(1, Ordering::Relaxed), unbounded_channel());
        lock(&self.jobs).as_mut().ok_or(Lost::Interrupted)?.insert(id, sender);
        self.start(kind, id, job);
        let ended = match self.attend(id, job, &mut events).await {
            Ok(ended) => ended,
            Err(fault) => {
                self.send(wire::cancel(id));
                if tokio::time::timeout(patience, self.await_end(id, &mut events)).await.is_err() {
                    self.stuck.cancel();
                    self.await_end(id, &mut events).await;
                }
                Some(Outcome::failed(fault))
            }
        };
        lock(&self.jobs).as_mut().map(|jobs| jobs.remove(&id));
        ended.ok_or_else(|| match self.epitaph.get() {
            Some(epitaph) if !self.stuck.is_cancelled() => Lost::Died(epitaph.clone()),
            _ => Lost::Interrupted,
        })
    }

    /// `None` if the worker is gone. An error if it still has the job, and should stop.
    async fn attend(
        &self,
        id: u64,
        job: &Job,
        events: &mut UnboundedReceiver<Event>,
    ) -> Result<Option<Outcome>, TaskError> {
        let mut calls = FuturesUnordered::new();
        // A line that was not read, and the time by which the worker must have said something else about the job.
        let mut misplaced: Option<(TaskError, Instant)> = None;
        loop {
            let event = tokio::select! {
                event = job.unless_cancelled(async { Ok(events.recv().await) }) => event?,
                Some(answer) = calls.next() => {
                    self.send(answer);
                    continue;
                }
                () = sleep_until(misplaced.as_ref().map_or_else(Instant::now, |(_, due)| *due)), if misplaced.is_some() => {
                    self.send(wire::cancel(id));
                    return Ok(misplaced.map(|(fault, _)| Outcome::failed(fault)));
                }
            };
            misplaced = None;
            match event {
                Some(Event::Misplaced(fault)) => misplaced = Some((fault, Instant::now() + MISPLACED_PATIENCE)),
                None => return Ok(None),
                Some(Event::Progress(progress)) => job.report(progress.fraction, &progress.note),
                Some(Event::Call(Call { call, method, params })) => {
                    calls.push(async move { wire::answer(id, call, calls::perform(job, &method, params).await) });
                }
                Some(Event::Garbled(fault)) => return Err(fault),
                // The host is closing the worker's input, so the handler may have been told to stop half-way.
                Some(Event::Ended(_)) if self.stuck.is_cancelled() => {}
                Some(Event::Ended(ending)) => {
                    self.has_worked.get_or_init(|| ());
                    return Ok(Some(ending.into_outcome(job.contract.as_ref())));
                }
            }
        }
    }

    async fn await_end(&self, id: u64, events: &mut UnboundedReceiver<Event>) {
        while let Some(event) = events.recv().await {
            match event {
                Event::Ended(_) => return,
                Event::Call(call) => self.refuse(id, &call),
                Event::Progress(_) | Event::Garbled(_) | Event::Misplaced(_) => {}
            }
        }
    }
}
