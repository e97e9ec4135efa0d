//! What operators do to a running system, and what a backlog does to it.

mod cost;
mod deploys;
mod fairness;
mod keys;
mod limits;
mod memory;
mod priority;
pub mod store;

use serde_json::Value;

use crate::support::System;

const SYSTEM: &str = r#"
agents.worker.binary = "test-agent"
agents.other.binary = "test-agent"
workflows.signed.steps = [{ id = "a", agent = "worker", approve = "before" }]
workflows.children.steps = [{ id = "each", agent = "signed", for_each = "input", max_parallel = 100 }]
workflows.twice.steps = [{ id = "a", agent = "worker" }, { id = "b", agent = "other" }]
workflows.outer.steps = [{ id = "o", agent = "twice" }]
"#;

/// With these settings before the agents and workflows.
fn system(settings: &str) -> System {
    System::new(&format!("{settings}\n{SYSTEM}"))
}

/// Queues runs in this order, and returns their ids.
pub fn submit_all(system: &System, target: &str, inputs: impl IntoIterator<Item = Value>) -> Vec<String> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client =
            muster::Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()).await.unwrap();
        let mut runs = Vec::new();
        for input in inputs {
            runs.push(client.submit(muster::Request::new(target, input)).await.unwrap().run_id().to_owned());
        }
        runs
    })
}

/// The most tasks that the replicas of a `test-agent` have had going at once.
pub fn most_at_once(system: &System, agent: &str) -> usize {
    let times = |event| system.ran(agent, event).iter().map(|line| line["at"].as_f64().unwrap()).collect::<Vec<_>>();
    let (starts, ends) = (times("start"), times("end"));
    let before = |times: &[f64], at: f64| times.iter().filter(|time| **time <= at).count();
    starts.iter().map(|at| before(&starts, *at) - before(&ends, *at)).max().unwrap_or(0)
}
