//! One pull request on one lane, and the broker's answers to it.

use std::time::Duration;

use async_nats::{StatusCode, Subscriber};
use futures_util::StreamExt;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::delivery::Delivery;
use super::steadiness::Steadiness;
use crate::bus::Bus;
use crate::bus::nats::stream_kind::StreamKind;
use crate::bus::nats::streams::broker_error;
use crate::bus::nats::subjects::consumer_name;
use crate::contract::Lane;
use crate::error::Result;

/// How long after a pull has expired the broker's notice of that is waited for. nats-server 2.9 sends no notice if a
/// message arrives at that very moment, and the message then waits for the next pull, so this must be short.
const EXPIRY_GRACE: Duration = Duration::from_millis(50);
/// How long the broker may take to answer a pull that does not wait.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes pull requests. They all share one subscription, so that a late delivery for an abandoned pull is still taken.
pub(super) struct Fetcher {
    bus: Bus,
    /// The answers to pull number N arrive on `PREFIX.N`.
    prefix: String,
    answers: Option<Subscriber>,
    pulls: u64,
    /// Whether the last pull got no answer of any kind.
    unanswered: bool,
    steadiness: Steadiness,
}

impl Fetcher {
    pub fn new(bus: &Bus) -> Self {
        Self {
            bus: bus.clone(),
            prefix: bus.client.new_inbox(),
            answers: None,
            pulls: 0,
            unanswered: false,
            steadiness: Steadiness::default(),
        }
    }

    /// Passes up to `max_messages` messages to `take` as they arrive, and returns how many there were. With no `wait`,
    /// it takes only the messages that are ready now.
    pub async fn fetch(
        &mut self,
        lane: &Lane,
        max_messages: usize,
        wait: Option<Duration>,
        stop: &CancellationToken,
        take: &mut impl FnMut(Delivery),
    ) -> Result<usize> {
        let bus = &self.bus;
        let answers = match &mut self.answers {
            Some(answers) => answers,
            none => none.insert(bus.client.subscribe(format!("{}.*", self.prefix)).await.map_err(broker_error)?),
        };
        self.pulls += 1;
        let stream = bus.subjects.stream_name(StreamKind::Inbox);
        let api = bus.domain.api_prefix();
        let subject = format!("{api}.CONSUMER.MSG.NEXT.{stream}.{}", consumer_name(bus.identity(), lane));
        let reply = format!("{}.{}", self.prefix, self.pulls);
        let request = match wait {
            Some(wait) => json!({"batch": max_messages, "expires": wait.as_nanos() as u64}),
            None => json!({"batch": max_messages, "no_wait": true}),
        };
        bus.client
            .publish_with_reply(subject, reply.clone(), request.to_string().into())
            .await
            .map_err(broker_error)?;

        // One waiting pull with no answer may be the fault of 2.9 that `EXPIRY_GRACE` describes. A second in a row
        // means that the consumer is gone.
        let tolerates_silence = wait.is_some() && !std::mem::take(&mut self.unanswered);
        let overdue = sleep(wait.map_or(ANSWER_TIMEOUT, |wait| wait + EXPIRY_GRACE));
        let restored = bus.restored();
        let mut taken = 0;
        let mut stopping = false;
        tokio::pin!(overdue, restored);
        while taken < max_messages {
            let message = tokio::select! {
                biased;
                message = answers.next() => message,
                () = stop.cancelled(), if !stopping => {
                    // Messages that are on their way are still taken, or nobody would get them until their lease ran
                    // out.
                    stopping = true;
                    let _ = timeout(Duration::from_millis(200), answers.drain()).await;
                    continue;
                }
                () = &mut restored => break,
                () = &mut overdue => {
                    if !tolerates_silence && taken == 0 {
                        return Err(broker_error("a pull got no answer"));
                    }
                    self.unanswered = taken == 0;
                    break;
                }
            };
            let Some(message) = message else {
                self.answers = None;
                break;
            };
            // Anybody can store a message with a status line, so a status alone does not mark a notice from the broker.
            // A delivery always has a reply subject, and a notice never does.
            match message.status.filter(|_| message.reply.is_none()) {
                None => {
                    taken += 1;
                    if let Some(delivery) = Delivery::new(bus, message, &mut self.steadiness) {
                        take(delivery);
                    }
                }
                // This notice is about an earlier pull.
                Some(_) if *message.subject != reply => {}
                Some(StatusCode::TIMEOUT | StatusCode::NOT_FOUND) => break,
                Some(status) => {
                    return Err(broker_error(format!("{status} {}", message.description.unwrap_or_default())));
                }
            }
        }
        Ok(taken)
    }
}
