//! `muster escalations`.

use serde_json::json;

use super::run::read_input;
use super::runs::{settle, waits_named};
use crate::bus::DeadLetter;
use crate::cli::Globals;
use crate::cli::args::{Escalations, Ruling};
use crate::cli::output::describe;
use crate::cli::output::{Exit, note, out, out_json, table};
use crate::cli::system::connection::Connection;
use crate::client::{Answer, Client};
use crate::error::Result;

pub(crate) async fn escalations(globals: &Globals, command: Escalations) -> Result<Exit> {
    let project = globals.project()?;
    match command {
        Escalations::List => Connection::with(project, async |session| list(globals, &session.client).await).await,
        Escalations::Show { id } => {
            Connection::with(project, async |session| show_one(globals, &session.client, &id).await).await
        }
        Escalations::Resolve { which, ruling, reason } => {
            let answer = match ruling {
                Ruling { payload: Some(source), .. } => Answer::supply(read_input("--payload", &source)?),
                Ruling { retry: true, .. } => Answer::retry(),
                Ruling { accept: true, .. } => Answer::approve(),
                Ruling { .. } => Answer::fail(),
            };
            let answer = reason.into_iter().fold(answer, Answer::reason);
            Connection::with(project, async |session| settle(globals, session, &which, answer).await).await
        }
    }
}

async fn list(globals: &Globals, client: &Client) -> Result<Exit> {
    const NEWEST: usize = 20;
    let (mut waits, letters) = (Vec::new(), client.dead_letters().await?);
    for wait in client.all_waits().await? {
        waits.push(if globals.json { client.with_wait(&wait, |waiting| waiting).await? } else { wait.outline() });
    }
    if globals.json {
        out_json(&json!({"waiting": waits, "dead_letters": letters}));
        return Ok(Exit::Success);
    }
    if waits.is_empty() {
        note("Nothing waits for a person.");
    } else {
        let what =
            |wait: &crate::run::Waiting| format!("{}{}", describe::place(wait.step.as_deref(), wait.item), wait.reason);
        table(
            ["ID", "KIND", "SINCE", "WHAT"],
            waits.iter().map(|wait| [wait.id.clone(), wait.kind.to_owned(), wait.since.clone(), what(wait)]),
        );
    }
    if !letters.is_empty() {
        out("");
        let row = |dead: &DeadLetter| {
            [dead.id.clone(), dead.timestamp.to_string(), dead.by.clone(), dead.cause.clone(), dead.detail.clone()]
        };
        table(["DEAD LETTER", "WHEN", "REFUSED BY", "CAUSE", "DETAIL"], letters.iter().rev().take(NEWEST).map(row));
        if letters.len() > NEWEST {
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
    let waits = if letter.is_none() { waits_named(client, id).await? } else { Vec::new() };
    if globals.json {
        out_json(&json!({"waiting": waits, "dead_letters": letter.as_slice()}));
    } else if let Some(DeadLetter { id, timestamp, by, subject, cause, detail, size, excerpt, .. }) = letter {
        let start = String::from_utf8_lossy(&hex::decode(excerpt).unwrap_or_default()).into_owned();
        out(format_args!(
            "{id}: `{by}` refused {size} bytes on {subject} at {timestamp}\n{cause}: {detail}\nIt began: {start:?}"
        ));
    } else {
        out(waits.iter().map(|wait| describe::wait(wait, None)).collect::<Vec<_>>().join("\n\n"));
    }
    Ok(Exit::Success)
}
