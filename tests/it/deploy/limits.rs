//! The limits on storage and memory that `muster deploy` sets, and how its broker stops.

use rustix::process::Signal;
use serde_json::json;

use super::{container, get_json, monitor_address, yaml};
use crate::support::{System, assert_has};

const AGENTS: &str = r#"
models.m = { provider = "openai", model = "m" }
mcp.local.command = ["server"]
agents.rust.binary = "test-agent"
agents.chat.model = "m"
agents.tooled = { model = "m", tools = ["local.*"] }
agents.command.exec = ["cat"]
"#;

fn project(limits: &str) -> System {
    let system = System::empty();
    system.write_manifest(&format!("{limits}\n{AGENTS}"));
    system
}

#[test]
fn the_brokers_limit_follows_the_volume_and_it_stops_as_a_lame_duck() {
    let mut system = project("");
    system.muster(&["deploy", "nats", "--volume-size", "5GiB"]).expect(0);
    system.start_broker_with(&["--config", "deploy/nats/nats.conf", "-m", "-1"]);
    // A limit that the broker chose would depend on the space that is free when it starts.
    let jetstream = get_json(&format!("http://{}/jsz", monitor_address(&system)));
    assert_eq!(jetstream["config"]["max_storage"], 4_u64 << 30);
    system.broker().signal(Signal::USR2);
    system.broker().await_log("Entering lame duck mode");
    system.broker().await_log("Server Exiting");
}

#[test]
fn the_volume_the_store_and_the_brokers_memory_agree() {
    let system = project("");
    let cases: [(&[&str], _, u64, _, _); 3] = [
        (&[], "10Gi", 8, "10Gi", "8192MiB"),
        (&["--volume-size", "50GiB"], "50Gi", 40, "50Gi", "40960MiB"),
        (&["--volume-size", "50GiB", "--broker-memory", "1500MiB"], "50Gi", 40, "1500Mi", "1200MiB"),
    ];
    for (flags, volume, store, memory, go_limit) in cases {
        system.muster(&[&["deploy", "k8s"], flags].concat()).expect(0);
        system.muster(&[&["deploy", "compose"], flags].concat()).expect(0);
        for folder in ["k8s/base", "compose"] {
            let limit = format!("max_file_store: {}\n", store << 30);
            assert_has(&system.read(&format!("deploy/{folder}/nats/nats.conf")), &[&limit]);
        }
        let claim = &yaml(&system, "deploy/k8s/base/nats.yaml")["spec"]["volumeClaimTemplates"][0];
        assert_eq!(claim["spec"]["resources"]["requests"]["storage"], volume);
        let node = container(&system, "nats");
        assert_eq!(node["resources"]["limits"]["memory"], memory);
        assert_eq!(node["env"][0], json!({"name": "GOMEMLIMIT", "value": go_limit}));
        let compose = yaml(&system, "deploy/compose/compose.yaml");
        assert_eq!(compose["services"]["nats"]["environment"]["GOMEMLIMIT"], go_limit);
    }
}

#[test]
fn a_container_has_room_for_the_budget_and_for_its_commands() {
    let cases = [
        ("", ["512Mi", "1Gi"], ["512M", "1024M"]),
        ("limits.memory = '1GiB'", ["2Gi", "4Gi"], ["2048M", "4096M"]),
        ("limits.memory = '1MiB'", ["128Mi", "256Mi"], ["128M", "256M"]),
        ("limits.memory_cap = '700MiB'", ["700Mi", "1400Mi"], ["700M", "1400M"]),
    ];
    let services = ["leader", "web", "agents/rust", "agents/chat", "agents/tooled", "agents/command"];
    for (limits, on_k8s, on_compose) in cases {
        let system = project(limits);
        system.muster(&["deploy", "k8s"]).expect(0);
        system.muster(&["deploy", "compose"]).expect(0);
        let compose = yaml(&system, "deploy/compose/compose.yaml");
        for file in services {
            let name = file.trim_start_matches("agents/");
            let size = usize::from(["tooled", "command"].contains(&name));
            assert_eq!(container(&system, file)["resources"]["limits"]["memory"], on_k8s[size], "{name} {limits}");
            assert_eq!(compose["services"][name]["deploy"]["resources"]["limits"]["memory"], on_compose[size]);
        }
    }
}

#[test]
fn files_of_the_first_release_are_replaced_with_a_warning() {
    let system = project("");
    let header = "# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.";
    system.write("deploy/k8s/base/nats/nats.conf", format!("{header}\njetstream {{ store_dir: \"/data\" }}\n"));
    let warning = system.muster(&["deploy", "k8s"]).expect(0).stderr;
    assert_has(&warning, &["store to 8 GiB", "2.10 to 2.15", "Files of an earlier release"]);
    assert_eq!(system.muster(&["deploy", "k8s"]).expect(0).stderr, "");
}

#[test]
fn a_flag_is_not_dropped_by_mistake() {
    let system = project("");
    system.muster(&["deploy", "k8s", "--volume-size", "50GiB"]).expect(0);
    let refused = system.muster(&["deploy", "k8s"]).expect(2).stderr;
    assert_has(&refused, &["written with --volume-size 50GiB", "deploy/k8s/options.txt"]);
    assert_has(&system.read("deploy/k8s/base/nats.yaml"), &["50Gi"]);

    system.write("deploy/k8s/options.txt", system.read("deploy/k8s/options.txt").replace("--volume-size 50GiB\n", ""));
    system.muster(&["deploy", "k8s"]).expect(0);
    assert_has(&system.read("deploy/k8s/base/nats.yaml"), &["storage: 10Gi"]);
    assert!(!system.path("deploy/k8s/options.txt").exists());
}
