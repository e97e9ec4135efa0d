//! Schedules through kills, outages, deploys and damage to the store.

use std::process::Command;

use serde_json::json;

use super::*;
use crate::support::peer::{Identity, Peer};
use crate::support::{Process, assert_has};

const STATE: &str = "index.schedule.tick";

#[test]
fn each_second_runs_once_through_kills_of_both_leaders() {
    let system = System::new(&ticking("overlap = 'allow'"));
    let mut leaders = vec![system.leader(), system.leader()];
    let _agent = system.agent("work");
    for outage in [0, 3, 1] {
        await_start_after(&system, this_second());
        leaders.clear();
        let_pass(outage);
        leaders.extend([system.leader(), system.leader()]);
    }
    let report = assert_each_second_once(&system, let_pass(1));
    assert_eq!(report["skipped"], json!([]));
    let run = system.show(report["last"]["run_id"].as_str().unwrap());
    assert_eq!(run["input"]["at"], report["last"]["scheduled_at"]);
    assert_eq!(run["labels"], json!({"schedule": "tick"}));
    assert_eq!(system.dead_letters(), [] as [Value; 0]);
}

#[test]
fn times_beyond_catch_up_are_recorded_as_late() {
    let system = System::new(&ticking("overlap = 'allow'\ncatch_up = '2s'"));
    let leader = system.leader();
    let _agent = system.agent("work");
    system.await_starts("work", 1);
    drop(leader);
    let end = let_pass(5);
    let _leader = system.leader();
    let report = assert_each_second_once(&system, end + 1);
    assert!(skipped(&report, "late").contains(&(end - 3)), "{report:#}");
}

#[test]
fn a_time_whose_run_has_expired_does_not_run_again() {
    let system = System::new(&format!("limits.retention = '500ms'\n{}", ticking("overlap = 'allow'")));
    let leader = system.leader();
    let _agent = system.agent("work");
    let first = await_report(&system, "a run has started", |report| report["last"].is_object());
    let run = first["last"]["run_id"].as_str().unwrap();
    eventually("it has expired", || (system.muster(&["runs", "show", run]).code != Some(0)).then_some(()));
    leader.stop();
    let _leader = system.leader();
    assert_each_second_once(&system, let_pass(2));
}

/// A leader is killed between two writes too rarely to wait for, so the test writes the state that this leaves.
#[test]
fn a_time_that_a_dead_leader_was_starting_runs_once_whether_or_not_it_was_sent() {
    let manifest = ticking("overlap = 'allow'").replace("'1s'", "'50y'");
    let system = System::new(&manifest);
    let peer = Peer::new(&system);
    let leader = system.leader();
    let _agent = system.agent("work");
    let mut record = peer.await_stored(STATE, 1)[0].content();
    drop(leader);
    for dedup_id in ["never sent", "sent, and since forgotten by the broker"] {
        record["record"]["state"]["starting"] = json!({"time": 1_000_000, "dedup_id": dedup_id});
        peer.put(STATE, Identity::of(&system, "leader").seal("record", STATE, &record));
        let leader = system.leader();
        await_report(&system, "it has run", |report| report["last"]["status"] == "complete");
        leader.stop();
    }
    assert_eq!(started(&system), [1]);
}

#[test]
fn during_a_deploy_the_newest_leader_decides_and_a_rollback_undoes_that() {
    let version =
        |name: &str| ticking(&format!("overlap = 'allow'\ninput = {{ at = '{{{{ scheduled_at }}}}', v = '{name}' }}"));
    let system = System::new(&version("old"));
    let _old = system.start(&["work"]);
    system.await_starts("work", 1);
    system.write_manifest(&version("new"));
    assert_has(&report(&system)["problem"].to_string(), &["another definition"]);
    let new = system.leader();
    await_report(&system, "the edit is in force", |report| report["problem"].is_null());
    let from = this_second() + 1;
    let end = let_pass(3);
    assert_each_second_once(&system, end);
    drop(new);
    let versions = |wanted: &dyn Fn(u64) -> bool| -> Vec<Value> {
        let lines = system.ran("work", "start").into_iter().filter(|line| wanted(second_of_task(line)));
        lines.map(|line| system.show(line["run"].as_str().unwrap())["input"]["v"].take()).collect()
    };
    assert_eq!(versions(&|second| (from..=end).contains(&second)), vec!["new"; (from..=end).count()]);
    eventually("the old leader goes on", || versions(&|second| second > end).contains(&json!("old")).then_some(()));
    assert_eq!(assert_each_second_once(&system, this_second())["skipped"], json!([]));
}

#[test]
fn a_schedule_that_was_removed_and_comes_back_makes_up_for_nothing() {
    let system = System::new(&ticking("overlap = 'allow'"));
    let peer = Peer::new(&system);
    let leader = system.leader();
    let _agent = system.agent("work");
    system.await_starts("work", 1);
    system.write_manifest("agents.work.binary = 'test-agent'");
    let without = system.leader();
    await_start_after(&system, this_second());
    leader.stop();
    let removed_at = this_second();
    eventually("its state is removed", || peer.stored(STATE).is_empty().then_some(()));
    without.stop();

    system.write_manifest(&ticking("overlap = 'allow'"));
    let added_at = this_second();
    let _leader = system.leader();
    await_start_after(&system, added_at);
    assert!(started(&system).iter().all(|second| *second <= removed_at || *second > added_at));
    assert_eq!(report(&system)["skipped"], json!([]));
}

#[test]
fn a_full_inbox_delays_times_and_loses_none() {
    let keys = "overlap = 'allow'\ninput = { at = '{{ scheduled_at }}', wait_for = 'go' }";
    let system = System::new(&format!("limits.inbox = 2\n{}", ticking(keys)));
    let _processes = system.start(&["work"]);
    await_report(&system, "it is held up", |report| report["problem"].to_string().contains("`limits.inbox` is 2"));
    let end = let_pass(1);
    system.write("go", "");
    assert_eq!(assert_each_second_once(&system, end)["skipped"], json!([]));
}

#[test]
fn junk_neither_stops_a_schedule_nor_resumes_it() {
    let system = System::new(&ticking("overlap = 'allow'"));
    let peer = Peer::new(&system);
    let processes = system.start(&["work"]);
    system.await_starts("work", 1);
    peer.put(STATE, "junk");
    processes[0].await_log("starts anew");
    await_start_after(&system, this_second());
    assert!(started(&system).windows(2).all(|pair| pair[0] != pair[1]));

    system.muster(&["schedules", "pause", "tick"]).expect(0);
    await_report(&system, "a time is skipped", |report| !skipped(report, "paused").is_empty());
    let subject = "index.pause.tick";
    let resume = json!({"format": 1, "record": {"paused": false}});
    peer.put(subject, Identity::of(&system, "work").seal("record", subject, &resume));
    let later = this_second() + 1;
    await_report(&system, "it is still paused", |report| skipped(report, "paused").contains(&later));
}

#[test]
fn the_state_of_a_later_release_is_left_alone() {
    let system = System::new(&ticking(""));
    let peer = Peer::new(&system);
    let leader = system.leader();
    let later = json!({"format": 1, "record": {"version": 2, "state": "new"}});
    peer.put(STATE, Identity::of(&system, "leader").seal("record", STATE, &later));
    leader.await_log("version 2 is from a later release");
    assert_eq!(peer.stored(STATE)[0].content(), later);
}

#[test]
fn a_broker_that_comes_back_from_a_copy_has_a_run_for_each_second() {
    let mut system = System::new(&ticking("overlap = 'allow'"));
    let _processes = system.start(&["work"]);
    system.await_starts("work", 1);
    let copy = |system: &System, from: &str, to: &str| {
        Process::spawn("cp", Command::new("cp").arg("-a").args([from, to].map(|name| system.path(name))))
            .finish()
            .expect(0);
    };
    system.kill_broker();
    copy(&system, "broker", "copy");
    system.start_broker(&[]);
    await_start_after(&system, this_second());
    system.kill_broker();
    std::fs::remove_dir_all(system.path("broker")).unwrap();
    copy(&system, "copy", "broker");
    system.start_broker(&[]);

    let times = started(&system)[0]..=this_second();
    eventually("each second has its run", || {
        let listed = system.muster(&["runs", "list", "--status", "complete", "--limit", "1000", "--json"]).stdout;
        let has_run = |second: u64| {
            let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + std::time::Duration::from_secs(second));
            listed.contains(&format!("schedule.tick.{}", time.to_string().replace(['-', ':'], "")))
        };
        times.clone().all(has_run).then_some(())
    });
}
