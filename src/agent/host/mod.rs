//! One task from delivery to stored result, whatever kind of handler does the work.

pub(super) mod job;
mod message;
mod messaging;
mod payloads;
mod starts;
mod telemetry;
pub(super) mod version;
mod watchdog;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{RwLock, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use crate::bus::{Bus, Delivery, HealthIssue, Monitor, Notification, retry_forever};
use crate::contract::{Catalog, Lane};
use crate::error::{ErrorKind, Result};
use crate::mail::Mailer;
use crate::manifest::{Project, env};
use crate::protocol::{
    Address, Body, Cause, Frame, Heartbeat, Interruption, LEADER, Mismatch, Outcome, Payload, Refusal, Sealed, Side,
    StartRecord, Status, TaskBody, TaskError, Timestamp, Violation, code, new_id,
};
use crate::replica::{AckAction, Hold, Permit, Replica};
use crate::spec::{self, Ports};
use crate::sync::lock;
use crate::telemetry::TraceParent;
use job::{Handlers, Job, Setting, WorkerStarts};
use payloads::{Loaded, Loader};
use starts::Starts;
use telemetry::Processed;
use version::version_of;
use watchdog::oversee;

pub(super) struct Host {
    pub replica: Arc<Replica>,
    pub bus: Bus,
    peers: Monitor,
    pub agent: spec::Agent,
    ports: Ports,
    catalog: Catalog,
    pub setting: Arc<Setting>,
    pub handlers: Handlers,
    loader: Loader,
    /// Shared by ordinary tasks, and taken whole by one that may be killing the process.
    company: RwLock<()>,
}

/// One replica's work on one attempt.
struct Attempt<'a> {
    delivery: &'a Delivery,
    hold: &'a Hold,
    frame: &'a Frame,
    task: &'a TaskBody,
    trace: TraceParent,
    /// Its starts here that gave no result.
    own_starts: Vec<StartRecord>,
    /// Kept until the result is stored.
    loaded: Option<Loaded>,
}

/// What may change about a replica's handlers while it runs, since a worker can be started again.
#[derive(Clone)]
pub(super) struct Condition {
    pub version: String,
    /// While there is one, the replica hands its tasks back, takes none, and is not ready.
    pub problem: Option<String>,
}

/// `version` is the one in the agent's code. Boxed, so that it is compiled here and not again in every agent's own crate.
pub(super) fn serve<'a>(
    project: Arc<Project>,
    name: &'a str,
    version: Option<&'a str>,
    handlers: Handlers,
) -> BoxFuture<'a, Result<()>> {
    Box::pin(async move {
        let condition = Condition { version: version_of(&project.system, name, version)?, problem: None };
        serve_while_able(project, name, handlers, watch::channel(condition).1).await
    })
}

pub(super) async fn serve_while_able(
    project: Arc<Project>,
    name: &str,
    handlers: Handlers,
    mut condition: watch::Receiver<Condition>,
) -> Result<()> {
    let (agent, ports) = (project.system.agent(name)?, project.system.target(name)?);
    let setting = Setting {
        config: env::expand_value(&agent.config)?,
        dir: project.root.clone(),
        post: None,
        listens: project.system.is_listener(name),
        #[cfg(feature = "model")]
        model: match (&agent.kind, &agent.model) {
            (spec::Kind::Binary(_), Some(model)) => crate::model::MeteredModel::new(&project.system, model)?,
            _ => None,
        },
    };
    let profile = Heartbeat {
        slots: agent.concurrency as u32,
        accepts: ports.accepts.versions().iter().map(|contract| contract.offer()).collect(),
        produces: ports.produces.as_ref().map(|contract| contract.offer()),
        ..Heartbeat::default()
    };
    let lanes = Lane::served_with(ports.accepts.versions().iter().map(|contract| &contract.id));
    Replica::host(&project, name, profile, async |replica| {
        let bus = replica.bus.clone();
        let ready = retry_forever("join the system", || async {
            bus.provisioning().wait_until_done(Duration::from_secs(2)).await?;
            Ok((bus.presence().monitor(name).await?, bus.live().listen_for_cancels().await?))
        });
        let Some((peers, mut cancels)) = replica.stopping.run_until_cancelled(ready).await.transpose()? else {
            return Ok(());
        };
        let canceller = replica.clone();
        tokio::spawn(async move {
            while let Notification::Frame(frame) = cancels.next().await {
                canceller.cancel(&frame.address.key());
            }
        });
        let post = Arc::new(Mailer::new(bus.clone(), project.clone()));
        let host = Arc::new(Host {
            replica: replica.clone(),
            loader: Loader::new(&bus, matches!(agent.kind, spec::Kind::Binary(_))),
            bus,
            peers,
            agent: agent.clone(),
            ports: ports.clone(),
            catalog: project.system.catalog.clone(),
            setting: Arc::new(Setting { post: Some(post.clone()), ..setting }),
            handlers,
            company: RwLock::new(()),
        });
        replica.set_agent_version(&condition.borrow().version);
        replica.announce().await;
        let taker = host.clone();
        let tasks =
            replica.serve(lanes, agent.concurrency, None, move |delivery, slot| taker.clone().take(delivery, slot));
        // Messages have slots of their own, since a task may be waiting for one.
        let mail = async {
            if host.setting.listens {
                let (host, mailbox) = (host.clone(), post.clone());
                let take = move |delivery, slot| host.clone().take_message(mailbox.clone(), delivery, slot);
                tokio::select! {
                    () = replica.serve(vec![Lane::mail()], agent.concurrency, None, take) => {}
                    () = post.follow_clock() => {}
                }
            }
        };
        let follow_condition = async {
            while condition.changed().await.is_ok() {
                let Condition { version, problem } = condition.borrow().clone();
                replica.set_agent_version(&version);
                replica.set_suspended(problem.as_deref());
            }
        };
        tokio::join!(tasks, mail, replica.stopping.run_until_cancelled(follow_condition));
        Ok(())
    })
    .await
}

impl Host {
    async fn take(self: Arc<Self>, delivery: Delivery, slot: Permit) -> AckAction {
        let (frame, mut task) = match self
            .bus
            .frames()
            .open_task(&delivery.raw)
            .and_then(|opened| self.bus.frames().check_fresh(&opened.0, &delivery.raw).map(|()| opened))
        {
            Ok(opened) => opened,
            Err(refusal) => {
                self.note_refusal(&delivery, &refusal);
                self.bus.dead_letters().record(&delivery.raw, &refusal).await;
                return AckAction::Ack;
            }
        };
        self.bus.health.clear(HealthIssue::RefusedTask);
        if let Some(context) = task.context.as_mut().filter(|_| !self.agent.request) {
            context.request = Payload::default();
        }
        let span = tracing::info_span!(
            "task",
            run_id = frame.address.run.as_str(),
            task_id = frame.address.task.as_str(),
            attempt = frame.address.attempt,
            trace_id = delivery.trace.as_deref().and_then(|trace| trace.split('-').nth(1))
        );
        self.work(&delivery, slot, &frame, &task).instrument(span).await.unwrap_or_else(|error| {
            tracing::error!("cannot work on a task: {error}");
            AckAction::HandBack(self.bus.limits.lease.0)
        })
    }

    /// A leader sends a task that is refused again and again, so until one is taken the probe says why.
    fn note_refusal(&self, delivery: &Delivery, refusal: &Refusal) {
        let is_of_the_set_up = matches!(refusal.cause, Cause::UnknownKey | Cause::RetiredKey | Cause::Stale);
        if is_of_the_set_up && Sealed::unverified(&delivery.raw.payload).is_ok_and(|sealed| sealed.signer == LEADER) {
            let problem = format!("it refuses the leader's tasks: {}", refusal.detail);
            self.bus.health.report(HealthIssue::RefusedTask, &problem, Some(self.bus.limits.heartbeat.0 * 60));
        }
    }

    async fn work(&self, delivery: &Delivery, mut slot: Permit, frame: &Frame, task: &TaskBody) -> Result<AckAction> {
        let (address, stopping) = (&frame.address, &self.replica.stopping);
        let turn = stopping.run_until_cancelled(self.await_turn(delivery, &mut slot, address)).await.transpose()?;
        if let Some(None) = turn {
            return Ok(AckAction::Ack);
        }
        let mut starts = Starts::read(&self.bus, delivery, address).await?;
        let Some(hold) = turn.flatten() else {
            return starts.hand_back(Vec::new()).await.map(|()| AckAction::HandBack(Duration::ZERO));
        };
        let parent = delivery.trace.as_deref().and_then(TraceParent::parse);
        // The leader can work this id out, and stands in for the span if this replica dies.
        let trace =
            parent.map_or_else(|| TraceParent::derive(None, &new_id()), |parent| parent.child(&self.replica.id));
        let taken_at = Timestamp::now();
        let mut attempt = Attempt { delivery, hold: &hold, frame, task, trace, own_starts: Vec::new(), loaded: None };
        let ran = self.run_guarded(&mut attempt, &mut starts).await?;
        self.account(Processed { frame, task, queued_at: delivery.raw.time, taken_at, parent, trace }, ran.as_ref());
        // Whoever gets a task that was cut short finds out from its slot whether it is still wanted.
        let Some(mut outcome) = ran else {
            return starts.hand_back(attempt.own_starts).await.map(|()| AckAction::HandBack(Duration::ZERO));
        };
        outcome.metadata.replica = Some(self.replica.id.clone());
        outcome.metadata.agent_version = self.replica.agent_version().map(|known| known.version);
        outcome.metadata.starts = [starts.earlier, attempt.own_starts].concat();
        if let Some(fault) = &outcome.error {
            tracing::warn!("failed: {}", crate::text::printable(&fault.message));
        }
        let result = Body::Result(Box::new(outcome));
        retry_forever("store a result", || self.bus.results().create(self.bus.identity(), address, result.clone()))
            .await?;
        Ok(AckAction::Ack)
    }

    pub fn is_held_elsewhere(&self, key: &str) -> bool {
        self.peers.any(self.bus.identity(), |peer| {
            peer.replica != self.replica.id && peer.held.iter().any(|held| held == key)
        })
    }

    async fn is_done(&self, address: &Address) -> Result<bool> {
        Ok(retry_forever("look for a result", || self.bus.results().get(self.bus.identity(), address)).await?.is_some())
    }

    /// Waits until nobody else is working on the attempt. `None` if it has its result by then.
    ///
    /// The broker delivers running tasks again after an outage. To hand one back would use up its deliveries, and to
    /// acknowledge it would take away its holder's safety net, so this replica keeps the lease and stands by.
    async fn await_turn(&self, delivery: &Delivery, slot: &mut Permit, address: &Address) -> Result<Option<Hold>> {
        let key = address.key();
        let is_held = || self.is_held_elsewhere(&key);
        loop {
            let link = self.bus.link();
            if link.restored_at.is_some_and(|restored| delivery.raw.time < restored) {
                sleep_until(link.since + self.peers.grace()).await;
            }
            if !is_held() {
                slot.occupy().await;
                if let Some(hold) = self.replica.hold(&key).filter(|_| !is_held()) {
                    return Ok((!self.is_done(address).await?).then_some(hold));
                }
            }
            slot.release();
            if self.is_done(address).await? {
                return Ok(None);
            }
            sleep(self.bus.limits.renewal() / 5).await;
        }
    }

    /// Crashes alone cannot tell a task that kills its process from the tasks that die with it. So one that keeps
    /// coming back from them runs alone. The wait for that may be long, and a paused replica may come back with the
    /// result meanwhile, so whoever has waited looks at the slot again.
    async fn run_guarded(&self, attempt: &mut Attempt<'_>, starts: &mut Starts<'_>) -> Result<Option<Outcome>> {
        let (limit, address) = (self.bus.limits.deliveries.get(), &attempt.frame.address);
        if starts.crashes() >= limit {
            let detail =
                format!("the task was started {limit} times (`limits.deliveries`), and its process died each time");
            return Ok(Some(
                self.refuse(attempt.delivery, code::CRASH_LOOP, Refusal::new(Cause::CrashLoop, detail)).await,
            ));
        }
        let is_suspect = starts.crashes() >= Starts::crashes_in_company(&self.bus);
        let prepared = async {
            let place = match is_suspect {
                true => (None, Some(self.company.write().await)),
                false => (Some(self.company.read().await), None),
            };
            (place, self.load(attempt.delivery, attempt.frame, attempt.task).await)
        };
        let asked_at = Instant::now();
        let (_place, loaded) = tokio::select! {
            biased;
            () = attempt.hold.cancelled.cancelled() => return Ok(None),
            () = self.replica.stopping.cancelled() => return Ok(None),
            prepared = prepared => prepared,
        };
        match loaded? {
            Ok(loaded) => attempt.loaded = Some(loaded),
            Err(refused) => return Ok(Some(*refused)),
        }
        if asked_at.elapsed() > Duration::from_millis(20) && self.is_done(address).await? {
            return Ok(None);
        }
        starts.begin(self.start_record(Timestamp::now(), Interruption::ReplicaLost)).await?;
        Ok(self.run(attempt, is_suspect).await)
    }

    /// The inner error is how the attempt ends, if its payloads cannot be had.
    async fn load(&self, delivery: &Delivery, frame: &Frame, task: &TaskBody) -> Result<Result<Loaded, Box<Outcome>>> {
        let refusal = match retry_forever("check a task's input", || self.bus.frames().check_limits(frame)).await? {
            Err(refusal) => refusal,
            Ok(()) => {
                match retry_forever("load a task's input", || self.loader.load(&frame.address.root, task)).await {
                    Ok(Ok(loaded)) => return Ok(Ok(loaded)),
                    Ok(Err(why)) => {
                        let cause =
                            format!("the input {why}; give `{}` more memory and retry the run", self.bus.identity());
                        return Ok(Err(Box::new(Outcome::failed(TaskError::permanent(code::LIMIT, cause)))));
                    }
                    Err(error) if error.kind() == ErrorKind::Unreadable => {
                        Refusal::new(Cause::Unreadable, error.message())
                    }
                    Err(error) => return Err(error),
                }
            }
        };
        Ok(Err(Box::new(self.refuse(delivery, code::REFUSED, refusal).await)))
    }

    fn start_record(&self, started_at: Timestamp, ended: Interruption) -> StartRecord {
        StartRecord { replica: Some(self.replica.id.clone()), started_at: Some(started_at), ended }
    }

    async fn refuse(&self, delivery: &Delivery, code: &str, refusal: Refusal) -> Outcome {
        self.bus.dead_letters().record(&delivery.raw, &refusal).await;
        Outcome::failed(TaskError::permanent(code, refusal.detail))
    }

    /// `None` if the task was cancelled, or the drain ran out.
    async fn run(&self, attempt: &mut Attempt<'_>, is_suspect: bool) -> Option<Outcome> {
        let Attempt { hold, frame, task, trace, .. } = *attempt;
        if hold.cancelled.is_cancelled() || self.replica.stopping.is_cancelled() {
            return None;
        }
        let admitted = match self.ports.accepts.admit(&self.catalog, task.contract.as_ref(), &task.input) {
            Ok(admitted) => admitted,
            Err(rejection) => return Some(Outcome::failed(rejection.into())),
        };
        let (progress, reports) = mpsc::channel(256);
        let job = Job {
            address: frame.address.clone(),
            step: task.step.clone(),
            input: admitted.payload.clone(),
            contract: admitted.contract.clone(),
            context: task.context.clone().unwrap_or_default(),
            shared: task.shared.clone(),
            tokens_left: task.tokens_left,
            origin: task.origin.clone(),
            trace,
            setting: self.setting.clone(),
            tally: Arc::default(),
            progress,
            cancelled: hold.cancelled.child_token(),
        };
        let (started_at, tally) = (Timestamp::now(), job.tally.clone());
        lock(&tally.starts).is_suspect = is_suspect;
        let allowed = task.timeout_ms.map_or(self.agent.timeout.0, Duration::from_millis);
        let ran = oversee(&self.replica, &self.handlers.task, job, reports, allowed).await;
        let WorkerStarts { died, present, .. } = std::mem::take(&mut *lock(&tally.starts));
        attempt.own_starts.extend(died.iter().map(|at| self.start_record(*at, Interruption::WorkerDied)));
        let last_start = if died.is_empty() { Some(started_at) } else { present };
        let Some(outcome) = ran else {
            attempt.own_starts.extend(last_start.map(|at| self.start_record(at, Interruption::HandedBack)));
            return None;
        };
        let (mut outcome, started_at) = (self.check_output(outcome), last_start.unwrap_or(started_at));
        outcome.metadata.usage = lock(&tally.usage).if_any();
        outcome.metadata.started_at = Some(started_at);
        outcome.metadata.duration_ms = Some(Timestamp::now().since(started_at).as_millis() as u64);
        outcome.metadata.received = admitted.received(task.producer.as_deref());
        Some(outcome)
    }

    fn check_output(&self, mut outcome: Outcome) -> Outcome {
        if outcome.status == Status::Failed {
            return outcome;
        }
        let within_limits = outcome
            .payloads()
            .into_iter()
            .try_for_each(|payload| self.bus.limits.admit(payload))
            .map_err(|why| format!("the output {why}"));
        if let Err(why) =
            within_limits.and_then(|()| outcome.check_size().map_err(|why| format!("the result is too large: {why}")))
        {
            return Outcome::failed(TaskError::permanent(code::LIMIT, why));
        }
        let contract = self.ports.produces.as_ref();
        outcome.contract = contract.map(|contract| contract.id.clone());
        let mut checked = contract.map_or(Ok(()), |contract| contract.check(Side::Output, &outcome.output.value()));
        if checked.is_ok() && !(0.0..=1.0).contains(&outcome.confidence) {
            let mismatch = Mismatch::new("$.confidence", "a number from 0 to 1", outcome.confidence.to_string());
            checked = Err(Violation::new(Side::Output, None, vec![mismatch]));
        }
        match checked {
            Ok(()) => outcome,
            Err(violation) => {
                Outcome { output: outcome.output, sources: outcome.sources, ..Outcome::failed(violation.into()) }
            }
        }
    }
}
