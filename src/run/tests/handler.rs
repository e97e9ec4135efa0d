//! A stand-in for a handler that asks for operations, and for its replica.

use super::*;
use crate::protocol::{Action, Contender, JournalEntry, OperationRequest, OperationResult, Suspension};

/// The operations of a handler. It asks for those of one stage side by side, and then goes on to the next stage.
pub(super) type Script = Vec<Vec<(String, Action)>>;

pub(super) enum Progress {
    /// It waits for operations. These are the ones that the journal lacks.
    Waits(Vec<OperationRequest>),
    Done(Vec<OperationResult>),
}

pub(super) fn call(target: &str, input: Value, undo: Option<&str>) -> Action {
    Action::Call { target: target.to_owned(), input: Payload::new(input), undo: undo.map(str::to_owned) }
}

pub(super) fn sleep(secs: u64) -> Action {
    Action::Sleep { duration_ms: secs * 1000 }
}

pub(super) fn wait_for(timeout_secs: Option<u64>) -> Action {
    Action::WaitFor { schema: None, timeout_ms: timeout_secs.map(|secs| secs * 1000) }
}

pub(super) fn first<const N: usize>(of: [(&str, Action); N]) -> Action {
    Action::First { of: of.into_iter().map(|(name, action)| Contender { name: name.to_owned(), action }).collect() }
}

pub(super) fn request(id: &str, name: &str, ordinal: usize, action: Action) -> OperationRequest {
    OperationRequest { id: id.to_owned(), name: name.to_owned(), ordinal, subject: id.to_owned(), action }
}

pub(super) fn result_of(run: &Run, task: usize, wanted: &str) -> Option<OperationResult> {
    run.journal_page(task, 0).entries.into_iter().find_map(|entry| match entry {
        JournalEntry::Ended { id, result } if id == wanted => Some(*result),
        _ => None,
    })
}

/// Runs the script from its top, as far as the task's journal lets it.
pub(super) fn replay_script(run: &Run, task: usize, script: &Script) -> Progress {
    let journal = run.journal_page(task, 0).entries;
    let is_known =
        |wanted: &str| journal.iter().any(|entry| matches!(entry, JournalEntry::Opened { id, .. } if id == wanted));
    let mut asked: Vec<OperationRequest> = Vec::new();
    let mut results = Vec::new();
    for stage in script {
        for (name, action) in stage {
            let ordinal = asked.iter().filter(|earlier| earlier.name == *name).count();
            let request = request(&asked.len().to_string(), name, ordinal, action.clone());
            results.extend(result_of(run, task, &request.id));
            asked.push(request);
        }
        if results.len() < asked.len() {
            asked.retain(|request| !is_known(&request.id));
            return Progress::Waits(asked);
        }
    }
    Progress::Done(results)
}

pub(super) fn suspended(suspension: Suspension) -> Outcome {
    Outcome { suspension: Some(Box::new(suspension)), ..Outcome::failed(TaskError::retryable("suspended", "it waits")) }
}
