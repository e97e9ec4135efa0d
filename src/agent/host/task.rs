//! The path of one task, from its delivery to its stored result. See `Host` for the order of the calls.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::Instrument;

use super::isolation::IsolationGuard;
use super::job::{Activity, Job, WorkerStarts};
use super::logs::EndedJob;
use super::operations::{Operations, Reported};
use super::payloads::{LoadResult, Loaded};
use super::starts::Starts;
use super::state::Host;
use super::telemetry::ProcessedTask;
use super::watchdog::run_with_watchdog;
use crate::bus::{Delivery, HealthIssue, OutgoingText, retry_forever};
use crate::error::{ErrorKind, Result};
use crate::protocol::{
    Address, Body, Cause, Frame, Interruption, LEADER, Mismatch, Outcome, Payload, Refusal, Sealed, Side, StartRecord,
    Status, TaskBody, TaskError, Timestamp, Violation, code, new_id,
};
use crate::replica::{AckAction, HeldAttempt, Permit};
use crate::sync::lock;
use crate::telemetry::TraceParent;
use crate::text::printable;

/// A task that takes longer than this from the look at its result slot to its start looks again.
const RECHECK_AFTER: Duration = Duration::from_millis(20);

/// A task that is older than this may have been cancelled or sent again in ways that the replica cannot see.
const NEW_FOR: Duration = Duration::from_millis(500);

/// One replica's work on one attempt.
struct Attempt<'a> {
    delivery: &'a Delivery,
    hold: &'a HeldAttempt,
    permit: &'a mut Permit,
    frame: &'a Frame,
    task: &'a TaskBody,
    trace: TraceParent,
    /// When the result slot was known to be empty.
    looked_at: Instant,
    /// The starts during this delivery that gave no result.
    own_starts: Vec<StartRecord>,
    /// Keeps the payloads' memory reserved until the result is stored.
    loaded: Option<Loaded>,
    /// Kept as long, or the next suspect could kill the process first, and this task would get the blame.
    isolation_guard: Option<IsolationGuard<'a>>,
}

/// How the wait for an attempt ended.
enum Turn {
    /// This replica holds the attempt, and should run it.
    Acquired(HeldAttempt),
    /// The attempt has a result, or was cancelled.
    AlreadyDone,
}

/// Whether a task's payloads could be loaded.
enum Input {
    Ready(Loaded),
    /// The attempt ends with this outcome, and the handler is not called.
    Failed(Box<Outcome>),
}

impl Host {
    pub async fn handle_task(self: Arc<Self>, delivery: Delivery, permit: Permit) -> AckAction {
        let (frame, mut task) = match self.open_task(&delivery) {
            Ok(opened) => opened,
            Err(refusal) => {
                self.report_refusal(&delivery, &refusal);
                self.bus.dead_letters().record(&delivery.raw, &refusal).await;
                return AckAction::Ack;
            }
        };
        self.bus.health.clear(HealthIssue::RefusedTask);
        if let Some(context) = &mut task.context {
            if !self.agent.request {
                context.request = Payload::default();
            } else if let Some(recorded) = task.replay.as_ref().and_then(|replay| replay.request.as_ref()) {
                context.request = Payload::reference(recorded.blob.clone());
            }
        }
        let span = tracing::info_span!(
            "task",
            run_id = frame.address.run.as_str(),
            task_id = frame.address.task.as_str(),
            attempt = frame.address.attempt,
            trace_id = delivery.trace.as_deref().and_then(|trace| trace.split('-').nth(1))
        );
        self.process_task(&delivery, permit, &frame, &task).instrument(span).await.unwrap_or_else(|error| {
            tracing::error!("cannot work on a task: {error}");
            AckAction::HandBack(self.bus.limits.lease.0)
        })
    }

    fn open_task(&self, delivery: &Delivery) -> Result<(Frame, TaskBody), Refusal> {
        let (frame, task) = self.bus.frames().open_task(&delivery.raw)?;
        self.bus.frames().check_fresh(&frame, &delivery.raw)?;
        Ok((frame, task))
    }

    /// With a wrong key or clock, the replica refuses the leader's tasks again and again. So the health probe gives
    /// the reason, until a task is accepted.
    fn report_refusal(&self, delivery: &Delivery, refusal: &Refusal) {
        let is_misconfigured = matches!(refusal.cause, Cause::UnknownKey | Cause::RetiredKey | Cause::Stale);
        if is_misconfigured && Sealed::unverified(&delivery.raw.payload).is_ok_and(|sealed| sealed.signer == LEADER) {
            let problem = format!("it refuses the leader's tasks: {}", refusal.detail);
            self.bus.health.report(HealthIssue::RefusedTask, &problem, Some(self.bus.limits.heartbeat.0 * 60));
        }
    }

    async fn process_task(
        &self,
        delivery: &Delivery,
        mut permit: Permit,
        frame: &Frame,
        task: &TaskBody,
    ) -> Result<AckAction> {
        let address = &frame.address;
        let turn = self.replica.stopping.run_until_cancelled(self.await_turn(delivery, &mut permit, frame, task)).await;
        let hold = match turn.transpose()? {
            Some(Turn::Acquired(hold)) => hold,
            Some(Turn::AlreadyDone) => return Ok(AckAction::Ack),
            // The replica is stopping.
            None => {
                Starts::read(&self.bus, delivery, address).await?.hand_back(Vec::new()).await?;
                return Ok(AckAction::HandBack(Duration::ZERO));
            }
        };
        let looked_at = Instant::now();
        let mut starts = Starts::read(&self.bus, delivery, address).await?;
        let parent = delivery.trace.as_deref().and_then(TraceParent::parse);
        // The leader can derive the same span id, and emits the span itself if this replica dies.
        let trace =
            parent.map_or_else(|| TraceParent::derive(None, &new_id()), |parent| parent.child(&self.replica.id));
        let taken_at = Timestamp::now();
        let mut attempt = Attempt {
            delivery,
            hold: &hold,
            permit: &mut permit,
            frame,
            task,
            trace,
            looked_at,
            own_starts: Vec::new(),
            loaded: None,
            isolation_guard: None,
        };
        let outcome = self.prepare_and_run(&mut attempt, &mut starts).await?;
        let processed = ProcessedTask { frame, task, queued_at: delivery.raw.time, taken_at, parent, trace };
        self.record_telemetry(processed, outcome.as_ref());
        // An interrupted task goes back even if it was cancelled: the next replica learns that from the result slot.
        let Some(mut outcome) = outcome else {
            starts.hand_back(attempt.own_starts).await?;
            return Ok(AckAction::HandBack(Duration::ZERO));
        };
        outcome.metadata.replica = Some(self.replica.id.clone());
        outcome.metadata.agent_version = self.replica.agent_version().map(|known| known.version);
        outcome.metadata.starts = [starts.earlier, attempt.own_starts].concat();
        if let (Some(error), None) = (&outcome.error, &outcome.suspension) {
            tracing::warn!("failed: {}", printable(&error.message));
        }
        let result = Body::Result(Box::new(outcome));
        retry_forever("store a result", || self.bus.results().create(self.bus.identity(), address, result.clone()))
            .await?;
        Ok(AckAction::Ack)
    }

    async fn is_done(&self, address: &Address) -> Result<bool> {
        Ok(retry_forever("look for a result", || self.bus.results().get(self.bus.identity(), address)).await?.is_some())
    }

    /// Whether the attempt's result slot is known to be empty without a look, which would take a tenth of a quick run's
    /// time. The leader has sent the attempt for the first time and just now, the broker has dropped any copy and has
    /// not delivered it before, and no cancel has been announced meanwhile.
    fn is_surely_new(&self, delivery: &Delivery, frame: &Frame, task: &TaskBody, key: &str) -> bool {
        task.first_send
            && delivery.first_delivery_of.as_deref() == Some(key)
            && Timestamp::now().since(frame.timestamp) < NEW_FOR
            && !self.replica.has_had_cancel_within(self.bus.limits.lease.0)
    }

    /// Waits until no other replica is working on the attempt, or until the attempt has a result.
    ///
    /// After an outage, the broker redelivers tasks that are still running. Handing such a task back would use up its
    /// deliveries, and acknowledging it would lose it if its holder then died. So this replica keeps the lease and
    /// waits, without a permit.
    async fn await_turn(
        &self,
        delivery: &Delivery,
        permit: &mut Permit,
        frame: &Frame,
        task: &TaskBody,
    ) -> Result<Turn> {
        let address = &frame.address;
        let key = address.key();
        let is_held = || self.is_held_elsewhere(&key);
        loop {
            let link = self.bus.link();
            // After an outage, the other replicas need time to say in their heartbeats what they hold. A replica that
            // has started during the outage knows of it only from their silence.
            let is_from_before_outage = match link.restored_at {
                Some(restored) => delivery.raw.time < restored,
                None => link.since.elapsed() < self.peers.grace() && self.has_peer_silent_since(delivery.raw.time),
            };
            if is_from_before_outage {
                sleep_until(link.since + self.peers.grace()).await;
            }
            if !is_held() {
                permit.reacquire().await;
                if let Some(hold) = self.replica.hold(&key).filter(|_| !is_held()) {
                    let is_done = !self.is_surely_new(delivery, frame, task, &key) && self.is_done(address).await?;
                    return Ok(if is_done { Turn::AlreadyDone } else { Turn::Acquired(hold) });
                }
            }
            permit.release();
            if self.is_done(address).await? {
                return Ok(Turn::AlreadyDone);
            }
            sleep(self.bus.limits.renewal() / 5).await;
        }
    }

    /// Returns `None` if the attempt was cancelled, is to be handed back, or has been given a result elsewhere.
    ///
    /// A count of crashes cannot tell a task that kills its process from the tasks that die with it. So a task that has
    /// been in several crashes runs alone.
    async fn prepare_and_run<'a>(
        &'a self,
        attempt: &mut Attempt<'a>,
        starts: &mut Starts<'_>,
    ) -> Result<Option<Outcome>> {
        let limit = self.bus.limits.deliveries.get();
        let address = &attempt.frame.address;
        if starts.crashes() >= limit {
            let detail =
                format!("the task was started {limit} times (`limits.deliveries`), and its process died each time");
            return Ok(Some(
                self.refuse(attempt.delivery, code::CRASH_LOOP, Refusal::new(Cause::CrashLoop, detail)).await,
            ));
        }
        let is_suspect = starts.crashes() >= Starts::crashes_before_isolation(&self.bus);
        let prepared = async {
            let guard = self.isolation.acquire(is_suspect).await;
            (guard, self.load_input(attempt.delivery, attempt.frame, attempt.task).await)
        };
        let (isolation_guard, input) = tokio::select! {
            biased;
            () = attempt.hold.cancelled.cancelled() => return Ok(None),
            () = self.replica.stopping.cancelled() => return Ok(None),
            prepared = prepared => prepared,
        };
        attempt.isolation_guard = Some(isolation_guard);
        match input? {
            Input::Ready(loaded) => attempt.loaded = Some(loaded),
            Input::Failed(outcome) => return Ok(Some(*outcome)),
        }
        starts.begin(self.start_record(Timestamp::now(), Interruption::ReplicaLost)).await?;
        // Each step since the look may have waited out an outage, after which another replica may store the result.
        if attempt.looked_at.elapsed() > RECHECK_AFTER && self.is_done(address).await? {
            return Ok(None);
        }
        Ok(self.run_handler(attempt, is_suspect, !starts.earlier.is_empty()).await)
    }

    async fn load_input(&self, delivery: &Delivery, frame: &Frame, task: &TaskBody) -> Result<Input> {
        if let Err(refusal) = retry_forever("check a task's input", || self.bus.frames().check_limits(frame)).await? {
            return Ok(Input::Failed(Box::new(self.refuse(delivery, code::REFUSED, refusal).await)));
        }
        let refusal = match retry_forever("load a task's input", || self.loader.load(&frame.address.root, task)).await {
            Ok(LoadResult::Loaded(loaded)) => return Ok(Input::Ready(loaded)),
            Ok(LoadResult::TooLarge(why)) => {
                let cause = format!("the input {why}; give `{}` more memory and retry the run", self.bus.identity());
                return Ok(Input::Failed(Box::new(Outcome::failed(TaskError::permanent(code::LIMIT, cause)))));
            }
            Err(error) if error.kind() == ErrorKind::Unreadable => Refusal::new(Cause::Unreadable, error.message()),
            Err(error) => return Err(error),
        };
        Ok(Input::Failed(Box::new(self.refuse(delivery, code::REFUSED, refusal).await)))
    }

    fn start_record(&self, started_at: Timestamp, ended: Interruption) -> StartRecord {
        StartRecord { replica: Some(self.replica.id.clone()), started_at: Some(started_at), ended }
    }

    /// Records a dead letter, and returns the outcome that fails the attempt.
    async fn refuse(&self, delivery: &Delivery, code: &str, refusal: Refusal) -> Outcome {
        self.bus.dead_letters().record(&delivery.raw, &refusal).await;
        Outcome::failed(TaskError::permanent(code, refusal.detail))
    }

    /// Returns `None` if the task was cancelled, or the replica stopped before the handler could finish.
    async fn run_handler(&self, attempt: &mut Attempt<'_>, is_suspect: bool, is_repeat: bool) -> Option<Outcome> {
        let Attempt { hold, frame, task, trace, .. } = *attempt;
        if hold.cancelled.is_cancelled() || self.replica.stopping.is_cancelled() {
            return None;
        }
        let admitted = match self.interface.accepts.admit(&self.catalog, task.contract.as_ref(), &task.input) {
            Ok(admitted) => admitted,
            Err(error) => return Some(Outcome::failed(error.into())),
        };
        let (progress, reports) = mpsc::channel(256);
        let resumption = task.resumption.as_deref();
        let journal = resumption.map_or(0, |resumption| resumption.journal);
        let operations = Operations::new(journal, self.bus.limits.suspend_after.0);
        let (reported, sent) = Reported::read(resumption.and_then(|resumption| resumption.reported.as_ref()));
        let text = OutgoingText::new(sent, self.bus.limits.payload.0);
        let job = Job {
            address: frame.address.clone(),
            suspensions: resumption.map_or(0, |resumed| frame.address.attempt.saturating_sub(resumed.attempt.max(1))),
            step: task.step.clone(),
            input: admitted.payload.clone(),
            contract: admitted.contract.clone(),
            context: task.context.clone().unwrap_or_default(),
            shared: task.shared.clone(),
            tokens_left: task.tokens_left,
            origin: task.origin.clone(),
            replay: task.replay.clone().map(Arc::from),
            trace,
            resources: self.resources.clone(),
            activity: Arc::new(Activity::new(operations, reported, text, hold.delay.clone())),
            progress,
            cancelled: hold.cancelled.child_token(),
        };
        let started_at = Timestamp::now();
        let activity = job.activity.clone();
        let ended = EndedJob { address: &frame.address, attempt: job.attempt(), activity: &activity, is_repeat };
        lock(&activity.starts).is_suspect = is_suspect;
        let allowed = task.timeout_ms.map_or(self.agent.timeout.0, Duration::from_millis);
        let suspended = self.operations.serve(
            &self.replica,
            &frame.address,
            &activity.operations,
            attempt.permit,
            &activity.waiting,
        );
        let outcome =
            run_with_watchdog(&self.replica, &self.handlers.task, job, reports, is_repeat, allowed, suspended).await;
        let timed_out = |outcome: &Outcome| outcome.error.as_ref().is_some_and(|error| error.code == code::TIMEOUT);
        if outcome.as_ref().is_none_or(timed_out) && !self.replica.drain_expired.is_cancelled() {
            self.replica.list_overrun(frame.address.key(), Arc::<Activity>::downgrade(&activity));
        }
        let WorkerStarts { died, current, .. } = std::mem::take(&mut *lock(&activity.starts));
        attempt.own_starts.extend(died.iter().map(|at| self.start_record(*at, Interruption::WorkerDied)));
        // If a worker died and the job was started again, only its last start counts as the running time.
        let last_start = if died.is_empty() { Some(started_at) } else { current };
        let Some(outcome) = outcome else {
            attempt.own_starts.extend(last_start.map(|at| self.start_record(at, Interruption::HandedBack)));
            self.store_log(&ended, None).await;
            return None;
        };
        let mut outcome = self.check_output(outcome);
        if let Some(suspension) = &mut outcome.suspension {
            suspension.reported = lock(&activity.reported).to_payload(activity.text.sent());
        } else if activity.text.is_cut() {
            outcome
                .caveats
                .push("the streamed text was longer than `limits.payload`, so its end is missing".to_owned());
        }
        if task.replay.is_some() && !lock(&activity.sent_messages).is_empty() {
            outcome.caveats.push("its messages were not sent, because this is a replay".to_owned());
        }
        let started_at = last_start.unwrap_or(started_at);
        outcome.metadata.usage = lock(&activity.usage).if_any();
        outcome.metadata.started_at = Some(started_at);
        outcome.metadata.duration_ms = Some(Timestamp::now().since(started_at).as_millis() as u64);
        outcome.metadata.received = admitted.received(task.producer.as_deref());
        if let Some(error) = &mut outcome.error {
            error.message = self.secrets.redact(&error.message);
        }
        self.store_log(&ended, Some(&outcome)).await;
        Some(outcome)
    }

    /// Turns an outcome into a failure if it exceeds a limit or breaks the agent's contract.
    fn check_output(&self, mut outcome: Outcome) -> Outcome {
        if outcome.status == Status::Failed {
            return outcome;
        }
        if let Err(why) = self.check_output_size(&outcome) {
            return Outcome::failed(TaskError::permanent(code::LIMIT, why));
        }
        let contract = self.interface.produces.as_ref();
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

    fn check_output_size(&self, outcome: &Outcome) -> Result<(), String> {
        for payload in outcome.payloads() {
            self.bus.limits.admit(payload).map_err(|why| format!("the output {why}"))?;
        }
        outcome.check_size().map_err(|why| format!("the result is too large: {why}"))
    }
}
