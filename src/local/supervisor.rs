//! The one process that owns a project's broker and programs.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixListener;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout};

use super::broker::Broker;
use super::connection::{Admission, Event, attend};
use super::log::{Log, tell};
use super::programs::{Crew, Setting};
use super::protocol::{Line, Report};
use super::state_dir::{POLL, StateDir};
use super::stop::Stop;
use super::{Fleet, Mode, Need};
use crate::error::Error;

const FLEET_CHECK: Duration = Duration::from_secs(1);
/// The client that started us may have been killed before it called.
const FIRST_CLIENT_WAIT: Duration = Duration::from_secs(5);
const HANDOVER_WAIT: Duration = Duration::from_secs(3);
/// How long a command waits for a broker that is being restarted.
pub(crate) const BROKER_WAIT: Duration = Duration::from_secs(15);

pub(super) type FleetSource = Arc<dyn Fn() -> Result<Fleet, Error> + Send + Sync>;

/// Supervises the project until a signal comes or, on demand, until the last client is gone.
///
/// The process should exit when this returns, since the last client waits for that.
pub(crate) async fn supervise(
    root: &Path,
    mode: Mode,
    fleet: impl Fn() -> Result<Fleet, Error> + Send + Sync + 'static,
) -> Result<(), Error> {
    let last_client = serve(root, mode, Arc::new(fleet), Stop::on_signals()?).await?;
    // Left for the kernel to close, which tells the client that this process is gone too.
    std::mem::forget(last_client);
    Ok(())
}

/// Returns the line to the client whose leaving ended it, if that is how it ended.
pub(super) async fn serve(root: &Path, mode: Mode, fleet: FleetSource, stop: Stop) -> Result<Option<Line>, Error> {
    let state = StateDir::create(root)?;
    let lock = match mode {
        Mode::Dev => stop.asked.run_until_cancelled(lock_for_dev(&state)).await.transpose()?,
        // If another supervisor has it, our client will find that one.
        Mode::OnDemand => state.try_lock()?,
    };
    let Some(lock) = lock else { return Ok(None) };
    state.withdraw_broker();
    let log = match mode {
        Mode::Dev => Log::to_stderr(),
        Mode::OnDemand => Log::to_file(&state)?,
    };
    let listener = state.listen().map_err(|error| state.unusable(error))?;
    let setting = Setting { root: state.root.clone(), mode, log, troubles: broadcast::Sender::new(64) };
    let crew = Crew::new(setting.clone(), stop.clone());
    let mut supervisor =
        Supervisor { state, lock: Arc::new(lock), setting, stop: stop.clone(), fleet, broker: None, crew };

    let outcome = stop.asked.run_until_cancelled(supervisor.run(listener)).await.transpose();
    supervisor.shut_down().await;
    let mut last_client = outcome?;
    if let Some(Some(line)) = &mut last_client {
        stop.asked.run_until_cancelled(line.send(&Report::Exiting)).await;
    }
    Ok(last_client.flatten())
}

async fn lock_for_dev(state: &StateDir) -> Result<File, Error> {
    let (start, mut told) = (Instant::now(), false);
    loop {
        if let Some(lock) = state.try_lock()? {
            return Ok(lock);
        }
        let notice = match Line::call(state).await? {
            Some((_, other)) if other.dev => {
                let message = format!("`muster dev` is already running in this project, as process {}", other.pid);
                return Err(Error::usage(message).help("use that one, or stop it first"));
            }
            Some(_) => Some("other muster commands are using this project; waiting for them to finish"),
            None if start.elapsed() > Duration::from_secs(1) => Some("waiting for the last supervisor to stop"),
            None => None,
        };
        if let Some(notice) = notice.filter(|_| !told) {
            tell(notice);
            told = true;
        }
        sleep(POLL * 10).await;
    }
}

struct Supervisor {
    state: StateDir,
    lock: Arc<File>,
    setting: Setting,
    stop: Stop,
    fleet: FleetSource,
    broker: Option<Broker>,
    crew: Crew,
}

impl Supervisor {
    async fn run(&mut self, listener: UnixListener) -> Result<Option<Line>, Error> {
        let (sender, mut events) = mpsc::unbounded_channel();
        // Callers are greeted from a task, so that a slow start is not mistaken for a hung supervisor.
        let mut reception = JoinSet::new();
        reception.spawn(receive_callers(listener, self.setting.clone(), sender));

        let dev = self.setting.mode == Mode::Dev;
        if dev {
            self.provide(Need::Everything).await?;
        }
        let mut check = interval(FLEET_CHECK);
        check.set_missed_tick_behavior(MissedTickBehavior::Delay);
        check.reset();
        let give_up = Instant::now() + FIRST_CLIENT_WAIT;
        let (mut clients, mut complaint) = (0_usize, None);
        loop {
            tokio::select! {
                Some(event) = events.recv() => match event {
                    Event::Joined(need, reply) => {
                        clients += 1;
                        let _ = reply.send(self.admit(need).await);
                    }
                    Event::Left(line) => {
                        clients -= 1;
                        if clients == 0 && !dev {
                            return Ok(Some(line));
                        }
                    }
                },
                _ = check.tick(), if dev => {
                    let latest = self.provide(Need::Everything).await.err().map(|error| error.to_string());
                    if let Some(text) = latest.as_ref().filter(|_| latest != complaint) {
                        self.setting.log.note(format!("{text}\nthe programs stay as they are until that is fixed"));
                    }
                    complaint = latest;
                }
                () = sleep_until(give_up), if clients == 0 && !dev => return Ok(None),
            }
        }
    }

    /// Starts what is needed and not running yet, from the project as it is now.
    async fn provide(&mut self, need: Need) -> Result<&Broker, Error> {
        let fleet = match need {
            Need::Broker => None,
            Need::Everything => Some(read_fleet(self.fleet.clone()).await?),
        };
        let broker = match self.broker.take() {
            Some(broker) => broker,
            None => Broker::start(&self.state, &self.lock, &self.setting.log, self.stop.part()).await?,
        };
        if let Some(fleet) = fleet {
            self.crew.follow(fleet, &broker.url);
        }
        Ok(self.broker.insert(broker))
    }

    async fn admit(&mut self, need: Need) -> Result<Admission, Error> {
        let broker = self.provide(need).await?;
        let (url, mut up) = (broker.url.clone(), broker.up.clone());
        let outdated = self.crew.dismissed();
        let log = match self.setting.mode {
            Mode::Dev => "the output of `muster dev`".into(),
            Mode::OnDemand => self.state.log_path().display().to_string(),
        };
        Ok(Box::pin(async move {
            if need == Need::Everything {
                // Outdated programs must not get this client's work. One that is slow to go has stopped taking any.
                let _ = timeout(HANDOVER_WAIT, outdated).await;
            }
            match timeout(BROKER_WAIT, up.wait_for(|up| *up)).await {
                Ok(_) => Ok(url),
                Err(_) => Err(Error::broker("the local broker is down and does not restart")
                    .help(format!("the reason is in {log}"))),
            }
        }))
    }

    /// The broker goes last, because programs need it to hand back their tasks.
    async fn shut_down(self) {
        self.state.remove_socket();
        if self.setting.mode == Mode::Dev && self.broker.is_some() {
            let grace = self.setting.grace();
            self.setting.log.note(format!("stopping; tasks have {grace:?} to finish, or press Ctrl-C to stop at once"));
        }
        self.crew.stop().await;
        if let Some(broker) = self.broker {
            broker.stop().await;
        }
        self.setting.log.flush().await;
    }
}

async fn receive_callers(listener: UnixListener, setting: Setting, events: mpsc::UnboundedSender<Event>) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(connections.spawn(attend(Line::new(stream), setting.clone(), events.clone()))),
            // Out of file descriptors, most likely, until a client leaves.
            Err(_) => sleep(POLL * 10).await,
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn read_fleet(source: FleetSource) -> Result<Fleet, Error> {
    tokio::task::spawn_blocking(move || source()).await.map_err(|error| {
        Error::system(format!("cannot read the project: {error}")).help("this is a bug in muster; please report it")
    })?
}
