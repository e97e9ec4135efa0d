//! An answer is held to its contract, streamed and counted.

use serde_json::{Value, json};

use super::{PROVIDERS, counts, project};
use crate::support::model::{ScriptedModel, call, text};
use crate::support::{System, assert_has, completed, each};

const TYPED: &str = "agents.bot.produces = 'label@1'";
const TWICE: &str = "workflows.twice.steps = [{ id = 'a', agent = 'bot' }, { id = 'b', agent = 'bot' }]";

#[test]
fn a_model_agent_answers_through_both_providers() {
    let wire = [
        ("openai", ["POST /v1/chat/completions", "authorization: Bearer sk-test"], "/response_format/json_schema"),
        ("anthropic", ["POST /v1/messages", "x-api-key: sk-test"], "/output_config/format"),
    ];
    for (provider, head, format) in wire {
        let server = ScriptedModel::new(|_, _| text("So:\n```json\n{\"label\": \"bug\", \"confidence\": 0.7}\n```"));
        let mut system = project(&server, provider, &format!("{TYPED}\nmodels.m.api_key_env = 'TEST_KEY'"));
        system.env.push(("TEST_KEY".into(), "sk-test".into()));
        let _processes = system.start(&["bot"]);
        let report = system.run("bot", json!("It crashes"));
        assert_eq!((&report["confidence"], counts(&report["usage"])), (&json!(0.7), [1, 100, 10]), "{report:#}");
        assert_eq!(completed(report)["label"], "bug");

        let asked = &server.asked("m")[0];
        assert_has(&asked.head, &head);
        assert_has(&asked.body.to_string(), &["Be brief.", "It crashes"]);
        assert_eq!(asked.body.pointer(format).unwrap()["schema"]["required"], json!(["label", "confidence"]));
    }
}

#[test]
fn a_wrong_shape_and_a_confidence_of_20_go_back_with_the_errors() {
    let server = ScriptedModel::new(|asked, _| match asked.turn() {
        0 => text(json!({"label": 7, "confidence": 1})),
        1 => text(json!({"label": "bug", "confidence": 20})),
        _ => text(json!({"label": "bug", "confidence": 0.2})),
    });
    let system = project(&server, "openai", TYPED);
    let _processes = system.start(&["bot"]);
    let report = system.run("bot", json!("It crashes"));
    assert_eq!((each(&report["results"], "/attempt"), counts(&report["usage"])), (json!([1]), [3, 300, 30]));
    assert_eq!(completed(report)["confidence"], 0.2);
    let asked = server.asked("m");
    assert_has(&asked[1].said_by("user"), &["$.label"]);
    assert_has(&asked[2].said_by("user"), &["$.confidence", "from 0 to 1, got 20"]);
}

#[test]
fn an_answer_that_stays_wrong_goes_to_a_person() {
    let server = ScriptedModel::new(|_, _| text(json!({"label": "bug", "confidence": 20})));
    let system = project(&server, "openai", &format!("{TYPED}\nagents.bot.max_repairs = 1"));
    let _processes = system.start(&["bot"]);
    let report = system.muster(&["run", "bot", "It crashes", "--json"]).expect(3).json();
    let wait = &report["waiting"][0];
    assert_eq!((&wait["cause"], each(&wait["mismatches"], "/path")), (&json!("bad_output"), json!(["$.confidence"])));
    assert_eq!((server.asked("m").len(), counts(&report["usage"])), (2, [2, 200, 20]));
}

#[test]
fn the_stream_carries_the_text_in_chunks() {
    let server = ScriptedModel::new(|_, _| text("one two three"));
    let system = project(&server, "openai", "");
    let _processes = system.start(&["bot"]);
    let events = system.muster(&["run", "bot", "Count", "--stream"]).expect(0).json_lines();
    let chunks: Vec<&str> = events.as_array().unwrap().iter().filter_map(|event| event["chunk"].as_str()).collect();
    assert_eq!(chunks.concat(), "one two three", "{events:#}");
}

#[test]
fn usage_and_cost_are_in_each_result_and_summed() {
    for provider in PROVIDERS {
        let server = ScriptedModel::new(|_, _| text("ok"));
        let prices = "models.m.input_price = 2500\nmodels.m.output_price = 50000";
        let system = project(&server, provider, &format!("{prices}\n{TWICE}"));
        let _processes = system.start(&["bot"]);
        let report = system.run("twice", json!("Go"));
        assert_eq!(each(&report["results"], "/metadata/usage/cost"), json!([0.75, 0.75]));
        assert_eq!(each(&report["results"], "/metadata/usage/input_tokens"), json!([100, 100]));
        assert_eq!((counts(&report["usage"]), &report["usage"]["cost"]), ([2, 200, 20], &json!(1.5)));
        crate::support::eventually("the list has the cost", || {
            (system.muster(&["runs", "list", "--json"]).json()["runs"][0]["cost"] == 1.5).then_some(())
        });
    }
}

#[test]
fn a_spent_budget_stops_the_next_call_in_this_task_or_a_later_one() {
    let server = ScriptedModel::new(|asked, _| match asked.said_by("user").as_str() {
        "Loop" => call("note", json!({})),
        _ => text("ok"),
    });
    let more = format!("{TWICE}\nworkflows.twice.token_budget = 110\nagents.bot.tools = ['kit.note']");
    let system = project(&server, "openai", &more);
    let _processes = system.start(&["bot"]);
    for (runs, (input, step)) in (1..).zip([("Go", "b"), ("Loop", "a")]) {
        let report: Value = system.muster(&["run", "twice", input, "--json"]).expect(1).json();
        assert_eq!(
            (&report["errors"][0]["code"], &report["errors"][0]["step"]),
            (&json!("token_budget"), &json!(step))
        );
        assert_eq!((server.asked("m").len(), counts(&report["usage"])), (runs, [1, 100, 10]));
    }
}

#[test]
fn with_no_model_named_a_run_says_how_to_set_one_up() {
    let (system, server) = (System::empty(), ScriptedModel::new(|_, _| text("ok")));
    let model = server.tables(&["m"]).replace("model = 'm'", "model = '${MUSTER_MODEL:-}'");
    system.write_manifest(&format!("{model}agents.bot.model = 'm'"));
    let refused = system.muster(&["run", "bot", "Hello"]).expect(2);
    assert_has(&refused.stderr, &["no model is named", "MUSTER_MODEL", "Ollama"]);
}
