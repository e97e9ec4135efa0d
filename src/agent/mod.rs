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
#[cfg(feature = "model")]
mod prompted;
mod reply;
mod social;
mod talking;
mod task;
pub mod testing;
mod typed;
#[cfg(feature = "cli")]
mod worker;

pub use builder::{Agent, agent};
#[cfg(feature = "model")]
pub use model::Model;
#[cfg(feature = "cli")]
pub(crate) use prompted::ModelAgent;
pub use reply::{Failure, Reply};
pub use task::{Context, Revision, Task, Upstream};

use crate::error::{Error, Result};
use crate::manifest::Project;
use crate::spec::Kind;

/// Serves an agent that the manifest defines in full, until SIGTERM.
#[cfg(feature = "cli")]
pub(crate) async fn serve_hosted(project: Project, name: &str) -> Result<()> {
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
    host::serve(project.into(), name, handlers).await
}
