//! What an operator sees of a running process: its probes, its metrics and its logs.

use serde_json::{Value, json};

use crate::support::model::{ScriptedModel, text};
use crate::support::{Process, System, assert_has, completed, eventually};

#[track_caller]
fn await_readiness(process: &Process, word: &str) {
    eventually(word, || {
        (process.probe("/readyz") == (if word == "ok" { 200 } else { 503 }, format!("{word}\n"))).then_some(())
    });
    assert_eq!(process.probe("/healthz").0, 200);
}

#[test]
fn a_replica_is_healthy_throughout_and_ready_only_while_it_can_take_work() {
    let mut system = System::new("agents.slow.binary = 'test-agent'");
    system.env.push(("MUSTER_HTTP_ADDR".into(), "127.0.0.1:0".into()));
    let agent = system.spawn_agent("slow");
    await_readiness(&agent, "starting");
    let _leader = system.leader();
    await_readiness(&agent, "ok");
    system.kill_broker();
    await_readiness(&agent, "no broker");
    assert_has(&agent.probe("/metrics").1, &["muster_broker_connected 0"]);
    system.start_broker(&[]);
    await_readiness(&agent, "ok");
    system.submit("slow", json!({"wait_for": "go"}));
    system.await_starts("slow", 1);
    assert_has(&agent.probe("/metrics").1, &["muster_tasks_in_flight 1"]);
    agent.signal(rustix::process::Signal::TERM);
    await_readiness(&agent, "draining");
    assert_eq!(agent.probe("/other").0, 404);

    system.env.push(("MUSTER_HTTP_ADDR".into(), "9090".into()));
    assert_has(
        &Process::spawn("leader", &mut system.command("muster-leader")).finish().expect(2).stderr,
        &["MUSTER_HTTP_ADDR", "0.0.0.0:9090"],
    );
}

#[test]
fn metrics_count_what_happened_and_json_logs_name_its_trace() {
    let model = ScriptedModel::new(|_, _| text("Hello."));
    let agents = "agents.work.binary = 'test-agent'\nagents.absent.exec = ['cat']\nagents.chat.model = 'm'\n\
        agents.strict = { binary = 'test-agent', produces = 'name@1' }";
    let mut system =
        System::with_files(&(model.tables(&["m"]) + agents), &[("contracts/name/1.0.0.json", r#"{"type": "string"}"#)]);
    system.env.extend(
        [("MUSTER_HTTP_ADDR", "127.0.0.1:0"), ("MUSTER_LOG_FORMAT", "json")].map(|(k, v)| (k.into(), v.into())),
    );
    let processes = system.start(&["work", "chat", "strict"]);
    let retried = system.run("work", json!({"fail_until": 2}));
    completed(system.run("chat", json!("hi")));
    assert_eq!(system.run("strict", json!({}))["status"], "waiting");
    (0..2).for_each(|_| drop(system.submit("absent", json!({}))));

    let expect = |process: &Process, lines: &[&str]| {
        for line in lines {
            eventually(line, || process.probe("/metrics").1.lines().any(|found| found == *line).then_some(()));
        }
    };
    expect(
        &processes[0],
        &[
            r#"muster_inbox_depth{agent="absent",lane="any"} 2"#,
            r#"muster_inbox_depth{agent="work",lane="any"} 0"#,
            r#"muster_retries_total{agent="work"} 1"#,
            r#"muster_contract_violations_total{contract="name@1.0.0",side="output"} 1"#,
            r#"muster_run_duration_seconds_count{target="work",status="complete"} 1"#,
        ],
    );
    expect(
        &processes[1],
        &[
            r#"muster_task_duration_seconds_count{agent="work",status="failed"} 1"#,
            r#"muster_inbox_wait_seconds_count{agent="work"} 2"#,
        ],
    );
    expect(&processes[2], &[r#"muster_tokens_total{model="m",type="input"} 100"#]);

    for (process, service, words) in
        [(&processes[0], "leader", "work is complete"), (&processes[1], "work", "asked to fail")]
    {
        process.await_log(words);
        let lines: Vec<Value> = process.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let line = lines.iter().find(|line| line["message"].as_str().unwrap().contains(words)).unwrap();
        assert_eq!(
            [&line["service"], &line["trace_id"], &line["run_id"]],
            [&json!(service), &retried["trace_id"], &retried["run_id"]]
        );
    }
}
