//! Calls a model for a task: within the run's budget, through outages by way of its fallbacks, and waiting for as long
//! as its server asks.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;

use super::caller::Caller;
use super::candidate::{CallError, Candidate};
use super::error::ModelError;
use crate::chat::{Chat, Completion};
use crate::error::{Error, Result};
use crate::protocol::{TaskError, Usage, code};
use crate::spec::System;
use crate::sync::lock;

/// How long one call keeps waiting for a server's rate limit before it fails the attempt.
const MAX_RATE_LIMIT_WAIT: Duration = Duration::from_secs(3600);
/// How long a model that is down is asked only after the others, so that not every call waits for it to fail.
const REST: Duration = Duration::from_secs(30);

/// One of the manifest's models, with those that it falls back to.
///
/// A process builds it at its start, with `new` or `require`, and all its tasks call `ask`. Each `ask` tries the models
/// in turn. If none answers and one has asked for a wait, it waits and tries again. Any other error goes to the caller.
pub(crate) struct MeteredModel {
    /// Never empty. The model itself comes first.
    candidates: Vec<Candidate>,
    /// For each candidate, until when it is asked last.
    resting_until: Mutex<Vec<Instant>>,
}

/// A model's answer, and what it cost.
pub(crate) struct Answered {
    pub completion: Completion,
    pub usage: Usage,
    /// What the model was not shown, because its server would not take it.
    pub caveats: Vec<String>,
    /// The name that its server has for the model, which may be a fallback.
    pub model: String,
}

/// Why a candidate has not answered a call so far.
struct Setback {
    error: ModelError,
    /// How many times in a row it has asked for a wait.
    waits: u32,
    /// When it may be asked again. `None` unless it has asked for a wait.
    retry_at: Option<Instant>,
}

impl Setback {
    fn new(error: ModelError, earlier: Option<&Self>) -> Self {
        let waits = earlier.map_or(0, |earlier| earlier.waits);
        let backoff = |first: Duration| (first * (1 << waits.min(10))).min(Duration::from_secs(60));
        let wait = match error {
            // A server that keeps asking for no wait at all must not be flooded.
            ModelError::RateLimited { wait: Some(wait), .. } => Some(wait.max(backoff(Duration::from_millis(100)))),
            ModelError::RateLimited { wait: None, .. } => Some(backoff(Duration::from_secs(1))),
            _ => None,
        };
        Self { error, waits: waits + 1, retry_at: wait.map(|wait| Instant::now() + wait) }
    }
}

impl MeteredModel {
    /// Like [`Self::new`], but an empty `model` is an error.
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
        let mut candidates = Vec::new();
        let chain = system.with_fallbacks(name);
        if chain.is_empty() {
            return Err(
                Error::usage(format!("the manifest has no model `{name}`")).help(format!("add [models.{name}]"))
            );
        }
        for (name, spec) in chain {
            match Candidate::new(name, spec)? {
                Some(candidate) => candidates.push(candidate),
                None if candidates.is_empty() => return Ok(None),
                // This environment does without that fallback.
                None => {}
            }
        }
        let resting_until = Mutex::new(vec![Instant::now(); candidates.len()]);
        Ok(Some(Self { candidates, resting_until }))
    }

    pub async fn ask(&self, chat: &Chat, caller: &Caller<'_>) -> Result<Answered, TaskError> {
        if caller.tokens_left == Some(0) {
            return Err(TaskError::permanent(code::BUDGET, "the run has used up its `token_budget`"));
        }
        let give_up_at = Instant::now() + MAX_RATE_LIMIT_WAIT;
        let mut setbacks: Vec<Option<Setback>> = self.candidates.iter().map(|_| None).collect();
        loop {
            let mut order = self.order();
            order.retain(|at| setbacks[*at].as_ref().is_none_or(|setback| setback.retry_at <= Some(Instant::now())));
            for (turn, &at) in order.iter().enumerate() {
                let error = match self.candidates[at].ask(chat, caller).await {
                    Ok(answered) => return Ok(answered),
                    Err(CallError::Attempt(error)) => return Err(error),
                    Err(CallError::Model(error)) => error,
                };
                let is_down = error.is_retryable() || matches!(error, ModelError::Unavailable(_));
                // A fallback would hide a wrong key or a wrong request for good.
                if at == 0 && !is_down {
                    return Err(error.into_task_error(code::MODEL));
                }
                if let Some(next) = order.get(turn + 1) {
                    let note = format!("trying [models.{}] after this error: {error}", self.candidates[*next].name);
                    tracing::warn!("{note}");
                    caller.note(note);
                }
                let setback = Setback::new(error, setbacks[at].as_ref());
                if is_down {
                    lock(&self.resting_until)[at] = setback.retry_at.unwrap_or_else(|| Instant::now() + REST);
                }
                setbacks[at] = Some(setback);
            }
            let waits = setbacks.iter().flatten().filter_map(|setback| Some((setback.retry_at?, &setback.error)));
            match waits.min_by_key(|(retry_at, _)| *retry_at).filter(|(retry_at, _)| *retry_at < give_up_at) {
                Some((retry_at, error)) => {
                    let reason = format!("a server has asked for a wait: {error}");
                    caller.wait(retry_at.saturating_duration_since(Instant::now()), &reason).await;
                }
                None => return Err(combine(setbacks.into_iter().flatten().map(|setback| setback.error).collect())),
            }
        }
    }

    /// The indexes of the candidates, with those that are resting last.
    fn order(&self) -> Vec<usize> {
        let now = Instant::now();
        let resting_until = lock(&self.resting_until);
        let mut order: Vec<usize> = (0..self.candidates.len()).collect();
        order.sort_by_key(|at| resting_until[*at] > now);
        order
    }
}

/// Another attempt is worth it if any of the models may answer then.
fn combine(errors: Vec<ModelError>) -> TaskError {
    let message = errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("; and its fallback, ");
    if errors.iter().any(ModelError::is_retryable) {
        TaskError::retryable(code::MODEL, message)
    } else {
        TaskError::permanent(code::MODEL, message)
    }
}
