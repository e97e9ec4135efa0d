//! `muster deploy` and `muster keys`. What needs Docker or Kubernetes is in tests/deploy.

mod existing;
mod files;
mod leaf;
mod limits;
mod permissions;
mod rotation;
mod scaling;

use std::process::Command;

use serde_json::Value;

use crate::support::{Output, Process, System};

/// A project whose broker runs on the generated configuration.
fn guarded(manifest: &str) -> System {
    let mut system = System::empty();
    system.write_manifest(manifest);
    system.muster(&["deploy", "nats"]).expect(0);
    system.start_broker_with(&["--config", "deploy/nats/nats.conf"]);
    system.env.push(("NATS_NKEY".into(), key_of("operator")));
    system
}

/// The documents of a generated file.
fn documents(system: &System, file: &str) -> Vec<Value> {
    system.read(file).split("\n---\n").map(|text| serde_saphyr::from_str(text).unwrap()).collect()
}

/// The first document of a generated file.
fn yaml(system: &System, file: &str) -> Value {
    documents(system, file).remove(0)
}

/// The container of a generated Kubernetes workload.
fn container(system: &System, file: &str) -> Value {
    yaml(system, &format!("deploy/k8s/base/{file}.yaml"))["spec"]["template"]["spec"]["containers"][0].take()
}

/// The address of the monitoring port of a broker that was started with `-m -1`.
fn monitor_address(system: &System) -> String {
    system.broker().log().split("http monitor on ").nth(1).unwrap().split_whitespace().next().unwrap().to_owned()
}

fn get_json(url: &str) -> Value {
    reqwest::blocking::Client::builder().no_proxy().build().unwrap().get(url).send().unwrap().json().unwrap()
}

fn key_of(identity: &str) -> String {
    format!(".muster/keys/{identity}.key")
}

fn command_as(system: &System, identity: &str) -> Command {
    let mut command = system.command("muster");
    command.env("NATS_NKEY", key_of(identity));
    command
}

fn muster_as(system: &System, identity: &str, args: &[&str]) -> Output {
    Process::spawn("muster", command_as(system, identity).args(args)).finish()
}

/// A replica, started as a container starts it.
fn replica(system: &System, identity: &str) -> Process {
    let examples = crate::support::program("test-agent").parent().unwrap().to_owned();
    let path = format!("{}:{}", examples.display(), std::env::var("PATH").unwrap());
    let mut command = command_as(system, identity);
    command.args(["start", identity]).env("AGENT", identity).env("PATH", path);
    Process::spawn(identity, command.env("MUSTER_HTTP_ADDR", "127.0.0.1:0")).ready()
}

#[track_caller]
fn assert_no_violation(system: &System) {
    let log = system.broker().log();
    let violations: Vec<&str> = log.lines().filter(|line| line.contains("Violation")).collect();
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}
