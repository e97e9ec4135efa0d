//! Random workflows and teams, and the agents, models and people that go with them.
//!
//! Each of those answers by a hash of what it is asked, so the order of the questions changes no answer.

use fastrand::Rng;

use super::*;
use crate::chat::{Completion, ToolCall};
use crate::protocol::{LEADER, digest};

/// Workflow `w` may call team `t`, and both may call workflow `inner`.
pub(super) fn system(seed: u64) -> (Sim, String) {
    let dice = &mut Rng::with_seed(seed);
    let (outer, inner) = (workflow(dice, 6, &["a", "b", "strict", "inner", "t"]), workflow(dice, 2, &["a", "c"]));
    let (mode, rounds, tasks) = (pick(dice, &["route", "coordinate", "coordinate"]), dice.u8(1..4), dice.u8(2..8));
    let text = format!(
        "{outer}[workflows.inner]\n{inner}[models.m]\nprovider = 'openai'\nmodel = 'x'\n[teams.t]\nmodel = 'm'\n\
         mode = '{mode}'\nmax_rounds = {rounds}\nmax_delegations = {tasks}\nmembers = ['a', 'b', 'strict', 'inner']\n"
    );
    let mut sim = Sim::new(&text, move |agent, task, attempt| {
        let dice = &mut dice_for(json!([seed, agent, task.step, task.input.value(), attempt]));
        match dice.u8(..40) {
            0 => broken("no"),
            1..6 => Outcome::failed(TaskError::retryable("agent_error", "not now")),
            _ if agent == LEADER => model(dice),
            _ => work(dice, agent),
        }
    });
    sim.target = pick(dice, &["w", "w", "w", "t"]);
    (sim, text)
}

fn workflow(dice: &mut Rng, most: usize, callees: &[&'static str]) -> String {
    // Two loops of several steps may share one, which no manifest may ask for.
    let (count, looper) = (dice.usize(1..=most), dice.usize(1..most));
    let steps: Vec<String> = (0..count).map(|number| step(dice, number, number == looper, callees)).collect();
    let outputs: Vec<String> = (0..steps.len()).map(|number| format!("{{{{ steps.s{number}.output }}}}")).collect();
    format!("output = {outputs:?}\nsteps = [\n{}]\n", steps.concat())
}

fn step(dice: &mut Rng, number: usize, loops_back: bool, callees: &[&'static str]) -> String {
    let needs: Vec<String> = (0..number).filter(|_| dice.bool()).map(|earlier| format!("s{earlier}")).collect();
    let exhausted = pick(dice, &["fail", "escalate", "escalate", "continue", "continue"]);
    let listed = dice.u8(..3) == 0;
    let from = match needs.last() {
        Some(last) if !listed && loops_back => format!("from = '{last}', "),
        _ => String::new(),
    };
    let mut reads: Vec<String> = needs.iter().map(|need| format!("{{{{ steps.{need}.output }}}}")).collect();
    reads.push(if listed { "{{ item }}" } else { "{{ input }}" }.to_owned());
    let revised = loops_back || dice.u8(..4) == 0;
    reads.extend(revised.then(|| "{{ revision.round }}".to_owned()));
    let body = pick(dice, &["'text'", "'text'", "'text'", "'{{ input | length }}'"]);
    let keys = [
        (true, format!("id = 's{number}', agent = '{}', needs = {needs:?}", pick(dice, callees))),
        (true, format!("input = {{ body = {body}, reads = {reads:?} }}")),
        (listed, format!("for_each = 'range({}) | list', max_parallel = {}", dice.u8(..5), dice.u8(1..4))),
        (revised, format!("revise = {{ {from}while = 'confidence < 0.7', max = 2, exhausted = '{exhausted}' }}")),
        (dice.u8(..4) == 0, format!("gate = {{ retry_below = 0.5, fallback = 'c', exhausted = '{exhausted}' }}")),
        (dice.u8(..5) == 0, format!("approve = '{}'", pick(dice, &["before", "after"]))),
        (dice.u8(..8) == 0, "when = 'false'".to_owned()),
        (dice.bool(), "on_error = 'continue'".to_owned()),
    ];
    let keys: Vec<String> = keys.into_iter().filter_map(|(wanted, key)| wanted.then_some(key)).collect();
    format!("  {{ {} }},\n", keys.join(", "))
}

fn work(dice: &mut Rng, agent: &str) -> Outcome {
    let changes = dice.bool().then(|| Payload::new(json!({"states": {"session_state": {agent: "was here"}}})));
    Outcome { changes, ..sure(pick(dice, &[0.3, 0.6, 0.9, 1.0, 1.0]), json!(dice.u32(..))) }
}

fn model(dice: &mut Rng) -> Outcome {
    let call = |number: u8| ToolCall {
        id: number.to_string(),
        name: ["a", "b", "strict", "inner", "nobody"][usize::from(number % 5)].to_owned(),
        arguments: Ok(json!({"task": "work", "body": number.to_string()})),
        reasoning: None,
    };
    let calls = (0..dice.u8(..4)).map(|_| call(dice.u8(..))).collect();
    ok(json!(Completion { text: dice.u32(..).to_string(), calls, ..Completion::default() }))
}

/// What a person says to a wait. None asks for a retry, since it would meet the same wait without end.
pub(super) fn person(run: &Run, waiting: &Waiting) -> Answer {
    let dice = &mut dice_for(json!([waiting.step, waiting.item, waiting.payload]));
    let kind = run.waits[waiting.number as usize].wait.kind;
    let ruling = match (dice.u8(..12), kind.is_approval()) {
        (0..3, true) => Ruling::Reject,
        (0, false) => Ruling::Fail,
        (_, false) if kind.is_violation() => Ruling::Supply,
        (3..7, false) => Ruling::Supply,
        _ => Ruling::Approve,
    };
    let payload = (ruling == Ruling::Supply).then(|| json!({"body": "by hand"}));
    Answer { wait: waiting.number, ..answer(ruling, "because", payload) }
}

fn dice_for(question: Value) -> Rng {
    Rng::with_seed(u64::from_str_radix(&digest(question.to_string().as_bytes())[..16], 16).unwrap())
}

fn pick<T: Copy>(dice: &mut Rng, choices: &[T]) -> T {
    choices[dice.usize(..choices.len())]
}
