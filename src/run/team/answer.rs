//! What becomes of the words of a team's model.

use super::{Lead, Order, Turn};
use crate::chat::{Completion, ToolCall, complaint, offer_names};
use crate::protocol::{LEADER, Outcome, Payload, TaskError, code};
use crate::run::RunStatus;
use crate::run::decide::Decider;
use crate::run::event::{At, Event};
use crate::spec::{Mode, SET_CONTEXT};
use crate::text::clip;

impl Decider<'_> {
    /// Every step is done. Returns whether the team has more to do.
    pub(in crate::run) fn lead_on(&mut self) -> bool {
        let Some(lead) = &self.run.lead else { return false };
        let last = self.run.workflow.steps.last().zip(self.run.steps.last()).filter(|(step, _)| step.agent != LEADER);
        let fault = last.map(|(_, state)| state.outcome().and_then(Outcome::fault));
        match (lead.team.mode, fault, lead.bound()) {
            (Mode::Route, Some(None), _) => return false,
            (Mode::Coordinate, ..) if lead.consulted > lead.turns.len() => return false,
            (Mode::Route, fault, Some(bound)) => {
                let why = fault.flatten().map(|fault| fault.message).or_else(|| lead.last_objection());
                let message = format!("no member has answered, and {bound}: {}", why.unwrap_or_default());
                self.end(RunStatus::Failed, TaskError::permanent(code::LIMIT, message));
            }
            _ => self.emit(Event::Consulting {}),
        }
        true
    }

    pub(in crate::run) fn deliberate(&mut self, at: At, said: &Payload) {
        let (Some(lead), Ok(completion)) = (&self.run.lead, said.parse::<Completion>()) else {
            return self.fail(at, TaskError::permanent(code::REFUSED, "what the team's model said is unreadable"));
        };
        let (offered, mut turn) =
            (self.run.offers_tools(lead, self.env.system), Turn { completion, orders: Vec::new(), complaint: None });
        let mut notes = Vec::new();
        if offered && !turn.completion.calls.is_empty() {
            let mut room = if lead.team.mode == Mode::Route { 1 } else { lead.team.max_delegations - lead.delegations };
            for call in &turn.completion.calls {
                let order = self.order(lead, call, &mut room).unwrap_or_else(Order::Refused);
                notes.push(match &order {
                    Order::Delegate { member, .. } => format!("delegating to `{member}`"),
                    Order::Forward { member } => format!("routing to `{member}`"),
                    Order::SetContext(_) => "set the team's context".to_owned(),
                    Order::Refused(why) => format!("refused a call of the model's: {why}"),
                });
                turn.orders.push(order);
            }
        } else if lead.team.mode == Mode::Route {
            turn.complaint =
                Some(format!("Do not answer yourself. Call one member: {}.", lead.team.members.join(", ")));
            notes.push("the model chose no member".to_owned());
        } else {
            let mut answer = self.run.final_shape(self.env.system).judge(&turn.completion, offered);
            match answer.fault() {
                None => {
                    answer
                        .caveats
                        .extend(lead.bound().map(|bound| format!("the team could delegate no more: {bound}")));
                    return self.settle(at, Some(answer));
                }
                Some(_) if lead.repairs >= lead.team.max_repairs => return self.escalate_output(at, answer),
                Some(fault) => {
                    // A call that gets no result may not stay in a conversation.
                    turn.completion.calls.clear();
                    turn.complaint = Some(complaint(&fault));
                    notes.push(format!("{}; asking the model again", fault.message));
                }
            }
        }
        notes.into_iter().for_each(|note| self.say(at, note));
        self.emit(Event::Directed { at, turn: Payload::of(&turn) });
    }

    /// The error is worded for the model.
    fn order(&self, lead: &Lead, call: &ToolCall, room: &mut u32) -> Result<Order, String> {
        let (team, system, member) = (&lead.team, self.env.system, call.name.clone());
        let string = |key: &str| {
            let found = call.arguments.as_ref()?[key].as_str().map(str::to_owned);
            found.ok_or_else(|| format!("`{}` takes an object with the string `{key}`", call.name))
        };
        if team.enable_agentic_context && member == SET_CONTEXT {
            return string("text").map(Order::SetContext);
        }
        let Some(ports) = system.ports.get(&member).filter(|_| team.members.contains(&member)) else {
            let valid =
                team.members.iter().map(String::as_str).chain(team.enable_agentic_context.then_some(SET_CONTEXT));
            return Err(format!("there is no member `{}`; {}", clip(&member, 80), offer_names(&member, valid)));
        };
        if *room == 0 {
            return Err(match team.mode {
                Mode::Route => "only one member is asked at a time".to_owned(),
                Mode::Coordinate => format!("no delegation is left: `max_delegations` is {}", team.max_delegations),
            });
        }
        let order = if self.run.forwards_to(ports) {
            Order::Forward { member }
        } else {
            let input = Payload::new(match ports.accepts.versions() {
                [] => string("task")?.into(),
                _ => call.arguments.clone()?,
            });
            system.limits.admit(&input).map_err(|why| format!("the input {why}"))?;
            ports.accepts.identify(&input, |_| false).map_err(|violation| format!("for `{member}`, {violation}"))?;
            Order::Delegate { member, input: input.value().clone() }
        };
        *room -= 1;
        Ok(order)
    }
}

impl Lead {
    fn last_objection(&self) -> Option<String> {
        let (turn, _) = self.turns.last()?;
        Some(match turn.orders.last() {
            Some(Order::Refused(why)) => why.clone(),
            _ => format!("the model chose none, and said {:?}", clip(&turn.completion.text, 200)),
        })
    }
}
