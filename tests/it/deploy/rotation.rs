//! Replacing every key of a system that is at work.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use rustix::process::Signal;
use serde_json::json;

use super::{assert_no_violation, guarded, key_of, muster_as, replica};
use crate::support::{System, assert_has, completed, eventually};

const MANIFEST: &str = r#"
limits.clock_skew = "20s"
agents.work.binary = "test-agent"
workflows.twice.steps = [{ id = "a", agent = "work" }, { id = "b", agent = "work" }]
workflows.asked.steps = [{ id = "a", agent = "work" }, { id = "b", agent = "work", approve = "before" }]
"#;

/// Ends the load also when the test fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn reload_broker(system: &System) {
    let reloads = || system.broker().log().matches("Reloaded server configuration").count();
    let before = reloads();
    system.muster(&["deploy", "nats"]).expect(0);
    system.broker().signal(Signal::HUP);
    eventually("the broker has reloaded", || (reloads() > before).then_some(()));
}

#[test]
fn no_run_fails_while_every_key_is_replaced() {
    let system = guarded(MANIFEST);
    let names = ["leader", "work", "leader", "work"];
    let mut fleet = names.map(|name| replica(&system, name));
    let old = ["leader", "work", "operator"].map(|name| system.read(&key_of(name)));
    let parked = system.run("asked", json!({"n": 0}));
    let (ended, submitted) = (AtomicBool::new(false), AtomicUsize::new(0));
    let await_load = || {
        let before = submitted.load(Ordering::Relaxed);
        eventually("more runs are submitted", || (submitted.load(Ordering::Relaxed) > before + 2).then_some(()));
    };

    let runs = std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let mut runs = Vec::new();
            while !ended.load(Ordering::Relaxed) {
                runs.push(system.submit("twice", json!({"n": runs.len(), "sleep_ms": 300})));
                submitted.fetch_add(1, Ordering::Relaxed);
                std::thread::sleep(std::time::Duration::from_millis(150));
            }
            runs
        });
        let ending = Ending(&ended);
        for phase in [&["keys", "rotate"][..], &["keys", "rotate", "--switch"], &["keys", "retire"]] {
            system.muster(phase).expect(0);
            reload_broker(&system);
            for (process, name) in fleet.iter_mut().zip(names) {
                std::mem::replace(process, replica(&system, name)).stop().expect(0);
            }
            await_load();
        }
        drop(ending);
        load.join().unwrap()
    });

    for (n, run) in runs.iter().enumerate() {
        let report = system.watch(run);
        assert_eq!(report["errors"], json!([]));
        assert_eq!(completed(report)["n"], n);
    }
    let parked = parked["run_id"].as_str().unwrap();
    system.muster(&["runs", "approve", parked]).expect(0);
    eventually("a run that old keys began ends", || (system.show(parked)["status"] == "complete").then_some(()));
    assert_eq!(system.dead_letters(), Vec::<serde_json::Value>::new());
    assert_no_violation(&system);
    for seed in old {
        system.write(&key_of("former"), seed);
        assert_has(&muster_as(&system, "former", &["runs", "list"]).stderr, &["authorization"]);
    }
}

#[test]
fn a_phase_out_of_order_is_refused_and_one_may_be_repeated() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    let refused = |args: &[&str], why| assert_has(&system.muster(&[&["keys"], args].concat()).expect(2).stderr, &[why]);
    let public = |name| nkeys::KeyPair::from_seed(system.read(&key_of(name)).trim()).unwrap().public_key();
    let (first, leader) = (public("work"), public("leader"));
    refused(&["rotate", "--switch"], "no new key");
    refused(&["retire"], "no old key");
    refused(&["rotate", "wrok"], "`work`");
    refused(&["retire", "--key", &first], "still signs");

    system.muster(&["keys", "rotate", "work"]).expect(0);
    let staged = system.read("identities.toml");
    system.muster(&["keys", "rotate", "work"]).expect(0);
    assert_eq!((system.read("identities.toml"), public("work")), (staged, first.clone()));
    system.muster(&["keys", "rotate", "--switch"]).expect(0);
    refused(&["rotate", "work"], "not finished");
    system.muster(&["keys", "retire"]).expect(0);

    let listed: serde_json::Value = toml::from_str(&system.read("identities.toml")).unwrap();
    assert_eq!(listed["identities"]["work"]["keys"], json!([public("work")]));
    assert_eq!(listed["identities"]["work"]["retired"][0]["key"], first);
    assert_eq!(listed["identities"]["leader"], json!({"keys": [leader]}));
}
