//! The API for agents' authors, and the host that runs their handlers.

mod account;
mod builder;
#[cfg(feature = "model")]
mod converse;
mod exec;
mod host;
mod job;
#[cfg(feature = "model")]
mod kit;
mod mailroom;
#[cfg(feature = "model")]
mod model;
mod oversee;
mod payloads;
#[cfg(feature = "model")]
mod prompted;
mod reply;
mod social;
mod starts;
mod talking;
mod task;
pub mod testing;
mod typed;
mod version;
#[cfg(feature = "cli")]
mod worker;

pub use builder::{Agent, agent};
#[cfg(feature = "model")]
pub use model::Model;
#[cfg(feature = "cli")]
pub(crate) use prompted::ModelAgent;
pub use reply::{Failure, Reply};
pub use task::{Context, Revision, Task, Upstream};

use std::io::Write;
use std::path::Path;

use crate::error::{Error, Result};
use crate::manifest::{Project, Reader};
use crate::spec::Kind;

/// Its warnings go straight to standard error, as its errors do, since logging is not set up yet.
fn find_project(manifest: Option<&Path>, name: &str) -> Result<Project> {
    let project = Project::find_for(Reader::Agent(name), manifest)?;
    for warning in &project.system.warnings {
        let _ = writeln!(std::io::stderr(), "warning: {}", crate::text::printable(warning));
    }
    Ok(project)
}

/// Serves an agent that the manifest defines in full, until SIGTERM.
#[cfg(feature = "cli")]
pub(crate) async fn serve_hosted(manifest: Option<&Path>, name: &str) -> Result<()> {
    let project = find_project(manifest, name)?;
    let agent = project.system.agent(name)?;
    let handlers = match &agent.kind {
        Kind::Exec { command, text_output } => {
            job::Handlers { task: exec::handler(&project, agent, command, *text_output)?, message: None }
        }
        Kind::Worker(command) => {
            let command = crate::manifest::command::UserCommand::new(&project, command, &agent.env)?;
            return worker::serve(project, name, command).await;
        }
        Kind::Model(spec) => ModelAgent::new(&project, name, spec)?.into_handlers(),
        Kind::Binary(binary) => {
            return Err(Error::usage(format!("agent `{name}` is a program of its own"))
                .help(format!("start `{binary}` instead")));
        }
    };
    host::serve(project.into(), name, None, handlers).await
}
