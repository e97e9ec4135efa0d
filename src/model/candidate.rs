//! Calls one model, adapted to what its server can do.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::timeout;

use super::adapt::Adaptation;
use super::caller::Caller;
use super::client::ModelClient;
use super::endpoint::Endpoint;
use super::error::ModelError;
use super::metered::Answered;
use super::span::Exchange;
use super::{emulate, files, usage};
use crate::bus::retry_forever;
use crate::chat::{Chat, NativeTurn, ToolChoice};
use crate::error::{Error, Result};
use crate::manifest::env;
use crate::protocol::{TaskError, Timestamp, Usage, code};
use crate::spec::{self, Api};
use crate::telemetry::METRICS;

/// One `[models.NAME]`: the model that an agent names, or one that it falls back to.
///
/// Each `ask` waits for its turn under `requests_per_minute`, checks that the attempt is not cancelled, and sends the
/// request. It repeats those steps if the server turns out not to take tools, a schema, the API, or all
/// of the session's history.
pub(super) struct Candidate {
    /// Its name in the manifest.
    pub name: String,
    spec: spec::Model,
    client: ModelClient,
    /// Whether tool calls must be emulated, as the manifest or an error of the server has said.
    lacks_tools: AtomicBool,
    /// Makes the tasks of one process reserve their turns one at a time, so that their writes to the broker do not
    /// conflict.
    booking: Mutex<()>,
}

pub(super) enum CallError {
    Model(ModelError),
    /// The attempt cannot go on with any model.
    Attempt(TaskError),
}

impl From<TaskError> for CallError {
    fn from(error: TaskError) -> Self {
        Self::Attempt(error)
    }
}

impl Candidate {
    /// `None` if the manifest's `model` is empty in this process's environment.
    pub fn new(name: &str, spec: &spec::Model) -> Result<Option<Self>> {
        let Some(endpoint) = Endpoint::new(spec)? else { return Ok(None) };
        Ok(Some(Self {
            name: name.to_owned(),
            spec: spec.clone(),
            client: ModelClient::new(endpoint)?,
            lacks_tools: AtomicBool::new(spec.tool_calling == Some(false)),
            booking: Mutex::new(()),
        }))
    }

    pub async fn ask(&self, asked: &Chat, caller: &Caller<'_>) -> Result<Answered, CallError> {
        let endpoint = &self.client.endpoint;
        let mut api = endpoint.api_for(asked);
        let mut may_switch_api = true;
        let mut chat = files::prepare(asked, true).map_err(CallError::Model)?;
        let mut adaptation = Adaptation::new(asked, self.lacks_tools.load(Ordering::Relaxed));
        let mut discarded = Usage::default();
        let mut caveats = BTreeSet::new();
        loop {
            self.await_turn(caller).await?;
            let sent = adaptation.apply(&chat);
            let emulated = adaptation.emulates(&chat);
            match self.exchange(api, &sent, caller, !emulated).await {
                // The server has ignored `tool_choice`.
                Ok(answered) if adaptation.keeps_tools && !answered.completion.calls.is_empty() => {
                    discarded.add(&answered.usage);
                    adaptation.keeps_tools = false;
                }
                Ok(mut answered) => {
                    answered.usage.add(&discarded);
                    answered.caveats = caveats.into_iter().map(str::to_owned).collect();
                    return Ok(if emulated {
                        self.read_emulated(api, &chat, caller, answered).await?
                    } else {
                        answered
                    });
                }
                // Some servers take tools or a schema, but not both.
                Err(ModelError::NoTools(_) | ModelError::NoSchema(_)) if adaptation.keeps_tools => {
                    adaptation.keeps_tools = false;
                }
                Err(ModelError::NoTools(_)) if !sent.tools.is_empty() && self.spec.tool_calling.is_none() => {
                    tracing::info!("model `{}` cannot call tools, so it names them in JSON", endpoint.model);
                    self.lacks_tools.store(true, Ordering::Relaxed);
                    adaptation.lacks_tools = true;
                }
                Err(ModelError::NoSchema(_)) if sent.schema.is_some() => adaptation.enforces_schema = false,
                // A file from an earlier turn must not fail every later turn of its session.
                Err(ModelError::NoFiles(_) | ModelError::Permanent(_)) if has_remembered_files(&chat) => {
                    caveats.insert("the model did not see the files of earlier turns, which its server refused");
                    chat = files::prepare(&chat, false).map_err(CallError::Model)?;
                }
                Err(error @ ModelError::TooLong(_)) if chat.remembered > 0 => {
                    tracing::warn!("leaving out the older half of the session's turns, after this error: {error}");
                    caveats.insert("the model did not see the oldest turns of its history, which did not fit");
                    chat.forget_older_half();
                }
                Err(error) => match self.other_api(api, &error).filter(|_| may_switch_api) {
                    Some(other) => {
                        tracing::info!("trying the API `{}` after this error: {error}", other.name());
                        may_switch_api = false;
                        api = other;
                    }
                    None => return Err(CallError::Model(self.add_remedy(api, &chat, error))),
                },
            }
        }
    }

    /// The API to try if `api` was Muster's choice and not the manifest's, and the server refuses it.
    fn other_api(&self, api: Api, error: &ModelError) -> Option<Api> {
        let endpoint = &self.client.endpoint;
        match error {
            ModelError::WrongApi(_) | ModelError::Permanent(_) if api != endpoint.first_api() => {
                Some(endpoint.first_api())
            }
            ModelError::WrongApi(_) if api == Api::Responses && endpoint.api.is_none() => Some(Api::Chat),
            _ => None,
        }
    }

    /// Reads the tool calls that a model has written as JSON. If it had to make one and has not, it is asked again with
    /// the start of the call already written. If that fails too, the first answer stands.
    ///
    /// It is asked again only under Anthropic's API. Ollama ignores a schema under that API, and no other lets a
    /// request begin the answer.
    async fn read_emulated(
        &self,
        api: Api,
        chat: &Chat,
        caller: &Caller<'_>,
        mut answered: Answered,
    ) -> Result<Answered, TaskError> {
        answered.completion = emulate::restore(chat, answered.completion);
        let lacks_call = chat.tool_choice == ToolChoice::Required && answered.completion.calls.is_empty();
        if lacks_call && api == Api::Messages && caller.tokens_left.is_none_or(|left| left > answered.usage.tokens()) {
            self.await_turn(caller).await?;
            let mut sent = Adaptation { lacks_tools: true, enforces_schema: false, keeps_tools: false }.apply(chat);
            sent.messages.push(emulate::prefill());
            if let Ok(Answered { completion, usage, .. }) = self.exchange(api, &sent, caller, false).await {
                answered.usage.add(&usage);
                if let Some(call) = emulate::restore_prefilled(chat, &completion.text) {
                    answered.completion = call;
                    answered.completion.native = completion.native.as_ref().map(NativeTurn::without_content);
                }
            }
        }
        caller.stream(&answered.completion.text);
        Ok(answered)
    }

    /// Waits for the rate limit, and then fails if the attempt is cancelled. The result slot is read after the wait, so
    /// that no request follows a cancel, even one whose notification has not arrived.
    async fn await_turn(&self, caller: &Caller<'_>) -> Result<(), TaskError> {
        let bus = caller.bus;
        let broker_error = |error: Error| TaskError::retryable(code::MODEL, error.to_string());
        if let Some(rate) = self.spec.requests_per_minute {
            let booking = self.booking.lock().await;
            let booked = retry_forever("book a turn", || {
                bus.rate_limits().reserve_model_call(&self.name, Duration::from_secs(60) / rate.get())
            })
            .await;
            drop(booking);
            let reason = format!("[models.{}] has reached its `requests_per_minute`", self.name);
            caller.wait(booked.map_err(broker_error)?, &reason).await;
        }
        match retry_forever("read a slot", || bus.results().get(bus.identity(), caller.address))
            .await
            .map_err(broker_error)?
        {
            Some(_) => Err(TaskError::permanent(code::CANCELLED, "the task was cancelled")),
            None => Ok(()),
        }
    }

    async fn exchange(
        &self,
        api: Api,
        chat: &Chat,
        caller: &Caller<'_>,
        streams: bool,
    ) -> Result<Answered, ModelError> {
        let endpoint = &self.client.endpoint;
        let start = Timestamp::now();
        let mut on_text = |text: &str| {
            if streams {
                caller.stream(text);
            }
        };
        let limit = caller.timeout.unwrap_or(Duration::MAX);
        let result = timeout(limit, self.client.chat(api, chat, &mut on_text)).await.unwrap_or_else(|_| {
            let limit = spec::HumanDuration(limit);
            Err(ModelError::Retryable(format!("model `{}` timed out after {limit}", endpoint.model)))
        });
        if result.is_err() {
            caller.retract_text();
        }
        let result = result.map(|reply| {
            let usage = usage::measure(&self.spec, chat, &reply, Timestamp::now().since(start));
            (reply, usage)
        });
        Exchange { endpoint, api, chat, start, result: &result }.emit_span(caller.trace);
        let (reply, usage) = result?;
        METRICS.tokens.add(&[("model", &self.name), ("type", "input")], usage.input_tokens);
        METRICS.tokens.add(&[("model", &self.name), ("type", "output")], usage.output_tokens);
        Ok(Answered { completion: reply.completion, usage, caveats: Vec::new(), model: endpoint.model.clone() })
    }

    fn add_remedy(&self, api: Api, chat: &Chat, error: ModelError) -> ModelError {
        let unset_key = self.spec.api_key_env.as_ref().filter(|name| env::var(name).is_none());
        let remedy = match (&error, unset_key) {
            (ModelError::WrongApi(_), _) if api != Api::Messages => {
                let other = if api == Api::Chat { Api::Responses } else { Api::Chat };
                format!("set `api = \"{}\"` in [models.{}]", other.name(), self.name)
            }
            (ModelError::Permanent(_), Some(name)) => format!("{name} is not set"),
            (ModelError::Permanent(_), None) if chat.remembered > 0 => {
                "the request held earlier turns of the session; if one of them is the cause, use a new session"
                    .to_owned()
            }
            _ => return error,
        };
        error.reword(|message| format!("{message} ({remedy})"))
    }
}

fn has_remembered_files(chat: &Chat) -> bool {
    files::of(chat.messages.get(..chat.remembered).unwrap_or_default()).next().is_some()
}
