//! Reads the conversation of a team from its run's log.

use super::setup::past_messages;
use super::{ConversationQuery, Reader, turn_of, unreadable};
use crate::chat::record::{CallRecord, Setup};
use crate::chat::{Completion, Message};
use crate::error::Result;
use crate::run::conversation::TeamAnswer;
use crate::run::conversation::view::{ConversationKind, ConversationPage, SetupView, Turn};

impl Reader<'_> {
    pub(super) async fn team_page(&mut self, query: &ConversationQuery) -> Result<ConversationPage> {
        let run = self.run;
        let mut page = ConversationPage { agent: run.start.target.clone(), ..ConversationPage::default() };
        if run.team().is_none() {
            return Ok(page);
        }
        page.kind = ConversationKind::Team;
        page.is_open = run.finished.is_none();
        page.usage = run.usage_of_leader().if_any();
        if let Some(latest) = run.latest_model_call().and_then(|task_id| run.task_facts(task_id)) {
            page.streaming_task_id = (latest.is_open && latest.shows_text).then_some(latest.address.task);
            page.error = latest.error;
        }
        let answers = run.team_answers();
        for (position, answer) in (0..).zip(&answers).skip_while(|(position, _)| *position < query.from) {
            if page.turns.len() == query.limit || self.room.is_full() {
                page.next = Some(position);
                break;
            }
            let turn = self.read_team_turn(answer, position == 0, query).await?;
            page.turns.push(Turn { position, ..turn });
        }
        if answers.is_empty() {
            page.request = Some(self.read_team_setup(None, false).await?.request);
        }
        Ok(page)
    }

    async fn read_team_turn(
        &mut self,
        answer: &TeamAnswer<'_>,
        is_first: bool,
        query: &ConversationQuery,
    ) -> Result<Turn> {
        let run = self.run;
        let outcome = &answer.attempt.outcome;
        let read = self.with_loaded(vec![outcome.output.clone()], |room| {
            let completion: Completion = outcome.output.parse()?;
            Ok((turn_of(&completion, room), CallRecord::in_result(&outcome.output.value())))
        });
        let (turn, mut record) = read.await?.map_err(|error| unreadable("a turn of the team's model", &error))?;
        let mut turn = Turn {
            is_first,
            model: record.as_ref().map(|record| record.model.clone()),
            ended_at: Some(answer.attempt.ended_at.to_string()),
            step: Some(answer.attempt.step.clone()),
            caveats: outcome.caveats.clone(),
            usage: outcome.metadata.usage.unwrap_or_default(),
            ..turn
        };
        let setup = record.as_mut().and_then(|record| record.setup.take());
        if is_first || setup.is_some() {
            turn.setup = Some(self.read_team_setup(setup, query.with_history).await?);
        }
        if let Some(earlier) = answer.follows {
            let told = self.with_loaded(run.team_notice_payloads(earlier), |room| {
                past_messages(&run.team_notices(earlier), room).into_iter().map(|told| told.content.text).collect()
            });
            turn.told = told.await?;
        }
        let Some(number) = answer.turn else { return Ok(turn) };
        for (index, (call, made)) in turn.calls.iter_mut().zip(run.team_calls(number)).enumerate() {
            call.kind = made.kind;
            if let Some(step) = made.step {
                self.add_step(call, step);
                self.add_approval(call, step).await?;
            }
            let add_output = self.with_loaded(run.team_call_payloads(&made), |room| {
                if let Some(output) = run.team_call_output(number, index) {
                    room.add_output(call, &output);
                }
            });
            add_output.await?;
        }
        Ok(turn)
    }

    /// `recorded` has the tools and the schema. The rest follows from the log, as it did for the leader.
    async fn read_team_setup(&mut self, recorded: Option<Setup>, with_history: bool) -> Result<SetupView> {
        let run = self.run;
        let mut view = SetupView::default();
        if let Some(Setup { tools, schema, .. }) = recorded {
            view.tools = Some(tools);
            view.schema = schema;
        }
        let add_opening = self.with_loaded(run.team_opening_payloads(), |room| {
            // The same error has failed the call to the model, and is shown for that.
            let Ok(chat) = run.team_opening_as_written() else { return };
            let (history, request) = chat.messages.split_at(chat.remembered);
            view.system = room.text(&chat.system);
            view.request = past_messages(request, room).pop().map(|request| request.content).unwrap_or_default();
            view.history_turns = history.iter().filter(|message| matches!(message, Message::Assistant { .. })).count();
            view.history = with_history.then(|| past_messages(history, room));
        });
        add_opening.await?;
        Ok(view)
    }
}
