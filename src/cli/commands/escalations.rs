//! `muster escalations`: lists and shows open waits and dead letters, and resolves escalations.

use clap::{Args, Subcommand};
use serde_json::json;

use super::shared::json_argument::read_json_argument;
use super::shared::waits::{WaitSelector, answer_wait, find_waits};
use crate::bus::DeadLetter;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, describe, note, print_json, print_line, print_table};
use crate::cli::system::Connection;
use crate::client::{Answer, Client};
use crate::error::Result;
use crate::run::Waiting;

#[derive(Subcommand)]
pub(crate) enum EscalationsCommand {
    /// List open escalations, approvals and questions, and dead letters
    List,
    /// Show one in full, with its payload
    Show {
        /// Its id, or the id of its run
        id: String,
    },
    /// Settle an escalation
    #[command(
        after_help = "Examples:\n  muster escalations resolve RUN --retry\n  muster escalations resolve RUN:0 --payload @fixed.json"
    )]
    Resolve {
        #[command(flatten)]
        which: WaitSelector,
        #[command(flatten)]
        ruling: Resolution,
        /// Why, for the log
        #[arg(long)]
        reason: Option<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub(crate) struct Resolution {
    /// Try again, as after a deploy that fixes the cause
    #[arg(long)]
    retry: bool,
    /// Go on with this corrected payload
    #[arg(long, value_name = "JSON|@FILE|-", allow_hyphen_values = true)]
    payload: Option<String>,
    /// Go on with the result or the recorded operation as it is, or count an undo as done by hand; not for a
    /// contract violation
    #[arg(long)]
    accept: bool,
    /// Fail the run, or give up one undo
    #[arg(long)]
    fail: bool,
}

pub(crate) async fn escalations(globals: &Globals, command: EscalationsCommand) -> Result<Exit> {
    let project = globals.project()?;
    match command {
        EscalationsCommand::List => {
            Connection::with(project, async |connection| list(globals, &connection.client).await).await
        }
        EscalationsCommand::Show { id } => {
            Connection::with(project, async |connection| show_one(globals, &connection.client, &id).await).await
        }
        EscalationsCommand::Resolve { which, ruling, reason } => {
            let mut answer = match ruling {
                Resolution { payload: Some(source), .. } => Answer::supply(read_json_argument("--payload", &source)?),
                Resolution { retry: true, .. } => Answer::retry(),
                Resolution { accept: true, .. } => Answer::approve(),
                Resolution { .. } => Answer::fail(),
            };
            if let Some(reason) = reason {
                answer = answer.reason(reason);
            }
            Connection::with(project, async |connection| answer_wait(globals, connection, &which, answer).await).await
        }
    }
}

async fn list(globals: &Globals, client: &Client) -> Result<Exit> {
    const SHOWN_LETTERS: usize = 20;
    let letters = client.dead_letters().await?;
    let mut waits = Vec::new();
    for wait in client.all_waits().await? {
        waits.extend(if globals.json {
            client.with_wait(&wait, |waiting| waiting).await?
        } else {
            Some(wait.outline())
        });
    }
    if globals.json {
        print_json(&json!({"waiting": waits, "dead_letters": letters}));
        return Ok(Exit::Success);
    }
    if waits.is_empty() {
        note("Nothing waits for a person.");
    } else {
        let what = |wait: &Waiting| format!("{}{}", describe::place(wait.step.as_deref(), wait.item), wait.reason);
        print_table(
            ["ID", "KIND", "SINCE", "WHAT"],
            waits.iter().map(|wait| [wait.id.clone(), wait.kind.to_owned(), wait.since.clone(), what(wait)]),
        );
    }
    if !letters.is_empty() {
        print_line("");
        let row = |dead: &DeadLetter| {
            [dead.id.clone(), dead.timestamp.to_string(), dead.by.clone(), dead.cause.clone(), dead.detail.clone()]
        };
        print_table(
            ["DEAD LETTER", "WHEN", "REFUSED BY", "CAUSE", "DETAIL"],
            letters.iter().rev().take(SHOWN_LETTERS).map(row),
        );
        if letters.len() > SHOWN_LETTERS {
            note(format_args!("These are the newest of {} dead letters; --json has them all.", letters.len()));
        }
    }
    Ok(Exit::Success)
}

async fn show_one(globals: &Globals, client: &Client, id: &str) -> Result<Exit> {
    let letter = if id.starts_with("dead-") {
        client.dead_letters().await?.into_iter().find(|letter| letter.id == id)
    } else {
        None
    };
    let waits = if letter.is_none() { find_waits(client, id).await? } else { Vec::new() };
    if globals.json {
        print_json(&json!({"waiting": waits, "dead_letters": letter.as_slice()}));
    } else if let Some(DeadLetter { id, timestamp, by, subject, cause, detail, size, excerpt, .. }) = letter {
        let start = String::from_utf8_lossy(&hex::decode(excerpt).unwrap_or_default()).into_owned();
        print_line(format_args!(
            "{id}: `{by}` refused {size} bytes on {subject} at {timestamp}\n{cause}: {detail}\nIt began: {start:?}"
        ));
    } else {
        print_line(waits.iter().map(|wait| describe::wait(wait, None)).collect::<Vec<_>>().join("\n\n"));
    }
    Ok(Exit::Success)
}
