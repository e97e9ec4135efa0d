//! Taking messages from an inbox, under a lease.

use std::time::Duration;

use async_nats::jetstream::Message;
use async_nats::{StatusCode, Subject, Subscriber};
use futures_util::{FutureExt, StreamExt};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Bus;
use super::names::{Names, Store};
use super::store::{Raw, refused};
use crate::contract::Lane;
use crate::error::Result;
use crate::protocol::Timestamp;

/// A message in hand. The broker gives it to somebody else unless it is renewed or acknowledged in time.
#[derive(Clone)]
pub(crate) struct Delivery {
    pub raw: Raw,
    /// How often it has been delivered, this time included. A broker restart may set it back.
    pub count: u64,
    /// The sender's W3C `traceparent`, not checked yet.
    pub trace: Option<String>,
    bus: Bus,
    reply: Subject,
}

/// None of these is a fence: the broker takes them from a replica that has lost the message, too.
impl Delivery {
    pub async fn renew(&self) {
        if self.bus.link().up {
            self.tell("+WPI".to_owned()).await;
        }
    }

    /// Removes the message for good.
    pub async fn ack(&self) {
        self.tell("+ACK".to_owned()).await;
    }

    /// Offers the message to the other replicas, after a delay.
    pub async fn hand_back(&self, delay: Duration) {
        self.tell(if delay.is_zero() {
            "-NAK".to_owned()
        } else {
            format!("-NAK {}", json!({"delay": delay.as_nanos() as u64}))
        })
        .await;
    }

    async fn tell(&self, word: String) {
        // If the word is lost, the lease runs out and the next holder finds what was stored.
        let _ = self.bus.client.publish(self.reply.clone(), word.into()).await;
    }
}

/// Pulls from the lanes of one inbox, and never more than it is asked for.
pub(crate) struct Puller {
    bus: Bus,
    agent: String,
    /// Lanes whose consumer exists, in the order in which they get their next turn.
    open: Vec<Lane>,
    /// Lanes that no leader has sent anything to yet.
    unopened: Vec<Lane>,
    next_probe: Instant,
    doorbell: Option<Subscriber>,
    /// The last return of the connection that was looked into.
    restored_at: Option<Timestamp>,
}

impl Puller {
    pub fn new(bus: &Bus, lanes: Vec<Lane>) -> Self {
        let agent = bus.identity().to_owned();
        Self {
            bus: bus.clone(),
            agent,
            open: Vec::new(),
            unopened: lanes,
            next_probe: Instant::now(),
            doorbell: None,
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
            stop.run_until_cancelled(self.probe()).await.transpose()?;
        }
        let restored_at = self.bus.link().restored_at;
        if std::mem::replace(&mut self.restored_at, restored_at) != restored_at {
            for lane in &self.open {
                stop.run_until_cancelled(self.bus.remove_undeliverable(&self.agent, lane)).await.transpose()?;
            }
        }
        let period = self.bus.limits.renewal();
        match &self.open[..] {
            [] => drop(stop.run_until_cancelled(sleep_until(self.next_probe)).await),
            [lane] => {
                self.doorbell = None;
                self.request(lane, most, Some(period), stop, take).await?;
            }
            // Waiting pulls on several lanes could together bring more than there are slots for. So the lanes are
            // asked in turn without waiting, and a new message on any of them starts the next round.
            _ => {
                let mut doorbell = match self.doorbell.take() {
                    Some(doorbell) => doorbell,
                    None => self.bus.client.subscribe(self.bus.names.inbox(&self.agent, "*")).await.map_err(refused)?,
                };
                while doorbell.next().now_or_never().flatten().is_some() {}
                self.open.rotate_left(1);
                let mut left = most;
                for lane in &self.open {
                    if left > 0 && !stop.is_cancelled() {
                        left -= self.request(lane, left, None, stop, take).await?;
                    }
                }
                if left == most {
                    // A lease that runs out rings no bell, and a bell may ring before its message is stored.
                    if let Some(Ok(_)) =
                        stop.run_until_cancelled(tokio::time::timeout(period / 4, doorbell.next())).await
                    {
                        sleep(Duration::from_millis(1)).await;
                    }
                    self.doorbell = Some(doorbell);
                }
            }
        }
        Ok(())
    }

    /// A pull on a consumer that does not exist gets no answer at all, so each is looked up first.
    async fn probe(&mut self) -> Result<()> {
        let stream = self.bus.names.stream(Store::Inbox);
        for lane in self.unopened.clone() {
            let subject = format!("CONSUMER.INFO.{stream}.{}", Names::consumer(&self.agent, &lane));
            let info: serde_json::Value = self.bus.jetstream.request(subject, &json!({})).await.map_err(refused)?;
            if info.get("error").is_none() {
                self.unopened.retain(|other| *other != lane);
                self.open.push(lane);
            }
        }
        self.next_probe =
            Instant::now() + if self.open.is_empty() { Duration::from_millis(50) } else { self.bus.limits.renewal() };
        Ok(())
    }

    async fn request(
        &self,
        lane: &Lane,
        most: usize,
        wait: Option<Duration>,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<usize> {
        let (bus, reply) = (&self.bus, self.bus.client.new_inbox());
        let mut messages = bus.client.subscribe(reply.clone()).await.map_err(refused)?;
        let subject = format!(
            "$JS.API.CONSUMER.MSG.NEXT.{}.{}",
            bus.names.stream(Store::Inbox),
            Names::consumer(&self.agent, lane)
        );
        let request = match wait {
            Some(wait) => json!({"batch": most, "expires": wait.as_nanos() as u64}),
            None => json!({"batch": most, "no_wait": true}),
        };
        bus.client.publish_with_reply(subject, reply, request.to_string().into()).await.map_err(refused)?;

        let (mut taken, mut stopping) = (0, false);
        let silence = sleep(wait.unwrap_or_default() + Duration::from_secs(1));
        let restored = bus.restored();
        tokio::pin!(silence, restored);
        while taken < most {
            let message = tokio::select! {
                biased;
                message = messages.next() => message,
                () = stop.cancelled(), if !stopping => {
                    // What is on its way is still taken; otherwise it would sit out a lease.
                    stopping = true;
                    let _ = tokio::time::timeout(Duration::from_millis(200), messages.drain()).await;
                    continue;
                }
                () = &mut restored => break,
                () = &mut silence => return Err(refused("a pull got no answer")),
            };
            // Anybody can store a message with a status line, but only a delivery has a subject to acknowledge on.
            match message.map(|message| (message.status.filter(|_| message.reply.is_none()), message)) {
                Some((None, message)) => {
                    taken += 1;
                    delivery(bus, message).into_iter().for_each(&mut *take);
                }
                None | Some((Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND), _)) => break,
                Some((Some(status), message)) => {
                    return Err(refused(format!("{status} {}", message.description.unwrap_or_default())));
                }
            }
        }
        Ok(taken)
    }
}

/// Between the nodes of a cluster, a delivery's subject travels at the end of its reply, after an `@`. The server splits
/// them at the last `@`, which is the wrong one if the lane has one too. Returns the subject and the reply as they were.
fn rejoined(subject: &str, reply: &str) -> Option<(String, String)> {
    let (ack, start) = reply.split_once("@muster.")?;
    Some((format!("muster.{start}@{subject}"), ack.to_owned()))
}

fn delivery(bus: &Bus, mut message: async_nats::Message) -> Option<Delivery> {
    if let Some((subject, reply)) = rejoined(message.subject.as_str(), message.reply.as_ref()?.as_str()) {
        (message.subject, message.reply) = (subject.into(), Some(reply.into()));
    }
    let message = Message { message, context: bus.jetstream.clone() };
    let info = message.info().ok()?;
    Some(Delivery {
        raw: Raw {
            sequence: info.stream_sequence,
            time: std::time::SystemTime::from(info.published).into(),
            ..Raw::from(&message.message)
        },
        count: info.delivered.try_into().unwrap_or(1),
        trace: message.headers.as_ref().and_then(|headers| headers.get("traceparent")).map(ToString::to_string),
        bus: bus.clone(),
        reply: message.reply.clone()?,
    })
}

#[cfg(test)]
mod tests {
    use super::rejoined;

    #[test]
    fn a_delivery_from_another_node_gets_its_subject_back() {
        let ack = "$JS.ACK.muster_s_inbox.writer~draft@1.1.2.2.1798183307457351613.0";
        let subject = "muster.s.inbox.writer.draft@1";
        assert_eq!(rejoined("1", &format!("{ack}@muster.s.inbox.writer.draft")), Some((subject.into(), ack.into())));
        assert_eq!(rejoined(subject, ack), None);
    }
}
