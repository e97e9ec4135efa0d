//! Asking for a stop, politely and then not.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::error::Error;

#[derive(Clone, Default)]
pub(super) struct Stop {
    /// Stop, and give processes their grace.
    pub asked: CancellationToken,
    /// Cut the grace short.
    pub now: CancellationToken,
}

impl Stop {
    /// The first SIGINT or SIGTERM asks, and the second insists.
    pub(super) fn on_signals() -> Result<Self, Error> {
        let listen = |kind| {
            signal(kind).map_err(|error| {
                Error::system(format!("cannot listen for signals: {error}")).help("check the limit on open files")
            })
        };
        let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let stop = Self::default();
        let stages = [stop.asked.clone(), stop.now.clone()];
        tokio::spawn(async move {
            for stage in stages {
                tokio::select! {
                    _ = interrupt.recv() => stage.cancel(),
                    _ = terminate.recv() => stage.cancel(),
                }
            }
        });
        Ok(stop)
    }

    /// A stop for one part, which is asked separately but hurried with the whole.
    pub(super) fn part(&self) -> Self {
        Self { asked: CancellationToken::new(), now: self.now.clone() }
    }
}
