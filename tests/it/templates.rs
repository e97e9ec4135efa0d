//! Templates that would fill the memory or the stack, in a leader and a command that each have 512 MiB.

use serde_json::{Value, json};

use crate::support::{Process, System, assert_has, completed};

const DEEP: &str =
    "{% set ns = namespace(x=1) %}{% for i in range(99999) %}{% set ns.x = [ns.x] %}{% endfor %}{{ ns.x }}";
const DOUBLED: &str =
    "{% set ns = namespace(x=input.doc) %}{% for i in range(40) %}{% set ns.x = ns.x ~ ns.x %}{% endfor %}";
const CAPTURED: &str = "{% set text %}{% for i in range(input.n) %}{{ input.doc }}{% endfor %}{% endset %}";

/// A key of a step, its template, and the limit that stops it.
const CASES: [(&str, &str, &str); 9] = [
    ("for_each", "[input.doc] * input.n", "limits.payload"),
    ("for_each", "[0] * input.n * input.n", "limits.items"),
    ("input", DEEP, "limits.depth"),
    ("input", "{% for i in range(input.n) %}{{ input.doc }}{% endfor %}", "limits.payload"),
    ("input", "{{ [{'a': 1}] * input.n * 400 }}", "limits.memory"),
    ("input", DOUBLED, "limits.memory"),
    ("input", CAPTURED, "limits.memory"),
    ("when", "range(input.n) | join(input.doc)", "limits.memory"),
    ("when", "([input.doc] * input.n) | map('safe') | length", "limits.memory"),
];

fn capped(system: &System, program: &str, args: &[&str]) -> Process {
    Process::spawn(program, system.capped(program, 512).args(args))
}

/// Workflow `caseN` has the template in the step after `before`, if there is one.
fn system(before: &str) -> System {
    let workflows = CASES.iter().enumerate().map(|(number, (key, template, _))| {
        let step = format!("{{ id = 'big', agent = 'worker', {key} = {} }}", json!(template));
        format!("workflows.case{number}.steps = [{before}{step}]\n")
    });
    let system = System::new(&format!("agents.worker.binary = 'test-agent'\n{}", workflows.collect::<String>()));
    system.write("input.json", json!({"doc": "x".repeat(1_000_000), "n": 5000}).to_string());
    system
}

#[test]
fn the_step_fails_by_name_and_the_leader_lives() {
    // The command tries only the first step, so the template is left to the leader.
    let system = system("{ id = 'first', agent = 'worker', input = 1 }, ");
    let mut leader = capped(&system, "muster-leader", &[]).ready();
    let _worker = system.agent("worker");
    for (number, (_, template, limit)) in CASES.iter().enumerate() {
        let report: Value =
            system.muster(&["run", &format!("case{number}"), "--input", "@input.json", "--json"]).json();
        assert_eq!(report["status"], "failed", "{template}");
        assert_eq!(report["errors"][0]["code"], "limit", "{template}: {}", report["errors"]);
        assert_has(report["errors"][0]["message"].as_str().unwrap(), &[limit]);
    }
    assert_eq!(completed(system.run("worker", json!("alive"))), "alive");
    assert!(leader.is_running());
}

#[test]
fn the_command_refuses_the_run_by_name() {
    let system = system("");
    for (number, (_, template, limit)) in CASES.iter().enumerate() {
        let args = ["run", &format!("case{number}"), "--input", "@input.json", "--detach"];
        let output = capped(&system, "muster", &args).finish();
        assert!(output.code.is_some_and(|code| code != 0), "{template}: {output:?}");
        assert_has(&output.stderr, &[limit]);
    }
}
