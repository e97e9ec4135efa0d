//! A shutdown in two stages: first with a grace period, and then by force.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::error::Error;

#[derive(Clone, Default)]
pub(super) struct Shutdown {
    /// Cancelled when processes are to stop, within their grace period.
    pub requested: CancellationToken,
    /// Cancelled when processes are to be killed at once.
    pub forced: CancellationToken,
}

impl Shutdown {
    /// The first SIGINT or SIGTERM requests the shutdown, and the second forces it.
    pub(super) fn on_signals() -> Result<Self, Error> {
        let listen = |kind| {
            signal(kind).map_err(|error| {
                Error::system(format!("cannot listen for signals: {error}")).help("check the limit on open files")
            })
        };
        let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
        let shutdown = Self::default();
        let stages = [shutdown.requested.clone(), shutdown.forced.clone()];
        tokio::spawn(async move {
            for stage in stages {
                tokio::select! {
                    _ = interrupt.recv() => stage.cancel(),
                    _ = terminate.recv() => stage.cancel(),
                }
            }
        });
        Ok(shutdown)
    }

    /// Returns a shutdown for one part of the system. It is requested separately from this one, but forced together
    /// with it.
    pub(super) fn for_part(&self) -> Self {
        Self { requested: CancellationToken::new(), forced: self.forced.clone() }
    }
}
