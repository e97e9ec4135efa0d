//! Each variable works, or is refused by name at the start.

use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value::StringValue;

use super::collector::{Behavior, Collector, PROTOCOLS};
use super::{SECRET, SPANS_OF_A_RUN, project, run, spawn_leader, warnings};
use crate::broker::certify;
use crate::support::{Process, System, assert_has};

/// The attributes that are text, as `KEY=VALUE`.
fn texts(attributes: &[KeyValue]) -> Vec<String> {
    let text = |attribute: &KeyValue| match attribute.value.clone()?.value? {
        StringValue(text) => Some(format!("{}={text}", attribute.key)),
        _ => None,
    };
    attributes.iter().filter_map(text).collect()
}

fn resource(collector: &Collector) -> String {
    collector.await_spans(1);
    texts(&collector.received()[0].batch.resource.as_ref().unwrap().attributes).join("\n") + "\n"
}

fn project_with_certificates() -> System {
    let system = project();
    for (name, ca) in [("ca", None), ("rogue", None), ("server", Some("ca")), ("client", Some("ca"))] {
        certify(&system, name, ca);
    }
    system
}

#[test]
fn each_protocol_works_with_headers_and_gzip() {
    for protocol in PROTOCOLS {
        let (system, collector) = (project(), Collector::new(protocol, Behavior::Accept));
        let variables = [
            ("EXPORTER_OTLP_HEADERS", "authorization=Bearer%20a%2Cb==, x-team = blue,"),
            ("EXPORTER_OTLP_TRACES_HEADERS", ""),
            ("EXPORTER_OTLP_COMPRESSION", "gzip"),
            ("EXPORTER_OTLP_TIMEOUT", "0"),
        ];
        let leader = run(&system, &collector, &variables, 1);
        assert!(collector.await_spans(SPANS_OF_A_RUN).iter().any(|span| span.name == "invoke_workflow echo"));
        let request = &collector.received()[0];
        let (path, encoding) = match protocol {
            "grpc" => ("/opentelemetry.proto.collector.trace.v1.TraceService/Export", "grpc-encoding"),
            _ => ("/v1/traces", "content-encoding"),
        };
        assert_eq!(request.path, path);
        assert_eq!(request.headers[encoding], "gzip");
        assert_eq!(request.headers["authorization"], "Bearer a,b==");
        assert_eq!(request.headers["x-team"], "blue");
        assert_eq!(warnings(&leader.stop().expect(0).stderr), [""; 0]);
    }
}

#[test]
fn the_variables_for_traces_override_the_general_ones() {
    let (system, general) = (project(), Collector::new("grpc", Behavior::Accept));
    let collector = Collector::new("http/json", Behavior::Accept);
    let endpoint = format!("http://{}/mine", collector.address);
    let variables = [
        ("EXPORTER_OTLP_TRACES_ENDPOINT", endpoint.as_str()),
        ("EXPORTER_OTLP_TRACES_PROTOCOL", "HTTP/JSON"),
        ("EXPORTER_OTLP_HEADERS", "x-general=1"),
        ("EXPORTER_OTLP_TRACES_HEADERS", "x-traces=1"),
        ("EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("EXPORTER_OTLP_TRACES_COMPRESSION", "none"),
    ];
    let _leader = run(&system, &general, &variables, 1);
    collector.await_spans(SPANS_OF_A_RUN);
    let request = &collector.received()[0];
    assert_eq!(request.path, "/mine");
    let has = ["x-traces", "x-general", "content-encoding"].map(|name| request.headers.contains_key(name));
    assert_eq!(has, [true, false, false]);
    assert!(general.received().is_empty());
}

#[test]
fn grpc_takes_an_address_with_no_scheme() {
    let (system, collector) = (project(), Collector::new("grpc", Behavior::Accept));
    let variables = [("EXPORTER_OTLP_ENDPOINT", collector.address.as_str()), ("EXPORTER_OTLP_INSECURE", "TRUE")];
    let _leader = run(&system, &collector, &variables, 1);
    collector.await_spans(SPANS_OF_A_RUN);
}

#[test]
fn tls_works_with_a_private_authority_and_a_client_certificate() {
    for protocol in ["grpc", "http/protobuf"] {
        let system = project_with_certificates();
        let collector = Collector::with_tls(protocol, &system);
        let endpoint = format!("https://{}", collector.address);
        let trusting = |authority| {
            [
                ("EXPORTER_OTLP_ENDPOINT", endpoint.as_str()),
                ("EXPORTER_OTLP_CERTIFICATE", authority),
                ("EXPORTER_OTLP_TRACES_CLIENT_CERTIFICATE", "client.pem"),
                ("EXPORTER_OTLP_CLIENT_KEY", "client.key"),
            ]
        };
        let leader = run(&system, &collector, &trusting("rogue.pem"), 1);
        leader.await_log("invalid peer certificate");
        leader.stop().expect(0);
        assert!(collector.received().is_empty());

        let _leader = run(&system, &collector, &trusting("ca.pem"), 1);
        collector.await_spans(SPANS_OF_A_RUN);
    }
}

#[test]
fn resource_attributes_override_musters_names_and_the_service_name_overrides_them() {
    let attributes = ("RESOURCE_ATTRIBUTES", "service.name=mine,service.namespace=shop, team=a%2Cb");
    let cases: [(&[_], &[_]); 3] = [
        (&[], &["service.name=leader\n", "service.namespace=test\n", "telemetry.sdk.language=rust\n"]),
        (&[attributes], &["service.name=mine\n", "service.namespace=shop\n", "team=a,b\n"]),
        (&[attributes, ("SERVICE_NAME", "boss")], &["service.name=boss\n", "service.namespace=shop\n"]),
    ];
    for (variables, expected) in cases {
        let (system, collector) = (project(), Collector::new("http/protobuf", Behavior::Accept));
        let _leader = run(&system, &collector, variables, 1);
        assert_has(&resource(&collector), expected);
    }
}

#[test]
fn the_limits_apply_to_batches_attributes_and_their_values() {
    let (system, collector) = (project(), Collector::new("grpc", Behavior::Accept));
    let variables = [
        ("BSP_MAX_EXPORT_BATCH_SIZE", "1"),
        ("ATTRIBUTE_COUNT_LIMIT", "2"),
        ("ATTRIBUTE_VALUE_LENGTH_LIMIT", "1"),
        ("SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "3"),
    ];
    let _leader = run(&system, &collector, &variables, 1);
    for span in collector.await_spans(SPANS_OF_A_RUN) {
        let lengths: Vec<usize> =
            texts(&span.attributes).iter().map(|text| text.split_once('=').unwrap().1.len()).collect();
        assert_eq!(lengths, [3, 3], "{span:?}");
        assert!(span.dropped_attributes_count > 0);
    }
    assert_eq!(collector.received().len(), SPANS_OF_A_RUN);
}

#[test]
fn nothing_is_exported_when_traces_are_off_or_no_run_is_sampled() {
    let cases: [&[_]; 3] = [
        &[("SDK_DISABLED", "True"), ("EXPORTER_OTLP_PROTOCOL", "thrift")],
        &[("TRACES_EXPORTER", "None"), ("TRACES_SAMPLER", "xray")],
        &[("TRACES_SAMPLER", "ParentBased_TraceIdRatio"), ("TRACES_SAMPLER_ARG", "0")],
    ];
    for variables in cases {
        let (system, collector) = (project(), Collector::new("http/protobuf", Behavior::Accept));
        let stopped = run(&system, &collector, variables, 1).stop().expect(0);
        assert_eq!(warnings(&stopped.stderr), [""; 0]);
        assert!(collector.received().is_empty());
    }
}

#[test]
fn a_value_that_would_lose_spans_stops_the_process_with_its_name_and_no_secret() {
    let (system, collector) = (project_with_certificates(), Collector::new("http/protobuf", Behavior::Accept));
    let https = format!("https://{}", collector.address);
    let no_scheme = format!("me:{SECRET}@{}", collector.address);
    let no_name = format!("a=b,Bearer {SECRET}");
    let bad_name = format!("authorization: Basic {SECRET}==");
    let bad_value = format!("key={SECRET}%0A");
    let tls = ("EXPORTER_OTLP_ENDPOINT", https.as_str());
    let client = ("EXPORTER_OTLP_CLIENT_CERTIFICATE", "client.pem");
    // The last variable of each case is the one to blame.
    let cases: [(&[(&str, &str)], &str); 13] = [
        (&[("EXPORTER_OTLP_TRACES_PROTOCOL", "thrift")], "`grpc`"),
        (&[("EXPORTER_OTLP_ENDPOINT", &no_scheme)], "write it like"),
        (&[("EXPORTER_OTLP_HEADERS", &no_name)], "item 2"),
        (&[("EXPORTER_OTLP_HEADERS", &bad_name)], "NAME=VALUE"),
        (&[("EXPORTER_OTLP_TRACES_HEADERS", &bad_value)], "item 1"),
        (&[("TRACES_SAMPLER", "parentbased_jaeger_remote")], "`traceidratio`"),
        (&[("TRACES_SAMPLER", "traceidratio"), ("TRACES_SAMPLER_ARG", "10%")], "from 0 to 1"),
        (&[tls, ("EXPORTER_OTLP_CERTIFICATE", "missing.pem")], "cannot read"),
        (&[tls, ("EXPORTER_OTLP_CERTIFICATE", "ca.key")], "no certificate"),
        (&[tls, client], "set both"),
        (&[tls, client, ("EXPORTER_OTLP_CLIENT_KEY", SECRET)], "cannot read"),
        (&[tls, client, ("EXPORTER_OTLP_CLIENT_KEY", "client.pem")], "no private key"),
        (&[tls, client, ("EXPORTER_OTLP_CLIENT_KEY", "rogue.key")], "belongs to its certificate"),
    ];
    for (variables, words) in cases {
        let stderr = spawn_leader(&system, &collector, variables).finish().expect(2).stderr;
        assert_has(&stderr, &[&format!("OTEL_{}", variables.last().unwrap().0), words]);
        assert!(!stderr.contains(SECRET), "{stderr}");
    }
}

#[test]
fn a_value_that_does_no_harm_gets_one_warning_with_its_name() {
    let (system, collector) = (project(), Collector::new("http/protobuf", Behavior::Accept));
    let ignored = [
        ("SDK_DISABLED", "no"),
        ("CONFIG_FILE", "otel.yaml"),
        ("TRACES_EXPORTER", "console,otlp"),
        ("PROPAGATORS", "tracecontext,baggage,b3"),
        ("LOG_LEVEL", "debug"),
        ("ENTITIES", "host{host.id=1}"),
        ("RESOURCE_ATTRIBUTES", "a=b,c"),
        ("SPAN_EVENT_COUNT_LIMIT", "-1"),
        ("BSP_MAX_QUEUE_SIZE", "0"),
        ("BSP_SCHEDULE_DELAY", "5s"),
        ("EXPORTER_OTLP_PROTOCOL", "http"),
        ("EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("EXPORTER_OTLP_TIMEOUT", "ten"),
        ("EXPORTER_OTLP_CERTIFICATE", "missing.pem"),
    ];
    let not_for_traces =
        [("METRICS_EXPORTER", "prometheus"), ("LOGS_EXPORTER", "otlp"), ("EXPORTER_OTLP_METRICS_PROTOCOL", "thrift")];
    let leader = run(&system, &collector, &[&ignored[..], &not_for_traces].concat(), 1);
    collector.await_spans(SPANS_OF_A_RUN);
    let log = leader.log();
    assert_eq!(warnings(&log).len(), ignored.len(), "{log}");
    for (name, _) in ignored {
        assert_has(&log, &[&format!("OTEL_{name}: ")]);
    }
}

#[test]
fn a_general_endpoint_that_has_the_path_for_traces_gets_a_warning() {
    let system = project();
    let mut command = system.command("muster-leader");
    let leader = Process::spawn("leader", command.env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1/v1/traces"));
    leader.await_log("OTEL_EXPORTER_OTLP_ENDPOINT: /v1/traces is added to it");
}
