//! `muster start`: becomes one replica of the leader or of an agent.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::cli::globals::{Globals, load_env_file};
use crate::cli::output::Exit;
use crate::cli::system::replica_program;
use crate::error::{Error, Result};
use crate::local::Program;
use crate::manifest::{Project, Reader, env};
use crate::protocol::LEADER;

/// Replaces this process with the replica, so that signals reach the replica and the exit code is its own. Returns only
/// if that fails.
pub(crate) fn start(globals: &Globals, name: &str) -> Result<Exit> {
    let reader = if name == LEADER { Reader::Strict } else { Reader::Agent(name) };
    let manifest = Project::locate(globals.manifest.as_deref())?;
    load_env_file(&manifest)?;
    let project = Project::find_for(reader, Some(&manifest))?;
    if name != LEADER {
        project.system.agent(name)?;
    }
    let Program { command, args, env: variables, hidden, .. } = replica_program(&project, name)?;
    let mut replica = Command::new(&command);
    for name in hidden {
        replica.env_remove(name);
    }
    replica.args(args).envs(variables).current_dir(&project.root);
    // Unlike the replicas of a local system, this one does not share its environment, so it may use the address.
    if let Some(address) = env::var("MUSTER_HTTP_ADDR") {
        replica.env("MUSTER_HTTP_ADDR", address);
    }
    // These paths are made absolute, because the replica runs in the project's folder.
    let own = ["MUSTER_KEY_FILE", "NATS_NKEY", "NATS_CREDS", "NATS_CA", "NATS_CERT", "NATS_KEY"].map(str::to_owned);
    let otlp = ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
        .into_iter()
        .flat_map(|file| [format!("OTEL_EXPORTER_OTLP_{file}"), format!("OTEL_EXPORTER_OTLP_TRACES_{file}")]);
    for name in own.into_iter().chain(otlp) {
        if let Some(file) = env::var(&name).and_then(|file| std::path::absolute(file).ok()) {
            replica.env(name, file);
        }
    }
    let error = replica.exec();
    Err(Error::system(format!("cannot start {}: {error}", command.display())))
}
