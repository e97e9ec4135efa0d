//! Undoing the work of a run that has failed or been cancelled: one piece at a time, last first.

use serde_json::json;

use super::Decider;
use crate::protocol::{Action, Answer, Outcome, Payload, Ruling, TaskError};
use crate::run::event::{Event, UnitId, Wait, WaitKind};

impl Decider<'_> {
    /// Starts the next undo, once everything before it has stopped. Returns false if there is none to start.
    pub(super) fn begin_undo(&mut self) -> bool {
        let Some((_, owed)) = self.run.undo.owed.last().filter(|_| self.run.has_stopped()) else { return false };
        let input = Payload::new(json!({"input": owed.input.value(), "output": owed.output.value()}));
        self.explain(None, format!("undoing `{}` with `{}`", owed.step, owed.target));
        self.emit(Event::Undoing { input });
        true
    }

    /// An undo that has failed goes to a person, since nothing else can make up for it.
    pub(super) fn escalate_undo(&mut self, at: UnitId, error: TaskError) {
        let Action::Call { target, input, .. } = self.run.operations.by_step[&at.step].action.clone() else {
            unreachable!("an undo is a call");
        };
        let reason = format!("`{target}` could not undo it: {}", error.message);
        let wait =
            Wait::new(WaitKind::UndoFailed, Some(at), reason, Outcome { output: input, ..Outcome::failed(error) });
        self.open_wait(Wait { consumer: Some(target), ..wait });
    }

    pub(super) fn handle_undo_answer(&mut self, at: UnitId, answer: &Answer) {
        match (answer.ruling, self.run.unit(at).task) {
            // The task goes on, so that the undo keeps its id and whatever operations have succeeded for it.
            (Ruling::Retry, Some(task)) if self.run.can_repeat(task) => self.emit(Event::Resumed { task }),
            (Ruling::Retry, _) => self.emit(Event::Reopened { at, doubted: false, input: None }),
            _ => self.settle(at, Outcome::complete(Payload::default())),
        }
    }
}
