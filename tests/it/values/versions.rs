//! A retry does the work of a changed agent again, and no other.

use serde_json::{Value, json};

use crate::support::model::{ScriptedModel, text};
use crate::support::{Process, System, assert_has, completed, each};

fn retry(system: &System, earlier: &Value) -> Value {
    system.muster(&["runs", "retry", earlier["run_id"].as_str().unwrap(), "--json"]).expect(0).json()
}

/// The steps that were not reused.
fn ran(report: &Value) -> Vec<&str> {
    let results = report["results"].as_array().unwrap().iter();
    results.filter(|result| result["attempt"] != 0).map(|result| result["step"].as_str().unwrap()).collect()
}

#[test]
fn a_model_agent_with_new_instructions_runs_again() {
    let model = ScriptedModel::new(|asked, _| text(asked.said_by("system").contains("French")));
    let manifest = |instructions: &str, timeout: &str| {
        format!(
            "agents.first.exec = ['cat']
            agents.writer = {{ model = 'm', instructions = '{instructions}', timeout = '{timeout}' }}
            workflows.w.steps = [{{ id = 'first', agent = 'first' }}, {{ id = 'write', agent = 'writer' }}]\n{}",
            model.tables(&["m"])
        )
    };
    // A local system, whose programs start with each command.
    let system = System::empty();
    system.write_manifest(&manifest("In English.", "1m"));
    let first = system.run("w", json!("hello"));
    assert!(first["results"][1]["metadata"]["agent_version"].as_str().unwrap().starts_with("sha256:"));

    system.write_manifest(&manifest("In English.", "2m"));
    let second = retry(&system, &first);
    assert_eq!((ran(&second), &second["output"]), (vec![], &json!("false")));

    system.write_manifest(&manifest("In French.", "2m"));
    let third = retry(&system, &second);
    assert_eq!((ran(&third), &third["output"]), (vec!["write"], &json!("true")));
    assert_has(&third["decisions"].to_string(), &["`writer` has changed"]);
}

#[test]
fn a_local_retry_waits_for_the_version_that_a_slow_worker_gives() {
    let script = r#"
        sleep 1
        echo "{\"type\": \"ready\", \"protocol\": 1, \"version\": \"$(cat version)\"}"
        while read -r line; do
          id=$(printf '%s\n' "$line" | sed -n 's/^{"type":"task","id":\([0-9]*\),.*/\1/p')
          echo "{\"type\": \"result\", \"id\": $id, \"output\": $(cat version)}"
        done"#;
    let system = System::empty();
    system.write("worker.sh", script);
    system.write("version", "1");
    system.write_manifest("agents.w.worker = ['sh', 'worker.sh']");
    let first = system.run("w", json!(null));
    assert_eq!(each(&first["results"], "/metadata/agent_version"), json!(["1"]));
    system.write("version", "2");
    assert_eq!(completed(retry(&system, &first)), 2);
}

fn deploy(system: &System, name: &str, version: &str) -> Process {
    Process::spawn(name, system.command("test-agent").env("AGENT", name).env("AGENT_VERSION", version)).ready()
}

#[test]
fn inside_a_nested_run_only_the_changed_agent_runs_again() {
    let system = System::new(
        "agents.pay.binary = 'test-agent'
        agents.tell.binary = 'test-agent'
        workflows.order.steps = [{ id = 'pay', agent = 'pay' }, { id = 'tell', agent = 'tell' }]
        workflows.shop.steps = [{ id = 'order', agent = 'order' }]
        workflows.all.steps = [{ id = 'each', agent = 'shop', for_each = 'input' }]",
    );
    let (_leader, _pay, old) = (system.leader(), deploy(&system, "pay", "1"), deploy(&system, "tell", "1"));
    let counts = || ["pay", "tell"].map(|agent| system.ran(agent, "end").len());
    let unchanged = retry(&system, &system.run("all", json!([1, 2])));
    assert_eq!((ran(&unchanged), counts()), (vec![], [2, 2]));

    // It is killed, so its last heartbeat still counts as alive.
    drop(old);
    let new = deploy(&system, "tell", "2");
    let changed = retry(&system, &unchanged);
    assert_eq!((&changed["output"], counts()), (&json!([1, 2]), [2, 4]));
    assert_eq!((ran(&retry(&system, &changed)), counts()), (vec![], [2, 4]));

    new.stop();
    let report = crate::support::eventually("the killed replica counts as dead", || {
        let agents = system.muster(&["agents", "--json"]).stdout;
        agents.contains("\"dead\"").then(|| retry(&system, &changed))
    });
    assert_has(&report["decisions"].to_string(), &["no live replica of `tell`"]);
    assert_eq!(counts(), [2, 4]);
}

#[test]
fn a_changed_contract_or_nested_workflow_counts_and_a_given_version_overrides() {
    let manifest = |agent: &str, output: &str| {
        format!(
            "agents.a = {{ exec = ['sh', '-c', 'echo >>ran; cat'], {agent} }}
            workflows.inner = {{ steps = [{{ id = 'a', agent = 'a' }}], output = '{output}' }}
            workflows.outer.steps = [{{ id = 'inner', agent = 'inner' }}]"
        )
    };
    let system = System::empty();
    system.write("contracts/n/1.0.0.json", r#"{"type": "integer"}"#);
    system.write_manifest(&manifest("", "old"));
    let mut report = system.run("outer", json!(1));
    for (agent, output, runs) in [
        ("", "new", 1),
        ("produces = 'n@1'", "new", 2),
        ("produces = 'n@1', version = 'one'", "new", 3),
        ("version = 'one'", "new", 3),
    ] {
        system.write_manifest(&manifest(agent, output));
        report = retry(&system, &report);
        assert_eq!((&report["output"], system.read("ran").len()), (&json!(output), runs), "{agent}");
    }
}
