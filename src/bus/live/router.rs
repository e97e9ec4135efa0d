//! A leader's one subscription to agents' live frames and results, routed to the runs that it owns.
//!
//! A subscription for each run would need a wildcard, and the broker searches its whole cache for each wildcard
//! subscription. The cost of sharing is that every leader receives the messages of every run, and drops unread those of
//! runs that it does not own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::Listener;
use crate::bus::Bus;
use crate::bus::nats::connect::BACKLOG;
use crate::bus::nats::streams::broker_error;
use crate::bus::nats::subjects::run_tokens;
use crate::error::Result;
use crate::protocol::Address;
use crate::sync::lock;

/// The channels of each run, by `ROOT.RUN`. A run has two while a superseded owner in this process has yet to stop.
type Routes = Arc<Mutex<HashMap<String, Vec<mpsc::Sender<Box<Message>>>>>>;

pub(crate) struct LiveRouter {
    bus: Bus,
    routes: Routes,
    _relay: AbortOnDropHandle<()>,
}

/// The receiving end of a run's channel. Dropping it removes the channel from the router.
struct Route {
    routes: Routes,
    run: String,
    messages: mpsc::Receiver<Box<Message>>,
}

impl LiveRouter {
    pub async fn open(bus: &Bus) -> Result<Self> {
        let messages = bus.client.subscribe(bus.subjects.prefixed("live.>")).await.map_err(broker_error)?;
        let routes = Routes::default();
        Ok(Self {
            bus: bus.clone(),
            _relay: AbortOnDropHandle::new(tokio::spawn(relay(messages, routes.clone()))),
            routes,
        })
    }

    /// Listens for one run's ACK and PROGRESS frames, and for the frames that fill its result slots.
    pub fn listen(&self, address: &Address) -> Listener {
        let (sender, messages) = mpsc::channel(BACKLOG);
        let mut route = Route { routes: self.routes.clone(), run: run_tokens(address), messages };
        lock(&self.routes).entry(route.run.clone()).or_default().push(sender);
        let messages = futures_util::stream::poll_fn(move |context| route.poll(context));
        Listener::new(&self.bus, Box::pin(messages), String::new())
    }
}

async fn relay(mut messages: Subscriber, routes: Routes) {
    while let Some(message) = messages.next().await {
        let Some(run) = run_in_subject(&message.subject) else { continue };
        if let Some(senders) = lock(&routes).get(run) {
            for sender in senders {
                // A full channel drops the message, which is safe because the run's owner also polls.
                let _ = sender.try_send(Box::new(message.clone()));
            }
        }
    }
}

/// The `ROOT.RUN` in the subject `muster.SYSTEM.live.ROOT.RUN.…`.
fn run_in_subject(subject: &str) -> Option<&str> {
    let mut dots = subject.match_indices('.').map(|(at, _)| at);
    let before_root = dots.nth(2)?;
    let after_run = dots.nth(1)?;
    Some(&subject[before_root + 1..after_run])
}

impl Route {
    fn poll(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Option<Message>> {
        self.messages.poll_recv(context).map(|message| message.map(|message| *message))
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        self.messages.close();
        let mut routes = lock(&self.routes);
        if let Some(senders) = routes.get_mut(&self.run) {
            senders.retain(|sender| !sender.is_closed());
            if senders.is_empty() {
                routes.remove(&self.run);
            }
        }
    }
}
