//! Agents and teams against servers that others wrote: Ollama, and one built with the official MCP Python SDK.
//! `make test-models` installs both and runs this.

mod mcp;
mod ollama;
#[allow(dead_code, unused_imports)]
#[path = "../it/support/mod.rs"]
mod support;

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
