//! Connects a command to its system: the one at `NATS_URL`, this project's `muster dev`, or a local system that is
//! started for the command.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::launch::check_programs;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, indented, note};
use crate::client::Client;
use crate::error::{Error, ErrorKind, Result};
use crate::local::{self, Attachment, Need, ProgramExit};
use crate::manifest::{Project, env};
use crate::protocol::{LEADER, OPERATOR};
use crate::replica::Signals;

/// A command's connection to its system.
///
/// [`Self::with`] opens it, lends it to the command, and closes it. Without `NATS_URL`, opening it attaches to the
/// project's local supervisor, and asks only for a broker. A command that needs the leader and the agents calls
/// [`Self::start_programs`], and then selects on [`Self::wait_for_failure`] while it waits for them.
///
/// A local system is *transient* if it was started on demand and not by `muster dev`. It stops when its last client
/// leaves.
pub(crate) struct Connection {
    pub client: Client,
    /// Whether the project and its runs are thrown away afterwards.
    pub is_disposable: bool,
    /// The attachments to the local supervisor, if there is one. The first asks for the broker, and a later one for the
    /// programs too.
    attachments: Vec<Attachment>,
    /// The programs that the command needs, and how many times in a row each has failed to start.
    failed_starts: HashMap<String, u32>,
}

/// Tells, before a command connects, whether its system will be transient.
pub(crate) async fn will_be_transient(project: &Project) -> bool {
    env::var("NATS_URL").is_none() && !local::dev_is_running(&project.root).await
}

/// Connects with retries, because the broker may die after the supervisor has given out its address. The supervisor
/// then restarts it at the same address.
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
    /// Runs a command against the system as the operator. Before it returns, also after Ctrl-C, it leaves the local
    /// supervisor, which stops a transient system that has no other client.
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

    /// Like [`Self::with`], for a temporary project. It uses a local broker even if `NATS_URL` is set.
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
        let mut connection = tokio::select! {
            opened = Self::open(project, identity, is_disposable) => opened?,
            () = signals.next() => return Ok(Exit::Interrupted),
        };
        let outcome = tokio::select! {
            outcome = command(&mut connection) => outcome,
            () = signals.next() => Ok(Exit::Interrupted),
        };
        connection.client.bus.close().await;
        for attachment in connection.attachments {
            attachment.leave().await;
        }
        outcome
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
            Ok(client) => Ok(Self { client, is_disposable, attachments, failed_starts: HashMap::new() }),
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

    /// Asks a local system to start its programs, and only checks that any other can be read. On a transient system, it
    /// first checks the programs that a run of `target` needs. With an empty `target`, only the leader is needed.
    pub async fn start_programs(&mut self, target: &str) -> Result<()> {
        let project = self.client.project.clone();
        if self.attachments.is_empty() {
            return self.client.require_jetstream().await;
        }
        let plan = project.system.plan(target).unwrap_or_default();
        if self.is_transient() {
            check_programs(&project, &plan)?;
        }
        self.failed_starts = plan.agents.into_keys().chain([LEADER.to_owned()]).map(|name| (name, 0)).collect();
        self.attachments.push(local::attach(&project.root, &project.manifest, Need::Everything).await?);
        Ok(())
    }

    /// Waits until the needed agents of a local system are serving, so that the leader knows their versions. After two
    /// minutes it returns without them.
    pub async fn wait_for_agents(&mut self, globals: &Globals) -> Result<()> {
        let client = self.client.clone();
        let has_replicas =
            |name: &String| client.project.system.agents.get(name).is_some_and(|agent| agent.replicas > 0);
        let mut missing: Vec<String> = self.failed_starts.keys().filter(|name| has_replicas(name)).cloned().collect();
        let arrivals = async {
            let mut note_at = (!globals.quiet).then(|| Instant::now() + Duration::from_secs(5));
            while let Some(name) = missing.last() {
                client.await_ready(Duration::from_secs(30)).await?;
                if client.bus.presence().list(name).await?.iter().any(|replica| replica.is_serving(&client.bus)) {
                    missing.pop();
                    continue;
                }
                if note_at.take_if(|at| *at < Instant::now()).is_some() {
                    note(format_args!("Waiting for `{name}` to start, to see whether it has changed."));
                }
                tokio::time::sleep(Duration::from_millis(25)).await;
            }
            Ok(())
        };
        tokio::select! {
            arrived = tokio::time::timeout(Duration::from_secs(120), arrivals) => arrived.unwrap_or(Ok(())),
            error = self.wait_for_failure() => Err(error),
        }
    }

    /// Resolves only if a local system cannot do the command's work: its supervisor has stopped, or a needed program
    /// waits for an edit, or has failed to start three times in a row. A program that dies later is restarted, so that
    /// only causes a note. Cancel-safe.
    pub async fn wait_for_failure(&mut self) -> Error {
        let Some(local) = self.attachments.last_mut() else { return std::future::pending().await };
        loop {
            let ProgramExit { label, code, last_lines, waits_for_edit } = local.next_program_exit().await;
            if label == ProgramExit::SUPERVISOR {
                return Error::broker("the local system has stopped")
                    .help("nothing is lost: `muster runs watch RUN` goes on with a run");
            }
            // A label is a name, followed by the replica's number if there are several, as in `writer.2`.
            let Some(failures) = self.failed_starts.get_mut(label.split('.').next().unwrap_or_default()) else {
                continue;
            };
            let failed_to_start = matches!(code, Some(1 | 2)) && !last_lines.contains(crate::replica::READY);
            *failures = if failed_to_start { *failures + 1 } else { 0 };
            if waits_for_edit || *failures >= 3 {
                let remedy = "mend it; accepted runs are kept, and `muster runs watch RUN` goes on with one";
                return Error::system(format!("`{label}` does not start:\n{}", indented(&last_lines, 2))).help(remedy);
            }
            if !failed_to_start {
                note(format_args!("`{label}` died, and is restarted"));
            }
        }
    }
}
