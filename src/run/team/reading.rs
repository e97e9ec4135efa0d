//! Reads a team's conversation back from its run, for people to look at.

use super::{Action, PastTurn, TeamState};
use crate::chat::{Chat, Message, ToolOutput};
use crate::protocol::{LEADER, Payload, Status, TaskError};
use crate::run::conversation::view::CallKind;
use crate::run::{Attempt, Run};

/// An answer of the team's model.
pub(crate) struct TeamAnswer<'a> {
    /// Its output is the [`Completion`](crate::chat::Completion).
    pub attempt: &'a Attempt,
    /// The number of the turn that the run made of it. A final answer has none.
    pub turn: Option<usize>,
    /// The turn whose results this was the first answer to.
    pub follows: Option<usize>,
}

/// What the run has made of one call of the model.
pub(crate) struct TeamCall {
    pub kind: CallKind,
    pub step: Option<usize>,
}

impl Run {
    /// Every answer of the team's model, in order. A step has several if a person had it tried again.
    pub fn team_answers(&self) -> Vec<TeamAnswer<'_>> {
        let Some(state) = &self.team_state else { return Vec::new() };
        let is_answer = |attempt: &&Attempt| attempt.agent == LEADER && attempt.outcome.status != Status::Failed;
        let attempts: Vec<&Attempt> = self.attempts.iter().filter(is_answer).collect();
        let mut answers = Vec::new();
        for (number, of_step) in attempts.chunk_by(|one, next| one.at == next.at).enumerate() {
            for (index, attempt) in of_step.iter().enumerate() {
                let became_a_turn = index + 1 == of_step.len() && number < state.turns.len();
                let follows = number.checked_sub(1).filter(|_| index == 0);
                answers.push(TeamAnswer { attempt, turn: became_a_turn.then_some(number), follows });
            }
        }
        answers
    }

    /// The id of the task that calls the team's model now, or did so last.
    pub fn latest_model_call(&self) -> Option<&str> {
        let mut assignments = self.tasks.iter().map(|task| &task.assignment);
        assignments.rfind(|assignment| assignment.agent == LEADER).map(|assignment| assignment.task_id.as_str())
    }

    /// The payloads that [`Self::team_opening_as_written`] needs.
    pub fn team_opening_payloads(&self) -> Vec<Payload> {
        [&self.start.input].into_iter().chain(&self.start.shared).cloned().collect()
    }

    /// The system message, the history and the request, with the variables in the instructions not expanded.
    pub fn team_opening_as_written(&self) -> Result<Chat, TaskError> {
        let state = self.team_state.as_ref().expect("only a team has an opening");
        self.team_opening(&state.team, &state.team.instructions)
    }

    pub fn team_calls(&self, turn: usize) -> Vec<TeamCall> {
        let kind_of = |action: &Action| match action {
            Action::Delegate { .. } | Action::Forward { .. } => CallKind::Target,
            Action::Ask { .. } => CallKind::Question,
            Action::SetContext(_) => CallKind::BuiltIn,
            Action::Refused(_) => CallKind::Refused,
        };
        let actions = self.past_turn(turn).1.actions();
        actions.map(|(action, at)| TeamCall { kind: kind_of(action), step: at.map(|at| at.step) }).collect()
    }

    /// The payloads that [`Self::team_call_output`] needs.
    pub fn team_call_payloads(&self, call: &TeamCall) -> Vec<Payload> {
        let units = call.step.iter().map(|step| &self.steps[*step].units()[0]);
        let of_units =
            units.flat_map(|unit| unit.outcome().map(|done| &done.output).into_iter().chain(&unit.supplied_input));
        of_units.cloned().collect()
    }

    /// What the model is told of a call, once that has ended.
    pub fn team_call_output(&self, turn: usize, call: usize) -> Option<ToolOutput> {
        let (action, at) = self.past_turn(turn).1.actions().nth(call)?;
        at.is_none_or(|at| self.unit(at).outcome().is_some()).then(|| self.output_of(action, at))
    }

    /// The payloads that [`Self::team_notices`] needs.
    pub fn team_notice_payloads(&self, turn: usize) -> Vec<Payload> {
        self.changes_in_turn(self.past_turn(turn).0, turn).to_vec()
    }

    /// What the model is told after the results of a turn.
    pub fn team_notices(&self, turn: usize) -> Vec<Message> {
        let state = self.past_turn(turn).0;
        self.notices_after(state, turn, self.shows_state(&state.team))
    }

    fn past_turn(&self, turn: usize) -> (&TeamState, &PastTurn) {
        let state = self.team_state.as_ref().expect("only a team has turns");
        (state, &state.turns[turn])
    }
}
