//! When a handler is suspended, and what that does not cost.

use std::time::Duration;

use serde_json::json;

use super::{
    ALWAYS_SUSPEND, KINDS, NEVER_SUSPEND, WORKER, await_status, call, calls_made, gated, gives, project, script,
    signal, started, status_of,
};
use crate::support::{LEASE, completed, each, eventually};

#[test]
fn a_handler_is_suspended_only_when_every_branch_waits() {
    for kind in KINDS {
        for work in [json!({"until": "go"}), json!({"once": "work", "do": [{"until": "go"}]})] {
            let (_all, system) = started(kind, ALWAYS_SUSPEND);
            let branches = json!([[{"sleep": "long", "for": "1h"}], [work, {"mark": "worked"}]]);
            let run = system.submit("code", script(json!([{"all": branches}])));
            eventually("it sleeps", || (system.show(&run)["suspended"][0]["name"] == "long").then_some(()));
            // A handler that was taken for idle would be suspended long before another run has ended.
            completed(system.run("echo", json!({"sleep_ms": 300})));
            assert_ne!(status_of(&system.show(&run), "code"), "suspended");
            system.write("go", "");
            await_status(&system, &run, "code", "suspended");
            assert_eq!((system.ran("code", "start").len(), system.ran("code", "worked").len()), (1, 1));
            system.muster(&["runs", "wake", &run]).expect(0);
            completed(system.watch(&run));
        }
    }
}

#[test]
fn a_suspension_is_no_attempt_no_crash_and_no_failure() {
    for kind in KINDS {
        let (all, system) =
            started(kind, &format!("{ALWAYS_SUSPEND}\nlimits.deliveries = 2\nagents.code.max_attempts = 1"));
        let report = system.run("code", script(json!([{"repeat": 6, "do": [{"sleep": "nap", "for": "200ms"}]}])));
        let own: Vec<_> = report["results"].as_array().unwrap().iter().filter(|r| r["agent"] == "code").collect();
        assert_eq!((own.len(), &own[0]["attempt"]), (1, &json!(1)), "{report:#}");
        assert_eq!(each(&own[0]["starts"], "/ended"), json!(["result"]));
        assert_eq!(report["errors"], json!([]));
        completed(report);
        let starts = system.ran("code", "start");
        assert!(starts.len() > 2 && starts.iter().all(|start| start["attempt"] == 1), "{starts:?}");
        let metrics = all[1].probe("/metrics").1;
        assert!(metrics.contains("status=\"suspended\"") && !metrics.contains("status=\"failed\""), "{metrics}");
        assert!(!all[1].log().contains("WARN"), "{}", all[1].log());
    }
}

#[test]
fn the_time_of_a_wait_does_not_count_against_the_timeout() {
    for (kind, limit) in KINDS.into_iter().flat_map(|kind| [(kind, NEVER_SUSPEND), (kind, "")]) {
        let (_all, system) =
            started(kind, &format!("{limit}\nagents.code.timeout = '2s'\nagents.code.max_attempts = 1"));
        let longer = Duration::from_secs(3) + LEASE;
        let slow = call("slow", json!({"sleep_ms": longer.as_millis() as u64, "output": 1}));
        assert_eq!(completed(system.run("code", script(json!([slow])))), json!([1]));
        assert_eq!(system.ran("code", "start").len() == 1, limit == NEVER_SUSPEND);
    }
}

#[test]
fn a_handler_that_works_after_a_wait_still_times_out() {
    for kind in KINDS {
        let (_all, system) = started(kind, "agents.code.timeout = '1s'\nagents.code.max_attempts = 1");
        let report = system.run("code", script(json!([gives("a", 1), {"until": "never"}])));
        assert_eq!(each(&report["errors"], "/code"), json!(["timeout"]), "{report:#}");
    }
}

#[test]
fn what_a_worker_asks_for_while_it_unwinds_is_refused() {
    let (_all, system) = started(WORKER, "");
    let run = system.submit("code", script(json!([{"wait_for": "go"}])));
    await_status(&system, &run, "code", "suspended");
    signal(&system, &run, "go", json!(0));
    let report = system.watch(&run);
    assert_eq!(each(&report["steps"], "/id"), json!(["code", "go"]));
    assert_eq!((system.ran("code", "suspended").len(), calls_made(&system)), (1, 0));
}

#[test]
fn a_replica_that_stops_suspends_its_waiting_handlers_and_another_goes_on() {
    for kind in KINDS {
        let system = project(kind, &format!("{NEVER_SUSPEND}\nlimits.drain = '10m'"));
        let (_others, old) = (system.start(&["echo"]), system.agent("code"));
        let run = system.submit("code", script(json!([gated("go", 1)])));
        system.await_starts("echo", 1);
        // The drain is far longer than a test may take.
        old.stop().expect(0);
        let _new = system.agent("code");
        system.write("go", "");
        assert_eq!((completed(system.watch(&run)), calls_made(&system)), (json!([1]), 1));
    }
}

#[test]
fn a_cancel_reaches_a_waiting_handler_and_its_call() {
    for (kind, limit) in KINDS.into_iter().flat_map(|kind| [(kind, NEVER_SUSPEND), (kind, ALWAYS_SUSPEND)]) {
        let (_all, system) = started(kind, &format!("{limit}\nagents.code.concurrency = 1"));
        let run = system.submit("code", script(json!([gated("never", 1)])));
        system.await_starts("echo", 1);
        system.muster(&["runs", "cancel", &run]).expect(0);
        let report = system.watch(&run);
        assert_eq!(each(&report["steps"], "/status"), json!(["cancelled", "cancelled"]), "{report:#}");
        completed(system.run("code", script(json!([gives("next", 1)]))));
    }
}
