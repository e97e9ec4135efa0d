//! However a command or a worker ends, the run says so without waiting for a timeout.
//!
//! The timeouts here are the default five minutes, which is longer than a test waits.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{LEASE, System, assert_has, completed, each};

#[track_caller]
fn assert_fails_with(report: &Value, words: &[&str]) {
    assert_eq!(report["status"], "failed", "{report:#}");
    assert_has(report["errors"][0]["message"].as_str().unwrap(), words);
}

/// Ends the process whose id is in the file `daemon`, even if the test fails.
struct Daemon<'a>(&'a System);

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        for pid in self.0.read("daemon").lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}

#[test]
fn a_daemon_that_holds_the_pipes_does_not_hold_the_task() {
    let script = "
import subprocess, sys
daemon = subprocess.Popen(['sleep', '600'], start_new_session=True)
print(daemon.pid, file=open('daemon', 'a'))
print('no luck', file=sys.stderr)
print('\"%s\"' % ('x' * 200_000))
sys.exit(int(sys.argv[1]))";
    let manifest = "agents.good.exec = ['python3', 'tool.py', '0']\nagents.bad.exec = ['python3', 'tool.py', '65']";
    let system = System::with_files(manifest, &[("tool.py", script)]);
    let (_all, _daemon) = (system.start(&["good", "bad"]), Daemon(&system));
    // Nobody reads the input, which is larger than a pipe.
    let report = system.run("good", json!("y".repeat(100_000)));
    assert_eq!(each(&report["results"], "/attempt"), json!([1]));
    assert_eq!(completed(report), "x".repeat(200_000));
    assert_fails_with(&system.run("bad", json!(1)), &["exited with 65: no luck"]);
    assert_eq!(system.read("daemon").lines().count(), 2);
}

#[test]
fn however_a_command_dies_the_error_names_it() {
    let system = System::new("agents.tool = { exec = ['sh', 'tool.sh'], max_attempts = 1 }");
    let _all = system.start(&["tool"]);
    let redraws = r"for n in $(seq 200); do printf '\r%s%% [%60s]' $n '' >&2; done";
    let trace = "for n in $(seq 200); do echo \"    at frame $n\" >&2; done";
    for (script, words) in [
        (format!("{redraws}; echo 'no space left' >&2; exit 1"), "no space left"),
        (format!("echo 'TypeError: no id' >&2; {trace}; exit 1"), "exited with 1: TypeError: no id"),
        (
            "printf 'bad \\377 byte, no line end' >&2; exit 3".to_owned(),
            "exited with 3: bad \u{fffd} byte, no line end",
        ),
        ("echo 'usage: tool FILE'; exit 2".to_owned(), "exited with 2: usage: tool FILE"),
        ("kill -KILL $$".to_owned(), "SIGKILL"),
        ("exec >&- 2>&-; kill -SEGV $$".to_owned(), "SIGSEGV"),
        ("kill -TERM 0".to_owned(), "SIGTERM"),
        ("kill -KILL 0".to_owned(), "SIGKILL"),
        ("no-such-program".to_owned(), "no-such-program"),
    ] {
        system.write("tool.sh", script);
        assert_fails_with(&system.run("tool", json!(1)), &[words]);
    }
}

#[test]
fn a_worker_that_dies_or_garbles_its_answer_is_named() {
    let script = r#"
import json, os, subprocess, sys
print('{"type": "ready", "protocol": 1}', flush=True)
for line in sys.stdin:
    task = json.loads(line)
    if task["type"] != "task":
        continue
    result = json.dumps({"type": "result", "id": task["id"], "output": "done"})
    if task["input"] == "die":
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, file=open("daemon", "a"), flush=True)
        sys.stderr.write("".join("\r%d%% %s" % (n, "=" * 70) for n in range(100)) + "out of memory")
        sys.stderr.flush()
        os._exit(9)
    if task["input"] == "glue":
        print("working...", end="")
    if task["input"] == "log":
        print("sending", result)
    print(result, flush=True)
"#;
    let system =
        System::with_files("agents.w = { worker = ['python3', 'w.py'], max_attempts = 1 }", &[("w.py", script)]);
    let (_all, _daemon) = (system.start(&["w"]), Daemon(&system));
    assert_fails_with(&system.run("w", json!("die")), &["exited with 9", "out of memory"]);
    assert_fails_with(&system.run("w", json!("glue")), &["\"working...\" and a `result` on one line"]);
    assert_eq!(completed(system.run("w", json!("log"))), "done");
}

#[test]
fn a_worker_that_loads_for_longer_than_a_lease_still_has_its_death_named() {
    let script = format!(
        r#"[ -e started ] && sleep {}; touch started
        echo '{{"type": "ready", "protocol": 1}}'
        read -r task; echo 'out of memory' >&2; exit 9"#,
        LEASE.as_secs() + 1
    );
    let system = System::with_files("agents.w = { worker = ['sh', 'w.sh'], max_attempts = 1 }", &[("w.sh", &script)]);
    let _all = system.start(&["w"]);
    assert_fails_with(&system.run("w", json!(1)), &["exited with 9", "out of memory"]);
}

#[test]
fn a_rust_handler_gives_its_own_code() {
    let system = System::new("agents.rust.binary = 'test-agent'\nworkflows.w.steps = [{ id = 's', agent = 'rust' }]");
    let _all = system.start(&["rust"]);
    let report = system.run("w", json!({"fail": true, "code": "out_of_stock"}));
    assert_eq!(report["errors"][0]["code"], "out_of_stock", "{report:#}");
}
