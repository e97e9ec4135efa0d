//! The model is scripted here, since the real one cannot call tools.

use std::net::TcpStream;
use std::process::Command;

use serde_json::json;

use crate::support::model::{Say, ScriptedModel, text};
use crate::support::{Process, System, assert_has, completed, eventually};

const SERVER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/mcp/server.py");

fn python() -> String {
    std::env::var("MCP_PYTHON").expect("MCP_PYTHON names a Python that has the SDK; `make test-models` sets it")
}

fn an_agent_calls_the_tools_of(table: &str) {
    let model = ScriptedModel::new(|asked, _| match asked.turn() {
        0 => Say::Calls(vec![("add", json!({"a": 1200, "b": 34})), ("broken", json!({})), ("secret", json!({}))]),
        _ => text(asked.said_by("tool")),
    });
    let agent = "agents.bot = { model = 'm', tools = ['sdk.add', 'sdk.broken'] }";
    let system = System::new(&format!("{}{table}\n{agent}", model.tables(&["m"])));
    let _processes = system.start(&["bot"]);
    let said = completed(system.run("bot", json!("Add")));
    assert_has(said.as_str().unwrap(), &["1234", "Error executing tool broken", "there is no tool `secret`"]);
    let first = &model.asked("m")[0];
    assert_eq!(first.tools(), ["add", "broken"]);
    assert_eq!(first.body["tools"][0]["function"]["parameters"]["required"], json!(["a", "b"]));
}

#[test]
fn over_stdio() {
    an_agent_calls_the_tools_of(&format!("mcp.sdk.command = {}", json!([python(), SERVER])));
}

#[test]
fn over_http() {
    let port = crate::free_port();
    let _server = Process::spawn("mcp", Command::new(python()).args([SERVER, "--http", &port.to_string()]));
    eventually("the MCP server listens", || TcpStream::connect(("127.0.0.1", port)).ok());
    an_agent_calls_the_tools_of(&format!("mcp.sdk.url = 'http://127.0.0.1:{port}/mcp'"));
}
