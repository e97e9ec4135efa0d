//! OpenTelemetry's standard variables, and spans that are lost. Only the leader exports in these tests.

mod collector;
mod losses;
mod variables;

use serde_json::json;

use self::collector::Collector;
use crate::support::{Process, System, completed};

/// The leader's spans of one run: the run, its attempt, and the sending of its task.
const SPANS_OF_A_RUN: usize = 3;

const SECRET: &str = "hunter2-hunter2";

fn project() -> System {
    System::new("agents.echo.exec = ['cat']")
}

/// Starts a leader that exports to `collector`. Its `variables` are written without `OTEL_`.
fn spawn_leader(system: &System, collector: &Collector, variables: &[(&str, &str)]) -> Process {
    let mut command = system.command("muster-leader");
    command.env("MUSTER_HTTP_ADDR", "127.0.0.1:0");
    command.env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://{}", collector.address));
    command.env("OTEL_EXPORTER_OTLP_PROTOCOL", collector.protocol());
    command.envs(variables.iter().map(|(name, value)| (format!("OTEL_{name}"), value)));
    Process::spawn("leader", &mut command)
}

/// Makes runs under such a leader.
fn run(system: &System, collector: &Collector, variables: &[(&str, &str)], runs: usize) -> Process {
    let leader = spawn_leader(system, collector, variables).ready();
    let _agent = system.agent("echo");
    for _ in 0..runs {
        completed(system.run("echo", json!({})));
    }
    leader
}

fn warnings(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains("WARN") && (line.contains("OTEL_") || line.contains("span"))).collect()
}
