//! `model` agents: instructions, contracts and tools.

use std::sync::Arc;

use futures_util::FutureExt;

use super::converse::{Conversation, Kit};
use super::job::{Handler, Job};
use crate::chat::{Opening, Shape, quoted};
use crate::contract::Contract;
use crate::error::{Error, Result};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env};
use crate::model::{Metered, ToolServer, Toolbox};
use crate::protocol::{Fault, Outcome};
use crate::spec::{Prompted, UPDATE_STATE};

pub(crate) struct ModelAgent {
    spec: Prompted,
    model: Metered,
    toolbox: Toolbox,
    produces: Option<Arc<Contract>>,
}

impl ModelAgent {
    /// Reads the environment and finds the programs now, so that a mistake stops the host and fails no task.
    pub fn new(project: &Project, name: &str, spec: &Prompted) -> Result<Self> {
        let system = &project.system;
        let model = system.agent(name)?.model.as_deref().ok_or_else(|| Error::usage("the agent names no model"))?;
        let mut servers = Vec::new();
        for (name, server) in system.mcp.iter().filter(|(name, _)| !spec.allowed(name).is_empty()) {
            let reached = match &server.url {
                Some(url) => ToolServer::Http {
                    name: name.clone(),
                    url: env::expand(url)?,
                    headers: env::expand_all(&server.headers)?,
                },
                None => ToolServer::Stdio {
                    name: name.clone(),
                    command: UserCommand::new(project, &server.command, &server.env)?,
                },
            };
            servers.push((reached, spec.allowed(name)));
        }
        Ok(Self {
            spec: Prompted { instructions: env::expand(&spec.instructions)?, ..spec.clone() },
            model: Metered::require(system, model)?,
            toolbox: Toolbox::new(servers),
            produces: system.target(name)?.produces.clone(),
        })
    }

    pub(super) fn into_handler(self) -> Handler {
        let agent = Arc::new(self);
        Box::new(move |job| {
            let agent = agent.clone();
            async move { job.unless_cancelled(agent.answer(&job)).await.unwrap_or_else(Outcome::failed) }.boxed()
        })
    }

    async fn answer(&self, job: &Job) -> Result<Outcome, Fault> {
        let Prompted { instructions, max_turns, max_repairs, add_state_in_messages, tools } = &self.spec;
        let revision = job.context.revision.iter();
        let extras =
            revision.map(|r| quoted("revision", "Your previous answer was sent back. It and the feedback", r.value()));
        let (input, with_state) = (job.input.value(), *add_state_in_messages);
        let chat = Opening { instructions, input, shared: job.shared(), with_state, extras: extras.collect() }.chat();
        let conversation = Conversation {
            job,
            model: &self.model,
            name: String::new(),
            shape: Shape::of(self.produces.as_deref()),
            kit: Some(Kit { toolbox: &self.toolbox, updates_state: tools.iter().any(|tool| tool == UPDATE_STATE) }),
            max_turns: *max_turns,
            max_repairs: *max_repairs,
        };
        conversation.hold(chat).await
    }
}
