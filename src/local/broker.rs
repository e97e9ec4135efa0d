//! Starts nats-server, and restarts it when it dies.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::backoff::Backoff;
use super::captured::{CapturedProcess, describe_status};
use super::install::nats_server_for;
use super::output::MergedOutput;
use super::shutdown::Shutdown;
use super::state_dir::StateDir;
use crate::error::Error;

/// The server listens only after it has recovered its streams, which takes a while for a large store.
const START_TIMEOUT: Duration = Duration::from_secs(60);
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The server prints this, followed by its port, when it is ready.
const LISTENING: &str = "Listening for client connections on 127.0.0.1:";

/// The local broker. `start` launches the server, and a task then restarts it whenever it dies, until `stop` is called.
pub(super) struct Broker {
    pub url: String,
    /// False while the server is being restarted.
    pub up: watch::Receiver<bool>,
    shutdown: Shutdown,
    restart_task: JoinHandle<()>,
}

impl Broker {
    /// Returns once the server accepts connections.
    pub(super) async fn start(
        state: &StateDir,
        lock: &Arc<File>,
        output: &MergedOutput,
        shutdown: Shutdown,
    ) -> Result<Self, Error> {
        let launcher = Launcher {
            server: nats_server_for(&state.path).await?,
            state: state.clone(),
            lock: lock.clone(),
            output: output.clone(),
            shutdown,
        };
        // The previous port is tried first, so that agents that the user runs by hand can reconnect.
        let (server, port) = match state.last_port() {
            Some(port) => match launcher.launch(Some(port)).await {
                Ok(started) => started,
                Err(_) => launcher.launch(None).await?,
            },
            None => launcher.launch(None).await?,
        };
        output.note(format!("the broker is at {}", url(port)));
        let (up_sender, up) = watch::channel(true);
        let shutdown = launcher.shutdown.clone();
        Ok(Self {
            url: url(port),
            up,
            shutdown,
            restart_task: tokio::spawn(launcher.keep_running(server, port, up_sender)),
        })
    }

    pub(super) async fn stop(self) {
        self.shutdown.requested.cancel();
        let _ = self.restart_task.await;
    }
}

struct Launcher {
    server: PathBuf,
    state: StateDir,
    lock: Arc<File>,
    output: MergedOutput,
    shutdown: Shutdown,
}

impl Launcher {
    /// Starts the server, and returns it with its port. Given no port, the server picks a free one itself, so no other
    /// process can take it first.
    async fn launch(&self, port: Option<u16>) -> Result<(CapturedProcess, u16), Error> {
        let mut command = Command::new(&self.server);
        command.args(["--addr", "127.0.0.1", "--port", &port.map_or(-1, i32::from).to_string()]);
        command.args(["--jetstream", "--store_dir"]).arg(&self.state.path).current_dir(&self.state.root);
        // The server inherits the supervisor's lock as its standard input. So if the supervisor is killed, no other
        // supervisor opens the store until this server has died too.
        command.stdin(self.lock.try_clone().map_err(|error| self.state.io_error(error))?);

        let (port_sender, listening) = oneshot::channel();
        let mut port_sender = Some(port_sender);
        let should_show = move |line: &str| {
            if let Some(port) = line.split_once(LISTENING).and_then(|(_, port)| port.parse::<u16>().ok())
                && let Some(port_sender) = port_sender.take()
            {
                let _ = port_sender.send(port);
            }
            !line.contains("[INF]")
        };
        let mut server = CapturedProcess::start(command, "broker", &self.output, "", should_show).map_err(|error| {
            Error::broker(format!("cannot start {}: {error}", self.server.display()))
                .help("set NATS_SERVER_BIN to a working nats-server")
        })?;
        let cause = tokio::select! {
            Ok(port) = listening => {
                self.state.write_broker_url(&url(port), port).map_err(|error| self.state.io_error(error))?;
                return Ok((server, port));
            }
            status = server.exited() => describe_status(status),
            () = sleep(START_TIMEOUT) => format!("was not ready after {START_TIMEOUT:?}"),
        };
        let last_lines = server.finish(Duration::ZERO, &self.shutdown).await;
        let store = self.state.path.join("jetstream");
        Err(Error::broker(format!("the local broker {cause}\n{last_lines}").trim_end()).help(format!(
            "fix what it reports; if its data is damaged, remove {}, which forgets all local runs",
            store.display()
        )))
    }

    /// Restarts the server whenever it dies. It always uses the same port, since that is the only one that clients
    /// know.
    async fn keep_running(self, mut server: CapturedProcess, port: u16, up: watch::Sender<bool>) {
        let mut backoff = Backoff::new();
        loop {
            let exit = self.shutdown.requested.run_until_cancelled(server.exited()).await;
            up.send_replace(false);
            self.state.remove_broker_url();
            server.finish(GRACE_PERIOD, &self.shutdown).await;
            let Some(status) = exit else { return };
            let restart = async {
                let mut cause = describe_status(status);
                loop {
                    let pause = backoff.next_delay(Instant::now());
                    self.output.note(format!("the broker {cause}; restarting it in {pause:?}"));
                    sleep(pause).await;
                    match self.launch(Some(port)).await {
                        Ok((server, _)) => return server,
                        // The reason is in the server's own lines in the merged output.
                        Err(_) => cause = "did not start".into(),
                    }
                }
            };
            let Some(restarted) = self.shutdown.requested.run_until_cancelled(restart).await else { return };
            server = restarted;
            self.output.note("the broker is back");
            up.send_replace(true);
        }
    }
}

fn url(port: u16) -> String {
    format!("nats://127.0.0.1:{port}")
}
