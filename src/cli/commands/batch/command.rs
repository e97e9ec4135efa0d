//! The arguments and the main loop of `muster batch`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use futures_util::{StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::input::{Input, TableShape};
use super::item::Item;
use super::options::{Decimal, Format, Options};
use super::printer::RowPrinter;
use super::results::ResultsFile;
use super::run::{Row, run_line};
use super::sheet::Sheet;
use super::turn::Turns;
use crate::cli::commands::shared::run_options::RunOptionArgs;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, shell_quoted};
use crate::cli::system::Connection;
use crate::client::{Request, check_id, keeps_order};
use crate::contract::AcceptedVersions;
use crate::error::{Error, Result};
use crate::memory::Budget;
use crate::protocol::new_id;
use crate::spec::{Step, System};

/// Rows are printed in order, so finished lines wait behind a slow one. Up to this many times `--parallel` lines may be
/// started and not yet printed.
const LOOKAHEAD: usize = 16;

#[derive(Args)]
pub(crate) struct BatchArgs {
    /// An agent, a workflow or a team of the manifest
    target: String,
    /// JSON Lines, a JSON array, CSV or TSV; - for standard input
    file: PathBuf,
    /// Name the batch; with the same id, it goes on where it was interrupted
    #[arg(long)]
    id: Option<String>,
    /// Runs at once
    #[arg(long, value_name = "N", default_value = "64")]
    parallel: NonZeroUsize,
    /// Also write each result beside its input, to a .csv, .tsv or .jsonl file
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: RunOptionArgs,
    #[command(flatten)]
    reading: Options,
}

pub(crate) async fn batch(globals: &Globals, args: BatchArgs) -> Result<Exit> {
    let project = globals.project()?;
    let accepts = accepted_versions(&project.system, &args.target)?;
    let options = args.options.check()?;
    let mut turns = Turns::new(keeps_order(&project.system, &args.target));
    let id = args.id.unwrap_or_else(new_id);
    check_id("a batch's runs", &format!("{id}-{}", u32::MAX))?;
    let mut results = match &args.output {
        Some(output) => Some(ResultsFile::new(output, &args.file)?),
        None => None,
    };
    let name = if args.file == Path::new("-") { Path::new("standard input") } else { &args.file };
    let Input { items, total, table, notes } =
        Input::open(&args.file, &args.reading, accepts, project.system.limits.payload.0)
            .map_err(|error| error.within(format_args!("cannot read {}", name.display())))?;
    let (sender, mut inputs) = mpsc::channel(1);
    // Reading blocks, so it has a thread of its own. The thread ends when the receiver is dropped.
    std::thread::spawn(move || {
        for item in items {
            if sender.blocking_send(item).is_err() {
                break;
            }
        }
    });

    Connection::with(project, async |connection| {
        connection.start_programs(&args.target).await?;
        if !globals.quiet {
            notes.iter().for_each(note);
            note(format_args!(
                "If this is interrupted, the same command with --id {} goes on with it.",
                shell_quoted(&id)
            ));
        }
        let client = connection.client.clone();
        let permits = Arc::new(Semaphore::new(args.parallel.get()));
        // A line holds memory from when it is read until it is printed. It reserves twice its size: once for its input,
        // and once for its output.
        let memory = &Budget::new(client.bus.memory_limits.budget / 4);
        let reserve_memory = |item: Item| async move { (memory.reserve(2 * item.size() as u64).await, item) };
        let has_file = results.is_some();
        let start_run = |(reservation, item): (_, Item)| {
            let line = item.line;
            let input = item.parse();
            let input_json = if has_file { item.into_display_json(&input) } else { String::new() };
            let run_id = format!("{id}-{line}");
            let request = input.map(|input| options.add_to(Request::new(&args.target, input).id(&run_id).compact()));
            let mut turn = turns.take();
            let client = client.clone();
            let permits = permits.clone();
            async move {
                // The turn comes first, or later lines could hold all the permits while they wait for this one.
                if let Err(error) = turn.wait().await {
                    return (Err(error), input_json, reservation);
                }
                let permit = permits.acquire_owned().await;
                let task = AbortOnDropHandle::new(tokio::spawn(async move {
                    let row = run_line(&client, line, &run_id, request, &mut turn).await.map(Row::from);
                    if row.is_ok() {
                        turn.pass_on();
                    }
                    drop(permit);
                    row
                }));
                let row = task.await.unwrap_or_else(|error| Err(Error::system(error.to_string())));
                (row, input_json, reservation)
            }
        };
        let lines = stream::poll_fn(|context| inputs.poll_recv(context)).then(reserve_memory);
        let mut rows = std::pin::pin!(lines.map(start_run).buffered(args.parallel.get().saturating_mul(LOOKAHEAD)));
        let mut printer = RowPrinter::new(total, globals.quiet, has_file);
        loop {
            let next = tokio::select! {
                next = rows.next() => next,
                error = connection.wait_for_failure() => return Err(error),
            };
            let Some((row, input_json, _reservation)) = next else { break };
            let row = row?;
            if let Some(results) = &mut results {
                results.add(&input_json, &row.json)?;
            }
            if !printer.print(&row) && !has_file {
                return Ok(Exit::Interrupted);
            }
        }
        let exit = printer.finish();
        if let Some(results) = results {
            let sheet = new_sheet(results.format, table, &args.reading);
            results.finish(sheet)?;
        }
        Ok(exit)
    })
    .await
}

/// Returns the contract versions that a target accepts. A workflow that declares none accepts those of its first step,
/// if that step gets the workflow's input unchanged. A sleep passes its input on, so it does not count as a step here.
fn accepted_versions<'a>(system: &'a System, target: &str) -> Result<&'a AcceptedVersions> {
    let accepts = &system.target(target)?.accepts;
    let steps = system.workflows.get(target).map_or(&[][..], |workflow| &workflow.steps);
    let takes_what_came_before =
        |step: &&Step| step.input.is_none() && step.for_each.is_none() && step.needs.as_ref().is_none_or(Vec::is_empty);
    match steps.iter().take_while(takes_what_came_before).find(|step| step.sleep.is_none()) {
        Some(step) if accepts.versions().is_empty() && !step.agent.is_empty() => {
            Ok(&system.target(&step.agent)?.accepts)
        }
        _ => Ok(accepts),
    }
}

/// Lays out a table of results with the input's delimiter and decimal mark, so that the spreadsheet that wrote the
/// input can open the results.
fn new_sheet(format: Format, table: Option<TableShape>, options: &Options) -> Sheet {
    let TableShape { delimiter, column_names } = table.unwrap_or_default();
    let has_decimal_comma = options.decimal == Some(Decimal::Comma);
    let delimiter = match format {
        Format::Tsv => b'\t',
        _ if delimiter == b';' || has_decimal_comma => b';',
        _ => b',',
    };
    Sheet::new(delimiter, has_decimal_comma, column_names)
}
