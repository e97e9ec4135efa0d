//! What the topic `graph` lists.

pub(super) fn routes() -> super::Routes {
    vec![]
}

pub(super) fn files() -> super::Files {
    files![]
}

pub(super) fn schemas(_generator: &mut schemars::SchemaGenerator) {}
