//! A JSON response.

use axum::http::header;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

/// Replaces `axum::Json`, because axum's `json` feature changes how `serde_json` reads values. See
/// `crate::json::value`.
pub(super) struct Json<T>(pub T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let body = serde_json::to_vec(&self.0).expect("the runtime's types are valid JSON");
        ([(header::CONTENT_TYPE, "application/json")], body).into_response()
    }
}
