//! The rules of docs/internals/source.md on which module may use what.

use std::collections::BTreeSet;

use super::source::{Library, from_sources, is_within, library};

/// They do no I/O, and use no clock and no randomness.
const PURE: [&str; 6] = ["run", "chat", "spec", "contract", "protocol", "json"];

/// These define and export `Timestamp::now` and `new_id`, for the layers above to call.
const CLOCK_AND_IDS: [&str; 3] = ["protocol", "protocol::time", "protocol::frame"];

/// The files inside each of these use each other in one direction only.
const WITHOUT_CIRCLES: [&str; 5] = ["agent", "cli", "manifest", "telemetry", "web"];

/// The top-level modules, highest first, as `src/lib.rs` lists them.
fn layers() -> Vec<String> {
    let text = std::fs::read_to_string("src/lib.rs").unwrap();
    text.lines().filter_map(|line| line.strip_prefix("mod ")?.strip_suffix(';')).map(str::to_owned).collect()
}

/// Describes each use of a path in a module that `is_wrong` picks.
fn find_uses(library: &Library, is_wrong: impl Fn(&str, &str) -> bool) -> Vec<String> {
    let uses = library.iter().flat_map(|(module, paths)| paths.iter().map(move |path| (module, path)));
    uses.filter(|(module, path)| is_wrong(module, path)).map(|(module, path)| format!("{module} uses {path}")).collect()
}

/// A name that the crate's root exports, such as `crate::Client`, would hide its layer, and so counts too.
fn upward_uses(library: &Library, layers: &[String]) -> Vec<String> {
    let layer_of = |path: &str| layers.iter().position(|layer| is_within(path, layer));
    find_uses(library, |module, path| {
        path.strip_prefix("crate::").is_some_and(|used| layer_of(used) < layer_of(module))
    })
}

fn impure_uses(library: &Library) -> Vec<String> {
    const CRATES: [&str; 8] = ["tokio", "tokio_util", "reqwest", "hyper", "rustix", "tempfile", "tracing", "fastrand"];
    const STD: [&str; 7] = ["fs", "env", "process", "thread", "io::stdin", "io::stdout", "io::stderr"];
    const OURS: [&str; 4] = ["telemetry", "outgoing", "process", "pause"];
    const NAMES: [&str; 8] =
        ["print", "println", "eprint", "eprintln", "TcpStream", "TcpListener", "UdpSocket", "Instant"];
    const CLOCK_AND_RANDOMNESS: [&str; 4] = ["now", "now_v7", "new_v4", "new_id"];
    find_uses(library, |module, path| {
        let name = path.rsplit("::").next().unwrap();
        let does_io = (CRATES.iter().any(|used| is_within(path, used)) && !is_within(path, "reqwest::Url"))
            || STD.iter().any(|used| is_within(path, &format!("std::{used}")))
            || OURS.iter().any(|used| is_within(path, &format!("crate::{used}")))
            || NAMES.contains(&name);
        let varies = CLOCK_AND_RANDOMNESS.contains(&name) && !CLOCK_AND_IDS.contains(&module);
        PURE.iter().any(|pure| is_within(module, pure)) && (does_io || varies)
    })
}

/// The pairs "a uses b" among the files inside `folder` from which `b` leads back to `a`.
fn circular_uses(library: &Library, folder: &str) -> Vec<String> {
    let files: Vec<&str> = library.keys().map(String::as_str).filter(|module| is_within(module, folder)).collect();
    let used_by = |module: &str| -> BTreeSet<&str> {
        let paths = library[module].iter().filter_map(|path| path.strip_prefix("crate::"));
        let innermost = paths.filter_map(|path| files.iter().copied().rfind(|file| is_within(path, file)));
        innermost.filter(|file| *file != module).collect()
    };
    let leads_to = |from: &str, to: &str| {
        let mut seen = BTreeSet::new();
        let mut next = Vec::from_iter(used_by(from));
        while let Some(file) = next.pop() {
            if seen.insert(file) {
                next.extend(used_by(file));
            }
        }
        seen.contains(to)
    };
    let uses = files.iter().flat_map(|file| used_by(file).into_iter().map(move |used| (*file, used)));
    uses.filter(|(file, used)| leads_to(used, file)).map(|(file, used)| format!("{file} uses {used}")).collect()
}

#[track_caller]
fn assert_none(found: &[String], remedy: &str) {
    assert!(found.is_empty(), "{remedy}:\n{}", found.join("\n"));
}

#[test]
fn a_module_uses_only_those_below_it() {
    assert_none(
        &upward_uses(&library(), &layers()),
        "use only the modules that src/lib.rs lists later, by their names",
    );
}

#[test]
fn the_pure_modules_use_no_clock_and_no_io() {
    assert_none(&impure_uses(&library()), "pass the value in, or return an effect");
}

#[test]
fn only_the_bus_uses_the_nats_client() {
    let found = find_uses(&library(), |module, path| is_within(path, "async_nats") && !is_within(module, "bus"));
    assert_none(&found, "add a method to a handle of the bus");
}

#[test]
fn files_do_not_use_each_other_in_a_circle() {
    let library = library();
    let found: Vec<String> = WITHOUT_CIRCLES.iter().flat_map(|folder| circular_uses(&library, folder)).collect();
    assert_none(&found, "move what they share into a file of its own");
}

#[test]
fn the_map_of_the_source_lists_the_layers_in_their_order() {
    let page = std::fs::read_to_string("docs/internals/source.md").unwrap();
    let table = page.split("## Layers").nth(1).unwrap().split("\n## ").next().unwrap();
    let first_cells = table.lines().filter_map(|row| row.strip_prefix("| ")?.split('|').next());
    let listed: Vec<&str> = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect();
    assert_eq!(listed, layers());
}

#[test]
fn each_rule_finds_a_planted_breach() {
    let sources = [
        ("web", "mod a; mod b; use a::A; fn f() { crate::run::g() }"),
        ("web::a", "use super::{Shared, b::B}; pub(in crate::web) struct A;"),
        ("web::b", "pub(in crate::web) struct B;"),
        ("run", "use std::{fmt, fs::File}; fn g() { format!(\"{}\", super::web::x(Timestamp::now())); }"),
        ("run::view", "use crate::Client; // crate::web\nmod tests { use tokio::time; }"),
    ];
    let library = from_sources(&sources.map(|(module, text)| (module.to_owned(), text.to_owned())).into());
    let layers = ["web", "run"].map(str::to_owned);
    assert_eq!(upward_uses(&library, &layers), ["run uses crate::web::x", "run::view uses crate::Client"]);
    assert_eq!(impure_uses(&library), ["run uses std::fs::File", "run uses Timestamp::now"]);
    assert_eq!(circular_uses(&library, "web"), ["web uses web::a", "web::a uses web"]);
}
