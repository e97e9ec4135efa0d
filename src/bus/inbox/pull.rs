//! Which lane of an inbox a replica asks for work, and when.

use std::time::Duration;

use async_nats::Subscriber;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::fetch::Fetcher;
use crate::bus::nats::streams::refused;
use crate::bus::nats::subjects::{Names, Store};
use crate::bus::{Bus, Delivery};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::Timestamp;

/// How long a replica waits on one lane before it looks at the others again.
const TURN: Duration = Duration::from_millis(50);

/// Pulls from the lanes of one inbox, and never more than it is asked for.
pub(crate) struct Puller {
    bus: Bus,
    agent: String,
    fetcher: Fetcher,
    /// Lanes whose consumer exists, in the order in which they get their next turn.
    open: Vec<Lane>,
    /// Lanes that no leader has sent anything to yet.
    unopened: Vec<Lane>,
    next_probe: Instant,
    next_rotation: Instant,
    /// Hears every new message of the inbox, while there is nothing to do.
    doorbell: Option<Subscriber>,
    /// The lane whose turn it is, and until when.
    busy: Option<(Lane, Instant)>,
    /// The last return of the connection that was looked into.
    restored_at: Option<Timestamp>,
}

impl Puller {
    pub fn new(bus: &Bus, lanes: Vec<Lane>) -> Self {
        let agent = bus.identity().to_owned();
        Self {
            bus: bus.clone(),
            agent,
            fetcher: Fetcher::new(bus),
            open: Vec::new(),
            unopened: lanes,
            next_probe: Instant::now(),
            next_rotation: Instant::now(),
            doorbell: None,
            busy: None,
            restored_at: None,
        }
    }

    /// Hands up to `most` messages to `take` as they come. Returns within about one renewal period.
    pub async fn pull(&mut self, most: usize, stop: &CancellationToken, mut take: impl FnMut(Delivery)) {
        if let Err(error) = self.try_pull(most, stop, &mut take).await {
            tracing::debug!("cannot pull: {}", error.message());
            // The consumers may have gone with the broker's data.
            self.unopened.append(&mut self.open);
            self.next_probe = Instant::now();
            stop.run_until_cancelled(sleep(Duration::from_millis(50))).await;
        }
    }

    async fn try_pull(&mut self, most: usize, stop: &CancellationToken, take: &mut impl FnMut(Delivery)) -> Result<()> {
        if !self.bus.link().up {
            return Err(refused("the connection is down"));
        }
        if self.next_probe <= Instant::now() {
            stop.run_until_cancelled(self.probe()).await;
        }
        let restored_at = self.bus.link().restored_at;
        if std::mem::replace(&mut self.restored_at, restored_at) != restored_at {
            for lane in &self.open {
                stop.run_until_cancelled(self.bus.inboxes().remove_undeliverable(&self.agent, lane))
                    .await
                    .transpose()?;
            }
        }
        let turn = self.busy.as_ref().map(|(lane, until)| (lane, until.saturating_duration_since(Instant::now())));
        match (&self.open[..], turn.filter(|(_, left)| *left >= Duration::from_millis(1))) {
            ([], _) => drop(stop.run_until_cancelled(sleep_until(self.next_probe)).await),
            ([lane], _) => {
                self.doorbell = None;
                self.fetcher.fetch(lane, most, Some(self.bus.limits.renewal()), stop, take).await?;
            }
            (_, Some((lane, left))) => drop(self.fetcher.fetch(lane, most, Some(left), stop, take).await?),
            (_, None) => self.go_round(most, stop, take).await?,
        }
        Ok(())
    }

    /// Waiting pulls on several lanes could together bring more than there are slots for. So the lanes are asked
    /// one after another without waiting, and only one that is alone in having work gets a [`TURN`].
    async fn go_round(&mut self, most: usize, stop: &CancellationToken, take: &mut impl FnMut(Delivery)) -> Result<()> {
        // Until then the lane that is first stays so: a replica with a backlog comes here for every free slot.
        if self.next_rotation <= Instant::now() {
            self.open.rotate_left(1);
            self.next_rotation = Instant::now() + TURN;
        }
        let (mut left, mut with_work) = (most, Vec::new());
        for lane in &self.open {
            if left > 0 && !stop.is_cancelled() {
                let taken = self.fetcher.fetch(lane, left, None, stop, take).await?;
                with_work.extend((taken > 0).then(|| lane.clone()));
                left -= taken;
            }
        }
        let idle_ahead = self.open.iter().position(|lane| with_work.contains(lane));
        self.open.rotate_left(idle_ahead.unwrap_or(0));
        let busy = match (&with_work[..], self.doorbell.take()) {
            // With every slot filled, there may be lanes that were not asked.
            ([lane], _) if left > 0 => Some(lane.clone()),
            ([_, ..], _) => None,
            // The next round finds what came before the subscription.
            ([], None) => {
                let lanes = self.bus.names.every_lane(&self.agent);
                self.doorbell = Some(self.bus.client.subscribe(lanes).await.map_err(refused)?);
                None
            }
            ([], Some(mut doorbell)) => {
                // A lease that runs out rings no bell.
                let rung = timeout(self.bus.limits.renewal() / 4, self.await_ring(&mut doorbell));
                let lane = stop.run_until_cancelled(rung).await.and_then(Result::ok);
                self.doorbell = lane.is_none().then_some(doorbell);
                lane
            }
        };
        self.busy = busy.map(|lane| (lane, Instant::now() + TURN));
        Ok(())
    }

    /// The bell also rings for lanes that this puller does not serve.
    async fn await_ring(&self, doorbell: &mut Subscriber) -> Lane {
        while let Some(bell) = doorbell.next().await {
            if let Some(lane) = self.open.iter().find(|lane| *bell.subject == self.bus.names.inbox(&self.agent, lane)) {
                return lane.clone();
            }
        }
        std::future::pending().await
    }

    /// A pull on a consumer that does not exist gets no answer at all, so each is looked up first. Neither does a
    /// look-up that this identity has no permission for, and that must not keep it from its other lanes.
    async fn probe(&mut self) {
        let stream = self.bus.names.stream(Store::Inbox);
        let exists = async |lane: &Lane| {
            let (subject, request) =
                (format!("CONSUMER.INFO.{stream}.{}", Names::consumer(&self.agent, lane)), json!({}));
            let asked = self.bus.jetstream.request::<_, _, serde_json::Value>(subject, &request);
            let patience = Duration::from_secs(if self.open.is_empty() { 3 } else { 1 });
            Some(timeout(patience, asked).await.ok()?.ok()?.get("error").is_none())
        };
        let answers = join_all(self.unopened.iter().map(&exists)).await;
        for (lane, answer) in std::mem::take(&mut self.unopened).into_iter().zip(&answers) {
            if *answer == Some(true) { self.open.push(lane) } else { self.unopened.push(lane) }
        }
        let pause = match (self.open.is_empty(), answers.contains(&None)) {
            (true, _) => Duration::from_millis(50),
            (false, true) => Duration::from_secs(5),
            (false, false) => self.bus.limits.renewal(),
        };
        self.next_probe = Instant::now() + pause;
    }
}
