//! The supervisor: the one process that owns a project's local broker and programs.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{broadcast, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::broker::Broker;
use super::connection::{Admission, ClientEvent, serve_client};
use super::debugger::Debugger;
use super::output::{MergedOutput, print_notice};
use super::programs::{Context, ProgramManager};
use super::protocol::{Channel, Notice};
use super::reload::Reloader;
use super::shutdown::Shutdown;
use super::state_dir::{POLL_INTERVAL, StateDir};
use super::types::{DevHooks, Mode, Need, ProgramSet};
use crate::error::Error;

/// How long an on-demand supervisor waits for its first client, which may have been killed before it connected.
const FIRST_CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a new client waits for the programs of an earlier version of the project to exit.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a command waits for a broker that is being restarted.
pub(crate) const BROKER_RESTART_TIMEOUT: Duration = Duration::from_secs(15);

/// Reads the project as it is now. It may block.
pub(super) type ProgramLoader = Arc<dyn Fn() -> Result<ProgramSet, Error> + Send + Sync>;

/// Supervises the project until a signal comes or, on demand, until the last client is gone.
///
/// The process should exit when this returns, since the last client waits for that.
pub(crate) async fn supervise(
    root: &Path,
    mode: Mode,
    hooks: DevHooks,
    load_programs: impl Fn() -> Result<ProgramSet, Error> + Send + Sync + 'static,
) -> Result<(), Error> {
    let last_client = serve(root, mode, hooks, Arc::new(load_programs), Shutdown::on_signals()?).await?;
    // The socket is left for the kernel to close, which tells the client that this process has exited too.
    std::mem::forget(last_client);
    Ok(())
}

/// Does the work of [`supervise`]. If the supervisor stopped because its last client left, returns the channel to that
/// client.
pub(super) async fn serve(
    root: &Path,
    mode: Mode,
    hooks: DevHooks,
    load_programs: ProgramLoader,
    shutdown: Shutdown,
) -> Result<Option<Channel>, Error> {
    let state = StateDir::create(root)?;
    let lock = match mode {
        Mode::Dev => match shutdown.requested.run_until_cancelled(lock_for_dev(&state)).await {
            Some(locked) => Some(locked?),
            None => None,
        },
        // If another supervisor has the lock, the client that started this one will connect to that one.
        Mode::OnDemand => state.try_lock()?,
    };
    let Some(lock) = lock else { return Ok(None) };
    state.remove_broker_url();
    let output = match mode {
        Mode::Dev => MergedOutput::to_stderr(),
        Mode::OnDemand => MergedOutput::to_file(&state)?,
    };
    let listener = state.listen().map_err(|error| state.io_error(error))?;
    let DevHooks { debugged, reloaded } = hooks;
    // It outlives the programs, because a worker whose debugger is gone would fail its task.
    let debugger = debugged.as_ref().map(|label| Debugger::start(&state, label, &output));
    let debugger = debugger.transpose().map_err(|error| state.io_error(error))?;
    let context = Context {
        root: state.root.clone(),
        mode,
        output,
        exits: broadcast::Sender::new(64),
        retries: watch::Sender::new(()),
        debugged: debugged.zip(debugger.as_ref().map(|debugger| debugger.address.clone())),
    };
    let programs = ProgramManager::new(context.clone(), shutdown.clone());
    let mut supervisor = Supervisor {
        state,
        lock: Arc::new(lock),
        context,
        shutdown: shutdown.clone(),
        load_programs,
        broker: None,
        programs,
        fingerprint: None,
        reloaded,
    };

    let outcome = shutdown.requested.run_until_cancelled(supervisor.run(listener)).await.unwrap_or(Ok(None));
    supervisor.shut_down().await;
    let mut last_client = outcome?;
    if let Some(channel) = &mut last_client {
        shutdown.requested.run_until_cancelled(channel.send(&Notice::Exiting)).await;
    }
    Ok(last_client)
}

/// Takes the supervisor's lock, and waits for an on-demand supervisor to release it. Fails if another `muster dev` has
/// it.
async fn lock_for_dev(state: &StateDir) -> Result<File, Error> {
    let start = Instant::now();
    let mut has_printed_notice = false;
    loop {
        if let Some(lock) = state.try_lock()? {
            return Ok(lock);
        }
        let notice = match Channel::connect(state).await? {
            Some((_, other)) if other.dev => {
                let message = format!("`muster dev` is already running in this project, as process {}", other.pid);
                return Err(Error::usage(message).help("use that one, or stop it first"));
            }
            Some(_) => Some("other muster commands are using this project; waiting for them to finish"),
            None if start.elapsed() > Duration::from_secs(1) => Some("waiting for the last supervisor to stop"),
            None => None,
        };
        if let Some(notice) = notice.filter(|_| !has_printed_notice) {
            print_notice(notice);
            has_printed_notice = true;
        }
        sleep(POLL_INTERVAL * 10).await;
    }
}

/// The state of a supervisor. [`serve`] creates it once it has the lock. `run` admits clients, and starts the broker
/// and the programs when they are first needed. `shut_down` is always called afterwards, however `run` has ended.
struct Supervisor {
    state: StateDir,
    lock: Arc<File>,
    context: Context,
    shutdown: Shutdown,
    load_programs: ProgramLoader,
    broker: Option<Broker>,
    programs: ProgramManager,
    /// That of the project which the programs were last updated to.
    fingerprint: Option<String>,
    reloaded: watch::Sender<()>,
}

impl Supervisor {
    /// Handles clients. On demand, it returns the channel to the last client when that one leaves, or `None` if no
    /// client came. Under `muster dev`, it returns only with an error.
    async fn run(&mut self, listener: UnixListener) -> Result<Option<Channel>, Error> {
        let (sender, mut events) = mpsc::unbounded_channel();
        // Clients are greeted from a separate task, so that they do not mistake a slow start for a supervisor that
        // hangs.
        let mut acceptor = JoinSet::new();
        acceptor.spawn(accept_clients(listener, self.context.clone(), sender));

        let dev = self.context.mode == Mode::Dev;
        if dev {
            self.ensure_running(Need::Everything).await?;
        }
        let store = self.state.open_store();
        let mut reloader = Reloader::new();
        let mut reload_at = Instant::now() + reloader.pause;
        let first_client_deadline = Instant::now() + FIRST_CLIENT_TIMEOUT;
        let mut clients = 0_usize;
        loop {
            tokio::select! {
                Some(event) = events.recv() => match event {
                    ClientEvent::Joined(need, reply) => {
                        clients += 1;
                        let _ = reply.send(self.admit(need).await);
                    }
                    ClientEvent::Left(channel) => {
                        clients -= 1;
                        if clients == 0 && !dev {
                            return Ok(Some(channel));
                        }
                    }
                },
                () = sleep_until(reload_at), if dev => {
                    self.state.check_unchanged(&self.lock, store.as_ref())?;
                    self.reload(&mut reloader).await;
                    reload_at = Instant::now() + reloader.pause;
                }
                () = sleep_until(first_client_deadline), if clients == 0 && !dev => return Ok(None),
            }
        }
    }

    /// Reads the project, and acts on an edit once that is complete.
    async fn reload(&mut self, reloader: &mut Reloader) {
        let started_at = Instant::now();
        let reading = load_in_background(self.load_programs.clone()).await.map_err(|error| error.to_string());
        match (reloader.settled(reading, started_at.elapsed()), &self.broker) {
            (Some(Ok(set)), Some(broker)) => self.update(set, &broker.url.clone()),
            (Some(Err(error)), _) => {
                self.context.output.note(format!("{error}\nthe programs stay as they are until that is fixed"));
            }
            _ => {}
        }
    }

    fn update(&mut self, set: ProgramSet, url: &str) {
        self.programs.update(set.programs, url);
        if self.fingerprint.as_ref() == Some(&set.fingerprint) {
            return;
        }
        self.fingerprint = Some(set.fingerprint);
        // The web server must not accept a run of a new target while an outdated leader could take it, and refuse it.
        let outdated = self.programs.wait_for_stopping();
        let reloaded = self.reloaded.clone();
        tokio::spawn(async move {
            let _ = timeout(HANDOVER_TIMEOUT, outdated).await;
            reloaded.send_replace(());
        });
    }

    /// Starts what is needed and not running yet, from the project as it is now.
    async fn ensure_running(&mut self, need: Need) -> Result<&Broker, Error> {
        let set = match need {
            Need::Broker => None,
            Need::Everything => Some(load_in_background(self.load_programs.clone()).await?),
        };
        let broker = match self.broker.take() {
            Some(broker) => broker,
            None => Broker::start(&self.state, &self.lock, &self.context.output, self.shutdown.for_part()).await?,
        };
        if let Some(set) = set {
            self.update(set, &broker.url);
        }
        Ok(self.broker.insert(broker))
    }

    /// Starts what a new client needs.
    async fn admit(&mut self, need: Need) -> Result<Admission, Error> {
        let broker = self.ensure_running(need).await?;
        let url = broker.url.clone();
        let mut up = broker.up.clone();
        // This comes after the update, so that the client hears of no outdated program. One that has failed in the
        // meantime is started again, and so reported again.
        let exits = self.context.exits.subscribe();
        if need == Need::Everything {
            self.context.retries.send_replace(());
        }
        let outdated = self.programs.wait_for_stopping();
        let where_to_look = match self.context.mode {
            Mode::Dev => "the output of `muster dev`".into(),
            Mode::OnDemand => self.state.log_path().display().to_string(),
        };
        let url = Box::pin(async move {
            if need == Need::Everything {
                // Outdated programs must not get this client's work. One that outlasts the timeout has at least stopped
                // taking tasks.
                let _ = timeout(HANDOVER_TIMEOUT, outdated).await;
            }
            match timeout(BROKER_RESTART_TIMEOUT, up.wait_for(|up| *up)).await {
                Ok(_) => Ok(url),
                Err(_) => Err(Error::broker("the local broker is down and does not restart")
                    .help(format!("the reason is in {where_to_look}"))),
            }
        });
        Ok(Admission { url, exits })
    }

    /// Stops the programs and then the broker, because the programs need the broker to hand back their tasks.
    async fn shut_down(self) {
        self.state.remove_socket();
        if self.context.mode == Mode::Dev && self.broker.is_some() {
            let grace_period = self.context.grace_period();
            self.context
                .output
                .note(format!("stopping; tasks have {grace_period:?} to finish, or press Ctrl-C to stop at once"));
        }
        self.programs.stop().await;
        if let Some(broker) = self.broker {
            broker.stop().await;
        }
        self.context.output.flush().await;
    }
}

async fn accept_clients(listener: UnixListener, context: Context, events: mpsc::UnboundedSender<ClientEvent>) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                connections.spawn(serve_client(Channel::new(stream), context.clone(), events.clone()));
            }
            // The likely cause is a lack of file descriptors, which lasts until a client leaves.
            Err(_) => sleep(POLL_INTERVAL * 10).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn load_in_background(load_programs: ProgramLoader) -> Result<ProgramSet, Error> {
    tokio::task::spawn_blocking(move || load_programs()).await.map_err(|error| {
        Error::system(format!("cannot read the project: {error}")).help("this is a bug in muster; please report it")
    })?
}
