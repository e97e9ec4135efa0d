//! The runs of teams.

use super::*;
use crate::chat::{Completion, ToolCall};

#[test]
fn a_team_ends_the_same_wherever_its_log_is_cut() {
    let team = "[models.m]\nprovider = 'openai'\nmodel = 'x'\n[teams.t]\nmode = 'coordinate'\nmodel = 'm'\n\
        members = ['a', 'b', 'strict']\nenable_agentic_context = true\nproduces = 'article@1'";
    let mut sim = Sim::new(&format!("steps = [{{ id = 'a', agent = 'a' }}]\n{team}"), |agent, task, attempt| {
        let call = |name: &str, arguments| ToolCall {
            id: name.to_owned(),
            name: name.to_owned(),
            arguments: Ok(arguments),
            reasoning: None,
        };
        let says = |text: &str, calls| ok(json!(Completion { text: text.to_owned(), calls, ..Completion::default() }));
        match (agent, task.step.as_deref().unwrap()) {
            (_, "leader.1") if attempt == 1 => Outcome::failed(TaskError::retryable("model_error", "overloaded")),
            (_, "leader.1") => says(
                "",
                vec![call("a", json!({"task": "x"})), call("b", json!({"task": "y"})), call("strict", json!({}))],
            ),
            (_, "leader.2") => says(
                "",
                vec![call("set_team_context", json!({"text": "so far"})), call("strict", json!({"body": "z"}))],
            ),
            (_, "leader.3") => says("no JSON", Vec::new()),
            (_, "leader.4") => says(r#"{"body": "done"}"#, Vec::new()),
            ("b", _) => failed("no"),
            _ => Outcome {
                changes: Some(Payload::new(json!({"states": {"session_state": {agent: 1}}}))),
                ..with_confidence(0.8, json!("fine"))
            },
        }
    });
    sim.target = "t";
    let report = sim.play(json!("go"));
    assert_eq!(
        (report.status, &report.output, report.confidence),
        (RunStatus::Complete, &json!({"body": "done"}), Some(0.8))
    );
    assert_eq!(report.state["session_state"], json!({"a": 1, "strict": 1}));
    assert_eq!(sim.inputs_of("strict"), [json!({"body": "z"})]);
}
