//! Random runs end the same however their inputs are repeated, delayed and reordered, and their leaders crash.

use std::collections::BTreeSet;

use fastrand::Rng;

use super::*;

/// `SIMULATION_SEEDS` asks for more.
const SEEDS: u64 = 100;

#[test]
fn a_disturbed_run_ends_as_an_undisturbed_one_does() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        let (mut sim, manifest) = invent::system(seed);
        let calm = World::play(&mut sim, &mut None, &mut seen, json!("go"));
        let stormy = World::play(&mut sim, &mut Some(Rng::with_seed(seed)), &mut seen, json!("go"));
        assert_eq!(essence(&stormy), essence(&calm), "seed {seed}, target `{}` of\n{manifest}", sim.target);
        seen.insert(calm.status().to_string());
    }
    let wanted = "complete partial failed expanded postponed reopened revised answered parked directed concluded";
    let missing: Vec<&str> = wanted.split(' ').filter(|word| !seen.contains(*word)).collect();
    assert!(missing.is_empty(), "no run has come to {missing:?}");
}

/// Of two failures side by side either may come first and stop the other, so a failed run is only held to failing.
fn essence(run: &Run) -> Value {
    let report = run.report();
    if report.status == RunStatus::Failed {
        return json!(report.status);
    }
    let describe = |r: &StepResult| json!([r.step, r.item, r.agent, r.attempt, r.status, r.output]).to_string();
    let mut results: Vec<String> = report.results.iter().map(describe).collect();
    results.sort();
    json!([report.status, report.output, report.confidence, report.caveats.len(), report.state, results])
}

/// One run, and all that outlives its leaders.
struct World<'a> {
    sim: &'a mut Sim,
    /// Without dice, nothing goes wrong.
    dice: &'a mut Option<Rng>,
    /// The names of the events that any run has logged.
    seen: &'a mut BTreeSet<String>,
    log: Log,
    slots: HashMap<String, Outcome>,
    /// Every input so far. Any of them may come again at any time.
    sent: Vec<Input>,
}

impl<'a> World<'a> {
    fn play(sim: &'a mut Sim, dice: &'a mut Option<Rng>, seen: &'a mut BTreeSet<String>, input: Value) -> Run {
        Self { log: sim.first_event(input), sim, dice, seen, slots: HashMap::new(), sent: Vec::new() }.drive()
    }

    fn drive(mut self) -> Run {
        let (mut run, mut now, mut inputs) = (replay(&codec::encode(&self.log)), Timestamp::default(), Vec::new());
        for _ in 0..2000 {
            let env = Env { now, system: &self.sim.system, served: &|_, _| false };
            let events = run.decide(&env, [claim()].into_iter().chain(inputs));
            run = self.append(run, now, events);
            if run.finished.is_some() {
                return run;
            }
            inputs = self.gather(&run);
            let idle = run.effects().is_empty();
            now = run.next_alarm(Duration::ZERO).filter(|_| idle).unwrap_or(now).max(now + Duration::from_millis(100));
        }
        panic!("the run does not end: {:#?}", &self.log[..self.log.len().min(200)]);
    }

    /// Returns the state of whoever owns the run next. With dice the leader crashes after each entry, and a large
    /// append is several entries, so it may crash in the middle of one too.
    fn append(&mut self, run: Run, now: Timestamp, mut events: Vec<Event>) -> Run {
        let decided = events.len();
        if let Some(dice) = self.dice.as_mut() {
            let ends = (1..=decided).filter(|end| !events[end - 1].leads_on()).collect::<Vec<_>>();
            events.truncate(dice.choice(ends).filter(|_| dice.u8(..3) == 0).unwrap_or(decided));
        }
        let whole = events.len() == decided;
        self.seen.extend(events.iter().filter_map(|event| json!(event).as_object()?.keys().next().cloned()));
        self.log.extend(events.into_iter().map(|event| (now, event)));
        if self.dice.is_none() {
            return run;
        }
        let successor = replay(&codec::encode(&self.log));
        if whole {
            assert_eq!((json!(successor.report()), successor.effects()), (json!(run.report()), run.effects()));
        }
        successor
    }

    /// With dice: some of what is due, some of what is long past, and in any order.
    fn gather(&mut self, run: &Run) -> Vec<Input> {
        let mut due: Vec<Input> = run.effects().into_iter().flat_map(|effect| self.perform(run, effect)).collect();
        due.extend(run.open_waits().iter().map(|waiting| Input::Answer(Box::new(invent::person(run, waiting)))));
        let Some(dice) = self.dice.as_mut() else { return due };
        self.sent.extend(due.iter().cloned());
        due.retain(|_| dice.bool());
        due.extend((0..3).filter_map(|_| dice.choice(&self.sent).cloned()));
        dice.shuffle(&mut due);
        due
    }

    fn perform(&mut self, run: &Run, effect: Effect) -> Vec<Input> {
        let (task, attempt) = match effect {
            Effect::Notify { wait } => return vec![Input::Notified { wait }],
            Effect::Remember => return vec![Input::Remembered],
            Effect::Dispatch { task, attempt } | Effect::Think { task, attempt } | Effect::Abort { task, attempt } => {
                (task, attempt)
            }
        };
        let Dispatch { to, address, body, .. } = run.dispatch(task);
        if !self.slots.contains_key(&address.key()) {
            let outcome = match (effect, body.target.as_deref()) {
                (Effect::Abort { .. }, _) => broken("cancelled"),
                (_, Some(target)) => self.nest(target, body.input.value().clone()),
                (_, None) => (self.sim.agents)(&to, &body, attempt),
            };
            self.slots.insert(address.key(), outcome);
        }
        let outcome = Box::new(self.slots[&address.key()].clone());
        vec![
            Input::Queued { task, attempt, message: 1 },
            Input::Stalled { task, attempt, reason: Some("no replica".to_owned()) },
            Input::Acked { task, attempt, replica: to, extensions: 0 },
            Input::Returned { task, attempt, outcome, message_id: address.key() },
        ]
    }

    /// A nested run is played to its end in the same weather.
    fn nest(&mut self, target: &str, input: Value) -> Outcome {
        let outer = std::mem::replace(&mut self.sim.target, if target == "t" { "t" } else { "inner" });
        let nested = World::play(self.sim, self.dice, self.seen, input);
        self.sim.target = outer;
        nested.finished.unwrap().outcome
    }
}
