//! The sleeps and the waits for a signal that a run has open, and the steps that were cut off.

use crate::protocol::Place;
use crate::run::event::PauseKind;
use crate::run::{Interrupted, Run, Suspended};

impl Run {
    /// `place` is the place of this run in the run that is reported.
    pub fn suspended(&self, place: &Place) -> Vec<Suspended> {
        let described = self.pauses.open.values().map(|open| &open.pause).filter_map(|pause| {
            let (step, item) = self.place_of_unit(Some(pause.at), place);
            let (kind, name) = match &pause.kind {
                PauseKind::Sleep => {
                    let own_name = self.operation(pause.at.step).map(|operation| &operation.name);
                    ("sleep", own_name.unwrap_or(&self.workflow.steps[pause.at.step].id))
                }
                PauseKind::Signal(name) => ("signal", name),
                PauseKind::Question => return None,
            };
            Some(Suspended {
                kind,
                name: name.clone(),
                step,
                item,
                run_id: self.start.run_id.clone(),
                until: pause.until.map(|until| until.to_string()),
            })
        });
        described.collect()
    }

    pub(super) fn interrupted(&self) -> Vec<Interrupted> {
        let describe = |task: usize| {
            let at = self.tasks[task].assignment.at;
            let step = &self.workflow.steps[at.step];
            let agent = self.agent_of(task).to_owned();
            Interrupted { step: step.id.clone(), item: at.item, agent, undo: step.undo.clone() }
        };
        self.interrupted_tasks().map(describe).collect()
    }
}
