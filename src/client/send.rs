//! Sending a request, an answer or a cancel to the leader's inbox.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{BROKER_TIMEOUT, Client};
use crate::bus::ReplicaStatus;
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Address, Body, LEADER, OPERATOR, ReplicaState, new_id};
use crate::sync::lock;

/// How long the finding that the leaders trust this client's key, or know a feature, is relied on.
const TRUST_LIFETIME: Duration = Duration::from_secs(5);

/// The leaders as a client has last read them.
pub(super) struct ListedLeaders {
    leaders: Vec<ReplicaStatus>,
    /// When that read ended.
    at: Instant,
}

impl Client {
    /// Stores a frame in the leader's inbox, and returns its sequence. It retries through a short outage, but fails at
    /// once if the inbox is full.
    pub(super) async fn send(&self, lane: &Lane, address: &Address, body: Body, trace: Option<&str>) -> Result<u64> {
        self.check_trust().await?;
        let dedup_id = new_id();
        let send = || self.bus.inboxes().send(LEADER, lane, address, body.clone(), trace, Some(&dedup_id));
        self.through_short_outage(send).await
    }

    /// Repeats a request that is safe to repeat, until the broker confirms it or has been away for too long.
    pub(super) async fn through_short_outage<T, F: Future<Output = Result<T>>>(
        &self,
        write: impl Fn() -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + BROKER_TIMEOUT;
        loop {
            let restored = self.bus.restored();
            let sent = tokio::select! {
                biased;
                sent = write() => sent,
                // A send from before the reconnect is never answered, and waiting for it would leave no time to retry.
                () = restored => Err(Error::broker("the connection was lost before the broker confirmed the request")
                    .help("it may have been stored; `muster runs list` shows the runs")),
            };
            match sent {
                Err(error) if error.kind() == ErrorKind::Broker && Instant::now() < deadline => {
                    sleep(Duration::from_millis(50)).await;
                }
                Err(error) => return Err(Box::pin(self.bus.provisioning().explain(error)).await),
                done => return done,
            }
        }
    }

    /// Behind a leaf node with the wrong domain, a request is stored although nothing can be read.
    #[cfg(feature = "cli")]
    pub(crate) async fn require_jetstream(&self) -> Result<()> {
        self.through_short_outage(|| self.bus.provisioning().is_done()).await.map(drop)
    }

    /// Callers that ask at the same time share one read, or a batch would slow the broker down with one for each line.
    /// A failure counts as no leaders. The send will run into the same failure, and report it better.
    async fn list_leaders(&self) -> Vec<ReplicaStatus> {
        let asked_at = Instant::now();
        let mut last = self.last_listed.lock().await;
        if let Some(last) = last.as_ref().filter(|last| last.at > asked_at) {
            return last.leaders.clone();
        }
        let leaders = self.bus.presence().list(LEADER).await.unwrap_or_default();
        *last = Some(ListedLeaders { leaders: leaders.clone(), at: Instant::now() });
        leaders
    }

    /// Fails if a running leader is too old to know `feature`, since it would ignore that part of a request.
    pub(super) async fn require_leaders_of(&self, edition: u32, feature: &str) -> Result<()> {
        if lock(&self.leaders_knew).is_some_and(|(known, at)| known >= edition && at.elapsed() < TRUST_LIFETIME) {
            return Ok(());
        }
        let leaders = self.list_leaders().await;
        match leaders.iter().find(|leader| leader.is_alive(&self.bus) && leader.heartbeat.edition < edition) {
            None => {
                *lock(&self.leaders_knew) = Some((edition, Instant::now()));
                Ok(())
            }
            Some(leader) => {
                let replica = &leader.heartbeat.replica;
                let cause = format!("nothing was sent, because {replica} is of a release that does not know {feature}");
                Err(Error::conflict(cause).help("upgrade every leader first"))
            }
        }
    }

    /// Fails if a running leader does not trust this client's key, since it would only make a dead letter of the frame.
    ///
    /// It waits a while before it fails, because a leader takes a moment to notice a changed `identities.toml`, and a
    /// leader that has just been killed still looks alive.
    pub(super) async fn check_trust(&self) -> Result<()> {
        {
            let mut trusted_at = lock(&self.trusted_at);
            if self.bus.identity() != OPERATOR || trusted_at.is_some_and(|at| at.elapsed() < TRUST_LIFETIME) {
                return Ok(());
            }
            // If the last check passed, other callers need not check too while this one does.
            if trusted_at.is_some() {
                *trusted_at = Some(Instant::now());
            }
        }
        self.bus.refresh_keys()?;
        let key = self.bus.public_key();
        let limits = &self.bus.limits;
        let give_up_at = Instant::now() + limits.dead_after.0 + limits.heartbeat.0;
        loop {
            let leaders = timeout(Duration::from_secs(1), self.list_leaders()).await.unwrap_or_default();
            let distrusting = leaders.into_iter().find(|leader| {
                let heartbeat = &leader.heartbeat;
                // Leaders of the first release, edition 0, do not list the keys that they trust.
                leader.is_alive(&self.bus)
                    && heartbeat.state == ReplicaState::Serving
                    && heartbeat.edition > 0
                    && !heartbeat.trusts.contains(&key)
            });
            *lock(&self.trusted_at) = distrusting.is_none().then(Instant::now);
            match distrusting {
                None => return Ok(()),
                Some(leader) if Instant::now() > give_up_at => {
                    let cause = format!(
                        "nothing was sent, because {} does not trust the operator's key {key}",
                        leader.heartbeat.replica
                    );
                    return Err(Error::new(ErrorKind::Denied, cause)
                        .help("deploy this project's identities.toml to every leader"));
                }
                Some(_) => sleep(limits.heartbeat.0 / 4).await,
            }
        }
    }
}
