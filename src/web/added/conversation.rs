//! What the topic `conversation` lists.

use axum::routing::get;

use crate::run::conversation::exchange::RunExchange;
use crate::run::conversation::view::ConversationPage;

#[path = "../conversations.rs"]
pub mod conversations;

pub(super) fn routes() -> super::Routes {
    vec![
        ("/api/v1/runs/{run}/conversation", get(conversations::of_team)),
        ("/api/v1/runs/{run}/tasks/{task}/conversation", get(conversations::of_task)),
        ("/api/v1/runs/{run}/tasks/{task}/logs", get(conversations::task_logs)),
        ("/api/v1/runs/{run}/exchange", get(conversations::exchange)),
    ]
}

pub(super) fn files() -> super::Files {
    files![
        "conversation.js",
        "conversation/calls.js",
        "conversation/content.js",
        "conversation/exchange.js",
        "conversation/stream.js",
        "conversation/turns.js",
        "logs.js",
        "pictures.js",
        "session.js",
    ]
}

pub(super) fn schemas(generator: &mut schemars::SchemaGenerator) {
    generator.subschema_for::<ConversationPage>();
    generator.subschema_for::<RunExchange>();
}
