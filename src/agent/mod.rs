//! The API for agents' authors, and the host that runs their handlers.

mod api;
mod host;
mod kinds;

pub use api::builder::{Agent, agent};
#[cfg(feature = "model")]
pub use api::model::Model;
pub use api::reply::{Failure, Reply};
pub use api::task::{Context, Revision, Task, Upstream};
pub use api::testing;
#[cfg(feature = "cli")]
pub(crate) use kinds::model::ModelAgent;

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
            host::job::Handlers { task: kinds::exec::handler(&project, agent, command, *text_output)?, message: None }
        }
        Kind::Worker(command) => {
            let command = crate::manifest::command::UserCommand::new(&project, command, &agent.env)?;
            return kinds::worker::serve(project, name, command).await;
        }
        Kind::Model(spec) => ModelAgent::new(&project, name, spec)?.into_handlers(),
        Kind::Binary(binary) => {
            return Err(Error::usage(format!("agent `{name}` is a program of its own"))
                .help(format!("start `{binary}` instead")));
        }
    };
    host::serve(project.into(), name, None, handlers).await
}
