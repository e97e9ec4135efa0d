//! The methods of `Job` with which any kind of handler asks for operations, streams text and counts usage.

use serde_json::{Value, json};

use super::job::Job;
use super::operations::{Asked, Ticket, invalid, read_as, unreadable_result};
use crate::bus::{Within, retry_forever};
use crate::protocol::{Action, ContractId, Mismatch, OperationResult, Side, TaskError, Usage, Violation, code};
use crate::spec::Limits;
use crate::sync::lock;

/// An operation that has been asked for. Dropping it does not cancel the operation.
pub(crate) struct OpenOperation {
    job: Job,
    pub ticket: Ticket,
    name: String,
    /// The contenders of a `first`, or else the operation itself.
    parts: Vec<Part>,
}

struct Part {
    name: String,
    /// Set for a call.
    target: Option<String>,
}

/// How an operation has ended. For a `first`, it is how the winner has.
pub(crate) struct Performed {
    pub name: String,
    /// The position of the winner, and 0 for any other operation.
    pub index: usize,
    pub contract: Option<ContractId>,
    /// `None` at a timeout.
    pub result: Result<Option<Value>, TaskError>,
}

impl Drop for OpenOperation {
    fn drop(&mut self) {
        self.job.activity.operations.forget(self.ticket);
    }
}

impl Job {
    /// Asks for an operation. An error is a refusal, of which nothing is recorded.
    pub fn open_operation(&self, name: String, action: Action) -> Result<OpenOperation, TaskError> {
        if !self.address.is_in_run() {
            return Err(invalid(&name, "the handler of a message belongs to no run; `start` a run that does this"));
        }
        let part = |name: &str, action: &Action| Part {
            name: name.to_owned(),
            target: if let Action::Call { target, .. } = action { Some(target.clone()) } else { None },
        };
        let parts = match &action {
            Action::First { of } => of.iter().map(|contender| part(&contender.name, &contender.action)).collect(),
            action => vec![part(&name, action)],
        };
        let asked = Asked::new(name.clone(), action, self.bus().map_or(&Limits::default(), |bus| &bus.limits))?;
        Ok(OpenOperation { ticket: self.activity.operations.ask(asked)?, job: self.clone(), name, parts })
    }

    /// Streams text to the clients that watch the run. It never waits.
    pub fn emit(&self, within: &Within, text: &str) {
        if !self.is_unwinding(within) {
            self.activity.text.emit(within, text);
        }
    }

    /// Counts a call to a model that the handler has made by itself. A cost that is no amount is left out.
    pub fn record_usage(&self, within: &Within, input_tokens: u64, output_tokens: u64, cost: Option<f64>) {
        let cost = cost.filter(|cost| cost.is_finite() && *cost >= 0.0);
        let is_new = || lock(&self.activity.reported).add(&json!([input_tokens, output_tokens, cost]).to_string());
        // No replay repeats the work of a finished checkpoint, so what comes from inside one is always new.
        if !self.is_unwinding(within) && (!within.names().is_empty() || is_new()) {
            self.add_usage(within, &Usage { calls: 1, input_tokens, output_tokens, cost, ..Usage::default() });
        }
    }

    /// What a suspended handler reports while it unwinds is not a part of its work.
    fn is_unwinding(&self, within: &Within) -> bool {
        within.names().is_empty() && self.activity.operations.is_suspended()
    }
}

impl OpenOperation {
    pub async fn end(self) -> Performed {
        let operations = &self.job.activity.operations;
        let result = std::future::poll_fn(|context| operations.poll_result(self.ticket, context)).await;
        let index = if self.parts.len() > 1 { result.winner.unwrap_or(0) } else { 0 };
        // A person may have accepted a recorded `first` that had more contenders.
        let Some(part) = self.parts.get(index) else {
            let expected = format!("a winner among {} operations", self.parts.len());
            let mismatch = Mismatch::new("$", expected, format!("number {}", index + 1));
            let error = unreadable_result(&self.name, Violation::new(Side::Output, None, vec![mismatch]));
            return Performed { name: self.name.clone(), index: 0, contract: None, result: Err(error) };
        };
        let mut contract = result.contract.clone();
        let result = match &result.error {
            // The failure is recorded, so another attempt at the handler would only meet it again.
            Some(error) => Err(TaskError::permanent(code::AGENT, &error.message).with_own_code(&error.code)),
            None if result.timed_out => Ok(None),
            None => self.read(part, &result, &mut contract).await.map(Some),
        };
        Performed { name: part.name.clone(), index, contract, result }
    }

    /// Loads an output, and migrates it. `contract` becomes the version that it then has.
    async fn read(
        &self,
        part: &Part,
        result: &OperationResult,
        contract: &mut Option<ContractId>,
    ) -> Result<Value, TaskError> {
        let output = &result.output;
        let Some(mailer) = &self.job.resources.mailer else { return Ok(output.to_value()) };
        if output.missing().is_some() {
            let _loading = self.job.activity.operations.other_work();
            let load = || mailer.bus.blobs().load(&self.job.address.root, vec![output]);
            retry_forever("load the result of an operation", load).await.map_err(|error| {
                TaskError::permanent(code::REFUSED, format!("its result cannot be loaded: {}", error.message()))
            })?;
        }
        let value = output.to_value();
        // The journal keeps the result for as long as the handler lives.
        output.release();
        let system = &mailer.project.system;
        let today = part.target.as_ref().and_then(|target| system.interfaces.get(target)?.produces.as_ref());
        match (&result.contract, today) {
            (Some(stored), Some(today)) if stored.name == today.id.name && stored.version < today.id.version => {
                *contract = Some(today.id.clone());
                read_as(&system.catalog, stored, today, value)
                    .map_err(|violation| unreadable_result(&part.name, violation))
            }
            _ => Ok(value),
        }
    }
}
