//! What keeps a process from its work, for its probe and its heartbeats.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use crate::bus::Bus;
use crate::sync::lock;
use crate::text::clip;

const LEAST_MAX_PAYLOAD: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum HealthIssue {
    Worker,
    Permission,
    RefusedTask,
}

/// Each problem with the time at which it is forgotten, unless it has come up again.
#[derive(Default)]
pub(crate) struct Health(Mutex<BTreeMap<HealthIssue, (String, Option<Instant>)>>);

impl Health {
    pub fn report(&self, concern: HealthIssue, problem: &str, lasting: Option<Duration>) {
        lock(&self.0).insert(concern, (clip(problem, 600), lasting.map(|lasting| Instant::now() + lasting)));
    }

    pub fn clear(&self, concern: HealthIssue) {
        lock(&self.0).remove(&concern);
    }
}

impl Bus {
    pub fn problem(&self) -> Option<String> {
        let most = self.client.server_info().max_payload;
        if most < LEAST_MAX_PAYLOAD {
            return Some(format!("the broker's max_payload is {most} bytes, and must be 1 MiB or more"));
        }
        let mut problems = lock(&self.health.0);
        problems.retain(|_, (_, until)| until.is_none_or(|until| Instant::now() < until));
        problems.values().next().map(|(problem, _)| problem.clone())
    }
}
