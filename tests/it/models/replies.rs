//! Whatever an MCP server replies, and however it dies, its call ends at once.

use std::process::Command;

use serde_json::json;

use crate::support::model::{Say, ScriptedModel, call, text};
use crate::support::{Process, System, assert_has, completed, eventually};

const SERVER: &str = include_str!("../../mcp/replay.py");
const UNREADABLE: &str = "Error: the server's reply cannot be read";
const MISSHAPEN: &str = "Error: the server's result has a shape that MCP lacks";

/// The agent `bot` has the tools of the server, which is a child of its own or else the process that is returned.
fn project(model: &ScriptedModel, transport: &str) -> (System, Option<Process>) {
    let system = System::with_files("", &[("replay.py", SERVER)]);
    let server = (transport != "stdio").then(|| {
        Process::spawn("mcp", Command::new("python3").args(["replay.py", transport]).current_dir(system.path("")))
    });
    let reached = match server {
        None => "command = ['python3', 'replay.py']".to_owned(),
        Some(_) => {
            let port: u16 = eventually("the MCP server listens", || system.read("port").parse().ok());
            format!("url = 'http://127.0.0.1:{port}/mcp'")
        }
    };
    let agent = "agents.bot = { model = 'm', tools = ['kit.*'], max_attempts = 1 }";
    system.write_manifest(&format!("{}mcp.kit.{reached}\n{agent}", model.tables(&["m"])));
    (system, server)
}

/// Each reply, and how the text that the model gets for it starts.
fn replies() -> Vec<(Vec<u8>, &'static str)> {
    let result = |result: &str| format!(r#"{{"jsonrpc": "2.0", "id": @ID@, "result": {result}}}"#);
    let says = |words: &str| result(&format!(r#"{{"content": [{{"type": "text", "text": "{words}"}}]}}"#));
    let id_last = |result: &str| format!(r#"{{"result": {result}, "jsonrpc": "2.0", "id": @ID@}}"#);
    let lines = [
        (result(r#"{"structuredContent": {"mean": NaN}}"#), r#"{"mean": NaN}"#),
        (result(r#"{"structuredContent": [18446744073709551617, 1e999]}"#), "[18446744073709551617, 1e999]"),
        (result(r#"{"content": [{"type": "text", "text": "fine"}], "_meta": {"took": Infinity}}"#), "fine"),
        (says(r"cut \ud83d"), "cut \u{fffd}"),
        (format!("working... {}", says("after a print")), "after a print"),
        (format!(r#"{{'a': 1}} {{"b": "{}"#, says("after half an object")), "after half an object"),
        (format!("{} done", says("before a print")), "before a print"),
        (says("indented").replacen('{', "{\n  ", 1).replace("]}}", "]}\n}"), "indented"),
        (says("a string id").replace("@ID@", r#""@ID@""#), "a string id"),
        (result(r#""bare""#), MISSHAPEN),
        (result("null"), MISSHAPEN),
        (result(r#"{"content": "text"}"#), MISSHAPEN),
        (r#"{"jsonrpc": "2.0", "id": @ID@}"#.to_owned(), "Error: the server's reply has no result"),
        (r#"{"jsonrpc": "2.0", "id": @ID@, "error": "boom"}"#.to_owned(), "Error: boom"),
        (
            r#"{"jsonrpc": "2.0", "id": @ID@, "error": {"code": 1, "message": "no \ud83d", "data": NaN}}"#.to_owned(),
            "Error: no \u{fffd}: NaN",
        ),
        (result(r#"{"content": [oops"#), UNREADABLE),
        (id_last("{'content': None}"), UNREADABLE),
        (id_last(&format!("\"{}\"", "x".repeat(17 << 20))), UNREADABLE),
    ];
    let mut replies: Vec<_> = lines.into_iter().map(|(line, told)| ((line + "\n").into_bytes(), told)).collect();
    replies.push(((says("caf~") + "\n").bytes().map(|b| if b == b'~' { 0xe9 } else { b }).collect(), "caf\u{fffd}"));
    replies.push((says("no line feed").into_bytes(), "no line feed"));
    replies
}

fn every_reply_is_read_or_reported(transport: &str) {
    let replies = replies();
    let count = replies.len();
    let fetch = |n| ("reply", json!({"file": format!("replies/{n}")}));
    let model = ScriptedModel::new(move |asked, _| match asked.turn() {
        0 => Say::Calls((0..count - 1).map(fetch).collect()),
        // The last reply has no line feed, and no other may follow to supply one.
        1 => Say::Calls(vec![fetch(count - 1)]),
        _ => text("done"),
    });
    let (system, _server) = project(&model, transport);
    replies.iter().enumerate().for_each(|(n, (reply, _))| system.write(&format!("replies/{n}"), reply));
    let _processes = system.start(&["bot"]);
    assert_eq!(completed(system.run("bot", json!("Go"))), "done");
    let asked = model.asked("m");
    let told: Vec<_> = asked[2].messages().iter().filter(|message| message["role"] == "tool").collect();
    assert_eq!(told.len(), count);
    for (told, (_, expected)) in told.iter().zip(replies) {
        assert!(told["content"].as_str().unwrap().starts_with(expected), "{expected:?} does not start {told}");
    }
    let id = &asked[0].body["tools"][0]["function"]["parameters"]["properties"]["id"];
    assert_eq!(*id, json!({"default": "18446744073709551616"}));
}

#[test]
fn every_reply_is_read_or_reported_over_stdio() {
    every_reply_is_read_or_reported("stdio");
}

#[test]
fn every_reply_is_read_or_reported_in_a_body() {
    every_reply_is_read_or_reported("json");
}

#[test]
fn every_reply_is_read_or_reported_in_a_stream() {
    every_reply_is_read_or_reported("sse");
}

#[test]
fn a_server_that_ends_is_reported_though_a_daemon_holds_its_pipes() {
    let model = ScriptedModel::new(|_, number| call(["die", "close"][number], json!({})));
    let (system, _) = project(&model, "stdio");
    let _processes = system.start(&["bot"]);
    for cause in ["it exited with 3", "it closed its standard output"] {
        assert_has(&system.run("bot", json!("Go")).to_string(), &["MCP server `kit`", cause, "the disk is full"]);
    }
}

#[test]
fn a_stream_that_cannot_be_resumed_ends_its_call() {
    let model = ScriptedModel::new(|_, _| call("reply", json!({"file": "noise"})));
    let (system, _server) = project(&model, "sse");
    system.write("noise", "still working");
    let _processes = system.start(&["bot"]);
    assert_has(&system.run("bot", json!("Go")).to_string(), &["MCP server `kit`: the connection was lost"]);
}
