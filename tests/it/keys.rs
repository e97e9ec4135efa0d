//! `per_key`, and delayed starts.

use std::time::Duration;

use muster::{Client, Request};
use serde_json::{Value, json};

use crate::support::peer::{Identity, Peer};
use crate::support::{System, assert_has, completed, each, eventually};

fn keyed(per_key: &str) -> String {
    format!("agents.work = {{ binary = 'test-agent', concurrency = 8, per_key = {{ key = 'input.k', {per_key} }} }}\n")
}

fn connect(system: &System) -> (tokio::runtime::Runtime, Client) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()));
    (runtime, client.unwrap())
}

/// The run's wait for a key, once it has one.
fn await_key_wait(system: &System, run: &str) -> Value {
    eventually("the run waits for a key", || {
        Some(system.show(run)["suspended"][0].clone()).filter(|wait| wait["kind"] == "key")
    })
}

/// Each start and end of the agent, as `start RUN`.
fn history(system: &System) -> Vec<String> {
    let describe = |line: Value| format!("{} {}", line["event"].as_str().unwrap(), line["run"].as_str().unwrap());
    system.read("ran.log").lines().map(|line| describe(serde_json::from_str(line).unwrap())).collect()
}

fn one_after_another(runs: &[String]) -> Vec<String> {
    runs.iter().flat_map(|run| [format!("start {run}"), format!("end {run}")]).collect()
}

fn await_no_tickets(system: &System) {
    Peer::new(system).await_stored("key.>", 0);
}

#[test]
fn runs_of_a_key_go_in_the_order_of_their_submits_whichever_leader_takes_them() {
    let system = System::new(&keyed(""));
    system.leader().stop().expect(0);
    let (runtime, client) = connect(&system);
    let submit = |_| {
        let request = Request::new("work", json!({"k": "a", "sleep_ms": 10}));
        runtime.block_on(client.submit(request)).unwrap().run_id().to_owned()
    };
    let runs: Vec<String> = (0..30).map(submit).collect();
    let _processes = (system.leader(), system.start(&["work", "work"]));
    assert_eq!(system.watch(&runs[29])["key"], "a");
    assert_eq!(history(&system), one_after_another(&runs));
    await_no_tickets(&system);
}

#[test]
fn a_backlog_of_one_key_delays_no_other_and_the_report_names_the_holder() {
    let system = System::new(&format!("leader.concurrency = 2\n{}", keyed("")));
    let _processes = system.start(&["work"]);
    let holder = system.submit("work", json!({"k": "a", "wait_for": "go"}));
    let waiting: Vec<String> = (0..5).map(|_| system.submit("work", json!({"k": "a"}))).collect();
    let wait = await_key_wait(&system, &waiting[4]);
    assert_eq!((&wait["name"], &wait["held_by"]), (&json!("a"), &json!([holder])));
    assert_eq!(system.show(&waiting[4])["status"], "pending");
    let shown = system.muster(&["runs", "show", &waiting[4]]).expect(0).stdout;
    assert_has(&shown, &[&format!("waits for the key \"a\", which run {holder} has")]);
    completed(system.run("work", json!({"k": "b"})));

    system.muster(&["runs", "cancel", &waiting[0]]).expect(0);
    system.write("go", "");
    completed(system.watch(&waiting[4]));
    assert_eq!(system.ran("work", "start").len(), 6);
    await_no_tickets(&system);
}

#[test]
fn a_run_that_waits_for_a_person_keeps_its_key_and_a_raised_max_lets_another_in() {
    let manifest = |max: u8| {
        format!(
            "agents.work.binary = 'test-agent'\n[workflows.w]\nper_key = {{ key = 'input', max = {max} }}\n\
             steps = [{{ id = 'a', agent = 'work', approve = 'before' }}]"
        )
    };
    let system = System::new(&manifest(1));
    let mut processes = system.start(&["work"]);
    let runs = [(); 3].map(|()| system.submit("w", json!("k")));
    assert_eq!(system.watch(&runs[0])["status"], "waiting");
    await_key_wait(&system, &runs[1]);

    processes.remove(0).stop().expect(0);
    system.write_manifest(&manifest(2));
    let _leader = system.leader();
    assert_eq!(system.watch(&runs[1])["status"], "waiting");
    assert_eq!(await_key_wait(&system, &runs[2])["held_by"], json!(runs[..2]));
    system.muster(&["runs", "approve", &runs[0]]).expect(0);
    assert_eq!(system.watch(&runs[2])["status"], "waiting");
}

#[test]
fn reject_refuses_a_run_only_while_the_key_is_taken() {
    let system = System::new(&keyed("when_full = 'reject'"));
    let _processes = system.start(&["work"]);
    let holder = system.submit("work", json!({"k": 1, "wait_for": "go"}));
    let error = system.run("work", json!({"k": 1}))["errors"][0].clone();
    assert_eq!(error["code"], "key_busy");
    assert_has(error["message"].as_str().unwrap(), &[&holder, "try again"]);
    system.write("go", "");
    completed(system.watch(&holder));
    let (runtime, client) = connect(&system);
    for _ in 0..20 {
        completed(json!(runtime.block_on(client.run(Request::new("work", json!({"k": 1})))).unwrap()));
    }
}

#[test]
fn replace_starts_the_new_run_only_once_the_old_one_has_stopped_and_is_undone() {
    let system = System::new(
        "agents.work.binary = 'test-agent'
        agents.back = { binary = 'test-agent', config = { wait_for = 'undo' } }
        workflows.inner.steps = [{ id = 'b', agent = 'work', input = { wait_for = '{{ input.until }}' } }]
        [workflows.w]
        per_key = { key = 'input.k', when_full = 'replace' }
        steps = [{ id = 'a', agent = 'work', undo = 'back' }, { id = 'b', agent = 'inner', needs = ['a'] }]",
    );
    let _processes = system.start(&["work", "back"]);
    let old = system.submit("w", json!({"k": 1, "until": "never"}));
    system.await_starts("work", 2);
    let passed_over = system.submit("w", json!({"k": 1, "until": "never"}));
    system.await_starts("back", 1);
    let new = system.submit("w", json!({"k": 1, "until": "undo"}));
    await_key_wait(&system, &new);
    assert_eq!(system.ran("work", "start").len(), 2);

    system.write("undo", "");
    completed(system.watch(&new));
    for (run, by) in [(&old, &passed_over), (&passed_over, &new)] {
        let report = system.watch(run);
        assert_eq!((&report["status"], &report["errors"][0]["code"]), (&json!("cancelled"), &json!("replaced")));
        assert_has(report["errors"][0]["message"].as_str().unwrap(), &[by]);
    }
    assert_eq!(system.ran("work", "start").len(), 4);
    await_no_tickets(&system);
}

#[test]
fn a_cancelled_attempt_that_still_works_keeps_the_key() {
    let system = System::new(&keyed("when_full = 'replace'"));
    let _processes = system.start(&["work", "work"]);
    let old = system.submit("work", json!({"k": 1, "block_ms": 3000}));
    system.await_starts("work", 1);
    let new = system.submit("work", json!({"k": 1}));
    completed(system.watch(&new));
    assert_eq!(history(&system), one_after_another(&[old, new]));
}

#[test]
fn a_python_handler_that_ignores_its_timeout_keeps_the_key() {
    let system = crate::workers::with_sdk(
        "[agents.py]
        worker = ['python3', 'obedient.py']
        timeout = '500ms'
        max_attempts = 1
        per_key.key = 'input.k'",
    );
    let _processes = system.start(&["py"]);
    let old = system.submit("py", json!({"k": 1, "wait_for": "go", "deaf": true}));
    assert_eq!(system.watch(&old)["errors"][0]["code"], "timeout");
    let new = system.submit("py", json!({"k": 1}));
    // By then the sweep has looked at both tickets.
    std::thread::sleep(Duration::from_secs(7));
    assert_eq!(await_key_wait(&system, &new)["held_by"], json!([old]));
    system.write("go", "");
    completed(system.watch(&new));
}

#[test]
fn tickets_that_leave_out_of_order_hide_no_other() {
    let system = System::new(&keyed(""));
    let _processes = system.start(&["work"]);
    let peer = Peer::new(&system);
    let first = system.submit("work", json!({"k": 1, "wait_for": "first"}));
    let second = system.submit("work", json!({"k": 1, "wait_for": "second"}));
    let cancelled = [(); 3].map(|()| system.submit("work", json!({"k": 1})));
    for (index, left) in [(0, 4), (2, 3), (1, 2)] {
        system.muster(&["runs", "cancel", &cancelled[index]]).expect(0);
        peer.await_stored("key.>", left);
    }
    system.write("first", "");
    system.await_starts("work", 2);
    let last = system.submit("work", json!({"k": 1}));
    assert_eq!(await_key_wait(&system, &last)["held_by"], json!([second]));
    system.write("second", "");
    completed(system.watch(&last));
    assert_eq!(history(&system), one_after_another(&[first, second, last]));
}

#[test]
fn a_key_holds_however_its_agent_is_reached_and_a_holder_may_call_itself() {
    let system = System::new(&format!(
        "{}workflows.list.steps = [{{ id = 'each', agent = 'work', for_each = 'input' }}]",
        keyed("").replace("concurrency", "calls = ['work'], concurrency")
    ));
    let _processes = system.start(&["work"]);
    let holder = system.submit("work", json!({"k": "a", "wait_for": "go"}));
    system.await_starts("work", 1);
    let list = system.submit("list", json!([{"k": "a", "sleep_ms": 50}, {"k": "b"}, {"k": "a"}]));
    let wait = eventually("only the items of that key wait", || {
        let report = system.show(&list);
        (each(&report["results"], "/item") == json!([1]) && each(&report["suspended"], "/item") == json!([0, 2]))
            .then(|| report["suspended"][0].clone())
    });
    assert_eq!(wait["held_by"], json!([holder]));
    system.write("go", "");
    assert_eq!(each(&system.watch(&list)["results"], "/item"), json!([1, 0, 2]));

    let script = json!([{"call": "again", "target": "work", "input": {"k": "a"}}]);
    completed(system.run("work", json!({"k": "a", "script": script})));
    assert_eq!(system.run("list", json!([{"k": null}]))["errors"][0]["code"], "no_key");
    await_no_tickets(&system);
}

#[test]
fn a_run_sees_the_session_as_the_run_before_it_left_it() {
    let manifest = "agents.py = { worker = ['python3', 'obedient.py'], concurrency = 4, per_key.key = 'session_id' }";
    let system = crate::workers::with_sdk(manifest);
    let _processes = system.start(&["py"]);
    let submit = |_| {
        let args = ["run", "py", "--input", r#"{"count": 1, "wait_for": "go"}"#, "--session", "s", "--detach"];
        system.muster(&args).expect(0).stdout.trim().to_owned()
    };
    let runs = [(); 3].map(submit);
    await_key_wait(&system, &runs[2]);
    system.write("go", "");
    assert_eq!(runs.map(|run| completed(system.watch(&run))), [1, 2, 3]);
    assert_has(&system.muster(&["run", "py", "x"]).expect(2).stderr, &["`session_id` is null", "--session"]);
}

#[test]
fn the_ticket_of_a_client_that_died_is_swept_and_junk_takes_no_place() {
    let system = System::new(&keyed(""));
    let _processes = system.start(&["work"]);
    let peer = Peer::new(&system);
    let first = system.submit("work", json!({"k": "a", "wait_for": "go"}));
    let subject = peer.await_stored("key.>", 1).remove(0).subject;
    let record = json!({"root_id": "never", "run_id": "never", "request": 0, "target": "work"});
    let ticket = json!({"format": 1, "record": record});
    peer.put(&subject, Identity::of(&system, "operator").seal("record", &subject, &ticket));
    peer.put(&subject, "junk");
    let second = system.submit("work", json!({"k": "a"}));
    system.write("go", "");
    completed(system.watch(&second));
    assert_eq!(history(&system), one_after_another(&[first, second]));
    assert_eq!(peer.await_stored("key.>", 1)[0].payload, b"junk");
}

#[test]
fn a_wrong_per_key_is_named() {
    let system = System::empty();
    for (per_key, words) in [
        ("{ key = 'customer' }", ["`customer`", "input, session_id, labels"]),
        ("{ key = 'input.' }", ["per_key", "Jinja"]),
        ("{ key = 'input', max = 0 }", ["`max` is 0", "1 to 1000"]),
        ("{ key = 'input', when_full = 'drop' }", ["drop", "replace"]),
        ("'session_id'", ["expected a table", "session_id"]),
    ] {
        system.write("muster.toml", format!("name = 't'\n[agents.a]\nexec = ['cat']\nper_key = {per_key}"));
        let checked = system.muster(&["check"]);
        assert_has(&(checked.stderr + &checked.stdout), &words);
    }
}

#[test]
fn delayed_runs_of_a_key_go_in_the_order_of_their_times_and_then_of_their_submits() {
    let system = System::new(&keyed(""));
    let mut processes = system.start(&["work"]);
    let (runtime, client) = connect(&system);
    let first_due = std::time::SystemTime::now() + Duration::from_secs(8);
    let submit = |millis| {
        let request = Request::new("work", json!({"k": "a"})).at(first_due + Duration::from_millis(millis));
        runtime.block_on(client.submit(request)).unwrap().run_id().to_owned()
    };
    let mut runs: Vec<String> = (0..10).rev().map(|number| submit(number * 10)).collect();
    runs.reverse();
    runs.extend((0..10).map(|_| submit(100)));
    Peer::new(&system).await_stored("index.alarm.>", 20);
    processes.remove(0).stop().expect(0);
    eventually("all are due", || first_due.elapsed().ok().filter(|late| late.as_millis() > 100));

    let _leaders = [system.leader(), system.leader()];
    completed(system.watch(&runs[19]));
    assert_eq!(history(&system), one_after_another(&runs));
    await_no_tickets(&system);
}

#[test]
fn a_delayed_run_starts_at_its_time_through_a_kill_and_can_be_cancelled() {
    let system = System::new(&keyed(""));
    let mut processes = system.start(&["work"]);
    let (runtime, client) = connect(&system);
    let submit = |seconds| {
        let request = Request::new("work", json!({"k": "a"})).after(Duration::from_secs(seconds));
        runtime.block_on(client.submit(request)).unwrap().run_id().to_owned()
    };
    let (never, soon) = (submit(3600), submit(3));
    let starts_at = |run: &str| {
        eventually("it has a start time", || {
            let events = Peer::new(&system).events(run, "started");
            events.first().map(|start| start["start_at"].clone())
        })
    };
    assert!(!starts_at(&never).is_null() && !starts_at(&soon).is_null());
    let report = system.show(&never);
    assert_eq!((&report["status"], &report["suspended"][0]["kind"]), (&json!("pending"), &json!("start")));
    drop(processes.remove(0));

    // The run that is due in an hour has no place in the queue of the key yet.
    let _leader = system.leader();
    let report = system.watch(&soon);
    let created_at = humantime::parse_rfc3339(report["created_at"].as_str().unwrap()).unwrap();
    let started_at =
        std::time::UNIX_EPOCH + Duration::from_secs_f64(system.ran("work", "start")[0]["at"].as_f64().unwrap());
    assert!(started_at > created_at + Duration::from_secs(2));
    system.muster(&["runs", "cancel", &never]).expect(0);
    assert_eq!(system.watch(&never)["status"], "cancelled");
    assert_eq!(history(&system), one_after_another(&[soon]));
}
