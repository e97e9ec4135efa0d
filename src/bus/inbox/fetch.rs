//! One pull on one lane, and the broker's answers to it.

use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::delivery::{Delivery, delivery};
use crate::bus::Bus;
use crate::bus::nats::streams::refused;
use crate::bus::nats::subjects::{Names, Store};
use crate::contract::Lane;
use crate::error::Result;

/// nats-server 2.9 does not say that a pull has expired if a message comes at that very moment. The message then waits
/// for the next pull, so this is how long the word is waited for.
const GRACE: Duration = Duration::from_millis(50);
const SILENCE: Duration = Duration::from_secs(1);

/// All its pulls share one subscription, so that what comes for one that was given up on is still taken.
pub(super) struct Fetcher {
    bus: Bus,
    prefix: String,
    answers: Option<Subscriber>,
    pulls: u64,
    /// Whether the last pull has had no answer of any kind.
    unanswered: bool,
}

impl Fetcher {
    pub fn new(bus: &Bus) -> Self {
        Self { bus: bus.clone(), prefix: bus.client.new_inbox(), answers: None, pulls: 0, unanswered: false }
    }

    /// Hands up to `most` messages to `take` as they come, for as long as `wait`. Returns how many there were.
    pub async fn fetch(
        &mut self,
        lane: &Lane,
        most: usize,
        wait: Option<Duration>,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<usize> {
        let bus = &self.bus;
        let answers = match &mut self.answers {
            Some(answers) => answers,
            none => none.insert(bus.client.subscribe(format!("{}.*", self.prefix)).await.map_err(refused)?),
        };
        self.pulls += 1;
        let (stream, consumer) = (bus.names.stream(Store::Inbox), Names::consumer(bus.identity(), lane));
        let (subject, reply) =
            (format!("$JS.API.CONSUMER.MSG.NEXT.{stream}.{consumer}"), format!("{}.{}", self.prefix, self.pulls));
        let request = match wait {
            Some(wait) => json!({"batch": most, "expires": wait.as_nanos() as u64}),
            None => json!({"batch": most, "no_wait": true}),
        };
        bus.client.publish_with_reply(subject, reply.clone(), request.to_string().into()).await.map_err(refused)?;

        // A consumer that is gone gives no answer either, but it does so twice.
        let excused = wait.is_some() && !std::mem::take(&mut self.unanswered);
        let overdue = sleep(wait.map_or(SILENCE, |wait| wait + GRACE));
        let (restored, mut taken, mut stopping) = (bus.restored(), 0, false);
        tokio::pin!(overdue, restored);
        while taken < most {
            let message = tokio::select! {
                biased;
                message = answers.next() => message,
                () = stop.cancelled(), if !stopping => {
                    // What is on its way is still taken; otherwise it would sit out a lease.
                    stopping = true;
                    let _ = timeout(Duration::from_millis(200), answers.drain()).await;
                    continue;
                }
                () = &mut restored => break,
                () = &mut overdue => {
                    if !excused && taken == 0 {
                        return Err(refused("a pull got no answer"));
                    }
                    self.unanswered = taken == 0;
                    break;
                }
            };
            let Some(message) = message else {
                self.answers = None;
                break;
            };
            // Anybody can store a message with a status line, but only a delivery has a subject to acknowledge on.
            match message.status.filter(|_| message.reply.is_none()) {
                None => {
                    taken += 1;
                    delivery(bus, message).into_iter().for_each(&mut *take);
                }
                Some(_) if *message.subject != reply => {}
                Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND) => break,
                Some(status) => return Err(refused(format!("{status} {}", message.description.unwrap_or_default()))),
            }
        }
        Ok(taken)
    }
}
