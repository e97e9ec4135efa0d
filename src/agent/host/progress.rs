//! Passes a running handler's progress and chunks on to the leader, in order.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::job::Activity;
use super::performing::MAX_CHUNK_CHARS;
use crate::bus::Bus;
use crate::protocol::{Address, Body, Progress};
use crate::sync::lock;

/// The leader and the clients drop frames that come faster than they can check them. So a handler may send this many
/// chunks at once, and then one in each `CHUNK_INTERVAL`, into which the others are joined.
const CHUNK_BURST: u32 = 256;
const CHUNK_INTERVAL: Duration = Duration::from_millis(10);

/// What a handler has reported and is not sent yet.
struct Backlog<'a> {
    reports: mpsc::Receiver<Progress>,
    activity: &'a Activity,
    /// Taken from the queue, and found not to fit into the chunk before it.
    next: Option<Progress>,
}

/// Returns once `ended` is notified and all that was reported before is sent.
pub(super) async fn relay_progress(
    bus: &Bus,
    address: &Address,
    reports: mpsc::Receiver<Progress>,
    activity: &Activity,
    ended: &Notify,
) {
    let mut backlog = Backlog { reports, activity, next: None };
    let mut has_ended = false;
    // When the chunks so far would all be sent, at one in each interval.
    let mut caught_up_at = Instant::now();
    loop {
        has_ended = has_ended || ended.notified().now_or_never().is_some();
        if has_ended {
            // A thread that the handler has left behind must not keep this loop going.
            backlog.reports.close();
        }
        let mut progress = match backlog.take() {
            Some(progress) => progress,
            None if has_ended => return,
            None => tokio::select! {
                Some(progress) = backlog.reports.recv() => progress,
                () = ended.notified() => {
                    has_ended = true;
                    continue;
                }
            },
        };
        if let Some(chunk) = &mut progress.chunk {
            let now = Instant::now();
            if caught_up_at < now + CHUNK_INTERVAL * CHUNK_BURST {
                caught_up_at = caught_up_at.max(now) + CHUNK_INTERVAL;
            } else if backlog.join_into(chunk) && !has_ended {
                sleep(CHUNK_INTERVAL).await;
                backlog.join_into(chunk);
            }
        }
        bus.live().send_to_leader(address, Body::Progress(progress)).await;
    }
}

impl Backlog<'_> {
    fn take(&mut self) -> Option<Progress> {
        let mut unsent = lock(&self.activity.unsent_chunks);
        let as_progress = |chunk| Progress { chunk: Some(chunk), ..Progress::default() };
        self.next.take().or_else(|| self.reports.try_recv().ok()).or_else(|| unsent.pop_front().map(as_progress))
    }

    /// Appends the chunks that come next. Returns whether that has emptied the backlog.
    fn join_into(&mut self, chunk: &mut String) -> bool {
        while let Some(next) = self.take() {
            match &next.chunk {
                Some(more) if chunk.len() + more.len() <= MAX_CHUNK_CHARS => chunk.push_str(more),
                _ => {
                    self.next = Some(next);
                    return false;
                }
            }
        }
        true
    }
}
