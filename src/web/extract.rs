//! Extractors for the client, the path and the query. Unlike axum's own, they refuse a request with a cause and a
//! remedy, as JSON.

use axum::extract::{self, FromRequestParts};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use super::app::App;
use super::error::{ApiError, bad_request};
use crate::client::Client;

/// A client that is connected to the broker. During an outage this extractor refuses the request at once, whereas a
/// call of the client would wait for its timeout.
pub(super) struct Connected(pub Client);

impl FromRequestParts<App> for Connected {
    type Rejection = ApiError;

    async fn from_request_parts(_: &mut Parts, app: &App) -> Result<Self, ApiError> {
        app.connected_client().map(Self)
    }
}

pub(super) struct Path<T>(pub T);

impl<T: DeserializeOwned + Send> FromRequestParts<App> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &App) -> Result<Self, ApiError> {
        let found = extract::Path::<T>::from_request_parts(parts, app).await;
        found.map(|path| Self(path.0)).map_err(|rejection| bad_request(rejection.body_text()))
    }
}

pub(super) struct Query<T>(pub T);

impl<T: DeserializeOwned> FromRequestParts<App> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &App) -> Result<Self, ApiError> {
        let found = extract::Query::<T>::try_from_uri(&parts.uri);
        found.map(|query| Self(query.0)).map_err(|rejection| bad_request(rejection.body_text()))
    }
}

/// Checks the `limit` parameter of a list, and fills in its default.
pub(super) fn page_size(asked: Option<usize>) -> Result<usize, ApiError> {
    match asked.unwrap_or(50) {
        limit @ 1..=1000 => Ok(limit),
        limit => Err(bad_request(format!("`limit` is {limit}, and must be from 1 to 1000"))),
    }
}
