//! What a replay says of the rest of a recorded workflow, and what it gives a task of it.

use serde_json::{Value, json};

use super::{case_of, record, replay, with_workers, workers};
use crate::support::{assert_has, completed, each};

const NUMBER: &str =
    r#"{"type": "object", "required": ["n"], "properties": {"n": {"type": "integer", "maximum": 99}}}"#;

const WORKERS: &str = r#"
def old(task):
    return {"n": task.input["n"]}

def new(task):
    n = task.input.get("next", task.input["n"])
    return muster.Reply({"n": n}, confidence=task.input.get("sure", 1))

def context(task):
    return {"size": len(task.request["padding"]), "steps": list(task.steps), "revision": task.revision}
"#;

const MANIFEST: &str = r#"
agents.echo.binary = "test-agent"
agents.strict = { binary = "test-agent", accepts = "number@1" }
agents.checked = { worker = ["python3", "workers.py", "new"], produces = "number@1" }
workflows.outer.steps = [{ id = "inner", agent = "flow" }]
workflows.flow.produces = "number@1"
workflows.flow.output = { n = "{{ steps.make.output.n * 2 }}" }
workflows.flow.steps = [
  { id = "make", agent = "old", gate = { retry_below = 0.2, caveat_below = 0.6 }, approve = "after", approve_when = "output.n == 7" },
  { id = "big", agent = "strict", when = "steps.make.output.n > 10", input = { n = "{{ steps.make.output.n + 60 }}" } },
]
workflows.list.steps = [
  { id = "each", agent = "old", for_each = "input" },
  { id = "use", agent = "strict", for_each = "steps.each.output", when = "item.n > 1" },
]
workflows.revised.steps = [
  { id = "first", agent = "echo", input = {} },
  { id = "look", agent = "context", input = {}, revise = { while = "revision.round == 0", max = 1 } },
]
"#;

#[test]
fn gates_conditions_and_consumers_are_tried_with_the_new_output() {
    let names = ["old", "new", "context"];
    let files = [("contracts/number/1.0.0.json", NUMBER)];
    let system = with_workers(&format!("{}{MANIFEST}", workers(&names)), WORKERS, &files);
    let _processes = system.start(&[&names[..], &["echo", "strict", "checked"]].concat());
    for (id, input) in [
        ("same", json!({"n": 1})),
        ("doubt", json!({"n": 1, "sure": 0.1})),
        ("held", json!({"n": 1, "next": 7})),
        ("begins", json!({"n": 1, "next": 45})),
        ("output", json!({"n": 20, "next": 500})),
    ] {
        completed(record(&system, "outer", id, input, &["--label", &format!("case={id}")]));
    }
    completed(record(&system, "list", "list", json!([{"n": 1, "next": 2}, {"n": 5, "next": 100}, {"n": 6}]), &[]));
    let started = system.ran("strict", "start").len();

    let found = |id: &str, code: i32| {
        let case = replay(&system, &format!("old --with new --yes --label case={id}"), code)["cases"][0].take();
        let flips = case["flips"].as_array().unwrap().iter();
        let flips: Value =
            flips.map(|flip| json!([flip["step"], flip["key"], flip["before"], flip["after"]])).collect();
        (flips, each(&case["breaks"], "/consumer"))
    };
    assert_eq!(found("same", 0), (json!([]), json!([])));
    assert_eq!(found("doubt", 1), (json!([["make", "gate", "passes", "refused"]]), json!([])));
    assert_eq!(found("held", 1), (json!([["make", "approve_when", "false", "true"]]), json!([])));
    assert_eq!(found("begins", 1), (json!([["big", "when", "false", "true"]]), json!(["strict"])));
    assert_eq!(found("output", 1), (json!([]), json!(["strict", "flow"])));

    let items = replay(&system, "old --with new --yes --target list", 1)["cases"].take();
    assert_eq!(each(&items, "/item"), json!([1, 0, 2]));
    assert_eq!(each(&items, "/findings"), json!([["breaks", "changed"], ["flips", "changed"], []]));
    assert_eq!(items[0]["breaks"][0]["mismatches"][0]["path"], "$.n");
    assert_eq!((&items[1]["flips"][0]["before"], &items[1]["flips"][0]["after"]), (&json!("false"), &json!("true")));
    assert_eq!(replay(&system, "old --with new --yes --limit 2 --fail-on fixed", 0)["total"], 2);

    // An output that breaks the candidate's own contract is a failure, and is put before no person.
    let broken = replay(&system, "old --with checked --yes --label case=output", 1)["cases"][0].take();
    assert_eq!(broken["findings"], json!(["failed"]));
    assert_has(&broken["after"]["error"].to_string(), &["number@1.0.0", "$.n"]);
    assert_eq!(system.show(broken["run_id"].as_str().unwrap())["status"], "failed");
    assert_eq!(system.ran("strict", "start").len(), started);

    // Each round gets the revision that it had, and a large request is read where the recorded run has it.
    system.write("large.json", json!({"padding": "x".repeat(200_000)}).to_string());
    system.muster(&["run", "revised", "--id", "revised", "--input", "@large.json"]).expect(0);
    let replayed = replay(&system, "context --yes --fail-on changed,failed", 0);
    assert_eq!(replayed["summary"]["same"], 2);
    let run = case_of(&replayed, "revised")["run_id"].as_str().unwrap();
    let output = completed(system.show(run));
    assert_eq!((&output["size"], &output["steps"]), (&json!(200_000), &json!(["first"])));
    let removed = system.muster(&["forget", run, "--yes", "--json"]).expect(0).json()["removed"].take();
    assert_eq!((&removed["runs"], &removed["chunks"]), (&json!(1), &Value::Null));
}
