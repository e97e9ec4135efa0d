//! A model, as a Rust handler uses it.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::reply::Failure;
use super::task::Task;
use crate::agent::host::job::Job;
use crate::agent::kinds::model::conversation::Conversation;
use crate::chat::record::Setup;
use crate::chat::{AnswerShape, Prompt};
use crate::contract::Schema;
use crate::model::MeteredModel;
use crate::protocol::{Payload, TaskError, code, digest};

/// The model that the manifest gives to the agent, for one task.
///
/// Its calls are rate-limited, counted, streamed and checkpointed like those of a `model` agent. So if a task asks the
/// same question twice, the model is called once.
pub struct Model<'a> {
    job: &'a Job,
    model: &'a MeteredModel,
}

impl<I> Task<I> {
    /// `None` if the agent has no `model` in the manifest, or that model has no name in this environment.
    pub fn model(&self) -> Option<Model<'_>> {
        self.job.resources.model.as_ref().map(|model| Model { job: &self.job, model })
    }
}

impl Model<'_> {
    /// Asks for an answer of type `T`. If the answer does not fit, the model is asked to repair it up to two times, and
    /// after that the call fails.
    ///
    /// ```no_run
    /// # async fn translate(task: muster::Task<String>) -> Result<String, muster::Failure> {
    /// let model = task.model().ok_or(muster::Failure::permanent("name a model in the manifest"))?;
    /// let french: String = model.ask("Translate this into French.", &task.input).await?;
    /// # Ok(french) }
    /// ```
    pub async fn ask<T: DeserializeOwned + JsonSchema>(
        &self,
        instructions: &str,
        input: &impl Serialize,
    ) -> Result<T, Failure> {
        let job = self.job;
        let input = crate::json::to_value(input).map_err(Failure::permanent)?;
        let schema = schemars::schema_for!(T).to_value();
        let name = digest(json!([instructions, input, schema]).to_string().as_bytes());
        let is_text = schema == schemars::schema_for!(String).to_value();
        let schema = if is_text { None } else { Some(Schema::compile(schema).map_err(Failure::permanent)?) };
        let chat = Prompt { instructions, input: &input, shared: job.shared(), with_state: false, extras: Vec::new() }
            .chat()
            .map_err(Failure)?;
        let secrets = job.secrets();
        let setup = Setup::of_prompt(&chat.system, &chat, None, |text| secrets.redact(text));
        let shape = AnswerShape { schema: schema.as_ref(), contract: None };
        let conversation =
            Conversation { job, model: self.model, name, setup, shape, tools: None, max_turns: 0, max_repairs: 2 };
        let outcome = conversation.hold(chat).await.map_err(Failure)?.outcome;
        let unusable =
            |why: &str| Failure(TaskError::permanent(code::MODEL, format!("the model's answer cannot be used: {why}")));
        match outcome.task_error().map(|error| error.message).or(outcome.caveats.first().cloned()) {
            Some(why) => Err(unusable(&why)),
            None => Payload::parse(&outcome.output).map_err(|error| unusable(&error.to_string())),
        }
    }
}
