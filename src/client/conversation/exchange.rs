//! Reads a run as one turn of its session. Unlike a report, that loads none of the run's results.

use std::collections::VecDeque;

use super::Reader;
use super::room::Room;
use crate::bus::Log;
use crate::client::Client;
use crate::error::Result;
use crate::protocol::Place;
use crate::run::conversation::exchange::{RunExchange, Settled, SettledWait};
use crate::run::{OpenWait, Report, Run, RunStatus};

const MAX_WAITS: usize = 50;
const MAX_CONVERSATIONS: usize = 20;
/// How many nested runs are read, for their waits and their conversations.
const MAX_NESTED_RUNS: usize = 20;

impl Client {
    pub(crate) async fn exchange(&self, run_id: &str) -> Result<RunExchange> {
        let Some(run) = self.read_run(run_id).await? else {
            return self.with_report(run_id, exchange_of_report).await;
        };
        let mut exchange = run.exchange_outline();
        let mut reader = Reader::new(&self.bus, &run);
        exchange.input = reader.load_value(&run.start.input).await?;
        if let Some(output) = run.final_output() {
            exchange.output = reader.load_value(output).await?;
        }
        for Settled { wait, payload, answer, .. } in self.look_through(&run, &mut exchange).await? {
            let payload = reader.load_value(&payload).await?;
            let answer = reader.load_value(&answer.unwrap_or_default()).await?;
            exchange.settled.push(SettledWait { payload, answer, ..wait });
        }

        let open = self.open_within(&run, Place::default()).await?.waits;
        exchange.waiting_total = open.len();
        // A person may correct these payloads, so they are never cut short.
        let shown = &open[..open.len().min(MAX_WAITS)];
        let payloads = shown.iter().flat_map(OpenWait::payloads).collect();
        exchange.waiting = reader.with_loaded(payloads, |_| shown.iter().map(OpenWait::describe).collect()).await?;
        // A nested run has had its answer, and a leader is about to wake this one.
        if exchange.status == RunStatus::Waiting && open.is_empty() {
            exchange.status = RunStatus::Running;
        }
        Ok(exchange)
    }

    /// Adds the conversations of a run and of its nested runs, and returns their settled waits.
    async fn look_through(&self, run: &Run, exchange: &mut RunExchange) -> Result<Vec<Settled>> {
        let mut settled = Vec::new();
        let mut unread = VecDeque::new();
        let mut add = |run: &Run, unread: &mut VecDeque<String>| {
            settled.extend(run.settled_waits().take(MAX_WAITS + 1));
            exchange.conversations.extend(run.conversation_places().take(MAX_CONVERSATIONS + 1));
            unread.extend(run.nested_run_ids());
        };
        add(run, &mut unread);
        for _ in 0..MAX_NESTED_RUNS {
            let Some(nested_id) = unread.pop_front() else { break };
            if let (_, Some(nested)) = Log::read(&self.bus, &run.start.root_id, &nested_id).await? {
                add(&nested, &mut unread);
            }
        }
        exchange.is_abridged =
            !unread.is_empty() || settled.len() > MAX_WAITS || exchange.conversations.len() > MAX_CONVERSATIONS;
        exchange.conversations.truncate(MAX_CONVERSATIONS);
        settled.sort_by_key(|settled| settled.since);
        settled.truncate(MAX_WAITS);
        Ok(settled)
    }
}

/// For a run that had no log when it was looked for.
fn exchange_of_report(report: Report) -> RunExchange {
    let was_refused = report.status == RunStatus::Failed && report.steps.is_empty();
    RunExchange {
        input: Room::default().value(&report.input),
        // If it has begun since, the caller learns that from its next look.
        status: if was_refused { RunStatus::Failed } else { RunStatus::Pending },
        error: report.errors.into_iter().next().filter(|_| was_refused).map(|error| error.message),
        run_id: report.run_id,
        target: report.target,
        created_at: report.created_at,
        ..RunExchange::default()
    }
}
