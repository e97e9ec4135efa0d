//! Schedules. Most of these run every second, with the time as their input.

mod commands;
mod faults;

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;

use crate::support::{System, eventually};

/// A manifest whose schedule `tick` runs the agent `work` every second, with these further keys.
fn ticking(keys: &str) -> String {
    let input = if keys.contains("input") { "" } else { "input.at = '{{ scheduled_at }}'" };
    format!("agents.work.binary = 'test-agent'\n[schedules.tick]\ntarget = 'work'\nevery = '1s'\n{input}\n{keys}")
}

fn second_of(time: &Value) -> u64 {
    humantime::parse_rfc3339(time.as_str().unwrap()).unwrap().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// The time in the id of the run that a line of the agent's log is about.
fn second_of_task(line: &Value) -> u64 {
    let mut time = line["run"].as_str().unwrap().strip_prefix("schedule.tick.").unwrap().to_owned();
    for (place, mark) in [(13, ':'), (11, ':'), (6, '-'), (4, '-')] {
        time.insert(place, mark);
    }
    second_of(&time.into())
}

fn this_second() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Waits until this many further seconds have begun, and returns the last.
fn let_pass(seconds: u64) -> u64 {
    let end = this_second() + seconds;
    eventually("the time has come", || (this_second() >= end).then_some(end))
}

/// The time of each task that the agent has started, in order of time.
fn started(system: &System) -> Vec<u64> {
    let mut times: Vec<u64> = system.ran("work", "start").iter().map(second_of_task).collect();
    times.sort_unstable();
    times
}

#[track_caller]
fn await_start_after(system: &System, second: u64) {
    eventually("a later time has started", || started(system).last().is_some_and(|last| *last > second).then_some(()));
}

fn report(system: &System) -> Value {
    system.muster(&["schedules", "list", "--json"]).expect(0).json()["schedules"][0].take()
}

#[track_caller]
fn await_report(system: &System, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    eventually(what, || Some(report(system)).filter(&holds))
}

/// The times that a report lists as skipped for a reason.
fn skipped(report: &Value, reason: &str) -> Vec<u64> {
    let skips = report["skipped"].as_array().unwrap().iter().filter(|skip| skip["reason"] == reason);
    skips.flat_map(|skip| second_of(&skip["first"])..=second_of(&skip["last"])).collect()
}

/// Waits until each second from the first run up to `end` has either run or been skipped, and asserts that none has
/// done so twice. Returns the schedule's report.
#[track_caller]
fn assert_each_second_once(system: &System, end: u64) -> Value {
    eventually("each second is accounted for", || {
        let report = report(system);
        let mut all = started(system);
        all.extend(["late", "overlap", "paused"].iter().flat_map(|reason| skipped(&report, reason)));
        all.sort_unstable();
        assert!(all.windows(2).all(|pair| pair[0] != pair[1]), "a time comes twice in {all:?}: {report:#}");
        (*all.first()?..=end).all(|second| all.contains(&second)).then_some(report)
    })
}
