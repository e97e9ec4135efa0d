//! A leader's one subscription to what agents say, shared out among the runs that it owns.
//!
//! A subscription for each run would need a wildcard, and each of those costs the broker a search of its whole cache.
//! The price is that every leader hears of every run, and drops unread what it does not own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Listener;
use crate::bus::Bus;
use crate::bus::nats::connect::BACKLOG;
use crate::bus::nats::streams::refused;
use crate::bus::nats::subjects::run;
use crate::error::Result;
use crate::protocol::Address;
use crate::sync::lock;

/// By `ROOT.RUN`. A run has two owners here while one has yet to find out that it is superseded.
type Lines = Arc<Mutex<HashMap<String, Vec<mpsc::Sender<Box<Message>>>>>>;

pub(crate) struct LiveRouter {
    bus: Bus,
    lines: Lines,
    _relay: AbortOnDropHandle<()>,
}

struct Line {
    lines: Lines,
    run: String,
    messages: mpsc::Receiver<Box<Message>>,
}

impl LiveRouter {
    pub async fn open(bus: &Bus) -> Result<Self> {
        let messages = bus.client.subscribe(bus.names.subject("live.>")).await.map_err(refused)?;
        let lines = Lines::default();
        Ok(Self {
            bus: bus.clone(),
            _relay: AbortOnDropHandle::new(tokio::spawn(relay(messages, lines.clone()))),
            lines,
        })
    }

    /// ACK, PROGRESS, and what is stored in result slots, for one run.
    pub fn listen(&self, address: &Address) -> Listener {
        let (sender, messages) = mpsc::channel(BACKLOG);
        let mut line = Line { lines: self.lines.clone(), run: run(address), messages };
        lock(&self.lines).entry(line.run.clone()).or_default().push(sender);
        let messages = futures_util::stream::poll_fn(move |context| line.poll(context));
        Listener::new(&self.bus, Box::pin(messages), String::new())
    }
}

async fn relay(mut messages: Subscriber, lines: Lines) {
    while let Some(message) = messages.next().await {
        let mut dots = message.subject.match_indices('.').map(|(at, _)| at);
        let (Some(before), Some(after)) = (dots.nth(2), dots.nth(1)) else { continue };
        for line in lock(&lines).get(&message.subject[before + 1..after]).into_iter().flatten() {
            let _ = line.try_send(Box::new(message.clone()));
        }
    }
}

impl Line {
    fn poll(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Option<Message>> {
        self.messages.poll_recv(context).map(|message| message.map(|message| *message))
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        self.messages.close();
        let mut lines = lock(&self.lines);
        if let Some(senders) = lines.get_mut(&self.run) {
            senders.retain(|sender| !sender.is_closed());
            if senders.is_empty() {
                lines.remove(&self.run);
            }
        }
    }
}
