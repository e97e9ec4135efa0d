//! Frames and notifications that are not stored. They are a shortcut: whoever relies on one also polls the store.

pub(super) mod presence;
#[cfg(feature = "cli")]
pub(super) mod router;

use std::pin::Pin;

use async_nats::Message;
use futures_util::{FutureExt, Stream, StreamExt};

use super::Bus;
use super::nats::streams::{Raw, refused};
use super::nats::subjects::{Token, run};
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Frame, LEADER, OPERATOR, Progress, Refusal};

pub(crate) enum Notification {
    Frame(Box<Frame>),
    /// A log under the root run has a new entry, which is here if it is the log that is being watched.
    Logged(Option<Raw>),
}

type Messages = Pin<Box<dyn Stream<Item = Message> + Send + Sync>>;

pub(crate) struct Listener {
    bus: Bus,
    messages: Messages,
    own_log: String,
}

/// Sends and receives the frames that are not stored.
#[derive(Clone, Copy)]
pub(crate) struct Live<'a> {
    bus: &'a Bus,
}

impl Bus {
    pub fn live(&self) -> Live<'_> {
        Live { bus: self }
    }
}

impl Live<'_> {
    /// Sends ACK or PROGRESS to the owner of a run.
    pub async fn send_to_leader(self, address: &Address, body: Body) {
        if address.is_in_run() {
            self.bus.frames().publish(self.bus.names.live(self.bus.identity(), address), LEADER, address, body).await;
        }
    }

    pub async fn send_to_watchers(self, address: &Address, progress: Progress) {
        self.bus.frames().publish(self.bus.names.progress(address), OPERATOR, address, Body::Progress(progress)).await;
    }

    /// Tells an agent's replicas that a CANCEL has won an attempt's slot.
    pub async fn send_to_agent(self, agent: &str, address: &Address, cancel: Body) {
        self.bus.frames().publish(self.bus.names.cancel(agent), agent, address, cancel).await;
    }

    /// PROGRESS and new log entries, of a run and of those nested under its root.
    pub async fn watch_run(self, address: &Address) -> Result<Listener> {
        self.listen(
            format!("watch.{}.>", Token(&address.root)),
            self.bus.names.subject(format!("watch.{}", run(address))),
        )
        .await
    }

    /// New entries of one run's log alone. A subject with no wildcard costs the broker much less to subscribe to.
    pub async fn watch_log(self, address: &Address) -> Result<Listener> {
        let filter = format!("watch.{}", run(address));
        self.listen(filter.clone(), self.bus.names.subject(filter)).await
    }

    /// CANCEL for this agent.
    pub async fn listen_for_cancels(self) -> Result<Listener> {
        self.listen(format!("cancel.{}", self.bus.identity()), String::new()).await
    }

    async fn listen(self, filter: String, own_log: String) -> Result<Listener> {
        let messages = self.bus.client.subscribe(self.bus.names.subject(filter)).await.map_err(refused)?;
        Ok(Listener::new(self.bus, Box::pin(messages), own_log))
    }
}

impl Listener {
    pub(super) fn new(bus: &Bus, messages: Messages, own_log: String) -> Self {
        Self { bus: bus.clone(), messages, own_log }
    }

    /// The next message that holds up. Safe to cancel: at worst, a notification that follows junk is lost.
    pub async fn next(&mut self) -> Notification {
        loop {
            let Some(message) = self.messages.next().await else { return std::future::pending().await };
            if let Some(news) = self.open(&message).await {
                return news;
            }
        }
    }

    /// The next message, if it has come already and holds up.
    pub async fn ready(&mut self) -> Option<Notification> {
        let message = self.messages.next().now_or_never()??;
        self.open(&message).await
    }

    async fn open(&self, message: &Message) -> Option<Notification> {
        let mut raw = Raw::from(message);
        let header = |name: &str| message.headers.as_ref()?.get(name).map(|value| value.as_str());
        let sequence = || header("Nats-Sequence").and_then(|sequence| sequence.parse().ok()).unwrap_or(0);
        let tokens: Vec<&str> = message.subject.split('.').collect();
        let opened = match tokens[2..] {
            ["watch", root, run] => {
                let (is_own, subject) =
                    (raw.subject == self.own_log, self.bus.names.subject(format_args!("log.{root}.{run}")));
                return Some(Notification::Logged(is_own.then(|| Raw { subject, sequence: sequence(), ..raw })));
            }
            ["live", _, _, _, _, _] => {
                raw.subject = self.bus.names.subject(format!("result.{}", tokens[3..].join(".")));
                raw.sequence = sequence();
                if header("Nats-Last-Sequence") != Some("0") {
                    // Something was in the slot before, and the first valid frame is the one that counts.
                    return Box::pin(self.bus.results().first_in_slot(&raw.subject))
                        .await
                        .ok()?
                        .map(|frame| Notification::Frame(Box::new(frame)));
                }
                self.bus.results().open_slot(&raw)
            }
            _ => self.open_live(&raw),
        };
        match opened {
            Ok(frame) => Some(Notification::Frame(Box::new(frame))),
            Err(refusal) => {
                self.bus.dead_letters().record_pushed_junk(raw, refusal);
                None
            }
        }
    }

    fn open_live(&self, raw: &Raw) -> Result<Frame, Refusal> {
        let (frame, names) = (self.bus.frames().open(raw)?, &self.bus.names);
        self.bus.frames().check_fresh(&frame, raw)?;
        let proper = match &frame.body {
            Body::Progress(_) if frame.to == OPERATOR => names.progress(&frame.address),
            Body::Ack(_) | Body::Progress(_) => names.live(&frame.from, &frame.address),
            Body::Cancel(_) if frame.from == LEADER => names.cancel(&frame.to),
            _ => String::new(),
        };
        if proper != raw.subject {
            return Err(Refusal::new(
                Cause::NotAllowed,
                format!("this {} does not belong on this subject", frame.body.method()),
            ));
        }
        Ok(frame)
    }
}
