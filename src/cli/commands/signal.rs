//! `muster runs signal` and `muster runs wake`.

use serde_json::Value;

use super::shared::follow::{follow_if_transient, start_programs_of_root};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note};
use crate::cli::system::Connection;
use crate::error::Result;

pub(super) async fn signal(
    globals: &Globals,
    connection: &mut Connection,
    run: &str,
    name: &str,
    payload: Value,
    key: Option<&str>,
) -> Result<Exit> {
    let root = start_programs_of_root(connection, run).await?;
    if !connection.client.signal(run, name, payload, key).await? {
        note("No leader has answered yet. The signal is stored, and takes effect when one does.");
    } else if !globals.quiet {
        note(format_args!("run {root} has the signal `{name}`"));
    }
    follow_if_transient(globals, connection, &root).await
}

pub(super) async fn wake(globals: &Globals, connection: &mut Connection, run: &str) -> Result<Exit> {
    let root = start_programs_of_root(connection, run).await?;
    if !connection.client.wake(run).await? {
        note("No leader has answered yet. The request is stored, and takes effect when one does.");
    } else if !globals.quiet {
        note(format_args!("run {run} is woken"));
    }
    follow_if_transient(globals, connection, &root).await
}
