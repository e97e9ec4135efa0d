//! Where the logs of a run's tasks are to be found. The run's own log does not have them.

use crate::protocol::{Address, LEADER, Place, Status};
use crate::run::Run;

/// A task that may have logs.
#[derive(Clone)]
pub(crate) struct LogSource {
    /// Its number in its run.
    pub task: usize,
    pub agent: String,
    pub address: Address,
    pub place: Place,
    /// Whether it is a run of its own, under the task's id.
    pub is_nested: bool,
}

impl Run {
    /// Each task in the order in which they were assigned, with the address of its latest attempt. `own` is the place
    /// of this run.
    pub fn log_sources<'a>(&'a self, own: &'a Place) -> impl Iterator<Item = LogSource> + 'a {
        (0..self.tasks.len()).filter_map(|task| self.log_source(task, own))
    }

    /// The attempts that have failed and the nested runs that are not complete, latest first.
    pub fn failed_log_sources<'a>(&'a self, own: &'a Place) -> impl Iterator<Item = LogSource> + 'a {
        let incomplete = self.attempts.iter().rev().filter(|attempt| attempt.outcome.status != Status::Complete);
        incomplete.filter_map(|attempt| {
            let mut source = self.log_source(*self.task_numbers.get(&attempt.task_id)?, own)?;
            source.address.attempt = attempt.number + attempt.resumptions;
            (source.is_nested || attempt.outcome.status == Status::Failed).then_some(source)
        })
    }

    /// A call of a team's model has no handler, and so no log.
    fn log_source(&self, task: usize, own: &Place) -> Option<LogSource> {
        let agent = self.agent_of(task);
        (agent != LEADER).then(|| LogSource {
            task,
            agent: agent.to_owned(),
            address: self.address(task),
            place: self.place_of_task(task, own),
            is_nested: self.plan.is_nested(agent),
        })
    }
}
