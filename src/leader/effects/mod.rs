//! Performing a run's effects: the work outside the run that its state calls for.
//!
//! Each [`Effect`] runs as a tokio task of its own, and reports [`Input`]s to the owner's mailbox. It never touches the
//! run's state or its log.
//!
//! | Effect | File |
//! |---|---|
//! | `Effect::SendTask`, `Effect::CancelAttempt`, `Effect::StopNestedRun` | `attempt` |
//! | `Effect::SendSignal` | `leader::notice` |
//! | `Effect::CallModel` | `model_call` |
//! | `Effect::NotifyPerson` | `notify` |
//! | `Effect::QueueForKey`, `Effect::CheckKey`, `Effect::LeaveKey` | `keys` |
//! | `Effect::ReadSession` | `leader::submission` |
//! | `Effect::SaveSession` | `save_session` |
//!
//! To add an effect, add its variant to [`Effect`] in `run/`, return it from `Run::effects`, and add the `Input` that
//! reports its outcome. Then give it a file here, and an arm in [`Owner::spawn_effect`]. It must be safe to repeat and
//! to stop at any await, because a new owner starts every effect again.

mod attempt;
mod keys;
pub(super) mod model_call;
pub(super) mod notify;
mod save_session;

use std::sync::Arc;

use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use self::attempt::AttemptDriver;
use self::keys::KeyDriver;
use self::model_call::ModelRequest;
use self::save_session::SessionUpdate;
use super::owner::{Mailbox, MailboxItem, Owner};
use super::telemetry::spans;
use crate::bus::ControlNotice;
use crate::error::Result;
use crate::run::{Effect, Input};

/// The owner's handle on an effect. Dropping it stops the effect.
pub(super) struct RunningEffect {
    /// Tells this start of the effect from an earlier one that was stopped.
    pub id: u64,
    poll_requested: Arc<Notify>,
    _task: AbortOnDropHandle<()>,
}

impl RunningEffect {
    /// Makes the effect check the store now, and not at its next poll.
    pub fn poll_now(&self) {
        self.poll_requested.notify_one();
    }
}

/// An effect's link to its owner.
#[derive(Clone)]
struct Reporter {
    mailbox: Mailbox,
    effect_id: u64,
    /// Notified by [`RunningEffect::poll_now`].
    poll_requested: Arc<Notify>,
}

impl Reporter {
    /// The input is dropped if the owner has exited. That is safe, since the next owner finds everything in the store.
    fn report(&self, input: Input) {
        let _ = self.mailbox.send(Box::new(MailboxItem::Input { effect_id: self.effect_id, input }));
    }
}

impl Owner {
    /// Starts the effects that the run's state calls for, and stops those that it no longer does.
    pub async fn reconcile_effects(&mut self, mailbox: &Mailbox) -> Result<()> {
        let wanted = self.run.effects();
        let new_waits: Vec<usize> = wanted
            .iter()
            .filter_map(|effect| match effect {
                Effect::NotifyPerson { wait } if !self.effects.contains_key(effect) => Some(*wait),
                _ => None,
            })
            .collect();
        if !new_waits.is_empty() {
            Box::pin(self.index_waits(new_waits)).await?;
        }
        // The effects that are left in `previous` stop when it is dropped.
        let mut previous = std::mem::take(&mut self.effects);
        for effect in wanted {
            let running = previous.remove(&effect).unwrap_or_else(|| self.start_effect(effect, mailbox));
            self.effects.insert(effect, running);
        }
        Ok(())
    }

    fn start_effect(&mut self, effect: Effect, mailbox: &Mailbox) -> RunningEffect {
        self.effects_started += 1;
        let id = self.effects_started;
        let reporter = Reporter { mailbox: mailbox.clone(), effect_id: id, poll_requested: Arc::default() };
        let poll_requested = reporter.poll_requested.clone();
        RunningEffect { id, poll_requested, _task: self.spawn_effect(effect, reporter) }
    }

    fn spawn_effect(&self, effect: Effect, reporter: Reporter) -> AbortOnDropHandle<()> {
        let leader = self.leader.clone();
        let run = &self.run;
        AbortOnDropHandle::new(match effect {
            Effect::SendTask { task, .. } => {
                let trace =
                    spans::send_span(spans::attempt_span(&run.start, &run.span_key(task)), run.resumptions(task));
                let dispatch = run.dispatch(task);
                let may_be_sent = task < self.first_own_task || dispatch.message.is_some();
                let assigned_at = (!may_be_sent).then_some(self.last_append_at);
                let driver = AttemptDriver::new(leader, dispatch, reporter);
                tokio::spawn(Box::pin(driver.dispatch_and_report(Some(trace.to_string()), assigned_at)))
            }
            Effect::CallModel { task, .. } => {
                let request = ModelRequest::of(&leader, run).expect("only a team thinks");
                let driver = AttemptDriver::new(leader, run.dispatch(task), reporter);
                let trace = spans::attempt_span(&run.start, &run.span_key(task));
                tokio::spawn(driver.call_model_and_report(request, trace))
            }
            Effect::QueueForKey { request } => {
                tokio::spawn(KeyDriver::new(leader, run, request, reporter).queue_and_report())
            }
            Effect::CheckKey { request } => {
                tokio::spawn(KeyDriver::new(leader, run, request, reporter).check_and_report())
            }
            Effect::LeaveKey { request } => tokio::spawn(
                KeyDriver::new(leader, run, request, reporter).leave_and_report(run.timed_out_attempts(Some(request))),
            ),
            Effect::ReadSession => {
                let (session, plan) = (run.start.session.clone().unwrap_or_default(), run.start.plan.clone());
                tokio::spawn(async move {
                    reporter.report(match leader.session_for(&session, &plan).await {
                        Ok((shared, position)) => Input::SessionRead { shared, position },
                        Err(error) => Input::Fail(error),
                    });
                })
            }
            Effect::SaveSession => tokio::spawn(SessionUpdate::of(run).save_and_report(leader, reporter)),
            Effect::CancelAttempt { task, .. } => {
                let driver = AttemptDriver::new(leader, run.dispatch_for_cancel(task), reporter);
                tokio::spawn(driver.abort_and_report(run.cancellation(task), run.is_under_key(task)))
            }
            Effect::StopNestedRun { task } => {
                let driver = AttemptDriver::new(leader, run.dispatch_for_cancel(task), reporter);
                tokio::spawn(driver.stop_and_report(run.cancellation(task)))
            }
            Effect::SendSignal { message } => {
                let root = run.start.root_id.clone();
                let (to, body) = run.outgoing_signal(message).clone();
                let notice = ControlNotice::Signal { id: format!("{} {message}", run.start.run_id), body };
                tokio::spawn(async move {
                    while let Err(error) = leader.send_or_store_notice(&root, &to, notice.clone()).await {
                        tracing::error!("{error}");
                        tokio::time::sleep(leader.bus.limits.lease.0).await;
                    }
                    reporter.report(Input::SignalSent { message });
                })
            }
            Effect::NotifyPerson { wait } => {
                let root = run.start.root_id.clone();
                let notice = leader.build_notice(run, wait);
                tokio::spawn(async move {
                    leader.notify(&root, notice).await;
                    reporter.report(Input::Notified { wait });
                })
            }
        })
    }
}
