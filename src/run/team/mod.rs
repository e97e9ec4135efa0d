//! The run of a team, which is a workflow that gains steps as it goes.
//!
//! Each call to the team's model is a step, whose agent is [`LEADER`], and so is each delegation to a member and each
//! question to a person. So retries, approvals, escalations, cancels and recovery work as they do for any other step.
//! This file has the team's state and applies its two events. `prompt` and `transcript` build what the model is told,
//! and `answer` decides what follows from its answer. `reading` gives the conversation back for people to look at.

mod answer;
mod prompt;
#[cfg(feature = "cli")]
pub(super) mod reading;
mod transcript;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use super::event::UnitId;
use super::state::step::{Phase, StepState, Unit};
use crate::chat::Completion;
use crate::protocol::{LEADER, Outcome, Payload};
use crate::spec::{ASK, Mode, OnError, Step, Team};

const NO_TEAM: &str = "the run is not a team's";

/// What a team's run has besides its steps: the conversation with the model, and the counts that its limits apply to.
#[derive(Debug)]
pub(super) struct TeamState {
    pub team: Team,
    turns: Vec<PastTurn>,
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

/// A turn, and where the run stood when it was taken.
#[derive(Debug)]
struct PastTurn {
    turn: Turn,
    /// The index of the step that its first delegation or question became. The others follow in order.
    first_step: usize,
    /// The length of the run's `change_history`.
    changes_before: usize,
    /// The limit that the team has reached with this very turn.
    reached_limit: Option<String>,
}

/// An answer of the model other than a valid final one, and what the run does about it. It is a stored format.
#[derive(Debug, Serialize, Deserialize)]
struct Turn {
    completion: Completion,
    /// One action for each tool call in `completion`.
    orders: Vec<Action>,
    /// For an answer without a usable tool call: the message that asks the model to try again.
    complaint: Option<String>,
    /// From the call's [`CallRecord`](crate::chat::record::CallRecord), so that the next need not repeat its setup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    setup_digest: Option<String>,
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
    /// Only a team whose plan has the tool `ask` logs this, so no older leader has to read it.
    Ask {
        question: String,
        schema: Value,
    },
    SetContext(String),
    /// The call is not carried out, and the model is told why.
    Refused(String),
}

impl PastTurn {
    /// Each action, with the unit that it became, if it became one.
    fn actions(&self) -> impl Iterator<Item = (&Action, Option<UnitId>)> {
        let mut steps = (self.first_step..).map(UnitId::of);
        self.turn.orders.iter().map(move |action| match action {
            Action::SetContext(_) | Action::Refused(_) => (action, None),
            Action::Ask { .. } | Action::Delegate { .. } | Action::Forward { .. } => (action, steps.next()),
        })
    }
}

impl TeamState {
    pub fn new(team: Team) -> Self {
        Self { team, turns: Vec::new(), model_calls: 0, context: None, rounds: 0, delegations: 0, repairs: 0 }
    }

    /// Whether `id` is one that the team gives to its own steps.
    pub fn may_name_a_step(&self, id: &str) -> bool {
        let Some((name, number)) = id.rsplit_once('.') else { return false };
        let is_member = self.team.members.iter().any(|member| member == name);
        number.parse::<usize>().is_ok() && (name == LEADER || is_member || (name == ASK && self.team.may_ask()))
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
        self.add_task_step(LEADER, None);
        Ok(())
    }

    pub(super) fn apply_directed(&mut self, at: UnitId, turn: &Payload) -> Result<(), String> {
        let turn: Turn = turn.parse().map_err(|error| format!("a team's turn is unreadable: {error}"))?;
        let mut state = self.team_state.take().ok_or(NO_TEAM)?;
        self.set_phase(at, Phase::Done(Some(Box::new(Outcome::complete(Payload::default())))))?;
        let first_step = self.steps.len();
        let was_at_limit = state.reached_limit().is_some();
        for action in &turn.orders {
            match action {
                Action::Delegate { member, input } => self.add_task_step(member, Some(Payload::new(input.clone()))),
                Action::Forward { member } => self.add_task_step(member, Some(self.start.input.clone())),
                Action::Ask { question, schema } => {
                    let step = Step { ask: Some(question.clone()), ..Step::default() };
                    self.add_step(step, Unit { schema: Some(Payload::new(schema.clone())), ..Unit::default() });
                }
                Action::SetContext(text) => state.context = Some(text.clone()),
                Action::Refused(_) => {}
            }
        }
        state.delegations += self.workflow.steps[first_step..].iter().filter(|step| step.ask.is_none()).count() as u32;
        if turn.orders.is_empty() && state.team.mode == Mode::Coordinate {
            state.repairs += 1;
        } else {
            state.rounds += 1;
        }
        let reached_limit = state.reached_limit().filter(|_| !was_at_limit);
        state.turns.push(PastTurn { turn, first_step, changes_before: self.change_history.len(), reached_limit });
        self.team_state = Some(state);
        Ok(())
    }

    /// Adds a delegation with its `input`, or a call to the model without one. A member's failure does not fail the
    /// run, since the model is told of it and decides what to do.
    fn add_task_step(&mut self, agent: &str, input: Option<Payload>) {
        let on_error = input.is_some().then_some(OnError::Continue);
        let unit = Unit { team_input: Some(input.unwrap_or_default()), ..Unit::default() };
        self.add_step(Step { agent: agent.to_owned(), on_error, ..Step::default() }, unit);
    }

    /// Numbers a step, and adds it as one that needs no other.
    fn add_step(&mut self, step: Step, unit: Unit) {
        let earlier = self.own_steps.iter().filter(|own| self.workflow.steps[**own].agent == step.agent).count();
        let name = if step.ask.is_some() { ASK } else { &step.agent };
        let id = format!("{name}.{}", earlier + 1);
        self.own_steps.push(self.steps.len());
        self.workflow.steps.push(Step { id, needs: Some(Vec::new()), ..step });
        self.graph.add_independent_step();
        self.steps.push(StepState::single(unit));
    }

    /// Whether watchers see the answer of the member at this step. It is `None` if the step is not a delegation.
    pub(super) fn shows_member(&self, step: usize) -> Option<bool> {
        let team = self.team()?;
        self.is_for_member(step).then_some(team.show_members_responses)
    }

    /// Whether a step is neither a call to the team's model nor a question of that model's.
    fn is_for_member(&self, step: usize) -> bool {
        let step = &self.workflow.steps[step];
        step.agent != LEADER && step.ask.is_none()
    }

    /// The digest of the setup that the team's model had in its last turn.
    pub fn team_setup_digest(&self) -> Option<&str> {
        self.team_state.as_ref()?.turns.last()?.turn.setup_digest.as_deref()
    }

    pub fn team(&self) -> Option<&Team> {
        self.team_state.as_ref().map(|state| &state.team)
    }
}
