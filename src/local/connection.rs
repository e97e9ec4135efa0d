//! The supervisor's side of one client.

use futures_util::future::BoxFuture;
use tokio::sync::{broadcast, mpsc, oneshot};

use super::programs::Setting;
use super::protocol::{Answer, Greeting, Line, Report};
use super::{Mode, Need};
use crate::error::Error;

/// Gives the broker's URL when the system is ready. The connection awaits it, so that the supervisor need not.
pub(super) type Admission = BoxFuture<'static, Result<String, Error>>;

/// Each `Joined` is followed by one `Left`, also for a client that was refused.
pub(super) enum Event {
    Joined(Need, oneshot::Sender<Result<Admission, Error>>),
    /// The client's `leave` returns when the line is dropped.
    Left(Line),
}

pub(super) async fn attend(mut line: Line, setting: Setting, events: mpsc::UnboundedSender<Event>) {
    line.send(&Greeting { dev: setting.mode == Mode::Dev, pid: std::process::id() }).await;
    let Ok(Some(need)) = line.receive().await else { return };
    // Subscribed before any program is started, so that the first failure is not missed.
    let mut troubles = setting.troubles.subscribe();
    let (reply, decision) = oneshot::channel();
    let _ = events.send(Event::Joined(need, reply));
    // With no decision the supervisor is stopping, and the client will try its successor.
    let Ok(decision) = decision.await else { return };
    let ready = async { decision?.await }.await;
    line.send(&ready.map_or_else(|error| Answer::refused(&error), |url| Answer::Ready { url })).await;
    loop {
        tokio::select! {
            _ = line.receive::<()>() => break,
            trouble = troubles.recv() => match trouble {
                Ok(trouble) => line.send(&Report::ProgramExit(trouble)).await,
                // A program that keeps failing will be reported again.
                Err(broadcast::error::RecvError::Lagged(_)) => {}
                Err(broadcast::error::RecvError::Closed) => break,
            },
        }
    }
    let _ = events.send(Event::Left(line));
}
