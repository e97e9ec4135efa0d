//! What a Rust caller can match on.

use std::error::Error as _;

use muster::{Answer, Client, ErrorKind, Request, UsageKind};
use serde_json::json;

use crate::support::System;

#[tokio::test(flavor = "multi_thread")]
async fn a_mistake_has_its_kind_and_is_still_one_of_usage() {
    let manifest = "agents.a = { exec = ['cat'], accepts = 'n@1' }
        workflows.w.steps = [{ id = 's', agent = 'a', approve = 'before' }]";
    let system = System::with_files(manifest, &[("contracts/n/1.0.0.json", r#"{"type": "integer"}"#)]);
    let _all = system.start(&["a"]);
    let client = Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()).await.unwrap();
    let waiting = client.run(Request::new("w", 1).id("one")).await.unwrap().waiting.remove(0);
    let unfinished = client.retry("one", None).await.err();
    assert!(client.answer(&waiting, Answer::reject("no")).await.unwrap());
    client.watch("one").await.unwrap().finish().await.unwrap();

    for (error, kind) in [
        (client.report("none").await.err(), Some(UsageKind::NotFound)),
        (client.cancel("none", "why").await.err(), Some(UsageKind::NotFound)),
        (client.run(Request::new("none", 1)).await.err(), Some(UsageKind::NotFound)),
        (client.retry("one", Some("none")).await.err(), Some(UsageKind::NotFound)),
        (client.run(Request::new("w", 2).id("one")).await.err(), Some(UsageKind::Conflict)),
        (client.answer(&waiting, Answer::approve()).await.err(), Some(UsageKind::Conflict)),
        (unfinished, Some(UsageKind::Conflict)),
        (client.run(Request::new("a", json!("text"))).await.err(), Some(UsageKind::InvalidInput)),
        (client.run(Request::new("a", 1).id("")).await.err(), None),
    ] {
        let error = error.unwrap();
        assert_eq!((error.kind(), error.usage_kind()), (ErrorKind::Usage, kind), "{error}");
    }
}

#[tokio::test]
async fn an_error_keeps_its_source() {
    let mut system = System::new("");
    system.kill_broker();
    let url = system.url.as_ref().unwrap();
    let error = Client::connect_to(system.path("muster.toml"), url).await.err().unwrap();
    let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
    let io = causes.find_map(|cause| cause.downcast_ref::<std::io::Error>());
    assert_eq!(io.map(std::io::Error::kind), Some(std::io::ErrorKind::ConnectionRefused), "{error}");

    // A released program may hold an error across `catch_unwind`.
    assert_eq!(std::panic::catch_unwind(|| error.kind()).unwrap(), ErrorKind::Broker);
}

#[test]
fn the_page_of_errors_lists_every_code() {
    let source = std::fs::read_to_string("src/protocol/outcome.rs").unwrap();
    let page = std::fs::read_to_string("docs/reference/errors.md").unwrap();
    let codes: Vec<&str> =
        source.lines().filter_map(|line| line.split_once(": &str = \"")?.1.split('"').next()).collect();
    assert!(codes.len() > 15);
    for code in codes {
        assert!(page.contains(&format!("| `{code}` |")), "docs/reference/errors.md lacks {code}");
    }
}
