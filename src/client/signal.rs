//! Sending a run a signal, and ending its sleeps.

use std::time::Duration;

use futures_util::future::try_join_all;
use serde_json::Value;

use super::{Client, Found, Watch, check_id};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result, UsageKind};
use crate::protocol::{Address, Body, Payload, Place, Signal, SignalBody, check_operation_name, new_id};
use crate::run::{Run, request_digest};
use crate::text::clip;

/// How long a client waits for a leader to log what it has sent.
const LOG_TIMEOUT: Duration = Duration::from_secs(10);

impl Client {
    /// Sends a signal to a run, for a `wait_for` of that name in it or in a run nested in it. The run keeps the signal
    /// until a wait takes it. With a `key`, the call is safe to repeat: the run accepts one signal for each name and
    /// key.
    ///
    /// Returns true once the signal is in the log, or false if no leader has taken it within ten seconds; it is then
    /// stored, and takes effect when one does. An error means that it has no effect.
    ///
    /// ```no_run
    /// # async fn paid(client: muster::Client) -> Result<(), muster::Error> {
    /// client.signal("order-42", "paid", serde_json::json!({"amount": 120}), Some("payment-7")).await?;
    /// # Ok(()) }
    /// ```
    pub async fn signal(&self, run_id: &str, name: &str, payload: impl Into<Value>, key: Option<&str>) -> Result<bool> {
        check_operation_name(name)
            .map_err(|why| Error::usage(format!("{:?} cannot be the name of a signal", clip(name, 140))).help(why))?;
        key.map(|key| check_id("a signal", key)).transpose()?;
        let payload = Payload::new(payload.into());
        self.bus.limits.admit(&payload).map_err(|why| {
            Error::usage_of(UsageKind::InvalidInput, format!("the signal's payload {why}")).help("send a smaller one")
        })?;
        let signal = Signal { name: name.to_owned(), key: key.map_or_else(new_id, str::to_owned), payload };
        Box::pin(self.send_signal(run_id, signal)).await
    }

    async fn send_signal(&self, run_id: &str, signal: Signal) -> Result<bool> {
        let Signal { name, key, .. } = &signal;
        let (mut log, mut found) = self.find(run_id).await?;
        let root = log.root().to_owned();
        if root != run_id {
            (log, found) = self.find(&root).await?;
        }
        let refusals = match &found {
            Found::Started(run) if run.finished.is_some() || run.signal(name, key).is_some() => {
                return self.judge_signal(run, &signal).await;
            }
            Found::Started(run) => run.signal_refusals(name, key).0,
            Found::Pending(_) => 0,
            Found::Refused(_) => return Err(has_ended(&root, name, "failed")),
        };
        self.require_leaders_of(crate::protocol::EDITION_OF_OPERATIONS, "signals").await?;
        let mut watch = Watch::new(self, &root, log, found.started(), None).await?;
        let body = Body::Signal(Box::new(SignalBody::Send(signal.clone())));
        let message = self.send(&Lane::control(), &Address::of_run(&root, &root), body, None).await?;
        let logged =
            watch.wait_until(|run| run.signal(name, key).is_some() || run.signal_refusals(name, key).0 > refusals);
        match tokio::time::timeout(LOG_TIMEOUT, logged).await {
            Ok(run) => self.judge_signal(run?, &signal).await,
            Err(_) => self.check_not_refused(message).await,
        }
    }

    /// Says what has become of a signal, for a run that has accepted it, has refused it or has ended.
    async fn judge_signal(&self, run: &Run, Signal { name, key, payload }: &Signal) -> Result<bool> {
        let run_id = &run.start.run_id;
        let Some(accepted) = run.signal(name, key) else {
            if run.finished.is_some() {
                return Err(has_ended(run_id, name, &run.status().to_string()));
            }
            let why = run.signal_refusals(name, key).1;
            let remedy = if run.is_ending() {
                "`muster runs show` says how it ended"
            } else {
                "send it again once the run has read some, or raise the limit"
            };
            return Err(Error::conflict(format!("run `{run_id}` has refused the signal `{name}`: {why}")).help(remedy));
        };
        let _held = self.bus.hold_in_memory(run_id, "a signal", [accepted.clone()]).await?;
        if request_digest(name, accepted) == request_digest(name, payload) {
            return Ok(true);
        }
        Err(Error::conflict(format!(
            "run `{run_id}` has had a signal `{name}` with the id `{key}` and another payload"
        ))
        .help("give each signal an id of its own"))
    }

    /// Ends the sleeps that a run and the runs nested in it are in now. It ends no wait for a signal or for a person.
    ///
    /// Returns true once that is in the log, or false if no leader has done it within ten seconds; the request is then
    /// stored, and takes effect when one does. It is an error if nothing sleeps.
    pub async fn wake(&self, run_id: &str) -> Result<bool> {
        let run = self.find(run_id).await?.1.started();
        let mut sleepers = Vec::new();
        if let Some(run) = &run {
            let suspended = self.open_within(run, Place::default()).await?.suspended;
            sleepers.extend(suspended.into_iter().filter(|open| open.kind == "sleep").map(|sleep| sleep.run_id));
            sleepers.dedup();
        }
        if sleepers.is_empty() {
            return Err(Error::conflict(format!("nothing sleeps in run `{run_id}`"))
                .help("`muster runs show` says where the run stands"));
        }
        let mut is_logged = true;
        for some in sleepers.chunks(64) {
            let woken = try_join_all(some.iter().map(|run_id| Box::pin(self.wake_one(run_id, is_logged)))).await?;
            is_logged &= woken.into_iter().all(|is_logged| is_logged);
        }
        Ok(is_logged)
    }

    /// `waits_for_log` is false once it is known that no leader answers.
    async fn wake_one(&self, run_id: &str, waits_for_log: bool) -> Result<bool> {
        let (log, found) = self.find(run_id).await?;
        let address = Address::of_run(log.root(), run_id);
        let run = found.started();
        let sleeps = run.as_ref().map(Run::sleeps).unwrap_or_default();
        if sleeps.is_empty() {
            return Ok(true);
        }
        let mut watch = Watch::new(self, run_id, log, run, None).await?;
        let message = self.send(&Lane::control(), &address, Body::Signal(Box::new(SignalBody::Wake {})), None).await?;
        let logged = watch.wait_until(|run| sleeps.iter().all(|sleep| !run.is_paused(*sleep)));
        match tokio::time::timeout(if waits_for_log { LOG_TIMEOUT } else { Duration::ZERO }, logged).await {
            Ok(run) => run.map(|_| true),
            Err(_) => self.check_not_refused(message).await,
        }
    }

    /// For a message that no leader has logged in time. Returns false if it still waits for one.
    async fn check_not_refused(&self, message: u64) -> Result<bool> {
        let Some(why) = self.why_refused(message).await.ok().flatten() else { return Ok(false) };
        Err(Error::new(ErrorKind::Denied, format!("the leader refused the request ({why})"))
            .help("mend that, and send it again"))
    }
}

fn has_ended(run_id: &str, name: &str, status: &str) -> Error {
    Error::conflict(format!("run `{run_id}` cannot take the signal `{name}`, because it has ended: it is {status}"))
        .help("send it to a run that is still going; `muster runs list` shows them")
}
