//! `muster deploy` and `muster keys`. What needs Docker or Kubernetes is in tests/deploy.

mod files;
mod permissions;
mod rotation;

use std::process::Command;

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
