//! The run of a team, which is a workflow that gains steps as it goes.
//!
//! Each call to the team's model is a step, whose agent is [`LEADER`], and so is each delegation to a member. So
//! retries, escalations, cancels and recovery work as they do for any other step. This file has the team's state and
//! applies its two events. `prompt` builds what the model is told, and `answer` decides what follows from its answer.

mod answer;
mod prompt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use super::event::UnitId;
use super::state::step::{Phase, StepState, Unit};
use crate::chat::Completion;
use crate::protocol::{LEADER, Outcome, Payload};
use crate::spec::{Mode, OnError, Step, Team};

const NO_TEAM: &str = "the run is not a team's";

/// What a team's run has besides its steps: the conversation with the model, and the counts that its limits apply to.
#[derive(Debug)]
pub(super) struct TeamState {
    pub team: Team,
    /// Each turn, with the index of the step that its first delegation became.
    turns: Vec<(Turn, usize)>,
    /// How many steps have called the model. It is one more than the number of `turns` during a call, and after the
    /// final answer.
    model_calls: usize,
    /// The notes that the model has set for the members.
    pub context: Option<String>,
    rounds: u32,
    delegations: u32,
    /// How many final answers were sent back to the model to be corrected.
    repairs: u32,
}

/// An answer of the model other than a valid final one, and what the run does about it. It is a stored format.
#[derive(Debug, Serialize, Deserialize)]
struct Turn {
    completion: Completion,
    /// One action for each tool call in `completion`.
    orders: Vec<Action>,
    /// For an answer without a usable tool call: the message that asks the model to try again.
    complaint: Option<String>,
}

/// What the run does for one tool call of the model. It is a stored format.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Delegate {
        member: String,
        input: Value,
    },
    /// Delegates the run's own input.
    Forward {
        member: String,
    },
    SetContext(String),
    /// The call is not carried out, and the model is told why.
    Refused(String),
}

impl TeamState {
    pub fn new(team: Team) -> Self {
        Self { team, turns: Vec::new(), model_calls: 0, context: None, rounds: 0, delegations: 0, repairs: 0 }
    }

    /// Whether `id` is one that the team gives to its own steps.
    pub fn may_name_a_step(&self, id: &str) -> bool {
        let Some((name, number)) = id.rsplit_once('.') else { return false };
        number.parse::<usize>().is_ok() && (name == LEADER || self.team.members.iter().any(|member| member == name))
    }

    /// If the team may delegate no more, this names the limit that it has reached.
    fn reached_limit(&self) -> Option<String> {
        let Team { max_rounds, max_delegations, .. } = self.team;
        if self.rounds >= max_rounds {
            Some(format!("`max_rounds` is {max_rounds}"))
        } else if self.delegations >= max_delegations {
            Some(format!("`max_delegations` is {max_delegations}"))
        } else {
            None
        }
    }
}

impl Run {
    pub(super) fn apply_consulting(&mut self) -> Result<(), String> {
        self.team_state.as_mut().ok_or(NO_TEAM)?.model_calls += 1;
        self.add_step(LEADER, None);
        Ok(())
    }

    pub(super) fn apply_directed(&mut self, at: UnitId, turn: &Payload) -> Result<(), String> {
        let turn: Turn = turn.parse().map_err(|error| format!("a team's turn is unreadable: {error}"))?;
        let mut state = self.team_state.take().ok_or(NO_TEAM)?;
        self.set_phase(at, Phase::Done(Some(Box::new(Outcome::complete(Payload::default())))))?;
        let first = self.steps.len();
        for action in &turn.orders {
            match action {
                Action::Delegate { member, input } => self.add_step(member, Some(Payload::new(input.clone()))),
                Action::Forward { member } => self.add_step(member, Some(self.start.input.clone())),
                Action::SetContext(text) => state.context = Some(text.clone()),
                Action::Refused(_) => {}
            }
        }
        state.delegations += (self.steps.len() - first) as u32;
        if turn.orders.is_empty() && state.team.mode == Mode::Coordinate {
            state.repairs += 1;
        } else {
            state.rounds += 1;
        }
        state.turns.push((turn, first));
        self.team_state = Some(state);
        Ok(())
    }

    /// Adds a step that needs no other: a delegation with its `input`, or a call to the model without one. A member's
    /// failure does not fail the run, since the model is told of it and decides what to do.
    fn add_step(&mut self, agent: &str, input: Option<Payload>) {
        let number = 1 + self.own_steps.iter().filter(|step| self.workflow.steps[**step].agent == agent).count();
        self.own_steps.push(self.steps.len());
        self.workflow.steps.push(Step {
            id: format!("{agent}.{number}"),
            agent: agent.to_owned(),
            needs: Some(Vec::new()),
            on_error: input.is_some().then_some(OnError::Continue),
            ..Step::default()
        });
        self.graph.add_independent_step();
        self.steps.push(StepState::single(Unit { team_input: Some(input.unwrap_or_default()), ..Unit::default() }));
    }

    /// Whether watchers see the answer of the member at this step. It is `None` if the step is not a delegation.
    pub(super) fn shows_member(&self, step: usize) -> Option<bool> {
        let team = self.team()?;
        (self.workflow.steps[step].agent != LEADER).then_some(team.show_members_responses)
    }

    pub fn team(&self) -> Option<&Team> {
        self.team_state.as_ref().map(|state| &state.team)
    }
}
