//! `muster replay`.

mod code;
mod faults;
mod models;
mod tickets;
mod workflows;

use serde_json::Value;

use crate::support::System;

const SDK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python");

/// Runs `muster replay --json` with these words, and expects an exit code.
#[track_caller]
fn replay(system: &System, words: &str, code: i32) -> Value {
    let args: Vec<&str> = ["replay", "--json"].into_iter().chain(words.split(' ')).collect();
    system.muster(&args).expect(code).json()
}

/// The case of the recorded run with this id.
#[track_caller]
fn case_of<'a>(replayed: &'a Value, run: &str) -> &'a Value {
    let found = replayed["cases"].as_array().unwrap().iter().find(|case| case["before"]["run_id"] == run);
    found.unwrap_or_else(|| panic!("no case for {run} in {replayed:#}"))
}

/// Makes a run with an id, and returns its report once it has ended or waits for a person.
fn record(system: &System, target: &str, id: &str, input: Value, more: &[&str]) -> Value {
    system.muster(&[&["run", target, "--id", id, "--input", &input.to_string(), "--json"], more].concat()).json()
}

/// The ids of the runs that a list shows, in the order of the alphabet.
fn listed(system: &System, filter: &[&str]) -> Vec<String> {
    let page = system.muster(&[&["runs", "list", "--json"], filter].concat()).expect(0).json();
    let runs = page["runs"].as_array().unwrap().iter();
    let mut ids: Vec<String> = runs.map(|run| run["run_id"].as_str().unwrap().to_owned()).collect();
    ids.sort();
    ids
}

/// A project with one file of Python workers, which is called with the agent's name.
fn with_workers(manifest: &str, workers: &str, files: &[(&str, &str)]) -> System {
    let source =
        format!("import os, sys, time\nimport muster\n{workers}\nmuster.agent(globals()[sys.argv[1]]).serve()\n");
    let mut system = System::with_files(manifest, &[files, &[("workers.py", source.as_str())]].concat());
    system.env.push(("PYTHONPATH".into(), SDK.into()));
    system
}

/// Manifest lines for workers of [`with_workers`].
fn workers(names: &[&str]) -> String {
    names.iter().map(|name| format!("agents.{name}.worker = ['python3', 'workers.py', '{name}']\n")).collect()
}
