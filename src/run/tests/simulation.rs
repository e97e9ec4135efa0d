//! Random runs end the same however their inputs are repeated, delayed and reordered, and their leaders crash.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::*;

/// The number of random systems to try, unless `SIMULATION_SEEDS` sets another.
const SEEDS: u64 = 100;

#[test]
fn a_disturbed_run_ends_as_an_undisturbed_one_does() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        let (mut sim, manifest) = generate::system(seed);
        let undisturbed = World { sim: &mut sim, rng: None, seen: &mut seen }.play();
        let disturbed = World { sim: &mut sim, rng: Some(Rng::with_seed(seed)), seen: &mut seen }.play();
        assert_eq!(
            comparable(&disturbed),
            comparable(&undisturbed),
            "seed {seed}, target `{}` of\n{manifest}",
            sim.target
        );
        seen.insert(undisturbed.status().to_string());
    }
    let wanted = "complete partial failed expanded postponed reopened revised answered directed concluded blocked \
        woken Person Replica Room";
    let missing: Vec<&str> = wanted.split(' ').filter(|word| !seen.contains(*word)).collect();
    assert!(missing.is_empty(), "no run has come to {missing:?}");
}

/// What two executions of a run must agree on. For a failed run that is only the status, because either of two parallel
/// failures may come first and stop the other.
fn comparable(run: &Run) -> Value {
    let report = run.report();
    if report.status == RunStatus::Failed {
        return json!(report.status);
    }
    let describe = |r: &StepResult| json!([r.step, r.item, r.agent, r.attempt, r.status, r.output]).to_string();
    let mut results: Vec<String> = report.results.iter().map(describe).collect();
    results.sort();
    json!([report.status, report.output, report.confidence, report.caveats.len(), report.state, results])
}

struct World<'a> {
    sim: &'a mut Sim,
    /// The source of crashes, delays and repeats. With `None`, nothing goes wrong.
    rng: Option<Rng>,
    /// The names of the events that any run has logged, and the reasons for which any has parked.
    seen: &'a mut BTreeSet<String>,
}

/// One run, with everything that the broker would keep for it across a leader's crash.
struct SimulatedRun {
    run: Run,
    log: Log,
    now: Timestamp,
    slots: HashMap<String, Outcome>,
    /// Every input so far. Any of them may come again at any time.
    sent: Vec<Input>,
    /// The nested runs, by task. Each advances by itself, and wakes this run when it stops waiting.
    children: BTreeMap<usize, SimulatedRun>,
    wake_ups: Vec<usize>,
}

impl World<'_> {
    fn play(mut self) -> Run {
        let mut root = self.begin(self.sim.target, json!("go"));
        for _ in 0..5000 {
            self.turn(&mut root);
            if root.run.finished.is_some() {
                return root.run;
            }
        }
        panic!("the run does not end: {:#?}", &root.log[root.log.len().saturating_sub(100)..]);
    }

    fn begin(&mut self, target: &'static str, input: Value) -> SimulatedRun {
        let outer = std::mem::replace(&mut self.sim.target, target);
        let log = self.sim.first_event(input);
        self.sim.target = outer;
        let (run, now) = (replay(&codec::encode(&log)), Timestamp::default());
        SimulatedRun {
            run,
            log,
            now,
            slots: HashMap::new(),
            sent: Vec::new(),
            children: BTreeMap::new(),
            wake_ups: Vec::new(),
        }
    }

    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.as_mut().is_some_and(|rng| rng.u8(..chances) == 0)
    }

    /// A turn for each nested run, and then one decision of this one, unless it is parked and nothing wakes it.
    fn turn(&mut self, stored: &mut SimulatedRun) {
        for (task, child) in stored.children.iter_mut().filter(|(_, child)| child.run.finished.is_none()) {
            let was_waiting = child.run.status() == RunStatus::Waiting;
            self.turn(child);
            if was_waiting && child.run.status() != RunStatus::Waiting {
                stored.wake_ups.push(*task);
            }
        }
        let woken = if self.one_in(2) { Vec::new() } else { std::mem::take(&mut stored.wake_ups) };
        let mut inputs = self.collect_inputs(stored);
        let run = &stored.run;
        inputs.retain(|input| !matches!(input, Input::Blocked { task, .. } if woken.contains(task)));
        let is_answered = inputs.iter().any(|input| matches!(input, Input::Answer(_)));
        if run.status() == RunStatus::Waiting && woken.is_empty() && !is_answered {
            return;
        }
        if woken.iter().any(|task| run.blocked_tasks.contains(task)) {
            self.seen.insert("woken".to_owned());
        }
        let alarm = run.next_alarm(Duration::ZERO).filter(|_| run.effects().is_empty());
        let pause = Duration::from_millis(if self.one_in(4) { 11_000 } else { 100 });
        stored.now = alarm.unwrap_or(stored.now).max(stored.now + pause);
        if self.one_in(8) {
            inputs.push(Input::NoPermit);
        }
        let is_claimed = !stored.run.is_active() || !woken.is_empty() || self.one_in(2);
        let claim =
            is_claimed.then(|| Input::Claim { replica: "leader-1".to_owned(), message: 1, unblocks: Some(woken) });
        let env = Env { now: stored.now, system: &self.sim.system, fleet: &Offline };
        let events = stored.run.decide(&env, claim.into_iter().chain(inputs));
        self.append(stored, events);
    }

    /// Logs the events. With an `rng`, the leader crashes after each append. A large append is several log entries, so
    /// it may also crash in the middle of one.
    fn append(&mut self, stored: &mut SimulatedRun, mut events: Vec<Event>) {
        let decided = events.len();
        if let Some(rng) = self.rng.as_mut() {
            let ends = (1..=decided).filter(|end| !events[end - 1].shares_entry_with_next()).collect::<Vec<_>>();
            events.truncate(rng.choice(ends).filter(|_| rng.u8(..3) == 0).unwrap_or(decided));
        }
        let whole = events.len() == decided;
        self.seen.extend(events.iter().filter_map(|event| json!(event).as_object()?.keys().next().cloned()));
        self.seen.extend(stored.run.parked_for().map(|reason| format!("{reason:?}")));
        stored.log.extend(events.into_iter().map(|event| (stored.now, event)));
        if self.rng.is_none() || decided == 0 {
            return;
        }
        let successor = replay(&codec::encode(&stored.log));
        if whole {
            let state = |run: &Run| (json!(run.report()), run.effects(), run.timers());
            assert_eq!(state(&successor), state(&stored.run));
        }
        stored.run = successor;
    }

    /// The inputs of the next decision. With an `rng`, they are some of those that are due and some old ones, in any
    /// order. Without one, they are all that are due, and a person answers only once the run has parked.
    fn collect_inputs(&mut self, stored: &mut SimulatedRun) -> Vec<Input> {
        let effects = if stored.run.is_active() { stored.run.effects() } else { Vec::new() };
        let mut due: Vec<Input> = effects.into_iter().flat_map(|effect| self.perform(stored, effect)).collect();
        let run = &stored.run;
        if self.one_in(4) || !run.is_active() {
            let waits = run.open_waits(&Default::default());
            due.extend(waits.iter().map(|wait| Input::Answer(Box::new(generate::person(run, &wait.describe())))));
        }
        let Some(rng) = self.rng.as_mut() else { return due };
        // `Blocked` is never repeated, because an owner drops that input once the nested run has woken it.
        stored.sent.extend(due.iter().filter(|input| !matches!(input, Input::Blocked { .. })).cloned());
        due.retain(|_| rng.bool());
        due.extend((0..3).filter_map(|_| rng.choice(&stored.sent).cloned()).filter(|_| run.is_active()));
        rng.shuffle(&mut due);
        due
    }

    fn perform(&mut self, stored: &mut SimulatedRun, effect: Effect) -> Vec<Input> {
        let (task, attempt) = match effect {
            Effect::NotifyPerson { wait } => return vec![Input::Notified { wait }],
            Effect::SaveSession => return vec![Input::SessionSaved],
            Effect::SendTask { task, attempt }
            | Effect::CallModel { task, attempt }
            | Effect::CancelAttempt { task, attempt } => (task, attempt),
        };
        let Dispatch { to, address, body, .. } = stored.run.dispatch(task);
        let queued = Input::Queued { task, attempt, message: 1 };
        if !stored.slots.contains_key(&address.key()) {
            let outcome = match (effect, body.target.as_deref()) {
                (Effect::CancelAttempt { .. }, _) => failed("cancelled"),
                (_, Some(target)) => {
                    let begin = || self.begin(if target == "t" { "t" } else { "inner" }, body.input.to_value());
                    let child = &stored.children.entry(task).or_insert_with(begin).run;
                    match (&child.finished, child.status()) {
                        (Some(finished), _) => finished.outcome.clone(),
                        (None, RunStatus::Waiting) => return vec![queued, Input::Blocked { task, attempt }],
                        (None, _) => return vec![queued],
                    }
                }
                (_, None) => (self.sim.agents)(&to, &body, attempt),
            };
            stored.slots.insert(address.key(), outcome);
        }
        let outcome = Box::new(stored.slots[&address.key()].clone());
        let returned = Input::Returned { task, attempt, outcome, message_id: address.key() };
        let stalled = Input::Stalled { task, attempt, reason: Some("no replica".to_owned()) };
        let acked = Input::Acked { task, attempt, replica: to, extensions: 0 };
        if self.one_in(3) { vec![queued, stalled] } else { vec![queued, stalled, acked, returned] }
    }
}
