//! What the page shows of the whole system: previews and times in lists, the queues of keys, and the agents' figures.

use serde_json::{Value, json};

use crate::operation::store::{BACK_UP, RESTORE, with_broker_stopped};
use crate::support::api::Api;
use crate::support::peer::{Identity, Peer, frame};
use crate::support::{System, completed, each, eventually};

const ECHO: &str = "agents.echo.exec = ['cat']\n";

/// Waits until the index has this many runs that match a query.
#[track_caller]
fn await_listed(api: &Api, query: &str, count: usize) -> Value {
    eventually(&format!("{count} runs match {query}"), || {
        let runs = api.get(&format!("runs?{query}")).expect(200)["runs"].take();
        (runs.as_array().unwrap().len() == count).then_some(runs)
    })
}

fn whole_day(api: &Api) -> Value {
    eventually("the day is read", || Some(api.get("activity").expect(200)).filter(|day| day["complete"] == true))
}

fn total_of(day: &Value, agent: &str) -> Value {
    let found = day["agents"].as_array().unwrap().iter().find(|found| found["name"] == agent);
    found.map_or(Value::Null, |found| found["total"].clone())
}

/// Stores a result of `echo`, in a run that need not exist.
fn store_result(peer: &Peer, signer: &Identity, run: &str, body: Value) {
    peer.send(signer, &format!("result.{run}.{run}.echo.t.1"), &frame("RESULT", "echo", "leader", (run, "t"), body));
}

#[test]
fn a_list_previews_small_and_large_inputs_from_their_submit_until_they_are_forgotten() {
    let system = System::new(ECHO);
    system.leader().stop().expect(0);
    let api = Api::serve(&system);
    let photo = json!({"$file": {"name": "cat.png", "media_type": "image/png", "base64": "QUJD".repeat(10_000)}});
    let large = json!({"photo": photo, "owner": "Wilhelmina"});
    api.submit("large", "echo", large.clone()).expect(202);
    api.submit("small", "echo", json!("Where is\nmy order?")).expect(202);
    let check = |runs: Value| {
        let of = |id: &str| runs.as_array().unwrap().iter().find(|run| run["run_id"] == id).unwrap();
        assert_eq!(of("small")["input_preview"], "Where is my order?");
        assert_eq!(of("large")["input_preview"], "photo: <file cat.png>, owner: \"Wilhelmina\"");
        assert_eq!(of("large")["input_size"], large.to_string().len());
    };
    check(await_listed(&api, "status=pending", 2));
    let _processes = system.start(&["echo"]);
    check(await_listed(&api, "status=complete", 2));

    api.post("forget", json!({"run_id": "large", "confirm": true})).expect(200);
    assert_eq!(Peer::new(&system).subjects_with("Wilhelmina"), Vec::<String>::new());
}

#[test]
fn a_cancel_with_the_times_of_its_count_spares_later_runs() {
    let system = System::new("workflows.nap.steps = [{ id = 'nap', sleep = '1d' }]");
    let _leader = system.leader();
    let api = Api::serve(&system);
    api.submit("counted", "nap", json!(1)).expect(202);
    await_listed(&api, "status=running", 1);
    let count = api.post("bulk/cancel", json!({"filter": {"since": "1h"}})).expect(200);
    assert_eq!(count["matched"], 1);
    api.submit("later", "nap", json!(2)).expect(202);
    await_listed(&api, "status=running", 2);

    let until = count["until"].as_str().unwrap();
    assert_eq!(await_listed(&api, &format!("until={until}"), 1)[0]["run_id"], "counted");
    let listed = system.muster(&["runs", "list", "--until", until, "--json"]).expect(0).json();
    assert_eq!(each(&listed["runs"], "/run_id"), json!(["counted"]));
    let confirmed = json!({"filter": {"since": count["since"], "until": until}, "confirm": true});
    assert_eq!(each(&api.post("bulk/cancel", confirmed).expect(200)["runs"], "/run_id"), json!(["counted"]));
    api.post("bulk/cancel", json!({"filter": {"until": "soon"}})).expect(400);
}

#[test]
fn the_queues_of_keys_name_their_holders_and_page_through_those_who_wait() {
    let system =
        System::new("[workflows.nap]\nper_key = { key = 'input', max = 2 }\nsteps = [{ id = 'nap', sleep = '1d' }]");
    system.leader().stop().expect(0);
    let api = Api::serve(&system);
    assert_eq!(api.get("keys").expect(200)["total"], 0);
    api.submit("alone", "nap", json!("quiet")).expect(202);
    for number in 0..7 {
        api.submit(&format!("r{number}"), "nap", json!("busy")).expect(202);
    }
    assert_eq!(each(&api.get("keys").expect(200)["queues"], "/key"), json!([null, null]));

    let _leader = system.leader();
    let page = eventually("the keys are known", || {
        Some(api.get("keys").expect(200)).filter(|page| each(&page["queues"], "/key") == json!(["busy", "quiet"]))
    });
    assert_eq!((&page["total"], &page["tickets"], &page["uncounted"]), (&json!(2), &json!(8), &json!(0)));
    let busy = &page["queues"][0];
    assert_eq!((&busy["target"], &busy["length"], &busy["max"]), (&json!("nap"), &json!(7), &json!(2)));
    assert_eq!(each(&busy["tickets"], "/run_id"), json!(["r0", "r1", "r2", "r3", "r4"]));
    assert_eq!(each(&busy["tickets"], "/holds"), json!([true, true, false, false, false]));
    assert_eq!(each(&api.get("keys?offset=1").expect(200)["queues"], "/key"), json!(["quiet"]));

    let route = format!("keys/{}", busy["id"].as_str().unwrap());
    let first = api.get(&format!("{route}?limit=1")).expect(200);
    let rest = api.get(&format!("{route}?after={}", first["next"])).expect(200);
    assert_eq!(each(&rest["tickets"], "/holds"), json!([true, false, false, false, false, false]));
    assert_eq!((&rest["tickets"][0]["run_id"], &rest["next"]), (&json!("r1"), &Value::Null));

    api.post("runs/alone/cancel", json!({})).expect(200);
    let quiet = format!("keys/{}", page["queues"][1]["id"].as_str().unwrap());
    eventually("the empty queue is gone", || (api.get(&quiet).status == 404).then_some(()));
    api.get("keys/*").expect(404);
}

#[test]
fn figures_count_attempts_and_timeouts_but_no_suspension_or_nested_run() {
    let system = System::new(
        "agents.handler = { binary = 'test-agent', max_attempts = 1 }\n\
         agents.slow = { exec = ['sleep', '600'], timeout = '200ms', max_attempts = 1 }\n\
         workflows.inner.steps = [{ id = 'a', agent = 'handler' }]\n\
         workflows.outer.steps = [{ id = 'a', agent = 'inner' }]",
    );
    let _processes = system.start(&["handler", "slow"]);
    let api = Api::serve(&system);
    assert_eq!(whole_day(&api)["agents"], json!([]));
    let napping = system.submit("handler", json!({"script": [{"sleep": "nap", "for": "1d"}]}));
    Peer::new(&system).await_events(&napping, "suspended", 1);
    system.muster(&["runs", "wake", &napping]).expect(0);
    completed(system.watch(&napping));
    completed(system.run("outer", json!({})));
    assert_eq!(system.run("handler", json!({"script": [{"fail": true}]}))["status"], "failed");
    assert_eq!(system.run("slow", json!({}))["status"], "failed");

    let day = whole_day(&api);
    assert_eq!(each(&day["agents"], "/name"), json!(["handler", "slow"]));
    assert_eq!(each(&day["agents"], "/total/tasks"), json!([3, 1]));
    assert_eq!(each(&day["agents"], "/total/failures"), json!([1, 1]));
}

#[test]
fn figures_read_each_result_once_and_leave_out_junk_and_replays() {
    let system = System::new(ECHO);
    let _processes = system.start(&["echo"]);
    let api = Api::serve(&system);
    let peer = Peer::new(&system);
    let echo = Identity::of(&system, "echo");
    let result =
        |ms: u64| json!({"status": "complete", "metadata": {"duration_ms": ms, "usage": {"calls": 1, "cost": 0.25}}});
    for number in 0..600 {
        store_result(&peer, &echo, &format!("r{number}"), result(number / 6 + 1));
    }
    let mut suspension = result(9000);
    suspension["status"] = json!("failed");
    suspension["suspension"] = json!({"seen": 0});
    store_result(&peer, &echo, "suspended", suspension);
    store_result(&peer, &Identity::posing_as("echo"), "forged", result(1));
    store_result(&peer, &echo, &format!("replay-{}", "a".repeat(32)), result(1));
    let expected = json!({"tasks": 600, "failures": 0, "p50_ms": 50, "p95_ms": 95, "cost": 150.25});
    assert_eq!(total_of(&whole_day(&api), "echo"), expected);

    store_result(&peer, &echo, "new", result(1));
    // One read checks that the last known result is still there.
    assert_eq!(peer.count_reads("result", || assert_eq!(total_of(&whole_day(&api), "echo")["tasks"], 601)), 2);

    let like_a_replay = format!("replay-{}", "b".repeat(32));
    api.submit(&like_a_replay, "echo", json!(1)).expect(202);
    api.await_status(&like_a_replay, "complete");
    assert_eq!(total_of(&whole_day(&api), "echo")["tasks"], 602);
}

#[test]
fn figures_follow_a_broker_that_is_restored_and_fills_the_same_sequences_again() {
    let mut system = System::new(ECHO);
    system.leader().stop().expect(0);
    let api = Api::serve(&system);
    let echo = Identity::of(&system, "echo");
    let figures = || {
        eventually("the server has the broker", || (api.get("activity").status == 200).then_some(()));
        let total = total_of(&whole_day(&api), "echo");
        json!([total["tasks"], total["failures"]])
    };
    store_result(&Peer::new(&system), &echo, "kept", json!({"status": "complete"}));
    with_broker_stopped(&mut system, BACK_UP);
    store_result(&Peer::new(&system), &echo, "lost", json!({"status": "failed"}));
    assert_eq!(figures(), json!([2, 1]));

    with_broker_stopped(&mut system, RESTORE);
    for run in ["new", "newer"] {
        store_result(&Peer::new(&system), &echo, run, json!({"status": "complete"}));
    }
    assert_eq!(figures(), json!([3, 0]));
}
