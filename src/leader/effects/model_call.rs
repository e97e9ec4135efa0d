//! The effect that calls a team's model. The answer is stored in a result slot like any result, so no later owner pays
//! for the call again.

use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use serde_json::json;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::attempt::AttemptDriver;
use crate::bus::{OutgoingText, SentText, TextWriter, Within, retry_forever};
use crate::chat::record::{CallRecord, Setup};
use crate::chat::{Chat, Completion, describe_targets};
use crate::error::Result;
use crate::leader::Leader;
use crate::manifest::env;
use crate::model::{Answered, Caller, MeteredModel};
use crate::pause::Delay;
use crate::protocol::{Address, Body, LEADER, Outcome, Payload, Progress, TaskError, Timestamp, code};
use crate::run::{Input, Run};
use crate::spec::{Limits, System};
use crate::telemetry::TraceParent;

/// The manifest's models by name. A model that cannot be set up must not keep the leader from serving workflows, so its
/// error is kept for the run that needs the model.
pub(in crate::leader) type Models = HashMap<String, Result<MeteredModel>>;

pub(in crate::leader) fn load_models(system: &System) -> Models {
    system.models.keys().map(|name| (name.clone(), MeteredModel::require(system, name))).collect()
}

/// What a call needs from the run's state, copied out so that the effect can run on its own.
pub(super) struct ModelRequest {
    model: String,
    /// The conversation to send, or the error that becomes the attempt's result.
    chat: Result<Chat, TaskError>,
    members: Vec<String>,
    timeout: Duration,
    /// Whether to withhold the model's streamed text from clients.
    quiet: bool,
    earlier_setup_digest: Option<String>,
}

impl ModelRequest {
    /// Returns `None` unless the run is a team's.
    pub fn of(leader: &Leader, run: &Run) -> Option<Self> {
        let team = run.team()?;
        let instructions = env::expand(&team.instructions).map_err(|error| model_error(error.to_string()));
        let chat = instructions.and_then(|text| run.team_chat(&leader.project.system, &text));
        Some(Self {
            model: team.model.clone(),
            chat,
            members: team.members.clone(),
            timeout: team.policy.timeout.0,
            quiet: run.is_quiet(),
            earlier_setup_digest: run.team_setup_digest().map(str::to_owned),
        })
    }

    /// The output of the call: the model's answer, with the record of the request unless that makes it too large.
    fn output(&self, completion: &Completion, model: String, limits: &Limits) -> Payload {
        let setup = self.chat.as_ref().map(|chat| Setup::default().with_offer(chat)).unwrap_or_default();
        let record = CallRecord::new(model, Timestamp::now(), setup, self.earlier_setup_digest.as_deref());
        let mut output = json!(completion);
        output[CallRecord::KEY] = json!(record);
        let output = Payload::new(output);
        if limits.admit(&output).is_ok() { output } else { Payload::of(completion) }
    }
}

impl AttemptDriver {
    /// Calls the model, unless the attempt has a stored result already.
    pub async fn call_model_and_report(self, mut request: ModelRequest, trace: TraceParent) {
        let result = self.load_or_call_model(&mut request, trace).await;
        self.report_result(result);
    }

    async fn load_or_call_model(&self, request: &mut ModelRequest, trace: TraceParent) -> Result<Input> {
        let bus = &self.leader.bus;
        let address = &self.dispatch.address;
        let frame = match retry_forever("read a slot", || bus.results().get(LEADER, address)).await? {
            Some(frame) => frame,
            None => {
                self.describe_members(request).await;
                let result = Body::Result(Box::new(self.call_model(request, trace).await));
                retry_forever("store a model's answer", || bus.results().create(LEADER, address, result.clone()))
                    .await?
            }
        };
        self.leader.load_result(self.dispatch.task, &frame).await
    }

    /// The descriptions are pinned for the run as a whole, so every call to its model has the same tools.
    async fn describe_members(&self, request: &mut ModelRequest) {
        let Ok(chat) = &mut request.chat else { return };
        let Leader { bus, project, .. } = &*self.leader;
        let run = Address::of_run(&self.dispatch.address.root, &self.dispatch.address.run);
        match bus.presence().pinned_descriptions(&project.system, &request.members, &run).await {
            Ok(descriptions) => describe_targets(&mut chat.tools, &descriptions),
            Err(error) => request.chat = Err(error),
        }
    }

    /// Does what an agent's host does for a task: reports the start, relays progress, and builds the outcome.
    async fn call_model(&self, request: &ModelRequest, trace: TraceParent) -> Outcome {
        let Self { leader, dispatch, .. } = self;
        let bus = &leader.bus;
        let address = &dispatch.address;
        let started_at = Timestamp::now();
        let replica = leader.replica.id.clone();
        self.report(Input::Acked {
            task: dispatch.task,
            attempt: address.attempt,
            replica: replica.clone(),
            extensions: 0,
        });
        let (progress, mut reports) = mpsc::channel(256);
        let delay = &Delay::default();
        let text = &OutgoingText::new(SentText::default(), bus.limits.payload.0);
        // `ask` owns the sender, so `relay` ends when `ask` does.
        let ask = async move {
            let model = match leader.models.get(&request.model) {
                Some(Ok(model)) => model,
                Some(Err(error)) => return Err(model_error(error.to_string())),
                None => return Err(model_error(format!("the manifest has no model `{}`", request.model))),
            };
            let waiting = &watch::Sender::new(0);
            let tokens_left = dispatch.body.tokens_left;
            let timeout = Some(request.timeout);
            let within = Within::default().and("call");
            let caller =
                Caller { bus, address, trace, progress: &progress, text, within, waiting, delay, tokens_left, timeout };
            model.ask(request.chat.as_ref().map_err(TaskError::clone)?, &caller).await
        };
        let send =
            |progress| bus.live().send_to_watchers(address, Progress { step: dispatch.body.step.clone(), ..progress });
        let relay = async {
            while let Some(note) = reports.recv().await {
                send(note).await;
            }
            text.close();
        };
        let store_text = async {
            // Nothing records whether an earlier owner has begun this call.
            let mut writer = TextWriter::new(bus, address, text, false);
            while !request.quiet
                && let Some(announcements) = writer.store_next().await
            {
                for announcement in announcements {
                    send(announcement).await;
                }
            }
        };
        let (answered, (), ()) = tokio::select! {
            ended = async { tokio::join!(ask, relay, store_text) } => ended,
            never = self.keep_reporting(delay) => match never {},
        };
        let mut outcome = match answered {
            Ok(Answered { completion, usage, caveats, model }) => {
                let output = request.output(&completion, model, &bus.limits);
                let mut outcome = Outcome { caveats, ..Outcome::complete(output) };
                outcome.metadata.usage = Some(usage);
                outcome
            }
            Err(error) => Outcome::failed(error),
        };
        outcome.metadata.replica = Some(replica);
        outcome.metadata.started_at = Some(started_at);
        outcome.metadata.duration_ms = Some(Timestamp::now().since(started_at).as_millis() as u64);
        outcome
    }

    /// Tells the run of a delay as often as an agent's heartbeats would.
    async fn keep_reporting(&self, delay: &Delay) -> Infallible {
        loop {
            sleep(self.leader.bus.limits.heartbeat.0).await;
            self.report_stall(delay.reason());
        }
    }
}

fn model_error(message: String) -> TaskError {
    TaskError::permanent(code::MODEL, message)
}
