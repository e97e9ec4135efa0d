//! Following a run. Updates come from the run's log, and notifications only make them come sooner, so a lost
//! notification loses nothing that was logged.

mod poll;
mod updates;

use std::collections::VecDeque;

use self::poll::Poll;
use self::updates::ReportedStep;
pub use self::updates::Update;
use super::find::forgotten;
use super::request::conflict;
use super::text::TextFeed;
use super::{Client, Found};
use crate::bus::{Listener, Log, Notification, Raw, TextPosition};
use crate::error::{Error, Result};
use crate::protocol::{Address, Body, Progress};
use crate::run::{Report, Run, RunStatus};

/// What [`Watch::next_notice`] gives.
#[cfg(feature = "cli")]
pub(crate) enum Notice {
    /// An [`Update::Progress`] or an [`Update::Reset`].
    Progress(Box<Update>),
    Changed,
    Ended,
}

/// The updates of one run, from its start.
///
/// [`Client::submit`] and [`Client::watch`] return one. Call [`next`](Self::next) until it gives [`Update::Done`], or
/// call [`finish`](Self::finish) to get only the report. Dropping a watch does not affect the run.
pub struct Watch {
    client: Client,
    run_id: String,
    log: Log,
    /// The run's state, or `None` while its log is empty.
    run: Option<Run>,
    /// The digest of this client's request, if the client chose the run's id.
    expected_digest: Option<String>,
    listener: Listener,
    /// The sequence at which the run's TASK was last seen in the leader's inbox.
    pub(super) message: Option<u64>,
    /// How many checks in a row have found neither that TASK nor a log.
    misses: u32,
    /// How many reads of the log have failed since the last that found the run.
    failed_reads: u32,
    /// The report of a run whose request the leader has refused.
    refusal: Option<Box<Report>>,
    /// Whether an announcement may have been missed, so that the log must be read from the broker.
    stale: bool,
    poll: Poll,
    /// The log entries that the broker has announced, and that have not been applied yet.
    announced: VecDeque<Raw>,
    /// The updates that `next` has yet to return.
    queue: VecDeque<Update>,
    text: TextFeed,
    /// The updates about text that `next` has yet to return. They come before the others.
    text_queue: VecDeque<(Update, Option<TextPosition>)>,
    /// How far the text has been returned.
    text_position: Option<TextPosition>,
    /// How many of the run's results and decisions have been queued so far.
    results: usize,
    decisions: usize,
    /// The steps as they were last reported.
    steps: Vec<ReportedStep>,
    /// Whether a run that waits for a person counts as done.
    stop_at_wait: bool,
}

impl Watch {
    pub(super) async fn new(
        client: &Client,
        run_id: &str,
        log: Log,
        run: Option<Run>,
        expected_digest: Option<String>,
    ) -> Result<Self> {
        let listener = client.bus.live().watch_run(&Address::of_run(log.root(), run_id)).await?;
        let watch = Self { run, stale: true, ..Self::before_submit(client, run_id, log, listener, expected_digest) };
        watch.check_request()?;
        Ok(watch)
    }

    /// A watch for a run that is about to be submitted. Its listener has subscribed before the run begins, so the log
    /// need not be read at first, unless a run with the same id may exist.
    pub(super) fn before_submit(
        client: &Client,
        run_id: &str,
        log: Log,
        listener: Listener,
        expected_digest: Option<String>,
    ) -> Self {
        Self {
            listener,
            text: TextFeed::new(&client.bus, log.root()),
            text_queue: VecDeque::new(),
            text_position: None,
            client: client.clone(),
            run_id: run_id.to_owned(),
            log,
            run: None,
            message: None,
            misses: 0,
            failed_reads: 0,
            refusal: None,
            stale: expected_digest.is_some(),
            poll: Poll::new(),
            expected_digest,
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

    /// Leaves out the results, the decisions and the text that are stored already.
    #[cfg(feature = "cli")]
    pub(crate) fn only_new(mut self) -> Self {
        if let Some(run) = &self.run {
            self.results = run.attempts.len();
            self.decisions = run.decisions_from(0).len();
        }
        self.text.reader.skip_earlier();
        self
    }

    /// Leaves out the first results and decisions, and the text, that an earlier watch has returned.
    #[cfg(feature = "cli")]
    pub(crate) fn after(mut self, results: usize, decisions: usize, text_position: Option<TextPosition>) -> Self {
        self.text.reader.resume_after(text_position);
        Self { results, decisions, text_position, ..self }
    }

    /// What to give to [`Self::after`], to go on after the last update.
    #[cfg(feature = "cli")]
    pub(crate) fn text_position(&self) -> Option<TextPosition> {
        self.text_position
    }

    /// The next update. It waits out any outage of the broker, and is safe to cancel.
    pub async fn next(&mut self) -> Result<Update> {
        loop {
            if let Some((update, position)) = self.text_queue.pop_front() {
                self.text_position = position.or(self.text_position);
                return Ok(update);
            }
            if let Some(update) = self.queue.pop_front() {
                return Ok(update);
            }
            // Progress that has arrived already is returned first, because it was sent before the new log entries.
            while let Some(notification) = self.listener.ready().await {
                if let Some(update) = self.handle_notification(notification) {
                    return Ok(update);
                }
            }
            self.refresh().await?;
            let update = match self.queue_updates().await {
                Err(error) if error.is_retryable() => self.listen().await,
                Err(error) => return Err(self.client.unless_expired(self.log.root(), error).await),
                Ok(()) if self.queue.is_empty() && self.text_queue.is_empty() => self.finish_or_listen().await?,
                Ok(()) => None,
            };
            if let Some(update) = update {
                return Ok(update);
            }
        }
    }

    /// Like [`Self::next`], but it says only that the log has grown, and so loads no result. `seen` is the length of
    /// the log at the last [`Notice::Changed`], which this keeps up to date.
    #[cfg(feature = "cli")]
    pub(crate) async fn next_notice(&mut self, seen: &mut usize) -> Result<Notice> {
        loop {
            if let Some((update, position)) = self.text_queue.pop_front() {
                self.text_position = position.or(self.text_position);
                return Ok(Notice::Progress(Box::new(update)));
            }
            while let Some(notification) = self.listener.ready().await {
                if let Some(update) = self.handle_notification(notification) {
                    return Ok(Notice::Progress(Box::new(update)));
                }
            }
            self.refresh().await?;
            if let Some(run) = &self.run {
                match Box::pin(self.text.next(&self.run_id, run)).await {
                    Err(error) if !error.is_retryable() => return Err(error),
                    Err(_) => {}
                    Ok(updates) if !updates.is_empty() => {
                        self.text_queue.extend(updates);
                        continue;
                    }
                    Ok(_) if run.finished.is_some() => return Ok(Notice::Ended),
                    Ok(_) if std::mem::replace(seen, self.log.length) != self.log.length => return Ok(Notice::Changed),
                    Ok(_) => {}
                }
            }
            if self.refusal.is_some() {
                return Ok(Notice::Ended);
            }
            if let Some(update) = self.listen().await {
                return Ok(Notice::Progress(Box::new(update)));
            }
        }
    }

    /// Whether a task of the watched run has had its last result so far.
    #[cfg(feature = "cli")]
    pub(crate) fn is_task_closed(&self, task_id: &str) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_task_closed(task_id))
    }

    /// Waits until the run has ended or waits for a person.
    pub async fn finish(mut self) -> Result<Report> {
        self.wait_for_report().await
    }

    pub(super) fn has_begun(&self) -> bool {
        self.run.is_some()
    }

    /// As [`Self::finish`], without consuming the watch. Safe to cancel.
    pub(super) async fn wait_for_report(&mut self) -> Result<Report> {
        loop {
            self.refresh().await?;
            if let Some(Update::Done(report)) = self.finish_or_listen().await? {
                return Ok(*report);
            }
        }
    }

    /// Waits until `settled` is true of the run, or the run has ended.
    pub(super) async fn wait_until(&mut self, settled: impl Fn(&Run) -> bool) -> Result<&Run> {
        self.refresh().await?;
        while !self.run.as_ref().is_some_and(|run| run.finished.is_some() || settled(run)) {
            self.listen().await;
            self.refresh().await?;
        }
        Ok(self.run.as_ref().expect("the loop ends only with a run"))
    }

    /// Returns [`Update::Done`] if the watch is over. Otherwise waits as [`Self::listen`] does.
    async fn finish_or_listen(&mut self) -> Result<Option<Update>> {
        if let Some(report) = &self.refusal {
            return Ok(Some(Update::Done(report.clone())));
        }
        let is_over = |run: &&Run| run.finished.is_some() || (self.stop_at_wait && run.status() == RunStatus::Waiting);
        if let Some(run) = self.run.as_ref().filter(is_over) {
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

    /// Waits for one notification, and returns it if it is progress. A reconnect, or a pause with no notification,
    /// marks the log as stale.
    async fn listen(&mut self) -> Option<Update> {
        tokio::select! {
            notification = self.listener.next() => return self.handle_notification(notification),
            () = self.client.bus.restored() => self.poll = Poll::new(),
            () = self.poll.wait() => {}
        }
        self.stale = true;
        None
    }

    fn handle_notification(&mut self, notification: Notification) -> Option<Update> {
        self.poll = Poll::new();
        let frame = match notification {
            Notification::Logged(entry) => {
                self.announced.extend(entry);
                return None;
            }
            Notification::Frame(frame) => frame,
        };
        let Body::Progress(Progress { fraction, note, chunk, stored, step, .. }) = frame.body else { return None };
        self.text.is_due |= stored;
        let run_id = frame.address.run;
        let step = step.unwrap_or_default();
        (!stored).then_some(Update::Progress {
            run_id,
            step,
            fraction,
            note,
            chunk,
            task_id: None,
            agent: None,
            offset: None,
        })
    }

    /// Brings `run` up to date. An error that is retryable is left for the next call.
    async fn refresh(&mut self) -> Result<()> {
        // A task's text is stored before its result, so whatever the log says next, the text is read first.
        self.text.is_due |= self.stale || !self.announced.is_empty();
        while let Some(entry) = self.announced.front() {
            match self.log.apply_announced(entry, &mut self.run).await {
                Err(error) if !error.is_retryable() => {
                    return Err(self.client.unless_expired(self.log.root(), error).await);
                }
                Ok(true) => {}
                Ok(false) | Err(_) => self.stale = true,
            }
            self.announced.pop_front();
        }
        if self.stale {
            let length_before = self.log.length;
            match Box::pin(self.log.catch_up(&mut self.run)).await {
                Err(error) if !error.is_retryable() => {
                    return Err(self.client.unless_expired(self.log.root(), error).await);
                }
                Err(error) => {
                    self.warn_if_lasting(&error);
                    Box::pin(self.check_still_there(false)).await?;
                }
                Ok(_) if self.run.is_some() => (self.misses, self.failed_reads) = (0, 0),
                Ok(_) => Box::pin(self.check_still_there(true)).await?,
            }
            if let Some(at) = self.log.forgotten_at() {
                return Err(forgotten(&self.run_id, at));
            }
            if self.log.length != length_before || self.misses > 0 || self.failed_reads > 0 {
                self.poll = Poll::new();
            }
            self.stale = false;
        }
        self.check_request()
    }

    /// A watch never gives up on the broker, so it must say why it shows nothing. A lost connection is logged already.
    fn warn_if_lasting(&mut self, error: &Error) {
        self.failed_reads = if self.client.is_connected() { self.failed_reads + 1 } else { 0 };
        if self.failed_reads % 60 == 10 {
            tracing::warn!("cannot read the log of run {} yet, and will keep trying: {}", self.run_id, error.message());
        }
    }

    /// Notices that a run has vanished. A run with no log must have a TASK in the leader's inbox. If several checks in
    /// a row find neither, the run will never end, so the watch fails, or reports the leader's refusal.
    async fn check_still_there(&mut self, has_read_the_log: bool) -> Result<()> {
        let client = &self.client;
        let max_misses = if client.bus.is_clustered() { 30 } else { 3 };
        let is_gone = if !has_read_the_log {
            // The read may have failed because the broker has come back with no streams.
            client.is_connected() && matches!(client.bus.provisioning().is_done().await, Ok(false))
        } else if let Some(message) = self.message
            && !matches!(client.pending_at(message, &self.run_id).await, Ok(None))
        {
            false
        } else {
            match client.try_find(&self.run_id).await {
                Ok(Some((_, Found::Pending(pending)))) => {
                    self.message = Some(pending.message);
                    false
                }
                // Only the last check believes a refusal, because the index record may still be that of an earlier
                // request with the same id.
                Ok(Some((_, Found::Refused(report)))) if self.misses + 1 == max_misses => {
                    self.refusal = Some(report);
                    false
                }
                Ok(None | Some((_, Found::Refused(_)))) => true,
                Ok(Some((_, Found::Started(_)))) | Err(_) => false,
            }
        };
        self.misses = if is_gone { self.misses + 1 } else { 0 };
        if self.misses < max_misses {
            return Ok(());
        }
        Err(Error::usage(format!("run `{}` is no longer on the broker", self.run_id))
            .help("it has expired, or the broker has come back empty or from an older copy; submit it again"))
    }

    /// Fails if the run was started by a different request. When two requests race for one id, the leader takes the
    /// first.
    fn check_request(&self) -> Result<()> {
        match (&self.run, &self.expected_digest) {
            // The leader could not read the request, so it has no digest. The run fails and says why.
            (Some(run), _) if run.start.request.is_empty() => Ok(()),
            (Some(run), Some(expected_digest)) if run.start.request != *expected_digest => Err(conflict(&self.run_id)),
            _ => Ok(()),
        }
    }
}
