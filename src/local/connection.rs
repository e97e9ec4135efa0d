//! The supervisor's side of its connection to one client.

use futures_util::future::BoxFuture;
use tokio::sync::{broadcast, mpsc, oneshot};

use super::programs::Context;
use super::protocol::{AttachReply, Channel, Greeting, Notice};
use super::types::{Mode, Need, ProgramExit};
use crate::error::Error;

/// Resolves to the broker's URL when the system is ready. The connection's task awaits it, so that the supervisor's
/// loop is not held up.
type PendingUrl = BoxFuture<'static, Result<String, Error>>;

pub(super) struct Admission {
    pub url: PendingUrl,
    pub exits: broadcast::Receiver<ProgramExit>,
}

/// Each `Joined` is followed by one `Left`, also for a client that was refused.
pub(super) enum ClientEvent {
    Joined(Need, oneshot::Sender<Result<Admission, Error>>),
    /// The client's `leave` returns when the channel is dropped.
    Left(Channel),
}

pub(super) async fn serve_client(mut channel: Channel, context: Context, events: mpsc::UnboundedSender<ClientEvent>) {
    channel.send(&Greeting { dev: context.mode == Mode::Dev, pid: std::process::id() }).await;
    let Ok(Some(need)) = channel.receive().await else { return };
    let (reply, decision) = oneshot::channel();
    let _ = events.send(ClientEvent::Joined(need, reply));
    // No decision means that the supervisor is stopping. The client will then try the next supervisor.
    let Ok(decision) = decision.await else { return };
    let (ready, mut exits) = match decision {
        Ok(Admission { url, exits }) => (url.await, exits),
        Err(error) => (Err(error), context.exits.subscribe()),
    };
    channel.send(&ready.map_or_else(|error| AttachReply::refused(&error), |url| AttachReply::Ready { url })).await;
    loop {
        tokio::select! {
            _ = channel.receive::<()>() => break,
            exit = exits.recv() => match exit {
                Ok(exit) => channel.send(&Notice::ProgramExit(exit)).await,
                // A program that keeps failing will be reported again.
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => break,
            },
        }
    }
    let _ = events.send(ClientEvent::Left(channel));
}
