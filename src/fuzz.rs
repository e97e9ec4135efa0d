//! A seeded mutation fuzzer, for the tests of the parsers that read untrusted bytes.
//!
//! It is not guided by coverage. Instead, the target returns a text that describes its outcome for each input, such as
//! the error's message. An input with a new outcome joins the corpus of inputs that are mutated. `cargo test` runs a
//! fixed number of rounds, and `make fuzz` sets `FUZZ_SECONDS`.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

const ROUNDS: u64 = 3000;
const MAX_INPUT_LENGTH: usize = 16 << 10;
const MAX_CORPUS: usize = 4096;

/// Bytes that often break a parser: false lengths, numbers at their limits, and the separators and escapes of
/// MessagePack, JSON and SSE.
const TOKENS: [&[u8]; 16] = [
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\xff\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xcf\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xcb\x7f\xf8\0\0\0\0\0\0",
    b"\xd4\x01\x00",
    b"\x91",
    b"[",
    b"1e999",
    b"\\ud800",
    b"\xef\xbb\xbf",
    b"\r",
    b"\n\n",
    b"data:",
    b"error:",
    b"[DONE]",
];

/// Calls `target` with mutations of the samples. If `target` panics, the test fails and shows the input.
pub(crate) fn fuzz(name: &str, samples: Vec<Vec<u8>>, mut target: impl FnMut(&[u8]) -> String) {
    let number = |variable| std::env::var(variable).ok().map(|text| text.parse::<u64>().expect(variable));
    let seed = number("FUZZ_SEED").unwrap_or(1);
    let seconds = number("FUZZ_SECONDS").map(Duration::from_secs);
    let rng = &mut Rng::with_seed(seed);
    let began = Instant::now();
    let sample_count = samples.len();
    let mut corpus = samples;
    let mut outcomes = HashSet::new();
    let mut round = 0;
    while seconds.map_or(round < ROUNDS, |seconds| began.elapsed() < seconds) {
        // Half of the rounds start from an original sample, because most of the corpus is invalid, and only a valid
        // input gets far into a parser.
        let among = if rng.bool() { sample_count } else { corpus.len() };
        let mut input = corpus[rng.usize(..among)].clone();
        for _ in 0..rng.u8(1..4) {
            let other = &corpus[rng.usize(..corpus.len())];
            if rng.u8(..3) == 0 || !mutate_structure(rng, &mut input) {
                mutate_bytes(rng, &mut input, other);
            }
            input.truncate(MAX_INPUT_LENGTH);
        }
        let Ok(outcome) = catch_unwind(AssertUnwindSafe(|| target(&input))) else {
            panic!("{name}: round {round} of seed {seed} fails on b\"{}\"", input.escape_ascii());
        };
        let outcome: String = outcome.chars().filter(char::is_ascii_alphabetic).take(48).collect();
        if corpus.len() < MAX_CORPUS && outcomes.insert(outcome) {
            corpus.push(input);
        }
        round += 1;
    }
    println!("{name}: {round} inputs from seed {seed}, of which {} were kept", outcomes.len());
    assert!(outcomes.len() > 10, "{name} takes nearly all inputs alike, so they do not reach far");
}

fn mutate_bytes(rng: &mut Rng, input: &mut Vec<u8>, other: &[u8]) {
    let span = |rng: &mut Rng, length: usize| {
        let start = rng.usize(..=length);
        let max = 1 << rng.u8(..9);
        start..length.min(start + rng.usize(..=max))
    };
    let at = span(rng, input.len());
    let (replaced, with) = match rng.u8(..7) {
        0 => (at, Vec::new()),
        1 => (at.start..input.len(), Vec::new()),
        2 => (at.start..input.len().min(at.start + 1), vec![rng.u8(..)]),
        3 => (at, other[span(rng, other.len())].to_vec()),
        4 => (at.clone(), input[at].repeat(rng.usize(2..8))),
        5 => (at, TOKENS[rng.usize(..TOKENS.len())].to_vec()),
        _ => (at.start..at.start, TOKENS[rng.usize(..TOKENS.len())].repeat(rng.usize(1..300))),
    };
    input.splice(replaced, with);
}

/// Changes one value and keeps the syntax valid, in a MessagePack map or in the JSON at the end of one line. Returns
/// false if the input has neither.
fn mutate_structure(rng: &mut Rng, input: &mut Vec<u8>) -> bool {
    if input.first().is_some_and(|first| (0x80..0x90).contains(first)) {
        let Ok(mut value) = crate::protocol::codec::decode::<Value>(input) else { return false };
        mutate_value(rng, &mut value);
        *input = crate::protocol::codec::encode(&value);
        return true;
    }
    let mut lines: Vec<Vec<u8>> = input.split(|byte| *byte == b'\n').map(<[u8]>::to_vec).collect();
    let opening = |(number, line): (usize, &Vec<u8>)| Some((number, line.iter().position(|byte| *byte == b'{')?));
    let candidates: Vec<(usize, usize)> = lines.iter().enumerate().filter_map(opening).collect();
    let Some((number, start)) = rng.choice(candidates) else { return false };
    let Ok(mut value) = serde_json::from_slice::<Value>(&lines[number][start..]) else { return false };
    mutate_value(rng, &mut value);
    lines[number].splice(start.., value.to_string().into_bytes());
    *input = lines.join(&b'\n');
    true
}

fn mutate_value(rng: &mut Rng, value: &mut Value) {
    match value {
        Value::Object(map) if !map.is_empty() && rng.u8(..16) > 0 => {
            let key = map.keys().nth(rng.usize(..map.len())).cloned().unwrap_or_default();
            if rng.u8(..8) == 0 { drop(map.remove(&key)) } else { mutate_value(rng, &mut map[&key]) }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..8) > 0 => {
            let item = rng.usize(..items.len());
            if rng.u8(..8) == 0 { items.push(items[item].clone()) } else { mutate_value(rng, &mut items[item]) }
        }
        Value::String(text) if rng.bool() => {
            let kept: String = text.chars().take(rng.usize(..=text.len())).collect();
            let ends = ["", "é🦀", "\0", "\n", "<think>", "</think>", "<", "{", "\"", " ", &"🦀".repeat(200)];
            *text = kept + ends[rng.usize(..ends.len())];
        }
        _ => {
            let odd =
                json!([null, true, 0, 1, -1, u32::MAX, i64::MAX, i64::MIN, u64::MAX, 0.5, 1e308, "", [], {}, [value]]);
            *value = rng.choice(odd.as_array().into_iter().flatten().collect::<Vec<_>>()).cloned().unwrap_or_default();
        }
    }
}
