//! Removing finished runs, and what has been stored for runs that no longer exist.
//!
//! Everything is deleted by a sequence that was read while the old run was there, so a new run with the same id is
//! never touched. A run's index record goes last: after an interruption, the next walk finds the run again.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::sessions::remove_session_without_entries;
use super::{grace, late_write_delay};
use crate::bus::{Bus, IndexRecord, Log, LogId, OldMessage, OldMessages, OldRequests, OldRun, StreamCopy};
use crate::error::{ErrorKind, Result};
use crate::leader::forget::was_refused;
use crate::leader::maintenance::share::Share;
use crate::protocol::Timestamp;
use crate::run::Run;

/// How many runs are looked up or removed at once.
const CONCURRENT_RUNS: usize = 512;

/// About how much memory a remembered message takes, with its part of its run.
const BYTES_PER_MESSAGE: u64 = 80;

/// The walk starts again this often. That drops the runs which something else has removed since they were met.
const WALK_LIFETIME: Duration = Duration::from_secs(86_400);

/// One leader's progress with removing runs.
pub(super) struct RunExpiry {
    bus: Bus,
    old: OldMessages,
    requests: OldRequests,
    /// The share for which the walk was made, or `None` if the walk must start again.
    share: Option<Share>,
    /// The copy of the index on which the walk began.
    index_copy: Option<StreamCopy>,
    began: Instant,
    /// The logs whose removal had begun before this walk, and so may have been undone. They are read when first needed.
    ended_logs: OnceCell<BTreeSet<LogId>>,
    /// How soon a run that may yet turn out to be removable is looked at again.
    recheck_after: Duration,
    /// Messages of runs that began up to this time may have been dropped from memory.
    dropped_until: Option<Timestamp>,
}

/// What has become of a run that was looked at.
enum Outcome {
    /// It is gone, with its messages up to this time. Later ones may be of another run with the same id.
    Removed(Timestamp),
    /// Its record was all that was left of it, and is gone. Any other message of its root is looked at again.
    RecordRemoved,
    /// It exists, and its index record will come up in the walk.
    Known,
    CheckAgain,
}

impl RunExpiry {
    pub fn new(bus: &Bus, recheck_after: Duration) -> Self {
        let old = OldMessages::new(bus);
        Self {
            bus: bus.clone(),
            old,
            requests: OldRequests::default(),
            share: None,
            index_copy: None,
            began: Instant::now(),
            ended_logs: OnceCell::new(),
            recheck_after,
            dropped_until: None,
        }
    }

    /// Removes this leader's share of the runs that have expired by `now`, and returns how many there were.
    pub async fn remove_old_runs(&mut self, now: Timestamp, share: impl Fn() -> Share) -> Result<usize> {
        let until = now.before(self.bus.limits.retention.0);
        let mut removed = 0;
        loop {
            let share = share();
            let index_copy = Some(self.bus.index().copy_in_use().await?);
            let has_moved = self.index_copy != index_copy || self.old.has_reconnected();
            // The share stays unset if this step fails.
            if self.share.take() != Some(share) || has_moved || self.began.elapsed() > WALK_LIFETIME {
                self.index_copy = index_copy;
                self.old.rewind();
                self.requests = OldRequests::default();
                self.began = Instant::now();
                self.ended_logs = OnceCell::new();
                self.dropped_until = None;
            }
            self.old.advance(until, |root| share.includes(root)).await?;
            self.requests.advance(&self.bus, self.old.reached(), |root| share.includes(root)).await?;
            removed += self.remove_what_is_due(now).await?;
            self.limit_memory();
            self.share = Some(share);
            if self.old.reached() >= until {
                self.bus.ended_logs().remove_old(now).await?;
                return Ok(removed);
            }
        }
    }

    async fn remove_what_is_due(&mut self, now: Timestamp) -> Result<usize> {
        let reached = self.old.reached();
        let is_read = |message: &OldMessage| message.time + grace(&self.bus) <= reached;
        let is_due = |run: &OldRun| match run.record.as_deref() {
            _ if run.check_at > now => false,
            Some((stored, record)) => is_read(stored) && self.old.has_read_log_to(record.last_sequence),
            None => !run.is_known && run.messages.first().is_some_and(is_read),
        };
        let due: Vec<usize> = (0..self.old.runs.len()).filter(|number| is_due(&self.old.runs[*number])).collect();
        let queued = self.find_queued(&due, now).await?;
        self.list_ended_logs(&due).await;
        let (this, queued) = (&*self, &queued);
        let look_at = |number: usize| async move {
            let (root, run) = this.old.runs.get_index(number).expect("nothing is taken out before all are done");
            let outcome = match run.record.as_deref() {
                Some((stored, record)) if !record.status.is_finished() && record.message.is_none() => {
                    this.remove_if_revived(run, *stored, record).await
                }
                Some((stored, record)) => this.remove_if_ended(run, *stored, record, now).await,
                None if queued.contains(root) => Ok(Outcome::CheckAgain),
                None => this.remove_if_orphaned(root, run, now).await,
            };
            outcome.map(|outcome| (number, outcome))
        };
        let outcomes: Vec<_> = stream::iter(due).map(look_at).buffer_unordered(CONCURRENT_RUNS).try_collect().await?;

        let mut removed = 0;
        for (number, outcome) in outcomes {
            let (root, run) = self.old.runs.get_index_mut(number).expect("nothing has been taken out yet");
            match outcome {
                Outcome::Removed(until) => {
                    removed += 1;
                    self.requests.forget(root, until);
                    run.messages.retain(|message| message.time > until);
                    run.record = None;
                    run.is_known = false;
                }
                Outcome::RecordRemoved => {
                    run.record = None;
                    run.is_known = false;
                }
                Outcome::Known => {
                    run.record = None;
                    run.is_known = true;
                }
                Outcome::CheckAgain => run.check_at = now + self.recheck_after,
            }
        }
        self.old.runs.retain(|_, run| run.record.is_some() || !run.messages.is_empty());
        Ok(removed)
    }

    /// A failure is ignored, because a full store refuses the list just when removing runs matters most.
    async fn list_ended_logs(&self, due: &[usize]) {
        let records = due.iter().filter_map(|number| Some(&self.old.runs[*number].record.as_deref()?.1));
        let ended = records.filter(|record| record.was_parked && record.status.is_finished());
        let logs: Vec<LogId> = ended.map(|record| (record.first_sequence, record.created_at)).collect();
        if let Err(error) = self.bus.ended_logs().add(&logs).await {
            tracing::debug!("cannot list the logs that expire: {}", error.message());
        }
    }

    /// Whether a log is known to have ended, whatever is left of it says.
    async fn has_ended(&self, log: LogId) -> Result<bool> {
        Ok(self.ended_logs.get_or_try_init(|| self.bus.ended_logs().all()).await?.contains(&log))
    }

    /// Removes a run whose record says that it has ended, or that it is pending although its request was refused.
    async fn remove_if_ended(
        &self,
        run: &OldRun,
        stored: OldMessage,
        record: &IndexRecord,
        now: Timestamp,
    ) -> Result<Outcome> {
        let is_finished = record.status.is_finished();
        if is_finished && self.requests.has_any_for_leader(&self.bus, &record.root_id).await? {
            return Ok(Outcome::CheckAgain);
        }
        // A run's input may have been stored well before its request.
        let is_fully_remembered =
            self.dropped_until.is_none_or(|dropped| record.created_at > dropped + late_write_delay(&self.bus));
        // Deletes by sequence are safe even if the record has been replaced since it was read.
        let needs_current_record = !is_finished || !is_fully_remembered;
        if needs_current_record && !self.old.still_has(stored).await? {
            return Ok(Outcome::Known);
        }
        if !is_finished && !Box::pin(was_refused(&self.bus, record)).await? {
            return Ok(Outcome::CheckAgain);
        }
        if record.session.is_some() {
            Box::pin(remove_session_without_entries(&self.bus, record, now)).await?;
        }
        // The id of a refused request may be used again at once.
        let until = if is_finished { stored.time + grace(&self.bus) } else { stored.time };
        // An agent would run such a task again once its result slot is gone.
        self.old.delete(self.requests.for_agents(&record.root_id, until)).await?;
        if is_fully_remembered {
            let is_in_log = |message: &OldMessage| message.is_log_entry() && message.sequence <= record.last_sequence;
            let own = run.messages.iter().filter(|message| message.time <= until || is_in_log(message));
            self.old.delete(own.copied().collect()).await?;
            self.old.delete(vec![stored]).await?;
        } else {
            // A purge is slow, and the broker does one at a time.
            static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
            let _guard = ONE_AT_A_TIME.lock().await;
            if self.old.has_reconnected() {
                return Ok(Outcome::CheckAgain);
            }
            Box::pin(self.bus.eraser().remove_run(&record.root_id, self.old.ends())).await?;
        }
        Ok(Outcome::Removed(until))
    }

    /// Removes a record that says that its run goes on, if that run has ended or has no log. The run was removed, and
    /// the broker has [revived](StreamCopy) one of its earlier records.
    async fn remove_if_revived(&self, run: &OldRun, stored: OldMessage, record: &IndexRecord) -> Result<Outcome> {
        if !self.has_ended((record.first_sequence, record.created_at)).await? && self.has_log(run, record).await? {
            Box::pin(self.index_if_finished(record)).await?;
            return Ok(Outcome::Known);
        }
        self.old.delete(vec![stored]).await?;
        Ok(Outcome::RecordRemoved)
    }

    /// A broker that revives an earlier record may still have the whole log, which would then never expire.
    async fn index_if_finished(&self, record: &IndexRecord) -> Result<()> {
        let (mut log, mut state) = (Log::new(&self.bus, &record.root_id, &record.run_id, record.first_sequence), None);
        if !log.continues_after(record.last_sequence).await? {
            return Ok(());
        }
        match (log.catch_up(&mut state).await, state) {
            (Ok(_), Some(run)) if run.finished.is_some() => {
                self.bus.index().put(&IndexRecord::of(&run, log.first, log.last)).await
            }
            (Err(error), _) if error.kind() != ErrorKind::Unreadable => Err(error),
            _ => Ok(()),
        }
    }

    async fn has_log(&self, run: &OldRun, record: &IndexRecord) -> Result<bool> {
        if run.messages.iter().any(|message| message.is_log_entry() && message.sequence == record.first_sequence) {
            return Ok(true);
        }
        let (mut log, mut state) = (Log::new(&self.bus, &record.root_id, &record.run_id, record.first_sequence), None);
        match Box::pin(log.catch_up(&mut state)).await {
            Ok(_) => Ok(state.is_some()),
            Err(error) if error.kind() == ErrorKind::Unreadable => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Removes the messages of a root that has no index record, unless it is a run that can go on. They were written
    /// after their run was removed, or for a request that was never sent, or a killed broker has brought them back.
    async fn remove_if_orphaned(&self, root: &str, run: &OldRun, now: Timestamp) -> Result<Outcome> {
        if self.bus.index().has_anything_for(root).await? {
            return Ok(Outcome::Known);
        }
        if run.messages.iter().any(|message| self.may_await_its_request(message, now)) {
            return Ok(Outcome::CheckAgain);
        }
        match Box::pin(Log::read(&self.bus, root, root)).await {
            Ok((log, _)) if log.forgotten_at().is_some() => return Ok(Outcome::Known),
            Ok((log, Some(state))) if self.has_ended((log.first, state.start.created_at)).await? => {}
            // The index may have been lost, and a parked run needs only its log.
            Ok((_, Some(state))) if !state.is_active() => match self.kept_until(&state) {
                None => return Ok(Outcome::Known),
                Some(until) if until > now => return Ok(Outcome::CheckAgain),
                Some(_) => {}
            },
            Err(error) if error.kind() != ErrorKind::Unreadable => return Err(error),
            _ => {}
        }
        self.old.delete(run.messages.clone()).await?;
        Ok(Outcome::Removed(now))
    }

    /// For a run without an index record: a retention after it has ended, or after an alarm should have woken it.
    fn kept_until(&self, state: &Run) -> Option<Timestamp> {
        let ended_at = state.finished.as_ref().map(|finished| finished.at);
        ended_at.or_else(|| state.next_alarm(self.bus.limits.lease.0)).map(|time| time + self.bus.limits.retention.0)
    }

    /// A client stores a large input before the request that refers to it.
    fn may_await_its_request(&self, message: &OldMessage, now: Timestamp) -> bool {
        message.is_chunk() && message.time + late_write_delay(&self.bus) > now
    }

    /// Of the roots that have chunks or a log, and no index record, those for which a frame waits in an inbox. This is
    /// read before the index and the logs are, since a leader writes both before it acknowledges the request.
    async fn find_queued(&self, due: &[usize], now: Timestamp) -> Result<BTreeSet<String>> {
        let may_be_orphaned = |run: &OldRun| {
            run.messages.iter().any(|message| message.is_chunk() || message.is_log_entry())
                && !run.messages.iter().any(|message| self.may_await_its_request(message, now))
        };
        let runs = due.iter().filter_map(|number| self.old.runs.get_index(*number));
        let candidates = runs.filter(|(_, run)| run.record.is_none() && may_be_orphaned(run));
        let roots: Vec<String> = candidates.map(|(root, _)| root.clone()).collect();
        let if_unindexed = |root: String| async move {
            self.bus.index().has_anything_for(&root).await.map(|is_indexed| (!is_indexed).then_some(root))
        };
        let found: Vec<_> = stream::iter(roots).map(if_unindexed).buffered(CONCURRENT_RUNS).try_collect().await?;
        let unindexed: BTreeSet<String> = found.into_iter().flatten().collect();
        if unindexed.is_empty() {
            return Ok(unindexed);
        }
        Ok(self.bus.eraser().queued_for_runs(&unindexed).await?.into_iter().map(|frame| frame.root).collect())
    }

    /// If the runs that outlast the retention have too many messages, forgets those of the oldest. Such a run is later
    /// removed by its subjects, which is much slower.
    fn limit_memory(&mut self) {
        let most = (self.bus.memory_limits.budget / 16 / BYTES_PER_MESSAGE) as usize;
        let outlasts = |run: &OldRun| run.is_known && run.record.is_none();
        let count: usize = self.old.runs.values().filter(|run| outlasts(run)).map(|run| run.messages.len()).sum();
        let mut excess = count.saturating_sub(most);
        if excess == 0 {
            return;
        }
        self.old.runs.retain(|_, run| {
            if excess == 0 || !outlasts(run) {
                return true;
            }
            excess = excess.saturating_sub(run.messages.len());
            let began = run.messages.iter().map(|message| message.time).min();
            self.dropped_until = self.dropped_until.max(began);
            false
        });
    }
}
