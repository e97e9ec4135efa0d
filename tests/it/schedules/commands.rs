//! What a user writes and types: the keys of a schedule, `muster check`, and `muster schedules`.

use serde_json::json;

use super::*;
use crate::support::api::Api;
use crate::support::{Process, assert_has, completed};

const HELD: &str = "input = { at = '{{ scheduled_at }}', wait_for = 'go' }";

#[test]
fn by_default_a_time_is_skipped_while_the_previous_run_goes_on() {
    let system = System::new(&ticking(HELD));
    let _processes = system.start(&["work"]);
    system.await_starts("work", 1);
    let held = await_report(&system, "two times are skipped", |report| skipped(report, "overlap").len() >= 2);
    assert_eq!(started(&system), [second_of(&held["last"]["scheduled_at"])]);
    assert_has(&system.muster(&["schedules", "list"]).expect(0).stdout, &["tick", "every 1s", "running", "(overlap)"]);
    system.write("go", "");
    await_start_after(&system, this_second());
    assert_each_second_once(&system, this_second());
}

#[test]
fn queued_times_run_one_after_another_and_in_order() {
    let system = System::new(&ticking(&format!("overlap = 'queue'\n{HELD}")));
    let _processes = system.start(&["work"]);
    let _second_leader = system.leader();
    system.await_starts("work", 1);
    await_report(&system, "three times wait", |report| report["queued"].as_array().unwrap().len() >= 3);
    assert_eq!(started(&system).len(), 1);
    system.write("go", "");
    assert_eq!(assert_each_second_once(&system, this_second())["skipped"], json!([]));
    assert!(system.ran("work", "start").iter().map(second_of_task).is_sorted());
}

#[test]
fn a_pause_outlasts_the_leader_and_its_times_are_not_made_up_for() {
    let system = System::new(&ticking("overlap = 'allow'"));
    let leader = system.leader();
    let _agent = system.agent("work");
    system.await_starts("work", 1);
    let paused = system.muster(&["schedules", "pause", "tick", "--json"]).expect(0).json();
    assert_eq!((&paused["paused"], &paused["next"]), (&json!(true), &Value::Null));
    drop(leader);
    let during = let_pass(2);
    let leader = system.leader();
    await_report(&system, "it is skipped", |report| skipped(report, "paused").contains(&during));
    drop(leader);
    let unseen = let_pass(1);
    system.muster(&["schedules", "resume", "tick"]).expect(0);
    // Resuming a second time must not extend the pause.
    let missed = let_pass(1);
    system.muster(&["schedules", "resume", "tick"]).expect(0);
    let _leader = system.leader();
    assert!(skipped(&assert_each_second_once(&system, missed), "paused").contains(&unseen));
    assert!(started(&system).contains(&missed));
}

#[test]
fn an_input_that_the_leader_cannot_build_is_recorded_with_its_cause() {
    let system = System::new(&ticking("input = '${REGION_OF_THIS_TEST}'"));
    system.muster(&["check"]).expect(0);
    let _leader = system.leader();
    await_report(&system, "it is skipped", |report| !skipped(report, "bad_input").is_empty());
    assert_has(&system.muster(&["schedules", "list"]).stderr, &["${REGION_OF_THIS_TEST}, which is not set"]);
    let api = Api::serve(&system);
    assert_eq!(api.get("schedules").expect(200)["schedules"][0]["skipped"][0]["reason"], "bad_input");
    for action in ["run", "pause", "resume"] {
        assert_has(&api.post(&format!("schedules/tik/{action}"), json!({})).expect(404).to_string(), &["`tick`?"]);
    }
}

#[test]
fn a_system_that_a_command_starts_runs_a_schedule_only_by_hand() {
    let system = System::empty();
    system.write_manifest(
        "agents.slow.exec = ['sh', '-c', 'sleep 2; cat']
         [schedules.tick]
         target = 'slow'
         every = '1s'
         timezone = 'Asia/Kolkata'
         input = { zone = '{{ scheduled_at[19:] }}', region = '${REGION_OF_THIS_TEST:-eu}' }",
    );
    system.muster(&["schedules", "pause", "tick"]).expect(0);
    system.muster(&["schedules", "resume", "tick"]).expect(0);
    let run = system.muster(&["schedules", "run", "tick", "--json"]).expect(0).json();
    assert_eq!(run["labels"], json!({"schedule": "tick"}));
    assert_eq!(completed(run), json!({"zone": "+05:30", "region": "eu"}));
    assert_eq!(system.muster(&["runs", "list", "--json"]).json()["runs"].as_array().unwrap().len(), 1);
    assert_has(&system.muster(&["schedules", "list"]).expect(0).stderr, &["under `muster dev`"]);

    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    dev.await_log("the replica is ready");
    await_report(&system, "a time has started", |report| report["last"].is_object());
    dev.stop();
}

#[test]
fn check_prints_the_next_times_in_the_zone_of_the_schedule() {
    let system = System::empty();
    // The last Sunday of March, on which Berlin has no 02:30.
    system.write_manifest(
        "agents.a.exec = ['cat']
         schedules.spring = { target = 'a', cron = '30 2 * mar 0L', timezone = 'Europe/Berlin' }",
    );
    let next = system.muster(&["check", "--json"]).expect(0).json()["schedules"][0]["next"].take();
    let next: Vec<&str> = next.as_array().unwrap().iter().map(|time| time.as_str().unwrap()).collect();
    assert!(next.len() == 3 && next.iter().all(|time| time.ends_with("T03:00:00+02:00")), "{next:?}");
    assert_has(&system.muster(&["check"]).expect(0).stdout, &["`spring`", &next.join(", "), "1 schedule"]);
}

#[test]
fn check_names_what_is_wrong_with_a_schedule() {
    let system = System::empty();
    system.write("contracts/day/1.0.0.json", r#"{"type": "object", "required": ["day"]}"#);
    for (keys, code, words) in [
        ("cron = '61 2 * * *'", 2, &["muster.toml:", "`61 2 * * *` is not a cron expression"][..]),
        ("cron = '0 22-2 * * *'", 2, &["its hour cannot be `22-2`", "`22-23,0-2`"]),
        ("cron = '0 0 2 * * fri-mon'", 2, &["its day of the week cannot be `fri-mon`"]),
        ("cron = '*/90 * * * *'", 2, &["its minute, `*/90`, is over 60", "every = "]),
        ("cron = '@every 5m'", 2, &["every = "]),
        ("cron = '0 2 * *'", 2, &["needs 5 fields", "has 4"]),
        ("cron = '@fortnightly'", 2, &["`@fortnightly` is not a cron expression"]),
        ("cron = '0 0 30 2 *'", 2, &["no year has"]),
        ("cron = '@daily', timezone = 'Europe/Berln'", 2, &["`Europe/Berln` is not a time zone", "`Europe/Berlin`?"]),
        ("cron = '@daily', timezone = 'new york'", 2, &["`America/New_York`?"]),
        ("cron = '@daily', timezone = '+02:00'", 2, &["IANA"]),
        ("cron = '@daily', every = '1h'", 2, &["both `cron` and `every`"]),
        ("overlap = 'skip'", 2, &["does not say when"]),
        ("every = '0s'", 2, &["whole number of seconds"]),
        ("every = '1500ms'", 2, &["whole number of seconds"]),
        ("every = '1h', overlap = 'queu'", 2, &["`queue`?"]),
        ("every = '1h', input.day = '{{ today }}'", 2, &["`today`", "`scheduled_at`"]),
        ("every = '1h', input.day = '{{ scheduled_at + 1 }}'", 1, &["schedules.s", "scheduled_at + 1"]),
        ("every = '1h', input.date = 'x'", 1, &["schedules.s", "`digest` cannot run", "day"]),
    ] {
        let agent = "name = 's'\nagents.digest = { exec = ['cat'], accepts = 'day@1' }";
        system.write("muster.toml", format!("{agent}\nschedules.s = {{ target = 'digest', {keys} }}"));
        let output = system.muster(&["check"]).expect(code);
        assert_has(&(output.stdout + &output.stderr), words);
    }
    system.write(
        "muster.toml",
        "name = 's'\nagents.digest.exec = ['cat']\nschedules.s = { target = 'digets', every = '1h' }",
    );
    assert_has(&system.muster(&["check"]).expect(2).stderr, &["`digets`", "`digest`?"]);
    for (key, code, words) in [("input.customer", 1, &["schedules.s", "has no key"][..]), ("labels.schedule", 0, &[])] {
        let agent = format!("name = 's'\nagents.digest = {{ exec = ['cat'], per_key.key = '{key}' }}");
        system.write("muster.toml", format!("{agent}\nschedules.s = {{ target = 'digest', every = '1h' }}"));
        let output = system.muster(&["check"]).expect(code);
        assert_has(&(output.stdout + &output.stderr), words);
    }
}

#[test]
fn a_bad_schedule_or_setting_stops_a_leader_and_no_agent() {
    let system = System::new(&ticking(""));
    let unclear = Process::spawn("leader", system.command("muster-leader").env("MUSTER_SCHEDULES", "no")).finish();
    assert_has(&unclear.expect(2).stderr, &["`on` or `off`"]);
    let _leader = system.leader();
    system.write("muster.toml", system.read("muster.toml") + "timezone = 'Mars/Olympus'");
    Process::spawn("leader", &mut system.command("muster-leader")).finish().expect(2);
    let _agent = system.agent("work");
    system.await_starts("work", 1);
}
