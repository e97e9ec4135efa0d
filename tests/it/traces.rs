//! One run is one trace, as an OTLP collector sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use serde_json::{Value, json};

use crate::support::{Process, System, completed};

const PIPELINE: &str = r#"
agents.first.binary = "test-agent"
agents.second = { binary = "test-agent", config = { wait_for = "go" } }
agents.third.exec = ["cat"]
workflows.inner.steps = [{ id = "i", agent = "third" }]
workflows.flow.steps = [{ id = "a", agent = "first" }, { id = "b", agent = "second" }, { id = "c", agent = "inner" }]
"#;

/// By span id, each with its service. A span that is sent twice is one span, as it is for Jaeger.
pub type Spans = Arc<Mutex<BTreeMap<Vec<u8>, (String, Span)>>>;

fn endpoint(system: &mut System) -> TcpListener {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    system.env.push(("OTEL_EXPORTER_OTLP_ENDPOINT".into(), format!("http://{}", listener.local_addr().unwrap())));
    system.env.push(("NO_PROXY".into(), "127.0.0.1".into()));
    listener
}

pub fn collect(system: &mut System) -> Spans {
    let (listener, spans) = (endpoint(system), Spans::default());
    let shared = spans.clone();
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = receive(stream, &shared)));
    spans
}

fn receive(mut stream: TcpStream, spans: &Spans) -> Option<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<String> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let length = head.iter().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok())?;
    let mut body = vec![0; length];
    reader.read_exact(&mut body).ok()?;
    for batch in ExportTraceServiceRequest::decode(&body[..]).ok()?.resource_spans {
        let name = batch.resource?.attributes.into_iter().find(|attribute| attribute.key == "service.name")?;
        let StringValue(service) = name.value?.value? else { return None };
        let received = batch.scope_spans.into_iter().flat_map(|scope| scope.spans);
        spans.lock().unwrap().extend(received.map(|span| (span.span_id.clone(), (service.clone(), span))));
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\nconnection: close\r\n\r\n").ok()
}

fn agents(system: &System) -> [Process; 3] {
    ["first", "second", "third"].map(|name| system.agent(name))
}

/// The pipeline has two runs, four attempts, and three tasks that agents process.
fn assert_one_trace(spans: &Spans, report: &Value) {
    crate::support::eventually("nine spans have come", || (spans.lock().unwrap().len() >= 9).then_some(()));
    let spans = spans.lock().unwrap();
    let mut edges = Vec::new();
    for (_, span) in spans.values() {
        assert_eq!(report["trace_id"], hex::encode(&span.trace_id));
        assert!(span.start_time_unix_nano <= span.end_time_unix_nano);
        let parent = if span.parent_span_id.is_empty() { "" } else { &spans[&span.parent_span_id].1.name };
        edges.push(format!("{parent} > {}", span.name));
    }
    edges.sort();
    let expected = [
        " > invoke_workflow flow",
        "invoke_agent first > process first",
        "invoke_agent inner > invoke_workflow inner",
        "invoke_agent second > process second",
        "invoke_agent third > process third",
        "invoke_workflow flow > invoke_agent first",
        "invoke_workflow flow > invoke_agent inner",
        "invoke_workflow flow > invoke_agent second",
        "invoke_workflow inner > invoke_agent third",
    ];
    assert_eq!(edges, expected);
    let services: BTreeSet<&str> = spans.values().map(|(service, _)| service.as_str()).collect();
    assert_eq!(services, ["first", "leader", "second", "third"].into());
}

#[test]
fn one_run_is_one_trace_with_a_service_for_each_process() {
    let mut system = System::new(PIPELINE);
    let spans = collect(&mut system);
    let _all = (system.leader(), agents(&system));
    system.write("go", "");
    assert_one_trace(&spans, &system.run("flow", json!({})));
}

#[test]
fn a_trace_is_whole_though_the_leader_is_killed_with_spans_unsent() {
    let mut system = System::new(PIPELINE);
    let spans = collect(&mut system);
    let hoarder = Process::spawn("leader", system.command("muster-leader").env("OTEL_BSP_SCHEDULE_DELAY", "600000"));
    let _agents = agents(&system);
    let run = system.submit("flow", json!({}));
    system.await_starts("second", 1);
    drop(hoarder);
    let _leader = system.leader();
    system.write("go", "");
    assert_one_trace(&spans, &system.watch(&run));
}

#[test]
fn a_collector_that_never_answers_and_then_is_gone_does_not_affect_runs() {
    let mut system = System::new(PIPELINE);
    let silent = endpoint(&mut system);
    let (leader, agent) = (system.leader(), system.agent("first"));
    completed(system.run("first", json!({})));
    let unanswered = silent.accept().unwrap();
    completed(system.run("first", json!({})));
    agent.stop().expect(0);

    drop((silent, unanswered));
    let _agent = system.agent("first");
    completed(system.run("first", json!({})));
    leader.stop().expect(0);
}
