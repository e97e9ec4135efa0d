//! Builds the request to a team's model. It is derived from the run's state, so it is not logged.

use serde_json::json;

use super::{Run, TeamState};
use crate::chat::{
    AnswerShape, Chat, Message, Prompt, Tool, ToolChoice, ask_tool, split_files, target_tool, user_messages,
};
use crate::protocol::{File, TaskError, code};
use crate::run::decide::shared_state::initial_shared;
use crate::spec::{Interface, Mode, SET_CONTEXT, System, Team};

const ROUTE: &str = "You lead a team. Each member is a tool. Call the one member that is best placed to handle the \
    request. Its answer goes to the user as it is.";
const COORDINATE: &str = "You lead a team. Each member is a tool, and knows only what you hand to it. Delegate the \
    work, calling several members at once where their tasks do not depend on each other. When you have what you \
    need, give the final answer yourself.";

impl Run {
    /// Builds the next request to the model. `instructions` are the team's, with the leader's environment variables
    /// filled in.
    pub fn team_chat(&self, system: &System, instructions: &str) -> Result<Chat, TaskError> {
        let state = self.team_state.as_ref().expect("only a team has a briefing");
        let team = &state.team;
        let routes = team.mode == Mode::Route;
        let mut chat = self.team_opening(team, instructions)?;
        chat.messages.extend(self.transcript(state, self.shows_state(team)));

        chat.tools = self.team_tools(team, system, !chat.files().is_empty());
        chat.tool_choice = match team.mode {
            _ if !self.offers_tools(state, system) => ToolChoice::None,
            Mode::Route => ToolChoice::Required,
            Mode::Coordinate => ToolChoice::Auto,
        };
        chat.schema = if routes { None } else { self.answer_shape(system).json() };
        Ok(chat)
    }

    /// The system message, the session's history and the request.
    pub(super) fn team_opening(&self, team: &Team, instructions: &str) -> Result<Chat, TaskError> {
        let input = &self.start.input.value();
        let with_state = self.shows_state(team);
        // The first messages have the states as they were at the start, and the transcript has their changes.
        let shared = initial_shared(&self.start, &self.plan).map_err(|why| TaskError::permanent(code::REFUSED, why))?;
        let mut chat = Prompt { instructions, input, shared: &shared, with_state, extras: Vec::new() }.chat()?;
        let role = if team.mode == Mode::Route { ROUTE } else { COORDINATE };
        chat.system = format!("{role}\n\n{}", chat.system).trim_end().to_owned();

        let history = self.history(team);
        chat.remembered = history.len();
        chat.messages.splice(0..0, history);
        Ok(chat)
    }

    pub(super) fn shows_state(&self, team: &Team) -> bool {
        team.add_state_in_messages || self.shared.team.as_ref().is_some_and(|outer| outer.state_in_messages)
    }

    /// The files that the model has been shown, and so may hand to a member.
    pub(super) fn team_files(&self, state: &TeamState) -> Vec<File> {
        let mut messages = self.history(&state.team);
        messages.extend(user_messages(&self.start.input.value()));
        messages.extend(self.transcript(state, false));
        Chat { messages, ..Chat::default() }.files()
    }

    /// The team's earlier requests and answers in the session.
    fn history(&self, team: &Team) -> Vec<Message> {
        let own: Vec<_> = self.shared.history.iter().filter(|earlier| earlier.name == self.start.target).collect();
        let mut messages = Vec::new();
        for earlier in &own[own.len().saturating_sub(team.history_runs)..] {
            messages.extend(user_messages(&earlier.task));
            let (answer, files) = split_files(&earlier.answer);
            messages.push(Message::assistant(answer));
            // No API takes a file in a model's own message.
            if !files.is_empty() {
                messages.push(Message::User("These are the files of that answer.".to_owned()));
                messages.extend(files.into_iter().map(Message::File));
            }
        }
        messages
    }

    pub(super) fn answer_shape<'a>(&self, system: &'a System) -> AnswerShape<'a> {
        AnswerShape::of(system.interfaces.get(&self.start.target).and_then(|interface| interface.produces.as_deref()))
    }

    /// Whether the model may call tools in its next turn. It may not once a limit is reached. Nor may it when a final
    /// answer had the wrong shape, so that the server can enforce the schema.
    pub(super) fn offers_tools(&self, state: &TeamState, system: &System) -> bool {
        let repairs_shape = state.team.mode == Mode::Coordinate
            && self.answer_shape(system).schema.is_some()
            && state.turns.last().is_some_and(|last| last.turn.complaint.is_some() && !last.turn.completion.cut_off);
        state.reached_limit().is_none() && !repairs_shape
    }

    /// Whether a member gets the run's input as it is.
    pub(super) fn forwards_to(&self, interface: &Interface) -> bool {
        self.team().is_some_and(|team| team.mode == Mode::Route)
            && interface.accepts.identify(&self.start.input, |_| false).is_ok()
    }

    fn team_tools(&self, team: &Team, system: &System, has_files: bool) -> Vec<Tool> {
        let member_tool = |name: &String| {
            let interface = system.interfaces.get(name)?;
            let mut tool = target_tool(name, interface, has_files);
            if self.forwards_to(interface) {
                tool.parameters = json!({"type": "object", "properties": {}});
            }
            Some(tool)
        };
        let mut tools: Vec<Tool> = team.members.iter().filter_map(member_tool).collect();
        tools.extend(team.enable_agentic_context.then(context_tool));
        tools.extend(team.may_ask().then(ask_tool));
        tools
    }
}

fn context_tool() -> Tool {
    let text = json!({"type": "string", "description": "The whole context"});
    Tool {
        name: SET_CONTEXT.to_owned(),
        description: "Replaces the team's context: notes that every member gets with its task.".to_owned(),
        parameters: json!({"type": "object", "properties": {"text": text}, "required": ["text"]}),
    }
}
