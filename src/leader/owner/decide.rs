//! Calling the run logic, and holding the run's payloads in memory only while its decisions need them.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout_at};

use super::Owner;
use crate::bus::{Loading, retry_forever};
use crate::error::{Error, Result};
use crate::leader::crash_loop::{Stage, Strike};
use crate::protocol::{TaskError, Timestamp, code};
use crate::run::{Env, Input};

/// The shortest time for which an idle run keeps its payloads, if no other run waits for the memory.
const MIN_IDLE_TIME: Duration = Duration::from_millis(500);

impl Owner {
    /// Calls [`Owner::load_and_decide`], under a [`Strike`] if the run is a suspect and the decision reads payloads.
    pub(super) async fn decide_with_crash_guard(&mut self, inputs: Vec<Input>) -> Result<()> {
        let is_suspect = self.suspect_until.is_some_and(|until| Instant::now() < until);
        if !is_suspect || !self.needs_payloads(&inputs, Timestamp::now()) {
            return self.load_and_decide(inputs).await;
        }
        let leader = self.leader.clone();
        let address = self.address();
        let strike = Box::pin(Strike::add(&leader, address, Stage::Decision, || self.release_payloads())).await?;
        let events_before = self.unlogged.len();
        let decided = Box::pin(self.load_and_decide(inputs)).await;
        let has_advanced = self.unlogged[events_before..].iter().any(|(_, event)| !event.can_be_logged_later());
        strike.remove(if has_advanced { &[Stage::Decision] } else { &[] }).await?;
        decided
    }

    /// Loads the payloads if the decision needs them, decides, and adds the new events to `unlogged`. The caller must
    /// start the effects that follow from the decision before it releases the payloads.
    pub(super) async fn load_and_decide(&mut self, mut inputs: Vec<Input>) -> Result<()> {
        let mut now = Timestamp::now();
        let needs_payloads = self.needs_payloads(&inputs, now);
        if needs_payloads {
            self.payloads.add(self.run.take_new_payloads());
            self.payloads.add(inputs.iter().flat_map(Input::payloads).cloned());
            let was_loaded = self.payloads.is_reserved();
            if let Loading::TooLarge(why) = self.load_payloads().await? {
                // An undo cannot be failed, so the run halts until a leader has the memory for it.
                if self.run.is_ending() {
                    let cause =
                        format!("run {} cannot undo its work, because its payloads {why}", self.run.start.run_id);
                    return Err(Error::system(cause).help("give the leader more memory"));
                }
                let cause = format!("the run's payloads {why}; give the leader more memory and retry the run");
                inputs.push(Input::Fail(TaskError::permanent(code::LIMIT, cause)));
            }
            now = Timestamp::now();
            if !was_loaded {
                self.payloads_loaded_at = Instant::now();
            }
        }
        let env = Env { now, system: &self.leader.project.system, fleet: &*self.leader };
        self.unlogged.extend(self.run.decide(&env, inputs).into_iter().map(|event| (now, event)));
        if needs_payloads {
            self.payloads_used_at = Instant::now();
        }
        Ok(())
    }

    /// A run that may read payloads at all does so for an input, or for a timer that is due.
    fn needs_payloads(&self, inputs: &[Input], now: Timestamp) -> bool {
        if !self.run.may_read_payloads(inputs) {
            return false;
        }
        inputs.iter().any(Input::reads_payloads)
            || self.run.next_alarm(self.leader.bus.limits.lease.0).is_some_and(|at| at <= now)
    }

    async fn load_payloads(&mut self) -> Result<Loading> {
        let bus = &self.leader.bus;
        let memory_waiters = &self.queue.memory_waiters;
        // The mutex is never contended. It lets each try of the closure borrow these two fields mutably.
        let fields = tokio::sync::Mutex::new((&mut self.payloads, &mut self.run));
        retry_forever("load a run's payloads", || async {
            let (payloads, run) = &mut *fields.lock().await;
            payloads.load(bus, Some(memory_waiters), || run.drop_parsed()).await
        })
        .await
    }

    /// Resolves when the run should release its payloads: once it has been idle for a while, or once another run waits
    /// for memory and this one has held them for as long as loading them takes. The idle time grows with each release,
    /// so that loading stays a small part of the run's time.
    pub(super) fn payload_release_timer(&self) -> impl Future<Output = ()> + use<> {
        let bus = self.leader.bus.clone();
        // A byte takes about a nanosecond to fetch and parse.
        let load_time = Duration::from_nanos(self.payloads.bytes());
        let extra_idle_time = load_time * (2_u32.pow(self.payload_releases.min(5)) - 1);
        let idle_at = self.payloads_used_at + MIN_IDLE_TIME + extra_idle_time;
        let hold_at_least_until = self.payloads_loaded_at + load_time;
        async move {
            let wanted_by_another = async {
                sleep_until(hold_at_least_until).await;
                bus.memory.wanted().await;
            };
            let _ = timeout_at(idle_at, wanted_by_another).await;
        }
    }

    pub(super) fn release_payloads(&mut self) {
        self.payloads.add(self.run.take_new_payloads());
        self.payloads.release();
        self.run.drop_parsed();
        self.payload_releases += 1;
    }
}
