//! `muster logs`: shows what the tasks of a run have printed, and their tracebacks.

use clap::Args;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, describe, note, print_json, try_print_line};
use crate::cli::system::Connection;
use crate::client::Client;
use crate::error::Result;

#[derive(Args)]
pub(crate) struct LogsArgs {
    /// The run's id
    run: String,
    /// Only this step, with what is nested in it; one of a nested run is OUTER/INNER
    #[arg(long, value_name = "STEP")]
    step: Option<String>,
}

pub(crate) async fn logs(globals: &Globals, args: LogsArgs) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        let client = &connection.client;
        if globals.json {
            print_as_json(client, &args).await?
        } else {
            print_as_text(client, &args).await?
        }
        Ok(Exit::Success)
    })
    .await
}

async fn print_as_json(client: &Client, LogsArgs { run, step }: &LogsArgs) -> Result<()> {
    let mut all = client.logs(run, step.as_deref(), None).await?;
    while let Some(after) = all.next {
        let page = client.logs(run, step.as_deref(), Some(&after)).await?;
        all.logs.extend(page.logs);
        all.next = page.next;
    }
    print_json(&json!({"run_id": run, "logs": all.logs}));
    Ok(())
}

async fn print_as_text(client: &Client, LogsArgs { run, step }: &LogsArgs) -> Result<()> {
    let mut after = None;
    let mut is_first = true;
    loop {
        let page = client.logs(run, step.as_deref(), after.as_deref()).await?;
        for log in &page.logs {
            let gap = if std::mem::take(&mut is_first) { "" } else { "\n" };
            if !try_print_line(format_args!("{gap}{}", describe::task_log(log))) {
                return Ok(());
            }
        }
        after = page.next;
        if after.is_none() {
            break;
        }
    }
    if is_first {
        note("There is no output and no traceback. A task's log is stored when its handler ends or is suspended.");
    }
    Ok(())
}
