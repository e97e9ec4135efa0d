//! Model agents whose tools act: calls of other agents, questions, and approvals of single calls.

use muster::File;
use serde_json::{Value, json};

use super::counts;
use crate::support::model::{Say, ScriptedModel, call, text};
use crate::support::{System, assert_has, completed, each, eventually};

const AMOUNT: &str = r#"{"type": "object", "required": ["amount"], "properties": {"amount": {"type": "integer"}}}"#;

fn manifest(server: &ScriptedModel, more: &str) -> String {
    format!(
        "{}mcp.shop.command = ['python3', 'shop.py']
        agents.refund = {{ binary = 'test-agent', accepts = 'amount@1', description = 'Pays money back' }}
        agents.reader.binary = 'test-agent'
        workflows.read.steps = [{{ id = 'read', agent = 'reader' }}]
        agents.bot.model = 'm'
        agents.bot.concurrency = 1
        {more}",
        server.tables(&["m"])
    )
}

fn shop(server: &ScriptedModel, more: &str) -> System {
    let files = [("contracts/amount/1.0.0.json", AMOUNT), ("shop.py", include_str!("shop.py"))];
    System::with_files(&manifest(server, more), &files)
}

/// A model that makes these calls in one turn, and then answers.
fn calling(calls: Vec<(&'static str, Value)>) -> ScriptedModel {
    ScriptedModel::new(move |asked, _| if asked.turn() == 0 { Say::Calls(calls.clone()) } else { text("done") })
}

fn amount(amount: u64) -> Value {
    json!({"amount": amount})
}

/// The ids of a run's open waits, once it has exactly one for each of these parts of a payload or a reason.
#[track_caller]
fn await_waits<const N: usize>(system: &System, run: &str, parts: [&str; N]) -> [String; N] {
    eventually(&format!("{run} waits about {parts:?}"), || {
        let report = system.show(run);
        let waits = report["waiting"].as_array().filter(|waits| waits.len() == N && report["status"] == "waiting")?;
        let id_of = |part: &&str| {
            let wait = waits.iter().find(|wait| json!([wait["payload"], wait["reason"]]).to_string().contains(part))?;
            Some(wait["id"].as_str()?.to_owned())
        };
        parts.iter().map(id_of).collect::<Option<Vec<_>>>()?.try_into().ok()
    })
}

/// The results of tools in the last request, in order.
fn results(server: &ScriptedModel) -> Vec<String> {
    let last = server.asked("m").pop().unwrap();
    let results = last.messages().iter().filter(|message| message["role"] == "tool");
    results.map(|message| message["content"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn two_approvals_answered_in_the_other_order_after_a_restart_each_reach_their_own_call() {
    let server = calling(vec![("pay", amount(111)), ("pay", amount(222)), ("look", amount(3))]);
    let mut system = shop(&server, "agents.bot.tools = ['shop.*']\nagents.bot.approve = { 'shop.pay' = true }");
    let processes = system.start(&["bot"]);
    let run = system.submit("bot", json!("Go"));
    let [first, second] = await_waits(&system, &run, ["111", "222"]);
    assert_eq!(system.read("calls.log"), "look 3\n");

    drop(processes);
    system.kill_broker();
    system.start_broker(&[]);
    let _processes = system.start(&["bot"]);
    system.muster(&["runs", "approve", &second, "--input", r#"{"amount": 20}"#]).expect(0);
    await_waits(&system, &run, ["111"]);
    eventually("the approved call has run", || (system.read("calls.log") == "look 3\npay 20\n").then_some(()));
    system.muster(&["runs", "approve", &first]).expect(0);

    let report = system.watch(&run);
    assert_eq!((counts(&report["usage"]), completed(report)), ([2, 200, 20], json!("done")));
    assert_eq!((system.read("calls.log").as_str(), server.asked("m").len()), ("look 3\npay 20\npay 111\n", 2));
    let edited = "A person changed the arguments of this call to {\"amount\":20}.\n\ndid pay 20";
    assert_eq!(results(&server), ["did pay 111", edited, "did look 3"]);
}

#[test]
fn a_condition_holds_only_some_calls_and_a_wait_holds_no_slot() {
    let calls = [amount(100), amount(101), json!({"amount": "500"}), amount(900)].map(|input| ("refund", input));
    let server = calling([&calls[..], &[("pay", json!({"amount": "500"}))]].concat());
    let rules = "agents.bot.approve = { refund = 'arguments.amount > 100', 'shop.*' = 'arguments.amount > 100' }";
    let system = shop(&server, &format!("agents.bot.calls = ['refund']\nagents.bot.tools = ['shop.pay']\n{rules}"));
    let _processes = system.start(&["bot", "refund"]);
    // The agent has one slot, and the first run keeps waiting to the end.
    let runs = ["one", "two"].map(|input| system.submit("bot", json!(input)));
    let [_, [small, large]] = runs.each_ref().map(|run| await_waits(&system, run, ["101", "900"]));

    let refused = system.muster(&["runs", "approve", &small, "--input", r#"{"amount": "x"}"#]).expect(2);
    assert_has(&refused.stderr, &["$.amount"]);
    system.muster(&["runs", "reject", &large, "--reason", "over the limit", "--by", "boss"]).expect(0);
    system.muster(&["runs", "approve", &small]).expect(0);
    assert_eq!(completed(system.watch(&runs[1])), "done");

    assert_eq!((system.ran("refund", "start").len(), system.read("calls.log").as_str()), (3, ""));
    let expected = ["100", "101", "$.amount", "boss rejected the call: over the limit", "$.amount"];
    for (result, expected) in results(&server).iter().zip(expected) {
        assert_has(result, &[expected]);
    }
    assert_has(&server.asked("m")[0].body["tools"].to_string(), &["Pays money back"]);
}

#[test]
fn a_deploy_takes_no_call_past_its_approval_and_hides_no_call_from_the_model() {
    let server = ScriptedModel::new(|asked, _| match asked.turn() {
        0 => call("refund", amount(1)),
        1 => Say::Calls(vec![("pay", amount(222)), ("pay", amount(333))]),
        _ => text("done"),
    });
    let tools = "agents.bot.tools = ['shop.*']";
    let system =
        shop(&server, &format!("{tools}\nagents.bot.calls = ['refund']\nagents.bot.approve.'shop.pay' = true"));
    let processes = system.start(&["bot", "refund"]);
    let run = system.submit("bot", json!("Go"));
    let [rejected, approved] = await_waits(&system, &run, ["222", "333"]);

    processes.into_iter().for_each(|process| drop(process.stop()));
    system.write_manifest(&manifest(&server, &format!("{tools}\nagents.bot.max_turns = 1")));
    let _processes = system.start(&["bot"]);
    system.muster(&["runs", "approve", &approved]).expect(0);
    eventually("the approved call has run", || system.read("calls.log").contains("pay 333").then_some(()));
    system.muster(&["runs", "reject", &rejected, "--reason", "no"]).expect(0);

    assert_eq!((completed(system.watch(&run)), system.read("calls.log").as_str()), (json!("done"), "pay 333\n"));
    // The last request has no tools, so it has their results as text.
    let told = server.asked("m").pop().unwrap().said_by("user");
    assert_has(&told, &[r#"{"amount":1}"#, "The call was not made", "rejected the call: no", "did pay 333"]);
}

#[test]
fn a_tool_whose_server_dies_is_tried_again_while_another_call_waits() {
    let server =
        calling(vec![("ask", json!({"question": "Which one?", "choices": ["red", "blue"]})), ("look", amount(1))]);
    let system = shop(&server, "agents.bot.tools = ['shop.look', 'ask']");
    system.write("die", "");
    let _processes = system.start(&["bot"]);
    let run = system.submit("bot", json!("Go"));
    eventually("the tool has run", || (system.read("calls.log") == "look 1\n").then_some(()));
    await_waits(&system, &run, ["Which one?"]);
    system.muster(&["runs", "answer", &run, "blue"]).expect(0);
    assert_eq!(completed(system.watch(&run)), "done");
    assert_eq!(results(&server), ["blue", "did look 1"]);
}

#[test]
fn waits_come_in_the_models_order_and_say_what_a_person_should_know() {
    let server = ScriptedModel::new(|asked, _| match asked.turn() {
        0 => Say::Calls((1..=12).map(|number| ("pay", amount(number))).collect()),
        _ => text("done"),
    });
    let rules = "agents.bot.approve = { 'shop.pay' = 'arguments.total > 100', 'shop.gone' = false }";
    let system = shop(&server, &format!("agents.bot.tools = ['shop.*']\n{rules}"));
    let _processes = system.start(&["bot"]);
    let first = system.run("bot", json!("Go"));
    assert_eq!(each(&first["waiting"], "/payload/amount"), json!(Vec::from_iter(1..=12)));
    let reason = first["waiting"][0]["reason"].as_str().unwrap();
    assert!(reason.contains("its rule cannot be decided: `arguments.total > 100`") && !reason.contains("retry"));

    let run = first["run_id"].as_str().unwrap();
    system.muster(&["runs", "cancel", run]).expect(0);
    let retried = system.muster(&["runs", "retry", run, "--json"]).expect(3).json();
    let warning = format!("a retry of {run}, which may have made this call already");
    assert_has(retried["waiting"][0]["reason"].as_str().unwrap(), &[&warning]);
}

#[test]
fn a_hundred_calls_of_one_turn_each_run_once() {
    let server =
        calling((0..100).map(|number| (if number % 2 == 0 { "refund" } else { "look" }, amount(number))).collect());
    let system =
        shop(&server, "agents.bot.calls = ['refund']\nagents.bot.tools = ['shop.look']\nlimits.suspend_after = '1ms'");
    let _processes = system.start(&["bot", "refund"]);
    assert_eq!(completed(system.run("bot", json!("Go"))), "done");
    assert_eq!((system.ran("refund", "start").len(), system.read("calls.log").lines().count()), (50, 50));
    let expected = |number| if number % 2 == 0 { amount(number).to_string() } else { format!("did look {number}") };
    assert_eq!(results(&server), (0..100).map(expected).collect::<Vec<_>>());
}

#[test]
fn the_model_hands_a_file_to_a_workflow_by_its_name_and_sees_the_one_that_comes_back() {
    let hand_over = |name: &str| ("read", json!({"task": "Read", "files": [name]}));
    let server = calling(vec![hand_over("scan.png"), hand_over("other.png")]);
    let system = shop(&server, "agents.bot.calls = ['read']");
    let _processes = system.start(&["bot", "reader"]);
    let scan = File::new("scan.png", "image/png", b"\x89PNG\r\n\x1a\n");
    assert_eq!(completed(system.run("bot", json!({"scan": scan}))), "done");

    let results = results(&server);
    assert_has(&results[0], &[r#""files":[{"$file":{"name":"scan.png","media_type":"image/png","size":8}}]"#]);
    assert_has(&results[1], &["there is no file", "scan.png"]);
    let images = server.asked("m").into_iter().map(|asked| asked.body.to_string().matches("iVBORw0KGgo=").count());
    assert_eq!(images.collect::<Vec<_>>(), [1, 2]);
}

#[test]
fn a_misspelt_rule_never_lets_a_tool_run_unapproved() {
    let server = calling(vec![("pay", amount(1))]);
    let system = shop(&server, "agents.bot.tools = ['shop.*']\nagents.bot.approve = { 'shop.pya' = true }");
    let _processes = system.start(&["bot"]);
    assert_has(&system.run("bot", json!("Go"))["errors"].to_string(), &["`approve` names `shop.pya`", "shop.pay"]);
    assert_eq!((server.asked("m").len(), system.read("calls.log").as_str()), (0, ""));

    for (wrong, words) in [
        ("agents.bot.approve = { refund = true }", "refund"),
        ("agents.bot.tools = ['shop.look']\nagents.bot.approve = { 'shop.pay' = true }", "shop.pay"),
        ("agents.bot.tools = ['shop.*']\nagents.bot.approve = { 'shop.p*' = true }", "shop.p*"),
        ("agents.ask.binary = 'test-agent'\nagents.bot.calls = ['ask']", "one of Muster's own tools"),
        ("agents.bot.tools = ['refund']", "goes in `calls`"),
        ("agents.reader.history = 3", "`history` is a key of `model` and `worker` agents"),
    ] {
        system.write("muster.toml", format!("name = 'test'\n{}", manifest(&server, wrong)));
        assert_has(&system.muster(&["check"]).expect(2).stderr, &[words]);
    }
}
