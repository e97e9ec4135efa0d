//! Arbitrary JSON, by each way in and through each kind of agent. `models` has the same for model agents.

use serde_json::{Value, json};

use super::arbitrary::{Sample, samples};
use crate::support::api::Api;
use crate::support::{System, assert_has, completed, each};

const ECHO: &str = r#"
import muster

@muster.agent
def echo(task):
    kept = task.once("input", lambda: task.input if task.attempt == 1 else "lost")
    if task.attempt == 1:
        raise RuntimeError("once more")
    return muster.Reply(kept)

echo.serve()
"#;

/// A worker that takes its input, a string, for the text of its output.
const RAW_WORKER: &str = r#"
import json, sys
print('{"type": "ready", "protocol": 1}', flush=True)
for line in sys.stdin.buffer:
    task = json.loads(line)
    if task["type"] == "task":
        sys.stdout.buffer.write(('{"output": %s, "id": %d, "type": "result"}\n' % (task["input"], task["id"])).encode())
        sys.stdout.flush()
"#;

const CHAIN: &str = r#"
    agents.cat.exec = ["cat"]
    agents.python = { worker = ["python3", "echo.py"], concurrency = 64 }
    agents.keeper = { binary = "test-agent", concurrency = 64 }
    workflows.inner.steps = [{ id = "cat", agent = "cat" }]
    [workflows.chain]
    output = "{{ steps.rust.output.deep[0] }}"
    steps = [
        { id = "exec", agent = "cat", input = "{{ input }}" },
        { id = "nested", agent = "inner" },
        { id = "python", agent = "python" },
        { id = "rust", agent = "keeper", input = { deep = ["{{ steps.python.output }}"] } },
    ]"#;

fn chain() -> System {
    let mut system = System::with_files(CHAIN, &[("echo.py", ECHO)]);
    system.env.push(("PYTHONPATH".into(), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python").into()));
    system
}

/// As text, so that the order of keys, the sign of a zero and the type of a number count.
#[track_caller]
fn assert_same(output: &Value, sent: &Value, sample: &Sample) {
    assert_eq!(output.to_string(), sent.to_string(), "for {}", sample.text);
}

#[test]
fn any_json_that_is_posted_comes_back_the_same_or_is_refused_with_its_path() {
    let system = chain();
    let (_all, api) = (system.start(&["cat", "python", "keeper"]), Api::serve(&system));
    let mut accepted = Vec::new();
    for sample in samples(120) {
        let body = format!(r#"{{"target": "chain", "input": {}}}"#, sample.text);
        let answer = api.send(api.request("POST", "runs").header("content-type", "application/json").body(body));
        match &sample.expected {
            Ok(_) => accepted.push((answer.expect(202)["run_id"].as_str().unwrap().to_owned(), sample)),
            Err(path) => {
                let said = answer.expect(400)["error"]["message"].as_str().unwrap().to_owned();
                assert_has(&said, &[&format!("at $.input{},", &path[1..])]);
            }
        }
    }
    for (run, sample) in &accepted {
        assert_same(&api.await_status(run, "complete")["output"], sample.expected.as_ref().unwrap(), sample);
    }
    let listed = api.get("runs?limit=1000&target=chain").expect(200);
    assert_eq!(listed["runs"].as_array().unwrap().len(), accepted.len().min(1000));
}

#[test]
fn any_json_in_a_batch_or_an_option_comes_back_the_same_or_is_refused_with_its_path() {
    let system = chain();
    let _all = system.start(&["cat", "python", "keeper"]);
    let samples = samples(60);
    system.write("inputs.jsonl", samples.iter().map(|sample| format!("{}\n", sample.text)).collect::<String>());
    let rows = system.muster(&["batch", "chain", "inputs.jsonl", "--parallel", "60"]).json_lines();
    assert_eq!(rows.as_array().unwrap().len(), samples.len());
    for (row, sample) in rows.as_array().unwrap().iter().zip(&samples) {
        match &sample.expected {
            Ok(sent) => assert_same(&completed(row.clone()), sent, sample),
            Err(path) => {
                assert_eq!(row["status"], "invalid", "for {}", sample.text);
                assert_has(row["error"].as_str().unwrap(), &[&format!("at {path},")]);
            }
        }
    }
    for sample in &samples[..24] {
        system.write("input.json", &sample.text);
        let inline = format!("--input={}", sample.text);
        for option in ["--input=@input.json", &inline].into_iter().filter(|option| option.len() < 100_000) {
            let ran = system.muster(&["run", "cat", option, "--json"]);
            match &sample.expected {
                Ok(sent) => assert_same(&completed(ran.json()), sent, sample),
                Err(path) => assert_has(&ran.expect(2).stderr, &[&format!("at {path},"), "help:"]),
            }
        }
    }
}

#[test]
fn any_json_that_a_program_writes_is_kept_or_refused_with_its_path() {
    let manifest = r#"
        agents.command.exec = ["sh", "-c", "cat $(cat)"]
        agents.worker.worker = ["python3", "raw.py"]"#;
    let system = System::with_files(manifest, &[("raw.py", RAW_WORKER)]);
    let (_all, api) = (system.start(&["command", "worker"]), Api::serve(&system));
    let samples = samples(80);
    for (number, sample) in samples.iter().enumerate() {
        system.write(&number.to_string(), &sample.text);
        api.submit(&format!("command-{number}"), "command", json!(number)).expect(202);
        api.submit(&format!("worker-{number}"), "worker", json!(sample.text)).expect(202);
    }
    for (number, sample) in samples.iter().enumerate() {
        let [command, worker] = ["command", "worker"].map(|agent| format!("{agent}-{number}"));
        match &sample.expected {
            Ok(sent) => {
                assert_same(&api.await_status(&command, "complete")["output"], sent, sample);
                assert_same(&api.await_status(&worker, "complete")["output"], sent, sample);
            }
            Err(path) => {
                let waiting = &api.await_status(&command, "waiting")["waiting"][0];
                assert_eq!(each(&waiting["mismatches"], "/path"), json!([path]));
                let failed = api.await_status(&worker, "failed");
                assert_eq!(each(&failed["results"], "/attempt"), json!([1]));
                assert_has(failed["errors"][0]["message"].as_str().unwrap(), &[&format!("at $.output{},", &path[1..])]);
            }
        }
    }
}

#[test]
fn what_a_command_leaves_beside_its_output_is_exact_too() {
    let manifest = r#"
        agents.state.exec = ["sh", "-c", "echo '{\"session_state\": {\"id\": 18446744073709551617}}' >$MUSTER_STATE_FILE; echo 1"]
        agents.bytes = { exec = ["printf", "\\211PNG\\0\\0\\0\\r"], stdout = "text" }
        agents.cut = { exec = ["sh", "-c", "printf 日本語 | head -c 8"], stdout = "text" }
        agents.dos = { exec = ["printf", "a\\r\\nb"], stdout = "text" }"#;
    let system = System::new(manifest);
    let _all = system.start(&["state", "bytes", "cut", "dos"]);
    assert_has(&system.run("state", json!(1))["errors"].to_string(), &["at $.session_state.id, the integer"]);
    for (agent, words) in [("bytes", "other bytes"), ("cut", "the byte 0xE8")] {
        assert_has(&system.run(agent, json!(1))["waiting"][0]["mismatches"].to_string(), &[words]);
    }
    assert_eq!(completed(system.run("dos", json!(1))), "a\r\nb");
    assert_has(&system.muster(&["run", "dos", "x"]).expect(0).stderr, &["spelled out", "--json"]);
}

#[test]
fn a_contract_may_have_a_bound_that_is_rounded_and_no_such_default() {
    let system = System::empty();
    system.write("muster.toml", "name = 'test'\nagents.a = { exec = ['cat'], accepts = 'id@1' }");
    let check = |keyword: &str| {
        let schema =
            format!(r#"{{"properties": {{"default": {{"{keyword}": 340282366920938463463374607431768211455}}}}}}"#);
        system.write("contracts/id/1.0.0.json", schema);
        system.muster(&["check"])
    };
    assert_has(&check("default").expect(2).stderr, &["1.0.0.json: at $.properties.default.default, the integer"]);
    check("maximum").expect(0);
}

#[test]
fn a_checkpoint_whose_name_is_used_again_gives_a_warning() {
    let system = System::new("agents.keeper.binary = 'test-agent'");
    let (_leader, agent) = (system.leader(), system.agent("keeper"));
    assert_eq!(completed(system.run("keeper", json!("first"))), "first");
    agent.await_log("the checkpoint `input` is used again");
    assert_eq!(agent.log().matches("is used again").count(), 1, "a later attempt is no second use");
}
