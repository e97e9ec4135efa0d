//! `muster check --live` against runs that wait.

use serde_json::json;

use super::{await_entries, ended, signal, system};
use crate::support::peer::Peer;
use crate::support::{assert_has, completed};

#[test]
fn the_live_check_keeps_what_a_run_that_only_waits_for_a_signal_has_yet_to_use() {
    let system = system(
        "agents.refund.exec = ['cat']
        agents.ship.exec = ['cat']
        workflows.flow.steps = [
          { id = 'pay', agent = 'echo', undo = 'refund' },
          { id = 'paid', wait_for = 'paid' },
          { id = 'pick', wait_for = 'pick', produces = 'choice@1' },
          { id = 'ship', agent = 'ship' },
        ]",
    );
    let (_replicas, peer) = (system.start(&["echo", "ship"]), Peer::new(&system));
    let run = system.submit("flow", json!({}));
    await_entries(&system, &run, "suspended", 1);
    peer.await_stored("inbox.>", 0);
    system.muster(&["check", "--live"]).expect(0);

    system.write_manifest("agents.other.exec = ['cat']");
    std::fs::remove_dir_all(system.path("contracts")).unwrap();
    std::fs::remove_file(system.path("contracts.lock")).unwrap();
    let findings = system.muster(&["check", "--live"]).expect(1).stdout;
    assert_has(&findings, &["no longer has `refund`", "no longer has `ship`", "no longer has `choice@1`", &run]);
    assert!(!findings.contains("`echo`"), "{findings}");

    signal(&system, &run, "paid", json!({})).expect(0);
    signal(&system, &run, "pick", json!({"item": 1})).expect(0);
    completed(ended(&system, &run));
    system.muster(&["check", "--live"]).expect(0);
}

#[test]
fn the_live_check_warns_of_a_dropped_target_that_a_suspended_handler_could_call() {
    let caller = "agents.caller = { worker = ['python3', 'caller.py'], calls = ['echo'] }";
    let mut system = system(caller);
    let code = "import muster\n@muster.agent\ndef caller(task):\n    return task.wait_for('go')\ncaller.serve()";
    system.write("caller.py", code);
    system.env.push(("PYTHONPATH".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python").into()));
    let _replicas = system.start(&["caller"]);
    let run = system.submit("caller", json!({}));
    await_entries(&system, &run, "suspended", 1);

    system.write_manifest(&caller.replace("'echo'", ""));
    let findings = system.muster(&["check", "--live"]).expect(0).stdout;
    assert_has(&findings, &["warning: echo", "a suspended handler could call", &run]);
    system.write_manifest("agents.other.exec = ['cat']");
    assert_has(&system.muster(&["check", "--live"]).expect(1).stdout, &["no longer has `caller`"]);
}
