//! A system whose processes connect to a leaf node, and whose streams are in the hub's JetStream domain.

use std::process::Command;

use serde_json::json;

use super::{assert_no_violation, key_of, replica};
use crate::support::{NATS_SERVER, Process, System, assert_has, completed, eventually};

const MANIFEST: &str = "
agents.work = { binary = 'test-agent', calls = ['work'] }
workflows.asked.steps = [{ id = 'work', agent = 'work', approve = 'before' }]
";

fn address_of(server: &Process, kind: &str) -> String {
    let log = server.log();
    log.split(&format!("{kind} connections on ")).nth(1).unwrap().split_whitespace().next().unwrap().to_owned()
}

/// Returns the system, whose broker is the leaf node, and the hub. Both have the generated users. The leaf node has a
/// JetStream of its own, which must stay unused.
fn behind_a_leaf_node() -> (System, Process) {
    let mut system = System::empty();
    system.write_manifest(MANIFEST);
    system.muster(&["deploy", "nats"]).expect(0);
    let write_server = |name: &str, leafnodes: &str| {
        let jetstream = format!("jetstream {{ store_dir: {name}, domain: {name} }}");
        let text = format!("server_name: {name}\n{jetstream}\nleafnodes {{ {leafnodes} }}\ninclude users.conf\n");
        system.write(&format!("deploy/nats/{name}.conf"), text);
    };
    write_server("hub", "listen: '127.0.0.1:-1', authorization { user: edge, password: secret, account: MUSTER }");
    let mut command = Command::new(&*NATS_SERVER);
    command.args(["-a", "127.0.0.1", "-p", "-1", "-c", "deploy/nats/hub.conf"]).current_dir(system.path(""));
    let hub = Process::spawn("hub", &mut command);
    hub.await_log("Server is ready");
    let url = format!("nats://edge:secret@{}", address_of(&hub, "leafnode"));
    write_server("edge", &format!("remotes: [{{ url: '{url}', account: MUSTER }}]"));
    system.start_broker_with(&["--config", "deploy/nats/edge.conf"]);
    system.env.extend([("NATS_NKEY".into(), key_of("operator")), ("NATS_JS_DOMAIN".into(), "hub".into())]);
    (system, hub)
}

#[test]
fn the_generated_users_work_through_a_leaf_node_and_at_the_hub() {
    let (mut system, hub) = behind_a_leaf_node();
    let [leader, worker] = ["leader", "work"].map(|name| replica(&system, name));
    let large = json!({"text": "x".repeat(50_000)});
    let script = json!([{"emit": "hello"}, {"call": "inner", "target": "work", "input": large}]);
    assert_eq!(completed(system.run("work", json!({"script": script})))[1], large);
    let asked = system.run("asked", json!({}));
    let asked = asked["run_id"].as_str().unwrap();
    system.muster(&["runs", "approve", asked]).expect(0);
    eventually("it is approved", || (system.show(asked)["status"] == "complete").then_some(()));

    let started = system.ran("work", "start").len();
    let held = system.submit("work", json!({"wait_for": "go"}));
    system.await_starts("work", started + 1);
    drop((leader, worker));
    let _leader = replica(&system, "leader");
    let leaf = system.url.replace(format!("nats://{}", address_of(&hub, "client")));
    let _worker_at_the_hub = replica(&system, "work");
    system.url = leaf;
    system.await_starts("work", started + 2);
    system.write("go", "");
    completed(system.watch(&held));
    system.muster(&["check", "--live"]).expect(0);
    eventually("every message is acknowledged", || {
        let agents = system.muster(&["agents", "--json"]).expect(0).stdout;
        (!agents.contains("runs-0") && !agents.contains("\"any\"")).then_some(())
    });

    assert!(system.path("hub/jetstream/MUSTER/streams/muster_test_log").exists());
    assert!(!system.path("edge/jetstream/MUSTER/streams/muster_test_log").exists());
    assert_no_violation(&system);
    assert!(!hub.log().contains("Violation"), "{}", hub.log());
}

#[test]
fn a_wrong_domain_is_named() {
    let (mut system, _hub) = behind_a_leaf_node();
    system.env.push(("NATS_JS_DOMAIN".into(), "hut".into()));
    let words = ["no JetStream in the domain `hut`", "NATS_JS_DOMAIN"];
    let run = system.spawn(&["run", "work", "--input", "1"]);
    assert_has(&system.muster(&["runs", "list"]).expect(1).stderr, &words);
    Process::spawn("leader", system.command("muster-leader").env("NATS_NKEY", key_of("leader"))).await_log(words[0]);
    assert_has(&run.finish().expect(1).stderr, &words);

    system.env.push(("NATS_JS_DOMAIN".into(), "hub.>".into()));
    assert_has(&system.muster(&["runs", "list"]).expect(2).stderr, &["not the name of a domain"]);
}

#[test]
fn with_a_wrong_domain_a_command_submits_nothing_and_an_agent_reports_its_problem() {
    let (mut system, _hub) = behind_a_leaf_node();
    let _leader = replica(&system, "leader");
    system.env.push(("NATS_JS_DOMAIN".into(), "hut".into()));
    let _agent =
        Process::spawn("work", system.command("test-agent").env("AGENT", "work").env("NATS_NKEY", key_of("work")));
    let words = "no JetStream in the domain `hut`";
    assert_has(&system.muster(&["run", "work", "--input", "1"]).expect(1).stderr, &[words]);

    system.env.pop();
    assert_eq!(system.muster(&["runs", "list", "--json"]).expect(0).json()["runs"], json!([]));
    eventually("the problem is listed", || system.muster(&["agents"]).stderr.contains(words).then_some(()));
}

#[test]
fn a_local_broker_has_no_domain() {
    let mut system = System::empty();
    system.write_manifest("agents.echo.exec = ['cat']");
    system.env.push(("NATS_JS_DOMAIN".into(), "hub".into()));
    assert_eq!(completed(system.run("echo", json!(1))), 1);
}
