//! Adds to a call what the run's log has on it: the step that it became, and its approval.

use serde_json::{Value, json};

use super::Reader;
use crate::error::Result;
use crate::protocol::{Action, Ruling};
use crate::run::conversation::view::{Approval, Call, CallKind, ConversationPage};
use crate::run::conversation::{ApprovalFacts, OperationFacts};

const MAX_OPERATIONS: usize = 50;

impl Reader<'_> {
    pub(super) fn add_step(&self, call: &mut Call, step: usize) {
        let step = self.run.step_facts(step);
        call.status = step.status;
        call.step = Some(step.id.to_owned());
        call.task_id = step.task_id.map(str::to_owned);
        call.nested_run_id = call.task_id.clone().filter(|_| step.is_nested);
    }

    pub(super) async fn add_approval(&mut self, call: &mut Call, step: usize) -> Result<()> {
        let run = self.run;
        let Some(ApprovalFacts { wait_id, is_open, arguments, answer }) = run.approval_at(step) else { return Ok(()) };
        let mut edited = None;
        if let Some(edit) = answer.and_then(|answer| answer.payload.as_ref()) {
            let both = vec![edit.clone(), arguments.clone()];
            edited = self
                .with_loaded(both, |room| (*edit.value() != *arguments.value()).then(|| room.value(&edit.value())))
                .await?;
        }
        let status = match answer {
            None if is_open => "waiting",
            None => "closed",
            Some(answer) if answer.ruling == Ruling::Reject => "rejected",
            Some(_) if edited.is_some() => "edited",
            Some(_) => "approved",
        };
        if is_open {
            call.status = "waiting";
        }
        call.approval = Some(Approval {
            wait_id,
            status,
            by: answer.map(|answer| answer.by.clone()),
            reason: answer.and_then(|answer| answer.reason.clone()),
            arguments: edited.unwrap_or_default(),
        });
        Ok(())
    }

    pub(super) async fn add_operations(&mut self, page: &mut ConversationPage, task_id: &str) -> Result<()> {
        let run = self.run;
        let operations = run.operations_of_task(task_id);
        page.operations_total = operations.len();
        for operation in operations.iter().take(MAX_OPERATIONS) {
            page.operations.push(self.read_operation(operation).await?);
        }
        Ok(())
    }

    async fn read_operation(&mut self, operation: &OperationFacts<'_>) -> Result<Call> {
        let (name, kind, arguments) = match operation.action {
            Action::Call { target, input, .. } => (target.as_str(), CallKind::Target, self.load_value(input).await?),
            Action::Ask { question, .. } => (operation.name, CallKind::Question, json!({"question": question})),
            Action::Approve { tool, arguments, .. } => {
                (tool.as_str(), CallKind::Operation, self.load_value(arguments).await?)
            }
            Action::Sleep { .. } | Action::WaitFor { .. } | Action::First { .. } => {
                (operation.name, CallKind::Operation, Value::Null)
            }
        };
        let mut call = Call { name: name.to_owned(), kind, arguments, ..Call::default() };
        self.add_step(&mut call, operation.step);
        self.add_approval(&mut call, operation.step).await?;
        let run = self.run;
        // The output of an approval is only the arguments again.
        if let Some(outcome) = run.step_facts(operation.step).outcome.filter(|_| call.approval.is_none()) {
            let output = &outcome.output;
            call.result = match outcome.task_error() {
                Some(error) => Some(self.room.content(&error.message, &[])),
                None => {
                    self.with_loaded(vec![output.clone()], |room| {
                        Some(output.value()).filter(|value| !value.is_null()).map(|value| room.content_of_value(&value))
                    })
                    .await?
                }
            };
        }
        Ok(call)
    }
}
