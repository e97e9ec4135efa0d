//! One answer from a model, as a task gets it: paced, counted, traced, and within what the server can do.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::trace::SpanKind;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};

use super::{Chat, Completion, Endpoint, Model, ModelError, Provider, emulate, schema};
use crate::bus::{Bus, retry_forever};
use crate::error::{Error, Result};
use crate::manifest::env;
use crate::pause::Pause;
use crate::protocol::{Address, Progress, TaskError, Timestamp, Usage, code, new_id};
use crate::spec::{self, System};
use crate::telemetry::{METRICS, Span, TraceParent, content, tokens};

/// How long one call waits out rate limits before it costs an attempt after all.
const PATIENCE: Duration = Duration::from_secs(3600);

pub(crate) struct MeteredModel {
    /// Its name in the manifest.
    name: String,
    spec: spec::Model,
    provider: Provider,
    client: Model,
    lacks_tools: AtomicBool,
    /// Tasks of one process book their turns one by one, so that they do not collide on the broker.
    booking: Mutex<()>,
}

/// The attempt that a call is made for.
pub(crate) struct Caller<'a> {
    pub bus: &'a Bus,
    pub address: &'a Address,
    pub trace: TraceParent,
    pub progress: &'a mpsc::Sender<Progress>,
    /// Counts the attempt's calls that wait for their turn. Its timeout stands still meanwhile.
    pub waiting: &'a watch::Sender<u32>,
    pub tokens_left: Option<u64>,
    /// For one request, where the attempt as a whole has no timeout.
    pub timeout: Option<Duration>,
}

/// A stored format: checkpoints hold it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answered {
    pub completion: Completion,
    pub usage: Usage,
}

impl MeteredModel {
    /// For what cannot work without its model.
    pub fn require(system: &System, name: &str) -> Result<Self> {
        Self::new(system, name)?.ok_or_else(|| {
            let written = system.models.get(name).map_or("", |model| &model.model);
            let variable = written.strip_prefix("${").and_then(|rest| rest.split([':', '}']).next());
            let place = variable.map_or(format!("`model` under [models.{name}]"), str::to_owned);
            Error::usage(format!("no model is named in [models.{name}]")).help(format!(
                "set {place} to a model that your server has; with Ollama, `ollama pull qwen3` gets one called qwen3, \
                 and `base_url` is http://127.0.0.1:11434/v1"
            ))
        })
    }

    /// `None` if the manifest's `model` is empty in this process's environment.
    pub fn new(system: &System, name: &str) -> Result<Option<Self>> {
        let unknown =
            || Error::usage(format!("the manifest has no model `{name}`")).help(format!("add [models.{name}]"));
        let mut spec = system.models.get(name).ok_or_else(unknown)?.clone();
        spec.model = env::expand(&spec.model)?;
        if spec.model.trim().is_empty() {
            return Ok(None);
        }
        let provider = Provider::parse(&env::expand(&spec.provider)?).map_err(|problem| problem.error)?;
        let base_url = spec.base_url.as_deref().map(env::expand).transpose()?.filter(|url| !url.is_empty());
        let home = if provider == Provider::OpenAi { "https://api.openai.com/v1" } else { "https://api.anthropic.com" };
        let client = Model::new(Endpoint {
            provider,
            base_url: base_url.unwrap_or_else(|| home.to_owned()),
            model: spec.model.clone(),
            api_key: spec.api_key_env.as_deref().and_then(env::var),
            max_tokens: spec.max_tokens.map(u32::from),
            temperature: spec.temperature,
            stall_after: spec.stall_timeout.map_or(Duration::from_secs(120), |span| span.0),
        })?;
        let lacks_tools = AtomicBool::new(spec.tool_calling == Some(false));
        Ok(Some(Self { name: name.to_owned(), spec, provider, client, lacks_tools, booking: Mutex::new(()) }))
    }

    pub async fn ask(&self, chat: &Chat, caller: &Caller<'_>) -> Result<Answered, TaskError> {
        if caller.tokens_left == Some(0) {
            return Err(TaskError::permanent(code::BUDGET, "the run has used up its `token_budget`"));
        }
        let (mut constrained, began, mut pause) = (true, Instant::now(), Duration::from_secs(1));
        loop {
            self.await_turn(caller).await?;
            let emulated = !chat.tools.is_empty() && self.lacks_tools.load(Ordering::Relaxed);
            let sent = adapt(chat, emulated, constrained);
            match self.exchange(&sent, caller, !emulated).await {
                Ok(Answered { completion, usage }) if emulated => {
                    let mut answered = Answered { completion: emulate::restore(chat, completion), usage };
                    if chat.require_tool && answered.completion.calls.is_empty() {
                        self.insist(chat, caller, &mut answered).await?;
                    }
                    caller.stream(answered.completion.text.clone()).await;
                    return Ok(answered);
                }
                Ok(answered) => return Ok(answered),
                Err(ModelError::NoTools(_)) if !sent.tools.is_empty() && self.spec.tool_calling.is_none() => {
                    tracing::info!("model `{}` cannot call tools, so it names them in JSON", self.spec.model);
                    self.lacks_tools.store(true, Ordering::Relaxed);
                }
                Err(ModelError::NoSchema(_)) if sent.schema.is_some() => constrained = false,
                Err(ModelError::RateLimited { wait, .. }) if began.elapsed() + wait.unwrap_or(pause) < PATIENCE => {
                    caller.wait(wait.unwrap_or(pause).max(Duration::from_millis(100)), "the server's rate limit").await;
                    pause = (pause * 2).min(Duration::from_secs(60));
                }
                Err(error) => return Err(self.fault(error)),
            }
        }
    }

    /// Asks once more for a call, with the start of it written. Ollama ignores a schema under Anthropic's protocol,
    /// which alone lets a request begin the answer. If this fails too, the first answer stands.
    async fn insist(&self, chat: &Chat, caller: &Caller<'_>, first: &mut Answered) -> Result<(), TaskError> {
        if self.provider != Provider::Anthropic || caller.tokens_left.is_some_and(|left| left <= first.usage.tokens()) {
            return Ok(());
        }
        self.await_turn(caller).await?;
        let mut sent = adapt(chat, true, false);
        sent.messages.push(emulate::begun());
        if let Ok(Answered { completion, usage }) = self.exchange(&sent, caller, false).await {
            first.usage.add(&usage);
            if let Some(call) = emulate::restore_begun(chat, &completion.text) {
                first.completion = call;
            }
        }
        Ok(())
    }

    /// The slot is read last, so that no request follows a cancel, whether or not word of it has come.
    async fn await_turn(&self, caller: &Caller<'_>) -> Result<(), TaskError> {
        let (bus, broken) = (caller.bus, |error: Error| TaskError::retryable(code::MODEL, error.to_string()));
        if let Some(rate) = self.spec.requests_per_minute {
            let alone = self.booking.lock().await;
            let booked = retry_forever("book a turn", || {
                bus.rate_limits().reserve_model_call(&self.name, Duration::from_secs(60) / rate.get())
            })
            .await;
            drop(alone);
            caller.wait(booked.map_err(broken)?, "`requests_per_minute`").await;
        }
        match retry_forever("read a slot", || bus.results().get(bus.identity(), caller.address))
            .await
            .map_err(broken)?
        {
            Some(_) => Err(TaskError::permanent(code::CANCELLED, "the task was cancelled")),
            None => Ok(()),
        }
    }

    async fn exchange(&self, chat: &Chat, caller: &Caller<'_>, streams: bool) -> Result<Answered, ModelError> {
        // Text that finds the queue full goes out with the next piece, so that a watcher's copy has no holes.
        let (start, mut unsent) = (Timestamp::now(), String::new());
        let mut on_text = |text: &str| {
            unsent.push_str(if streams { text } else { "" });
            while !unsent.is_empty()
                && let Ok(permit) = caller.progress.try_reserve()
            {
                permit.send(next_chunk(&mut unsent));
            }
        };
        let limit = caller.timeout.unwrap_or(Duration::MAX);
        let said = timeout(limit, self.client.chat(chat, &mut on_text)).await.unwrap_or_else(|_| {
            Err(ModelError::Retryable(format!(
                "model `{}` timed out after {}",
                self.spec.model,
                spec::HumanDuration(limit)
            )))
        });
        caller.stream(unsent).await;
        let said = said.map(|completion| Answered { usage: self.usage(chat, &completion, start), completion });
        self.trace(caller, start, chat, &said);
        for (kind, count) in
            said.iter().flat_map(|said| [("input", said.usage.input_tokens), ("output", said.usage.output_tokens)])
        {
            METRICS.tokens.add(&[("model", &self.name), ("type", kind)], count);
        }
        said
    }

    fn usage(&self, chat: &Chat, completion: &Completion, start: Timestamp) -> Usage {
        // About four bytes a token. A budget that a silent server could not exhaust would be no budget.
        let guess = |text: serde_json::Value| text.to_string().len().div_ceil(4) as u64;
        let input_tokens = completion.input_tokens.unwrap_or_else(|| guess(serde_json::json!(chat)));
        let output_tokens =
            completion.output_tokens.unwrap_or_else(|| guess(serde_json::json!((&completion.text, &completion.calls))));
        let costs = [(self.spec.input_price, input_tokens), (self.spec.output_price, output_tokens)];
        Usage {
            calls: 1,
            input_tokens,
            output_tokens,
            model_ms: Timestamp::now().since(start).as_millis() as u64,
            cost: costs
                .into_iter()
                .filter_map(|(price, tokens)| Some(price? * tokens as f64 / 1e6))
                .reduce(|a, b| a + b),
            estimated: completion.input_tokens.and(completion.output_tokens).is_none(),
        }
    }

    fn trace(&self, caller: &Caller<'_>, start: Timestamp, chat: &Chat, said: &Result<Answered, ModelError>) {
        Span::emit(|| {
            let mut attributes = vec![
                KeyValue::new("gen_ai.operation.name", "chat"),
                KeyValue::new(
                    "gen_ai.provider.name",
                    if self.provider == Provider::OpenAi { "openai" } else { "anthropic" },
                ),
                KeyValue::new("gen_ai.request.model", self.spec.model.clone()),
            ];
            attributes.extend(said.iter().flat_map(|said| tokens(&said.usage)));
            attributes.extend(content("muster.input", chat));
            attributes.extend(said.iter().filter_map(|said| content("muster.output", &said.completion)));
            Some(Span {
                id: TraceParent::derive(Some(caller.trace), &new_id()),
                parent: Some(caller.trace),
                name: format!("chat {}", self.spec.model),
                kind: SpanKind::Client,
                start,
                end: Timestamp::now(),
                attributes,
                fault: said.as_ref().err().map(|error| error.clone().into_fault(code::MODEL)),
            })
        });
    }

    fn fault(&self, error: ModelError) -> TaskError {
        match self.spec.api_key_env.as_ref().filter(|name| env::var(name).is_none()) {
            Some(name) if matches!(error, ModelError::Permanent(_)) => {
                error.reword(|words| format!("{words} ({name} is not set)"))
            }
            _ => error,
        }
        .into_fault(code::MODEL)
    }
}

/// The chat as this server can take it.
fn adapt(chat: &Chat, emulated: bool, constrained: bool) -> Chat {
    let mut sent = match chat.tools.is_empty() {
        true => Chat { messages: emulate::flatten(chat), ..chat.clone() },
        false if emulated => emulate::prepare(chat),
        false => chat.clone(),
    };
    sent.expects_json = sent.schema.is_some();
    // A local server that enforces a schema leaves the model no way to call a tool.
    if let Some(schema) = sent.schema.take_if(|_| !constrained || !sent.tools.is_empty()) {
        sent.system = schema::in_words(&sent.system, &schema);
    }
    sent
}

/// Takes as much text as one PROGRESS should carry.
fn next_chunk(text: &mut String) -> Progress {
    let end = text.char_indices().nth(16_000).map_or(text.len(), |(at, _)| at);
    Progress { chunk: Some(text.drain(..end).collect()), ..Progress::default() }
}

impl Caller<'_> {
    async fn stream(&self, mut text: String) {
        while !text.is_empty() && self.progress.send(next_chunk(&mut text)).await.is_ok() {}
    }

    async fn wait(&self, time: Duration, reason: &str) {
        if time.is_zero() {
            return;
        }
        if time >= Duration::from_secs(1) {
            let note = Some(format!("waiting {:.0} s for {reason}", time.as_secs_f64()));
            let _ = self.progress.try_send(Progress { note, ..Progress::default() });
        }
        let _pause = Pause::new(self.waiting);
        sleep(time).await;
    }
}
