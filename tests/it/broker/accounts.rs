//! Accounts with limits, and the sizes of streams.

use serde_json::{Value, json};

use crate::support::{Process, System, assert_has, completed, eventually};

const WORKER: &str = "agents.worker.binary = 'test-agent'";
const MIB: i64 = 1 << 20;

fn write_account(system: &System, limits: &str) {
    let account = format!("TEAM {{ jetstream {{ {limits} }}, users = [{{ user: ann, password: secret }}] }}");
    system.write("nats.conf", format!("accounts {{ {account} }}\nno_auth_user: ann"));
}

fn in_account(limits: &str, manifest: &str) -> System {
    let mut system = System::empty();
    system.write_manifest(manifest);
    write_account(&system, limits);
    system.start_broker(&["-c", "nats.conf"]);
    system
}

fn change_account(system: &mut System, limits: &str) {
    write_account(system, limits);
    system.kill_broker();
    system.start_broker(&["-c", "nats.conf"]);
}

fn request(system: &System, call: &str, body: Value) -> Value {
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = async_nats::connect(system.url.as_ref().unwrap()).await.unwrap();
        client.request(format!("$JS.API.{call}"), body.to_string().into()).await.unwrap()
    });
    let answer: Value = serde_json::from_slice(&answer.payload).unwrap();
    assert!(answer["error"].is_null(), "{answer}");
    answer
}

fn stream(system: &System, name: &str) -> Value {
    request(system, &format!("STREAM.INFO.muster_test_{name}"), json!({}))
}

fn size_of(system: &System, name: &str) -> i64 {
    stream(system, name)["config"]["max_bytes"].as_i64().unwrap()
}

fn sizes(system: &System) -> Vec<i64> {
    let streams = request(system, "STREAM.LIST", json!({}))["streams"].take();
    streams.as_array().unwrap().iter().map(|stream| stream["config"]["max_bytes"].as_i64().unwrap()).collect()
}

fn spawn_leader(system: &System) -> Process {
    Process::spawn("leader", system.command("muster-leader").env("MUSTER_HTTP_ADDR", "127.0.0.1:0"))
}

#[test]
fn an_account_that_requires_sizes_gets_ones_that_fit_and_they_stay() {
    let system = in_account("max_file: 200MB, disk_max_stream_bytes: 40MB, max_bytes_required: true", WORKER);
    let leaders = [spawn_leader(&system), spawn_leader(&system)].map(Process::ready);
    let _worker = system.agent("worker");
    completed(system.run("worker", json!({"text": "x".repeat(50_000)})));
    let chosen = sizes(&system);
    assert!(chosen.len() == 15 && chosen.iter().all(|size| (MIB..=40 * MIB).contains(size)), "{chosen:?}");
    assert!((100 * MIB..=150 * MIB).contains(&chosen.iter().sum()), "{chosen:?}");
    // These would otherwise drop their oldest record when they are full.
    assert_eq!(["index", "wait"].map(|name| stream(&system, name)["config"]["discard"].take()), ["new", "new"]);

    drop(leaders);
    let mut tuned = stream(&system, "index")["config"].take();
    tuned["max_bytes"] = json!(33 * MIB);
    request(&system, "STREAM.UPDATE.muster_test_index", tuned);
    let _leader = system.leader();
    assert_eq!(size_of(&system, "index"), 33 * MIB);
    completed(system.run("worker", json!({})));
}

#[test]
fn an_account_with_no_limit_may_require_sizes_too() {
    let system = in_account("max_bytes_required: true", WORKER);
    let _processes = system.start(&["worker"]);
    completed(system.run("worker", json!({})));
}

#[test]
fn the_manifest_moves_room_between_streams_and_never_cuts_into_what_they_hold() {
    let manifest = |sizes: &str| format!("broker = {{ storage = '100MiB', max_bytes = {{ {sizes} }} }}\n{WORKER}");
    let system = in_account("max_file: 101MB, max_bytes_required: true", &manifest(""));
    let leader = system.leader();
    let _worker = system.agent("worker");
    assert_eq!([size_of(&system, "log"), size_of(&system, "blob")], [30 * MIB, 20 * MIB]);
    system.write("large.json", json!({"text": "x".repeat(3_000_000)}).to_string());
    system.muster(&["run", "worker", "--input", "@large.json", "--id", "large"]).expect(0);

    drop(leader);
    system.write_manifest(&manifest("log = '36MiB', inbox = '2MiB', blob = '1MiB'"));
    let leader = system.leader();
    assert_eq!(["log", "inbox", "blob"].map(|name| size_of(&system, name)), [36 * MIB, 2 * MIB, 20 * MIB]);
    assert_has(&leader.log(), &["muster_test_blob keeps its size"]);
    assert_eq!(system.show("large")["output"]["text"].as_str().unwrap().len(), 3_000_000);
}

#[test]
fn a_full_stream_refuses_a_run_with_the_remedy() {
    let system = in_account("max_bytes_required: true", &format!("broker.max_bytes.blob = '1MiB'\n{WORKER}"));
    let _leader = system.leader();
    system.write("large.json", json!("x".repeat(3_000_000)).to_string());
    let refused = system.muster(&["run", "worker", "--input", "@large.json"]).expect(1);
    assert_has(&refused.stderr, &["store is full", "`broker.storage`"]);
}

#[test]
fn a_size_is_checked_in_the_manifest() {
    let system = System::empty();
    for (setting, words) in [
        ("storage = '1MiB'", "at least 64 MiB"),
        ("max_bytes.logs = '1GiB'", "there is no stream `logs`"),
        ("max_bytes.log = 0", "at least 1 MiB"),
    ] {
        system.write("muster.toml", format!("name = 'test'\nbroker.{setting}\n{WORKER}"));
        assert_has(&system.muster(&["check"]).expect(2).stderr, &["muster.toml:2", words]);
    }
}

#[test]
fn too_few_streams_are_named_with_the_number_needed_until_there_are_enough() {
    let mut system = in_account("max_streams: 10", WORKER);
    let lack = "needs 15 streams, and the account allows 10";
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &[lack, "max_streams"]);

    request(&system, "STREAM.CREATE.theirs", json!({"name": "theirs"}));
    let leader = spawn_leader(&system);
    let words = ["maximum number of streams reached", "needs 15 streams, which makes 16", "allows 10", "max_streams"];
    words.iter().for_each(|words| leader.await_log(words));
    let run = system.spawn(&["run", "worker", "--input", "1"]);
    let run_with_id = system.spawn(&["run", "worker", "--input", "1", "--id", "mine"]);
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &words);
    for command in [run, run_with_id] {
        assert_has(&command.finish().expect(1).stderr, &words);
    }

    change_account(&mut system, "max_streams: 16");
    let (_leader, _worker) = (leader.ready(), system.agent("worker"));
    completed(system.run("worker", json!({})));
    system.muster(&["check", "--live"]).expect(0);
}

#[test]
fn too_few_consumers_are_named_at_the_start_and_for_a_later_lane() {
    let mut system = in_account("max_consumers: 3", WORKER);
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &["needs 11 consumers", "allows 3"]);
    let leader = spawn_leader(&system);
    leader.await_log("needs 11 consumers");
    let waiting = system.spawn(&["run", "worker", "--input", "1"]);
    waiting.await_log("maximum consumers limit reached");
    let checked = system.muster(&["check", "--live"]).expect(1);
    assert_has(&checked.stdout, &["maximum consumers limit reached", "needs 11 consumers", "max_consumers"]);

    change_account(&mut system, "max_consumers: 11");
    let (leader, _worker) = (leader.ready(), system.agent("worker"));
    assert_eq!(waiting.finish().expect(0).stdout, "1\n");

    let urgent = system.spawn(&["run", "worker", "--input", "2", "--priority", "high"]);
    leader.await_unready("needs 12 consumers");
    urgent.await_log("needs 12 consumers");
    change_account(&mut system, "max_consumers: 20");
    assert_eq!(urgent.finish().expect(0).stdout, "2\n");
    eventually("the leader is ready again", || (leader.probe("/readyz").0 == 200).then_some(()));
}

#[test]
fn a_local_system_gives_its_brokers_words_too() {
    let system = System::empty();
    system.write_manifest("broker.storage = '100000000GiB'\nagents.echo.exec = ['cat']");
    let words = ["insufficient storage resources", "`broker.storage`"];
    assert_has(&system.muster(&["run", "echo", "--input", "1"]).expect(1).stderr, &words);
    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    words.iter().for_each(|words| dev.await_log(words));
    dev.stop();
}
