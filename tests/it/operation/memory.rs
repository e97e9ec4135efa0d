//! A backlog of large inputs under a cap on memory. `make chaos` has the same at its full size.

use rustix::process::{Pid, Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use super::{submit_all, system};
use crate::support::peer::Peer;
use crate::support::{Process, System, assert_has, completed, eventually};

/// About 30 bytes each as text, and 600 when parsed.
fn records(count: usize) -> Value {
    (0..count).map(|id| json!({"id": id, "name": "a", "ok": true})).collect()
}

fn capped(system: &System, program: &str, mebibytes: u64) -> Process {
    Process::spawn(program, system.capped(program, mebibytes).env("AGENT", "worker")).ready()
}

#[test]
fn a_backlog_that_would_not_fit_in_memory_at_once_completes() {
    let system = System::new(
        "agents.worker = { binary = 'test-agent', concurrency = 64, config = { output = 1, wait_for = 'go' } }",
    );
    system.leader().stop().expect(0);
    let runs = submit_all(&system, "worker", vec![records(8000); 40]);
    let mut replicas = [capped(&system, "muster-leader", 160), capped(&system, "test-agent", 160)];
    Peer::new(&system).await_stored("inbox.worker.*", 40);
    system.write("go", "");
    eventually("all have ended", || {
        assert!(replicas.iter_mut().all(Process::is_running));
        let complete = system.muster(&["runs", "list", "--status", "complete", "--limit", "50", "--json"]).json();
        (complete["runs"].as_array()?.len() == runs.len()).then_some(())
    });
    assert!(system.show(&runs[0])["input"] == records(8000));
}

#[test]
fn an_input_over_the_budget_runs_alone_and_fails_by_name_only_under_a_cap() {
    let system = system("limits.memory = '2MiB'");
    let (input, mut replicas) = (records(45_000), system.start(&["worker"]));
    let run = |system: &System| system.watch(&submit_all(system, "worker", [input.clone()])[0]);
    assert!(completed(run(&system)) == input);

    replicas.pop().unwrap().stop();
    let worker = capped(&system, "test-agent", 96);
    let failed = run(&system);
    assert_eq!(failed["errors"][0]["code"], "limit");
    assert_has(
        &failed["errors"].to_string(),
        &["MiB of memory", "the limit on its data size", "give `worker` more memory"],
    );

    drop((worker, replicas));
    let manifest = system.read("muster.toml");
    system.write("muster.toml", manifest.replace("limits.memory =", "limits.memory_cap = '64MiB'\nlimits.memory ="));
    let leader = system.leader();
    system.write("muster.toml", manifest);
    let failed = run(&system);
    assert_has(&failed["errors"].to_string(), &["`limits.memory_cap`", "give the leader more memory"]);

    leader.stop().expect(0);
    let _replicas = system.start(&["worker"]);
    let retried = system.muster(&["runs", "retry", failed["run_id"].as_str().unwrap(), "--json"]).json();
    assert!(completed(retried) == input);
}

#[test]
fn a_run_whose_payloads_were_released_while_it_waited_goes_on_with_them() {
    let system = system(
        r#"limits.memory = "1MiB"
        workflows.long.output = "{{ steps.each.output | map(attribute='n') | list }} {{ input.list | length }}"
        workflows.long.steps = [
          { id = "each", agent = "worker", for_each = "[1, 2, 3]", max_parallel = 1, input = { n = "{{ item }}", list = "{{ input.list }}", sleep_ms = 200 } },
          { id = "last", agent = "other", approve = "before" },
        ]"#,
    );
    let _replicas = system.start(&["worker", "other"]);
    let runs = submit_all(&system, "long", vec![json!({"list": records(1000)}); 3]);
    for run in &runs {
        assert!(system.watch(run)["waiting"][0]["payload"][2]["list"] == records(1000));
        system.muster(&["runs", "approve", run]).expect(0);
        assert_eq!(completed(system.watch(run)), "[1,2,3] 1000");
    }
}

#[test]
fn a_run_that_kills_leaders_is_set_aside_and_its_neighbour_completes() {
    let system = system(
        r#"workflows.poison.steps = [
          { id = "a", agent = "other", input = { wait_for = "now" } },
          { id = "b", agent = "other", input = "{{ ('x' * 60000000) | length }}" },
        ]"#,
    );
    // A cap that comes after the start is one that the leader knows nothing of.
    let leader = || {
        let mut command = system.command("muster-leader");
        let leader = Process::spawn("leader", command.env("MIMALLOC_ARENA_RESERVE", "0"));
        leader.await_log("the replica is ready");
        let status = std::fs::read_to_string(format!("/proc/{}/status", leader.pid())).unwrap_or_default();
        let used: u64 =
            status.split("VmData:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap_or(0);
        let cap = Some((used << 10) + (50 << 20));
        let _ = prlimit(Pid::from_raw(leader.pid() as i32), Resource::Data, Rlimit { current: cap, maximum: cap });
        leader
    };
    let (mut present, _agents) = (leader(), [system.agent("worker"), system.agent("other")]);
    let [healthy, poison] = [("worker", json!({"wait_for": "go"})), ("poison", json!({}))]
        .map(|(target, input)| system.submit(target, input));
    system.await_starts("worker", 1);
    system.write("now", "");
    let mut watcher = system.spawn(&["runs", "watch", &poison, "--json"]);
    eventually("the run has ended", || {
        if !present.is_running() {
            present = leader();
        }
        (!watcher.is_running()).then_some(())
    });

    let failed = watcher.finish().expect(1).json();
    assert_eq!(failed["errors"][0]["code"], "crash_loop");
    assert_has(&json!(system.dead_letters()).to_string(), &[&format!("run {poison} was set aside")]);
    system.write("go", "");
    completed(system.watch(&healthy));
}
