//! The `[limits]` table.

use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::DefinitionError;
use super::units::{HumanDuration, Size};
use crate::protocol::Payload;

/// The limits of a system. docs/reference/manifest.md describes each of them.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Limits {
    /// The largest input or output, as compact JSON.
    pub payload: Size,
    /// How deeply a payload may nest, at most 100.
    pub depth: usize,
    /// The most tasks in one lane of an inbox, and the most active runs of one target and priority.
    pub inbox: NonZeroU32,
    /// The most items in a `for_each`.
    pub items: usize,
    /// How deeply runs may nest inside runs, at most 32.
    pub nesting: u32,
    /// The most operations that the handlers of one run may ask for.
    pub operations: usize,
    /// The most unread signals of one run.
    pub signals: usize,
    /// How long a handler that waits stays alive before it is suspended.
    pub suspend_after: HumanDuration,
    /// How often a replica reports that it is alive.
    pub heartbeat: HumanDuration,
    /// How long a replica may be silent before it counts as dead.
    pub dead_after: HumanDuration,
    /// How long a task stays with a silent replica before another gets it.
    pub lease: HumanDuration,
    /// How long a task stays with a replica whose connection has closed before another gets it.
    pub takeover_after: HumanDuration,
    /// How many times a task that kills its process is started before it fails.
    pub deliveries: NonZeroU32,
    /// How long a replica's tasks may go on after SIGTERM.
    pub drain: HumanDuration,
    /// How far the timestamp of a frame may differ from the broker's clock.
    pub clock_skew: HumanDuration,
    /// How long a finished run is kept.
    pub retention: HumanDuration,
    /// How long an idle session is kept. The default is for ever.
    pub session_retention: Option<HumanDuration>,
    /// The memory budget of each process.
    pub memory: Size,
    /// The size at which a process would be killed. The default is what Muster detects.
    pub memory_cap: Option<Size>,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            payload: Size(32 << 20),
            depth: 64,
            inbox: const { NonZeroU32::new(100_000).unwrap() },
            items: 10_000,
            nesting: 8,
            operations: 10_000,
            signals: 1000,
            suspend_after: HumanDuration::secs(1),
            heartbeat: HumanDuration::secs(1),
            dead_after: HumanDuration::secs(5),
            lease: HumanDuration::secs(5),
            takeover_after: HumanDuration(Duration::from_millis(300)),
            deliveries: const { NonZeroU32::new(5).unwrap() },
            drain: HumanDuration::secs(30),
            clock_skew: HumanDuration::secs(120),
            retention: HumanDuration::secs(30 * 86_400),
            session_retention: None,
            memory: Size(256 << 20),
            memory_cap: None,
        }
    }
}

impl Limits {
    pub fn check(&self) -> Result<(), DefinitionError> {
        let rules = [
            ("depth", (1..=100).contains(&self.depth), "between 1 and 100"),
            ("nesting", self.nesting <= 32, "at most 32"),
            ("operations", self.operations >= 1, "at least 1"),
            ("signals", self.signals >= 1, "at least 1"),
            ("heartbeat", self.heartbeat.0 >= Duration::from_millis(20), "at least 20ms"),
            ("dead_after", self.dead_after.0 >= self.heartbeat.0 * 2, "at least twice `heartbeat`"),
            ("lease", self.lease.0 >= Duration::from_millis(250), "at least 250ms"),
            ("takeover_after", self.takeover_after.0 >= Duration::from_millis(100), "at least 100ms"),
            ("clock_skew", self.clock_skew.0 >= Duration::from_secs(1), "at least 1s"),
            ("session_retention", self.session_retention.is_none_or(|age| age.0.as_secs() >= 1), "at least 1s"),
            ("memory", self.memory.0 >= 1 << 20, "at least 1MiB"),
            ("memory_cap", self.memory_cap.is_none_or(|cap| cap.0 >= 32 << 20), "at least 32MiB"),
        ];
        for (key, is_in_range, range) in rules {
            if !is_in_range {
                let cause = format!("`limits.{key}` is out of range");
                return Err(DefinitionError::new(&[key], cause, format!("make it {range}")));
            }
        }
        Ok(())
    }

    /// How often a lease is renewed, and how long one pull waits. A dead replica's last pull must expire well before
    /// its leases do. Otherwise the broker would redeliver the replica's tasks to that pull, which nobody reads.
    pub fn renewal(&self) -> Duration {
        (self.lease.0 / 5).min(Duration::from_secs(1))
    }

    /// Checks the size and the depth of a payload. The error names the limit, in words that follow "the input" or "the
    /// output".
    pub fn admit(&self, payload: &Payload) -> Result<(), String> {
        self.admit_size(payload.size())?;
        let depth = payload.shape().depth;
        if depth > self.depth {
            return Err(format!("is nested {depth} deep, and `limits.depth` is {}", self.depth));
        }
        Ok(())
    }

    pub fn admit_size(&self, size: u64) -> Result<(), String> {
        if size > self.payload.0 {
            return Err(format!("has {size} bytes, and `limits.payload` is {}", self.payload));
        }
        Ok(())
    }
}
