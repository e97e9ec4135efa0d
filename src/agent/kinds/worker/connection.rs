//! The jobs that one worker process holds, and the exchange of lines about each of them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::from_worker::{Call, Emit, Ending, Event, Printed, Used, Waiting};
use super::to_worker::{self, Cache};
use super::{calls, history, operations};
use crate::agent::host::job::Job;
use crate::process::LastLines;
use crate::protocol::{Outcome, TaskError, code};
use crate::sync::lock;

/// How long a misplaced line may wait for a proper one before it fails its job. The misplaced line may be a copy in a
/// log, which the worker writes just before the real line.
const MISPLACED_TIMEOUT: Duration = Duration::from_secs(2);

/// Each job calls `run`, and the reader of the worker's output calls `route_event` to pass each event to its job. After
/// the worker has exited, the supervisor calls `close`, which ends the remaining calls of `run`.
pub(super) struct Connection {
    /// Lines for the worker's standard input. The host's concurrency bounds how many jobs wait here.
    outbox: UnboundedSender<String>,
    /// `None` once the worker is gone.
    jobs: Mutex<Option<HashMap<u64, UnboundedSender<Event>>>>,
    next_id: AtomicU64,
    /// `None` unless the worker has said that it keeps large values.
    cache: Mutex<Option<Cache>>,
    /// What the worker has written outside the protocol, whichever job it was for.
    pub last_lines: Arc<Mutex<LastLines>>,
    /// How the worker ended, with its last lines of output.
    exit_report: OnceLock<String>,
    /// Cancelled when the worker has left a cancel unanswered for too long.
    pub stuck: CancellationToken,
    finished_a_job: OnceLock<()>,
}

/// Why a job has no outcome.
pub(super) enum Lost {
    /// The worker died while it held the job.
    Died(String),
    /// The job is not to blame: the host ended the worker, or it never got the job.
    Interrupted,
}

impl Connection {
    pub fn new(outbox: UnboundedSender<String>) -> Self {
        Self {
            outbox,
            jobs: Mutex::new(Some(HashMap::new())),
            next_id: AtomicU64::new(1),
            cache: Mutex::new(None),
            last_lines: Arc::default(),
            exit_report: OnceLock::new(),
            stuck: CancellationToken::new(),
            finished_a_job: OnceLock::new(),
        }
    }

    pub fn has_finished_a_job(&self) -> bool {
        self.finished_a_job.get().is_some()
    }

    pub fn enable_cache(&self) {
        *lock(&self.cache) = Some(Cache::default());
    }

    /// The lock is held until the lines are queued, so that no other job's `evict` gets between them.
    fn start(&self, kind: &str, id: u64, job: &Job) {
        let mut cache = lock(&self.cache);
        for line in to_worker::start(kind, id, job, cache.as_mut()) {
            self.send(line);
        }
    }

    /// An error is ignored: it means that the worker no longer reads its input, and its exit will soon be noticed.
    fn send(&self, line: String) {
        let _ = self.outbox.send(line);
    }

    pub fn route_event(&self, id: u64, event: Event) {
        match (lock(&self.jobs).as_ref().and_then(|jobs| jobs.get(&id)), event) {
            (Some(job), event) => _ = job.send(event),
            (None, Event::Call(call)) => self.refuse(id, &call),
            // The job is over, but a thread that its handler left behind may still write about it.
            (None, _) => {}
        }
    }

    fn refuse(&self, id: u64, call: &Call) {
        self.send(to_worker::answer(id, call.call, Err(TaskError::permanent(code::CANCELLED, "the task is over"))));
    }

    /// Tells every job that the worker is gone, and how it ended.
    pub fn close(&self, exit_report: String) {
        self.exit_report.get_or_init(|| exit_report);
        lock(&self.jobs).take();
    }

    /// Returns only once the worker has ended the job, so that the next job can be sure to run alone. `cancel_timeout`
    /// is how long the worker may take for that after a cancel.
    pub async fn run(&self, kind: &str, job: &Job, cancel_timeout: Duration) -> Result<Outcome, Lost> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let (sender, mut events) = unbounded_channel();
        lock(&self.jobs).as_mut().ok_or(Lost::Interrupted)?.insert(id, sender);
        self.start(kind, id, job);
        let ended = match self.handle_events(id, job, &mut events).await {
            Ok(ended) => ended,
            Err(error) => {
                let is_suspended = job.activity.operations.is_suspended();
                self.send(if is_suspended { to_worker::suspend(id) } else { to_worker::cancel(id) });
                if tokio::time::timeout(cancel_timeout, self.await_end(id, job, &mut events)).await.is_err() {
                    self.stuck.cancel();
                    self.await_end(id, job, &mut events).await;
                }
                Some(Outcome::failed(error))
            }
        };
        if let Some(jobs) = lock(&self.jobs).as_mut() {
            jobs.remove(&id);
        }
        ended.ok_or_else(|| match self.exit_report.get() {
            Some(exit_report) if !self.stuck.is_cancelled() => Lost::Died(exit_report.clone()),
            _ => Lost::Interrupted,
        })
    }

    /// Handles a job's events until it has an outcome. Returns `None` if the worker is gone, and an error if the worker
    /// still has the job and must be told to cancel it.
    async fn handle_events(
        &self,
        id: u64,
        job: &Job,
        events: &mut UnboundedReceiver<Event>,
    ) -> Result<Option<Outcome>, TaskError> {
        let mut calls = FuturesUnordered::new();
        // The operations among those, by the worker's number for the call.
        let mut tickets = HashMap::new();
        // The error for a misplaced line, and the time by which another line about the job must arrive to clear it.
        let mut misplaced: Option<(TaskError, Instant)> = None;
        loop {
            let event = tokio::select! {
                event = job.unless_cancelled(async { Ok(events.recv().await) }) => event?,
                Some((call, answer)) = calls.next() => {
                    tickets.remove(&call);
                    job.activity.operations.stop_waiting();
                    self.send(answer);
                    continue;
                }
                () = sleep_until(misplaced.as_ref().map_or_else(Instant::now, |(_, due)| *due)), if misplaced.is_some() => {
                    self.send(to_worker::cancel(id));
                    return Ok(misplaced.map(|(error, _)| Outcome::failed(error)));
                }
            };
            // A job that prints has not made up for a misplaced line.
            if !matches!(event, Some(Event::Log(_))) {
                misplaced = None;
            }
            match event {
                Some(Event::Misplaced(error)) => misplaced = Some((error, Instant::now() + MISPLACED_TIMEOUT)),
                None => return Ok(None),
                Some(Event::Progress(progress)) => job.report_progress(progress.fraction, &progress.note),
                Some(Event::Emit(Emit { text, within })) => job.emit(&calls::own_checkpoints(within), &text),
                Some(Event::Log(Printed { text })) => lock(&job.activity.log).print(text.as_bytes()),
                Some(Event::Usage(Used { input_tokens, output_tokens, cost, within })) => {
                    job.record_usage(&calls::own_checkpoints(within), input_tokens, output_tokens, cost);
                }
                Some(Event::Call(Call { call, method, params })) if operations::is_operation(&method) => {
                    job.activity.operations.stop_waiting();
                    // It is opened here and not in the future, so that equal operations are counted in the worker's
                    // order.
                    match operations::parse(&method, params).and_then(|(name, action)| job.open_operation(name, action))
                    {
                        Ok(open) => {
                            tickets.insert(call, open.ticket);
                            let answer = open.end().map(move |ended| operations::answer(method == "first", ended));
                            calls.push(answer.map(move |answer| (call, to_worker::answer(id, call, answer))).boxed());
                        }
                        Err(refusal) => self.send(to_worker::answer(id, call, Err(refusal))),
                    }
                }
                Some(Event::Call(Call { call, method, params })) => {
                    job.activity.operations.stop_waiting();
                    let answer = async move { calls::perform(job, &method, params).await };
                    calls.push(answer.map(move |answer| (call, to_worker::answer(id, call, answer))).boxed());
                }
                Some(Event::Waiting(Waiting { calls })) => {
                    let awaited: Option<Vec<_>> = calls.iter().map(|call| tickets.get(call).copied()).collect();
                    job.activity.operations.wait_for(&awaited.unwrap_or_default());
                }
                Some(Event::Unreadable(error)) => return Err(error),
                // The host is stopping the worker, which may have cut this handler short. So the result is ignored, and
                // the job runs again.
                Some(Event::Ended(_)) if self.stuck.is_cancelled() => {}
                Some(Event::Ended(mut ending)) => {
                    self.finished_a_job.get_or_init(|| ());
                    log_traceback(job, &ending);
                    let turn = ending.take_turn();
                    return Ok(Some(history::add_turn(job, ending.into_outcome(job.contract.as_ref()), turn).await));
                }
            }
        }
    }

    async fn await_end(&self, id: u64, job: &Job, events: &mut UnboundedReceiver<Event>) {
        while let Some(event) = events.recv().await {
            match event {
                // After a timeout, the traceback shows what the handler was waiting for.
                Event::Ended(ending) => return log_traceback(job, &ending),
                Event::Log(Printed { text }) => lock(&job.activity.log).print(text.as_bytes()),
                Event::Call(call) => self.refuse(id, &call),
                _ => {}
            }
        }
    }
}

fn log_traceback(job: &Job, ending: &Ending) {
    if let Some(traceback) = ending.traceback() {
        lock(&job.activity.log).set_traceback(traceback.to_owned());
    }
}
