//! The Prometheus metrics of this process. The value of every label is a name from the manifest or a fixed word, so the
//! number of series is bounded and no value needs escaping.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

type Labels = Vec<(&'static str, String)>;

/// One counter for each set of labels.
#[derive(Clone, Default)]
pub(crate) struct Counts(Family<Labels, Counter>);

/// One histogram of durations for each set of labels.
#[derive(Clone)]
pub(crate) struct Times(Family<Labels, Histogram>);

/// Every metric. [`render`] has their published names and their meanings.
#[derive(Default)]
pub(crate) struct Metrics {
    pub inbox_depth: Family<Labels, Gauge>,
    pub in_flight: Gauge,
    pub connected: Gauge,
    pub inbox_wait: Times,
    pub task_duration: Times,
    pub run_duration: Times,
    pub retries: Counts,
    pub violations: Counts,
    pub tokens: Counts,
    pub messages: Counts,
    pub dead_letters: Counts,
    pub spans_lost: Counts,
}

pub(crate) static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Renders the metrics in the OpenMetrics text format.
pub(crate) fn render() -> String {
    let all = &*METRICS;
    let mut registry = Registry::with_prefix("muster");
    registry.register("inbox_depth", "Messages in a lane, those in hand included", all.inbox_depth.clone());
    registry.register("tasks_in_flight", "Tasks, runs and messages that this replica holds", all.in_flight.clone());
    registry.register("broker_connected", "1 while the connection to the broker is up", all.connected.clone());
    registry.register("inbox_wait_seconds", "From a task's queueing to its start", all.inbox_wait.0.clone());
    registry.register("task_duration_seconds", "From an attempt's start to its result", all.task_duration.0.clone());
    registry.register("run_duration_seconds", "From a run's submit to its end", all.run_duration.0.clone());
    registry.register("retries", "Attempts that another follows", all.retries.0.clone());
    registry.register("contract_violations", "Violations that opened an escalation", all.violations.0.clone());
    registry.register("tokens", "Tokens of the calls to models", all.tokens.0.clone());
    registry.register("message_events", "What happened to messages between agents", all.messages.0.clone());
    registry.register("dead_letters", "Messages that were refused", all.dead_letters.0.clone());
    registry.register("spans_lost", "Spans that the collector did not get or keep", all.spans_lost.0.clone());
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

pub(crate) fn labels(pairs: &[(&'static str, &str)]) -> Labels {
    pairs.iter().map(|(name, value)| (*name, (*value).to_owned())).collect()
}

impl Counts {
    pub fn add(&self, pairs: &[(&'static str, &str)], count: u64) {
        self.0.get_or_create(&labels(pairs)).inc_by(count);
    }
}

impl Times {
    pub fn add(&self, pairs: &[(&'static str, &str)], time: Duration) {
        self.0.get_or_create(&labels(pairs)).observe(time.as_secs_f64());
    }
}

impl Default for Times {
    /// The buckets reach from a millisecond to over an hour.
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 3.0, 15))))
    }
}
