//! What the broker's account allows, and how much of that is taken.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::jetstream::response::Response;
use serde::Deserialize;

use super::stream_kind::StreamKind;
use super::streams::broker_error;
use crate::bus::Bus;
use crate::error::Result;

/// A user whose permissions were written for an earlier release gets no answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// The client library's own type cannot read the answer of nats-server 2.9, which lacks `reserved_storage`.
#[derive(Deserialize)]
struct AccountInfo {
    #[serde(flatten)]
    whole: Account,
    /// Some accounts have separate limits for each number of copies, under names such as `R3`.
    #[serde(default)]
    tiers: HashMap<String, Account>,
}

#[derive(Deserialize)]
pub(super) struct Account {
    storage: u64,
    /// The sum of the streams' `max_bytes`.
    #[serde(default)]
    reserved_storage: u64,
    streams: usize,
    limits: AccountLimits,
    /// How many times a stream's size counts against `max_storage`.
    #[serde(skip)]
    copies_counted: u64,
}

/// A number below 1 means that there is no limit.
#[derive(Default, Deserialize)]
#[serde(default)]
struct AccountLimits {
    max_storage: i64,
    max_streams: i64,
    max_consumers: i64,
    storage_max_stream_bytes: i64,
    max_bytes_required: bool,
}

fn limit(number: i64) -> Option<u64> {
    u64::try_from(number).ok().filter(|number| *number > 0)
}

impl Account {
    /// Reads the limits for streams with this many copies.
    pub async fn read(bus: &Bus, replicas: usize) -> Result<Self> {
        let answer = tokio::time::timeout(ANSWER_TIMEOUT, bus.jetstream.request("INFO", &())).await;
        let answer = answer.map_err(|_| broker_error("it does not tell the account's limits"))?;
        let mut info: AccountInfo = match answer.map_err(broker_error)? {
            Response::Ok(info) => info,
            Response::Err { error } => return Err(broker_error(error)),
        };
        Ok(match info.tiers.remove(&format!("R{replicas}")) {
            Some(tier) => Self { copies_counted: 1, ..tier },
            None => Self { copies_counted: replicas as u64, ..info.whole },
        })
    }

    pub fn requires_sizes(&self) -> bool {
        self.limits.max_bytes_required
    }

    pub fn largest_stream(&self) -> Option<u64> {
        limit(self.limits.storage_max_stream_bytes)
    }

    /// The bytes that other users' streams leave for one copy of the system's, whose sizes add up to `own` so far.
    pub fn room(&self, own: u64) -> Option<u64> {
        let taken = self.reserved_storage.max(self.storage).saturating_sub(own.saturating_mul(self.copies_counted));
        limit(self.limits.max_storage).map(|all| all.saturating_sub(taken) / self.copies_counted)
    }

    /// Says how many streams the account must allow, if it allows fewer. The system has `own` of them so far.
    pub fn lack_of_streams(&self, own: usize) -> Option<String> {
        let needed = StreamKind::ALL.len();
        let others = self.streams.saturating_sub(own);
        let allowed = limit(self.limits.max_streams).filter(|allowed| *allowed < (needed + others) as u64)?;
        Some(match others {
            0 => format!("the system needs {needed} streams, and the account allows {allowed}"),
            _ => format!(
                "the system needs {needed} streams, which makes {} with the account's others, and the account allows \
                 {allowed}",
                needed + others
            ),
        })
    }

    /// Says how many consumers the account must allow on one stream, if it allows fewer.
    pub fn lack_of_consumers(&self, needed: usize) -> Option<String> {
        let allowed = limit(self.limits.max_consumers).filter(|allowed| *allowed < needed as u64)?;
        Some(format!("the system needs {needed} consumers, and the account allows {allowed}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_room_leaves_out_what_others_have_reserved_and_counts_each_copy() {
        let info = json!({"storage": 5, "reserved_storage": 600, "streams": 3, "limits": {"max_storage": 1200}});
        let account = Account { copies_counted: 3, ..serde_json::from_value::<AccountInfo>(info).unwrap().whole };
        assert_eq!(account.room(0), Some(200));
        assert_eq!(account.room(100), Some(300));
    }
}
