//! A team's run is a workflow that grows. Each call to the leader's model is a step, and so is each delegation, so
//! retries, escalations, cancels and recovery are those of any other step.

mod answer;
mod prompt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Run;
use super::event::At;
use super::state::step::{StepState, Unit};
use crate::chat::Completion;
use crate::protocol::{LEADER, Outcome, Payload};
use crate::spec::{OnError, Step, Team};

/// Where a team's leader stands.
#[derive(Debug)]
pub(super) struct Lead {
    pub team: Team,
    /// Each with the step of its first delegation.
    turns: Vec<(Turn, usize)>,
    /// How often the model has been turned to. One more than `turns` while it thinks, and after its final answer.
    consulted: usize,
    pub context: Option<String>,
    rounds: u32,
    delegations: u32,
    repairs: u32,
}

/// What the model said, other than a final answer that holds, and what the run made of it. A stored format.
#[derive(Debug, Serialize, Deserialize)]
struct Turn {
    completion: Completion,
    /// One for each call.
    orders: Vec<Order>,
    /// Why words with no call were sent back.
    complaint: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Delegate {
        member: String,
        input: Value,
    },
    /// Delegates the run's own input.
    Forward {
        member: String,
    },
    SetContext(String),
    Refused(String),
}

impl Lead {
    pub fn new(team: Team) -> Self {
        Self { team, turns: Vec::new(), consulted: 0, context: None, rounds: 0, delegations: 0, repairs: 0 }
    }

    /// The bound that allows no further delegation, if one is reached.
    fn bound(&self) -> Option<String> {
        let Team { max_rounds, max_delegations, .. } = self.team;
        match () {
            () if self.rounds >= max_rounds => Some(format!("`max_rounds` is {max_rounds}")),
            () if self.delegations >= max_delegations => Some(format!("`max_delegations` is {max_delegations}")),
            () => None,
        }
    }
}

impl Run {
    pub(super) fn consult(&mut self) -> Result<(), String> {
        self.lead.as_mut().ok_or(NO_TEAM)?.consulted += 1;
        self.grow(LEADER, None);
        Ok(())
    }

    pub(super) fn direct(&mut self, at: At, turn: &Payload) -> Result<(), String> {
        let turn: Turn = turn.parse().map_err(|error| format!("a team's turn is unreadable: {error}"))?;
        let mut lead = self.lead.take().ok_or(NO_TEAM)?;
        self.set(at, super::state::step::Phase::Done(Some(Box::new(Outcome::complete(Payload::default())))))?;
        let first = self.steps.len();
        for order in &turn.orders {
            match order {
                Order::Delegate { member, input } => self.grow(member, Some(Payload::new(input.clone()))),
                Order::Forward { member } => self.grow(member, Some(self.start.input.clone())),
                Order::SetContext(text) => lead.context = Some(text.clone()),
                Order::Refused(_) => {}
            }
        }
        lead.delegations += (self.steps.len() - first) as u32;
        match turn.orders.is_empty() && lead.team.mode == crate::spec::Mode::Coordinate {
            true => lead.repairs += 1,
            false => lead.rounds += 1,
        }
        lead.turns.push((turn, first));
        self.lead = Some(lead);
        Ok(())
    }

    /// Adds a step that needs no other. A member's failure is the model's to deal with.
    fn grow(&mut self, agent: &str, given: Option<Payload>) {
        let number = 1 + self.workflow.steps.iter().filter(|step| step.agent == agent).count();
        self.workflow.steps.push(Step {
            id: format!("{agent}.{number}"),
            agent: agent.to_owned(),
            needs: Some(Vec::new()),
            on_error: given.as_ref().map(|_| OnError::Continue),
            ..Step::default()
        });
        self.graph.add_free_step();
        self.steps.push(StepState::of(vec![Unit { given: Some(given.unwrap_or_default()), ..Unit::default() }], None));
    }

    /// For a step that a team has delegated: whether watchers see the member's answer.
    pub(super) fn shows_member(&self, step: usize) -> Option<bool> {
        let lead = self.lead.as_ref().filter(|_| self.workflow.steps[step].agent != LEADER)?;
        Some(lead.team.show_members_responses)
    }

    pub fn team(&self) -> Option<&Team> {
        self.lead.as_ref().map(|lead| &lead.team)
    }
}

const NO_TEAM: &str = "the run is not a team's";
