//! Dividing a job's work among the leaders, with no agreement but that of their heartbeats. While those differ, a piece
//! may be done twice or by nobody, so a job starts afresh whenever its share changes.

use crate::leader::Leader;
use crate::protocol::{EDITION_OF_SHARED_RETENTION, LEADER, digest};

/// The part of the work that falls to one leader.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Share {
    position: usize,
    leaders: usize,
}

impl Share {
    /// Leaders of earlier releases do all the work by themselves, and are not counted.
    pub fn of(leader: &Leader) -> Self {
        let own_id = &leader.replica.id;
        let comes_first = leader.fleet.find_all(|status| {
            let heartbeat = &status.heartbeat;
            let shares = status.name == LEADER && heartbeat.edition >= EDITION_OF_SHARED_RETENTION;
            let is_other = heartbeat.replica != *own_id && status.is_serving(&leader.bus);
            (shares && is_other).then(|| heartbeat.replica < *own_id)
        });
        Self { position: comes_first.iter().filter(|is_first| **is_first).count(), leaders: comes_first.len() + 1 }
    }

    /// Whether the piece of work with this name is in the share.
    pub fn includes(self, name: &str) -> bool {
        let number = || usize::from_str_radix(&digest(name.as_bytes())[..6], 16).unwrap_or_default();
        self.leaders == 1 || number() % self.leaders == self.position
    }
}
