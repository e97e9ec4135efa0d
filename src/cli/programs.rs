//! The `main` function of each of Muster's own programs. They are not part of the public API.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

use super::args::Cli;
use super::dispatch::execute;
use super::output::{Exit, print_error};
use crate::error::{Error, Result};
use crate::manifest::Project;
use crate::telemetry::Telemetry;

const ENVIRONMENT_HELP: &str = "\
Environment:
  NATS_URL          the broker; without it, that of this project's `muster dev`
  NATS_CREDS        a credentials file; or NATS_NKEY, NATS_TOKEN, or NATS_USER and NATS_PASSWORD
  NATS_CA           the broker's certificate authority; NATS_CERT and NATS_KEY for a client certificate
  NATS_JS_DOMAIN    the JetStream domain of the streams, if the broker is a leaf node
  MUSTER_KEY_FILE   this process's private key; without it, the one in .muster/keys/
  OTEL_EXPORTER_OTLP_ENDPOINT   where traces go
  MUSTER_HTTP_ADDR  where to serve /healthz, /readyz and /metrics, such as 0.0.0.0:9090
  RUST_LOG          what to log, such as `debug`; MUSTER_LOG_FORMAT=json for JSON lines";

/// Drives runs until SIGTERM. Start as many as you like.
#[derive(Parser)]
#[command(name = "muster-leader", version, after_help = ENVIRONMENT_HELP)]
struct LeaderArgs {
    /// The manifest [default: MUSTER_MANIFEST, else muster.toml here or above]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

/// Serves one agent that the manifest defines, until SIGTERM. Start as many as you like.
#[derive(Parser)]
#[command(name = "muster-agent", version, after_help = ENVIRONMENT_HELP)]
struct AgentArgs {
    /// The agent's name in the manifest
    name: String,
    /// The manifest [default: MUSTER_MANIFEST, else muster.toml here or above]
    #[arg(long, value_name = "FILE")]
    manifest: Option<PathBuf>,
}

/// Runs `muster` without a manual, so that the demo has no documents of its own.
pub fn muster() -> ExitCode {
    muster_with_manual(&[])
}

/// Runs `muster`. `manual` holds the pages of the manual, as pairs of a path and a text. The program passes them in so
/// that the library does not embed them, and an edit to a page does not recompile the library.
pub fn muster_with_manual(manual: &'static [(&'static str, &'static str)]) -> ExitCode {
    let cli = Cli::parse();
    Telemetry::for_command();
    block_on(execute(cli, manual))
}

/// Runs `muster-leader`.
pub fn leader() -> ExitCode {
    let LeaderArgs { manifest } = LeaderArgs::parse();
    block_on(async { crate::leader::serve(Project::find(manifest.as_deref())?).await.map(|()| Exit::Success) })
}

/// Runs `muster-agent`.
pub fn agent() -> ExitCode {
    let AgentArgs { name, manifest } = AgentArgs::parse();
    block_on(async { crate::agent::serve_hosted(manifest.as_deref(), &name).await.map(|()| Exit::Success) })
}

/// Runs a program on a new Tokio runtime, prints its error if it fails, and returns its exit code.
fn block_on(program: impl Future<Output = Result<Exit>>) -> ExitCode {
    // There are two threads even on one core, so that a long computation does not stop the renewal of leases.
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().max(2));
    let outcome = match tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build() {
        Ok(runtime) => {
            let outcome = runtime.block_on(program);
            // The shutdown has a timeout because a read of standard input may still be blocked.
            runtime.shutdown_timeout(Duration::from_millis(100));
            outcome
        }
        Err(error) => Err(Error::system(format!("cannot start threads: {error}"))),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| print_error(&error)) as u8)
}
