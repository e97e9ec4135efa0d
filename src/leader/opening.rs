//! From a TASK in the leader's inbox to the first event of a run.

use super::Leader;
use crate::bus::{Log, Raw, persist};
use crate::error::{Error, Result};
use crate::manifest::env;
use crate::protocol::{
    Cause, Changes, Fault, Frame, LEADER, OPERATOR, Payload, Refusal, Retry, Shared, TaskBody, code, owner_of,
};
use crate::run::{Parent, Start, request_digest};
use crate::spec::Plan;
use crate::telemetry::TraceParent;

/// A TASK that asks for a run. The run's id is the task's.
pub(super) struct Submission {
    pub frame: Frame,
    task: TaskBody,
    raw: Raw,
    trace: Option<TraceParent>,
}

impl Leader {
    pub(super) fn open_submission(&self, raw: &Raw, trace: Option<&str>) -> Result<Submission, Refusal> {
        let (frame, task) = self.bus.open_task(raw)?;
        let address = &frame.address;
        let is_root = address.root == address.task && address.run == address.task;
        if task.target.is_none() {
            return Err(Refusal::new(Cause::Malformed, "a TASK for the leader needs a `target`"));
        }
        if frame.from != LEADER && !(is_root && task.plan.is_none() && task.depth.is_none() && task.shared.is_none()) {
            return Err(Refusal::new(
                Cause::NotAllowed,
                "only the leader starts a nested run, or brings its own definitions",
            ));
        }
        if frame.from != LEADER && frame.from != OPERATOR {
            let allowed = self.project.system.agents.get(&frame.from).map_or(&[][..], |agent| &agent.manners.may_start);
            let plain =
                owner_of(&address.task) == Some(&frame.from) && address.session.is_none() && task.retry.is_none();
            if !plain || task.target.as_ref().is_none_or(|target| !allowed.contains(target)) {
                let why =
                    format!("`{}` may start only its `may_start`, under ids of its own and in no session", frame.from);
                return Err(Refusal::new(Cause::NotAllowed, why));
            }
        }
        Ok(Submission { frame, task, raw: raw.clone(), trace: trace.and_then(TraceParent::parse) })
    }

    /// The start of the run, and the reason if it must fail at once. The submit was confirmed, so even a request
    /// that is refused gets a run that says why.
    pub(super) async fn start_of(&self, submission: &Submission) -> Result<(Start, Option<Fault>)> {
        let Submission { frame, task, raw, trace } = submission;
        let unpacked = persist("load a run's input", || self.bus.unpack(frame)).await?;
        let input = if unpacked.is_ok() { task.input.clone() } else { Payload::default() };
        let target = task.target.clone().unwrap_or_default();
        let mut start = Start {
            run_id: frame.address.task.clone(),
            root_id: frame.address.root.clone(),
            request: if unpacked.is_ok() { request_digest(&target, &input) } else { String::new() },
            target: crate::text::clip(&target, 200),
            plan: Payload::of(&Plan::default()),
            input,
            contract: task.contract.clone(),
            producer: task.producer.clone().filter(|_| frame.from == LEADER).unwrap_or_else(|| frame.from.clone()),
            session: frame.address.session.clone(),
            origin: task.origin.clone(),
            seed: frame.message_id.clone(),
            created_at: raw.time,
            trace: TraceParent::derive(*trace, &frame.message_id).to_string(),
            caller_trace: trace.map(|trace| trace.to_string()),
            parent: task.depth.map(|depth| Parent { run_id: frame.address.run.clone(), depth }),
            ..Start::default()
        };
        if let Err(refusal) = unpacked.and_then(|()| self.bus.check_fresh(frame, raw)) {
            self.bus.dead_letter(raw, &refusal).await;
            return Ok((start, Some(Fault::permanent(code::REFUSED, format!("the request was refused: {refusal}")))));
        }
        let fault = self.complete(&mut start, task).await.err();
        Ok((start, fault))
    }

    async fn complete(&self, start: &mut Start, task: &TaskBody) -> Result<(), Fault> {
        let refused = |error: Error| {
            let remedy = "if the manifest has changed, deploy it to the leader and retry the run";
            Fault::permanent(code::REFUSED, format!("the leader cannot start the run: {}; {remedy}", error.message()))
        };
        start.plan = match &task.plan {
            Some(pinned) => pinned.clone(),
            None => Payload::of(&self.pin(&start.target).map_err(refused)?),
        };
        start.admit(&self.project.system)?;
        (start.shared, start.tokens_left) = (task.shared.clone(), task.tokens_left);
        if let Some(session) = start.session.as_ref().filter(|_| start.parent.is_none()) {
            let plan = start.plan.parse().unwrap_or_default();
            let read = persist("read a session", || self.recall(session, &plan)).await;
            start.shared = Some(read.map_err(|error| Fault::permanent(code::REFUSED, error.to_string()))?);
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

    /// A session's state, and as much of its history as the run's teams look at.
    async fn recall(&self, session: &str, plan: &Plan) -> Result<Payload> {
        let mut shared = Shared::default();
        let see = |Changes { states, history }| {
            states.0.iter().for_each(|(state, changes)| shared.states.apply(*state, changes));
            for exchange in history {
                let (name, history) = (exchange.name.clone(), &mut shared.history);
                history.push(exchange);
                let own: Vec<usize> = (0..history.len()).filter(|index| history[*index].name == name).collect();
                if own.len() > plan.teams.get(&name).map_or(0, |team| team.history_runs) {
                    history.remove(own[0]);
                }
            }
        };
        self.bus.read_session(session, see).await?;
        Ok(Payload::of(&shared))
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
        let (_, earlier) = persist("read an earlier run", || Log::find(&self.bus, &retry.run_id)).await?;
        let plan: Plan = start.plan.parse().map_err(|error| Error::unreadable(error.to_string()))?;
        earlier.ok_or_else(gone)?.reusable(&plan.workflow(&start.target), retry.from.as_deref()).map_err(Error::usage)
    }
}

impl Submission {
    /// Whether this asks for something else than the run that has its id.
    pub async fn conflicts_with(&self, leader: &Leader, start: &Start) -> Result<bool> {
        if start.seed == self.frame.message_id || self.frame.from == LEADER {
            return Ok(false);
        }
        let loaded = persist("load a run's input", || leader.bus.unpack(&self.frame)).await?.is_ok();
        Ok(!loaded
            || start.request != request_digest(self.task.target.as_deref().unwrap_or_default(), &self.task.input))
    }
}
