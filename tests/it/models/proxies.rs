//! Every outgoing client treats a proxy alike.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use serde_json::json;

use crate::support::{Process, System, eventually};

/// What the model, the MCP server, the webhook and the collector are asked for.
const PATHS: [&str; 4] = ["/v1/chat/completions", "/mcp", "/hook", "/v1/traces"];

/// Refuses every request, and forwards none.
struct Recorder {
    url: String,
    targets: Arc<Mutex<Vec<String>>>,
}

impl Recorder {
    fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let recorder = Self { url: format!("http://{}", listener.local_addr().unwrap()), targets: Arc::default() };
        let targets = recorder.targets.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let mut line = String::new();
                let _ = BufReader::new(&stream).read_line(&mut line);
                targets.lock().unwrap().extend(line.split(' ').nth(1).map(str::to_owned));
                let _ = stream.write_all(b"HTTP/1.1 403 X\r\ncontent-length: 0\r\nconnection: close\r\n\r\n");
            }
        });
        recorder
    }

    fn await_all(&self, origin: &str) {
        for target in PATHS.map(|path| format!("{origin}{path}")) {
            eventually(&format!("{target} is asked for"), || {
                self.targets.lock().unwrap().contains(&target).then_some(())
            });
        }
    }
}

fn use_every_client(origin: &str, proxy: &Recorder) -> (Vec<Process>, System) {
    let mut system = System::new(&format!(
        "models.m = {{ provider = 'openai', model = 'm', base_url = '{origin}/v1' }}
        mcp.kit.url = '{origin}/mcp'
        notify.webhook = '{origin}/hook'
        agents.bot.model = 'm'
        agents.handy = {{ model = 'm', tools = ['kit.*'] }}
        workflows.ask.steps = [{{ id = 'a', agent = 'bot', approve = 'before' }}]"
    ));
    let variables = [
        ("HTTP_PROXY", proxy.url.as_str()),
        ("http_proxy", &proxy.url),
        ("NO_PROXY", ""),
        ("no_proxy", ""),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", origin),
    ];
    system.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let processes = system.start(&["bot", "handy"]);
    for target in ["bot", "handy", "ask"] {
        system.submit(target, json!("Go"));
    }
    (processes, system)
}

#[test]
fn a_server_on_loopback_is_reached_directly() {
    let (server, proxy) = (Recorder::new(), Recorder::new());
    let _running = use_every_client(&server.url, &proxy);
    server.await_all("");
    assert_eq!(*proxy.targets.lock().unwrap(), [""; 0]);
}

#[test]
fn any_other_server_is_reached_through_the_proxy() {
    // Only the proxy sees this name, which no host can have.
    let (origin, proxy) = ("http://elsewhere.invalid", Recorder::new());
    let _running = use_every_client(origin, &proxy);
    proxy.await_all(origin);
}
