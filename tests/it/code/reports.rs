//! Chunks and usage, which a replay must not repeat.

use serde_json::{Value, json};

use super::{ALWAYS_SUSPEND, KINDS, RUST, script, started};
use crate::support::System;
use crate::support::model::{ScriptedModel, text};

/// The text that a run streams, and its calls, input tokens and output tokens.
fn stream(system: &System, steps: Value) -> (String, [Value; 3]) {
    let input = script(steps).to_string();
    let events = system.muster(&["run", "code", "--id", "r", "--input", &input, "--stream"]).expect(0).json_lines();
    let text = events.as_array().unwrap().iter().filter_map(|event| event["chunk"].as_str()).collect();
    let usage = system.show("r")["usage"].take();
    (text, ["calls", "input_tokens", "output_tokens"].map(|key| usage[key].clone()))
}

fn replay() -> Value {
    json!({"sleep": "replay", "for": "200ms"})
}

#[test]
fn a_replay_repeats_no_chunk_and_no_usage() {
    for kind in KINDS {
        let (_all, system) = started(kind, ALWAYS_SUSPEND);
        let (emit, usage) = (json!({"emit": "a"}), json!({"usage": [10, 1]}));
        // The same reports are made inside and outside a checkpoint, and only those outside are replayed.
        let once = json!({"once": "work", "do": [emit, usage]});
        let steps = json!([once, emit, usage, replay(), emit, usage, {"emit": "b"}, replay(), {"emit": "c"}]);
        assert_eq!(stream(&system, steps), ("aaabc".to_owned(), [3, 30, 3].map(Value::from)));
        assert!(system.ran("code", "start").len() > 1);
    }
}

#[test]
fn a_burst_of_chunks_arrives_whole_and_in_order() {
    for kind in KINDS {
        let (_all, system) = started(kind, ALWAYS_SUSPEND);
        let burst = json!({"repeat": 3000, "do": [{"emit": "$n,"}]});
        let once: String = (0..3000).map(|n| format!("{n},")).collect();
        assert_eq!(stream(&system, json!([burst, replay(), burst])).0, once.repeat(2));
    }
}

#[test]
fn a_call_to_the_model_is_made_and_counted_once() {
    let server = ScriptedModel::new(|_, _| text("ok"));
    let (_all, system) = started(RUST, &format!("{ALWAYS_SUSPEND}\n{}agents.code.model = 'm'", server.tables(&["m"])));
    let steps = json!([{"model": "One?"}, replay(), {"model": "Two?"}, replay()]);
    assert_eq!(stream(&system, steps), ("okok".to_owned(), [2, 200, 20].map(Value::from)));
    assert_eq!(server.asked("m").len(), 2);
}
