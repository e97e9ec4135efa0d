//! `muster forget`, and the retention of sessions. Each test searches every stream for a marker from the input.

mod late;
mod runs;
mod sessions;

use std::collections::BTreeSet;

use muster::{Client, Request};
use serde_json::{Value, json};

use crate::support::peer::Peer;
use crate::support::{System, eventually};

const MARKER: &str = "Jane-Doe-of-Elm-Street";

const NESTED: &str = "agents.echo.binary = 'test-agent'
workflows.inner.steps = [{ id = 'echo', agent = 'echo' }]
workflows.outer.steps = [{ id = 'inner', agent = 'inner' }]";

fn connect(system: &System) -> (tokio::runtime::Runtime, Client) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()));
    (runtime, client.unwrap())
}

fn submit(system: &System, request: Request) -> String {
    let (runtime, client) = connect(system);
    runtime.block_on(async { client.submit(request).await.unwrap().run_id().to_owned() })
}

/// A text of about this many bytes that has the marker all through it.
fn filled_with(marker: &str, bytes: usize) -> String {
    marker.repeat(bytes / marker.len())
}

/// An input that is stored in chunks, and whose task leaves a checkpoint.
fn large_input(marker: &str) -> Value {
    json!({"once": "paid", "text": filled_with(marker, 40_000)})
}

#[track_caller]
fn ended(system: &System, run: &str) -> Value {
    eventually(&format!("{run} has ended"), || Some(system.show(run)).filter(|report| !report["finished_at"].is_null()))
}

#[track_caller]
fn forget(system: &System, what: &[&str]) -> Value {
    system.muster(&[&["forget", "--yes", "--json"], what].concat()).expect(0).json()
}

/// The first tokens of the subjects that hold a text.
fn stores_with(peer: &Peer, text: &str) -> BTreeSet<String> {
    peer.subjects_with(text).iter().map(|subject| subject.split('.').next().unwrap().to_owned()).collect()
}

#[track_caller]
fn assert_stored_in(peer: &Peer, text: &str, stores: &[&str]) {
    let found = stores_with(peer, text);
    assert!(stores.iter().all(|store| found.contains(*store)), "{text} is only in {found:?}");
}

#[track_caller]
fn assert_nowhere(peer: &Peer, text: &str) {
    assert_eq!(peer.subjects_with(text), Vec::<String>::new());
}

/// The ids of what the command says that it has kept of one kind.
fn kept(forgotten: &Value, kind: &str) -> Value {
    let places = forgotten["kept"].as_array().unwrap().iter();
    places.filter(|place| place["kind"] == kind).map(|place| place["id"].clone()).collect()
}
