//! Random runs end the same however their inputs are repeated, delayed and reordered, and their leaders crash.
//! Whenever they end or are cancelled, no call was made twice, and what was owed has been undone once.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;

use super::handler::{Progress, replay_script, suspended};
use super::*;
use crate::protocol::{Signal, SignalBody, Status, Suspension};

/// The number of random systems to try, unless `SIMULATION_SEEDS` sets another.
const SEEDS: u64 = 100;

#[test]
fn a_disturbed_run_ends_as_an_undisturbed_one_does() {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let mut seen = BTreeSet::new();
    for seed in 0..seeds {
        let (mut sim, manifest) = generate::system(seed);
        let undisturbed = World::new(&mut sim, None, &mut seen).play(None);
        let disturbed = World::new(&mut sim, Some(seed), &mut seen).play(None);
        World::new(&mut sim, Some(seed), &mut seen).play(Some(seed % 40));
        assert_eq!(
            comparable(&disturbed),
            comparable(&undisturbed),
            "seed {seed}, target `{}` of\n{manifest}",
            sim.target
        );
        seen.insert(undisturbed.status().to_string());
    }
    let wanted = "complete partial failed expanded postponed reopened revised answered directed concluded blocked \
        woken Person Replica Room Suspension requested suspended resumed unpaused signalled signal_forwarded \
        signal_delivered signal_withdrawn stop_sent undoing handed_over key_granted key_left session_read";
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
    let describe = |r: &StepResult| {
        json!([generate::without_number(&r.step), r.item, r.agent, r.attempt, r.status, r.output]).to_string()
    };
    // After a crash, a `first` may have its winner before its other waits have begun. Those then leave no result.
    let is_lost_wait = |r: &StepResult| r.agent.is_empty() && r.error["code"] == "cancelled";
    let mut results: Vec<String> = report.results.iter().filter(|r| !is_lost_wait(r)).map(describe).collect();
    results.sort();
    json!([report.status, report.output, report.confidence, report.caveats.len(), report.state, results])
}

struct World<'a> {
    sim: &'a mut Sim,
    /// The source of crashes, delays and repeats. With `None`, nothing goes wrong.
    rng: Option<Rng>,
    /// The names of the events that any run has logged, and the reasons for which any has parked.
    seen: &'a mut BTreeSet<String>,
    /// The SIGNALs that are on their way, each with the id of its run.
    signals: Vec<(String, SignalBody)>,
    signals_sent: usize,
    /// The inputs of the work that has succeeded and has an undo, and of the work whose undo was called.
    done: Vec<String>,
    undone: Vec<String>,
    /// The task that each call of a handler was given to.
    call_tasks: HashMap<String, String>,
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
    /// Whether the parent has asked this run to stop.
    is_cancelled: bool,
}

impl SimulatedRun {
    /// Whether a parent need not look at this run until it wakes the parent.
    fn is_blocking(&self) -> bool {
        matches!(self.run.parked_for(), Some(ParkedFor::Person | ParkedFor::Suspension))
    }
}

impl<'a> World<'a> {
    fn new(sim: &'a mut Sim, seed: Option<u64>, seen: &'a mut BTreeSet<String>) -> Self {
        Self {
            sim,
            rng: seed.map(Rng::with_seed),
            seen,
            signals: Vec::new(),
            signals_sent: 0,
            done: Vec::new(),
            undone: Vec::new(),
            call_tasks: HashMap::new(),
        }
    }

    fn play(mut self, cancel_at_turn: Option<u64>) -> Run {
        let Event::Started(start) = self.sim.first_event(json!("go")).remove(0).1 else { unreachable!() };
        let mut root = Self::begin(*start);
        for turn in 0..5000 {
            root.is_cancelled |= cancel_at_turn == Some(turn);
            self.turn(&mut root);
            if root.run.finished.is_some() {
                self.check_undo(&root);
                return root.run;
            }
        }
        panic!("the run does not end: {:#?}", &root.log[root.log.len().saturating_sub(100)..]);
    }

    /// A run that has succeeded may have undone some work too, in a nested run that failed.
    fn check_undo(&mut self, root: &SimulatedRun) {
        for input in &self.undone {
            let position = self.done.iter().position(|done| done == input);
            self.done.swap_remove(position.unwrap_or_else(|| panic!("{input} was undone more often than it was done")));
        }
        if root.run.is_ending() {
            assert_eq!(self.done, [""; 0], "this was not undone: {:#?}", root.run.report());
        }
    }

    fn begin(start: Start) -> SimulatedRun {
        let log = vec![(Timestamp::default(), Event::Started(Box::new(start)))];
        SimulatedRun {
            run: replay(&codec::encode(&log)),
            log,
            now: Timestamp::default(),
            slots: HashMap::new(),
            sent: Vec::new(),
            children: BTreeMap::new(),
            wake_ups: Vec::new(),
            is_cancelled: false,
        }
    }

    fn one_in(&mut self, chances: u8) -> bool {
        self.rng.as_mut().is_some_and(|rng| rng.u8(..chances) == 0)
    }

    /// A turn for each nested run, and then one decision of this one, unless it is parked and nothing wakes it.
    fn turn(&mut self, stored: &mut SimulatedRun) {
        for (task, child) in stored.children.iter_mut().filter(|(_, child)| child.run.finished.is_none()) {
            let before = child.run.parked_for().filter(|_| child.is_blocking());
            self.turn(child);
            if before.is_some() && child.run.parked_for() != before {
                stored.wake_ups.push(*task);
            }
        }
        let woken = if self.one_in(2) { Vec::new() } else { std::mem::take(&mut stored.wake_ups) };
        let mut inputs = self.collect_inputs(stored);
        let run = &stored.run;
        inputs.retain(|input| !matches!(input, Input::Blocked { task, .. } if woken.contains(task)));
        let has_message =
            inputs.iter().any(|input| matches!(input, Input::Answer(_) | Input::Signal(_) | Input::Cancel { .. }));
        if stored.is_blocking() && woken.is_empty() && !has_message && Self::time_to_skip_to(stored).is_none() {
            return;
        }
        if woken.iter().any(|task| run.blocked_tasks.contains(task)) {
            self.seen.insert("woken".to_owned());
        }
        let alarm = Self::time_to_skip_to(stored);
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

    /// The run's next timer, if it has nothing else to do. A timer that should lose its `first` is never waited for.
    fn time_to_skip_to(stored: &SimulatedRun) -> Option<Timestamp> {
        let run = &stored.run;
        let year = Duration::from_secs(365 * 86_400);
        run.next_alarm(Duration::ZERO).filter(|alarm| run.effects().is_empty() && alarm.since(stored.now) < year)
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
        // A replay after every append to a long log would take most of the test's time.
        let is_spared = whole && stored.log.len() > 100 && !self.one_in(8);
        if self.rng.is_none() || decided == 0 || is_spared {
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
        due.extend(self.signals_for(stored));
        if stored.is_cancelled && !stored.run.is_ending() {
            due.push(Input::Cancel { reason: "stop".to_owned() });
        }
        let Some(rng) = self.rng.as_mut() else { return due };
        // `Blocked` is never repeated, because an owner drops that input once the nested run has woken it.
        stored.sent.extend(due.iter().filter(|input| !matches!(input, Input::Blocked { .. })).cloned());
        due.retain(|_| rng.bool());
        due.extend((0..3).filter_map(|_| rng.choice(&stored.sent).cloned()).filter(|_| run.is_active()));
        rng.shuffle(&mut due);
        due
    }

    /// A SIGNAL is delivered until the log shows it. The operator sends `go` whenever the root run has a waiter for it.
    fn signals_for(&mut self, stored: &SimulatedRun) -> Vec<Input> {
        let run = &stored.run;
        let is_logged = |body: &SignalBody| match body {
            SignalBody::Send(signal) => run.signals.has(signal),
            SignalBody::Want { run: id, pause, .. } => run.signals.knows(&(id.clone(), *pause)),
            SignalBody::Deliver { pause, .. } => !run.is_paused(*pause),
            SignalBody::Withdraw { run: id, pause } => {
                let withdrawn = Event::SignalWithdrawn { run: id.clone(), pause: *pause };
                stored.log.iter().any(|(_, event)| *event == withdrawn)
            }
            SignalBody::Wake {} => true,
        };
        self.signals.retain(|(to, body)| *to != run.start.run_id || !is_logged(body));
        if run.signals.is_awaited("go") {
            self.signals_sent += 1;
            let signal = Signal {
                name: "go".to_owned(),
                key: self.signals_sent.to_string(),
                payload: Payload::new(json!("now")),
            };
            self.signals.push((run.start.run_id.clone(), SignalBody::Send(signal)));
        }
        let own = self.signals.iter().filter(|(to, _)| *to == run.start.run_id);
        own.map(|(_, body)| Input::Signal(Box::new(body.clone()))).collect()
    }

    /// The nested run of a task, which begins if it has not yet.
    fn child(stored: &mut SimulatedRun, task: usize) -> &mut SimulatedRun {
        let Dispatch { address, body, .. } = stored.run.dispatch(task);
        let start = Start {
            run_id: address.task.clone(),
            seed: address.task,
            target: body.target.unwrap(),
            plan: body.plan.unwrap(),
            input: body.input,
            shared: body.shared,
            has_prelude: !body.shared_keys.is_empty(),
            shared_keys: body.shared_keys,
            parent: Some(Parent {
                run_id: address.run,
                depth: body.depth.unwrap(),
                place: None,
                may_undo: body.may_undo,
            }),
            ..stored.run.start.clone()
        };
        stored.children.entry(task).or_insert_with(|| Self::begin(start))
    }

    /// Plays the handler `h`. The error has its inputs if it goes on waiting.
    fn handle(&mut self, run: &Run, task: usize, body: &TaskBody) -> Result<Outcome, Vec<Input>> {
        let may_recurse = run.depth() == 0 && run.operation(run.tasks[task].assignment.at.step).is_none();
        match replay_script(run, task, &generate::script(&body.input.value(), may_recurse)) {
            Progress::Done(results) => {
                let outputs: Vec<_> =
                    results.iter().map(|result| json!([result.output.value(), result.winner])).collect();
                let body = TaskBody { input: Payload::of(&outputs), ..body.clone() };
                Ok((self.sim.agents)("h", &body, run.tasks[task].counted_attempts()))
            }
            Progress::Waits(requests) => {
                let is_suspended =
                    if requests.is_empty() { self.rng.is_none() || self.one_in(2) } else { self.one_in(20) };
                if !is_suspended {
                    return Err(vec![Input::Requested { task, attempt: run.tasks[task].attempt, requests }]);
                }
                let seen = run.journal_length(task);
                Ok(suspended(Suspension { seen, unconfirmed: !requests.is_empty(), ..Default::default() }))
            }
        }
    }

    /// Keeps the accounts of the calls and of the undo, for an attempt that has just been made.
    fn record(&mut self, run: &Run, task: usize, outcome: &Outcome) {
        let assignment = &run.tasks[task].assignment;
        let step = assignment.at.step;
        let input = assignment.handoff.payload.value();
        if run.workflow.steps[step].undo.is_some()
            && outcome.status != Status::Failed
            && (!run.is_ending() || run.was_stopped(step))
        {
            self.done.push(input.to_string());
        }
        if run.is_undo(step) && run.tasks[task].attempt == 1 {
            self.undone.push(input["input"].to_string());
        }
        if outcome.undo.is_some() {
            self.seen.insert("handed_over".to_owned());
        }
        let mut asker = run.parent_step(step);
        while let Some(first) = asker.filter(|asker| run.kind_of(asker.step) == "first") {
            asker = run.parent_step(first.step);
        }
        if let Some(handler) = asker.and_then(|asker| run.unit(asker).task) {
            let call = format!("{} {}", run.tasks[handler].assignment.task_id, *input);
            let earlier = self.call_tasks.entry(call).or_insert_with(|| assignment.task_id.clone());
            assert_eq!(*earlier, assignment.task_id, "a call was made twice");
        }
    }

    fn perform(&mut self, stored: &mut SimulatedRun, effect: Effect) -> Vec<Input> {
        let (task, attempt) = match effect {
            Effect::SendSignal { message } => {
                self.signals.push(stored.run.outgoing_signal(message).clone());
                return vec![Input::SignalSent { message }];
            }
            Effect::StopNestedRun { task } => {
                Self::child(stored, task).is_cancelled = true;
                return vec![Input::StopSent { task }];
            }
            Effect::NotifyPerson { wait } => return vec![Input::Notified { wait }],
            Effect::SaveSession => return vec![Input::SessionSaved],
            Effect::ReadSession | Effect::QueueForKey { .. } | Effect::CheckKey { .. } | Effect::LeaveKey { .. } => {
                return vec![keys::perform_unopposed(&stored.run, effect)];
            }
            Effect::SendTask { task, attempt }
            | Effect::CallModel { task, attempt }
            | Effect::CancelAttempt { task, attempt } => (task, attempt),
        };
        let Dispatch { to, address, body, .. } = stored.run.dispatch(task);
        let queued = Input::Queued { task, attempt, message: 1 };
        if !stored.slots.contains_key(&address.key()) {
            let outcome = match (effect, body.target.as_deref()) {
                (Effect::CancelAttempt { .. }, _) => failed("cancelled"),
                (_, Some(_)) => {
                    let child = Self::child(stored, task);
                    let suspended = child.run.parked_for() == Some(ParkedFor::Suspension);
                    match &child.run.finished {
                        Some(finished) => finished.outcome.clone(),
                        None if child.is_blocking() => {
                            return vec![queued, Input::Blocked { task, attempt, suspended }];
                        }
                        None => return vec![queued],
                    }
                }
                (_, None) if to == "h" => match self.handle(&stored.run, task, &body) {
                    Ok(outcome) => outcome,
                    Err(inputs) => return inputs,
                },
                (_, None) => (self.sim.agents)(&to, &body, attempt),
            };
            self.record(&stored.run, task, &outcome);
            stored.slots.insert(address.key(), outcome);
        }
        let outcome = Box::new(stored.slots[&address.key()].clone());
        let returned = Input::Returned { task, attempt, outcome, message_id: address.key() };
        let stalled = Input::Stalled { task, attempt, reason: Some("no replica".to_owned()) };
        let acked = Input::Acked { task, attempt, replica: to, extensions: 0 };
        if self.one_in(3) { vec![queued, stalled] } else { vec![queued, stalled, acked, returned] }
    }
}
