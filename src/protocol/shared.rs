//! What the tasks of a run share: the key-value states of the team, the workflow and the session, a team's notes, and
//! a session's history. All of it travels as JSON.

use std::collections::{BTreeMap, HashMap};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Blob, Payload};

/// One of the three states that a task can read and change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum State {
    /// `team_session_state`: a team's leader and its members, for one run.
    #[serde(rename = "team_session_state")]
    Team,
    /// `workflow_session_state`: a workflow and everything inside it, for one run.
    #[serde(rename = "workflow_session_state")]
    Workflow,
    /// `session_state`: every run of a session.
    #[serde(rename = "session_state")]
    Session,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The states that exist at some place in a run, the narrowest first. The same type holds changes to states, in which
/// null removes a key.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct States(pub BTreeMap<State, Map<String, Value>>);

impl States {
    pub fn is_empty(&self) -> bool {
        self.0.values().all(Map::is_empty)
    }

    pub fn of(&mut self, state: State) -> &mut Map<String, Value> {
        self.0.entry(state).or_default()
    }

    /// Looks up `name` in the narrowest state that has it. A name of the form `<state>.<key>` picks the state.
    pub fn find(&self, name: &str) -> Option<&Value> {
        self.0.iter().find_map(|(state, values)| {
            values.get(name).or_else(|| values.get(name.strip_prefix(&format!("{state}."))?))
        })
    }

    /// Creates the state if it does not exist, and gives the keys that it lacks their initial values.
    pub fn begin(&mut self, state: State, initial: &Map<String, Value>) {
        let values = self.of(state);
        for (key, value) in initial {
            values.entry(key).or_insert_with(|| value.clone());
        }
    }

    pub fn apply(&mut self, state: State, changes: &Map<String, Value>) {
        let values = self.of(state);
        for (key, value) in changes {
            match value {
                Value::Null => values.shift_remove(key),
                _ => values.insert(key.clone(), value.clone()),
            };
        }
    }
}

/// The states, the team and the history, as a TASK carries them.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Shared {
    pub states: States,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<TeamContext>,
    /// The earlier turns of the session's teams and agents, oldest first. An agent is sent only its own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Exchange>,
}

impl Shared {
    pub fn keep_history(&mut self, limit: impl Fn(&Exchange) -> usize) {
        keep_latest(&mut self.history, limit);
    }
}

/// Keeps only the latest exchanges of each name: as many as `limit` gives for it, within the sizes of [`Transcript`].
pub(crate) fn keep_latest(history: &mut Vec<Exchange>, limit: impl Fn(&Exchange) -> usize) {
    #[derive(Default)]
    struct Seen {
        count: usize,
        text_bytes: u64,
        file_bytes: u64,
    }
    let mut seen_by_name = HashMap::<String, Seen>::new();
    history.reverse();
    history.retain_mut(|exchange| {
        let seen = seen_by_name.entry(exchange.name.clone()).or_default();
        seen.count += 1;
        if let Some(Transcript { text, with_files }) = &mut exchange.transcript {
            seen.text_bytes = seen.text_bytes.saturating_add(text.size());
            seen.file_bytes = seen.file_bytes.saturating_add(with_files.as_ref().map_or(0, TurnText::size));
            if seen.file_bytes > Transcript::MAX_FILE_BYTES {
                *with_files = None;
            }
        }
        seen.count <= limit(exchange) && seen.text_bytes <= Transcript::MAX_TEXT_BYTES
    });
    history.reverse();
}

/// The team that a task is done for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TeamContext {
    /// Its name in the manifest.
    pub name: String,
    /// With `enable_agentic_context`: what its leader has noted.
    pub context: Option<String>,
    /// With `share_member_interactions`: the members' earlier tasks and answers.
    pub interactions: Vec<Exchange>,
    /// Every agent that works for this team, or for one around it.
    pub(crate) members: Vec<String>,
    pub(crate) state_in_messages: bool,
    /// Whether the members' words are kept from watchers.
    pub(crate) quiet: bool,
}

/// What an agent or a team was asked, and what it answered.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Exchange {
    /// Who was asked.
    pub name: String,
    /// The input.
    pub task: Value,
    /// The output.
    pub answer: Value,
    /// Set for a turn of a model agent or a worker, in place of `task` and `answer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) transcript: Option<Transcript>,
}

/// One turn of an agent, as JSON text that only the agent parses. See `chat::history`, and `history` in `worker`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Transcript {
    /// The messages, with a note in place of each file.
    pub text: TurnText,
    /// The messages with their files, if they have any. It is dropped to make room for newer turns.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub with_files: Option<TurnText>,
}

impl Transcript {
    /// The most that all the kept turns of one agent may have in `text`, and in `with_files`.
    pub const MAX_TEXT_BYTES: u64 = 4 << 20;
    pub const MAX_FILE_BYTES: u64 = 8 << 20;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum TurnText {
    Inline(String),
    /// It is stored under the session.
    Blob(Blob),
}

impl TurnText {
    fn size(&self) -> u64 {
        match self {
            Self::Inline(text) => text.len() as u64,
            Self::Blob(blob) => blob.size,
        }
    }
}

/// What a RESULT asks the leader to change.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Changes {
    pub states: States,
    /// What is added to the session's history: a model agent's own turn, or all those of a run.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<Exchange>,
}

impl Changes {
    pub fn of(states: States) -> Option<Payload> {
        Self { states, history: Vec::new() }.pack()
    }

    /// The changes as a payload, or `None` if there are none.
    pub fn pack(&self) -> Option<Payload> {
        (!self.states.is_empty() || !self.history.is_empty()).then(|| Payload::of(self))
    }
}
