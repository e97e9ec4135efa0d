//! A handler's docstring as the description of its agent.

use serde_json::{Value, json};

use super::logs::with_sdk;
use crate::support::api::Api;
use crate::support::model::{Asked, ScriptedModel, call, text};
use crate::support::{System, completed, each, eventually};

const AGENTS: &str = r#"
agents.orders.worker = ["python3", "orders.py"]
agents.titled = { worker = ["python3", "orders.py"], description = "From the manifest" }
agents.clerk = { model = "m", instructions = "Help.", calls = ["orders", "titled"] }
teams.desk = { model = "m", mode = "coordinate", members = ["orders", "titled"], approve.orders = true }
"#;

fn orders(docstring: &str) -> String {
    format!("import muster\n@muster.agent\ndef orders(task):\n    '''{docstring}'''\n    return 1\norders.serve()\n")
}

/// The model calls `orders` once, and then answers.
fn shop(docstring: &str) -> (System, ScriptedModel) {
    let model = ScriptedModel::new(|asked, _| match asked.turn() {
        0 => call("orders", json!({"task": "Find it"})),
        _ => text("Found"),
    });
    let system = with_sdk(&format!("{AGENTS}{}", model.tables(&["m"])), &[("orders.py", &orders(docstring))]);
    (system, model)
}

fn descriptions(asked: &Asked) -> Value {
    each(&asked.body["tools"], "/function/description")
}

#[test]
fn a_docstring_describes_an_agent_unless_the_manifest_does_and_a_run_keeps_the_first() {
    let (system, model) = shop("Finds orders.\n\n    Give it a number.\n    ");
    let first = json!(["Finds orders.\n\nGive it a number.", "From the manifest"]);
    let (_processes, old) = (system.start(&["titled"]), system.agent("orders"));
    let api = Api::serve(&system);
    let described = |listed: &Value| -> Value {
        let find = |name: &str| listed.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap();
        json!(["orders", "titled"].map(|name| &find(name)["description"]))
    };
    assert_eq!(described(&api.get("targets").expect(200)["targets"]), first);
    assert_eq!(described(&system.muster(&["agents", "--json"]).json()["agents"]), first);

    let waiting = system.run("desk", json!("Where is it?"));
    old.stop().expect(0);
    system.write("orders.py", orders(&"é".repeat(100_000)));
    let _new = system.agent("orders");
    let run = waiting["run_id"].as_str().unwrap();
    system.muster(&["runs", "approve", run]).expect(0);
    completed(system.watch(run));
    system.run("desk", json!("And now?"));

    let second = json!([format!("{}…", "é".repeat(1000)), "From the manifest"]);
    assert_eq!(model.asked("m").iter().map(descriptions).collect::<Vec<_>>(), [first.clone(), first, second]);
}

#[test]
fn the_first_prompt_of_a_system_waits_for_a_worker_that_is_still_starting() {
    let (system, model) = shop("Finds orders.");
    let _processes = system.start(&["clerk", "titled"]);
    let runs = ["desk", "clerk"].map(|target| system.submit(target, json!("Where is it?")));
    eventually("the model agent has its task", || {
        (system.show(&runs[1])["steps"][0]["status"] == "running").then_some(())
    });
    let _late = system.agent("orders");
    assert_eq!(runs.map(|run| system.watch(&run)["status"].take()), ["waiting", "complete"]);
    let seen: Vec<Value> = model.asked("m").iter().map(descriptions).collect();
    assert_eq!(seen, vec![json!(["Finds orders.", "From the manifest"]); 3]);
}
