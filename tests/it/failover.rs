//! Processes die, pause and lose the broker, and no work is lost or repeated.

use serde_json::json;

use crate::support::System;

const PIPELINE: &str = r#"
agents.first.binary = "test-agent"
agents.second = { binary = "test-agent", config = { wait_for = "go" } }
workflows.flow.steps = [{ id = "a", agent = "first" }, { id = "b", agent = "second" }, { id = "c", agent = "first" }]
"#;

#[test]
fn a_killed_leader_is_replaced_and_no_step_runs_again() {
    let system = System::new(PIPELINE);
    let leader = system.leader();
    let _agents = [system.agent("first"), system.agent("second")];
    let run = system.submit("flow", json!({"n": 1}));
    system.await_starts("second", 1);

    drop(leader);
    let _leader = system.leader();
    system.write("go", "");

    let report = system.watch(&run);
    assert_eq!((&report["status"], &report["output"]), (&json!("complete"), &json!({"n": 1})));
    assert_eq!((system.ran("first", "start").len(), system.ran("second", "start").len()), (2, 1));
}
