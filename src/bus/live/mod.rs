//! Frames and notifications that are not stored. They only make a process react sooner: whoever listens for one must
//! also poll the stream that holds the fact.
//!
//! This file sends and receives them. `router` shares one subscription among all the runs of a leader, and `presence`
//! has the heartbeats, from which `descriptions` reads what workers say of themselves. `probe` and `prober` are the
//! replica's and the leader's side of finding out that a replica has died. A new kind of live frame needs a method on
//! [`Live`], its subject in `Listener::open_live_frame`, and an entry in `nats/permissions.rs`.

#[cfg(feature = "model")]
pub(super) mod descriptions;
pub(super) mod presence;
pub(super) mod probe;
#[cfg(feature = "cli")]
pub(super) mod prober;
#[cfg(feature = "cli")]
pub(super) mod router;

use std::pin::Pin;

use async_nats::Message;
use futures_util::{FutureExt, Stream, StreamExt};

use super::Bus;
use super::nats::streams::{Raw, broker_error};
use super::nats::subjects::{Token, run_tokens};
use crate::error::Result;
use crate::protocol::{Address, Body, Cause, Frame, JournalPage, LEADER, OPERATOR, Operations, Progress, Refusal};

pub(crate) enum Notification {
    /// A live frame, or the frame that has filled a result slot.
    Frame(Box<Frame>),
    /// A log under the root run has a new entry. The entry is included if that log is the watched run's own.
    Logged(Option<Raw>),
}

type Messages = Pin<Box<dyn Stream<Item = Message> + Send + Sync>>;

/// A subscription that yields verified notifications.
pub(crate) struct Listener {
    bus: Bus,
    messages: Messages,
    /// The subject on which the watched run's log entries are announced, or empty if no run is watched.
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
            self.bus
                .frames()
                .publish(self.bus.subjects.live(self.bus.identity(), address), LEADER, address, body)
                .await;
        }
    }

    /// Asks the owner of a run for operations. An error means that a large payload could not be stored.
    pub async fn send_operations(self, address: &Address, operations: Operations) -> Result<()> {
        let body = Body::Operations(operations);
        self.bus.blobs().store_large(&address.root, body.payloads()).await?;
        let subject = self.bus.subjects.live(self.bus.identity(), address);
        self.bus.frames().publish_in_batch(subject, LEADER, address, body).await;
        Ok(())
    }

    /// Sends a page of a task's journal to the replica that has asked for it.
    pub async fn send_journal(self, agent: &str, replica: &str, address: &Address, page: JournalPage) {
        let subject = self.bus.subjects.journal(agent, replica);
        self.bus.frames().publish_in_batch(subject, agent, address, Body::Journal(page)).await;
    }

    /// Listens for the JOURNAL frames of one replica of this agent.
    pub async fn listen_for_journals(self, replica: &str) -> Result<Listener> {
        self.listen(format!("journal.{}.{}", self.bus.identity(), Token(replica)), String::new()).await
    }

    /// Relays PROGRESS to the clients that watch a run.
    pub async fn send_to_watchers(self, address: &Address, progress: Progress) {
        self.bus
            .frames()
            .publish(self.bus.subjects.progress(address), OPERATOR, address, Body::Progress(progress))
            .await;
    }

    /// Tells an agent's replicas that a CANCEL has been stored in an attempt's result slot.
    pub async fn send_to_agent(self, agent: &str, address: &Address, cancel: Body) {
        self.bus.frames().publish(self.bus.subjects.cancel(agent), agent, address, cancel).await;
    }

    /// Listens for the PROGRESS and the new log entries of all runs under a run's root.
    pub async fn watch_run(self, address: &Address) -> Result<Listener> {
        let own_log = self.bus.subjects.prefixed(format!("watch.{}", run_tokens(address)));
        self.listen(format!("watch.{}.>", Token(&address.root)), own_log).await
    }

    /// Listens only for the new entries of one run's log. That needs no wildcard, so it costs the broker much less than
    /// [`Self::watch_run`].
    pub async fn watch_log(self, address: &Address) -> Result<Listener> {
        let filter = format!("watch.{}", run_tokens(address));
        self.listen(filter.clone(), self.bus.subjects.prefixed(filter)).await
    }

    /// Listens for the CANCEL frames of this agent.
    pub async fn listen_for_cancels(self) -> Result<Listener> {
        self.listen(format!("cancel.{}", self.bus.identity()), String::new()).await
    }

    async fn listen(self, filter: String, own_log: String) -> Result<Listener> {
        let messages = self.bus.client.subscribe(self.bus.subjects.prefixed(filter)).await.map_err(broker_error)?;
        Ok(Listener::new(self.bus, Box::pin(messages), own_log))
    }
}

impl Listener {
    pub(super) fn new(bus: &Bus, messages: Messages, own_log: String) -> Self {
        Self { bus: bus.clone(), messages, own_log }
    }

    /// Waits for the next valid notification. Safe to cancel: at worst, the notification of a result that follows junk
    /// in its slot is lost.
    pub async fn next(&mut self) -> Notification {
        loop {
            let Some(message) = self.messages.next().await else { return std::future::pending().await };
            if let Some(notification) = self.open(&message).await {
                return notification;
            }
        }
    }

    /// Takes the next message if it has arrived already. Returns `None` if none has, or if that message is junk.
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
            // The broker announces a log entry. It was signed for the subject on which it is stored.
            ["watch", root, run] => {
                if raw.subject != self.own_log {
                    return Some(Notification::Logged(None));
                }
                let subject = self.bus.subjects.prefixed(format_args!("log.{root}.{run}"));
                return Some(Notification::Logged(Some(Raw { subject, sequence: sequence(), ..raw })));
            }
            // The broker announces a message in a result slot, which was likewise signed for the slot's subject.
            ["live", _root, _run, _agent, _task, _attempt] => {
                raw.subject = self.bus.subjects.prefixed(format!("result.{}", tokens[3..].join(".")));
                raw.sequence = sequence();
                if header("Nats-Last-Sequence") != Some("0") {
                    // The slot had a message before this one, and only its first valid frame counts.
                    let first = Box::pin(self.bus.results().first_in_slot(&raw.subject)).await.ok()?;
                    return first.map(|frame| Notification::Frame(Box::new(frame)));
                }
                self.bus.results().open(&raw)
            }
            _ => self.open_live_frame(&raw),
        };
        match opened {
            Ok(frame) => Some(Notification::Frame(Box::new(frame))),
            Err(refusal) => {
                self.bus.dead_letters().record_pushed_junk(raw, refusal);
                None
            }
        }
    }

    /// Opens a frame that a process has published, and checks that it is fresh and on the right subject.
    fn open_live_frame(&self, raw: &Raw) -> Result<Frame, Refusal> {
        let frame = self.bus.frames().open(raw)?;
        let subjects = &self.bus.subjects;
        self.bus.frames().check_fresh(&frame, raw)?;
        let expected_subject = match &frame.body {
            Body::Progress(_) if frame.to == OPERATOR => subjects.progress(&frame.address),
            Body::Ack(_) | Body::Progress(_) | Body::Operations(_) => subjects.live(&frame.from, &frame.address),
            // The signature covers the subject, and only the subject names the replica.
            Body::Journal(_) if raw.subject.starts_with(&subjects.journal(&frame.to, "")) => raw.subject.clone(),
            Body::Cancel(_) if frame.from == LEADER => subjects.cancel(&frame.to),
            _ => String::new(),
        };
        if expected_subject != raw.subject {
            return Err(Refusal::new(
                Cause::NotAllowed,
                format!("this {} does not belong on this subject", frame.body.method()),
            ));
        }
        Ok(frame)
    }
}
