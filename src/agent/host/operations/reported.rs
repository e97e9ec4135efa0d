//! The record of the chunks and the usage that a handler has reported, so that a replay does not report them again.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::protocol::{Payload, digest};

const VERSION: u32 = 1;

/// Reports are matched by content and count, and not by position, since branches replay in any order.
#[derive(Default)]
pub(crate) struct Reported {
    /// By digest: the most times that any start of the handler has made the report.
    counts: BTreeMap<String, u32>,
    /// How often this start has made it.
    repeats: HashMap<String, u32>,
}

/// A stored format, which the leader keeps with a suspension and hands back unread.
#[derive(Serialize, Deserialize)]
struct Stored<C> {
    version: u32,
    counts: C,
}

impl Reported {
    /// A record that cannot be read counts as empty, which at worst repeats some reports.
    pub fn read(stored: Option<&Payload>) -> Self {
        let stored = stored.and_then(|stored| stored.parse::<Stored<BTreeMap<String, u32>>>().ok());
        let counts = stored.filter(|stored| stored.version == VERSION).map(|stored| stored.counts);
        Self { counts: counts.unwrap_or_default(), repeats: HashMap::new() }
    }

    pub fn to_payload(&self) -> Option<Payload> {
        (!self.counts.is_empty()).then(|| Payload::of(&Stored { version: VERSION, counts: &self.counts }))
    }

    /// Counts a report, and returns whether it is new.
    pub fn add(&mut self, kind: &str, content: &str) -> bool {
        let key = digest(format!("{kind}:{content}").as_bytes())[..12].to_owned();
        let repeats = self.repeats.entry(key.clone()).or_default();
        *repeats += 1;
        let count = self.counts.entry(key).or_default();
        let is_new = *repeats > *count;
        *count = (*count).max(*repeats);
        is_new
    }

    /// For a handler that starts again from its top.
    pub fn restart(&mut self) {
        self.repeats.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_replay_reports_only_what_no_earlier_start_has() {
        let mut first = Reported::default();
        assert!(["a", "b", "a"].iter().all(|text| first.add("chunk", text)));
        let mut second = Reported::read(first.to_payload().as_ref());
        assert_eq!(["a", "a", "a", "c"].map(|text| second.add("chunk", text)), [false, false, true, true]);
        let mut third = Reported::read(second.to_payload().as_ref());
        assert_eq!(["b", "c", "d"].map(|text| third.add("chunk", text)), [false, false, true]);
        third.restart();
        assert_eq!(["d", "d"].map(|text| third.add("chunk", text)), [false, true]);
    }
}
