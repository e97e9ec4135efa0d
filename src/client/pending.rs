//! What becomes of a request between its submit and its run: it waits, a leader moves it, or a leader refuses it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::{Client, Found};
use crate::bus::{IndexRecord, Log};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Body, LEADER, OPERATOR, Payload, ReplicaState, Timestamp};
use crate::run::Report;
use crate::sync::lock;

/// A TASK in the leader's inbox.
pub(crate) struct Pending {
    pub target: String,
    /// Not loaded yet.
    pub input: Payload,
    pub stored_at: Timestamp,
    pub message: u64,
    /// Whether a leader has put it in the queue of its target.
    pub is_queued: bool,
}

impl Client {
    pub(super) async fn try_find(&self, run_id: &str) -> Result<Option<(Log, Found)>> {
        let mut listing = self.bus.index().find(run_id).await?;
        loop {
            // Read before the log: a TASK that is gone by now has left a log behind, or a newer record.
            let pending = match listing.as_ref().and_then(|listing| listing.message) {
                Some(message) => self.pending_at(message, run_id).await?,
                None => None,
            };
            let (log, run) = Log::of_listed(&self.bus, run_id, listing.clone()).await?;
            let gone = match (run, pending, listing) {
                (Some(run), ..) => return Ok(Some((log, Found::Started(Box::new(run))))),
                (None, Some(pending), _) => return Ok(Some((log, Found::Pending(pending)))),
                (None, None, Some(listing)) if listing.message.is_some() => listing,
                (None, None, _) => return Ok(None),
            };
            listing = self.bus.index().get(&gone.root_id, run_id).await?;
            if listing.as_ref() == Some(&gone) {
                return Ok(Some((log, Found::Refused(Box::new(self.refusal_report(&gone).await?)))));
            }
        }
    }

    pub(super) async fn pending_at(&self, message: u64, run_id: &str) -> Result<Option<Pending>> {
        let Some(queued) = self.bus.inboxes().get(message).await? else { return Ok(None) };
        let Some(Body::Task(task)) =
            queued.frame.ok().filter(|frame| frame.address.task == run_id).map(|frame| frame.body)
        else {
            return Ok(None);
        };
        let is_queued = task.moved.is_some();
        let stored_at = task.moved.map_or(queued.raw.time, |moved| moved.stored_at);
        Ok(Some(Pending { target: task.target.unwrap_or_default(), input: task.input, stored_at, message, is_queued }))
    }

    async fn refusal_report(&self, listing: &IndexRecord) -> Result<Report> {
        let why = match self.why_refused(listing.message.unwrap_or_default()).await? {
            Some(why) => format!("the leader refused the request ({why})"),
            None => "the request is gone from the leader's inbox, and began no run".to_owned(),
        };
        let pending = Report::pending(&listing.run_id, &listing.target, serde_json::Value::Null, listing.created_at);
        Ok(pending.refused(format!("{why}; nothing ran, so submit it again once that is mended")))
    }

    /// What a leader has said of the message that was at this sequence, if it has refused it.
    pub(super) async fn why_refused(&self, message: u64) -> Result<Option<String>> {
        let letter = self.bus.dead_letters().refusal_in_inbox(LEADER, Some(message)).await?;
        Ok(letter.map(|letter| format!("{}: {}", letter.cause, letter.detail)))
    }

    /// Refuses to send what a running leader would only make a dead letter of. A leader takes a moment to notice a
    /// changed `identities.toml`, and one that has just been killed a while to be known for dead.
    pub(super) async fn check_trust(&self) -> Result<()> {
        const GOOD_FOR: Duration = Duration::from_secs(5);
        {
            let mut trusted_at = lock(&self.trusted_at);
            if self.bus.identity() != OPERATOR || trusted_at.is_some_and(|at| at.elapsed() < GOOD_FOR) {
                return Ok(());
            }
            // Whoever comes meanwhile need not look too, unless the last look has failed.
            *trusted_at = trusted_at.map(|_| Instant::now());
        }
        self.bus.refresh_keys()?;
        let (key, limits) = (self.bus.public_key(), &self.bus.limits);
        let give_up_at = Instant::now() + limits.dead_after.0 + limits.heartbeat.0;
        loop {
            // Whatever keeps the broker from answering, the send will meet it too, and say it better.
            let leaders = tokio::time::timeout(Duration::from_secs(1), self.bus.presence().list(LEADER)).await;
            let mut leaders = leaders.ok().and_then(Result::ok).unwrap_or_default().into_iter();
            let doubter = leaders.find(|seen| {
                let heartbeat = &seen.heartbeat;
                seen.is_alive(&self.bus)
                    && heartbeat.state == ReplicaState::Serving
                    && heartbeat.edition > 0
                    && !heartbeat.trusts.contains(&key)
            });
            *lock(&self.trusted_at) = doubter.is_none().then(Instant::now);
            match doubter {
                None => return Ok(()),
                Some(seen) if Instant::now() > give_up_at => {
                    let cause = format!(
                        "nothing was sent, because {} does not trust the operator's key {key}",
                        seen.heartbeat.replica
                    );
                    return Err(Error::new(ErrorKind::Denied, cause)
                        .help("deploy this project's identities.toml to every leader"));
                }
                Some(_) => sleep(limits.heartbeat.0 / 4).await,
            }
        }
    }
}
