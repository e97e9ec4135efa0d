//! The handlers of a `model` agent, which turn a job into a conversation.

use std::sync::Arc;

use futures_util::FutureExt;

use super::conversation::{Concluded, Conversation};
use super::tools::AgentTools;
use crate::agent::host::job::{Handler, Handlers, Job};
use crate::agent::host::turns::Turns;
use crate::bus::Descriptions;
use crate::chat::record::Setup;
use crate::chat::{AnswerShape, Chat, Prompt, history, quoted};
use crate::contract::Contract;
use crate::error::{Error, Result};
use crate::manifest::{Project, env};
use crate::model::{MeteredModel, ToolServer, Toolbox};
use crate::protocol::{Changes, Outcome, Payload, Status, TaskError};
use crate::spec::{ASK, MARK_MEMORY, ModelAgentSpec, REMEMBER, System, TALK, UPDATE_STATE};

pub(crate) struct ModelAgent {
    name: String,
    spec: ModelAgentSpec,
    /// The instructions as they are recorded, without the values of their variables.
    masked_instructions: String,
    model: MeteredModel,
    toolbox: Toolbox,
    /// The agents that this one may talk to.
    audience: Vec<String>,
    produces: Option<Arc<Contract>>,
}

impl ModelAgent {
    /// Reads the environment and finds the programs at once, so that a mistake stops the host and does not fail tasks.
    pub fn new(project: &Project, name: &str, spec: &ModelAgentSpec) -> Result<Self> {
        let system = &project.system;
        let model = system.agent(name)?.model.as_deref().ok_or_else(|| Error::usage("the agent names no model"))?;
        let mut servers = Vec::new();
        for (name, server) in system.mcp.iter().filter(|(name, _)| !spec.allowed(name).is_empty()) {
            servers.push((ToolServer::new(project, name, server)?, spec.allowed(name)));
        }
        Ok(Self {
            name: name.to_owned(),
            spec: ModelAgentSpec {
                instructions: env::expand(&spec.instructions)?,
                on_message: spec.on_message.as_deref().map(env::expand).transpose()?,
                ..spec.clone()
            },
            masked_instructions: env::expand_masked(&spec.instructions)?,
            model: MeteredModel::require(system, model)?,
            toolbox: Toolbox::new(servers),
            audience: system.audience(name).cloned().collect(),
            produces: system.target(name)?.produces.clone(),
        })
    }

    pub fn into_handlers(self, project: &Arc<Project>) -> Handlers {
        let agent = Arc::new(self);
        let handler = || -> Handler {
            let agent = agent.clone();
            let project = project.clone();
            Box::new(move |job| {
                let agent = agent.clone();
                let project = project.clone();
                async move {
                    let operations = &job.activity.operations;
                    // Each operation has a name of its own, so a replay need not wait for those that it skips.
                    operations.ignore_order();
                    job.unless_cancelled(operations.watch(agent.answer(&project.system, &job)))
                        .await
                        .unwrap_or_else(Outcome::failed)
                }
                .boxed()
            })
        };
        Handlers { task: handler(), message: agent.spec.on_message.as_ref().map(|_| handler()) }
    }

    async fn answer(&self, system: &System, job: &Job) -> Result<Outcome, TaskError> {
        let is_task = job.address.is_in_run();
        let descriptions = if is_task { self.descriptions(system, job).await? } else { Descriptions::new() };
        let (mut chat, mut setup) = self.first_prompt(job).await?;
        let kept_turns = system.agents[&self.name].history;
        let turns = Turns::of(job).filter(|_| kept_turns > 0);
        let mut caveats = Vec::new();
        if let Some(turns) = &turns {
            let earlier = turns.recall(kept_turns, history::read).await?;
            setup.history_turns = earlier.len();
            if earlier.iter().any(Option::is_none) {
                caveats.push("an earlier turn of the session cannot be read, so the model did not see it".to_owned());
            }
            let earlier: Vec<_> = earlier.into_iter().flatten().flatten().collect();
            chat.remembered = earlier.len();
            chat.messages.splice(0..0, earlier);
        }
        let conversation = Conversation {
            job,
            model: &self.model,
            name: String::new(),
            setup,
            shape: AnswerShape::of(self.produces.as_deref().filter(|_| is_task)),
            tools: Some(self.tools(system, &descriptions, is_task)),
            max_turns: self.spec.max_turns,
            max_repairs: if is_task { self.spec.max_repairs } else { 0 },
        };
        let Concluded { mut outcome, messages, changes } = conversation.hold(chat).await?;
        if !is_task {
            // The model's answer to a message is dropped. Only its tool calls have an effect.
            return Ok(Outcome::complete(Payload::default()));
        }
        let mut changes = Changes { states: changes, history: Vec::new() };
        if let Some(turns) = turns.filter(|_| outcome.status != Status::Failed) {
            let written = history::write(&messages);
            caveats.extend(written.caveat);
            changes.history.push(turns.record(written.text, written.with_files).await?);
        }
        outcome.caveats.extend(caveats);
        Ok(Outcome { changes: changes.pack(), ..outcome })
    }

    async fn descriptions(&self, system: &System, job: &Job) -> Result<Descriptions, TaskError> {
        let Some(bus) = job.bus() else { return Ok(Descriptions::new()) };
        let _working = job.activity.operations.other_work();
        bus.presence().pinned_descriptions(system, &system.agents[&self.name].calls, &job.address).await
    }

    /// The handler of a message belongs to no run, so it can neither ask a person nor call an agent.
    fn tools<'a>(&'a self, system: &'a System, descriptions: &'a Descriptions, is_task: bool) -> AgentTools<'a> {
        let is_listed = |name: &str| self.spec.tools.iter().any(|tool| tool == name);
        let built_in = [
            (UPDATE_STATE, is_listed(UPDATE_STATE)),
            (MARK_MEMORY, is_listed(MARK_MEMORY)),
            (ASK, is_listed(ASK) && is_task),
            (TALK, !self.audience.is_empty()),
            (REMEMBER, !is_task),
        ];
        AgentTools {
            system,
            toolbox: &self.toolbox,
            built_in: built_in.into_iter().filter_map(|(name, is_offered)| is_offered.then_some(name)).collect(),
            audience: &self.audience,
            calls: if is_task { &system.agents[&self.name].calls } else { &[] },
            descriptions,
            approve: &self.spec.approve,
        }
    }

    /// Text from other agents is always quoted and attributed, and never goes into the system message.
    async fn first_prompt(&self, job: &Job) -> Result<(Chat, Setup), TaskError> {
        let ModelAgentSpec { instructions, on_message, add_state_in_messages: with_state, .. } = &self.spec;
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
        let prompt = Prompt { instructions, input, shared: job.shared(), with_state: *with_state, extras };
        let masked_system = prompt.system(&self.masked_instructions)?;
        let chat = prompt.chat()?;
        let setup = Setup::of_prompt(&masked_system, &chat, Some(&given), str::to_owned);
        Ok((chat, setup))
    }
}
