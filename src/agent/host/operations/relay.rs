//! Sends a job's requests to the leader, and brings the journal back.
//!
//! Neither kind of frame is stored, and the run may get another owner at any time. So whatever goes unanswered is asked
//! again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::asked::encoded_size;
use super::matching::Ticket;
use super::state::Operations;
use crate::bus::Notification;
use crate::error::Result;
use crate::protocol::{self, Address, Body, OperationRequest};
use crate::replica::Replica;
use crate::sync::lock;

/// Leaves room in a NATS message of 1 MiB for the envelope and the signature.
const MAX_FRAME_BYTES: usize = 600_000;

/// How long a request waits for the others that the same poll of a Rust handler makes. A handler may block.
const MAX_BATCH_DELAY: Duration = Duration::from_millis(2);

/// A leader needs time for a large batch, and sending that again meanwhile would only slow it down.
const PAUSE_PER_BYTE: Duration = Duration::from_nanos(500);

type Routes = Arc<Mutex<HashMap<String, Arc<Operations>>>>;

/// A replica's one subscription to JOURNAL frames. It is opened when a handler first needs it.
#[derive(Default)]
pub(super) struct Relay {
    /// By the key of the attempt.
    routes: Routes,
    listener: OnceCell<AbortOnDropHandle<()>>,
}

struct Route<'a> {
    routes: &'a Routes,
    key: String,
}

impl Drop for Route<'_> {
    fn drop(&mut self) {
        lock(self.routes).remove(&self.key);
    }
}

/// What a job expects from the leader next. The pause before it asks again grows for as long as this stays the same.
#[derive(Clone, Copy, PartialEq)]
enum Expected {
    Confirmation(Ticket),
    Page { from: usize },
    Result { after: usize },
}

impl Relay {
    /// Serves one attempt, until it is dropped.
    pub async fn serve(&self, replica: &Replica, address: &Address, operations: &Arc<Operations>) -> Infallible {
        let limits = &replica.bus.limits;
        while let Err(error) = self.listener.get_or_try_init(|| self.listen(replica)).await {
            tracing::warn!("cannot listen for the results of operations yet: {}", error.message());
            sleep(limits.heartbeat.0).await;
        }
        let route = Route { routes: &self.routes, key: address.key() };
        lock(&self.routes).insert(route.key.clone(), operations.clone());

        let mut last_expected = None;
        let mut fetched_from = None;
        let mut pause = Duration::ZERO;
        let mut batch_bytes = 0;
        let mut ask_again_at = Instant::now();
        let mut is_overdue = false;
        loop {
            let restored = replica.bus.restored();
            if operations.state().wakers.is_polling {
                let _ = timeout(MAX_BATCH_DELAY, operations.outgoing.notified()).await;
            }
            let (expected, again, requests, seen, wants_page) = {
                let mut state = operations.state();
                let seen = state.matcher.seen();
                let is_complete = state.matcher.is_complete();
                let expected = match state.matcher.oldest_unconfirmed() {
                    _ if !is_complete => Expected::Page { from: seen },
                    Some(ticket) => Expected::Confirmation(ticket),
                    None => Expected::Result { after: seen },
                };
                let again = is_overdue && last_expected.is_none_or(|last| last == expected);
                let requests = state.matcher.take_requests(again && is_complete);
                let wants_page = match expected {
                    Expected::Page { from } => again || fetched_from != Some(from),
                    Expected::Confirmation(_) => false,
                    Expected::Result { .. } => again && !state.awaited.is_empty(),
                };
                state.is_sending = !requests.is_empty();
                (expected, again, requests, seen, wants_page)
            };
            if !requests.is_empty() {
                let sent = send_in_frames(replica, address, seen, requests).await;
                match &sent {
                    Ok(bytes) => batch_bytes = u32::try_from(*bytes).unwrap_or(u32::MAX),
                    Err(error) => tracing::warn!("cannot ask for an operation yet: {}", error.message()),
                }
                let mut state = operations.state();
                state.is_sending = false;
                if sent.is_ok() && !again {
                    state.progress_at = Some(Instant::now());
                }
                operations.changed.notify_one();
            }
            if wants_page {
                fetched_from = Some(seen);
                // A frame without requests has no payload whose storing could fail.
                let _ = send(replica, address, seen, Vec::new()).await;
            }
            if again || last_expected != Some(expected) {
                pause = match expected {
                    _ if last_expected == Some(expected) => pause * 2,
                    Expected::Result { .. } => limits.heartbeat.0,
                    Expected::Confirmation(_) => limits.heartbeat.0 / 4 + PAUSE_PER_BYTE * batch_bytes,
                    Expected::Page { .. } => limits.heartbeat.0 / 4,
                };
                pause = pause.min(limits.lease.0);
                ask_again_at = Instant::now() + pause;
                last_expected = Some(expected);
            }
            is_overdue = tokio::select! {
                biased;
                () = restored => {
                    last_expected = None;
                    true
                }
                () = sleep_until(ask_again_at) => true,
                () = operations.outgoing.notified() => false,
            };
        }
    }

    async fn listen(&self, replica: &Replica) -> Result<AbortOnDropHandle<()>> {
        let mut listener = replica.bus.live().listen_for_journals(&replica.id).await?;
        let routes = self.routes.clone();
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                let Notification::Frame(frame) = listener.next().await else { continue };
                let operations = lock(&routes).get(&frame.address.key()).cloned();
                if let (Some(operations), Body::Journal(page)) = (operations, frame.body) {
                    operations.receive(page);
                }
            }
        })))
    }
}

/// Returns about how many bytes a batch had, and 0 for a single request, which is not worth measuring.
async fn send_in_frames(
    replica: &Replica,
    address: &Address,
    seen: usize,
    requests: Vec<OperationRequest>,
) -> Result<usize> {
    if requests.len() == 1 {
        return send(replica, address, seen, requests).await.map(|()| 0);
    }
    let mut frame = Vec::new();
    let mut bytes = 0;
    let mut sent_bytes = 0;
    for request in requests {
        let size = encoded_size(&request.action);
        if bytes + size > MAX_FRAME_BYTES && !frame.is_empty() {
            send(replica, address, seen, std::mem::take(&mut frame)).await?;
            sent_bytes += std::mem::take(&mut bytes);
        }
        bytes += size;
        frame.push(request);
    }
    send(replica, address, seen, frame).await?;
    Ok(sent_bytes + bytes)
}

async fn send(replica: &Replica, address: &Address, seen: usize, requests: Vec<OperationRequest>) -> Result<()> {
    let body = protocol::Operations { replica: replica.id.clone(), seen, requests };
    replica.bus.live().send_operations(address, body).await
}
