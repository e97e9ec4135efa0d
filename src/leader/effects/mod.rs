//! What an owner does outside, and what it hears from there.

mod attempt;
pub(super) mod model_call;
pub(super) mod notify;

use std::sync::Arc;

use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::Leader;
use super::owner::{Batch, LAG, Mailbox, Owner};
use super::telemetry::spans;
use crate::bus::{Notification, retry_forever};
use crate::error::Result;
use crate::protocol::{Ack, Body, LEADER, Progress, Timestamp};
use crate::run::{Effect, Input};
use attempt::{Attempt, Reporter};
use model_call::Question;

/// An effect that is going on. Dropping it stops it.
pub(super) struct Running {
    pub number: u64,
    look_now: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

/// Passing on progress is the one thing that an owner does without the log, so it has a fence of its own. A new owner
/// announces its claim among the agents' frames: the old one relays what comes before that, and the new one what comes
/// after. In case the announcement is lost, an owner that relays also looks at the log now and then.
pub(super) struct Relay {
    /// Set until it has heard its own announcement, or has given up on that.
    begins_at: Option<Instant>,
    checked_at: Instant,
    connection: Option<Timestamp>,
}

impl Relay {
    pub fn new(leader: &Leader) -> Self {
        Self { begins_at: None, checked_at: Instant::now(), connection: leader.bus.link().restored_at }
    }
}

impl Owner {
    /// Starts the effects that the state calls for, and stops those that it no longer does.
    pub async fn perform(&mut self, mailbox: &Mailbox) -> Result<()> {
        let effects = self.run.effects();
        let is_new = |effect: &&Effect| !self.effects.contains_key(effect);
        let new_waits: Vec<usize> = effects
            .iter()
            .filter(is_new)
            .filter_map(|effect| if let Effect::Notify { wait } = effect { Some(*wait) } else { None })
            .collect();
        if !new_waits.is_empty() {
            Box::pin(self.index_waits(new_waits)).await?;
        }
        let mut running = std::mem::take(&mut self.effects);
        for effect in effects {
            let work = running.remove(&effect).unwrap_or_else(|| {
                self.effects_started += 1;
                let reporter =
                    Reporter { mailbox: mailbox.clone(), effect: self.effects_started, look_now: Arc::default() };
                Running {
                    number: self.effects_started,
                    look_now: reporter.look_now.clone(),
                    _task: self.start(effect, reporter),
                }
            });
            self.effects.insert(effect, work);
        }
        Ok(())
    }

    fn start(&self, effect: Effect, reporter: Reporter) -> AbortOnDropHandle<()> {
        let (leader, run) = (self.leader.clone(), &self.run);
        let attempt = |dispatch| Attempt::new(&self.leader, dispatch, reporter.clone());
        AbortOnDropHandle::new(match effect {
            Effect::Dispatch { task, .. } => {
                let trace = spans::of_send(spans::of_attempt(&run.start, &run.address(task).key()));
                let dispatch = run.dispatch(task);
                let inherited = task < self.first_own_task || dispatch.message.is_some();
                tokio::spawn(Box::pin(attempt(dispatch).see_through(Some(trace.to_string()), inherited)))
            }
            Effect::CallModel { task, .. } => {
                let question = Question::of(&leader, run).expect("only a team thinks");
                tokio::spawn(
                    attempt(run.dispatch(task))
                        .think(question, spans::of_attempt(&run.start, &run.address(task).key())),
                )
            }
            Effect::SaveSession => {
                let (session, seed) = (run.start.session.clone().unwrap_or_default(), run.start.seed.clone());
                let (changes, position) =
                    (run.for_session().cloned().unwrap_or_default(), run.start.session_position.unwrap_or(0));
                tokio::spawn(async move {
                    while let Err(error) = retry_forever("add to a session", || {
                        leader.bus.sessions().append(&session, &seed, &changes, position)
                    })
                    .await
                    {
                        tracing::error!("{error}");
                        sleep(leader.bus.limits.lease.0).await;
                    }
                    reporter.tell(Input::SessionSaved);
                })
            }
            Effect::Abort { task, .. } => tokio::spawn(attempt(run.whereabouts(task)).abort(run.cancellation(task))),
            Effect::Notify { wait } => {
                let (root, notice) = (run.start.root_id.clone(), leader.notice(run, wait));
                tokio::spawn(async move {
                    leader.notify(&root, notice).await;
                    reporter.tell(Input::Notified { wait });
                })
            }
        })
    }

    pub async fn announce_claim(&mut self) {
        self.relay.begins_at = Some(Instant::now() + 4 * LAG);
        let ack = Ack { replica: self.leader.replica.id.clone(), extensions: 0 };
        self.leader.bus.live().send_to_leader(&self.address(), Body::Ack(ack)).await;
    }

    pub async fn hear(&mut self, news: Notification, batch: &mut Batch) -> Result<()> {
        let Notification::Frame(frame) = news else { return Ok(()) };
        if let Body::Ack(ack) = &frame.body
            && frame.from == LEADER
        {
            match self.run.in_flight(&frame.address) {
                // A nested run has parked.
                Some(task) => {
                    let running = self.effects.get(&Effect::Dispatch { task, attempt: frame.address.attempt });
                    running.inspect(|running| running.look_now.notify_one());
                }
                None if frame.address.task != frame.address.run => {}
                None if ack.replica == self.leader.replica.id => self.relay.begins_at = None,
                None => batch.is_superseded |= !self.is_current().await?,
            }
            return Ok(());
        }
        let asked = if matches!(frame.body, Body::Cancel(_)) { &frame.to } else { &frame.from };
        let Some(task) = self.run.in_flight(&frame.address).filter(|task| self.run.answerer(*task) == asked) else {
            return Ok(());
        };
        let attempt = frame.address.attempt;
        match &frame.body {
            Body::Ack(ack) => {
                let replica = crate::text::clip(&ack.replica, 200);
                batch.inputs.push(Input::Acked { task, attempt, replica, extensions: ack.extensions });
            }
            Body::Result(_) => batch.inputs.push(self.leader.returned(task, &frame).await?),
            Body::Progress(progress) if progress.chunk.is_some() && self.run.keeps_agents_quiet() => {}
            Body::Progress(progress) if self.may_relay(batch).await? => {
                let progress =
                    Progress { step: Some(self.run.step_of(task).to_owned()), wake: None, ..progress.clone() };
                self.leader.bus.live().send_to_watchers(&frame.address, progress).await;
            }
            // Another owner has put it there. This one finds that out when it tries to log it, and stops.
            Body::Cancel(_) if !self.effects.contains_key(&Effect::Abort { task, attempt }) => {
                batch.inputs.push(self.leader.returned(task, &frame).await?);
            }
            // The effect that put a CANCEL in the slot has more to do first.
            _ => {}
        }
        Ok(())
    }

    async fn may_relay(&mut self, batch: &mut Batch) -> Result<bool> {
        let (lease, connection) = (self.leader.bus.limits.lease.0, self.leader.bus.link().restored_at);
        if !batch.is_superseded && (self.relay.checked_at.elapsed() > lease / 2 || self.relay.connection != connection)
        {
            batch.is_superseded = !self.is_current().await?;
            (self.relay.checked_at, self.relay.connection) = (Instant::now(), connection);
        }
        Ok(!batch.is_superseded && self.relay.begins_at.is_none_or(|at| at <= Instant::now()))
    }
}
