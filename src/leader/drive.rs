//! The owner of a run: log first, then act.
//!
//! A leader holds thousands of these futures while they wait, so what takes room for only a moment is boxed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::task::AbortOnDropHandle;

use super::account::account;
use super::attempt::{Attempt, Inputs};
use super::think::Question;
use super::{Leader, spans};
use crate::bus::{Alarm, Appended, Delivery, Listener, Listing, Log, News, persist};
use crate::error::Result;
use crate::protocol::{Address, Body, Frame, LEADER, Progress, Timestamp};
use crate::replica::Disposal;
use crate::run::{Effect, Env, Event, Input, Run, RunStatus};

/// How long news that changes no decision may wait for an append that happens anyway, and how long a run goes
/// before the index says `running`. A quick run needs neither write.
const LAG: Duration = Duration::from_millis(250);

pub(super) struct Owner {
    leader: Arc<Leader>,
    /// The inbox message that the run is claimed under.
    message: u64,
    log: Log,
    run: Box<Run>,
    unlogged: Vec<(Timestamp, Event)>,
    /// Tasks from this number on were assigned by this owner, so nobody else has dispatched them.
    first_own_task: usize,
    /// Attempts up to this number have had their spans emitted.
    traced: usize,
    listed: bool,
    effects: HashMap<Effect, AbortOnDropHandle<()>>,
}

impl Owner {
    /// Appends a claim and all that follows from `inputs`. `None` if somebody else has written first.
    pub fn claim(
        leader: &Arc<Leader>,
        delivery: &Delivery,
        log: Log,
        run: Box<Run>,
        unlogged: Vec<(Timestamp, Event)>,
        inputs: Vec<Input>,
    ) -> impl Future<Output = Result<Option<Box<Self>>>> + use<> {
        let mut owner = Box::new(Self {
            leader: leader.clone(),
            message: delivery.raw.sequence,
            first_own_task: run.task_count(),
            traced: spans::surely_exported(&run, &leader.replica.id, delivery.raw.sequence),
            log,
            run,
            unlogged,
            listed: false,
            effects: HashMap::new(),
        });
        owner.decide([owner.claim_input()].into_iter().chain(inputs).collect());
        async move { Ok((owner.commit().await? == Appended::Stored).then_some(owner)) }
    }

    fn claim_input(&self) -> Input {
        Input::Claim { replica: self.leader.replica.id.clone(), message: self.message }
    }

    /// Drives the run until it ends, parks or passes to another owner.
    pub async fn drive(mut self: Box<Self>) -> Result<Disposal> {
        let leader = self.leader.clone();
        let address = Address::of_run(&self.run.start.root_id, &self.run.start.run_id);
        let mut listener = leader.switchboard.listen(&address);
        let (sender, mut inputs) = mpsc::unbounded_channel();
        if Box::pin(self.heed_parent()).await? == Appended::Superseded {
            return Box::pin(self.let_go()).await;
        }
        let mut flush_at = Some(Instant::now() + LAG);
        while self.run.status() == RunStatus::Running {
            self.perform(&sender);
            let alarm = self.run.next_alarm(leader.bus.limits.lease.0).map(|at| at.since(Timestamp::now()));
            let (mut batch, mut flush) = (Vec::new(), false);
            tokio::select! {
                Some(input) = inputs.recv() => batch.push(*input),
                news = listener.next() => batch.extend(Box::pin(self.hear(news)).await?),
                () = sleep(alarm.unwrap_or_default()), if alarm.is_some() => {}
                () = sleep_until(flush_at.unwrap_or_else(Instant::now)), if flush_at.is_some() => (flush, flush_at) = (true, None),
                () = leader.replica.stopping.cancelled() => flush = true,
            }
            self.gather(&mut batch, &mut inputs, &mut listener).await?;
            self.decide(batch);
            if !flush && self.unlogged.iter().all(|(_, event)| event.can_wait()) {
                flush_at = flush_at.or_else(|| (!self.unlogged.is_empty()).then(|| Instant::now() + LAG));
            } else if self.commit().await? == Appended::Superseded {
                return Box::pin(self.let_go()).await;
            } else if flush && self.run.status() == RunStatus::Running {
                Box::pin(self.list_once()).await?;
                if leader.replica.stopping.is_cancelled() {
                    return Ok(Disposal::HandBack(Duration::ZERO));
                }
            }
        }
        Box::pin(self.release()).await
    }

    /// Takes in whatever else is ready, so that one append serves it all.
    async fn gather(
        &self,
        batch: &mut Vec<Input>,
        inputs: &mut mpsc::UnboundedReceiver<Box<Input>>,
        listener: &mut Listener,
    ) -> Result<()> {
        batch.extend(std::iter::from_fn(|| inputs.try_recv().ok().map(|input| *input)));
        for _ in 0..256 {
            match listener.ready().await {
                Some(news) => batch.extend(Box::pin(self.hear(news)).await?),
                None => break,
            }
        }
        Ok(())
    }

    fn decide(&mut self, inputs: Vec<Input>) {
        let (leader, now) = (&self.leader, Timestamp::now());
        let env =
            Env { now, system: &leader.project.system, served: &|agent, contract| leader.serves(agent, contract) };
        self.unlogged.extend(self.run.decide(&env, inputs).into_iter().map(|event| (now, event)));
    }

    async fn commit(&mut self) -> Result<Appended> {
        let events = std::mem::take(&mut self.unlogged);
        let appended = Box::pin(self.log.append(&events)).await?;
        if appended == Appended::Stored {
            events.iter().for_each(|(time, event)| account(&self.leader.project.system, &self.run, *time, event));
            self.run.attempts[self.traced..].iter().for_each(|attempt| spans::attempt(&self.run.start, attempt));
            self.traced = self.run.attempts.len();
        }
        Ok(appended)
    }

    /// Starts the effects that the state calls for, and stops those that it no longer does.
    fn perform(&mut self, inputs: &Inputs) {
        let mut running = std::mem::take(&mut self.effects);
        for effect in self.run.effects() {
            let work = running.remove(&effect).unwrap_or_else(|| self.start(effect, inputs.clone()));
            self.effects.insert(effect, work);
        }
    }

    fn start(&self, effect: Effect, inputs: Inputs) -> AbortOnDropHandle<()> {
        let (leader, run) = (self.leader.clone(), &self.run);
        let attempt = |task| Attempt { leader: leader.clone(), dispatch: run.dispatch(task), inputs: inputs.clone() };
        AbortOnDropHandle::new(match effect {
            Effect::Dispatch { task, .. } => {
                let trace = spans::of_send(spans::of_attempt(&run.start, &run.address(task).key()));
                tokio::spawn(Box::pin(attempt(task).see_through(Some(trace.to_string()), task < self.first_own_task)))
            }
            Effect::Think { task, .. } => {
                let question = Question::of(&leader, run).expect("only a team thinks");
                tokio::spawn(attempt(task).think(question, spans::of_attempt(&run.start, &run.address(task).key())))
            }
            Effect::Remember => {
                let (session, seed) = (run.start.session.clone().unwrap_or_default(), run.start.seed.clone());
                let changes = run.for_session().cloned().unwrap_or_default();
                tokio::spawn(async move {
                    while let Err(error) =
                        persist("add to a session", || leader.bus.add_to_session(&session, &seed, &changes)).await
                    {
                        tracing::error!("{error}");
                        sleep(leader.bus.limits.lease.0).await;
                    }
                    let _ = inputs.send(Input::Remembered.into());
                })
            }
            Effect::Abort { task, .. } => tokio::spawn(attempt(task).abort(run.cancellation(task))),
            Effect::Notify { wait } => {
                let (root, waiting) = (run.start.root_id.clone(), run.waiting(wait));
                tokio::spawn(async move {
                    leader.notify(&root, waiting).await;
                    let _ = inputs.send(Input::Notified { wait }.into());
                })
            }
        })
    }

    async fn hear(&self, news: News) -> Result<Option<Input>> {
        let News::Frame(frame) = news else { return Ok(None) };
        let asked = if matches!(frame.body, Body::Cancel(_)) { &frame.to } else { &frame.from };
        let Some(task) = self.run.in_flight(&frame.address).filter(|task| self.run.answerer(*task) == asked) else {
            return Ok(None);
        };
        let (bus, attempt) = (&self.leader.bus, frame.address.attempt);
        Ok(match &frame.body {
            Body::Ack(ack) => Some(Input::Acked {
                task,
                attempt,
                replica: crate::text::clip(&ack.replica, 200),
                extensions: ack.extensions,
            }),
            Body::Result(_) => Some(self.leader.returned(task, &frame).await?),
            Body::Progress(progress) if progress.chunk.is_some() && self.run.keeps_agents_quiet() => None,
            Body::Progress(progress) => {
                bus.tell_watchers(
                    &frame.address,
                    Progress { step: Some(self.run.step_of(task).to_owned()), ..progress.clone() },
                )
                .await;
                None
            }
            // Another owner has put it there. This one finds that out when it tries to log it, and stops.
            Body::Cancel(_) if !self.effects.contains_key(&Effect::Abort { task, attempt }) => {
                Some(self.leader.returned(task, &frame).await?)
            }
            // The effect that put a CANCEL in the slot has more to do first.
            _ => None,
        })
    }

    /// The slot in which a nested run's parent waits for its result.
    fn parent_slot(&self) -> Option<Address> {
        let start = &self.run.start;
        let run = start.parent.as_ref()?.run_id.clone();
        Some(Address {
            root: start.root_id.clone(),
            run,
            task: start.run_id.clone(),
            attempt: 1,
            session: start.session.clone(),
        })
    }

    /// A parent fills the slot and then sends CANCEL; a nested run writes its log and then reads the slot. So at
    /// least one of them sees the other, even when the CANCEL comes before there is a run to claim.
    async fn heed_parent(&mut self) -> Result<Appended> {
        if let Some(slot) = self.parent_slot().filter(|_| self.run.finished.is_none())
            && let Some(Frame { body: Body::Cancel(cancel), .. }) =
                persist("read a slot", || self.leader.bus.read_slot(LEADER, &slot)).await?
        {
            self.decide(vec![self.claim_input(), Input::Cancel { reason: cancel.reason }]);
        }
        self.commit().await
    }

    async fn list_once(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.listed, true) {
            self.list().await?;
        }
        Ok(())
    }

    /// Brings the index up to date. A parent that has seen this run parked may be parked itself, so it is woken.
    async fn list(&self) -> Result<()> {
        let (start, status) = (&self.run.start, self.run.status());
        let listing = Listing {
            run_id: start.run_id.clone(),
            root_id: start.root_id.clone(),
            target: start.target.clone(),
            status,
            created_at: start.created_at,
            updated_at: Timestamp::now(),
            first_sequence: self.log.first,
            last_sequence: self.log.last,
            message: None,
            received: start.received.clone(),
        };
        persist("write the index", || self.leader.bus.list(&listing)).await?;
        match &start.parent {
            Some(parent) if self.run.was_ever_parked() && status != RunStatus::Waiting => {
                self.leader.wake(&start.root_id, &parent.run_id, "a nested run has moved on").await
            }
            _ => Ok(()),
        }
    }

    /// The run is finished or parked. All of this may be done twice, and is, if the replica dies before its ack.
    async fn release(&self) -> Result<Disposal> {
        let (bus, run, start) = (&self.leader.bus, &self.run, &self.run.start);
        match (&run.finished, run.deadline()) {
            (Some(finished), deadline) => {
                if let Some(slot) = self.parent_slot() {
                    let mut outcome = finished.outcome.clone();
                    outcome.metadata.received.clone_from(&start.received);
                    let result = Body::Result(Box::new(outcome));
                    persist("store a nested run's result", || bus.fill_slot(LEADER, &slot, result.clone())).await?;
                } else if run.needed_a_person() {
                    persist("write the index", || bus.mark_attention(&start.root_id, false)).await?;
                }
                if deadline.is_some() && run.was_ever_parked() {
                    persist("clear an alarm", || bus.clear_alarm(&start.root_id, &start.run_id)).await?;
                }
                spans::run(run);
                let (run_id, trace_id) = (start.run_id.as_str(), start.trace.split('-').nth(1));
                tracing::info!(run_id, trace_id, "{} is {}", crate::text::printable(&start.target), finished.status);
            }
            (None, Some(at)) => {
                let alarm = Alarm { at, root_id: start.root_id.clone(), run_id: start.run_id.clone() };
                persist("set an alarm", || bus.set_alarm(&alarm)).await?;
            }
            (None, None) => {}
        }
        self.list().await?;
        Ok(Disposal::Ack)
    }

    /// Another owner has claimed the run. If it did so under this very message, the message is its lease now.
    async fn let_go(&mut self) -> Result<Disposal> {
        self.effects.clear();
        let (_, run) = self.leader.read(&self.run.start.root_id, &self.run.start.run_id).await?;
        let elsewhere = run.is_some_and(|run| run.owner().is_some_and(|(_, message)| message != self.message));
        Ok(if elsewhere { Disposal::Ack } else { Disposal::Leave })
    }
}
