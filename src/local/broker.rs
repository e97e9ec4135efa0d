//! Keeping nats-server running.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::log::Log;
use super::nats_server;
use super::running::{Backoff, Running, describe};
use super::state_dir::StateDir;
use super::stop::Stop;
use crate::error::Error;

/// The server listens only after it has recovered its streams, which takes a while for a large store.
const START_LIMIT: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_secs(5);
const LISTENING: &str = "Listening for client connections on 127.0.0.1:";

pub(super) struct Broker {
    pub url: String,
    /// False while it is being restarted.
    pub up: watch::Receiver<bool>,
    stop: Stop,
    keeper: JoinHandle<()>,
}

impl Broker {
    /// Returns once the server accepts connections.
    pub(super) async fn start(state: &StateDir, lock: &Arc<File>, log: &Log, stop: Stop) -> Result<Self, Error> {
        let launcher =
            Launcher { server: nats_server().await?, state: state.clone(), lock: lock.clone(), log: log.clone(), stop };
        // The port of last time lets agents that the user runs by hand reconnect.
        let (server, port) = match state.last_port() {
            Some(port) => match launcher.launch(Some(port)).await {
                Ok(started) => started,
                Err(_) => launcher.launch(None).await?,
            },
            None => launcher.launch(None).await?,
        };
        log.note(format!("the broker is at {}", url(port)));
        let (report, up) = watch::channel(true);
        let stop = launcher.stop.clone();
        Ok(Self { url: url(port), up, stop, keeper: tokio::spawn(launcher.keep(server, port, report)) })
    }

    pub(super) async fn stop(self) {
        self.stop.asked.cancel();
        let _ = self.keeper.await;
    }
}

struct Launcher {
    server: PathBuf,
    state: StateDir,
    lock: Arc<File>,
    log: Log,
    stop: Stop,
}

impl Launcher {
    /// With no port the server takes a free one itself, so nobody can get to it first.
    async fn launch(&self, port: Option<u16>) -> Result<(Running, u16), Error> {
        let mut command = Command::new(&self.server);
        command.args(["--addr", "127.0.0.1", "--port", &port.map_or(-1, i32::from).to_string()]);
        command.args(["--jetstream", "--store_dir"]).arg(&self.state.path).current_dir(&self.state.root);
        // The server shares the lock. If we are killed, no successor opens the store until the server is dead too.
        command.stdin(self.lock.try_clone().map_err(|error| self.state.unusable(error))?);

        let (found, listening) = oneshot::channel();
        let mut found = Some(found);
        let wanted = move |line: &str| {
            if let Some(port) = line.split_once(LISTENING).and_then(|(_, port)| port.parse::<u16>().ok())
                && let Some(found) = found.take()
            {
                let _ = found.send(port);
            }
            !line.contains("[INF]")
        };
        let mut server = Running::start(command, "broker", &self.log, wanted).map_err(|error| {
            Error::broker(format!("cannot start {}: {error}", self.server.display()))
                .help("set NATS_SERVER_BIN to a working nats-server")
        })?;
        let cause = tokio::select! {
            Ok(port) = listening => {
                self.state.publish_broker(&url(port), port).map_err(|error| self.state.unusable(error))?;
                return Ok((server, port));
            }
            status = server.exited() => describe(status),
            () = sleep(START_LIMIT) => format!("was not ready after {START_LIMIT:?}"),
        };
        let output = server.finish(Duration::ZERO, &self.stop).await;
        let store = self.state.path.join("jetstream");
        Err(Error::broker(format!("the local broker {cause}\n{output}").trim_end()).help(format!(
            "fix what it reports; if its data is damaged, remove {}, which forgets all local runs",
            store.display()
        )))
    }

    /// Restarts always use the same port, since that is the only one that clients know.
    async fn keep(self, mut server: Running, port: u16, up: watch::Sender<bool>) {
        let mut backoff = Backoff::new();
        loop {
            let exit = self.stop.asked.run_until_cancelled(server.exited()).await;
            up.send_replace(false);
            self.state.withdraw_broker();
            server.finish(GRACE, &self.stop).await;
            let Some(status) = exit else { return };
            let restart = async {
                let mut cause = describe(status);
                loop {
                    let pause = backoff.pause_after_death(Instant::now());
                    self.log.note(format!("the broker {cause}; restarting it in {pause:?}"));
                    sleep(pause).await;
                    match self.launch(Some(port)).await {
                        Ok((server, _)) => return server,
                        // The reason is in its own output, which is in the log.
                        Err(_) => cause = "did not start".into(),
                    }
                }
            };
            let Some(restarted) = self.stop.asked.run_until_cancelled(restart).await else { return };
            server = restarted;
            self.log.note("the broker is back");
            up.send_replace(true);
        }
    }
}

fn url(port: u16) -> String {
    format!("nats://127.0.0.1:{port}")
}
