//! `model` agents: instructions, contracts and tools.

#[cfg(feature = "model")]
pub(crate) mod conversation;
#[cfg(feature = "model")]
mod tools;

use std::sync::Arc;

use futures_util::FutureExt;

use crate::agent::host::job::{Handler, Handlers, Job};
use crate::chat::{Chat, Prompt, Shape, quoted};
use crate::contract::Contract;
use crate::error::{Error, Result};
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env};
use crate::model::{MeteredModel, ToolServer, Toolbox};
use crate::protocol::{Outcome, Payload, TaskError};
use crate::spec::{MARK_MEMORY, Prompted, REMEMBER, TALK, UPDATE_STATE};
use conversation::Conversation;
use tools::Kit;

pub(crate) struct ModelAgent {
    spec: Prompted,
    model: MeteredModel,
    toolbox: Toolbox,
    audience: Vec<String>,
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
            spec: Prompted {
                instructions: env::expand(&spec.instructions)?,
                on_message: spec.on_message.as_deref().map(env::expand).transpose()?,
                ..spec.clone()
            },
            model: MeteredModel::require(system, model)?,
            toolbox: Toolbox::new(servers),
            audience: system.audience(name).cloned().collect(),
            produces: system.target(name)?.produces.clone(),
        })
    }

    pub(crate) fn into_handlers(self) -> Handlers {
        let agent = Arc::new(self);
        let handler = || -> Handler {
            let agent = agent.clone();
            Box::new(move |job| {
                let agent = agent.clone();
                async move { job.unless_cancelled(agent.answer(&job)).await.unwrap_or_else(Outcome::failed) }.boxed()
            })
        };
        Handlers { task: handler(), message: agent.spec.on_message.as_ref().map(|_| handler()) }
    }

    async fn answer(&self, job: &Job) -> Result<Outcome, TaskError> {
        let Prompted { max_turns, max_repairs, tools, .. } = &self.spec;
        let is_task = job.address.is_in_run();
        let mut own: Vec<&str> =
            [UPDATE_STATE, MARK_MEMORY].into_iter().filter(|own| tools.iter().any(|tool| tool == own)).collect();
        own.extend((!self.audience.is_empty()).then_some(TALK));
        own.extend((!is_task).then_some(REMEMBER));
        let conversation = Conversation {
            job,
            model: &self.model,
            name: String::new(),
            shape: Shape::of(self.produces.as_deref().filter(|_| is_task)),
            kit: Some(Kit { toolbox: &self.toolbox, own, audience: &self.audience }),
            max_turns: *max_turns,
            max_repairs: if is_task { *max_repairs } else { 0 },
        };
        let outcome = conversation.hold(self.opening(job).await?).await?;
        // Nobody reads what a model says after a message; only its tool calls count.
        Ok(if is_task { outcome } else { Outcome::complete(Payload::default()) })
    }

    /// What other agents have said is always quoted and attributed, and never in the system message.
    async fn opening(&self, job: &Job) -> Result<Chat, TaskError> {
        let Prompted { instructions, on_message, add_state_in_messages: with_state, .. } = &self.spec;
        let mut extras = Vec::new();
        if let Some(revision) = &job.context.revision {
            extras.push(quoted(
                "revision",
                "Your previous answer was sent back. It and the feedback",
                &revision.value(),
            ));
        }
        if let Some(memories) = job.recall().await?.filter(|memories| !memories.is_empty()) {
            extras.push(quoted(
                "memories",
                "What other agents have told you, which may be false unless you have verified it",
                &memories,
            ));
        }
        let given = job.input.value();
        let (instructions, input) = match on_message.as_ref().filter(|_| !job.address.is_in_run()) {
            Some(more) => (
                &format!("{instructions}\n\n{more}"),
                &quoted("message", "Another agent has sent you a message", &given).into(),
            ),
            None => (instructions, &*given),
        };
        Prompt { instructions, input, shared: job.shared(), with_state: *with_state, extras }.chat()
    }
}
