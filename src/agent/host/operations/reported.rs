//! The record of the text and the usage that a handler has reported, so that a replay does not report them again.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::bus::SentText;
use crate::protocol::{Payload, digest};

const VERSION: u32 = 1;

/// Reports of usage are matched by content and count, and not by position, since branches replay in any order.
#[derive(Default)]
pub(crate) struct Reported {
    /// By digest: the most times that any start of the handler has made the report.
    counts: BTreeMap<String, u32>,
    /// How often this start has made it.
    repeats: HashMap<String, u32>,
}

/// A stored format, which the leader keeps with a suspension and hands back unread.
#[derive(Default, Serialize, Deserialize)]
struct Stored {
    version: u32,
    counts: BTreeMap<String, u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    text: Option<SentText>,
}

impl Reported {
    /// A record that cannot be read counts as empty, which at worst repeats some reports.
    pub fn read(stored: Option<&Payload>) -> (Self, SentText) {
        let stored = stored.and_then(|stored| stored.parse::<Stored>().ok());
        let Stored { counts, text, .. } = stored.filter(|stored| stored.version == VERSION).unwrap_or_default();
        (Self { counts, repeats: HashMap::new() }, text.unwrap_or_default())
    }

    pub fn to_payload(&self, text: Option<SentText>) -> Option<Payload> {
        let has_any = !self.counts.is_empty() || text.is_some();
        has_any.then(|| Payload::of(&Stored { version: VERSION, counts: self.counts.clone(), text }))
    }

    /// Counts a report of usage, and returns whether it is new.
    pub fn add(&mut self, content: &str) -> bool {
        let key = digest(format!("usage:{content}").as_bytes())[..12].to_owned();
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
        assert!(["a", "b", "a"].iter().all(|usage| first.add(usage)));
        let (mut second, _) = Reported::read(first.to_payload(None).as_ref());
        assert_eq!(["a", "a", "a", "c"].map(|usage| second.add(usage)), [false, false, true, true]);
        let (mut third, _) = Reported::read(second.to_payload(None).as_ref());
        assert_eq!(["b", "c", "d"].map(|usage| third.add(usage)), [false, false, true]);
        third.restart();
        assert_eq!(["d", "d"].map(|usage| third.add(usage)), [false, true]);
    }
}
