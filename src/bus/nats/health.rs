//! The problems that keep a process from working. Its readiness probe and its heartbeats report them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::bus::Bus;
use crate::sync::lock;
use crate::text::clip;

const MIN_MAX_PAYLOAD: usize = 1 << 20;

/// The kinds of problem. When there are several, the one that is first here is reported.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HealthIssue {
    Worker,
    Permission,
    /// The broker has no JetStream for this process, or refuses to create or change a stream or a consumer.
    SetUp,
    RefusedTask,
}

/// The latest problem of each kind.
#[derive(Default)]
pub(crate) struct Health(Mutex<BTreeMap<HealthIssue, Entry>>);

struct Entry {
    problem: String,
    expires_at: Option<Instant>,
}

impl Health {
    /// Records a problem. It expires after `lifetime` unless it is reported again. With none, it stays until cleared.
    pub fn report(&self, issue: HealthIssue, problem: &str, lifetime: Option<Duration>) {
        let expires_at = lifetime.map(|lifetime| Instant::now() + lifetime);
        lock(&self.0).insert(issue, Entry { problem: clip(problem, 600), expires_at });
    }

    pub fn has(&self, issue: HealthIssue) -> bool {
        lock(&self.0).get(&issue).is_some_and(|entry| entry.expires_at.is_none_or(|at| Instant::now() < at))
    }

    pub fn clear(&self, issue: HealthIssue) {
        lock(&self.0).remove(&issue);
    }
}

impl Bus {
    /// Why this process cannot work at the moment, if there is a reason.
    pub fn problem(&self) -> Option<String> {
        let max_payload = self.client.server_info().max_payload;
        if max_payload < MIN_MAX_PAYLOAD {
            return Some(format!("the broker's max_payload is {max_payload} bytes, and must be 1 MiB or more"));
        }
        let mut entries = lock(&self.health.0);
        entries.retain(|_, entry| entry.expires_at.is_none_or(|expires_at| Instant::now() < expires_at));
        entries.values().next().map(|entry| entry.problem.clone())
    }
}
