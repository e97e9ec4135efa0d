//! Finding a run by its id. A run that has no log yet is found through its request in the leader's inbox, where the
//! request waits until a leader starts the run, moves the request to a queue, or refuses it.

use super::{Client, check_id};
use crate::bus::{IndexRecord, Log};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Body, LEADER, Labels, Payload, Priority, Timestamp};
use crate::run::{Report, Run};

/// How far a run has come.
pub(crate) enum Found {
    Pending(Pending),
    /// The run is in the index, but its request has left the inbox without starting it.
    Refused(Box<Report>),
    Started(Box<Run>),
}

impl Found {
    pub fn started(self) -> Option<Run> {
        match self {
            Self::Started(run) => Some(*run),
            Self::Pending(_) | Self::Refused(_) => None,
        }
    }
}

/// What an id stands for.
pub(super) enum Lookup {
    Found(Box<Log>, Found),
    /// A run that was forgotten at this time.
    Forgotten(Timestamp),
    Unknown,
}

pub(super) fn unknown(run_id: &str) -> Error {
    Error::not_found(format!("there is no run `{run_id}`")).help("`muster runs list` shows the runs that are kept")
}

pub(super) fn forgotten(run_id: &str, at: Timestamp) -> Error {
    Error::not_found(format!("there is no run `{run_id}`: it was forgotten at {at}"))
        .help("a forgotten run cannot be brought back; submit a new one")
}

/// A request for a run: a TASK in the leader's inbox.
pub(crate) struct Pending {
    pub target: String,
    /// The input, which is not loaded.
    pub input: Payload,
    /// When the broker first stored the request.
    pub stored_at: Timestamp,
    /// The TASK's sequence in the inbox stream.
    pub message: u64,
    /// Whether a leader has moved the request to the queue of its target.
    pub is_queued: bool,
    pub session: Option<String>,
    pub labels: Labels,
    pub priority: Priority,
    #[cfg(feature = "cli")]
    pub replay_id: Option<String>,
}

impl Client {
    /// A reader that is slow, or was cut off, may find a run partly removed. This turns that error into its cause.
    pub(super) async fn unless_expired(&self, root: &str, error: Error) -> Error {
        if error.kind() == ErrorKind::Unreadable && matches!(Box::pin(self.has_expired(root)).await, Ok(true)) {
            return Error::not_found(format!("there is no run `{root}`: it has expired while it was being read"))
                .help("to keep runs for longer, raise `limits.retention`");
        }
        error
    }

    async fn has_expired(&self, root: &str) -> Result<bool> {
        match self.bus.index().get(root, root).await? {
            Some(record) => Ok(record.has_expired(self.bus.limits.retention.0, Timestamp::now())),
            None => Ok(!Log::new(&self.bus, root, root, 0).continues_after(0).await?),
        }
    }

    /// Finds a run, with the position in its log up to which it was read. An unknown run is an error.
    pub(crate) async fn find(&self, run_id: &str) -> Result<(Log, Found)> {
        if check_id("a run", run_id).is_err() || !self.bus.provisioning().is_done().await? {
            return Err(unknown(run_id));
        }
        match self.look_up(run_id).await? {
            Lookup::Found(log, found) => Ok((*log, found)),
            Lookup::Forgotten(at) => Err(forgotten(run_id, at)),
            Lookup::Unknown => Err(unknown(run_id)),
        }
    }

    /// Finds the run that has an id, if one does. A forgotten run still takes up its id, which is an error here.
    pub(super) async fn try_find(&self, run_id: &str) -> Result<Option<(Log, Found)>> {
        match self.look_up(run_id).await? {
            Lookup::Found(log, found) => Ok(Some((*log, found))),
            Lookup::Forgotten(at) => {
                let cause = format!("run `{run_id}` was forgotten at {at}, and its id cannot be used again yet");
                let retention = self.bus.limits.retention;
                Err(Error::conflict(cause).help(format!(
                    "give the new run another id; this one is free after `limits.retention`, {retention}"
                )))
            }
            Lookup::Unknown => Ok(None),
        }
    }

    pub(super) async fn look_up(&self, run_id: &str) -> Result<Lookup> {
        let mut record = self.bus.index().find(run_id).await?;
        loop {
            // The inbox is read before the log. If a leader has taken the TASK by now, it has left either a log or a
            // newer index record.
            let pending = match record.as_ref().and_then(|record| record.message) {
                Some(message) => self.pending_at(message, run_id).await?,
                None => None,
            };
            let (log, run) = Log::read_indexed(&self.bus, run_id, record.clone()).await?;
            let log = Box::new(log);
            if let Some(at) = log.forgotten_at() {
                return Ok(Lookup::Forgotten(at));
            }
            if let Some(run) = run {
                return Ok(Lookup::Found(log, Found::Started(Box::new(run))));
            }
            if let Some(pending) = pending {
                return Ok(Lookup::Found(log, Found::Pending(pending)));
            }
            let Some(previous) = record.filter(|record| record.message.is_some()) else { return Ok(Lookup::Unknown) };
            // The record names a TASK that is gone. Unless the record has changed since, the request was refused.
            record = self.bus.index().get(&previous.root_id, run_id).await?;
            if record.as_ref() == Some(&previous) {
                return Ok(Lookup::Found(log, Found::Refused(Box::new(self.refusal_report(&previous).await?))));
            }
        }
    }

    /// The request for a run, if it is still at the sequence `message` in the inbox stream.
    pub(super) async fn pending_at(&self, message: u64, run_id: &str) -> Result<Option<Pending>> {
        let Some(queued) = self.bus.inboxes().get(message).await? else { return Ok(None) };
        let Ok(frame) = queued.frame else { return Ok(None) };
        let task = match frame.body {
            Body::Task(task) if frame.address.task == run_id => task,
            _ => return Ok(None),
        };
        let is_queued = task.moved.is_some();
        let target = task.run_target().unwrap_or_default().to_owned();
        let stored_at = task.moved.map_or(queued.raw.time, |moved| moved.stored_at);
        Ok(Some(Pending {
            target,
            input: task.input,
            stored_at,
            message,
            is_queued,
            session: frame.address.session,
            labels: task.labels,
            priority: task.priority,
            #[cfg(feature = "cli")]
            replay_id: task.replay.map(|replay| replay.id),
        }))
    }

    async fn refusal_report(&self, record: &IndexRecord) -> Result<Report> {
        let why = match self.why_refused(record.message.unwrap_or_default()).await? {
            Some(why) => format!("the leader refused the request ({why})"),
            None => "the request is gone from the leader's inbox, and began no run".to_owned(),
        };
        let pending = Report::pending(&record.run_id, &record.target, serde_json::Value::Null, record.created_at);
        Ok(pending.refused(format!("{why}; nothing ran, so submit it again once that is mended")))
    }

    /// Why a leader refused the message that had this sequence, if its dead letters say.
    pub(super) async fn why_refused(&self, message: u64) -> Result<Option<String>> {
        let letter = self.bus.dead_letters().refusal_in_inbox(LEADER, Some(message)).await?;
        Ok(letter.map(|letter| format!("{}: {}", letter.cause, letter.detail)))
    }
}
