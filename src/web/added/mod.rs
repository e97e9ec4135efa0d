//! The routes, schemas and files of the page that are listed by topic.

use axum::routing::MethodRouter;
use schemars::SchemaGenerator;
use serde_json::{Map, Value};

use super::app::App;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        vec![$((concat!("/page/", $name), include_str!(concat!("../page/", $name)))),*]
    };
}

mod conversation;
mod graph;
mod overview;
mod run;

type Routes = Vec<(&'static str, MethodRouter<App>)>;
type Files = Vec<(&'static str, &'static str)>;

pub(super) fn routes() -> Routes {
    [run::routes(), conversation::routes(), overview::routes(), graph::routes()].concat()
}

pub(super) fn files() -> Files {
    [run::files(), conversation::files(), overview::files(), graph::files()].concat()
}

pub(super) fn schemas(generator: &mut SchemaGenerator) {
    run::schemas(generator);
    conversation::schemas(generator);
    overview::schemas(generator);
    graph::schemas(generator);
}

pub(super) fn add_paths(document: &mut Value) {
    for text in [
        include_str!("replay.json"),
        include_str!("run.json"),
        include_str!("conversation.json"),
        include_str!("overview.json"),
        include_str!("graph.json"),
    ] {
        for (path, operations) in serde_json::from_str::<Map<String, Value>>(text).expect("the embedded file is JSON") {
            document["paths"][path] = operations;
        }
    }
}
