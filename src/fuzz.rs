//! A seeded mutation fuzzer for the parsers of other people's bytes.
//!
//! It is not guided by coverage. A target names the way in which it took each input, and an input that was taken in a
//! new way joins those that are mutated. `cargo test` does a fixed number of rounds; `make fuzz` sets `FUZZ_SECONDS`.

use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

const ROUNDS: u64 = 3000;
const LONGEST: usize = 16 << 10;
const MOST_KEPT: usize = 4096;

/// Lengths that lie, numbers at their limits, and the separators and escapes of MessagePack, JSON and SSE.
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

/// Feeds `target` mutations of the samples. A panic in it fails the test, and shows the input.
pub(crate) fn fuzz(name: &str, samples: Vec<Vec<u8>>, mut target: impl FnMut(&[u8]) -> String) {
    let number = |variable| std::env::var(variable).ok().map(|text| text.parse::<u64>().expect(variable));
    let (seed, seconds) = (number("FUZZ_SEED").unwrap_or(1), number("FUZZ_SECONDS").map(Duration::from_secs));
    let (dice, began, given) = (&mut Rng::with_seed(seed), Instant::now(), samples.len());
    let (mut corpus, mut ways, mut round) = (samples, HashSet::new(), 0);
    while seconds.map_or(round < ROUNDS, |seconds| began.elapsed() < seconds) {
        // Most of what is kept is broken, and only a sound input gets far.
        let among = if dice.bool() { given } else { corpus.len() };
        let mut input = corpus[dice.usize(..among)].clone();
        for _ in 0..dice.u8(1..4) {
            let other = &corpus[dice.usize(..corpus.len())];
            if dice.u8(..3) == 0 || !mutate_structure(dice, &mut input) {
                mutate_bytes(dice, &mut input, other);
            }
            input.truncate(LONGEST);
        }
        let Ok(way) = catch_unwind(AssertUnwindSafe(|| target(&input))) else {
            panic!("{name}: round {round} of seed {seed} fails on b\"{}\"", input.escape_ascii());
        };
        let way: String = way.chars().filter(char::is_ascii_alphabetic).take(48).collect();
        if corpus.len() < MOST_KEPT && ways.insert(way) {
            corpus.push(input);
        }
        round += 1;
    }
    println!("{name}: {round} inputs from seed {seed}, of which {} were kept", ways.len());
    assert!(ways.len() > 10, "{name} takes nearly all inputs alike, so they do not reach far");
}

fn mutate_bytes(dice: &mut Rng, input: &mut Vec<u8>, other: &[u8]) {
    let span = |dice: &mut Rng, length: usize| {
        let start = dice.usize(..=length);
        let most = 1 << dice.u8(..9);
        start..length.min(start + dice.usize(..=most))
    };
    let at = span(dice, input.len());
    let (replaced, with) = match dice.u8(..7) {
        0 => (at, Vec::new()),
        1 => (at.start..input.len(), Vec::new()),
        2 => (at.start..input.len().min(at.start + 1), vec![dice.u8(..)]),
        3 => (at, other[span(dice, other.len())].to_vec()),
        4 => (at.clone(), input[at].repeat(dice.usize(2..8))),
        5 => (at, TOKENS[dice.usize(..TOKENS.len())].to_vec()),
        _ => (at.start..at.start, TOKENS[dice.usize(..TOKENS.len())].repeat(dice.usize(1..300))),
    };
    input.splice(replaced, with);
}

/// Changes one value and keeps the syntax: in a MessagePack map, or in the JSON that ends one line.
fn mutate_structure(dice: &mut Rng, input: &mut Vec<u8>) -> bool {
    if input.first().is_some_and(|first| (0x80..0x90).contains(first)) {
        let Ok(mut value) = crate::protocol::codec::decode::<Value>(input) else { return false };
        mutate_value(dice, &mut value);
        *input = crate::protocol::codec::encode(&value);
        return true;
    }
    let mut lines: Vec<Vec<u8>> = input.split(|byte| *byte == b'\n').map(<[u8]>::to_vec).collect();
    let opening = |(number, line): (usize, &Vec<u8>)| Some((number, line.iter().position(|byte| *byte == b'{')?));
    let candidates: Vec<(usize, usize)> = lines.iter().enumerate().filter_map(opening).collect();
    let Some((number, start)) = dice.choice(candidates) else { return false };
    let Ok(mut value) = serde_json::from_slice::<Value>(&lines[number][start..]) else { return false };
    mutate_value(dice, &mut value);
    lines[number].splice(start.., value.to_string().into_bytes());
    *input = lines.join(&b'\n');
    true
}

fn mutate_value(dice: &mut Rng, value: &mut Value) {
    match value {
        Value::Object(map) if !map.is_empty() && dice.u8(..16) > 0 => {
            let key = map.keys().nth(dice.usize(..map.len())).cloned().unwrap_or_default();
            if dice.u8(..8) == 0 { drop(map.remove(&key)) } else { mutate_value(dice, &mut map[&key]) }
        }
        Value::Array(items) if !items.is_empty() && dice.u8(..8) > 0 => {
            let item = dice.usize(..items.len());
            if dice.u8(..8) == 0 { items.push(items[item].clone()) } else { mutate_value(dice, &mut items[item]) }
        }
        Value::String(text) if dice.bool() => {
            let kept: String = text.chars().take(dice.usize(..=text.len())).collect();
            let ends = ["", "é🦀", "\0", "\n", "<think>", "</think>", "<", "{", "\"", " ", &"🦀".repeat(200)];
            *text = kept + ends[dice.usize(..ends.len())];
        }
        _ => {
            let odd =
                json!([null, true, 0, 1, -1, u32::MAX, i64::MAX, i64::MIN, u64::MAX, 0.5, 1e308, "", [], {}, [value]]);
            *value = dice.choice(odd.as_array().into_iter().flatten().collect::<Vec<_>>()).cloned().unwrap_or_default();
        }
    }
}
