//! A schedule's state under a clock that the test moves. Times are in seconds.

use proptest::prelude::*;

use super::SkipReason::{BadInput, Late, Paused};
use super::*;
use crate::contract::Catalog;

fn at(second: u64) -> Timestamp {
    Timestamp::default() + Duration::from_secs(second)
}

fn second(time: Timestamp) -> u64 {
    time.since(Timestamp::default()).as_secs()
}

fn schedule(keys: &str) -> Schedule {
    let manifest = format!("name = 's'\nagents.a.exec = ['cat']\nschedules.x = {{ target = 'a', {keys} }}");
    crate::manifest::from_text(&manifest, Catalog::default()).unwrap().schedules["x"].clone()
}

/// Plays the leader. A run that it starts goes on until the test clears `is_running`.
struct Driver {
    schedule: Schedule,
    state: ScheduleState,
    pause: Option<Pause>,
    is_running: bool,
}

impl Driver {
    fn new(keys: &str) -> Self {
        let mut driver =
            Self { schedule: schedule(keys), state: ScheduleState::default(), pause: None, is_running: false };
        driver.state.define(&driver.schedule, at(0));
        driver
    }

    fn edit(&mut self, keys: &str, now: u64) {
        self.schedule = schedule(keys);
        self.state.define(&self.schedule, at(now));
    }

    fn advance(&mut self, now: u64) {
        let now = at(now) + Duration::from_millis(3);
        let found = Circumstances { now, pause: self.pause, is_running: self.is_running, dedup_id: String::new() };
        self.state.advance(&self.schedule, found);
    }

    /// Returns the times that start.
    fn tick(&mut self, now: u64) -> Vec<u64> {
        let mut started = Vec::new();
        loop {
            self.advance(now);
            let Some(starting) = &self.state.starting else { return started };
            started.push(second(starting.time));
            self.state.confirm_start();
            self.is_running = true;
        }
    }

    fn finish_and_tick(&mut self, now: u64) -> Vec<u64> {
        self.is_running = false;
        self.tick(now)
    }

    fn skips(&self) -> Vec<(u64, u64, u64, SkipReason)> {
        let outline = |skip: &Skip| (second(skip.first), second(skip.last), skip.count.unwrap(), skip.reason);
        self.state.skipped.iter().map(outline).collect()
    }
}

const NONE: [u64; 0] = [];

#[test]
fn after_an_outage_the_times_within_catch_up_run_and_the_others_are_recorded() {
    let mut driver = Driver::new("every = '10s', overlap = 'allow', catch_up = '25s'");
    assert_eq!(driver.tick(9), NONE);
    assert_eq!(driver.tick(10), [10]);
    assert_eq!(driver.tick(10), NONE);
    assert_eq!(driver.tick(1_000_000), [999_980, 999_990, 1_000_000]);
    assert_eq!(driver.skips(), [(20, 999_970, 99_996, Late)]);
}

#[test]
fn with_no_catch_up_a_punctual_time_still_runs() {
    let mut driver = Driver::new("every = '10s', catch_up = '0s'");
    assert_eq!(driver.tick(10), [10]);
    assert_eq!(driver.finish_and_tick(22), NONE);
    assert_eq!(driver.skips(), [(20, 20, 1, Late)]);
}

#[test]
fn skip_drops_the_times_that_meet_a_run_and_all_missed_ones_but_the_latest() {
    let mut driver = Driver::new("every = '10s'");
    assert_eq!([driver.tick(10), driver.tick(20), driver.tick(30)].concat(), [10]);
    assert_eq!(driver.finish_and_tick(35), NONE);
    assert_eq!(driver.tick(40), [40]);
    assert_eq!(driver.finish_and_tick(85), [80]);
    assert_eq!(driver.skips(), [(20, 30, 2, SkipReason::Overlap), (50, 70, 3, SkipReason::Overlap)]);
}

#[test]
fn a_queued_time_waits_for_its_turn_beyond_catch_up_until_the_queue_is_full() {
    let mut driver = Driver::new("every = '1s', overlap = 'queue', catch_up = '5s'");
    assert_eq!((1..=120).flat_map(|now| driver.tick(now)).collect::<Vec<_>>(), [1]);
    assert_eq!(driver.skips(), [(102, 115, 14, Late)]);
    let started: Vec<u64> = (0..200).flat_map(|_| driver.finish_and_tick(120)).collect();
    assert_eq!(started, (2..=101).chain(116..=120).collect::<Vec<_>>());
}

#[test]
fn the_times_of_a_pause_never_run_even_if_no_leader_saw_it() {
    let mut driver = Driver::new("every = '10s', overlap = 'queue'");
    assert_eq!(driver.tick(20), [10]);
    driver.pause = Some(Pause::Paused);
    assert_eq!(driver.finish_and_tick(30), NONE);
    // Junk has replaced the operator's record.
    driver.pause = None;
    assert_eq!(driver.tick(40), NONE);
    driver.pause = Some(Pause::Resumed(at(65)));
    assert_eq!(driver.tick(75), [70]);
    assert_eq!(driver.skips(), [(20, 60, 5, Paused)]);
}

#[test]
fn an_edit_starts_nothing_for_the_past_and_keeps_a_time_that_was_due() {
    let mut driver = Driver::new("cron = '0 2 * * *', overlap = 'allow'");
    assert_eq!(driver.tick(7200), [7200]);
    driver.edit("cron = '0,10,50 2 * * *', overlap = 'allow'", 8400);
    assert_eq!(driver.tick(8400), NONE);
    // The deploy of this edit leaves no leader running at 02:50.
    driver.edit("cron = '20,50 2 * * *', overlap = 'allow'", 10_260);
    assert_eq!(driver.tick(10_260), [10_200]);
    // A leader whose clock is behind makes the next one.
    driver.edit("cron = '50 2 * * *', overlap = 'allow'", 10_199);
    assert_eq!(driver.tick(10_260), NONE);
    assert_eq!(driver.skips(), []);
}

#[test]
fn only_the_latest_skips_are_kept() {
    let mut driver = Driver::new("every = '1s'");
    for now in 1..=100 {
        driver.advance(now);
        if now % 2 == 0 { driver.state.confirm_start() } else { driver.state.refuse_start("no".to_owned()) }
    }
    assert_eq!(driver.skips().len(), MAX_SKIPS);
    assert_eq!(driver.skips().last(), Some(&(99, 99, 1, BadInput)));
}

proptest! {
    /// Few enough steps that no skip is forgotten.
    #[test]
    fn each_time_runs_once_or_is_skipped_once(
        overlap in prop::sample::select(vec!["skip", "allow", "queue"]),
        steps in prop::collection::vec((0..40u64, 0..5u8), 1..7),
    ) {
        let mut driver = Driver::new(&format!("cron = '*/3 * * * * *', overlap = '{overlap}', catch_up = '20s'"));
        let mut now = 0;
        let mut started = Vec::new();
        for (gap, event) in steps {
            now += gap;
            match event {
                0 => driver.pause = Some(Pause::Paused),
                1 => driver.pause = Some(Pause::Resumed(at(now))),
                2 | 3 => driver.is_running = false,
                _ => {}
            }
            started.extend(driver.tick(now));
        }
        prop_assert!(started.is_sorted());
        let mut all = started;
        all.extend(driver.state.waiting().map(second));
        for (first, last, count, _) in driver.skips() {
            prop_assert_eq!(count, (last - first) / 3 + 1);
            all.extend((first..=last).step_by(3));
        }
        all.sort_unstable();
        prop_assert_eq!(all, (3..=now).step_by(3).collect::<Vec<_>>());
    }
}
