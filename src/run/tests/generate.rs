//! Random workflows and teams, and the agents, models and people that go with them.
//!
//! Each of those answers by a hash of what it is asked, so the order of the questions changes no answer.

use fastrand::Rng;

use super::handler::{Script, call, first, sleep, wait_for};
use super::*;
use crate::chat::{Completion, ToolCall};
use crate::protocol::{Action, LEADER, digest};

/// Workflow `w` may call team `t`, and both may call workflow `inner`. Any of them may use the handler `h`.
pub(super) fn system(seed: u64) -> (Sim, String) {
    let rng = &mut Rng::with_seed(seed);
    let (outer, inner) =
        (workflow(rng, 6, &["a", "b", "strict", "inner", "t", "h"]), workflow(rng, 2, &["a", "c", "h"]));
    let (mode, rounds, tasks) = (pick(rng, &["route", "coordinate", "coordinate"]), rng.u8(1..4), rng.u8(2..8));
    let people = pick(rng, &["", "tools = ['ask']\napprove = { a = true, strict = 'arguments.body < \"5\"' }\n"]);
    let text = format!(
        "{outer}[workflows.inner]\n{inner}[models.m]\nprovider = 'openai'\nmodel = 'x'\n[teams.t]\nmodel = 'm'\n\
         mode = '{mode}'\nmax_rounds = {rounds}\nmax_delegations = {tasks}\nmembers = ['a', 'b', 'strict', 'inner', 'h']\n{people}"
    );
    let mut sim = Sim::new(&text, move |agent, task, attempt| {
        let rng =
            &mut rng_for(json!([seed, agent, task.step.as_deref().map(without_number), task.input.value(), attempt]));
        match rng.u8(..40) {
            0 => failed("no"),
            1..6 => Outcome::failed(TaskError::retryable("agent_error", "not now")),
            _ if agent == LEADER => model(rng),
            _ => work(rng, agent),
        }
    });
    sim.system.agents["h"].calls.push("inner".to_owned());
    sim.target = pick(rng, &["w", "w", "w", "t"]);
    for target in ["w", "t", "inner", "a", "h"].into_iter().filter(|_| rng.u8(..4) == 0) {
        sim = sim.with_key(target, "session_id");
    }
    (sim, text)
}

fn workflow(rng: &mut Rng, most: usize, callees: &[&'static str]) -> String {
    // Only one step loops back to an earlier one, because a manifest may not have two loops that share a step.
    let (count, loop_end) = (rng.usize(1..=most), rng.usize(1..most));
    let steps: Vec<String> = (0..count).map(|number| step(rng, number, number == loop_end, callees)).collect();
    let outputs: Vec<String> = (0..steps.len()).map(|number| format!("{{{{ steps.s{number}.output }}}}")).collect();
    format!("output = {outputs:?}\nsteps = [\n{}]\n", steps.concat())
}

fn step(rng: &mut Rng, number: usize, loops_back: bool, callees: &[&'static str]) -> String {
    let needs: Vec<String> = (0..number).filter(|_| rng.bool()).map(|earlier| format!("s{earlier}")).collect();
    let exhausted = pick(rng, &["fail", "escalate", "escalate", "continue", "continue"]);
    let listed = rng.u8(..3) == 0;
    let from = match needs.last() {
        Some(last) if !listed && loops_back => format!("from = '{last}', "),
        _ => String::new(),
    };
    let mut reads: Vec<String> = needs.iter().map(|need| format!("{{{{ steps.{need}.output }}}}")).collect();
    reads.push(if listed { "{{ item }}" } else { "{{ input }}" }.to_owned());
    let revised = loops_back || rng.u8(..4) == 0;
    reads.extend(revised.then(|| "{{ revision.round }}".to_owned()));
    let body = pick(rng, &["'text'", "'text'", "'text'", "'{{ input | length }}'"]);
    let waits =
        ["sleep = '1s'", "sleep = '2d'", "wait_for = 'go'", "wait_for = 'never', timeout = '1h'", "ask = 'Well?'"];
    let has_agent = rng.u8(..5) > 0;
    let kind = if has_agent { format!("agent = '{}'", pick(rng, callees)) } else { pick(rng, &waits).to_owned() };
    let keys = [
        (true, format!("id = 's{number}', {kind}, needs = {needs:?}")),
        (has_agent && rng.u8(..3) == 0, format!("undo = '{}'", pick(rng, &["b", "b", "h"]))),
        (has_agent, format!("input = {{ body = {body}, reads = {reads:?} }}")),
        (listed, format!("for_each = 'range({}) | list', max_parallel = {}", rng.u8(..5), rng.u8(1..4))),
        (revised, format!("revise = {{ {from}while = 'confidence < 0.7', max = 2, exhausted = '{exhausted}' }}")),
        (
            has_agent && rng.u8(..4) == 0,
            format!("gate = {{ retry_below = 0.5, fallback = 'c', exhausted = '{exhausted}' }}"),
        ),
        (has_agent && rng.u8(..5) == 0, format!("approve = '{}'", pick(rng, &["before", "after"]))),
        (rng.u8(..8) == 0, "when = 'false'".to_owned()),
        (rng.bool(), "on_error = 'continue'".to_owned()),
    ];
    let keys: Vec<String> = keys.into_iter().filter_map(|(wanted, key)| wanted.then_some(key)).collect();
    format!("  {{ {} }},\n", keys.join(", "))
}

/// What the handler `h` asks for. Every `first` has a sure winner, and calls to `h` and `inner` go only one deep.
pub(super) fn script(input: &Value, may_recurse: bool) -> Script {
    let rng = &mut rng_for(input.clone());
    let mut operation = |stage: u8, branch: u8| {
        let input = json!({"body": "text", "from": rng.u32(..), "place": [stage, branch]});
        let undo = rng.bool().then_some("b");
        let (name, action) = match rng.u8(..12) {
            0 => ("nap", sleep(pick(rng, &[0, 1, 100_000]))),
            1 => ("go", wait_for(None)),
            2 => ("never", wait_for(Some(3600))),
            3 => (
                "ask",
                Action::Ask { question: "Well?".to_owned(), show: Payload::new(input), schema: None, timeout_ms: None },
            ),
            4 => ("race", first([("work", call("a", input, undo)), ("late", sleep(1_000_000_000))])),
            5 => ("race", first([("never", wait_for(None)), ("nap", sleep(60))])),
            6 if may_recurse => ("deeper", call(pick(rng, &["h", "inner"]), input, undo)),
            7 => ("bad", call(pick(rng, &["strict", "w"]), json!([input]), None)),
            8 => {
                let (arguments, schema) = (Payload::new(input), Payload::new(json!({})));
                ("held", Action::Approve { tool: "shop.pay".to_owned(), arguments, schema, doubt: None })
            }
            _ => ("work", call(pick(rng, &["a", "c"]), input, undo)),
        };
        (name.to_owned(), action)
    };
    (0..3).map(|stage| (0..1 + stage % 2).map(|branch| operation(stage, branch)).collect()).collect()
}

/// The id of an operation's step without its number, which depends on the order in which handlers ask.
pub(super) fn without_number(step: &str) -> &str {
    match step.split_once('.') {
        Some((name, _)) if name != LEADER => name,
        _ => step,
    }
}

fn work(rng: &mut Rng, agent: &str) -> Outcome {
    let changes = rng.bool().then(|| Payload::new(json!({"states": {"session_state": {agent: "was here"}}})));
    Outcome { changes, ..with_confidence(pick(rng, &[0.3, 0.6, 0.9, 1.0, 1.0]), json!(rng.u32(..))) }
}

fn model(rng: &mut Rng) -> Outcome {
    let call = |number: u8| ToolCall {
        id: number.to_string(),
        name: ["a", "b", "strict", "inner", "h", "ask"][usize::from(number % 6)].to_owned(),
        arguments: Ok(json!({"task": "work", "body": number.to_string(), "question": "Well?"})),
        reasoning: None,
    };
    let calls = (0..rng.u8(..4)).map(|_| call(rng.u8(..))).collect();
    ok(json!(Completion { text: rng.u32(..).to_string(), calls, ..Completion::default() }))
}

/// A person's answer to a wait. It is never a retry, because that would lead to the same wait forever.
pub(super) fn person(run: &Run, waiting: &Waiting) -> Answer {
    let rng = &mut rng_for(json!([waiting.step.as_deref().map(without_number), waiting.item, waiting.payload]));
    let kind = run.waits[waiting.number as usize].wait.kind;
    let ruling = match (rng.u8(..12), kind.is_approval()) {
        _ if kind == WaitKind::Question => Ruling::Answer,
        (1.., _) if kind == WaitKind::UndoFailed => Ruling::Approve,
        (0..3, true) => Ruling::Reject,
        (0, false) => Ruling::Fail,
        (_, false) if kind.is_violation() => Ruling::Supply,
        (3..7, false) => Ruling::Supply,
        _ => Ruling::Approve,
    };
    let edits = kind == WaitKind::ApproveCall && ruling == Ruling::Approve && rng.bool();
    let value = if waiting.schema["type"] == "string" { json!("by hand") } else { json!({"body": "by hand"}) };
    let payload = (edits || matches!(ruling, Ruling::Supply | Ruling::Answer)).then_some(value);
    Answer { wait: waiting.number, ..answer(ruling, "because", payload) }
}

fn rng_for(question: Value) -> Rng {
    Rng::with_seed(u64::from_str_radix(&digest(question.to_string().as_bytes())[..16], 16).unwrap())
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}
