//! A call to a team's model. Its answer goes into a slot like any result, so no later owner pays for it again.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::attempt::Attempt;
use crate::bus::retry_forever;
use crate::chat::Chat;
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::manifest::env;
use crate::model::{Answered, Caller, MeteredModel};
use crate::protocol::{Body, LEADER, Outcome, Payload, Progress, TaskError, Timestamp, code};
use crate::run::{Input, Run};
use crate::spec::System;
use crate::telemetry::TraceParent;

/// A leader serves workflows whatever is wrong with a model, so the error waits for the run that needs it.
pub(crate) type Models = HashMap<String, Result<MeteredModel>>;

pub(crate) fn models(system: &System) -> Models {
    system.models.keys().map(|name| (name.clone(), MeteredModel::require(system, name))).collect()
}

pub(super) struct Question {
    model: String,
    chat: Result<Chat, TaskError>,
    timeout: Duration,
    quiet: bool,
}

impl Question {
    pub fn of(leader: &Leader, run: &Run) -> Option<Self> {
        let team = run.team()?;
        let instructions =
            env::expand(&team.instructions).map_err(|error| TaskError::permanent(code::MODEL, error.to_string()));
        let chat = instructions.and_then(|text| run.briefing(&leader.project.system, &text));
        Some(Self { model: team.model.clone(), chat, timeout: team.policy.timeout.0, quiet: run.is_quiet() })
    }
}

impl Attempt {
    pub async fn think(self, question: Question, trace: TraceParent) {
        let (leader, address) = (&self.leader, &self.dispatch.address);
        let thought = async {
            let frame = match retry_forever("read a slot", || leader.bus.results().get(LEADER, address)).await? {
                Some(frame) => frame,
                None => {
                    let result = Body::Result(Box::new(self.consult(&question, trace).await));
                    retry_forever("store a model's answer", || {
                        leader.bus.results().create(LEADER, address, result.clone())
                    })
                    .await?
                }
            };
            leader.returned(self.dispatch.task, &frame).await
        };
        self.conclude(thought.await);
    }

    async fn consult(&self, question: &Question, trace: TraceParent) -> Outcome {
        let (leader, dispatch, started_at) = (&self.leader, &self.dispatch, Timestamp::now());
        let (bus, address, replica) = (&leader.bus, &dispatch.address, leader.replica.id.clone());
        self.tell(Input::Acked {
            task: dispatch.task,
            attempt: address.attempt,
            replica: replica.clone(),
            extensions: 0,
        });
        let (progress, mut reports) = mpsc::channel(256);
        let ask = async move {
            let unusable = |error: &Error| TaskError::permanent(code::MODEL, error.to_string());
            let gone = || TaskError::permanent(code::MODEL, format!("the manifest has no model `{}`", question.model));
            let model = leader.models.get(&question.model).ok_or_else(gone)?.as_ref().map_err(unusable)?;
            let (waiting, tokens_left, timeout) =
                (&watch::Sender::new(0), dispatch.body.tokens_left, Some(question.timeout));
            let caller = Caller { bus, address, trace, progress: &progress, waiting, tokens_left, timeout };
            model.ask(question.chat.as_ref().map_err(TaskError::clone)?, &caller).await
        };
        let relay = async {
            while let Some(report) = reports.recv().await {
                if !question.quiet || report.chunk.is_none() {
                    bus.live().send_to_watchers(address, Progress { step: dispatch.body.step.clone(), ..report }).await;
                }
            }
        };
        let mut outcome = match tokio::join!(ask, relay).0 {
            Ok(Answered { completion, usage }) => {
                let mut outcome = Outcome::complete(Payload::of(&completion));
                outcome.metadata.usage = Some(usage);
                outcome
            }
            Err(fault) => Outcome::failed(fault),
        };
        (outcome.metadata.replica, outcome.metadata.started_at) = (Some(replica), Some(started_at));
        outcome.metadata.duration_ms = Some(Timestamp::now().since(started_at).as_millis() as u64);
        outcome
    }
}
