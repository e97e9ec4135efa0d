//! Loads the earlier turns of a session, and stores a new one. A turn is JSON text that only its agent parses.
//!
//! All but the smallest turns are stored once under the session. So the leader, the run's log and the task carry only
//! references, whatever files and results the conversation has had.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::job::Job;
use crate::bus::{Bus, retry_forever};
use crate::chat::history;
use crate::error::{Error, ErrorKind};
use crate::protocol::{Exchange, TaskError, Transcript, TurnText, code};

/// Above this size, a turn is worth one more read in each task that recalls it.
const MAX_INLINE_BYTES: usize = 2048;

/// The agent's turns in the session of a task.
pub(crate) struct Turns<'a> {
    job: &'a Job,
    bus: &'a Bus,
    session: &'a str,
}

impl<'a> Turns<'a> {
    /// `None` if the task is in no session.
    pub fn of(job: &'a Job) -> Option<Self> {
        let session = job.address.session.as_deref().filter(|_| job.address.is_in_run())?;
        Some(Self { job, bus: job.bus()?, session })
    }

    /// The last `count` turns. One that cannot be read must not fail the rest of its session, so it is `None`.
    pub async fn recall<T>(&self, count: usize, read: fn(&str) -> Option<T>) -> Result<Vec<Option<T>>, TaskError> {
        let latest = history::latest(&self.job.shared().history, self.bus.identity(), count);
        let texts = try_join_all(latest.into_iter().map(|turn| self.load(turn))).await.map_err(broker_error)?;
        Ok(texts.into_iter().map(|text| read(&text?)).collect())
    }

    async fn load(&self, turn: &Transcript) -> Result<Option<Arc<str>>, Error> {
        let blob = match turn.with_files.as_ref().unwrap_or(&turn.text) {
            TurnText::Inline(text) => return Ok(Some(text.as_str().into())),
            TurnText::Blob(blob) => blob,
        };
        match retry_forever("read a turn", || self.bus.sessions().load_text(self.session, blob)).await {
            Ok(text) => Ok(Some(text)),
            Err(error) if error.kind() == ErrorKind::Unreadable => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Stores a task's own turn, and returns it for its result. The session gains it only if the run succeeds.
    pub async fn record(&self, text: String, with_files: Option<String>) -> Result<Exchange, TaskError> {
        let mut transcript = Transcript { text: self.store(text).await?, with_files: None };
        if let Some(text) = with_files {
            transcript.with_files = Some(self.store(text).await?);
        }
        Ok(Exchange { name: self.bus.identity().to_owned(), transcript: Some(transcript), ..Exchange::default() })
    }

    async fn store(&self, text: String) -> Result<TurnText, TaskError> {
        if self.job.replay.is_some() {
            // The session never gains this turn, and nothing may be stored under it.
            return Ok(TurnText::Inline(String::new()));
        }
        if text.len() <= MAX_INLINE_BYTES {
            return Ok(TurnText::Inline(text));
        }
        let stored = retry_forever("store a turn", || self.bus.sessions().store_text(self.session, &text)).await;
        stored.map(TurnText::Blob).map_err(broker_error)
    }
}

fn broker_error(error: Error) -> TaskError {
    TaskError::retryable(code::AGENT, format!("the session's history is out of reach: {}", error.message()))
}
