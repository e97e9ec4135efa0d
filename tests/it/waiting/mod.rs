//! Steps that sleep, wait for a signal or ask a person, and steps that are undone.

mod commands;
mod deploys;
mod questions;
mod signals;
mod sleeps;
mod traces;
mod traps;
mod undo;

use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::support::{Output, System, eventually};

const CHOICE: &str = r#"{"type": "object", "required": ["item"], "properties": {"item": {"type": "integer"}}}"#;

/// A system with the contract `choice@1`, the agent `echo`, and these definitions.
fn system(definitions: &str) -> System {
    let manifest = format!("agents.echo.binary = 'test-agent'\n{definitions}\n");
    System::with_files(&manifest, &[("contracts/choice/1.0.0.json", CHOICE)])
}

/// Waits until the list `key` of a run's report has `count` entries, and returns it.
#[track_caller]
fn await_entries(system: &System, run: &str, key: &str, count: usize) -> Value {
    eventually(&format!("{run} has {count} entries in `{key}`"), || {
        Some(system.show(run)[key].take()).filter(|entries| entries.as_array().unwrap().len() == count)
    })
}

/// The report of a run once it has ended, whatever it waits for until then.
#[track_caller]
fn ended(system: &System, run: &str) -> Value {
    eventually(&format!("{run} has ended"), || Some(system.show(run)).filter(|report| !report["finished_at"].is_null()))
}

fn signal(system: &System, run: &str, name: &str, payload: Value) -> Output {
    system.muster(&["runs", "signal", run, name, "--input", &payload.to_string()])
}

fn time(timestamp: &Value) -> SystemTime {
    humantime::parse_rfc3339(timestamp.as_str().unwrap()).unwrap()
}

async fn sleep_until(time: SystemTime) {
    tokio::time::sleep(time.duration_since(SystemTime::now()).unwrap_or(Duration::ZERO)).await;
}

/// Runs `count` trials at once, each with a client and its own number.
fn side_by_side<T>(system: &System, count: u64, trial: impl AsyncFn(&muster::Client, u64) -> T) -> Vec<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let client = muster::Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap());
        let client = client.await.unwrap();
        let trials = futures_util::future::join_all((0..count).map(|number| trial(&client, number)));
        tokio::time::timeout(Duration::from_secs(90), trials).await.expect("every trial ends")
    })
}
