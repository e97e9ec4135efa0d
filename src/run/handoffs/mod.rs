//! The payloads that a run has handed over.

use super::Run;

impl Run {
    /// The ids of all the runs that this one has asked for as its steps, in that order. Some may never have begun.
    pub fn nested_run_ids(&self) -> Vec<String> {
        let assignments = self.tasks.iter().map(|task| &task.assignment);
        assignments.filter(|task| self.plan.is_nested(&task.agent)).map(|task| task.task_id.clone()).collect()
    }
}
