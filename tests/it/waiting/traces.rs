//! The spans of the steps that wait.

use serde_json::json;

use super::{await_entries, ended, signal, system};
use crate::support::{completed, eventually};
use crate::traces::collect;

#[test]
fn each_step_that_waits_is_a_span_of_its_run_for_as_long_as_it_waited() {
    let mut system = system(
        "workflows.flow.steps = [
          { id = 'nap', sleep = '1s' },
          { id = 'paid', wait_for = 'paid' },
          { id = 'pick', ask = 'Which?' },
        ]",
    );
    let spans = collect(&mut system);
    let _leader = system.leader();
    let run = system.submit("flow", json!({}));
    signal(&system, &run, "paid", json!(1)).expect(0);
    await_entries(&system, &run, "waiting", 1);
    system.muster(&["runs", "answer", &run, "this"]).expect(0);
    let report = ended(&system, &run);

    let find = |name: &str| {
        let named = || spans.lock().unwrap().values().map(|(_, span)| span.clone()).find(|span| span.name == name);
        eventually(&format!("the span `{name}` has come"), named)
    };
    let root = find("invoke_workflow flow");
    let [nap, paid, pick] = ["sleep nap", "wait_for paid", "ask pick"].map(find);
    for span in [&nap, &paid, &pick] {
        assert_eq!(span.parent_span_id, root.span_id);
        assert_eq!(report["trace_id"], hex::encode(&span.trace_id));
    }
    assert!(nap.end_time_unix_nano - nap.start_time_unix_nano >= 1_000_000_000);
    completed(report);
}
