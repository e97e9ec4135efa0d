//! A rate that holds across processes: one record says when the next turn is free, and each caller moves it on.

use std::time::Duration;

use async_nats::HeaderMap;

use crate::bus::Bus;
use crate::bus::nats::streams::{Query, refused};
use crate::bus::nats::subjects::Store;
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
    /// Books the next turn to call a model, and returns how long it is until then.
    pub async fn reserve_model_call(self, model: &str, interval: Duration) -> Result<Duration> {
        let subject = self.bus.names.subject(format_args!("pace.{model}"));
        // The leader and any agent may call the model, so any of them may have written the record.
        Ok(self.reserve(&subject, None, interval, Duration::MAX).await?.unwrap_or_default())
    }

    /// Counts one message of this identity's, unless that is too many. A minute's worth may come at once.
    pub async fn admit_message(self, per_minute: std::num::NonZeroU32) -> Result<bool> {
        let (subject, interval) =
            (self.bus.names.subject(format_args!("rate.{}", self.bus.identity())), MINUTE / per_minute.get());
        Ok(self.reserve(&subject, Some(self.bus.identity()), interval, MINUTE - interval).await?.is_some())
    }

    /// `None`, with nothing booked, if the next free turn is further off than `horizon`.
    async fn reserve(
        self,
        subject: &str,
        writer: Option<&str>,
        interval: Duration,
        horizon: Duration,
    ) -> Result<Option<Duration>> {
        let mut before = None;
        loop {
            let last = self.bus.streams().get(Store::Pace, Query::Last(subject)).await?;
            let after = last.as_ref().map_or(0, |raw| raw.sequence);
            if before.replace(after) == Some(after) {
                return Err(refused("another write is under way"));
            }
            let record = last.and_then(|raw| self.bus.streams().open_signed_record::<Timestamp>(&raw).ok());
            let free = record.filter(|(signer, _)| writer.is_none_or(|writer| writer == signer)).map(|(_, free)| free);
            let turn = free.unwrap_or_default().max(Timestamp::now());
            if turn.since(Timestamp::now()) > horizon {
                return Ok(None);
            }
            if self
                .bus
                .streams()
                .put(
                    subject,
                    self.bus.streams().seal_record(subject, &(turn + interval)),
                    Some(after),
                    HeaderMap::new(),
                )
                .await?
                .is_some()
            {
                return Ok(Some(turn.since(Timestamp::now())));
            }
        }
    }
}
