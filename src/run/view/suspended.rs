//! The sleeps and the waits for a signal, a key or a start time that a run has open, and the steps that were cut off.

use crate::protocol::{Place, Timestamp};
use crate::run::event::{PauseKind, UnitId};
use crate::run::{Interrupted, Run, Suspended};

impl Run {
    /// `place` is the place of this run in the run that is reported.
    pub fn suspended(&self, place: &Place) -> Vec<Suspended> {
        let entry =
            |kind: &'static str, name: &str, at: Option<UnitId>, since: Option<Timestamp>, until: Option<Timestamp>| {
                let (step, item) = self.place_of_unit(at, place);
                Suspended {
                    kind,
                    name: name.to_owned(),
                    step,
                    item,
                    run_id: self.start.run_id.clone(),
                    since: since.map(|since| since.to_string()),
                    until: until.map(|until| until.to_string()),
                    held_by: Vec::new(),
                    queue: None,
                }
            };
        let created_at = Some(self.start.created_at);
        let start = self.start_timer().map(|time| entry("start", &self.start.target, None, created_at, Some(time)));
        let keys = self.keys.waiting.iter().map(|number| self.key_request(*number)).map(|request| Suspended {
            queue: Some((request.target.clone(), request.key.digest.clone())),
            ..entry("key", &request.key.text, request.at, None, None)
        });
        let pauses = self.pauses.open.values().filter_map(|open| {
            let pause = &open.pause;
            let (kind, name) = match &pause.kind {
                PauseKind::Sleep => {
                    let own_name = self.operation(pause.at.step).map(|operation| &operation.name);
                    ("sleep", own_name.unwrap_or(&self.workflow.steps[pause.at.step].id))
                }
                PauseKind::Signal(name) => ("signal", name),
                PauseKind::Question => return None,
            };
            Some(entry(kind, name, Some(pause.at), Some(open.since), pause.until))
        });
        start.into_iter().chain(keys).chain(pauses).collect()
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
