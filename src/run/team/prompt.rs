//! What a team's model is told. It follows from the log, so the log need not hold it.

use serde_json::{Value, json};

use super::{Lead, Order, Run};
use crate::chat::{Chat, Message, Prompt, Shape, Tool, as_text};
use crate::protocol::{Outcome, Status, TaskError};
use crate::spec::{Mode, Ports, SET_CONTEXT, System};

const ROUTE: &str = "You lead a team. Each member is a tool. Call the one member that is best placed to handle the \
    request. Its answer goes to the user as it is.";
const COORDINATE: &str = "You lead a team. Each member is a tool, and knows only what you hand to it. Delegate the \
    work, calling several members at once where their tasks do not depend on each other. When you have what you \
    need, give the final answer yourself.";

impl Run {
    /// The conversation so far. `instructions` are the team's, with the leader's environment filled in.
    pub fn briefing(&self, system: &System, instructions: &str) -> Result<Chat, TaskError> {
        let lead = self.lead.as_ref().expect("only a team has a briefing");
        let (team, routes) = (&lead.team, lead.team.mode == Mode::Route);
        let (input, with_state) = (&self.start.input.value(), team.add_state_in_messages);
        let mut chat = Prompt { instructions, input, shared: &self.shared, with_state, extras: Vec::new() }.chat()?;
        chat.system = format!("{}\n\n{}", if routes { ROUTE } else { COORDINATE }, chat.system).trim_end().to_owned();

        let own: Vec<_> = self.shared.history.iter().filter(|earlier| earlier.name == self.start.target).collect();
        let history = own[own.len().saturating_sub(team.history_runs)..].iter().flat_map(|earlier| {
            [
                Message::User(as_text(&earlier.task)),
                Message::Assistant { text: as_text(&earlier.answer), calls: Vec::new() },
            ]
        });
        chat.messages.splice(0..0, history);
        chat.messages.extend(self.transcript(lead));

        chat.require_tool = routes;
        chat.schema = self.final_shape(system).json().filter(|_| !routes);
        if self.offers_tools(lead, system) {
            chat.tools =
                team.members.iter().filter_map(|name| Some(self.member_tool(name, system.ports.get(name)?))).collect();
            chat.tools.extend(team.enable_agentic_context.then(|| Tool {
                name: SET_CONTEXT.to_owned(),
                description: "Replaces the team's context: notes that every member gets with its task.".to_owned(),
                parameters: one_string("text", "The whole context"),
            }));
        } else if let Some(bound) = lead.bound() {
            chat.messages
                .push(Message::User(format!("You may delegate no more ({bound}). Give the final answer now.")));
        }
        Ok(chat)
    }

    pub(super) fn final_shape<'a>(&self, system: &'a System) -> Shape<'a> {
        Shape::of(system.ports.get(&self.start.target).and_then(|ports| ports.produces.as_deref()))
    }

    /// A final answer of the wrong shape is asked for again without tools, so that the server can enforce the shape.
    pub(super) fn offers_tools(&self, lead: &Lead, system: &System) -> bool {
        let mends_shape = lead.team.mode == Mode::Coordinate
            && self.final_shape(system).schema.is_some()
            && lead.turns.last().is_some_and(|(turn, _)| turn.complaint.is_some() && !turn.completion.cut_off);
        lead.bound().is_none() && !mends_shape
    }

    /// Whether a member gets the run's input as it is.
    pub(super) fn forwards_to(&self, ports: &Ports) -> bool {
        self.team().is_some_and(|team| team.mode == Mode::Route)
            && ports.accepts.identify(&self.start.input, |_| false).is_ok()
    }

    fn member_tool(&self, name: &str, ports: &Ports) -> Tool {
        let parameters = match ports.accepts.versions().first() {
            _ if self.forwards_to(ports) => json!({"type": "object", "properties": {}}),
            Some(contract) => contract.schema.json().clone(),
            None => one_string("task", "What to do, with everything that the member needs to know"),
        };
        let description = Some(ports.description.clone()).filter(|text| !text.is_empty());
        Tool {
            name: name.to_owned(),
            description: description.unwrap_or_else(|| format!("The member {name}")),
            parameters,
        }
    }

    fn transcript(&self, lead: &Lead) -> Vec<Message> {
        let mut messages = Vec::new();
        for (turn, first) in &lead.turns {
            let (text, calls) = (turn.completion.text.clone(), turn.completion.calls.clone());
            messages.push(Message::Assistant { text, calls });
            let mut delegated = self.steps[*first..].iter();
            for (call, order) in turn.completion.calls.iter().zip(&turn.orders) {
                let (content, is_error) = match order {
                    Order::SetContext(_) => ("The context is set.".to_owned(), false),
                    Order::Refused(why) => (why.clone(), true),
                    Order::Delegate { .. } | Order::Forward { .. } => {
                        delegated.next().and_then(|step| step.outcome()).map(tell).unwrap_or_default()
                    }
                };
                messages.push(Message::ToolResult { call_id: call.id.clone(), content, is_error });
            }
            messages.extend(turn.complaint.clone().map(Message::User));
        }
        messages
    }
}

/// A member's answer, with whatever should make the leader doubt it.
fn tell(outcome: &Outcome) -> (String, bool) {
    if let Some(fault) = outcome.fault() {
        return (format!("The member failed: {}", fault.message), true);
    }
    let Outcome { status, confidence, sources, caveats, .. } = outcome;
    let answer = as_text(&outcome.output.value());
    if *status == Status::Complete && *confidence == 1.0 && sources.is_empty() && caveats.is_empty() {
        return (answer, false);
    }
    let about = json!({"status": status, "confidence": confidence, "sources": sources, "caveats": caveats});
    (format!("{answer}\n\nAbout this answer: {about}"), false)
}

fn one_string(name: &str, description: &str) -> Value {
    json!({"type": "object", "properties": {name: {"type": "string", "description": description}}, "required": [name]})
}
