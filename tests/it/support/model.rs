//! A model server that follows a script and records what it is asked. It speaks both providers' protocols.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Value, json};

use super::eventually;

#[derive(Debug, Clone)]
pub struct Asked {
    pub head: String,
    pub body: Value,
    pub at: Instant,
}

pub enum Say {
    Text(String),
    Calls(Vec<(&'static str, Value)>),
    /// A status, further header lines, and a body.
    Raw(u16, &'static str, String),
    /// A successful reply, whose client gets these bytes piece by piece.
    Chunks(Vec<Vec<u8>>),
    /// Keeps the connection open, and sends nothing.
    Nothing,
    /// Starts a stream in the OpenAI style, and never goes on.
    Stall,
}

pub fn text(text: impl ToString) -> Say {
    Say::Text(text.to_string())
}

pub fn call(name: &'static str, arguments: Value) -> Say {
    Say::Calls(vec![(name, arguments)])
}

impl Asked {
    /// The model's name, which tests use to tell who is asking.
    pub fn model(&self) -> &str {
        self.body["model"].as_str().unwrap()
    }

    /// How many of the model's own messages the conversation holds.
    pub fn turn(&self) -> usize {
        self.messages().iter().filter(|message| message["role"] == "assistant").count()
    }

    pub fn messages(&self) -> &[Value] {
        self.body["messages"].as_array().unwrap()
    }

    /// The content of every message of one role, in the OpenAI style.
    pub fn said_by(&self, role: &str) -> String {
        let of_role = self.messages().iter().filter(|message| message["role"] == role);
        of_role.map(|message| message["content"].as_str().unwrap_or_default()).collect::<Vec<_>>().join("\n")
    }

    pub fn tools(&self) -> Vec<&str> {
        let tools = self.body["tools"].as_array().into_iter().flatten();
        tools.map(|tool| tool.get("function").unwrap_or(tool)["name"].as_str().unwrap()).collect()
    }
}

/// Every answer counts 100 tokens in and 10 out.
pub struct ScriptedModel {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
}

impl ScriptedModel {
    /// The script gets each request, and the number of those before it. It may block.
    pub fn new(script: impl Fn(&Asked, usize) -> Say + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}/v1", listener.local_addr().unwrap()), asked: Arc::default() };
        let (record, script) = (server.asked.clone(), Arc::new(script));
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let (record, script) = (record.clone(), script.clone());
                std::thread::spawn(move || {
                    let asked = read(&stream)?;
                    let mut record = record.lock().unwrap();
                    let number = record.len();
                    record.push(asked.clone());
                    drop(record);
                    stream.write_all(&respond(&asked, number, script(&asked, number))).ok()?;
                    // The connection stays open until the client closes it.
                    stream.read(&mut [0]).ok()
                });
            }
        });
        server
    }

    /// Manifest lines for models of these names, in the OpenAI style. More keys follow as `models.NAME.key = …`.
    pub fn tables(&self, names: &[&str]) -> String {
        let table = |name| {
            format!(
                "models.{name}.provider = 'openai'\nmodels.{name}.model = '{name}'\nmodels.{name}.base_url = '{}'\n",
                self.url
            )
        };
        names.iter().map(table).collect()
    }

    pub fn asked(&self, model: &str) -> Vec<Asked> {
        self.asked.lock().unwrap().iter().filter(|asked| asked.model() == model).cloned().collect()
    }

    #[track_caller]
    pub fn await_asked(&self, model: &str, count: usize) -> Vec<Asked> {
        eventually(&format!("{model} is asked {count} times"), || {
            Some(self.asked(model)).filter(|all| all.len() >= count)
        })
    }
}

fn read(stream: &TcpStream) -> Option<Asked> {
    let (mut reader, mut head) = (BufReader::new(stream), String::new());
    while reader.read_line(&mut head).ok()? > 2 {}
    let length = head.to_lowercase().split("content-length: ").nth(1)?.split_whitespace().next()?.parse().ok()?;
    let mut body = vec![0; length];
    reader.read_exact(&mut body).ok()?;
    Some(Asked { head, body: serde_json::from_slice(&body).ok()?, at: Instant::now() })
}

fn respond(asked: &Asked, number: usize, say: Say) -> Vec<u8> {
    let stream = |text: &str, calls: Vec<(&str, Value)>| {
        let calls: Vec<Value> = (0..)
            .zip(calls)
            .map(|(n, (name, input))| json!({"id": format!("c{number}_{n}"), "name": name, "input": input}))
            .collect();
        let events = if asked.head.contains("/messages") { anthropic(text, &calls) } else { openai(text, &calls) };
        (200, "content-type: text/event-stream\r\n", events)
    };
    let (status, headers, body) = match say {
        Say::Text(text) => stream(&text, Vec::new()),
        Say::Calls(calls) => stream("", calls),
        Say::Raw(status, headers, body) => (status, headers, body),
        Say::Chunks(chunks) => {
            let head = b"HTTP/1.1 200 X\r\nconnection: close\r\ntransfer-encoding: chunked\r\n\r\n".iter().copied();
            let framed = |chunk: Vec<u8>| [format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat();
            return head.chain(chunks.into_iter().chain([Vec::new()]).flat_map(framed)).collect();
        }
        Say::Nothing => return Vec::new(),
        Say::Stall => {
            return format!("HTTP/1.1 200 X\r\n\r\ndata: {}\n\n", json!({"choices": [{"delta": {"content": "Well"}}]}))
                .into();
        }
    };
    format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n{body}", body.len()).into()
}

fn openai(text: &str, calls: &[Value]) -> String {
    let words = text.split_inclusive(' ').map(|word| json!({"content": word}));
    let uses = (0..).zip(calls).map(|(index, call)| {
        let function = json!({"name": call["name"], "arguments": call["input"].to_string()});
        json!({"tool_calls": [{"index": index, "id": call["id"], "type": "function", "function": function}]})
    });
    let mut events: Vec<Value> =
        words.chain(uses).map(|delta| json!({"choices": [{"index": 0, "delta": delta}]})).collect();
    let reason = if calls.is_empty() { "stop" } else { "tool_calls" };
    events.push(json!({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}));
    events.push(json!({"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}));
    events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>() + "data: [DONE]\n\n"
}

fn anthropic(text: &str, calls: &[Value]) -> String {
    let words =
        (!text.is_empty()).then(|| (json!({"type": "text", "text": ""}), json!({"type": "text_delta", "text": text})));
    let uses = calls.iter().map(|call| {
        let block = json!({"type": "tool_use", "id": call["id"], "name": call["name"], "input": {}});
        (block, json!({"type": "input_json_delta", "partial_json": call["input"].to_string()}))
    });
    let mut events =
        vec![json!({"type": "message_start", "message": {"usage": {"input_tokens": 100, "output_tokens": 1}}})];
    for (index, (block, delta)) in words.into_iter().chain(uses).enumerate() {
        events.push(json!({"type": "content_block_start", "index": index, "content_block": block}));
        events.push(json!({"type": "content_block_delta", "index": index, "delta": delta}));
        events.push(json!({"type": "content_block_stop", "index": index}));
    }
    let reason = if calls.is_empty() { "end_turn" } else { "tool_use" };
    events.push(json!({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 10}}));
    events.push(json!({"type": "message_stop"}));
    events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect()
}
