//! Checking a TASK that asks for a run, and building the [`Start`] that is the first event of the run's log.

use super::Leader;
use crate::bus::{HistoryLength, IndexRecord, Loading, Log, Raw, WorkingSet, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{
    Address, Body, Cause, Frame, KeyTicket, LEADER, Moved, OPERATOR, Payload, Refusal, Replay, Retry, TaskBody,
    TaskError, Timestamp, check_labels, code, owner_of,
};
use crate::run::replay::Recording;
use crate::run::{BASE_FOOTPRINT, Fleet, Parent, Run, Start, Undone, request_digest};
use crate::spec::Plan;
use crate::sync::lock;
use crate::telemetry::TraceParent;
use crate::text::clip;

/// A TASK that asks for a run. The run's id is the task's.
pub(super) struct Submission {
    pub frame: Frame,
    task: TaskBody,
    raw: Raw,
    trace: Option<TraceParent>,
    /// Who submitted the run, and when. For a copy that a leader has moved to a queue, this describes the first TASK.
    original: Moved,
}

impl Leader {
    /// Verifies a TASK, and checks that its sender may start such a run.
    pub(super) fn open_submission(&self, raw: &Raw, trace: Option<&str>) -> Result<Submission, Refusal> {
        let (frame, task) = self.bus.frames().open_task(raw)?;
        let address = &frame.address;
        let is_root = address.root == address.task && address.run == address.task;
        if task.run_target().is_none() {
            return Err(Refusal::new(Cause::Malformed, "a TASK for the leader needs a `target`"));
        }
        check_labels(&task.labels).map_err(|why| Refusal::new(Cause::Malformed, why))?;
        let has_leader_fields = task.plan.is_some()
            || task.depth.is_some()
            || task.shared.is_some()
            || task.moved.is_some()
            || !task.shared_keys.is_empty();
        if frame.from != LEADER && (!is_root || has_leader_fields) {
            return Err(Refusal::new(
                Cause::NotAllowed,
                "only the leader starts a nested run, or brings its own definitions",
            ));
        }
        if frame.from != LEADER && frame.from != OPERATOR && !self.agent_may_start(&frame, &task) {
            let why =
                format!("`{}` may start only its `may_start`, under ids of its own and in no session", frame.from);
            return Err(Refusal::new(Cause::NotAllowed, why));
        }
        // The parsed input is dropped until it is needed: even one that travels inline can take most of a megabyte.
        if raw.payload.len() > 4096 {
            task.input.release();
        }
        let original = task.moved.as_deref().cloned().unwrap_or_else(|| Moved {
            from: frame.from.clone(),
            message_id: frame.message_id.clone(),
            sequence: raw.sequence,
            stored_at: raw.time,
        });
        Ok(Submission { frame, task, raw: raw.clone(), trace: trace.and_then(TraceParent::parse), original })
    }

    fn agent_may_start(&self, frame: &Frame, task: &TaskBody) -> bool {
        let Some(agent) = self.project.system.agents.get(&frame.from) else { return false };
        owner_of(&frame.address.task) == Some(&frame.from)
            && frame.address.session.is_none()
            && task.retry.is_none()
            && task.replay.is_none()
            && task.target.as_ref().is_some_and(|target| agent.message_policy.may_start.contains(target))
    }

    /// Returns the start of the run, and an error if the run must fail at once. The broker has confirmed the submit, so
    /// even a request that is refused gets a run that says why. The input is left loaded in `payloads`.
    pub(super) async fn build_start(
        &self,
        submission: &Submission,
        payloads: &mut WorkingSet,
    ) -> Result<(Start, Option<TaskError>)> {
        let Submission { frame, task, raw, .. } = submission;
        let mut start = submission.partial_start();
        start.has_prelude = submission.has_prelude(self);
        start.ticket = self.usable_ticket(submission).await?;
        if let Err(refusal) = self.check_payloads(submission).await? {
            if !self.can_keep_input(submission).await {
                start.input = Payload::default();
            }
            return Ok((start, Some(self.record_refusal(raw, &refusal).await)));
        }
        payloads.add([task.input.clone()]);
        let queue = submission.queue_lane(self).map(|lane| self.admission.queue(lane));
        let memory_waiters = queue.as_ref().map(|queue| &queue.memory_waiters);
        // The mutex is never contended. It lets each try of the closure borrow the payloads mutably.
        let payloads = tokio::sync::Mutex::new(payloads);
        let load = || async { payloads.lock().await.load(&self.bus, memory_waiters, || ()).await };
        if let Loading::TooLarge(why) = retry_forever("load a run's input", load).await? {
            let cause = format!("the input {why}; give the leader more memory and retry the run");
            return Ok((start, Some(TaskError::permanent(code::LIMIT, cause))));
        }
        start.request = request_digest(submission.target(), &task.input);
        if let Err(refusal) = self.bus.frames().check_fresh(frame, raw) {
            return Ok((start, Some(self.record_refusal(raw, &refusal).await)));
        }
        let error = self.complete_start(&mut start, task).await.err();
        Ok((start, error))
    }

    /// Loads the payloads that become part of the run's state, and checks the input against the limits. The inner error
    /// refuses the request.
    async fn check_payloads(&self, Submission { frame, task, .. }: &Submission) -> Result<Result<(), Refusal>> {
        let recording = task.replay.iter().flat_map(|replay| &replay.recording);
        let state: Vec<&Payload> = task.plan.iter().chain(&task.shared).chain(recording).collect();
        let load_state = || self.bus.blobs().load(&frame.address.root, state.clone());
        match retry_forever("load a run's definition", load_state).await {
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                Ok(Err(Refusal::new(Cause::Unreadable, error.message())))
            }
            Err(error) => Err(error),
            Ok(()) => retry_forever("check a run's input", || self.bus.frames().check_limits(frame)).await,
        }
    }

    /// Whether a refused run can keep its input, so that it can be retried. An input that is over a limit may have been
    /// accepted before the limit was lowered, and is kept if it is intact and safe to load.
    async fn can_keep_input(&self, Submission { frame, task, .. }: &Submission) -> bool {
        const MAX_DEPTH: usize = 100;
        task.input.size() <= self.bus.memory_limits.budget / 4
            && retry_forever("check a run's input", || self.bus.blobs().measure(&frame.address.root, vec![&task.input]))
                .await
                .is_ok()
            && task.input.shape().depth <= MAX_DEPTH
            && matches!(self.bus.blobs().find_lossy_value(&frame.address.root, &task.input).await, Ok(None) | Err(_))
    }

    /// Records a dead letter, and returns the error with which the run fails.
    async fn record_refusal(&self, raw: &Raw, refusal: &Refusal) -> TaskError {
        self.bus.dead_letters().record(raw, refusal).await;
        TaskError::permanent(code::REFUSED, format!("the request was refused: {refusal}"))
    }

    /// Adds the run's definitions, its session's state, and the results that a retry reuses.
    async fn complete_start(&self, start: &mut Start, task: &TaskBody) -> Result<(), TaskError> {
        let refused = |error: Error| {
            let remedy = "if the manifest has changed, deploy it to the leader and retry the run";
            TaskError::permanent(
                code::REFUSED,
                format!("the leader cannot start the run: {}; {remedy}", error.message()),
            )
        };
        start.plan = match &task.plan {
            Some(pinned) => pinned.clone(),
            None => self.plan_of(&start.target).map_err(refused)?,
        };
        start.admit(&self.project.system)?;
        if start.start_at.is_some() {
            // A key that has no value fails the run when it is due.
            let key = self.project.system.key_of(&start.target, &start.key_source());
            start.key_when_due = key.ok().flatten().map(|key| key.digest);
        }
        start.shared = task.shared.clone();
        start.tokens_left = task.tokens_left;
        if let Some(replay) = &task.replay {
            let checked = replay.recording.as_ref().map_or(Ok(()), Recording::check);
            checked.map_err(|why| {
                TaskError::permanent(code::REFUSED, format!("the leader cannot start the run: {why}"))
            })?;
            start.replay = Some(Box::new(Replay { recording: replay.recording.clone(), ..replay.notice() }));
        }
        if let Some(session) = &start.session
            && start.parent.is_none()
            && !start.has_prelude
            && start.replay.is_none()
        {
            let (shared, position) = self.session_for(session, &start.plan).await?;
            start.shared = Some(shared);
            start.session_position = Some(position);
        }
        if let Some(retry) = &task.retry {
            match self.reusable_results(start, retry).await {
                Ok(reused) => start.reused = Some(reused),
                // The earlier nested run may have been cancelled before it began.
                Err(_) if start.parent.is_some() => {}
                Err(error) => return Err(refused(error)),
            }
        }
        Ok(())
    }

    /// The definitions that a new run of a target pins. They follow from the manifest and the environment, so they are
    /// worked out once.
    fn plan_of(&self, target: &str) -> Result<Payload> {
        let mut plans = lock(&self.plans);
        if !plans.contains_key(target) {
            plans.insert(target.to_owned(), Payload::of(&self.pin_plan(&self.project.system, target)?));
        }
        Ok(plans[target].unstored_copy())
    }

    /// Like [`Self::read_session`], through any outage. The error is the one with which the run fails.
    pub(super) async fn session_for(&self, session: &str, plan: &Payload) -> Result<(Payload, u64), TaskError> {
        let plan = plan.parse().unwrap_or_default();
        let read = retry_forever("read a session", || self.read_session(session, &plan)).await;
        read.map_err(|error| TaskError::permanent(code::REFUSED, error.to_string()))
    }

    /// Returns a session's state with as much of its history as the run's teams and agents use, and the position
    /// read up to.
    async fn read_session(&self, session: &str, plan: &Plan) -> Result<(Payload, u64)> {
        let turns_of = |name: &str| match plan.teams.get(name) {
            Some(team) => team.history_runs,
            None if plan.has(name) => self.project.system.agents.get(name).map_or(0, |agent| agent.history),
            None => 0,
        };
        let most = HistoryLength {
            teams: plan.teams.keys().map(|name| turns_of(name)).max().unwrap_or(0),
            agents: plan.agents.keys().map(|name| turns_of(name)).max().unwrap_or(0),
        };
        let (mut shared, position) = self.bus.sessions().read(session, most).await?;
        shared.keep_history(|turn| turns_of(&turn.name));
        Ok((Payload::of(&shared), position))
    }

    /// The results of an earlier run that its retry need not compute again.
    async fn reusable_results(&self, start: &Start, retry: &Retry) -> Result<Payload> {
        let not_found = || Error::usage(format!("there is no run {} to retry", retry.run_id));
        let (log, earlier) = retry_forever("read an earlier run", || Log::find(&self.bus, &retry.run_id)).await?;
        let mut earlier = earlier.ok_or_else(not_found)?;
        if earlier.start.replay.is_some() && start.parent.is_none() {
            return Err(Error::usage(format!("run {} is a part of a replay, and cannot be retried", retry.run_id)));
        }
        let outside = match start.parent {
            None => Box::pin(self.undone_outside(&earlier)).await?,
            Some(_) if retry.undone => Undone::Parts,
            Some(_) => Undone::Nothing,
        };
        // These are loaded outside the memory budget. The new run's input holds a part of the budget already, and
        // waiting for more could deadlock.
        let payloads = earlier.take_new_payloads();
        retry_forever("read an earlier run", || self.bus.blobs().load(log.root(), payloads.iter().collect())).await?;
        let plan: Plan = start.plan.parse().map_err(|error| Error::unreadable(error.to_string()))?;
        let system = &self.project.system;
        let current_version = |name: &str, recorded: &str| {
            if plan.is_nested(name) {
                system.nested_digest(&plan, name)
            } else {
                self.fleet.agent_version(name).or_else(|| system.version_as_written(name, recorded))
            }
        };
        earlier
            .reusable(&plan.workflow(&start.target), retry.from.as_deref(), outside, &current_version)
            .map_err(Error::usage)
    }

    /// For a run that is retried by itself: how much of it the runs around it have undone. It is an error if that run,
    /// or one around it, is still undoing.
    async fn undone_outside(&self, run: &Run) -> Result<Undone> {
        if run.finished.is_none() && run.is_undoing() {
            return Err(Error::usage(format!("run {} is still undoing its work", run.start.run_id)));
        }
        let Some(parent) = &run.start.parent else { return Ok(Undone::Nothing) };
        let read = || Log::read(&self.bus, &run.start.root_id, &parent.run_id);
        let Some(parent) = retry_forever("read an earlier run", read).await?.1 else { return Ok(Undone::Nothing) };
        Ok(parent.undone_of_child(&run.start.run_id, Box::pin(self.undone_outside(&parent)).await?))
    }
}

impl Submission {
    pub fn target(&self) -> &str {
        self.task.run_target().unwrap_or_default()
    }

    /// Whether the run may have to wait for its time or its key before its first step.
    pub fn has_prelude(&self, leader: &Leader) -> bool {
        if self.task.replay.is_some() && self.task.depth.is_none() {
            return false;
        }
        self.task.start_at.is_some() || leader.project.system.per_key(self.target()).is_some()
    }

    /// The place that the sender has taken in the queue of the run's key. Only the operator may take one.
    pub fn ticket(&self) -> Option<&KeyTicket> {
        self.task.ticket.as_ref().filter(|_| self.original.from == OPERATOR)
    }

    /// When the broker first stored the request.
    pub fn stored_at(&self) -> Timestamp {
        self.original.stored_at
    }

    /// For a nested run that may have work to undo: the slot in which its parent asks it to stop.
    pub fn stop_slot(&self) -> Option<Address> {
        (self.task.may_undo && self.task.depth.is_some()).then(|| self.frame.address.stop_slot())
    }

    /// The lane in which the run would wait for room. Returns `None` if the run will fail at once.
    pub fn queue_lane(&self, leader: &Leader) -> Option<Lane> {
        let can_start = self.task.plan.is_some() || leader.project.system.interfaces.contains_key(self.target());
        let is_fresh = leader.bus.frames().check_fresh(&self.frame, &self.raw).is_ok();
        let lane = Lane::queue(self.task.depth.unwrap_or(0), self.target());
        (can_start && is_fresh).then(|| lane.with_priority(self.task.priority))
    }

    /// About how much memory the run takes at first.
    pub fn estimated_bytes(&self) -> u64 {
        BASE_FOOTPRINT + 2 * self.raw.payload.len() as u64
    }

    /// The record that lists the run while this TASK, or a copy of it, waits at the sequence `message`.
    pub fn pending_record(&self, message: u64) -> IndexRecord {
        IndexRecord::pending(&self.frame.address, &self.task, self.original.stored_at, message)
    }

    /// The body of the copy of this TASK that is put in a queue.
    pub fn queued_copy(&self) -> Body {
        Body::Task(Box::new(TaskBody { moved: Some(Box::new(self.original.clone())), ..self.task.clone() }))
    }

    /// If this TASK is a queued copy, the sequence of the original.
    pub fn moved_from(&self) -> Option<u64> {
        self.task.moved.as_ref().map(|moved| moved.sequence)
    }

    /// As much of the run's start as is known without reading a payload.
    pub fn partial_start(&self) -> Start {
        let Self { frame, task, trace, original, .. } = self;
        // Only the leader may name a producer other than the sender.
        let producer = match &task.producer {
            Some(producer) if original.from == LEADER => producer.clone(),
            _ => original.from.clone(),
        };
        Start {
            run_id: frame.address.task.clone(),
            root_id: frame.address.root.clone(),
            target: clip(self.target(), 200),
            plan: Payload::of(&Plan::default()),
            input: task.input.clone(),
            contract: task.contract.clone(),
            producer,
            session: frame.address.session.clone(),
            origin: task.origin.clone(),
            labels: task.labels.clone(),
            priority: task.priority,
            start_at: task.start_at,
            shared_keys: task.shared_keys.clone(),
            replay: task.replay.as_ref().map(|replay| Box::new(replay.notice())),
            seed: original.message_id.clone(),
            created_at: original.stored_at,
            trace: TraceParent::derive(*trace, &original.message_id).to_string(),
            caller_trace: trace.map(|trace| trace.to_string()),
            parent: task.depth.map(|depth| Parent {
                run_id: frame.address.run.clone(),
                depth,
                place: task.place.clone(),
                may_undo: task.may_undo,
            }),
            ..Start::default()
        }
    }

    /// Whether this TASK asks for another target or input than the existing run with the same id.
    pub async fn conflicts_with(&self, leader: &Leader, start: &Start) -> Result<bool> {
        if start.seed == self.original.message_id || self.original.from == LEADER {
            return Ok(false);
        }
        if retry_forever("check a run's input", || leader.bus.frames().check_limits(&self.frame)).await?.is_err() {
            return Ok(true);
        }
        let hold = || leader.bus.hold_in_memory(&self.frame.address.root, "the input", [self.task.input.clone()]);
        let Ok(_held) = retry_forever("load a run's input", hold).await else { return Ok(true) };
        Ok(start.request != request_digest(self.target(), &self.task.input))
    }
}
