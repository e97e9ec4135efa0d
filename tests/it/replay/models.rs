//! Replays of model agents, whose tools, calls and questions are answered from the recording.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{SDK, case_of, listed, record, replay};
use crate::support::model::{Say, ScriptedModel, call, text};
use crate::support::{System, assert_has, completed, each, eventually};

/// Refunds the order that the customer names, after a question if the customer is unsure. A prompt that says "generous"
/// refunds more for A-3, and one that says "formal" only uses other words.
fn desk_model() -> ScriptedModel {
    ScriptedModel::new(|asked, _| {
        let prompt = asked.said_by("system");
        let messages = asked.messages();
        let start = messages.iter().rposition(|message| message["role"] == "user").unwrap();
        let request = messages[start]["content"].as_str().unwrap();
        let results: Vec<&str> =
            messages[start..].iter().filter(|m| m["role"] == "tool").map(|m| m["content"].as_str().unwrap()).collect();
        let word = if prompt.contains("formal") { "Madam" } else { "Ada" };
        let (order, amount) = match &request[..3] {
            "A-1" => ("A-1", 40),
            "A-2" => ("A-2", 480),
            _ => ("A-3", if prompt.contains("generous") { 2 } else { 1 }),
        };
        match (results.len(), request.contains("unsure")) {
            (0, _) => call("orders", json!({})),
            (1, true) => call("ask", json!({"question": format!("Which one, {word}?")})),
            (1, false) | (2, true) => call("refund", json!({"order": order, "amount": amount, "reason": word})),
            _ => text(format!("{word}, after {start} messages: {}", results.last().unwrap())),
        }
    })
}

fn support_desk(server: &ScriptedModel) -> System {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).join("examples/support");
    let read = |file: &str| std::fs::read_to_string(example.join(file)).unwrap();
    let mut system = System::empty();
    for file in ["tools.py", "shop.py", "contracts/nothing/1.0.0.json", "contracts/refund/1.0.0.json"] {
        system.write(file, read(file));
    }
    system.write("muster.toml", read("muster.toml").replace("venv = \".venv\"\n", ""));
    let url = server.url_for(crate::support::model::Dialect::Chat);
    let settings = [("PYTHONPATH", SDK), ("MUSTER_BASE_URL", &url), ("MUSTER_MODEL", "m"), ("MUSTER_API_KEY", "key")];
    system.env.extend(settings.map(|(name, value)| (name.to_owned(), value.to_owned())));
    system.muster(&["keys", "init"]).expect(0);
    system.start_broker(&[]);
    system
}

fn refunds(system: &System) -> String {
    let output = Command::new("python3").arg("shop.py").current_dir(system.path("")).output().unwrap();
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn replaying_the_support_desk_with_another_prompt_makes_no_refund_and_changes_no_session() {
    let server = desk_model();
    let system = support_desk(&server);
    let _others = system.start(&["orders", "reserve", "release", "pay"]);
    let desk = system.agent("desk");
    let say = |id: &str, text: &str| record(&system, "desk", id, json!(text), &["--session", "ada"]);
    say("asked", "A-1 or so, I am unsure");
    system.muster(&["runs", "answer", "asked", "--input", "\"the kettle\""]).expect(0);
    assert_has(&completed(system.watch("asked")).to_string(), &["Paid back $40"]);
    say("approved", "A-2 leaks");
    system.muster(&["runs", "approve", "approved"]).expect(0);
    assert_has(&completed(system.watch("approved")).to_string(), &["Paid back $480"]);
    assert_has(&completed(say("small", "A-3 is late")).to_string(), &["Paid back $1"]);
    let reports = ["asked", "approved", "small"].map(|run| system.show(run));
    // In a new shop, any refund that a replay asked for would be paid.
    std::fs::remove_file(system.path("shop.db")).unwrap();

    let unchanged = replay(&system, "desk --fail-on changed,calls,failed,unrecorded", 0);
    assert_eq!(unchanged["summary"]["same"], 3, "{unchanged:#}");

    desk.stop();
    system.write("muster.toml", system.read("muster.toml").replace("briefly and kindly", "in a formal, generous way"));
    let _desk = system.agent("desk");
    let strict = replay(&system, "desk", 1);
    assert_eq!(each(&strict["cases"], "/findings"), json!([["unrecorded"], ["unrecorded"], ["unrecorded"]]));
    let asked = json!({"question": "Which one, Madam?", "show": null});
    assert_eq!(
        case_of(&strict, "asked")["calls"][0],
        json!({"change": "unrecorded", "kind": "ask", "name": "", "input": asked})
    );

    let replayed = replay(&system, "desk --ignore-argument refund.reason --ignore-argument ask.question", 1);
    for (run, report) in [("asked", &reports[0]), ("approved", &reports[1])] {
        let after = report["output"].as_str().unwrap().replace("Ada", "Madam");
        let expected = json!([{"path": "$", "field": "$", "before": report["output"], "after": after}]);
        assert_eq!(
            (&case_of(&replayed, run)["findings"], &case_of(&replayed, run)["changes"]),
            (&json!(["changed"]), &expected)
        );
    }
    let small = case_of(&replayed, "small");
    assert_eq!(each(&small["calls"], "/change"), json!(["unrecorded", "dropped"]));
    assert_eq!(each(&small["calls"], "/input/amount"), json!([2, 1]));
    assert_eq!(small["after"]["usage"]["calls"], 2);

    assert_eq!(replay(&system, "reserve --yes --ignore $.id", 0)["summary"]["same"], 3);

    assert_eq!(refunds(&system), "no refunds\n");
    assert_eq!(["asked", "approved", "small"].map(|run| system.show(run)), reports);
    assert_eq!(listed(&system, &["--session", "ada"]), ["approved", "asked", "small"]);
    assert_eq!(system.muster(&["escalations", "list", "--json"]).json()["waiting"], json!([]));
    completed(say("later", "A-3 is late"));
    let history = server.asked("m").pop().unwrap().said_by("assistant");
    assert!(history.matches("Ada, after").count() == 3 && !history.contains("Madam"), "{history}");

    // The shop can pay, so the checks above could have failed.
    assert_eq!(refunds(&system), "A-3: 2 reserved, 2 paid\n");
}

/// `bot` pays what it is told to, twice. `eager` pays a third time.
fn shop() -> (ScriptedModel, System) {
    let server = ScriptedModel::new(|asked, _| {
        if asked.said_by("system").contains("judge") {
            return text(r#"{"score": 0.25, "reason": "It pays too often."}"#);
        }
        let pay = ("pay", json!({"amount": asked.said_by("user").parse::<u64>().unwrap()}));
        let count = if asked.said_by("system").contains("eager") { 3 } else { 2 };
        if asked.turn() == 0 { Say::Calls(vec![pay; count]) } else { text(asked.said_by("tool")) }
    });
    let manifest = format!(
        "{}mcp.shop.command = ['python3', 'shop.py']
        models.m.input_price = 10
        models.m.output_price = 100
        agents.bot = {{ model = 'm', tools = ['shop.*'], approve.'shop.pay' = 'arguments.amount > 100' }}
        agents.eager = {{ model = 'm', tools = ['shop.*'], instructions = 'eager', approve.'shop.pay' = 'arguments.amount > 100' }}
        agents.lax = {{ model = 'm', tools = ['shop.*'] }}
        agents.judge = {{ model = 'm', instructions = 'judge' }}",
        server.tables(&["m"])
    );
    let system = System::with_files(&manifest, &[("shop.py", include_str!("../models/shop.py"))]);
    (server, system)
}

fn settle(system: &System, run: &str, verb: &str) {
    let wait = eventually("a call waits", || Some(system.show(run)["waiting"].get(0)?["id"].as_str()?.to_owned()));
    system.muster(&["runs", verb, &wait, "--reason", "so be it"]).expect(0);
}

#[test]
fn a_tool_gives_what_it_gave_and_one_more_call_runs_only_with_live() {
    let (_server, system) = shop();
    let _processes = system.start(&["bot", "eager", "lax", "judge"]);
    completed(record(&system, "bot", "small", json!("5"), &[]));
    record(&system, "bot", "large", json!("500"), &[]);
    settle(&system, "large", "reject");
    settle(&system, "large", "approve");
    completed(system.watch("large"));
    let made = system.read("calls.log");
    assert_eq!(made, "pay 5\npay 5\npay 500\n");

    let told = system.muster(&["replay", "bot", "--dry-run"]).expect(0);
    assert_has(&told.stdout, &["2 recorded inputs of `bot`", "440 tokens", "cost 0.0080"]);
    let same = replay(&system, "bot", 0);
    assert_eq!((&same["summary"]["same"], &same["summary"]["after"]["tokens"]), (&json!(2), &json!(440)));

    let lax = system.muster(&["replay", "bot", "--with", "lax", "--ignore-argument", "pay.amont", "--json"]).expect(1);
    assert_eq!(each(&case_of(&lax.json(), "large")["flips"], "/after"), json!(["false", "false"]));
    assert_has(&lax.stderr, &["did you mean `pay.amount`"]);

    let stopped = system.muster(&["replay", "bot", "--with", "eager"]).expect(1);
    assert_has(&stopped.stdout, &["unrecorded  2", r#"one more: pay {"amount":500}"#]);
    assert_has(&system.muster(&["replay", "bot", "--with", "eager", "--live"]).expect(2).stderr, &["really", "--yes"]);
    assert_eq!(system.read("calls.log"), made);

    let live = "bot --with eager --live --yes --judge judge --fail-on failed";
    let waiting = replay(&system, live, 3);
    assert_eq!((&waiting["finished"], &waiting["summary"]["waiting"]), (&json!(false), &json!(1)));
    settle(&system, waiting["waiting"][0].as_str().unwrap(), "approve");
    let ended = replay(&system, &format!("{live} --resume --min-score 0.5"), 1);
    assert_eq!(ended["replay_id"], waiting["replay_id"]);
    assert_eq!(system.read("calls.log"), format!("{made}pay 5\npay 500\n"));
    assert_eq!(ended["summary"]["judge"], json!({"scored": 2, "failed": 0, "mean": 0.25, "lowest": 0.25}));
    let large: &Value = case_of(&ended, "large");
    assert_eq!((&large["findings"], &large["calls"][0]["change"]), (&json!(["calls", "changed"]), &json!("live")));
    assert_eq!(large["judgement"]["reason"], "It pays too often.");
}

#[test]
fn a_replay_reads_long_conversations_while_their_runs_fill_its_memory() {
    let server = ScriptedModel::new(|asked, _| text(asked.said_by("user")));
    let manifest = format!("{}limits.memory = '1MiB'\nagents.parrot.model = 'm'", server.tables(&["m"]));
    let system = System::with_files(&manifest, &[]);
    let _processes = system.start(&["parrot"]);
    for number in 0..4 {
        system.write("input.json", json!(format!("{number} {}", "x".repeat(200_000))).to_string());
        system.muster(&["run", "parrot", "--input", "@input.json", "--json"]).expect(0);
    }

    assert_eq!(replay(&system, "parrot", 0)["summary"]["same"], 4);
}
