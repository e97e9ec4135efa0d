//! The messages that follow a team's request: the model's turns, and what came of each.
//!
//! They only ever grow. A provider binds a model's reasoning to all that came before it, and caches by prefix.

use serde_json::json;

use super::{Action, PastTurn, Run, TeamState};
use crate::chat::{Message, ToolOutput, quoted, split_files};
use crate::protocol::{Changes, Outcome, Payload, States, Status};
use crate::run::event::UnitId;
use crate::run::state::step::Unit;

impl Run {
    /// With `shows_state`, each turn is followed by what its members have changed in the states.
    pub(super) fn transcript(&self, state: &TeamState, shows_state: bool) -> Vec<Message> {
        let mut messages = Vec::new();
        for (index, past) in state.turns.iter().enumerate() {
            messages.push(past.turn.completion.to_message());
            for (call, (action, at)) in past.turn.completion.calls.iter().zip(past.actions()) {
                messages.push(self.output_of(action, at).into_message(call.id.clone()));
            }
            messages.extend(self.notices_after(state, index, shows_state));
        }
        messages
    }

    /// `at` is the unit that the action became.
    pub(super) fn output_of(&self, action: &Action, at: Option<UnitId>) -> ToolOutput {
        match (action, at) {
            (Action::Refused(why), _) => ToolOutput::error(why),
            (Action::Ask { .. }, Some(at)) => describe(self.unit(at)),
            (_, Some(at)) => self.describe_delegation(at),
            (_, None) => ToolOutput::text("The context is set."),
        }
    }

    /// What the model is told after the results of a turn.
    pub(super) fn notices_after(&self, state: &TeamState, index: usize, shows_state: bool) -> Vec<Message> {
        let PastTurn { turn, reached_limit, .. } = &state.turns[index];
        let mut messages = Vec::new();
        if shows_state {
            messages.extend(self.describe_changes(self.changes_in_turn(state, index)));
        }
        messages.extend(turn.complaint.clone().map(Message::User));
        if let Some(limit) = reached_limit {
            messages.push(Message::User(format!("You may delegate no more ({limit}). Give the final answer now.")));
        }
        messages
    }

    pub(super) fn changes_in_turn(&self, state: &TeamState, index: usize) -> &[Payload] {
        let end = state.turns.get(index + 1).map_or(self.change_history.len(), |next| next.changes_before);
        &self.change_history[state.turns[index].changes_before..end]
    }

    fn describe_delegation(&self, at: UnitId) -> ToolOutput {
        let unit = self.unit(at);
        let mut output = describe(unit);
        if let Some(input) = &unit.supplied_input {
            let edit = quoted("input", "A person changed your call, and the member got this input", &*input.value());
            output.content = format!("{edit}\n\n{}", output.content);
        }
        output
    }

    fn describe_changes(&self, results: &[Payload]) -> Option<Message> {
        let mut changed = States::default();
        for (state, keys) in results.iter().flat_map(|result| result.parse::<Changes>().unwrap_or_default().states.0) {
            if self.shared.states.0.contains_key(&state) && !keys.is_empty() {
                changed.of(state).extend(keys);
            }
        }
        let label = "The keys of the state that have just changed (null: removed)";
        (!changed.is_empty()).then(|| Message::User(quoted("state_changes", label, &changed)))
    }
}

/// An answer as text, with its files. Its status, confidence, sources and caveats are added unless all have their
/// defaults.
fn describe(unit: &Unit) -> ToolOutput {
    let Some(outcome) = unit.outcome() else { return ToolOutput::text("") };
    if let Some(error) = outcome.task_error() {
        let what = if unit.task.is_none() { "This was not done" } else { "The member failed" };
        return ToolOutput::error(&format!("{what}: {}", error.message));
    }
    let Outcome { status, confidence, sources, caveats, .. } = outcome;
    let (mut content, files) = split_files(&outcome.output.value());
    if *status != Status::Complete || *confidence != 1.0 || !sources.is_empty() || !caveats.is_empty() {
        let about = json!({"status": status, "confidence": confidence, "sources": sources, "caveats": caveats});
        content = format!("{content}\n\nAbout this answer: {about}");
    }
    ToolOutput { content, is_error: false, files }
}
