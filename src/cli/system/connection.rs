//! A command's way to its system: `NATS_URL`, this project's `muster dev`, or a supervisor started for the purpose.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::cli::Globals;
use crate::cli::output::{Exit, indented, note};
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::local::{self, Attachment, Need, ProgramExit};
use crate::manifest::{Project, env};
use crate::protocol::OPERATOR;
use crate::replica::Signals;

pub(crate) struct Connection {
    pub client: Client,
    /// Whether the project and its runs are thrown away afterwards.
    pub is_disposable: bool,
    /// The last one has asked for the most.
    attachments: Vec<Attachment>,
    /// The programs without which the command cannot finish, and how often each has failed to start.
    needed: HashMap<String, u32>,
}

/// Whether the system will be gone when this command is.
pub(crate) async fn is_transient(project: &Project) -> bool {
    env::var("NATS_URL").is_none() && !local::dev_is_running(&project.root).await
}

/// The broker may die after the supervisor has given out its address. It is then started again at the same one.
async fn connect_to_local_broker(project: Arc<Project>, identity: &str, url: &str) -> Result<Client> {
    let give_up_at = Instant::now() + local::BROKER_RESTART_TIMEOUT;
    loop {
        match Client::open(project.clone(), identity, Some(url)).await {
            Err(error) if error.kind() == ErrorKind::Broker && Instant::now() < give_up_at => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Err(error) if error.kind() == ErrorKind::Broker => {
                return Err(error.help("the reason is in .muster/local.log, or in the output of `muster dev`"));
            }
            opened => return opened,
        }
    }
}

impl Connection {
    /// Runs a command against the system. Whatever was started for it is gone when this returns, also after Ctrl-C.
    pub async fn with(project: Project, command: impl AsyncFnOnce(&mut Self) -> Result<Exit>) -> Result<Exit> {
        Self::run(project, OPERATOR, false, command).await
    }

    /// Like [`Self::with`], under an agent's name and key.
    pub async fn with_identity(
        project: Project,
        identity: &str,
        command: impl AsyncFnOnce(&mut Self) -> Result<Exit>,
    ) -> Result<Exit> {
        Self::run(project, identity, false, command).await
    }

    /// Like [`Self::with`], on a broker of its own whatever `NATS_URL` says.
    pub async fn disposable(project: Project, command: impl AsyncFnOnce(&mut Self) -> Result<Exit>) -> Result<Exit> {
        Self::run(project, OPERATOR, true, command).await
    }

    async fn run(
        project: Project,
        identity: &str,
        is_disposable: bool,
        command: impl AsyncFnOnce(&mut Self) -> Result<Exit>,
    ) -> Result<Exit> {
        let mut signals = Signals::listen()?;
        let mut session = tokio::select! {
            opened = Self::open(project, identity, is_disposable) => opened?,
            () = signals.next() => return Ok(Exit::Interrupted),
        };
        let ended = tokio::select! {
            ended = command(&mut session) => ended,
            () = signals.next() => Ok(Exit::Interrupted),
        };
        session.client.bus.close().await;
        for attachment in session.attachments {
            attachment.leave().await;
        }
        ended
    }

    async fn open(project: Project, identity: &str, is_disposable: bool) -> Result<Self> {
        let mut attachments = Vec::new();
        if is_disposable || env::var("NATS_URL").is_none() {
            project.init_keys()?;
            attachments.push(local::attach(&project.root, &project.manifest, Need::Broker).await?);
        }
        let opened = match attachments.first() {
            Some(local) => connect_to_local_broker(Arc::new(project), identity, &local.url).await,
            None => Client::open(Arc::new(project), identity, None).await,
        };
        match opened {
            Ok(client) => Ok(Self { client, is_disposable, attachments, needed: HashMap::new() }),
            Err(error) => {
                futures_util::future::join_all(attachments.into_iter().map(Attachment::leave)).await;
                Err(error)
            }
        }
    }

    pub fn is_transient(&self) -> bool {
        self.attachments.first().is_some_and(|local| !local.dev)
    }

    pub fn local_url(&self) -> Option<&str> {
        self.attachments.first().map(|local| local.url.as_str())
    }

    /// Has a local system start its programs, after checking those that a run of `target` needs.
    pub async fn start_programs(&mut self, target: &str) -> Result<()> {
        let project = self.client.project.clone();
        if self.attachments.is_empty() {
            return Ok(());
        }
        let plan = project.system.plan(target).unwrap_or_default();
        if self.is_transient() {
            super::launch::check_programs(&project, &plan)?;
        }
        self.needed =
            plan.agents.into_keys().chain([crate::protocol::LEADER.to_owned()]).map(|name| (name, 0)).collect();
        self.attachments.push(local::attach(&project.root, &project.manifest, Need::Everything).await?);
        Ok(())
    }

    /// Waits until the agents that a local system is starting are there, so that the leader knows their versions.
    /// After two minutes it goes on without them.
    pub async fn await_agents(&mut self, globals: &Globals) -> Result<()> {
        let client = self.client.clone();
        let is_started = |name: &String| client.project.system.agents.get(name).is_some_and(|agent| agent.replicas > 0);
        let mut missing: Vec<String> = self.needed.keys().filter(|name| is_started(name)).cloned().collect();
        let arrivals = async {
            let mut say_at = (!globals.quiet).then(|| Instant::now() + Duration::from_secs(5));
            while let Some(name) = missing.last() {
                client.await_ready(Duration::from_secs(30)).await?;
                if client.bus.presence().list(name).await?.iter().any(|seen| seen.is_serving(&client.bus)) {
                    missing.pop();
                    continue;
                }
                if say_at.take_if(|at| *at < Instant::now()).is_some() {
                    note(format_args!("Waiting for `{name}` to start, to see whether it has changed."));
                }
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
            Ok(())
        };
        tokio::select! {
            arrived = tokio::time::timeout(Duration::from_secs(120), arrivals) => arrived.unwrap_or(Ok(())),
            error = self.broken() => Err(error),
        }
    }

    /// Resolves if the local system cannot do the command's work. A program that dies is restarted, so that alone
    /// is only worth a note. Safe to cancel.
    pub async fn broken(&mut self) -> Error {
        let Some(local) = self.attachments.last_mut() else { return std::future::pending().await };
        loop {
            let ProgramExit { label, code, last_lines } = local.next_program_exit().await;
            if label == ProgramExit::SUPERVISOR {
                return Error::broker("the local system has stopped")
                    .help("nothing is lost: `muster runs watch RUN` goes on with a run");
            }
            let Some(refusals) = self.needed.get_mut(label.split('.').next().unwrap_or_default()) else { continue };
            let is_refusal = matches!(code, Some(1 | 2)) && !last_lines.contains(crate::replica::READY);
            *refusals = if is_refusal { *refusals + 1 } else { 0 };
            match *refusals {
                0 => note(format_args!("`{label}` died, and is restarted")),
                3.. => {
                    let remedy = "mend it; accepted runs are kept, and `muster runs watch RUN` goes on with one";
                    return Error::system(format!("`{label}` does not start:\n{}", indented(&last_lines, 2)))
                        .help(remedy);
                }
                _ => {}
            }
        }
    }
}
