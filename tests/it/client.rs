//! The Rust API for starting and following runs.

use muster::{Client, Request, RunStatus, Update};
use serde_json::json;

use crate::support::peer::Peer;
use crate::support::{System, each, eventually};

fn connect(system: &System) -> (tokio::runtime::Runtime, Client) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()));
    (runtime, client.unwrap())
}

#[test]
fn run_gives_the_report_and_lists_a_run_that_no_leader_takes() {
    let system = System::new("agents.echo.binary = 'test-agent'");
    let mut processes = system.start(&["echo"]);
    let (runtime, client) = connect(&system);
    let report = runtime.block_on(client.run(Request::new("echo", "now"))).unwrap();
    assert_eq!((report.status, report.output), (RunStatus::Complete, json!("now")));

    processes.remove(0).stop().expect(0);
    let later = runtime.spawn(async move { client.run(Request::new("echo", "later")).await });
    eventually("it is listed", || {
        let listed = system.muster(&["runs", "list", "--json"]).expect(0).json();
        (each(&listed["runs"], "/status") == json!(["pending", "complete"])).then_some(())
    });
    let _leader = system.leader();
    assert_eq!(runtime.block_on(later).unwrap().unwrap().output, "later");
}

#[test]
fn an_announcement_with_a_false_sequence_does_not_lead_a_watcher_astray() {
    let system = System::new("agents.echo.binary = 'test-agent'");
    let _processes = system.start(&["echo"]);
    let (runtime, client) = connect(&system);
    let mut watch = runtime.block_on(client.submit(Request::new("echo", json!({"wait_for": "go"})))).unwrap();
    let (run, peer) = (watch.run_id().to_owned(), Peer::new(&system));
    let stranger = runtime.block_on(async_nats::connect(system.url.as_ref().unwrap())).unwrap();
    peer.await_events(&run, "acked", 1);
    let entries = peer.stored(&format!("log.{run}.{run}"));
    runtime.block_on(async {
        while !matches!(watch.next().await.unwrap(), Update::Step(step) if step.status == "running") {}
        let leader = crate::support::peer::Identity::of(&system, "leader");
        // A superseded leader signs such an entry, which the broker refuses and any subscriber can copy.
        let unstored = json!({"format": 1, "previous": entries.last().unwrap().sequence, "events": []});
        let mut headers = async_nats::HeaderMap::new();
        headers.insert("Nats-Sequence", "1000000");
        let payload = leader.seal("log", &format!("log.{run}.{run}"), &unstored);
        stranger.publish_with_headers(format!("muster.test.watch.{run}.{run}"), headers, payload.into()).await.unwrap();
        stranger.flush().await.unwrap();
    });
    system.write("go", "");
    let finished =
        runtime.block_on(async { tokio::time::timeout(std::time::Duration::from_secs(90), watch.finish()).await });
    assert_eq!(finished.unwrap().unwrap().status, RunStatus::Complete);
}
