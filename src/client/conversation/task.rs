//! Reads the conversation of a task from its checkpoints.

use std::collections::HashMap;

use futures_util::future::try_join;

use super::checkpoints::StoredConversation;
use super::{ConversationQuery, Reader, turn_of, unreadable};
use crate::bus::Checkpoint;
use crate::chat::checkpoints::{ModelTurn, Route};
use crate::chat::record::CallRecord;
use crate::error::Result;
use crate::run::conversation::TaskFacts;
use crate::run::conversation::view::{CallKind, ConversationKind, ConversationPage, Turn};
use crate::spec::{Kind, System};

/// How many of a handler's checkpoints one page looks through.
const CHECKPOINTS_IN_A_PAGE: usize = 500;

/// How often the model has called each tool.
type CallCounts = HashMap<String, u32>;

/// A turn as its own checkpoint has it, before the results of its calls are added.
struct ReadTurn {
    turn: Turn,
    had_tools: bool,
    /// `None` if the turn has no record.
    earlier_calls: Option<CallCounts>,
}

impl Reader<'_> {
    pub(super) async fn task_page(
        &mut self,
        system: &System,
        task: &TaskFacts<'_>,
        query: &ConversationQuery,
    ) -> Result<ConversationPage> {
        let mut page = ConversationPage { agent: task.agent.to_owned(), ..ConversationPage::default() };
        // A nested run has conversations of its own, under its id.
        if task.is_nested {
            return Ok(page);
        }
        page.is_open = task.is_open;
        page.usage = task.usage.if_any();
        page.error.clone_from(&task.error);
        let stored = StoredConversation { bus: self.bus, address: &task.address, agent: task.agent };
        let agent_today = system.agents.get(task.agent);
        // Until the model has answered, only the manifest can say that there is one.
        let awaits_model = agent_today.is_some_and(|agent| matches!(agent.kind, Kind::Model(_)))
            && (task.is_open || task.error.is_some());
        if awaits_model || stored.find_turn(0).await?.is_some() {
            page.kind = ConversationKind::Model;
            self.add_model_turns(&mut page, stored, task, query).await?;
            if query.from == 0 && page.turns.first().is_none_or(|turn| turn.setup.is_none()) {
                let input = task.input;
                let request = self.with_loaded(vec![input.clone()], |room| room.content_of_value(&input.value()));
                page.request = Some(request.await?);
            }
        } else {
            let may_ask_a_model = match agent_today {
                Some(agent) => matches!(agent.kind, Kind::Binary(_)) && (agent.model.is_some() || page.usage.is_some()),
                None => true,
            };
            if may_ask_a_model {
                self.add_handler_turns(&mut page, task, query).await?;
            }
            self.add_operations(&mut page, &task.address.task).await?;
        }
        let may_have_more_text = task.is_open || page.kind == ConversationKind::Handler;
        page.streaming_task_id = (task.shows_text && may_have_more_text).then(|| task.address.task.clone());
        Ok(page)
    }

    async fn add_model_turns(
        &mut self,
        page: &mut ConversationPage,
        stored: StoredConversation<'_>,
        task: &TaskFacts<'_>,
        query: &ConversationQuery,
    ) -> Result<()> {
        let first = u32::try_from(query.from).unwrap_or(u32::MAX);
        let operations = self.run.operations_of_task(&task.address.task);
        let steps: HashMap<&str, usize> = operations.iter().map(|operation| (operation.name, operation.step)).collect();
        let mut counts = None;
        for number in first..u32::MAX {
            let Some(checkpoint) = stored.find_turn(number).await? else { break };
            if page.turns.len() == query.limit || self.room.is_full() {
                page.next = Some(number.into());
                break;
            }
            let ReadTurn { mut turn, had_tools, earlier_calls } = self.read_turn(&checkpoint, task, query).await?;
            turn.position = number.into();
            turn.is_first = number == 0;
            let counts = match (&mut counts, earlier_calls) {
                (Some(counts), None) => counts,
                (counts @ None, None) => counts.insert(count_calls_before(stored, number).await?),
                (counts, Some(earlier)) => {
                    let counts = counts.get_or_insert_default();
                    counts.extend(earlier);
                    counts
                }
            };
            for (index, call) in turn.calls.iter_mut().enumerate().filter(|_| had_tools) {
                let count = counts.entry(call.name.clone()).or_default();
                *count += 1;
                let operation = format!("{}-{count}", call.name);
                let plan = stored.plan(number, index);
                let (plan, output) = try_join(plan, stored.output(number, index)).await?;
                call.kind = plan.map_or(CallKind::Unknown, |plan| kind_of(&plan.route));
                call.status = if task.is_open { "running" } else { "cancelled" };
                if let Some(step) = steps.get(format!("approve-{operation}").as_str()) {
                    self.add_approval(call, *step).await?;
                }
                if let Some(step) = steps.get(operation.as_str()) {
                    self.add_step(call, *step);
                }
                match output {
                    Some(output) => self.room.add_output(call, &output),
                    // Its step has ended, and the agent has yet to take the result.
                    None if task.is_open && matches!(call.status, "complete" | "partial" | "failed") => {
                        call.status = "running";
                    }
                    None => {}
                }
            }
            page.turns.push(turn);
        }
        Ok(())
    }

    /// A Rust handler names each conversation after its question, so its turns are found among all its checkpoints.
    async fn add_handler_turns(
        &mut self,
        page: &mut ConversationPage,
        task: &TaskFacts<'_>,
        query: &ConversationQuery,
    ) -> Result<()> {
        let mut from = query.from;
        for looked_at in 0.. {
            let next = self.bus.checkpoints().next_of(task.agent, &task.address, from).await?;
            let Some((sequence, checkpoint)) = next else { break };
            if looked_at == CHECKPOINTS_IN_A_PAGE || page.turns.len() == query.limit || self.room.is_full() {
                page.next = Some(sequence);
                break;
            }
            if checkpoint.record.is_some() {
                let turn = self.read_turn(&checkpoint, task, query).await?.turn;
                page.turns.push(Turn { position: sequence, ..turn });
            }
            from = sequence + 1;
        }
        Ok(())
    }

    async fn read_turn(
        &mut self,
        checkpoint: &Checkpoint,
        task: &TaskFacts<'_>,
        query: &ConversationQuery,
    ) -> Result<ReadTurn> {
        let payloads = [&checkpoint.value].into_iter().chain(&checkpoint.text).cloned().collect();
        let read = self.with_loaded(payloads, |room| {
            let ModelTurn { completion, usage, caveats, had_tools } = checkpoint.value.parse()?;
            let text = checkpoint.text.as_ref().map(|text| text.value());
            let text = text.as_ref().and_then(|text| text.as_str()).unwrap_or_default();
            let streamed = text.chars().count();
            let streamed_as = (text != completion.text).then(|| room.text(text));
            Ok((Turn { usage, caveats, streamed, streamed_as, ..turn_of(&completion, room) }, had_tools != Some(false)))
        });
        let (mut turn, had_tools) = read.await?.map_err(|error| unreadable("a turn of the model", &error))?;
        let Some(record) = checkpoint.record.as_deref().and_then(CallRecord::read) else {
            return Ok(ReadTurn { turn, had_tools, earlier_calls: None });
        };
        turn.is_first = record.turn == 0;
        turn.model = Some(record.model);
        turn.ended_at = Some(record.ended_at.to_string());
        turn.told = record.told.iter().map(|text| self.room.text(text)).collect();
        if let Some(setup) = record.setup {
            turn.setup = Some(self.read_setup(setup, task, query.with_history).await?);
        }
        Ok(ReadTurn { turn, had_tools, earlier_calls: Some(record.earlier_calls.into_iter().collect()) })
    }
}

/// For a turn that an earlier release has stored without these counts.
async fn count_calls_before(stored: StoredConversation<'_>, turn: u32) -> Result<CallCounts> {
    let mut counts = CallCounts::new();
    for number in 0..turn {
        let earlier = stored.turn(number).await?.filter(|earlier| earlier.had_tools != Some(false));
        for call in earlier.into_iter().flat_map(|earlier| earlier.completion.calls) {
            *counts.entry(call.name).or_default() += 1;
        }
    }
    Ok(counts)
}

fn kind_of(route: &Route) -> CallKind {
    match route {
        Route::Refused(_) => CallKind::Refused,
        Route::BuiltIn => CallKind::BuiltIn,
        Route::Ask => CallKind::Question,
        Route::Mcp(_) => CallKind::Mcp,
        Route::Target { .. } => CallKind::Target,
    }
}
