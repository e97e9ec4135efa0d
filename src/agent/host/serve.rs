//! The life of an agent's replica: it connects, builds its `Host`, and takes tasks and messages until it is stopped.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::isolation::IsolationLock;
use super::job::{Handlers, Resources};
use super::logs::secrets_of;
use super::operations::OperationService;
use super::payloads::Loader;
use super::startup::version_of;
use super::state::Host;
use crate::bus::{HealthIssue, Notification, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, Result};
use crate::mail::Mailer;
use crate::manifest::{Project, env};
use crate::protocol::Heartbeat;
use crate::replica::Replica;
use crate::spec;

/// What can change about a replica's handlers while it runs. Only a worker's status changes, when it is restarted.
#[derive(Clone)]
pub(crate) struct HandlerStatus {
    pub version: String,
    pub description: Option<String>,
    /// Why the handlers cannot work. While this is set, the replica hands its tasks back, takes none, and is not ready.
    pub problem: Option<String>,
}

/// Serves handlers whose status never changes, until a signal stops the replica. `version` is the one in the agent's
/// code.
///
/// The future is boxed, so that it is compiled here and not again in every agent's own crate.
pub(crate) fn serve<'a>(
    project: Arc<Project>,
    name: &'a str,
    version: Option<&'a str>,
    handlers: Handlers,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let status =
            HandlerStatus { version: version_of(&project.system, name, version)?, description: None, problem: None };
        serve_with_status(project, name, handlers, watch::channel(status).1).await
    })
}

/// Like [`serve`], but follows the changes of `status`.
pub(crate) async fn serve_with_status(
    project: Arc<Project>,
    name: &str,
    handlers: Handlers,
    mut status: watch::Receiver<HandlerStatus>,
) -> Result<()> {
    let agent = project.system.agent(name)?;
    let interface = project.system.target(name)?;
    let resources = Resources {
        config: env::expand_value(&agent.config)?,
        dir: project.root.clone(),
        mailer: None,
        is_listener: project.system.is_listener(name),
        #[cfg(feature = "model")]
        model: match (&agent.kind, &agent.model) {
            (spec::Kind::Binary(_), Some(model)) => crate::model::MeteredModel::new(&project.system, model)?,
            _ => None,
        },
    };
    let profile = Heartbeat {
        slots: agent.concurrency as u32,
        accepts: interface.accepts.versions().iter().map(|contract| contract.offer()).collect(),
        produces: interface.produces.as_ref().map(|contract| contract.offer()),
        description: status.borrow().description.clone(),
        ..Heartbeat::default()
    };
    let lanes = Lane::served_with(interface.accepts.versions().iter().map(|contract| &contract.id));
    Replica::run(&project, name, profile, async |replica| {
        let bus = replica.bus.clone();
        let join = retry_forever("join the system", || async {
            // Heartbeats arrive even where JetStream cannot be reached, as behind a leaf node with the wrong domain.
            let report = |error: &Error| bus.health.report(HealthIssue::SetUp, error.message(), None);
            bus.provisioning().is_done().await.inspect_err(report)?;
            bus.health.clear(HealthIssue::SetUp);
            bus.provisioning().wait_until_done(Duration::from_secs(2)).await?;
            Ok((bus.presence().monitor(name).await?, bus.live().listen_for_cancels().await?))
        });
        let Some((peers, mut cancels)) = replica.stopping.run_until_cancelled(join).await.transpose()? else {
            return Ok(());
        };
        let canceller = replica.clone();
        tokio::spawn(async move {
            while let Notification::Frame(frame) = cancels.next().await {
                canceller.cancel(&frame.address.key());
            }
        });
        let mailer = Arc::new(Mailer::new(bus.clone(), project.clone()));
        let host = Arc::new(Host {
            replica: replica.clone(),
            loader: Loader::new(&bus, matches!(agent.kind, spec::Kind::Binary(_))),
            bus,
            peers,
            agent: agent.clone(),
            interface: interface.clone(),
            catalog: project.system.catalog.clone(),
            resources: Arc::new(Resources { mailer: Some(mailer.clone()), ..resources }),
            handlers,
            secrets: secrets_of(&project, agent),
            isolation: IsolationLock::default(),
            operations: OperationService::new(agent.concurrency),
        });
        replica.set_agent_version(&status.borrow().version);
        replica.announce().await;
        let task_host = host.clone();
        let handle_task = move |delivery, permit| task_host.clone().handle_task(delivery, permit);
        let tasks = replica.serve(Lane::at_every_priority(lanes), agent.concurrency, None, handle_task);
        let messages = serve_messages(&host, &mailer);
        let follow_status = async {
            while status.changed().await.is_ok() {
                let HandlerStatus { version, description, problem } = status.borrow().clone();
                replica.set_description(description);
                replica.set_agent_version(&version);
                replica.set_suspended(problem.as_deref());
            }
        };
        tokio::join!(tasks, messages, replica.stopping.run_until_cancelled(follow_status));
        Ok(())
    })
    .await
}

/// Messages have permits of their own, since the tasks that hold all the others may be waiting for a message.
async fn serve_messages(host: &Arc<Host>, mailer: &Arc<Mailer>) {
    if !host.resources.is_listener {
        return;
    }
    let handle_message = {
        let host = host.clone();
        let mailer = mailer.clone();
        move |delivery, permit| host.clone().handle_message(mailer.clone(), delivery, permit)
    };
    tokio::select! {
        () = host.replica.serve(vec![Lane::mail()], host.agent.concurrency, None, handle_message) => {}
        () = mailer.follow_clock() => {}
    }
}
