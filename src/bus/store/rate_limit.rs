//! Rate limits that hold across processes. Each limit has one record with the next free time. A caller reserves that
//! time by moving the record forward by one interval.

use std::num::NonZeroU32;
use std::time::Duration;

use async_nats::HeaderMap;

use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::{Query, broker_error};
use crate::error::Result;
use crate::protocol::Timestamp;

const MINUTE: Duration = Duration::from_secs(60);

/// The rate limits that all processes share.
#[derive(Clone, Copy)]
pub(crate) struct RateLimits<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn rate_limits(&self) -> RateLimits<'_> {
        RateLimits { bus: self }
    }
}

impl RateLimits<'_> {
    /// Reserves the next free time to call a model, and returns how long the caller must wait for it.
    pub async fn reserve_model_call(self, model: &str, interval: Duration) -> Result<Duration> {
        let subject = self.bus.subjects.prefixed(format_args!("pace.{model}"));
        // The leader and any agent may call the model, so any of them may have written the record.
        Ok(self.reserve(&subject, None, interval, Duration::MAX).await?.unwrap_or_default())
    }

    /// Counts one message against this identity's limit, or returns false if the limit is reached. A minute's worth of
    /// messages may be sent in one burst.
    pub async fn admit_message(self, per_minute: NonZeroU32) -> Result<bool> {
        let subject = self.bus.subjects.prefixed(format_args!("rate.{}", self.bus.identity()));
        let interval = MINUTE / per_minute.get();
        Ok(self.reserve(&subject, Some(self.bus.identity()), interval, MINUTE - interval).await?.is_some())
    }

    /// Reserves the next free time, and returns how long it is until then. Reserves nothing and returns `None` if that
    /// is longer than `max_wait`. With `writer`, a record that another identity has signed is ignored.
    async fn reserve(
        self,
        subject: &str,
        writer: Option<&str>,
        interval: Duration,
        max_wait: Duration,
    ) -> Result<Option<Duration>> {
        let streams = self.bus.streams();
        let mut tried_after = None;
        loop {
            let last = streams.get(StreamKind::RateLimits, Query::Last(subject)).await?;
            let after = last.as_ref().map_or(0, |raw| raw.sequence);
            if tried_after == Some(after) {
                return Err(broker_error("another write is under way"));
            }
            tried_after = Some(after);
            let free_at = match last.and_then(|raw| streams.open_signed_record::<Timestamp>(&raw).ok()) {
                Some((signer, free_at)) if writer.is_none_or(|writer| writer == signer) => free_at,
                _ => Timestamp::default(),
            };
            let reserved = free_at.max(Timestamp::now());
            if reserved.since(Timestamp::now()) > max_wait {
                return Ok(None);
            }
            let record = streams.seal_record(subject, &(reserved + interval));
            if streams.put(subject, record, Some(after), HeaderMap::new()).await?.is_some() {
                return Ok(Some(reserved.since(Timestamp::now())));
            }
        }
    }
}
