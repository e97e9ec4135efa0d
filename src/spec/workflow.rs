//! The definition of a workflow and of its steps. Steps are read from the manifest into these types, and a run stores
//! them in its plan, so their fields are a stored format. docs/reference/manifest.md describes each key.
//!
//! Unknown keys are refused both in the manifest and in a stored plan, and a key that is not set is not stored. So a
//! leader halts on a run that uses a key from a later release, and only on such a run.

use std::fmt;
use std::num::NonZeroU32;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};

use super::HumanDuration;
use super::units::as_text;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Workflow {
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<HumanDuration>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_budget: Option<u64>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub workflow_session_state: Map<String, Value>,
}

impl Workflow {
    pub fn callees(&self) -> impl Iterator<Item = &String> {
        self.steps.iter().flat_map(Step::callees)
    }
}

/// One step of a workflow. It calls an agent, a team or another workflow, or it waits for a time, a signal or an
/// answer. Its optional keys say when, how often and with which input.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Step {
    /// The step's name.
    pub id: String,
    /// The agent, workflow or team to call. A step that waits has none.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub agent: String,
    /// The steps to wait for. The default is the step above.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<Vec<String>>,
    /// A template for the step's input.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
    /// A condition. If it is false, the step is skipped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    /// An expression that gives a list. The step has one task for each item.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub for_each: Option<String>,
    /// How many items run at once. The default is 16.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_parallel: Option<NonZeroU32>,
    /// Whether the run goes on if the step or an item fails. The default is `"fail"`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_error: Option<OnError>,
    /// How many failures `on_error = "continue"` tolerates.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_failures: Option<u32>,
    /// What to do about a result of low confidence.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<Gate>,
    /// A loop that runs steps again until the result is good.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub revise: Option<Revise>,
    /// Whether a person approves the step's input before it runs, or its output afterwards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approve: Option<Approve>,
    /// With `approve`: the condition under which a person is asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approve_when: Option<String>,
    /// The target that reverses this step, if the run does not succeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo: Option<String>,
    /// In place of `agent`: a duration, or a template that gives one.
    #[serde(default, deserialize_with = "duration_text", skip_serializing_if = "Option::is_none")]
    pub sleep: Option<String>,
    /// In place of `agent`: the name of a signal, or a template that gives one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_for: Option<String>,
    /// In place of `agent`: a template for a question to a person.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ask: Option<String>,
    /// With `wait_for` or `ask`: the contract of what comes, as a reference such as `choice@1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub produces: Option<String>,
    /// With `wait_for` or `ask`: a duration, or a template that gives one, after which the output is null.
    #[serde(default, deserialize_with = "duration_text", skip_serializing_if = "Option::is_none")]
    pub timeout: Option<String>,
}

impl Step {
    pub fn max_parallel(&self) -> usize {
        self.max_parallel.map_or(16, |limit| limit.get() as usize)
    }

    pub fn fallback(&self) -> Option<&Fallback> {
        self.gate.as_ref()?.fallback.as_ref()
    }

    /// The targets that this step may call: its own `agent`, that of its gate's fallback, and its `undo`.
    pub fn callees(&self) -> impl Iterator<Item = &String> {
        self.producers().chain(&self.undo)
    }

    /// The targets that may give this step its output. A step that waits has none.
    pub fn producers(&self) -> impl Iterator<Item = &String> {
        let own = Some(&self.agent).filter(|agent| !agent.is_empty());
        own.into_iter().chain(self.fallback().and_then(|fallback| fallback.agent.as_ref()))
    }

    /// The templates that say what this step waits for and how long, each with its key.
    pub fn wait_templates(&self) -> impl Iterator<Item = (&'static str, &String)> {
        let keys =
            [("sleep", &self.sleep), ("wait_for", &self.wait_for), ("ask", &self.ask), ("timeout", &self.timeout)];
        keys.into_iter().filter_map(|(key, template)| Some((key, template.as_ref()?)))
    }
}

/// Reads a duration or a template. A value of another type is kept as text, so that the step's check can explain it.
fn duration_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    as_text(deserializer).map(Some)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum OnError {
    Fail,
    Continue,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Approve {
    Before,
    After,
}

/// What happens when a gate's retries or a loop's revisions are used up.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Exhausted {
    #[default]
    Fail,
    Escalate,
    Continue,
}

/// What a step does when the confidence of its result is low.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Gate {
    /// Below this confidence, the step is tried again.
    pub retry_below: f64,
    /// Below this confidence, the run's output carries a caveat.
    pub caveat_below: f64,
    /// How many more tries there are.
    pub retries: u32,
    /// Another agent or input for those tries.
    #[serde(deserialize_with = "name_or_table", skip_serializing_if = "Option::is_none")]
    #[schemars(extend("type" = ["string", "object"]))]
    pub fallback: Option<Fallback>,
    /// What happens after the last try.
    pub exhausted: Exhausted,
}

impl Default for Gate {
    fn default() -> Self {
        Self { retry_below: 0.0, caveat_below: 0.0, retries: 1, fallback: None, exhausted: Exhausted::Fail }
    }
}

/// Another agent or another input, for the retries of a gate.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
pub(crate) struct Fallback {
    /// The agent to call instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<String>,
    /// A template for the input to give instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input: Option<Value>,
}

/// Reads a fallback that is written as an agent's name, or as a table.
fn name_or_table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Fallback>, D::Error> {
    struct NameOrTable;

    impl<'de> Visitor<'de> for NameOrTable {
        type Value = Fallback;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the name of an agent, or a table")
        }

        fn visit_str<E>(self, agent: &str) -> Result<Fallback, E> {
            Ok(Fallback { agent: Some(agent.to_owned()), input: None })
        }

        fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Fallback, A::Error> {
            Fallback::deserialize(MapAccessDeserializer::new(table))
        }
    }

    deserializer.deserialize_any(NameOrTable).map(Some)
}

/// A revise loop, which ends at the step that has this key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Revise {
    /// The step to go back to. Without it, only this step runs again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The condition under which the loop runs again. Without it, only a person's rejection starts a revision.
    #[serde(rename = "while", skip_serializing_if = "Option::is_none")]
    pub condition: Option<String>,
    /// The most revisions.
    #[serde(default = "default_max_revisions")]
    pub max: u32,
    /// What happens after the last revision.
    #[serde(default)]
    pub exhausted: Exhausted,
}

fn default_max_revisions() -> u32 {
    3
}
