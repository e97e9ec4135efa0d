//! How senders enforce `limits.inbox`.
//!
//! The broker has its own limit for each lane, but that is not enough. Lowering it would delete the messages over it,
//! so it is only ever raised. The broker also cannot know that a target's runs are spread over two lanes. So a sender
//! checks the depths of the lanes too: once a second, or sooner if what it has sent since may have filled the inbox.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Inboxes;
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};

/// The last depths that were read, by agent.
pub(in crate::bus) type DepthCache = Mutex<HashMap<String, DepthReading>>;

pub(in crate::bus) struct DepthReading {
    at: Instant,
    depths: BTreeMap<Lane, usize>,
    /// How many messages this process has sent to the agent since the reading.
    sent_since: usize,
}

impl Inboxes<'_> {
    /// Fails if the lanes together have reached the limit. Otherwise counts one more message as sent.
    pub(super) async fn check_room(self, agent: &str, lanes: &[&Lane]) -> Result<()> {
        let limit = self.bus.limits.inbox.get() as usize;
        let depth = |reading: &DepthReading| lanes.iter().filter_map(|lane| reading.depths.get(lane)).sum::<usize>();
        let is_usable = |reading: &DepthReading| match depth(reading) {
            depth if depth >= limit => reading.at.elapsed() < Duration::from_millis(10),
            depth => depth + reading.sent_since < limit && reading.at.elapsed() < Duration::from_secs(1),
        };
        let mut readings = self.bus.depth_cache.lock().await;
        if !readings.get(agent).is_some_and(is_usable) {
            // A failure counts as an empty inbox. The send will run into the same failure, and report it better.
            let found = tokio::time::timeout(Duration::from_millis(500), Box::pin(self.depths_of(agent))).await;
            let depths = found.ok().and_then(Result::ok).unwrap_or_default();
            let depths = depths.into_iter().map(|((_, lane), depth)| (lane, depth)).collect();
            readings.insert(agent.to_owned(), DepthReading { at: Instant::now(), depths, sent_since: 0 });
        }
        let reading = readings.get_mut(agent).expect("it was there, or has just been added");
        if depth(reading) >= limit {
            let fullest = lanes.iter().max_by_key(|lane| reading.depths.get(**lane)).unwrap_or(&lanes[0]);
            return Err(self.full_error(&self.bus.subjects.inbox(agent, fullest)));
        }
        reading.sent_since += 1;
        Ok(())
    }

    pub(in crate::bus) fn full_error(self, subject: &str) -> Error {
        let cause = format!("the inbox {subject} is full: `limits.inbox` is {}", self.bus.limits.inbox);
        Error::new(ErrorKind::InboxFull, cause).help("try again later, add replicas, or raise the limit")
    }
}
