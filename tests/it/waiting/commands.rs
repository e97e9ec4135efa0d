//! What the commands say about a run that waits, and how they work on a system that stops when they exit.

use serde_json::json;

use super::undo::REFUND;
use super::{signal, system};
use crate::support::{System, assert_has};

#[test]
fn a_watcher_is_told_what_the_run_waits_for_and_how_to_end_that() {
    let system = system(
        "workflows.inner.steps = [{ id = 'paid', wait_for = '{{ input }}' }]
        workflows.flow.steps = [{ id = 'nap', sleep = '1d' }, { id = 'inner', agent = 'inner' }]",
    );
    let _leader = system.leader();
    let watcher = system.spawn(&["run", "flow", "it's paid", "--id", "r"]);
    watcher.await_log("muster runs wake r");
    assert_has(&system.muster(&["runs", "show", "r"]).expect(0).stdout, &["(sleep)", "suspended", "nap: sleeps until"]);
    system.muster(&["runs", "wake", "r"]).expect(0);
    watcher.await_log(r"muster runs signal r 'it'\''s paid'");
    let impatient = system.muster(&["runs", "watch", "r", "--wait", "100ms"]).expect(3);
    assert_has(&impatient.stderr, &["inner/paid: waits for the signal `it's paid`"]);
    signal(&system, "r", "it's paid", json!("thanks")).expect(0);
    assert_eq!(watcher.finish().expect(0).stdout, "thanks\n");
}

#[test]
fn the_progress_of_many_operations_is_counted_on_one_line() {
    let mut system = system("agents.napper.worker = ['python3', 'napper.py']");
    let naps = "await asyncio.gather(*(task.sleep(f'nap-{n}', '1ms') for n in range(300)))";
    system.write(
        "napper.py",
        format!("import asyncio, muster\n@muster.agent\nasync def napper(task):\n    {naps}\nnapper.serve()"),
    );
    system.env.push(("PYTHONPATH".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python").into()));
    let _replicas = system.start(&["napper"]);
    let progress = system.muster(&["run", "napper", "--id", "r"]).expect(0).stderr;
    assert!(progress.contains("280 of 280") && progress.lines().count() < 150, "{progress}");
    assert_has(&system.muster(&["runs", "show", "r"]).expect(0).stdout, &["OPERATION", "nap-299"]);
}

#[test]
fn a_question_cannot_send_commands_to_the_terminal() {
    let system = system("workflows.flow.steps = [{ id = 'ask', ask = 'Is {{ input }} right?' }]");
    let _leader = system.leader();
    let asked = system.muster(&["run", "flow", "\u{1b}[2J", "--id", "r"]).expect(3).stderr;
    let [listed, shown] = [&["escalations", "list"][..], &["runs", "show", "r"]].map(|args| system.muster(args).stdout);
    for text in [asked, listed, shown] {
        assert!(text.contains("[2J right?") && !text.contains('\u{1b}'), "{text}");
    }
}

#[test]
fn a_transient_system_goes_on_as_far_as_each_command_lets_it_and_undoes_on_a_cancel() {
    let system = System::empty();
    system.write("refund.sh", REFUND);
    system.write_manifest(
        "agents.pay.exec = ['cat']
        agents.refund.exec = ['sh', 'refund.sh']
        workflows.flow.steps = [
          { id = 'ask', ask = 'How much?' },
          { id = 'nap', sleep = '1d' },
          { id = 'pay', agent = 'pay', undo = 'refund' },
          { id = 'paid', wait_for = 'paid' },
          { id = 'sent', wait_for = 'sent' },
        ]",
    );
    system.muster(&["run", "flow", "--id", "r"]).expect(3);
    assert_has(&system.muster(&["runs", "answer", "r", "--input", "5"]).expect(3).stderr, &["muster runs wake r"]);
    assert_has(&system.muster(&["runs", "wake", "r"]).expect(3).stderr, &["muster runs signal r paid"]);
    assert_has(&system.muster(&["runs", "signal", "r", "paid"]).expect(3).stderr, &["muster runs signal r sent"]);
    assert_has(&system.muster(&["runs", "cancel", "r"]).expect(0).stderr, &["run r is cancelled"]);
    assert_eq!(system.read("undone.jsonl").trim(), r#"{"input":5,"output":5}"#);
}
