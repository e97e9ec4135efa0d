//! The lengths of the queues. They come from the broker's list of subjects, so that no ticket has to be read.

use std::collections::BTreeMap;
use std::fmt;

use async_nats::jetstream::response::Response;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::json;

use super::KeyQueues;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::broker_error;
use crate::error::Result;

/// Signatures are not checked here, so junk is counted too.
#[derive(Default)]
pub(crate) struct Lengths {
    /// By the digest of the key.
    pub by_key: BTreeMap<String, u64>,
    /// How many subjects the broker has left out, since it lists at most 100,000.
    pub uncounted: u64,
}

#[derive(Deserialize)]
struct Info {
    state: State,
    /// How many subjects match.
    #[serde(default)]
    total: u64,
}

#[derive(Deserialize)]
struct State {
    #[serde(default, deserialize_with = "count_by_key")]
    subjects: BTreeMap<String, u64>,
}

/// Counts the subjects as they are read, so that they are never all in memory a second time.
fn count_by_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, u64>, D::Error> {
    struct Counter;

    impl<'de> Visitor<'de> for Counter {
        type Value = BTreeMap<String, u64>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the number of messages for each subject")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut subjects: A) -> Result<Self::Value, A::Error> {
            let mut counts = BTreeMap::new();
            while let Some((subject, _messages)) = subjects.next_entry::<String, u64>()? {
                let key = subject.rsplit('.').nth(1).unwrap_or_default();
                *counts.entry(key.to_owned()).or_default() += 1;
            }
            Ok(counts)
        }
    }

    deserializer.deserialize_map(Counter)
}

impl KeyQueues<'_> {
    /// How many tickets one key has, or each key that has any.
    pub async fn lengths(self, key: Option<&str>) -> Result<Lengths> {
        let filter = key.map_or_else(|| self.bus.subjects.prefixed("key.*.*"), |key| self.subject(key, "*"));
        let subject = format!("STREAM.INFO.{}", self.bus.subjects.stream_name(StreamKind::Keys));
        let request = json!({"subjects_filter": filter});
        match self.bus.jetstream.request(subject, &request).await.map_err(broker_error)? {
            Response::Ok(Info { state, total }) => {
                let counted = state.subjects.values().sum();
                Ok(Lengths { by_key: state.subjects, uncounted: total.saturating_sub(counted) })
            }
            Response::Err { error } => Err(broker_error(error)),
        }
    }
}
