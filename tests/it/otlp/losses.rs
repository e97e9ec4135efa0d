//! Each span that is lost is counted, and has a warning.

use super::collector::{Behavior, Collector, PROTOCOLS};
use super::{SECRET, SPANS_OF_A_RUN, project, run, warnings};
use crate::support::{Process, assert_has, eventually};

#[track_caller]
fn await_lost(leader: &Process, cause: &str, spans: usize) {
    let line = format!("muster_spans_lost_total{{cause=\"{cause}\"}} {spans}\n");
    eventually(&format!("the metrics have {line}"), || leader.probe("/metrics").1.contains(&line).then_some(()));
}

/// The sum of the counts in the warnings of a log.
fn warned_of(log: &str) -> usize {
    let count = |line: &&str| line.split(" spans=").nth(1).unwrap().split(' ').next().unwrap().parse::<usize>();
    warnings(log).iter().map(count).map(Result::unwrap).sum()
}

#[test]
fn refusals_share_a_warning_that_has_the_collectors_words_and_no_secret() {
    for (protocol, status) in [("grpc", "gRPC UNAUTHENTICATED"), ("http/protobuf", "HTTP 401 Unauthorized")] {
        let (system, collector) = (project(), Collector::new(protocol, Behavior::Unauthorized));
        let header = format!("authorization=Bearer%20{SECRET}");
        let variables = [("EXPORTER_OTLP_HEADERS", header.as_str()), ("BSP_MAX_EXPORT_BATCH_SIZE", "1")];
        let leader = run(&system, &collector, &variables, 4);
        await_lost(&leader, "export_failed", 4 * SPANS_OF_A_RUN);
        leader.await_log(&format!("{}: it answered {status}: unknown key [redacted]", collector.address));
        let log = leader.stop().expect(0).stderr;
        assert_eq!(collector.received().len(), 4 * SPANS_OF_A_RUN, "a refusal is not retried");
        assert_eq!(warned_of(&log), 4 * SPANS_OF_A_RUN);
        // The first, the one at the exit, and one more if the machine is very slow.
        assert!(warnings(&log).len() <= 3, "{log}");
        assert!(!log.contains(SECRET));
    }
}

#[test]
fn a_partial_success_loses_the_spans_that_it_counts() {
    for protocol in PROTOCOLS {
        let (system, collector) = (project(), Collector::new(protocol, Behavior::RejectOne));
        let leader = run(&system, &collector, &[], 1);
        collector.await_spans(SPANS_OF_A_RUN);
        await_lost(&leader, "rejected", collector.received().len());
        await_lost(&leader, "export_failed", 0);
        leader.await_log("too old");
    }
}

#[test]
fn a_batch_that_is_taken_on_a_retry_is_not_lost() {
    for protocol in ["grpc", "http/protobuf"] {
        let (system, collector) = (project(), Collector::new(protocol, Behavior::BusyOnce));
        let leader = run(&system, &collector, &[], 1);
        collector.await_spans(1);
        collector.await_spans(collector.received()[0].spans().len() + SPANS_OF_A_RUN);
        assert_eq!(warnings(&leader.stop().expect(0).stderr), [""; 0]);
    }
}

#[test]
fn either_time_limit_ends_the_wait_for_a_silent_collector() {
    for limit in ["EXPORTER_OTLP_TRACES_TIMEOUT", "BSP_EXPORT_TIMEOUT"] {
        let (system, collector) = (project(), Collector::new("grpc", Behavior::Silent));
        let leader = run(&system, &collector, &[(limit, "200")], 1);
        await_lost(&leader, "export_failed", SPANS_OF_A_RUN);
        leader.await_log("did not answer within 200ms");
    }
}

#[test]
fn a_collector_of_another_protocol_loses_spans_with_a_hint() {
    for (spoken, expected) in [("grpc", "http/protobuf"), ("http/protobuf", "grpc")] {
        let (system, collector) = (project(), Collector::new(expected, Behavior::Accept));
        let leader = run(&system, &collector, &[("EXPORTER_OTLP_PROTOCOL", spoken)], 1);
        await_lost(&leader, "export_failed", SPANS_OF_A_RUN);
        leader.await_log("OTEL_EXPORTER_OTLP_PROTOCOL");
    }
}

#[test]
fn a_full_queue_and_the_exit_account_for_every_span() {
    let (system, collector) = (project(), Collector::new("http/protobuf", Behavior::Silent));
    let leader = run(&system, &collector, &[("BSP_MAX_QUEUE_SIZE", "1"), ("EXPORTER_OTLP_TIMEOUT", "0")], 3);
    // One span is with the collector, and one is in the queue.
    await_lost(&leader, "queue_full", 3 * SPANS_OF_A_RUN - 2);
    leader.await_log("raise OTEL_BSP_MAX_QUEUE_SIZE");
    let log = leader.stop().expect(0).stderr;
    assert_has(&log, &["had not answered when this process stopped spans=2 cause=\"shutdown\""]);
    assert_eq!(warned_of(&log), 3 * SPANS_OF_A_RUN);
}
