//! Choosing which lane of its inbox a replica asks for work, and when.

use std::time::Duration;

use async_nats::Subscriber;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::fetch::Fetcher;
use super::first_use::UnusedLanes;
use super::turns::Turns;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::broker_error;
use crate::bus::nats::subjects::consumer_name;
use crate::bus::{Bus, Delivery};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::{Priority, Timestamp};

/// How long a replica keeps to one lane before it checks the others again.
const TIME_SLICE: Duration = Duration::from_millis(50);

/// Pulls messages from the lanes of this identity's inbox, and never more than the caller has room for.
///
/// With one lane, it simply waits on that lane. With several, waiting pulls could together bring too many messages, so
/// it polls the lanes in rounds. If only one lane has work, it waits on that one for a [`TIME_SLICE`]. If none has, it
/// subscribes to the inbox's subjects to learn of the next message.
///
/// A round asks the lanes of a higher priority first, except for the [`Turns`] that the lower ones are owed.
pub(crate) struct Puller {
    bus: Bus,
    agent: String,
    fetcher: Fetcher,
    /// The lanes whose consumer exists, highest priority first, in the order in which they are polled.
    open: Vec<Lane>,
    /// The lanes whose consumer has not been found yet, usually because no leader has sent anything to them.
    unopened: Vec<Lane>,
    /// The lanes for a high or a low priority whose consumer is not even looked for yet.
    unused: UnusedLanes,
    turns: Turns,
    next_probe: Instant,
    next_rotation: Instant,
    /// A subscription to every new message in the inbox, which is kept only while all lanes are empty.
    arrivals: Option<Subscriber>,
    /// The only lane that has work, and the end of its time slice.
    busy: Option<(Lane, Instant)>,
    /// The connection's `restored_at` when the lanes were last checked for undeliverable messages.
    restored_at: Option<Timestamp>,
}

/// What the broker said about a lane's consumer.
#[derive(PartialEq)]
enum Lookup {
    Exists,
    Missing,
    NoAnswer,
}

impl Puller {
    /// A lane whose normal twin is among `lanes` is pulled only once it has had a message.
    pub fn new(bus: &Bus, lanes: Vec<Lane>) -> Self {
        let agent = bus.identity().to_owned();
        let is_twin = |lane: &Lane| !lane.priority().is_normal() && lanes.contains(&lane.normal());
        let (unused, unopened) = lanes.iter().cloned().partition(is_twin);
        Self {
            bus: bus.clone(),
            agent,
            fetcher: Fetcher::new(bus),
            open: Vec::new(),
            unopened,
            unused: UnusedLanes::new(unused),
            turns: Turns::default(),
            next_probe: Instant::now(),
            next_rotation: Instant::now(),
            arrivals: None,
            busy: None,
            restored_at: None,
        }
    }

    /// Passes up to `max_messages` messages to `take` as they arrive. Returns within about one renewal period.
    pub async fn pull(&mut self, max_messages: usize, stop: &CancellationToken, mut take: impl FnMut(Delivery)) {
        if let Err(error) = self.try_pull(max_messages, stop, &mut take).await {
            tracing::debug!("cannot pull: {}", error.message());
            // The broker may have lost its data, so look for the consumers again.
            self.unopened.append(&mut self.open);
            self.next_probe = Instant::now();
            stop.run_until_cancelled(sleep(Duration::from_millis(50))).await;
        }
    }

    async fn try_pull(
        &mut self,
        max_messages: usize,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<()> {
        if !self.bus.link().up {
            return Err(broker_error("the connection is down"));
        }
        let newly_used = stop.run_until_cancelled(self.unused.take_used(&self.bus)).await.transpose()?;
        if let Some(lanes) = newly_used.filter(|lanes| !lanes.is_empty()) {
            self.unopened.extend(lanes);
            self.next_probe = Instant::now();
            self.busy = None;
        }
        if self.next_probe <= Instant::now() {
            stop.run_until_cancelled(self.probe()).await;
        }
        let restored_at = self.bus.link().restored_at;
        if std::mem::replace(&mut self.restored_at, restored_at) != restored_at {
            for lane in &self.open {
                let removal = self.bus.inboxes().remove_undeliverable(&self.agent, lane);
                if let Some(Err(error)) = stop.run_until_cancelled(removal).await {
                    return Err(error);
                }
            }
        }
        let slice = self.busy.as_ref().map(|(lane, until)| (lane, until.saturating_duration_since(Instant::now())));
        match (&self.open[..], slice.filter(|(_, left)| *left >= Duration::from_millis(1))) {
            ([], _) => {
                stop.run_until_cancelled(sleep_until(self.next_probe)).await;
            }
            ([lane], _) => {
                self.arrivals = None;
                self.fetcher.fetch(lane, max_messages, Some(self.bus.limits.renewal()), stop, take).await?;
            }
            (_, Some((lane, left))) => {
                let taken = self.fetcher.fetch(lane, max_messages, Some(left), stop, take).await?;
                // With no room left, messages begin to wait, and their priority must decide which is next.
                if taken == max_messages && self.open.iter().any(|other| other.priority() != lane.priority()) {
                    self.busy = None;
                }
            }
            (_, None) => self.poll_lanes(max_messages, stop, take).await?,
        }
        Ok(())
    }

    /// Asks each lane in order for the messages that it has ready, and decides which lane, if any, to wait on next.
    async fn poll_lanes(
        &mut self,
        max_messages: usize,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<()> {
        // The order changes only once in each time slice, because a replica with a backlog makes a round for every
        // permit that comes free.
        if self.next_rotation <= Instant::now() {
            for lanes in self.open.chunk_by_mut(have_same_priority) {
                lanes.rotate_left(1);
            }
            self.next_rotation = Instant::now() + TIME_SLICE;
        }
        let mut left = max_messages;
        let mut with_work = Vec::new();
        for priority in Priority::ALL {
            let owed = self.turns.owed_to(priority).min(left);
            left -= self.poll_priority(priority, owed, &mut with_work, stop, take).await?;
        }
        for priority in Priority::ALL {
            left -= self.poll_priority(priority, left, &mut with_work, stop, take).await?;
        }
        for lanes in self.open.chunk_by_mut(have_same_priority) {
            let idle_ahead = lanes.iter().position(|lane| with_work.contains(lane));
            lanes.rotate_left(idle_ahead.unwrap_or(0));
        }
        let busy = match (&with_work[..], self.arrivals.take()) {
            // If no room was left, some lanes may not have been asked, and so may have work too.
            ([lane], _) if left > 0 => Some(lane.clone()),
            ([_, ..], _) => None,
            // The next round finds any message that arrived before this subscription.
            ([], None) => {
                let lanes = self.bus.subjects.every_lane(&self.agent);
                self.arrivals = Some(self.bus.client.subscribe(lanes).await.map_err(broker_error)?);
                None
            }
            ([], Some(mut arrivals)) => {
                // A redelivery is not a publish, and does not reach the subscription, so poll as well.
                let arrival = timeout(self.bus.limits.renewal() / 4, self.wait_for_arrival(&mut arrivals));
                let lane = tokio::select! {
                    lane = arrival => lane.ok(),
                    () = self.bus.takeover_notices.notified() => None,
                    () = stop.cancelled() => None,
                };
                self.arrivals = lane.is_none().then_some(arrivals);
                lane
            }
        };
        self.busy = busy.map(|lane| (lane, Instant::now() + TIME_SLICE));
        Ok(())
    }

    /// Takes up to `max_messages` messages that the lanes of one priority have ready, and returns how many there were.
    /// Adds the lanes that had any to `with_work`.
    async fn poll_priority(
        &mut self,
        priority: Priority,
        max_messages: usize,
        with_work: &mut Vec<Lane>,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<usize> {
        let mut total = 0;
        for lane in self.open.iter().filter(|lane| lane.priority() == priority) {
            if total < max_messages && !stop.is_cancelled() {
                let taken = self.fetcher.fetch(lane, max_messages - total, None, stop, take).await?;
                if taken > 0 && !with_work.contains(lane) {
                    with_work.push(lane.clone());
                }
                total += taken;
            }
        }
        self.turns.record(priority, total);
        if total < max_messages {
            self.turns.clear(priority);
        }
        Ok(total)
    }

    /// Waits for a message in one of the open lanes. The subscription also covers lanes that this replica does not
    /// serve.
    async fn wait_for_arrival(&self, arrivals: &mut Subscriber) -> Lane {
        while let Some(message) = arrivals.next().await {
            if let Some(lane) =
                self.open.iter().find(|lane| *message.subject == self.bus.subjects.inbox(&self.agent, lane))
            {
                return lane.clone();
            }
        }
        std::future::pending().await
    }

    /// Looks for the consumers of the unopened lanes, because a pull on a missing consumer gets no answer at all.
    ///
    /// A look-up that this identity has no permission for gets no answer either. So look-ups time out, and are then
    /// repeated less often, to keep the other lanes working.
    async fn probe(&mut self) {
        let stream = self.bus.subjects.stream_name(StreamKind::Inbox);
        let look_up = async |lane: &Lane| {
            let subject = format!("CONSUMER.INFO.{stream}.{}", consumer_name(&self.agent, lane));
            let request = json!({});
            let response = self.bus.jetstream.request::<_, _, serde_json::Value>(subject, &request);
            let limit = Duration::from_secs(if self.open.is_empty() { 3 } else { 1 });
            match timeout(limit, response).await {
                Ok(Ok(info)) if info.get("error").is_none() => Lookup::Exists,
                Ok(Ok(_)) => Lookup::Missing,
                Ok(Err(_)) | Err(_) => Lookup::NoAnswer,
            }
        };
        let lookups = join_all(self.unopened.iter().map(&look_up)).await;
        for (lane, lookup) in std::mem::take(&mut self.unopened).into_iter().zip(&lookups) {
            if *lookup == Lookup::Exists { self.open.push(lane) } else { self.unopened.push(lane) }
        }
        self.open.sort_by_key(|lane| lane.priority().rank());
        let pause = if self.open.is_empty() {
            Duration::from_millis(50)
        } else if lookups.contains(&Lookup::NoAnswer) {
            Duration::from_secs(5)
        } else {
            self.bus.limits.renewal()
        };
        self.next_probe = Instant::now() + pause;
    }
}

fn have_same_priority(a: &Lane, b: &Lane) -> bool {
    a.priority() == b.priority()
}
