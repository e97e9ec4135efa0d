//! What the topic `graph` lists.

pub(super) fn routes() -> super::Routes {
    vec![]
}

pub(super) fn files() -> super::Files {
    files![
        "graph/card.js",
        "graph/fold.js",
        "graph/icons.js",
        "graph/keys.js",
        "graph/layout.js",
        "graph/nested.js",
        "graph/scene.js",
        "graph/tree.js",
        "graph/viewport.js",
        "replays.js",
        "replays/align.js",
        "replays/case.js",
        "replays/cases.js",
        "replays/diff.js",
        "replays/findings.js",
        "replays/summary.js",
    ]
}

pub(super) fn schemas(_generator: &mut schemars::SchemaGenerator) {}
