//! The `max_bytes` of each stream. Most streams have none, unless the manifest gives one or the account requires it.

use async_nats::jetstream::stream::{Config, DiscardPolicy};

use super::account::Account;
use super::stream_kind::StreamKind;
use crate::spec::StreamSizes;

/// The storage that is divided if an account requires sizes, but has no limit from which to choose them.
const STORAGE_IN_UNLIMITED_ACCOUNT: u64 = 4 << 30;

/// A stream's part of the storage, in hundredths.
fn share(kind: StreamKind) -> u64 {
    match kind {
        StreamKind::Log => 30,
        StreamKind::Results | StreamKind::Blobs => 20,
        StreamKind::Inbox => 8,
        StreamKind::Index => 6,
        StreamKind::Sessions => 4,
        StreamKind::Mail | StreamKind::Memory | StreamKind::Labels => 2,
        StreamKind::Waits
        | StreamKind::Keys
        | StreamKind::RateLimits
        | StreamKind::Text
        | StreamKind::Presence
        | StreamKind::DeadLetters => 1,
    }
}

/// Gives each stream its size.
pub(super) struct Sizes<'a> {
    stated: &'a StreamSizes,
    /// What is divided among the streams.
    storage: Option<u64>,
    largest_stream: Option<u64>,
}

impl<'a> Sizes<'a> {
    pub fn stated(stated: &'a StreamSizes) -> Self {
        Self { stated, storage: stated.storage.map(|size| size.0), largest_stream: None }
    }

    /// Sizes that fit an account, in which the system's streams have `own` bytes so far. A quarter of the room stays
    /// free, so that an operator can raise the size of the stream that fills first.
    pub fn within(stated: &'a StreamSizes, account: &Account, own: u64) -> Self {
        let room = account.room(own).map_or(STORAGE_IN_UNLIMITED_ACCOUNT, |room| room / 4 * 3);
        let chosen = account.requires_sizes().then_some(room.max(StreamSizes::SMALLEST_STORAGE.0));
        Self { stated, storage: stated.storage.map(|size| size.0).or(chosen), largest_stream: account.largest_stream() }
    }

    /// Whether the manifest decides a stream's size. Otherwise a stream that exists keeps the size that it has.
    pub fn is_stated(&self, kind: StreamKind) -> bool {
        self.stated.storage.is_some() || self.stated.max_bytes.contains_key(kind.name())
    }

    /// Sets `max_bytes`. A stream whose `config` has one already drops its oldest messages to stay within that. Any
    /// other must refuse a write when it is full, since its oldest message may belong to an unfinished run.
    pub fn apply(&self, kind: StreamKind, config: Config) -> Config {
        let usual = u64::try_from(config.max_bytes).ok().filter(|bytes| *bytes > 0);
        let bytes = match self.stated.max_bytes.get(kind.name()) {
            Some(stated) => Some(stated.0),
            None => {
                let part = self.storage.map(|storage| storage / 100 * share(kind));
                part.into_iter().chain(usual).min().map(|bytes| bytes.min(self.largest_stream.unwrap_or(bytes)))
            }
        };
        match bytes {
            None => config,
            Some(bytes) if usual.is_some() => Config { max_bytes: bytes as i64, ..config },
            Some(bytes) => Config { max_bytes: bytes as i64, discard: DiscardPolicy::New, ..config },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shares_make_a_whole_and_the_manifest_knows_every_stream() {
        assert_eq!(StreamKind::ALL.map(share).iter().sum::<u64>(), 100);
        assert_eq!(StreamKind::ALL.map(StreamKind::name), StreamSizes::NAMES);
    }
}
