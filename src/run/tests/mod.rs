//! Tests of the run logic against scripted agents. This file has the harness, [`Sim`], and the other files have the
//! scenarios by topic. [`Sim::play`] also cuts each scenario's log after every event, and resumes from there.

mod generate;
mod handler;
mod keys;
mod loops;
mod operations;
mod parking;
mod people;
mod reuse;
mod simulation;
mod steps;
mod teams;

use std::collections::HashMap;
use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::chat::Chat;
use crate::contract::{Catalog, Contract, Schema};
use crate::protocol::{Answer, ContractId, Outcome, Payload, Ruling, TaskBody, TaskError, Timestamp, codec};
use crate::spec::System;

type Agents = dyn Fn(&str, &TaskBody, u32) -> Outcome;
type Log = Vec<(Timestamp, Event)>;

/// Stands in for the leader, the broker, the agents and the people of one scenario.
struct Sim {
    system: System,
    target: &'static str,
    agents: Box<Agents>,
    /// The answer to each wait, by its number.
    answers: Vec<Answer>,
    /// The result slots. They survive a leader's crash, as they do on the broker.
    slots: HashMap<String, Outcome>,
    /// Every attempt that an agent was really given.
    calls: Vec<(String, Value)>,
    /// Each request that a team's model was really sent.
    chats: Vec<Chat>,
    reused: Option<Payload>,
    /// What the run gets from its session.
    shared: Option<Payload>,
}

fn ok(output: Value) -> Outcome {
    Outcome::complete(Payload::new(output))
}

fn with_confidence(confidence: f64, output: Value) -> Outcome {
    Outcome { confidence, ..ok(output) }
}

fn failed(why: &str) -> Outcome {
    Outcome::failed(TaskError::permanent("agent_error", why))
}

fn answer(ruling: Ruling, reason: &str, payload: Option<Value>) -> Answer {
    Answer {
        wait: 0,
        key: None,
        ruling,
        by: "editor".to_owned(),
        reason: Some(reason.to_owned()),
        payload: payload.map(Payload::new),
    }
}

impl Sim {
    /// Agents `a`, `b` and `c` take anything, `strict` only an article, and `h` may call those and itself.
    /// The workflow is called `w`.
    fn new(workflow: &str, agents: impl Fn(&str, &TaskBody, u32) -> Outcome + 'static) -> Self {
        let mut catalog = Catalog::default();
        let article = json!({"type": "object", "required": ["body"], "properties": {"body": {"type": "string"}}});
        let id = ContractId { name: "article".to_owned(), version: semver::Version::new(1, 0, 0) };
        catalog.add(Contract::new(id, Schema::compile(article).unwrap()));
        let plain = ["a", "b", "c"].map(|name| format!("agents.{name}.binary = 'x'\n")).concat();
        let manifest = format!(
            "name = 't'\n{plain}agents.strict = {{ binary = 'x', accepts = 'article@1' }}\n\
             agents.h = {{ binary = 'x', calls = ['a', 'b', 'c', 'strict', 'h'] }}\n[workflows.w]\n{workflow}"
        );
        let system = crate::manifest::from_text(&manifest, catalog).unwrap();
        Self {
            system,
            target: "w",
            agents: Box::new(agents),
            answers: Vec::new(),
            slots: HashMap::new(),
            calls: Vec::new(),
            chats: Vec::new(),
            reused: None,
            shared: None,
        }
    }

    fn echoing(workflow: &str) -> Self {
        Self::new(workflow, |_, task, _| Outcome::complete(task.input.clone()))
    }

    fn answering(self, answers: impl IntoIterator<Item = Answer>) -> Self {
        Self { answers: answers.into_iter().collect(), ..self }
    }

    fn inputs_of(&self, agent: &str) -> Vec<Value> {
        self.calls.iter().filter(|(name, _)| name == agent).map(|(_, input)| input.clone()).collect()
    }

    fn first_event(&self, input: Value) -> Log {
        let start = Start {
            run_id: "run".to_owned(),
            root_id: "run".to_owned(),
            target: self.target.to_owned(),
            plan: Payload::of(&self.system.plan(self.target).unwrap()),
            input: Payload::new(input),
            producer: "operator".to_owned(),
            session: Some("s".to_owned()),
            seed: format!("seed-{}", self.reused.is_some()),
            reused: self.reused.clone(),
            shared: self.shared.clone(),
            has_prelude: self.system.per_key(self.target).is_some(),
            ..Start::default()
        };
        vec![(Timestamp::default(), Event::Started(Box::new(start)))]
    }

    /// Plays a run, and then checks that after a crash at any event it ends the same way and repeats no work.
    fn play(&mut self, input: Value) -> Report {
        self.play_run(input).report()
    }

    fn play_run(&mut self, input: Value) -> Run {
        let (run, log) = self.resume(self.first_event(input));
        let comparable = |report: Report| {
            json!([report.status, report.output, report.confidence, report.caveats, report.errors.len()])
        };
        let calls = self.calls.len();
        // A question's pause, its decision and its wait are one entry of the log.
        let opens_question =
            |(_, event): &(_, Event)| matches!(event, Event::Paused(_)) && event.shares_entry_with_next();
        let is_whole = |cut: &usize| !log[cut.saturating_sub(2)..*cut].iter().any(opens_question);
        for cut in (1..=log.len()).filter(is_whole) {
            assert_eq!(
                comparable(self.resume(log[..cut].to_vec()).0.report()),
                comparable(run.report()),
                "cut after event {cut} of {log:#?}"
            );
            assert_eq!(self.calls.len(), calls, "work was repeated after a cut at event {cut}");
        }
        run
    }

    /// Does what a new owner does, until the run ends or nobody has an answer for it.
    fn resume(&mut self, mut log: Log) -> (Run, Log) {
        let mut run = replay(&codec::encode(&log));
        let mut now = log.last().unwrap().0;
        let mut inputs = vec![claim()];
        loop {
            let env = Env { now, system: &self.system, fleet: &Offline };
            log.extend(run.decide(&env, inputs).into_iter().map(|event| (now, event)));
            inputs = match (run.status(), run.effects().first()) {
                // Every input comes twice, as it may from the broker.
                (RunStatus::Running | RunStatus::Pending, Some(effect)) => vec![self.perform(&run, *effect); 2],
                (RunStatus::Running | RunStatus::Pending, None) => {
                    now = run.next_alarm(Duration::ZERO).expect("a running run has something to wait for");
                    Vec::new()
                }
                (RunStatus::Waiting, _) => match run
                    .open_waits(&Default::default())
                    .first()
                    .and_then(|wait| Some((wait.number, self.answers.get(wait.number as usize)?)))
                {
                    Some((wait, answer)) => vec![claim(), Input::Answer(Box::new(Answer { wait, ..answer.clone() }))],
                    None => return (run, log),
                },
                _ => return (run, log),
            };
        }
    }

    fn perform(&mut self, run: &Run, effect: Effect) -> Input {
        let (task, attempt, cancel) = match effect {
            Effect::NotifyPerson { wait } => return Input::Notified { wait },
            Effect::SaveSession => return Input::SessionSaved,
            Effect::ReadSession | Effect::QueueForKey { .. } | Effect::CheckKey { .. } | Effect::LeaveKey { .. } => {
                return keys::perform_unopposed(run, effect);
            }
            Effect::SendTask { task, attempt } | Effect::CallModel { task, attempt } => (task, attempt, false),
            Effect::CancelAttempt { task, attempt } => (task, attempt, true),
            Effect::StopNestedRun { .. } | Effect::SendSignal { .. } => panic!("only the simulation has nested runs"),
        };
        let Dispatch { to, address, body, .. } = run.dispatch(task);
        let outcome = self.slots.entry(address.key()).or_insert_with(|| {
            if cancel {
                return failed("cancelled");
            }
            self.calls.push((to.clone(), body.input.value().clone()));
            if let (Effect::CallModel { .. }, Some(team)) = (effect, run.team()) {
                self.chats.push(run.team_chat(&self.system, &team.instructions).unwrap());
            }
            (self.agents)(&to, &body, attempt)
        });
        Input::Returned { task, attempt, outcome: Box::new(outcome.clone()), message_id: address.key() }
    }

    /// Makes one decision, at `secs` seconds after the start.
    fn step(&self, run: &mut Run, secs: u64, inputs: Vec<Input>) -> Vec<Event> {
        run.decide(
            &Env { now: Timestamp::default() + Duration::from_secs(secs), system: &self.system, fleet: &Offline },
            inputs,
        )
    }

    fn begin(&self, input: Value) -> Run {
        let mut run = replay(&codec::encode(&self.first_event(input)));
        self.step(&mut run, 0, vec![claim()]);
        run
    }
}

fn claim() -> Input {
    Input::Claim { replica: "leader-1".to_owned(), message: 1, unblocks: Some(Vec::new()) }
}

fn replay(bytes: &[u8]) -> Run {
    let mut run = None;
    for (time, event) in codec::decode::<Log>(bytes).unwrap() {
        Run::fold(&mut run, time, &event).unwrap();
    }
    run.unwrap()
}

fn decisions(report: &Report) -> Vec<&str> {
    report.decisions.iter().map(|decision| decision.text.as_str()).collect()
}
