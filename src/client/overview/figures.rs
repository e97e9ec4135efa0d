//! Adds up what agents have done, for each half hour of a day. The size of the sums does not grow with the traffic.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;

use crate::protocol::{Body, Frame, LEADER, Status, Timestamp, code};

pub(super) const PERIOD: Duration = Duration::from_secs(1800);
const PERIODS: u64 = 48;

/// What one frame in a result slot adds to the figures of an agent.
pub(super) struct Sample {
    agent: String,
    ending: Ending,
    duration_ms: Option<u64>,
    cost: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Succeeded,
    Failed,
    /// The handler was suspended, cancelled, or left to a newer replica. Only its cost counts.
    Unfinished,
}

impl Sample {
    /// The leader's figures are those of the teams' calls to models. The result of a nested run is left out, because it
    /// repeats the usage of the run's tasks.
    pub fn of(frame: &Frame) -> Option<Self> {
        let outcome = match &frame.body {
            Body::Result(outcome) => outcome,
            Body::Cancel(cancel) if cancel.timed_out && frame.to != LEADER => {
                return Some(Self { agent: frame.to.clone(), ending: Ending::Failed, duration_ms: None, cost: None });
            }
            _ => return None,
        };
        let metadata = &outcome.metadata;
        if frame.from == LEADER && (metadata.nested.is_some() || metadata.duration_ms.is_none()) {
            return None;
        }
        let code = outcome.error.as_ref().map(|error| error.code.as_str());
        let ending = if outcome.suspension.is_some() || matches!(code, Some(code::CANCELLED | code::NEWER_CONTRACT)) {
            Ending::Unfinished
        } else if outcome.status == Status::Failed {
            Ending::Failed
        } else {
            Ending::Succeeded
        };
        Some(Self {
            agent: frame.from.clone(),
            ending,
            duration_ms: metadata.duration_ms.filter(|_| ending != Ending::Unfinished),
            cost: metadata.usage.and_then(|usage| usage.cost).filter(|cost| cost.is_finite()),
        })
    }
}

/// What an agent has done in some time.
#[derive(Debug, PartialEq, Serialize, JsonSchema)]
#[schemars(rename = "ActivityFigures")]
struct Figures {
    /// The attempts at tasks that have succeeded or failed.
    tasks: u64,
    /// Those that have failed or timed out.
    failures: u64,
    /// The median of the handler's running time, to two significant digits.
    p50_ms: Option<u64>,
    /// Likewise, its 95th percentile.
    p95_ms: Option<u64>,
    /// What its calls to models have cost, if those models have prices.
    cost: Option<f64>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ActivityPeriod")]
struct Period {
    start: Timestamp,
    figures: Figures,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct AgentActivity {
    name: String,
    total: Figures,
    /// Oldest first. Those in which it did nothing are left out.
    periods: Vec<Period>,
}

#[derive(Default)]
struct Sums {
    tasks: u64,
    failures: u64,
    /// How often each rounded duration occurs. There are 90 such durations for each power of ten.
    durations: BTreeMap<u64, u64>,
    cost: Option<f64>,
}

impl Sums {
    fn add_sample(&mut self, sample: &Sample) {
        self.tasks += u64::from(sample.ending != Ending::Unfinished);
        self.failures += u64::from(sample.ending == Ending::Failed);
        if let Some(ms) = sample.duration_ms {
            *self.durations.entry(to_two_digits(ms)).or_default() += 1;
        }
        self.add_cost(sample.cost);
    }

    fn add(&mut self, more: &Self) {
        self.tasks += more.tasks;
        self.failures += more.failures;
        for (ms, count) in &more.durations {
            *self.durations.entry(*ms).or_default() += count;
        }
        self.add_cost(more.cost);
    }

    fn add_cost(&mut self, cost: Option<f64>) {
        if let Some(cost) = cost {
            *self.cost.get_or_insert(0.0) += cost;
        }
    }

    /// The least duration that this share of all durations does not exceed.
    fn percentile(&self, percent: u64) -> Option<u64> {
        let rank = (self.durations.values().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        self.durations.iter().find_map(|(ms, count)| {
            seen += count;
            (seen >= rank).then_some(*ms)
        })
    }

    fn figures(&self) -> Figures {
        let Self { tasks, failures, cost, .. } = *self;
        Figures { tasks, failures, p50_ms: self.percentile(50), p95_ms: self.percentile(95), cost }
    }
}

fn to_two_digits(number: u64) -> u64 {
    let unit = 10_u64.pow(number.checked_ilog10().unwrap_or(0).saturating_sub(1));
    number.saturating_add(unit / 2) / unit * unit
}

/// The sums of each agent, by the start of their period.
#[derive(Default)]
pub(super) struct Day(BTreeMap<String, BTreeMap<Timestamp, Sums>>);

impl Day {
    /// The start of the day whose last period holds `now`.
    pub fn start(now: Timestamp) -> Timestamp {
        start_of_period(number_of_period(now).saturating_sub(PERIODS - 1))
    }

    pub fn add(&mut self, at: Timestamp, sample: &Sample) {
        let periods = self.0.entry(sample.agent.clone()).or_default();
        periods.entry(start_of_period(number_of_period(at))).or_default().add_sample(sample);
    }

    pub fn drop_before(&mut self, start: Timestamp) {
        self.0.retain(|_, periods| {
            *periods = periods.split_off(&start);
            !periods.is_empty()
        });
    }

    pub fn agents(&self) -> Vec<AgentActivity> {
        let describe = |(name, periods): (&String, &BTreeMap<Timestamp, Sums>)| {
            let mut total = Sums::default();
            periods.values().for_each(|sums| total.add(sums));
            let periods = periods.iter().map(|(start, sums)| Period { start: *start, figures: sums.figures() });
            AgentActivity { name: name.clone(), total: total.figures(), periods: periods.collect() }
        };
        self.0.iter().map(describe).collect()
    }
}

fn number_of_period(time: Timestamp) -> u64 {
    time.since(Timestamp::default()).as_secs() / PERIOD.as_secs()
}

fn start_of_period(number: u64) -> Timestamp {
    Timestamp::default() + Duration::from_secs(number * PERIOD.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn took(ms: u64) -> Sample {
        Sample { agent: "a".to_owned(), ending: Ending::Succeeded, duration_ms: Some(ms), cost: Some(0.5) }
    }

    #[test]
    fn percentiles_span_periods_and_the_sums_stay_small() {
        let mut day = Day::default();
        for ms in 1..=100_000 {
            day.add(start_of_period(ms % 2), &took(ms));
        }
        let expected =
            Figures { tasks: 100_000, failures: 0, p50_ms: Some(50_000), p95_ms: Some(95_000), cost: Some(50_000.0) };
        assert_eq!(day.agents()[0].total, expected);
        assert!(day.0["a"].values().all(|sums| sums.durations.len() < 400));
        assert_eq!([0, 7, 99, 104, 105, 999].map(to_two_digits), [0, 7, 99, 100, 110, 1000]);
    }

    #[test]
    fn a_period_is_dropped_a_day_after_it_began() {
        let mut day = Day::default();
        day.add(start_of_period(100) + Duration::from_secs(1799), &took(5));
        day.drop_before(Day::start(start_of_period(147) + Duration::from_secs(1799)));
        assert_eq!(day.agents()[0].periods[0].start, start_of_period(100));
        day.drop_before(Day::start(start_of_period(148)));
        assert!(day.agents().is_empty());
    }
}
