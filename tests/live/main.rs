//! Tests that need programs which `make test` does not install.
//!
//! `make test-models` runs those with Ollama and with the official SDKs of OpenAI, Anthropic and MCP.
//! `make test-upgrade` runs `release`, with the programs of the first release.
//! `make test-newest` runs `cluster`, with a nats-server that is safe as one.

mod cluster;
mod mcp;
mod ollama;
mod release;
mod sdks;
#[allow(dead_code, unused_imports)]
#[path = "../it/support/mod.rs"]
mod support;

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
