//! From a TASK in the leader's inbox to the first event of a run.

use super::Leader;
use crate::bus::{Loading, Log, Raw, WorkingSet, retry_forever};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::manifest::env;
use crate::protocol::{
    Body, Cause, Frame, LEADER, Moved, OPERATOR, Payload, Refusal, Retry, TaskBody, TaskError, code, owner_of,
};
use crate::run::{BASE_FOOTPRINT, Parent, Start, request_digest};
use crate::spec::Plan;
use crate::telemetry::TraceParent;

/// A TASK that asks for a run. The run's id is the task's.
pub(super) struct Submission {
    pub frame: Frame,
    task: TaskBody,
    raw: Raw,
    trace: Option<TraceParent>,
    /// Who sent it and when, be it this frame or the one that a leader has moved.
    original: Moved,
}

impl Leader {
    pub(super) fn open_submission(&self, raw: &Raw, trace: Option<&str>) -> Result<Submission, Refusal> {
        let (frame, task) = self.bus.frames().open_task(raw)?;
        let address = &frame.address;
        let is_root = address.root == address.task && address.run == address.task;
        if task.target.is_none() {
            return Err(Refusal::new(Cause::Malformed, "a TASK for the leader needs a `target`"));
        }
        let is_plain = task.plan.is_none() && task.depth.is_none() && task.shared.is_none() && task.moved.is_none();
        if frame.from != LEADER && !(is_root && is_plain) {
            return Err(Refusal::new(
                Cause::NotAllowed,
                "only the leader starts a nested run, or brings its own definitions",
            ));
        }
        if frame.from != LEADER && frame.from != OPERATOR {
            let allowed =
                self.project.system.agents.get(&frame.from).map_or(&[][..], |agent| &agent.message_policy.may_start);
            let plain =
                owner_of(&address.task) == Some(&frame.from) && address.session.is_none() && task.retry.is_none();
            if !plain || task.target.as_ref().is_none_or(|target| !allowed.contains(target)) {
                let why =
                    format!("`{}` may start only its `may_start`, under ids of its own and in no session", frame.from);
                return Err(Refusal::new(Cause::NotAllowed, why));
            }
        }
        // Even an input that travels inline can take most of a megabyte while it is parsed.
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

    /// The start of the run, and the reason if it must fail at once. The submit was confirmed, so even a request
    /// that is refused gets a run that says why. The input is left loaded in `payloads`.
    pub(super) async fn start_of(
        &self,
        submission: &Submission,
        payloads: &mut WorkingSet,
    ) -> Result<(Start, Option<TaskError>)> {
        let Submission { frame, task, raw, .. } = submission;
        let mut start = submission.outline();
        if let Err(refusal) = self.check_payloads(submission).await? {
            if !self.can_keep(submission).await {
                start.input = Payload::default();
            }
            return Ok((start, Some(self.refusal_of(raw, &refusal).await)));
        }
        payloads.add([task.input.clone()]);
        let (queue, payloads) =
            (submission.queue(self).map(|lane| self.admission.queue(lane)), tokio::sync::Mutex::new(payloads));
        let load =
            || async { payloads.lock().await.load(&self.bus, queue.as_ref().map(|queue| &queue.line), || ()).await };
        if let Loading::TooLarge(why) = retry_forever("load a run's input", load).await? {
            let cause = format!("the input {why}; give the leader more memory and retry the run");
            return Ok((start, Some(TaskError::permanent(code::LIMIT, cause))));
        }
        start.request = request_digest(submission.target(), &task.input);
        if let Err(refusal) = self.bus.frames().check_fresh(frame, raw) {
            return Ok((start, Some(self.refusal_of(raw, &refusal).await)));
        }
        let fault = self.complete(&mut start, task).await.err();
        Ok((start, fault))
    }

    /// Holds the input to the limits, and loads what becomes a part of the run's state.
    async fn check_payloads(&self, Submission { frame, task, .. }: &Submission) -> Result<Result<(), Refusal>> {
        let state = || self.bus.blobs().load(&frame.address.root, task.plan.iter().chain(&task.shared).collect());
        match retry_forever("load a run's definition", state).await {
            Err(error) if error.kind() == ErrorKind::Unreadable => {
                Ok(Err(Refusal::new(Cause::Unreadable, error.message())))
            }
            Err(error) => Err(error),
            Ok(()) => retry_forever("check a run's input", || self.bus.frames().check_limits(frame)).await,
        }
    }

    /// An input that is over a limit may have been accepted before that was lowered. If it is whole, its run keeps it,
    /// and can be retried once the limit is raised.
    async fn can_keep(&self, Submission { frame, task, .. }: &Submission) -> bool {
        const DEEPEST_LIMIT: usize = 100;
        task.input.size() <= self.bus.memory_limits.budget / 4
            && retry_forever("check a run's input", || self.bus.blobs().measure(&frame.address.root, vec![&task.input]))
                .await
                .is_ok()
            && task.input.shape().depth <= DEEPEST_LIMIT
            && matches!(self.bus.blobs().find_lossy_value(&frame.address.root, &task.input).await, Ok(None) | Err(_))
    }

    async fn refusal_of(&self, raw: &Raw, refusal: &Refusal) -> TaskError {
        self.bus.dead_letters().record(raw, refusal).await;
        TaskError::permanent(code::REFUSED, format!("the request was refused: {refusal}"))
    }

    async fn complete(&self, start: &mut Start, task: &TaskBody) -> Result<(), TaskError> {
        let refused = |error: Error| {
            let remedy = "if the manifest has changed, deploy it to the leader and retry the run";
            TaskError::permanent(
                code::REFUSED,
                format!("the leader cannot start the run: {}; {remedy}", error.message()),
            )
        };
        start.plan = match &task.plan {
            Some(pinned) => pinned.clone(),
            None => Payload::of(&self.pin(&start.target).map_err(refused)?),
        };
        start.admit(&self.project.system)?;
        (start.shared, start.tokens_left) = (task.shared.clone(), task.tokens_left);
        if let Some(session) = start.session.as_ref().filter(|_| start.parent.is_none()) {
            let plan = start.plan.parse().unwrap_or_default();
            let read = retry_forever("read a session", || self.recall(session, &plan)).await;
            let (shared, position) = read.map_err(|error| TaskError::permanent(code::REFUSED, error.to_string()))?;
            (start.shared, start.session_position) = (Some(shared), Some(position));
        }
        if let Some(retry) = &task.retry {
            match self.reusable(start, retry).await {
                Ok(reused) => start.reused = Some(reused),
                // The earlier nested run may have been cancelled before it began.
                Err(_) if start.parent.is_some() => {}
                Err(error) => return Err(refused(error)),
            }
        }
        Ok(())
    }

    /// A session's state, as much of its history as the run's teams look at, and how far it was read.
    async fn recall(&self, session: &str, plan: &Plan) -> Result<(Payload, u64)> {
        let most = plan.teams.values().map(|team| team.history_runs).max().unwrap_or(0);
        let (mut shared, position) = self.bus.sessions().read(session, most).await?;
        shared.keep_history(|name| plan.teams.get(name).map_or(0, |team| team.history_runs));
        Ok((Payload::of(&shared), position))
    }

    fn pin(&self, target: &str) -> Result<Plan> {
        let mut plan = self.project.system.plan(target)?;
        for step in plan.workflows.values_mut().flat_map(|workflow| &mut workflow.steps) {
            let fallback = step.gate.as_mut().and_then(|gate| gate.fallback.as_mut()?.input.as_mut());
            for input in step.input.iter_mut().chain(fallback) {
                *input = env::expand_template(input)?;
            }
        }
        Ok(plan)
    }

    async fn reusable(&self, start: &Start, retry: &Retry) -> Result<Payload> {
        let gone = || Error::usage(format!("there is no run {} to retry", retry.run_id));
        let (log, earlier) = retry_forever("read an earlier run", || Log::find(&self.bus, &retry.run_id)).await?;
        let mut earlier = earlier.ok_or_else(gone)?;
        // Outside the budget, since the new run's input holds a part of that already.
        let payloads = earlier.take_new_payloads();
        retry_forever("read an earlier run", || self.bus.blobs().load(log.root(), payloads.iter().collect())).await?;
        let plan: Plan = start.plan.parse().map_err(|error| Error::unreadable(error.to_string()))?;
        let system = &self.project.system;
        let version_today = |name: &str, recorded: &str| match plan.is_nested(name) {
            true => system.nested_digest(&plan, name),
            false => self.fleet.agent_version(name).or_else(|| system.version_as_written(name, recorded)),
        };
        earlier.reusable(&plan.workflow(&start.target), retry.from.as_deref(), &version_today).map_err(Error::usage)
    }
}

impl Submission {
    pub fn target(&self) -> &str {
        self.task.target.as_deref().unwrap_or_default()
    }

    /// The lane in which its run waits for a turn. `None` if the run will fail at once.
    pub fn queue(&self, leader: &Leader) -> Option<Lane> {
        let can_start = self.task.plan.is_some() || leader.project.system.ports.contains_key(self.target());
        let is_fresh = leader.bus.frames().check_fresh(&self.frame, &self.raw).is_ok();
        (can_start && is_fresh).then(|| Lane::queue(self.task.depth.unwrap_or(0), self.target()))
    }

    /// About how much memory its run takes at first.
    pub fn bytes(&self) -> u64 {
        BASE_FOOTPRINT + 2 * self.raw.payload.len() as u64
    }

    /// The body of its copy in a queue.
    pub fn moved(&self) -> Body {
        Body::Task(Box::new(TaskBody { moved: Some(Box::new(self.original.clone())), ..self.task.clone() }))
    }

    /// For such a copy: the sequence of the TASK that it stands for.
    pub fn moved_from(&self) -> Option<u64> {
        self.task.moved.as_ref().map(|moved| moved.sequence)
    }

    /// As much of the run's start as is known without reading a payload.
    pub fn outline(&self) -> Start {
        let Self { frame, task, trace, original, .. } = self;
        Start {
            run_id: frame.address.task.clone(),
            root_id: frame.address.root.clone(),
            target: crate::text::clip(self.target(), 200),
            plan: Payload::of(&Plan::default()),
            input: task.input.clone(),
            contract: task.contract.clone(),
            producer: task
                .producer
                .clone()
                .filter(|_| original.from == LEADER)
                .unwrap_or_else(|| original.from.clone()),
            session: frame.address.session.clone(),
            origin: task.origin.clone(),
            seed: original.message_id.clone(),
            created_at: original.stored_at,
            trace: TraceParent::derive(*trace, &original.message_id).to_string(),
            caller_trace: trace.map(|trace| trace.to_string()),
            parent: task.depth.map(|depth| Parent {
                run_id: frame.address.run.clone(),
                depth,
                place: task.place.clone(),
            }),
            ..Start::default()
        }
    }

    /// Whether this asks for something else than the run that has its id.
    pub async fn conflicts_with(&self, leader: &Leader, start: &Start) -> Result<bool> {
        if start.seed == self.original.message_id || self.original.from == LEADER {
            return Ok(false);
        }
        if retry_forever("check a run's input", || leader.bus.frames().check_limits(&self.frame)).await?.is_err() {
            return Ok(true);
        }
        let hold = || leader.bus.hold(&self.frame.address.root, "the input", [self.task.input.clone()]);
        Ok(retry_forever("load a run's input", hold)
            .await
            .map_or(true, |_held| start.request != request_digest(self.target(), &self.task.input)))
    }
}
