//! `worker` agents: one long-lived process for many tasks, with JSON lines on its standard input and output.

mod calls;
mod child;
mod isolation;
mod link;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::child::Child;
use self::isolation::Company;
use self::link::Link;
use super::exec::GRACE;
use crate::agent::api::builder::check_types;
use crate::agent::host::job::Handlers;
use crate::agent::host::version::version_of;
use crate::agent::host::{self, Condition};
use crate::error::Result;
use crate::manifest::Project;
use crate::manifest::command::UserCommand;
use crate::replica::Signals;
use crate::text::printable;

const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// After these the host exits, so that whatever runs it shows the failure.
const MOST_FAILED_STARTS: u32 = 5;

struct Keeper {
    project: Arc<Project>,
    name: String,
    command: UserCommand,
}

struct Started {
    child: Child,
    takes_messages: bool,
    version: String,
}

pub(crate) async fn serve(project: Project, name: &str, command: UserCommand) -> Result<()> {
    let project = Arc::new(project);
    let keeper = Keeper { project: project.clone(), name: name.to_owned(), command };
    let mut signals = Signals::listen()?;
    // The worker may load for minutes, and must not look dead meanwhile.
    crate::replica::probes::listen().await?;
    let Started { child, takes_messages, version } = tokio::select! {
        started = keeper.start() => started?,
        () = signals.next() => return Ok(()),
    };
    let (current, link) = watch::channel(Some(child.link.clone()));
    let company = Company::new(link, project.system.limits.drain.0.max(GRACE));
    let handlers =
        Handlers { task: company.handler("task"), message: takes_messages.then(|| company.handler("message")) };
    let (condition, done) = (watch::Sender::new(Condition { version, problem: None }), CancellationToken::new());
    let serving = async {
        let _done = done.drop_guard_ref();
        host::serve_while_able(project, name, handlers, condition.subscribe()).await
    };
    tokio::try_join!(serving, keeper.keep(child, &current, &condition, &done)).map(drop)
}

impl Keeper {
    async fn start(&self) -> Result<Started> {
        let system = &self.project.system;
        let (child, ready) = Child::start(&self.command, &system.limits).await?;
        let [accepts, produces] = [ready.accepts, ready.produces].map(|schema| schema.unwrap_or_else(|| json!({})));
        check_types(system, &self.name, accepts, produces)?;
        let version = version_of(system, &self.name, ready.version.as_ref().and_then(Value::as_str))?;
        Ok(Started { child, takes_messages: ready.messages, version })
    }

    /// Starts the worker again whenever it dies, until the host is `done`.
    async fn keep(
        &self,
        mut child: Child,
        current: &watch::Sender<Option<Arc<Link>>>,
        condition: &watch::Sender<Condition>,
        done: &CancellationToken,
    ) -> Result<()> {
        let mut pause = SHORTEST_PAUSE;
        loop {
            let (link, born) = (child.link.clone(), Instant::now());
            done.run_until_cancelled(child.failing()).await;
            current.send_replace(None);
            let epitaph = child.end().await;
            link.close(epitaph.clone());
            if done.is_cancelled() {
                return Ok(());
            }
            tracing::warn!("starting the worker again: {}", printable(epitaph.lines().next().unwrap_or_default()));
            if link.has_worked.get().is_some() || born.elapsed() > LONGEST_PAUSE {
                pause = SHORTEST_PAUSE;
            }
            // Tasks wait here with their timeouts held, so after a while they had better go to another replica.
            let overdue = async {
                sleep(self.project.system.limits.lease.0).await;
                let how = epitaph.lines().next().unwrap_or_default();
                let problem = format!("its worker has not said `ready` since {how}");
                condition.send_modify(|condition| condition.problem = Some(problem));
                std::future::pending().await
            };
            let restarted = tokio::select! {
                restarted = self.restart(&mut pause) => restarted?,
                () = done.cancelled() => return Ok(()),
                never = overdue => never,
            };
            child = restarted.child;
            condition.send_replace(Condition { version: restarted.version, problem: None });
            current.send_replace(Some(child.link.clone()));
        }
    }

    async fn restart(&self, pause: &mut Duration) -> Result<Started> {
        let mut failures = 0;
        loop {
            sleep(*pause).await;
            *pause = (*pause * 2).min(LONGEST_PAUSE);
            failures += 1;
            match self.start().await {
                Ok(started) => return Ok(started),
                Err(error) if failures == MOST_FAILED_STARTS => return Err(error),
                Err(error) => tracing::warn!("{}", printable(error.message().lines().next().unwrap_or_default())),
            }
        }
    }
}
