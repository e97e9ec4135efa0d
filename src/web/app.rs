//! The state that all requests share.

use std::sync::{Arc, OnceLock};

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::error::ApiError;
use crate::client::Client;
use crate::client::overview::activity::ActivityCache;
use crate::client::overview::queues::KeyTexts;
use crate::error::Error;
use crate::memory::{Budget, MemoryLimits};

/// The state of the server. It is created when the server starts to answer, and axum clones it for each request.
#[derive(Clone)]
pub(super) struct App {
    /// `None` until the broker has been reached. `muster dev` replaces the client when the manifest changes.
    pub client: watch::Receiver<Option<Client>>,
    /// Cancelled when the server begins to stop, which ends the event streams.
    pub stopping: CancellationToken,
    /// Created for the first request with a body, because the memory limits come from the client.
    pub body_budget: Arc<OnceLock<BodyBudget>>,
    /// These two are only caches. A new server fills them again from the broker.
    pub activity: Arc<ActivityCache>,
    pub key_texts: Arc<KeyTexts>,
}

impl App {
    pub fn new(client: watch::Receiver<Option<Client>>, stopping: CancellationToken) -> Self {
        Self { client, stopping, body_budget: Arc::default(), activity: Arc::default(), key_texts: Arc::default() }
    }

    /// Returns the client if it is connected to the broker now.
    pub fn connected_client(&self) -> Result<Client, ApiError> {
        let client = self.client.borrow().clone().filter(Client::is_connected);
        client.ok_or_else(|| Error::broker("the broker cannot be reached").help("try again; nothing is lost").into())
    }
}

/// The memory for the bodies of requests.
///
/// A request reserves from `text`, then from `parsed`, and may then load payloads, which have a budget of their own.
/// Every request reserves in that order, so that requests cannot deadlock.
pub(super) struct BodyBudget {
    pub text: Budget,
    pub parsed: Budget,
}

impl BodyBudget {
    pub fn new(memory_limits: &MemoryLimits) -> Self {
        Self { text: Budget::new(memory_limits.budget / 4), parsed: Budget::new(memory_limits.budget / 4) }
    }
}
