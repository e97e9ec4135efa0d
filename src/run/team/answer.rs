//! A team's decisions: when to call the model, and what to do with its answer.

use super::{Action, TeamState, Turn};
use crate::chat::record::CallRecord;
use crate::chat::{Completion, ToolCall, offer_names, read_question, repair_request, takes_text, target_input};
use crate::protocol::{File, Payload, TaskError, code};
use crate::run::decide::Decider;
use crate::run::event::{Event, UnitId};
use crate::run::state::step::StepState;
use crate::run::{Run, RunStatus};
use crate::spec::{ASK, Mode, SET_CONTEXT, Team};
use crate::text::clip;

const ONE_AT_A_TIME: &str = "only one is asked at a time";

impl Run {
    /// Whether this is a team's run that has no final answer yet. Call it only when every step is done.
    pub(in crate::run) fn team_has_more_to_do(&self) -> bool {
        let Some(state) = &self.team_state else { return false };
        let has_final_answer = match state.team.mode {
            Mode::Route => self.last_delegation().is_some_and(|step| step.failures == 0),
            Mode::Coordinate => state.model_calls > state.turns.len(),
        };
        !has_final_answer
    }

    /// The last step, if it is a delegation and not a call to the model or a question.
    fn last_delegation(&self) -> Option<&StepState> {
        let last = *self.own_steps.last()?;
        self.is_for_member(last).then(|| &self.steps[last])
    }
}

impl Decider<'_> {
    /// Calls the model again. A team that routes fails instead once it has reached a limit, since its model may not
    /// give the answer itself.
    pub(in crate::run) fn begin_team_turn(&mut self) {
        if let Some(state) = &self.run.team_state
            && state.team.mode == Mode::Route
            && let Some(limit) = state.reached_limit()
        {
            let member_error = self.run.last_delegation().and_then(|step| step.outcome()?.task_error());
            let why = member_error.map(|error| error.message).or_else(|| state.last_refusal());
            let message = format!("no member has answered, and {limit}: {}", why.unwrap_or_default());
            self.end_run(RunStatus::Failed, TaskError::permanent(code::LIMIT, message));
        } else {
            self.emit(Event::Consulting {});
        }
    }

    /// Handles the result of a step that called the model: tool calls, a final answer, or an answer to send back.
    pub(in crate::run) fn handle_completion(&mut self, at: UnitId, output: &Payload) {
        let (Some(state), Ok(completion)) = (&self.run.team_state, output.parse::<Completion>()) else {
            return self.fail_unit(at, TaskError::permanent(code::REFUSED, "what the team's model said is unreadable"));
        };
        let had_tools = self.run.offers_tools(state, self.env.system);
        let setup_digest = CallRecord::in_result(&output.value()).map(|record| record.setup_digest);
        let mut turn = Turn { completion, orders: Vec::new(), complaint: None, setup_digest };
        if had_tools && !turn.completion.calls.is_empty() {
            turn.orders = self.actions_for(state, &turn.completion.calls);
            for action in &turn.orders {
                self.explain(at, action.describe());
            }
        } else if state.team.mode == Mode::Route {
            turn.complaint =
                Some(format!("Do not answer yourself. Call one member: {}.", state.team.members.join(", ")));
            self.explain(at, "the model chose no member");
        } else {
            let mut answer = self.run.answer_shape(self.env.system).judge(&turn.completion, had_tools);
            let Some(error) = answer.task_error() else {
                if let Some(limit) = state.reached_limit() {
                    answer.caveats.push(format!("the team could delegate no more: {limit}"));
                }
                return self.settle(at, answer);
            };
            if state.repairs >= state.team.max_repairs {
                return self.escalate_output(at, answer);
            }
            // Servers refuse a conversation that has a tool call without a result, and the native turn has it too.
            if !std::mem::take(&mut turn.completion.calls).is_empty() {
                turn.completion.native = None;
            }
            turn.complaint = Some(repair_request(&error));
            self.explain(at, format!("{}; asking the model again", error.message));
        }
        self.emit(Event::Directed { at, turn: Payload::of(&turn) });
    }

    fn actions_for(&self, state: &TeamState, calls: &[ToolCall]) -> Vec<Action> {
        let mut delegations_left = match state.team.mode {
            Mode::Route => 1,
            Mode::Coordinate => state.team.max_delegations - state.delegations,
        };
        let files = self.run.team_files(state);
        let action = |call| self.action_for(&state.team, call, &files, &mut delegations_left);
        calls.iter().map(action).map(|action| action.unwrap_or_else(Action::Refused)).collect()
    }

    /// Checks one tool call. The error is written for the model to read.
    fn action_for(
        &self,
        team: &Team,
        call: &ToolCall,
        files: &[File],
        delegations_left: &mut u32,
    ) -> Result<Action, String> {
        let system = self.env.system;
        let member = call.name.clone();
        if team.enable_agentic_context && member == SET_CONTEXT {
            let text = call.arguments.as_ref()?["text"].as_str();
            let text = text.ok_or_else(|| format!("`{SET_CONTEXT}` takes an object with the string `text`"))?;
            return Ok(Action::SetContext(text.to_owned()));
        }
        if team.may_ask() && member == ASK {
            let (question, schema) = read_question(call.arguments.as_ref()?)?;
            // A member's answer ends a team that routes, so the answer to a question beside it would go unread.
            if team.mode == Mode::Route {
                *delegations_left = delegations_left.checked_sub(1).ok_or(ONE_AT_A_TIME)?;
            }
            return Ok(Action::Ask { question, schema });
        }
        let Some(interface) = system.interfaces.get(&member).filter(|_| team.members.contains(&member)) else {
            let listed = team.members.iter().chain(&team.tools).map(String::as_str);
            let valid = listed.chain(team.enable_agentic_context.then_some(SET_CONTEXT));
            return Err(format!("there is no member `{}`; {}", clip(&member, 80), offer_names(&member, valid)));
        };
        if *delegations_left == 0 {
            return Err(match team.mode {
                Mode::Route => ONE_AT_A_TIME.to_owned(),
                Mode::Coordinate => format!("no delegation is left: `max_delegations` is {}", team.max_delegations),
            });
        }
        let action = if self.run.forwards_to(interface) {
            Action::Forward { member }
        } else {
            let input = target_input(takes_text(interface), call.arguments.as_ref()?, files);
            let input = Payload::new(input.map_err(|why| format!("for `{member}`, {why}"))?);
            system.limits.admit(&input).map_err(|why| format!("the input {why}"))?;
            interface
                .accepts
                .identify(&input, |_| false)
                .map_err(|violation| format!("for `{member}`, {violation}"))?;
            Action::Delegate { member, input: input.value().clone() }
        };
        *delegations_left -= 1;
        Ok(action)
    }
}

impl Action {
    /// The line for the report's decisions.
    fn describe(&self) -> String {
        match self {
            Self::Delegate { member, .. } => format!("delegating to `{member}`"),
            Self::Forward { member } => format!("routing to `{member}`"),
            Self::Ask { .. } => "asking a person".to_owned(),
            Self::SetContext(_) => "set the team's context".to_owned(),
            Self::Refused(why) => format!("refused a call of the model's: {why}"),
        }
    }
}

impl TeamState {
    /// Why the last turn led to no delegation.
    fn last_refusal(&self) -> Option<String> {
        let turn = &self.turns.last()?.turn;
        Some(match turn.orders.last() {
            Some(Action::Refused(why)) => why.clone(),
            _ => format!("the model chose none, and said {:?}", clip(&turn.completion.text, 200)),
        })
    }
}
