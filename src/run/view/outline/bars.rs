//! Turns the history of a unit into the bars of a waterfall: what it did or waited for, and why it started again.

use schemars::JsonSchema;
use serde::Serialize;

use crate::protocol::{Interruption, LEADER, Ruling, Status, Timestamp, code};
use crate::run::Run;
use crate::run::event::{PauseKind, UnitId, WaitKind};
use crate::run::view::build::interrupted_starts;
use crate::run::view::history::Mark;
use crate::text::clip;

/// A unit has at most about this many bars. A handler that polls for a week would have thousands.
const MAX_BARS: usize = 120;

/// A stretch of time in which a step or an item did one thing.
#[derive(Debug, Serialize, JsonSchema)]
pub(super) struct Bar {
    kind: BarKind,
    from: Timestamp,
    /// Null while it lasts.
    to: Option<Timestamp>,
    /// For `work`: `complete`, `partial`, `failed`, `suspended`, `cancelled`, or why it gave no result: `handed_back`,
    /// `worker_died`, `replica_lost`, or `interrupted` if it is not known which.
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<&'static str>,
    /// Why the work started again. It is on the first bar of that start, which may be `queued`.
    #[serde(skip_serializing_if = "Option::is_none")]
    cause: Option<RestartCause>,
    /// The error of work that failed, the name of a signal or a key, or what a person was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replica: Option<String>,
    /// When a wait is due to end.
    #[serde(skip_serializing_if = "Option::is_none")]
    until: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum BarKind {
    /// The task is in its inbox.
    Queued,
    Work,
    /// The pause before the next attempt.
    Backoff,
    /// The handler has been dropped until an operation ends.
    Suspended,
    Sleep,
    Signal,
    Person,
    Key,
    /// The run waits for its start time.
    Delay,
    /// The items of a list, from the first start to the last end.
    Items,
    /// The result was taken from an earlier run.
    Reused,
    /// It stands for the bars in the middle of a long history.
    Omitted,
}

#[derive(Debug, Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum RestartCause {
    /// The replica or its worker died.
    Crash,
    /// The replica handed the task back during an orderly stop.
    Deploy,
    /// The replica let go of the task, and no result says why.
    Interruption,
    /// The last attempt failed.
    Retry,
    /// The last attempt went to a replica that was too old for its input.
    OldReplica,
    /// An operation of a suspended handler ended.
    Resume,
    /// The gate refused the last result.
    Gate,
    Revision,
    /// A person asked for it.
    Person,
}

impl Bar {
    fn new(kind: BarKind, from: Timestamp) -> Self {
        Self { kind, from, to: None, ended: None, cause: None, text: None, replica: None, until: None }
    }
}

/// A TASK that has been sent, and has not ended.
struct Sent {
    at: Timestamp,
    cause: Option<RestartCause>,
    /// The starts that the leader has heard of.
    starts: Vec<HeardStart>,
    /// When a replica let go of the task, each time.
    releases: Vec<Timestamp>,
}

struct HeardStart {
    at: Timestamp,
    replica: Option<String>,
    /// Why it gave no result, if that is known.
    interruption: Option<Interruption>,
}

/// How the last start of a TASK has ended.
struct End {
    at: Timestamp,
    how: &'static str,
    error: Option<String>,
}

/// Reads the marks of one unit in order. At any time, the unit has a TASK out, or its last bar is open, or neither.
struct BarBuilder<'a> {
    run: &'a Run,
    bars: Vec<Bar>,
    sent: Option<Sent>,
    task: Option<usize>,
    /// Why the next TASK is sent, if a mark has said so.
    next_cause: Option<RestartCause>,
}

impl Run {
    /// The bars of a unit, of a whole list, or with `None` of the run itself.
    pub(super) fn bars(&self, at: Option<UnitId>) -> Vec<Bar> {
        if let Some(list) = at.filter(|at| self.item_count(*at).is_some()) {
            return self.list_bar(list.step).into_iter().collect();
        }
        let mut builder = BarBuilder { run: self, bars: Vec::new(), sent: None, task: None, next_cause: None };
        match at {
            None => builder.begin_run(),
            Some(at) => builder.begin_race(at),
        }
        for (time, mark) in self.history.of(at) {
            builder.read(*time, mark);
        }
        let last = self.history.of(at).last().map(|(time, _)| *time);
        builder.finish(self.stopped_at(at).map(|stopped| stopped.max(last.unwrap_or_default())))
    }

    fn list_bar(&self, step: usize) -> Option<Bar> {
        let (first, last) = self.history.extent(step)?;
        let stopped = self.ending.as_ref().map(|ending| ending.at.max(last));
        let to = if self.steps[step].is_done() { Some(last) } else { stopped };
        Some(Bar { to, ..Bar::new(BarKind::Items, first) })
    }

    /// When a unit was stopped, if it was. A cancel ends a backoff or a wait without leaving a mark.
    fn stopped_at(&self, at: Option<UnitId>) -> Option<Timestamp> {
        let ending = self.ending.as_ref().filter(|_| at.is_none_or(|at| self.was_stopped(at.step)));
        let cancelled = at.filter(|at| self.operation(at.step).is_some_and(|operation| operation.is_cancelled));
        let parent_ended = cancelled.and_then(|at| self.history.of(self.parent_step(at.step)).last());
        let times = parent_ended.map(|(time, _)| *time).into_iter().chain(ending.map(|ending| ending.at));
        times.chain(self.finished.as_ref().map(|finished| finished.at)).min()
    }
}

impl BarBuilder<'_> {
    fn begin_run(&mut self) {
        let start = &self.run.start;
        if let Some(until) = start.start_at {
            self.open(Bar { until: Some(until), ..Bar::new(BarKind::Delay, start.created_at) });
        }
    }

    /// A `first` has no mark until one of its contenders has won.
    fn begin_race(&mut self, at: UnitId) {
        if let Some(race) = self.run.operation(at.step).filter(|_| !self.run.contenders(at.step).is_empty()) {
            self.open(Bar::new(BarKind::Suspended, race.started_at));
        }
    }

    fn read(&mut self, now: Timestamp, mark: &Mark) {
        let run = self.run;
        match mark {
            Mark::Assigned { task } => {
                // Only a revision gives a unit a new task without reopening it.
                let revision = self.task.replace(*task).map(|_| RestartCause::Revision);
                let cause = self.next_cause.take().or(revision);
                self.send(now, revision.and(cause));
            }
            Mark::Attempted | Mark::Resumed => {
                let cause = self.next_cause.take();
                self.send(now, cause);
            }
            Mark::Acked { replica } => self.hear_start(now, Some(replica)),
            Mark::Requested => self.hear_start(now, None),
            Mark::Released => {
                if let Some(sent) = &mut self.sent {
                    sent.releases.push(now);
                }
            }
            Mark::Suspended => {
                self.end_task(Some(End { at: now, how: "suspended", error: None }));
                self.open(Bar::new(BarKind::Suspended, now));
                self.next_cause = Some(RestartCause::Resume);
            }
            Mark::Postponed { is_rerouted: true, .. } => self.next_cause = Some(RestartCause::OldReplica),
            Mark::Postponed { until, .. } => {
                self.open(Bar { until: Some(*until), ..Bar::new(BarKind::Backoff, now) });
                self.next_cause = Some(RestartCause::Retry);
            }
            Mark::Paused { kind: PauseKind::Sleep, until } => {
                self.open(Bar { until: *until, ..Bar::new(BarKind::Sleep, now) });
            }
            Mark::Paused { kind: PauseKind::Signal(name), until } => {
                self.open(Bar { until: *until, text: Some(name.clone()), ..Bar::new(BarKind::Signal, now) });
            }
            // The wait of a question has a mark of its own.
            Mark::Paused { kind: PauseKind::Question, .. } | Mark::Decided { .. } => {}
            Mark::Asked { wait } => {
                let wait = &run.waits[*wait].wait;
                let text = Some(clip(&wait.reason, 200));
                self.open(Bar { until: wait.until, text, ..Bar::new(BarKind::Person, now) });
            }
            Mark::Answered { wait } => {
                self.close(now);
                let state = &run.waits[*wait];
                let is_retry = state.answer.as_ref().is_some_and(|answer| answer.ruling == Ruling::Retry);
                if is_retry || matches!(state.wait.kind, WaitKind::BadInput | WaitKind::ChangedOperation) {
                    self.next_cause = Some(RestartCause::Person);
                }
            }
            // An input that is approved is reopened too, but it has had no result since its last task.
            Mark::Reopened => {
                if self.bars.last().is_some_and(|bar| bar.kind == BarKind::Work) {
                    self.next_cause = Some(RestartCause::Gate);
                }
            }
            Mark::KeyWanted { request } => {
                let text = Some(run.key_request(*request).key.text.clone());
                self.open(Bar { text, ..Bar::new(BarKind::Key, now) });
            }
            Mark::KeyGranted | Mark::Ready => self.close(now),
            Mark::Ended { attempt } => self.end_attempt(now, *attempt),
        }
    }

    fn open(&mut self, bar: Bar) {
        self.close(bar.from);
        self.bars.push(bar);
    }

    fn close(&mut self, now: Timestamp) {
        if let Some(bar) = self.bars.last_mut().filter(|bar| bar.to.is_none()) {
            bar.to = Some(now.max(bar.from));
        }
    }

    fn send(&mut self, now: Timestamp, cause: Option<RestartCause>) {
        self.close(now);
        self.sent = Some(Sent { at: now, cause, starts: Vec::new(), releases: Vec::new() });
    }

    /// A replica also repeats its ACK to get more time, which is no new start.
    fn hear_start(&mut self, now: Timestamp, replica: Option<&String>) {
        let Some(sent) = &mut self.sent else { return };
        let released = sent.releases.last().copied();
        match sent.starts.last_mut().filter(|last| released.is_none_or(|released| released <= last.at)) {
            Some(last) if last.replica.is_none() => last.replica = replica.cloned(),
            Some(last) if replica.is_none() || last.replica.as_ref() == replica => {}
            _ => sent.starts.push(HeardStart { at: now, replica: replica.cloned(), interruption: None }),
        }
    }

    fn end_attempt(&mut self, now: Timestamp, attempt: usize) {
        let attempt = &self.run.attempts[attempt];
        let outcome = &attempt.outcome;
        let Some(sent) = &mut self.sent else {
            if attempt.number == 0 {
                self.open(Bar::new(BarKind::Reused, now));
            }
            return self.close(now);
        };
        // The result knows more than the leader has heard: it has the starts that were too short for an ACK, and why
        // each ended.
        if let Some(at) = outcome.metadata.started_at {
            let interrupted = interrupted_starts(attempt).into_iter().map(|start| HeardStart {
                at: start.started_at.unwrap_or(sent.at),
                replica: start.replica,
                interruption: Some(start.ended),
            });
            let last = HeardStart { at, replica: outcome.metadata.replica.clone(), interruption: None };
            sent.starts = interrupted.chain([last]).collect();
        }
        let error = outcome.task_error();
        let how = match outcome.status {
            _ if error.as_ref().is_some_and(|error| error.code == code::CANCELLED) => "cancelled",
            Status::Complete => "complete",
            Status::Partial => "partial",
            Status::Failed => "failed",
        };
        self.end_task(Some(End { at: now, how, error: error.map(|error| clip(&error.message, 200)) }));
    }

    /// Adds the bars of the TASK that is out. Without an `end`, the last of them is open.
    fn end_task(&mut self, end: Option<End>) {
        let Some(Sent { at: sent_at, mut cause, mut starts, releases }) = self.sent.take() else { return };
        let has_inbox = self.task.is_some_and(|task| {
            let agent = self.run.agent_of(task);
            agent != LEADER && !self.run.plan.is_nested(agent)
        });
        // Work that has ended has begun, even if nobody heard of it, unless it was cancelled in the inbox.
        if starts.is_empty() && (!has_inbox || end.as_ref().is_some_and(|end| end.how != "cancelled")) {
            starts.push(HeardStart { at: sent_at, replica: None, interruption: None });
        }
        let end_at = end.as_ref().map(|end| end.at.max(sent_at));
        // A replica's clock may differ from the leader's.
        let within = |time: Timestamp, earliest: Timestamp| end_at.map_or(time, |end| time.min(end)).max(earliest);
        let mut queued_since = Some(sent_at);
        for (index, start) in starts.iter().enumerate() {
            let since = queued_since.unwrap_or(sent_at);
            let from = within(start.at, since);
            if from > since {
                self.bars.push(Bar { to: Some(from), cause: cause.take(), ..Bar::new(BarKind::Queued, since) });
            }
            let work = Bar { cause: cause.take(), replica: start.replica.clone(), ..Bar::new(BarKind::Work, from) };
            let next = starts.get(index + 1).map(|next| next.at);
            let released =
                releases.iter().copied().find(|time| *time > from).filter(|_| next.is_some() || end.is_none());
            queued_since = next.into_iter().chain(released).min().map(|time| within(time, from));
            if queued_since.is_some() {
                let (ended, next_cause) = describe_interruption(start.interruption);
                self.bars.push(Bar { to: queued_since, ended: Some(ended), ..work });
                cause = Some(next_cause);
            } else {
                let text = end.as_ref().and_then(|end| end.error.clone());
                self.bars.push(Bar { to: end_at, ended: end.as_ref().map(|end| end.how), text, ..work });
            }
        }
        if let Some(since) = queued_since {
            self.bars.push(Bar { to: end_at, cause, ..Bar::new(BarKind::Queued, since) });
        }
    }

    /// `stopped_at` closes a wait that is still open. An attempt in flight stays open until its cancel is logged.
    fn finish(mut self, stopped_at: Option<Timestamp>) -> Vec<Bar> {
        if let Some(time) = stopped_at {
            self.close(time);
        }
        self.end_task(None);
        let count = self.bars.len();
        if count > MAX_BARS {
            let middle = MAX_BARS / 2..count - MAX_BARS / 2;
            let to = Some(self.bars[middle.end].from);
            let omitted = Bar { to, ..Bar::new(BarKind::Omitted, self.bars[middle.start].from) };
            self.bars.splice(middle, [omitted]);
        }
        self.bars
    }
}

/// How a start has ended, and the cause of the next.
fn describe_interruption(interruption: Option<Interruption>) -> (&'static str, RestartCause) {
    match interruption {
        Some(Interruption::HandedBack) => ("handed_back", RestartCause::Deploy),
        Some(Interruption::WorkerDied) => ("worker_died", RestartCause::Crash),
        Some(Interruption::ReplicaLost) => ("replica_lost", RestartCause::Crash),
        None => ("interrupted", RestartCause::Interruption),
    }
}
