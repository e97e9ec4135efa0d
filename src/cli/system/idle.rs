//! Waits until a system is idle, which means that no message is due and no run is running.

use std::time::Duration;

use super::connection::Connection;
use crate::cli::output::note;
use crate::error::Result;

/// If the system stops when this command exits, and has agents that receive messages, gives it time to deliver the
/// messages that are due.
pub(crate) async fn finish_pending_work(connection: &mut Connection) -> Result<()> {
    let system = &connection.client.project.system;
    let has_listeners = system.agents.keys().any(|name| system.is_listener(name));
    if has_listeners && connection.is_transient() && !wait_until_idle(connection, Duration::from_secs(30)).await? {
        note("Some messages or runs are unfinished. They are kept, and go on with the next command or `muster dev`.");
    }
    Ok(())
}

/// Returns false if the system is still busy after `limit`.
pub(crate) async fn wait_until_idle(connection: &mut Connection, limit: Duration) -> Result<bool> {
    let client = connection.client.clone();
    let idle = async {
        while !client.is_settled().await? {
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        Ok(true)
    };
    tokio::select! {
        idle = tokio::time::timeout(limit, idle) => idle.unwrap_or(Ok(false)),
        error = connection.wait_for_failure() => Err(error),
    }
}
