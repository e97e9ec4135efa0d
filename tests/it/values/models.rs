//! Arbitrary JSON as a model's answer, as the arguments of its call, and as the result of an MCP tool.

use fastrand::Rng;
use serde_json::{Value, json};

use super::arbitrary::{Sample, samples, seed};
use crate::support::model::{Asked, Say, ScriptedModel};
use crate::support::{System, assert_has, completed, each};

/// `handy` calls the tool and then answers, `plain` only answers, and `basic` is `handy` with emulated tools.
const AGENTS: [&str; 3] = ["handy", "plain", "basic"];
const MANIFEST: &str = "
models.basic.tool_calling = false
mcp.kit.command = ['python3', 'replay.py']
agents.handy = { model = 'handy', produces = 'any@1', max_repairs = 1, tools = ['kit.reply'] }
agents.plain = { model = 'plain', produces = 'any@1', max_repairs = 1 }
agents.basic = { model = 'basic', produces = 'any@1', max_repairs = 1, tools = ['kit.reply'] }
";

#[test]
fn any_value_passes_an_openai_agent_whole_or_is_refused_with_its_path() {
    any_value_passes("openai");
}

#[test]
fn any_value_passes_an_anthropic_agent_whole_or_is_refused_with_its_path() {
    any_value_passes("anthropic");
}

fn any_value_passes(provider: &str) {
    let (samples, seed) = (samples(48), seed());
    let scripted = samples.clone();
    let model =
        ScriptedModel::new(move |asked, number| script(asked, &scripted, &mut Rng::with_seed(seed + number as u64)));
    let manifest = model.tables(&AGENTS).replace("'openai'", &format!("'{provider}'")) + MANIFEST;
    let files = [("contracts/any/1.0.0.json", "{}"), ("replay.py", include_str!("../../mcp/replay.py"))];
    let system = System::with_files(&manifest, &files);
    let _processes = system.start(&AGENTS);
    for (index, (Sample { text, expected }, agent)) in samples.iter().zip(AGENTS.iter().cycle()).enumerate() {
        println!("sample {index}, through {agent}");
        let reply = format!(r#"{{"jsonrpc": "2.0", "id": @ID@, "result": {{"structuredContent": {text}}}}}"#);
        system.write("result", reply + "\n");
        system.write("calls.log", "");
        let report = system.run(agent, json!(index.to_string()));
        let told = strings(&model.asked(agent).last().unwrap().body["messages"]).join("\n");
        let calls = system.read("calls.log");
        let calls = calls.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        // As text, which tells 1 from 1.0, and 0.0 from -0.0.
        let received: Vec<String> =
            calls.filter_map(|call| call.pointer("/params/arguments/value").map(Value::to_string)).collect();
        match expected {
            Ok(value) => assert_eq!(completed(report).to_string(), value.to_string()),
            Err(path) => {
                assert_eq!(each(&report["waiting"][0]["mismatches"], "/path"), json!([path]), "{report:#}");
                assert_has(&told, &[&format!("- at {path}, ")]);
            }
        }
        if *agent != "plain" {
            assert_eq!(received, expected.iter().map(Value::to_string).collect::<Vec<_>>());
            let result = expected.as_ref().map_or(text.clone(), Value::to_string);
            // A longer result is cut off, with a note.
            assert_has(&told, &[&result.chars().take(64_000).collect::<String>()]);
            if let Err(path) = expected {
                assert_has(&told, &[&format!("a value would change: at $.value{}, ", &path[1..])]);
            }
        }
    }
}

fn strings(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(strings).collect(),
        Value::Object(fields) => fields.values().flat_map(strings).collect(),
        other => other.as_str().into_iter().collect(),
    }
}

/// The second call fetches the sample even if the first, which hands it over, is refused.
fn script(asked: &Asked, samples: &[Sample], random: &mut Rng) -> Say {
    let index: usize = strings(&asked.body["messages"]).iter().find_map(|text| text.parse().ok()).unwrap();
    let text = &samples[index].text;
    let calls = [format!(r#"{{"file": "result", "value": {text}}}"#), r#"{"file": "result"}"#.to_owned()];
    let answer = match (asked.model(), asked.turn()) {
        ("handy", 0) => return reply(asked, "", &calls, random),
        ("handy", 1) => text.clone(),
        ("basic", 0) => {
            let actions = calls.map(|call| format!(r#"{{"tool": "reply", "arguments": {call}}}"#));
            format!(r#"{{"actions": [{}]}}"#, actions.join(", "))
        }
        ("basic", 1) => format!(r#"{{"actions": [{{"tool": "final_answer", "answer": {text}}}]}}"#),
        _ => format!(r#"{{"json_value": {text}}}"#),
    };
    let answer = match random.u8(..3) {
        0 => format!("Like this:\n```json\n[1]\n```\nSo:\n```json\n{answer}\n```\nDone."),
        1 if answer.starts_with(['[', '{']) => format!("As [] says, it is {answer}. Done."),
        _ => answer,
    };
    reply(asked, &answer, &[], random)
}

/// Mostly a stream, and else one body in which the arguments are objects. Either is cut at random bytes.
fn reply(asked: &Asked, text: &str, calls: &[String], random: &mut Rng) -> Say {
    let body = match (asked.head.contains("/messages"), random.u8(..4)) {
        (false, 0) => openai_body(text, calls),
        (true, 0) => anthropic_body(text, calls),
        (false, _) => stream(openai_events(text, calls, random)),
        (true, _) => stream(anthropic_events(text, calls, random)),
    };
    Say::Chunks(cut(body.as_bytes(), random).map(<[u8]>::to_vec).collect())
}

/// Numbers that nobody reads, and that could not be kept.
const TIMINGS: &str = r#""timings": [0.12345678901234567890123, 1e999, NaN, -Infinity]"#;

fn stream(events: Vec<String>) -> String {
    events.iter().map(|fields| format!("data: {{{TIMINGS}, {fields}}}\n\n")).collect()
}

fn openai_body(text: &str, calls: &[String]) -> String {
    let call = |arguments| format!(r#"{{"function": {{"name": "reply", "arguments": {arguments}}}}}"#);
    let (text, calls) = (json!(text), calls.iter().map(call).collect::<Vec<_>>().join(", "));
    format!(r#"{{{TIMINGS}, "choices": [{{"message": {{"content": {text}, "tool_calls": [{calls}]}}}}]}}"#)
}

fn anthropic_body(text: &str, calls: &[String]) -> String {
    let uses: String =
        calls.iter().map(|input| format!(r#", {{"type": "tool_use", "name": "reply", "input": {input}}}"#)).collect();
    format!(r#"{{{TIMINGS}, "type": "message", "content": [{}{uses}]}}"#, json!({"type": "text", "text": text}))
}

fn openai_events(text: &str, calls: &[String], random: &mut Rng) -> Vec<String> {
    let mut deltas: Vec<_> = pieces(text, random).iter().map(|piece| format!(r#""content": {piece}"#)).collect();
    for (index, arguments) in calls.iter().enumerate() {
        let delta = |field: String| format!(r#""tool_calls": [{{"index": {index}, "function": {{{field}}}}}]"#);
        deltas.push(delta(r#""name": "reply""#.to_owned()));
        deltas.extend(pieces(arguments, random).iter().map(|piece| delta(format!(r#""arguments": {piece}"#))));
    }
    let events = deltas.iter().map(|delta| format!(r#""choices": [{{"delta": {{{delta}}}}}]"#));
    events.chain([r#""choices": [{"finish_reason": "stop"}]"#.to_owned()]).collect()
}

fn anthropic_events(text: &str, calls: &[String], random: &mut Rng) -> Vec<String> {
    let words = (json!({"type": "text", "text": ""}), r#""type": "text_delta", "text""#, text);
    let uses = calls.iter().map(|input| {
        let block = json!({"type": "tool_use", "name": "reply", "input": {}});
        (block, r#""type": "input_json_delta", "partial_json""#, input.as_str())
    });
    let mut events = Vec::new();
    for (index, (block, delta, text)) in [words].into_iter().chain(uses).enumerate() {
        events.push(format!(r#""type": "content_block_start", "index": {index}, "content_block": {block}"#));
        let event =
            |piece| format!(r#""type": "content_block_delta", "index": {index}, "delta": {{{delta}: {piece}}}"#);
        events.extend(pieces(text, random).iter().map(event));
    }
    events.push(r#""type": "message_stop""#.to_owned());
    events
}

/// JSON strings, cut as a server that counts in UTF-16 cuts them: also inside a surrogate pair.
fn pieces(text: &str, random: &mut Rng) -> Vec<String> {
    let written = |units: &[u16]| {
        let one = |decoded: Result<char, std::char::DecodeUtf16Error>| match decoded {
            Ok(c) if c < ' ' || c == '"' || c == '\\' => format!("\\u{:04x}", u32::from(c)),
            Ok(c) => c.to_string(),
            Err(half) => format!("\\u{:04x}", half.unpaired_surrogate()),
        };
        format!("\"{}\"", char::decode_utf16(units.iter().copied()).map(one).collect::<String>())
    };
    cut(&text.encode_utf16().collect::<Vec<_>>(), random).map(written).collect()
}

/// Into some hundred parts at most.
fn cut<'a, T>(mut rest: &'a [T], random: &mut Rng) -> impl Iterator<Item = &'a [T]> {
    let longest = 3 + rest.len() / 100;
    std::iter::from_fn(move || {
        rest.split_off(..random.usize(1..=longest).min(rest.len())).filter(|part| !part.is_empty())
    })
}
