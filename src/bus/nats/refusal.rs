//! Explaining a set-up that the broker refuses.
//!
//! Only a leader sets the broker up, so only a leader hears a refusal. It reports that as its problem, which its
//! heartbeats carry. Commands listen for those, since the broker may have no stream to store them in.

use std::time::Duration;

use async_nats::jetstream::{self, ErrorCode};
use tokio::time::timeout;

use super::account::Account;
use super::health::HealthIssue;
use super::provision::Provisioning;
use super::stream_kind::StreamKind;
use crate::error::{Error, ErrorKind};
use crate::protocol::OPERATOR;

/// The leader tries again within seconds, which renews the report for as long as the broker refuses.
const REPORT_LIFETIME: Duration = Duration::from_secs(8);
const MORE_STREAMS: &str = "raise the account's max_streams";
const MORE_CONSUMERS: &str = "raise the account's max_consumers, with room for the lanes of priorities and queues";

impl Provisioning<'_> {
    /// The error for a stream that cannot be created or changed. The system has `own` streams so far.
    pub(super) async fn stream_refused(
        self,
        name: &str,
        cause: jetstream::Error,
        replicas: usize,
        own: usize,
    ) -> Error {
        let mut message = format!("the broker refuses the stream {name}: {cause}");
        let remedy = match cause.error_code() {
            ErrorCode::MAXIMUM_STREAMS_LIMIT => {
                let account = Account::read(self.bus, replicas).await.ok();
                let needed = format!("the system needs {} streams", StreamKind::ALL.len());
                message += &format!("; {}", account.and_then(|account| account.lack_of_streams(own)).unwrap_or(needed));
                MORE_STREAMS
            }
            ErrorCode::STORAGE_RESOURCES_EXCEEDED => {
                "give the broker a max_file_store of 256 MiB or more and the account a max_file as large, or set \
                 `broker.storage` to a size that fits both"
            }
            ErrorCode::STREAM_MAX_BYTES_REQUIRED | ErrorCode::STREAM_MAX_STREAM_BYTES_EXCEEDED => {
                "set `broker.storage` and `broker.max_bytes` to sizes that the account allows"
            }
            _ => "check the account's limits, and that the broker has as many nodes as `broker.replicas`",
        };
        self.report(Error::broker(message).help(remedy).caused_by(cause))
    }

    /// The error for a consumer that cannot be created. The system needs at least `needed` of them.
    pub(super) fn consumer_refused(self, name: &str, cause: jetstream::Error, needed: usize) -> Error {
        let message = format!("the broker refuses the consumer {name}: {cause}");
        let error = if cause.error_code() == ErrorCode::MAXIMUM_CONSUMERS_LIMIT {
            Error::broker(format!("{message}; the system needs {needed} consumers")).help(MORE_CONSUMERS)
        } else {
            Error::broker(message).help("check the account's limits, and the settings of the inbox stream")
        };
        self.report(error.caused_by(cause))
    }

    /// Logs an error of the set-up, unless one is known already, and makes it this process's problem.
    pub(super) fn report(self, error: Error) -> Error {
        let problem = format!("{}; {}", error.message(), error.remedy().unwrap_or_default());
        if !self.bus.health.has(HealthIssue::SetUp) {
            tracing::warn!("{problem}");
        }
        self.bus.health.report(HealthIssue::SetUp, &problem, Some(REPORT_LIFETIME));
        error
    }

    /// If a request has failed because the broker is not set up, returns an error that says so, and why.
    pub async fn explain(self, error: Error) -> Error {
        if error.kind() != ErrorKind::Broker || !self.bus.link().up {
            return error;
        }
        match timeout(Duration::from_secs(1), self.is_done()).await {
            Ok(Ok(false)) => self.why_not_done().await,
            Ok(Err(cause)) => cause,
            _ => error,
        }
    }

    /// The error for a broker that is not set up, with a leader's reason if one gives it.
    pub(super) async fn why_not_done(self) -> Error {
        // An agent has no permission to hear the leaders.
        let heard = if self.bus.identity() == OPERATOR { self.bus.presence().next_of_leader().await } else { None };
        match heard.and_then(|heartbeat| heartbeat.problem) {
            Some(problem) => Error::broker(format!("the leader cannot set the broker up: {problem}"))
                .help("the leader keeps trying, so try again once the broker accepts the set-up"),
            None => self.bus.streams().unprovisioned_error(),
        }
    }

    /// What would keep a leader from setting the broker up, as far as that shows without trying.
    #[cfg(feature = "cli")]
    pub async fn foresee_refusals(self, replicas: usize, consumers: usize) -> crate::error::Result<Vec<Error>> {
        let mut refusals: Vec<Error> = self.bus.check_server_version(replicas).err().into_iter().collect();
        let Ok(account) = Account::read(self.bus, replicas).await else { return Ok(refusals) };
        // The operator may not look at every stream. So once the system has its first, all count as its own.
        let own = if self.has_stream(StreamKind::ALL[0]).await? { usize::MAX } else { 0 };
        refusals.extend(account.lack_of_streams(own).map(|lack| Error::broker(lack).help(MORE_STREAMS)));
        refusals.extend(account.lack_of_consumers(consumers).map(|lack| Error::broker(lack).help(MORE_CONSUMERS)));
        Ok(refusals)
    }
}
