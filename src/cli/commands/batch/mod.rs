//! `muster batch`. Each line's run has an id made from the batch's, so starting over joins the runs that exist.

mod array;
mod format;
mod input;
mod lines;
mod options;
mod results;
mod run;
mod sheet;
mod source;
mod table;
mod tally;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use self::input::{Input, Item};
pub(crate) use self::options::Options;
use self::options::{Decimal, Format};
use self::results::Results;
use self::run::{Row, run_line};
use self::sheet::Sheet;
use self::tally::Tally;
use crate::cli::output::{Exit, note, quoted};
use crate::cli::system::connection::Connection;
use crate::cli::{Globals, args};
use crate::client::Request;
use crate::contract::AcceptedVersions;
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::protocol::new_id;
use crate::spec::System;

/// For each run at once: how many finished lines may wait behind a slow one.
const LOOKAHEAD: usize = 16;

pub(crate) async fn batch(globals: &Globals, args: args::Batch) -> Result<Exit> {
    let project = globals.project()?;
    let accepts = accepted(&project.system, &args.target)?;
    let id = args.id.unwrap_or_else(new_id);
    crate::client::check_id("a batch's runs", &format!("{id}-{}", u32::MAX))?;
    let mut results = args.output.map(|output| Results::new(&output, &args.file)).transpose()?;
    let name = if args.file == Path::new("-") { Path::new("standard input") } else { &args.file };
    let Input { mut items, total, table, notes } =
        Input::open(&args.file, &args.reading, accepts, project.system.limits.payload.0)
            .map_err(|error| error.within(format_args!("cannot read {}", name.display())))?;
    let (sender, mut inputs) = mpsc::channel(1);
    std::thread::spawn(move || items.try_for_each(|item| sender.blocking_send(item).ok()));

    Connection::with(project, async |session| {
        session.start_programs(&args.target).await?;
        if !globals.quiet {
            notes.iter().for_each(note);
            note(format_args!("If this is interrupted, the same command with --id {} goes on with it.", quoted(&id)));
        }
        let (client, slots) = (session.client.clone(), Arc::new(Semaphore::new(args.parallel.get())));
        // Each line counts from when it is read until it is printed, once for its input and once for its output.
        let memory = &Budget::new(client.bus.memory_limits.budget / 4);
        let admit = |item: Item| async move { (memory.reserve(2 * item.size() as u64).await, item) };
        let has_file = results.is_some();
        let start = |(room, item): (_, Item)| {
            let (line, input) = (item.line, item.parse());
            let shown = if has_file { item.shown(&input) } else { String::new() };
            let run_id = format!("{id}-{line}");
            let request = input.map(|input| Request::new(&args.target, input).id(&run_id).compact());
            let (client, slots) = (client.clone(), slots.clone());
            async move {
                let slot = slots.acquire_owned().await;
                let ran = AbortOnDropHandle::new(tokio::spawn(async move {
                    (run_line(&client, line, &run_id, request).await.map(Row::from), slot).0
                }));
                (ran.await.unwrap_or_else(|error| Err(Error::system(error.to_string()))), shown, room)
            }
        };
        let lines = stream::poll_fn(|context| inputs.poll_recv(context)).then(admit);
        let mut rows = std::pin::pin!(lines.map(start).buffered(args.parallel.get().saturating_mul(LOOKAHEAD)));
        let mut tally = Tally::new(total, globals.quiet, has_file);
        loop {
            let next = tokio::select! {
                next = rows.next() => next,
                error = session.broken() => return Err(error),
            };
            let Some((row, shown, _room)) = next else { break };
            let row = row?;
            if let Some(results) = &mut results {
                results.add(&shown, &row.json)?;
            }
            if !tally.print(&row) && !has_file {
                return Ok(Exit::Interrupted);
            }
        }
        let exit = tally.conclude();
        if let Some(results) = results {
            let sheet = sheet(results.format, table, &args.reading);
            results.finish(sheet)?;
        }
        Ok(exit)
    })
    .await
}

/// What a target accepts. A workflow that names nothing accepts what its first step does, if that is given the input.
fn accepted<'a>(system: &'a System, target: &str) -> Result<&'a AcceptedVersions> {
    let accepts = &system.target(target)?.accepts;
    let first_step = system.workflows.get(target).and_then(|workflow| workflow.steps.first());
    let is_given_input = |step: &&crate::spec::Step| {
        step.input.is_none() && step.for_each.is_none() && step.needs.as_ref().is_none_or(Vec::is_empty)
    };
    match first_step.filter(is_given_input) {
        Some(step) if accepts.versions().is_empty() => Ok(&system.target(&step.agent)?.accepts),
        _ => Ok(accepts),
    }
}

/// A table of results keeps the habits of the input, so that the spreadsheet that wrote one opens the other.
fn sheet(format: Format, table: Option<(u8, Vec<String>)>, options: &Options) -> Sheet {
    let (delimiter, columns) = table.unwrap_or_default();
    let has_decimal_comma = options.decimal == Some(Decimal::Comma);
    let delimiter = match format {
        Format::Tsv => b'\t',
        _ if delimiter == b';' || has_decimal_comma => b';',
        _ => b',',
    };
    Sheet::new(delimiter, has_decimal_comma, columns)
}
