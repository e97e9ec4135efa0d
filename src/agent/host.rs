//! One task from delivery to stored result, whatever kind of handler does the work.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::{RwLock, mpsc};
use tokio::time::{sleep, sleep_until};
use tracing::Instrument;

use super::account::Processed;
use super::job::{Handlers, Job, Setting};
use super::oversee::oversee;
use crate::bus::{Bus, Delivery, Monitor, News, persist};
use crate::contract::{Catalog, Lane};
use crate::error::Result;
use crate::mail::Post;
use crate::manifest::{Project, env};
use crate::protocol::{
    Address, Body, Cause, Fault, Frame, Heartbeat, Mismatch, Outcome, Refusal, Side, Status, TaskBody, Timestamp,
    Violation, code, new_id,
};
use crate::replica::{Disposal, Hold, Replica, Slot};
use crate::spec::{self, Ports};
use crate::sync::lock;
use crate::telemetry::TraceParent;

pub(super) struct Host {
    pub replica: Arc<Replica>,
    pub bus: Bus,
    peers: Monitor,
    pub agent: spec::Agent,
    ports: Ports,
    catalog: Catalog,
    pub setting: Arc<Setting>,
    pub handlers: Handlers,
    /// Shared by ordinary tasks, and taken whole by one that may be killing the process.
    company: RwLock<()>,
}

/// Boxed, so that it is compiled here and not again in every agent's own crate.
pub(super) fn serve(project: Arc<Project>, name: &str, handlers: Handlers) -> BoxFuture<'_, Result<()>> {
    Box::pin(join_and_serve(project, name, handlers))
}

async fn join_and_serve(project: Arc<Project>, name: &str, handlers: Handlers) -> Result<()> {
    let (agent, ports) = (project.system.agent(name)?, project.system.target(name)?);
    let setting = Setting {
        config: env::expand_value(&agent.config)?,
        dir: project.root.clone(),
        post: None,
        listens: project.system.is_listener(name),
        #[cfg(feature = "model")]
        model: match (&agent.kind, &agent.model) {
            (spec::Kind::Binary(_), Some(model)) => crate::model::Metered::new(&project.system, model)?,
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
        let ready = persist("join the system", || async {
            bus.await_provisioned(Duration::from_secs(2)).await?;
            Ok((bus.monitor(name).await?, bus.listen_for_cancels().await?))
        });
        let Some((peers, mut cancels)) = replica.stopping.run_until_cancelled(ready).await.transpose()? else {
            return Ok(());
        };
        let canceller = replica.clone();
        tokio::spawn(async move {
            while let News::Frame(frame) = cancels.next().await {
                canceller.cancel(&frame.address.key());
            }
        });
        let post = Arc::new(Post::new(bus.clone(), project.clone()));
        let host = Arc::new(Host {
            replica: replica.clone(),
            bus,
            peers,
            agent: agent.clone(),
            ports: ports.clone(),
            catalog: project.system.catalog.clone(),
            setting: Arc::new(Setting { post: Some(post.clone()), ..setting }),
            handlers,
            company: RwLock::new(()),
        });
        replica.announce().await;
        let tasks = replica.serve(lanes, agent.concurrency, |delivery, slot| host.clone().take(delivery, slot));
        // Messages have slots of their own, since a task may be waiting for one.
        let mail = async {
            if host.setting.listens {
                let take = |delivery, slot| host.clone().take_message(post.clone(), delivery, slot);
                tokio::select! {
                    () = replica.serve(vec![Lane::mail()], agent.concurrency, take) => {}
                    () = post.follow_clock() => {}
                }
            }
        };
        tokio::join!(tasks, mail);
        Ok(())
    })
    .await
}

impl Host {
    async fn take(self: Arc<Self>, delivery: Delivery, slot: Slot) -> Disposal {
        let (frame, task) = match self
            .bus
            .open_task(&delivery.raw)
            .and_then(|opened| self.bus.check_fresh(&opened.0, &delivery.raw).map(|()| opened))
        {
            Ok(opened) => opened,
            Err(refusal) => {
                self.bus.dead_letter(&delivery.raw, &refusal).await;
                return Disposal::Ack;
            }
        };
        let span = tracing::info_span!(
            "task",
            run_id = frame.address.run.as_str(),
            task_id = frame.address.task.as_str(),
            attempt = frame.address.attempt,
            trace_id = delivery.trace.as_deref().and_then(|trace| trace.split('-').nth(1))
        );
        self.work(&delivery, slot, &frame, &task).instrument(span).await.unwrap_or_else(|error| {
            tracing::error!("cannot work on a task: {error}");
            Disposal::HandBack(self.bus.limits.lease.0)
        })
    }

    async fn work(&self, delivery: &Delivery, mut slot: Slot, frame: &Frame, task: &TaskBody) -> Result<Disposal> {
        let Some(turn) =
            self.replica.stopping.run_until_cancelled(self.await_turn(delivery, &mut slot, &frame.address)).await
        else {
            return Ok(Disposal::HandBack(Duration::ZERO));
        };
        let Some(hold) = turn? else { return Ok(Disposal::Ack) };
        let parent = delivery.trace.as_deref().and_then(TraceParent::parse);
        // The leader can work this id out, and stands in for the span if this replica dies.
        let trace =
            parent.map_or_else(|| TraceParent::derive(None, &new_id()), |parent| parent.child(&self.replica.id));
        let taken_at = Timestamp::now();

        let ran = match persist("load a task's input", || self.bus.unpack(frame)).await? {
            Ok(()) => self.run_guarded(delivery, &hold, frame, task, trace).await?,
            Err(refusal) => Some(self.refuse(delivery, code::REFUSED, refusal).await),
        };
        self.account(Processed { frame, task, queued_at: delivery.raw.time, taken_at, parent, trace }, ran.as_ref());
        // Whoever gets a task that was cut short finds out from its slot whether it is still wanted.
        let Some(mut outcome) = ran else { return Ok(Disposal::HandBack(Duration::ZERO)) };
        outcome.metadata.replica = Some(self.replica.id.clone());
        if let Some(fault) = &outcome.error {
            tracing::warn!("failed: {}", crate::text::printable(&fault.message));
        }
        let result = Body::Result(Box::new(outcome));
        persist("store a result", || self.bus.fill_slot(self.bus.identity(), &frame.address, result.clone())).await?;
        Ok(Disposal::Ack)
    }

    pub fn is_held_elsewhere(&self, key: &str) -> bool {
        self.peers.any(self.bus.identity(), |peer| {
            peer.replica != self.replica.id && peer.held.iter().any(|held| held == key)
        })
    }

    async fn is_done(&self, address: &Address) -> Result<bool> {
        Ok(persist("look for a result", || self.bus.read_slot(self.bus.identity(), address)).await?.is_some())
    }

    /// Waits until nobody else is working on the attempt. `None` if it has its result by then.
    ///
    /// The broker delivers running tasks again after an outage. To hand one back would use up its deliveries, and to
    /// acknowledge it would take away its holder's safety net, so this replica keeps the lease and stands by.
    async fn await_turn(&self, delivery: &Delivery, slot: &mut Slot, address: &Address) -> Result<Option<Hold>> {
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

    /// Deliveries alone cannot tell a task that kills its process from the tasks that die with it. So one that keeps
    /// coming back runs alone, and only those starts count against it. The wait for that may be long, and a paused
    /// replica may come back with the result meanwhile, so whoever has waited looks at the slot again.
    async fn run_guarded(
        &self,
        delivery: &Delivery,
        hold: &Hold,
        frame: &Frame,
        task: &TaskBody,
        trace: TraceParent,
    ) -> Result<Option<Outcome>> {
        let limit = self.bus.limits.deliveries.get();
        let in_company = (limit - 1).min(2);
        if delivery.count <= u64::from(in_company) {
            let _shared = match self.company.try_read() {
                Ok(shared) => shared,
                Err(_) => {
                    let shared = self.company.read().await;
                    if self.is_done(&frame.address).await? {
                        return Ok(None);
                    }
                    shared
                }
            };
            return Ok(self.run(hold, frame, task, trace).await);
        }
        let _alone = self.company.write().await;
        if self.replica.stopping.is_cancelled() || self.is_done(&frame.address).await? {
            return Ok(None);
        }
        let starts = persist("count a task's starts", || self.bus.starts(&frame.address)).await?;
        if in_company + starts >= limit {
            let detail =
                format!("the task was delivered {limit} times (`limits.deliveries`), and its process died each time");
            return Ok(Some(self.refuse(delivery, code::CRASH_LOOP, Refusal::new(Cause::CrashLoop, detail)).await));
        }
        persist("count a task's starts", || self.bus.set_starts(&frame.address, starts + 1)).await?;
        let ran = self.run(hold, frame, task, trace).await;
        if ran.is_none() {
            // The process lives, so this start was no crash.
            persist("count a task's starts", || self.bus.set_starts(&frame.address, starts)).await?;
        }
        Ok(ran)
    }

    async fn refuse(&self, delivery: &Delivery, code: &str, refusal: Refusal) -> Outcome {
        self.bus.dead_letter(&delivery.raw, &refusal).await;
        Outcome::failed(Fault::permanent(code, refusal.detail))
    }

    /// `None` if the task was cancelled, or the drain ran out.
    async fn run(&self, hold: &Hold, frame: &Frame, task: &TaskBody, trace: TraceParent) -> Option<Outcome> {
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
        let allowed = task.timeout_ms.map_or(self.agent.timeout.0, Duration::from_millis);
        let mut outcome = self.check_output(oversee(&self.replica, &self.handlers.task, job, reports, allowed).await?);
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
            return Outcome::failed(Fault::permanent(code::LIMIT, why));
        }
        let contract = self.ports.produces.as_ref();
        outcome.contract = contract.map(|contract| contract.id.clone());
        let mut checked = contract.map_or(Ok(()), |contract| contract.check(Side::Output, outcome.output.value()));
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
