//! A rate that holds across processes: one record says when the next turn is free, and each caller moves it on.

use std::time::Duration;

use async_nats::HeaderMap;

use super::Bus;
use super::names::Store;
use super::store::{Query, refused};
use crate::error::Result;
use crate::protocol::Timestamp;

impl Bus {
    /// Books the next turn to call a model, and returns how long it is until then.
    pub async fn book_turn(&self, model: &str, interval: Duration) -> Result<Duration> {
        let (subject, mut before) = (self.names.subject(format_args!("pace.{model}")), None);
        loop {
            let last = self.get(Store::Pace, Query::Last(&subject)).await?;
            let after = last.as_ref().map_or(0, |raw| raw.sequence);
            if before.replace(after) == Some(after) {
                return Err(refused("another write is under way"));
            }
            // The leader and any agent may call the model, so any of them may have written this.
            let free = last.and_then(|raw| self.open_signed_record::<Timestamp>(&raw).ok()).map(|(_, free)| free);
            let turn = free.unwrap_or_default().max(Timestamp::now());
            let record = self.seal_record(&subject, &(turn + interval));
            if self.put(&subject, record, Some(after), HeaderMap::new()).await?.is_some() {
                return Ok(turn.since(Timestamp::now()));
            }
        }
    }
}
