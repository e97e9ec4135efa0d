//! The stored format of a log entry.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::{Refusal, Timestamp, codec};
use crate::run::Event;

pub(super) const FORMAT: u32 = 1;

/// A tombstone has a format of its own, so that a leader of an earlier release halts at it, and does not take the log
/// for an empty one.
const TOMBSTONE_FORMAT: u32 = 2;

/// An entry takes no further event once it is this large. Even with the largest event on top, it fits a NATS message.
const FULL_BYTES: usize = 256 * 1024;

#[derive(Debug, Serialize, Deserialize)]
struct Entry<E = Event> {
    format: u32,
    /// The stream sequence of the previous entry, or 0 in the first entry.
    previous: u64,
    /// The events, each with the time at which it was decided.
    events: Vec<(Timestamp, E)>,
}

/// The fields of an [`Entry`] that can be read without understanding its events.
#[derive(Serialize, Deserialize)]
pub(super) struct Head {
    pub format: u32,
    pub previous: u64,
    /// Set in a tombstone, which has no other fields than these.
    #[serde(default)]
    pub forgotten: bool,
}

/// `previous` is the last sequence on the log's subject.
pub(super) fn encode_tombstone(previous: u64) -> Vec<u8> {
    codec::encode(&Head { format: TOMBSTONE_FORMAT, previous, forgotten: true })
}

/// An event with its time. An event of a later release cannot be decoded, and is an `Err` with its name.
type DecodedEvent = (Timestamp, Result<Event, String>);

/// Encodes as many of the events as fit into one entry. Returns its bytes, and the number of events in it.
pub(super) fn encode_entry(previous: u64, events: &[(Timestamp, Event)]) -> (Vec<u8>, usize) {
    let encode_first = |count: usize| {
        let events = events[..count].iter().map(|(time, event)| (*time, event)).collect();
        codec::encode(&Entry { format: FORMAT, previous, events })
    };
    // A few events nearly always fit, and then need not be measured one by one.
    if events.len() <= 8 {
        let bytes = encode_first(events.len());
        if bytes.len() < FULL_BYTES {
            return (bytes, events.len());
        }
    }
    let mut size = 0;
    let mut count = 0;
    for (_, event) in events {
        size += codec::encode(event).len();
        count += 1;
        if size >= FULL_BYTES && !event.shares_entry_with_next() {
            break;
        }
    }
    (encode_first(count), count)
}

/// Decodes the events of an entry whose [`Head`] has been decoded already. If `is_strict`, one unknown event fails the
/// whole entry.
pub(super) fn decode_events(bytes: &[u8], is_strict: bool) -> Result<Vec<DecodedEvent>, Refusal> {
    match codec::decode_checked::<Entry>(bytes) {
        Ok(entry) => Ok(entry.events.into_iter().map(|(time, event)| (time, Ok(event))).collect()),
        Err(refusal) if is_strict => Err(refusal),
        Err(_) => {
            let name =
                |event: &Value| event.as_object().and_then(|event| event.keys().next().cloned()).unwrap_or_default();
            let decode = |(time, event)| (time, codec::decode(&codec::encode(&event)).map_err(|_| name(&event)));
            Ok(codec::decode::<Entry<Value>>(bytes)?.events.into_iter().map(decode).collect())
        }
    }
}
