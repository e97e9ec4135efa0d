//! `limits.inbox`, as senders keep to it.
//!
//! The broker has a limit for each lane, but lowering that deletes whatever is over it, so it only ever goes up. Nor
//! can it know that a target's runs are in two lanes. So a sender looks at the depths too: once a second, or when what
//! it has sent since may have filled the inbox.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Inboxes;
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};

/// By agent.
pub(in crate::bus) type Depths = Mutex<HashMap<String, Look>>;

pub(in crate::bus) struct Look {
    at: Instant,
    depths: BTreeMap<Lane, usize>,
    sent_since: usize,
}

impl Inboxes<'_> {
    /// Counts one more message, unless the lanes together are full.
    pub(super) async fn check_room(self, agent: &str, lanes: &[&Lane]) -> Result<()> {
        let limit = self.bus.limits.inbox.get() as usize;
        let depth = |look: &Look| lanes.iter().filter_map(|lane| look.depths.get(lane)).sum::<usize>();
        let still_holds = |look: &Look| match depth(look) {
            depth if depth >= limit => look.at.elapsed() < Duration::from_millis(10),
            depth => depth + look.sent_since < limit && look.at.elapsed() < Duration::from_secs(1),
        };
        let mut looks = self.bus.depths.lock().await;
        if !looks.get(agent).is_some_and(still_holds) {
            // Whatever keeps the broker from answering, the send will meet it too, and say it better.
            let found = tokio::time::timeout(Duration::from_millis(500), Box::pin(self.depths_of(agent))).await;
            let depths = found.ok().and_then(Result::ok).unwrap_or_default();
            let depths = depths.into_iter().map(|((_, lane), depth)| (lane, depth)).collect();
            looks.insert(agent.to_owned(), Look { at: Instant::now(), depths, sent_since: 0 });
        }
        let look = looks.get_mut(agent).expect("it was there, or has just been added");
        if depth(look) >= limit {
            let fullest = lanes.iter().max_by_key(|lane| look.depths.get(**lane)).unwrap_or(&lanes[0]);
            return Err(self.full_error(&self.bus.names.inbox(agent, fullest)));
        }
        look.sent_since += 1;
        Ok(())
    }

    pub(in crate::bus) fn full_error(self, subject: &str) -> Error {
        let cause = format!("the inbox {subject} is full: `limits.inbox` is {}", self.bus.limits.inbox);
        Error::new(ErrorKind::InboxFull, cause).help("try again later, add replicas, or raise the limit")
    }
}
