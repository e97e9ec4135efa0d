//! The routes under `/api/v1`, and the handlers that only list. Programs depend on these: add, and change nothing.

use axum::Router;
use axum::http::{Method, StatusCode};
use axum::routing::{MethodRouter, get, post};
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use super::problem::Problem;
use super::{App, events, runs, waits};
use crate::contract::Contract;
use crate::error::Error;

pub(super) type Reply<T = Json<Value>> = Result<T, Problem>;

fn routes() -> Vec<(&'static str, MethodRouter<App>)> {
    vec![
        ("/api/v1/runs", get(runs::list).post(runs::submit)),
        ("/api/v1/runs/{run}", get(runs::show)),
        ("/api/v1/runs/{run}/events", get(events::stream)),
        ("/api/v1/runs/{run}/tasks/{task}", get(runs::task)),
        ("/api/v1/runs/{run}/cancel", post(runs::cancel)),
        ("/api/v1/waits", get(waits::list)),
        ("/api/v1/waits/{wait}/approve", post(waits::approve)),
        ("/api/v1/waits/{wait}/reject", post(waits::reject)),
        ("/api/v1/waits/{wait}/resolve", post(waits::resolve)),
        ("/api/v1/dead-letters", get(dead_letters)),
        ("/api/v1/targets", get(targets)),
        ("/api/v1/agents", get(agents)),
        ("/api/v1/agents/{agent}/memories", get(memories)),
        ("/api/v1/messages", get(messages)),
        ("/api/v1/openapi.json", get(document)),
    ]
}

pub(super) fn router() -> Router<App> {
    routes().into_iter().fold(Router::new(), |router, (path, methods)| router.route(path, methods))
}

pub(super) async fn no_route() -> Problem {
    let paths: Vec<&str> = routes().into_iter().map(|(path, _)| path).collect();
    Problem::new(StatusCode::NOT_FOUND, "there is no such route", format!("the routes are: {}", paths.join(", ")))
}

pub(super) async fn no_method(method: Method) -> Problem {
    let cause = format!("this route does not take {method}");
    Problem::new(StatusCode::METHOD_NOT_ALLOWED, cause, "use a method from the Allow header")
}

/// The operations and the schemas are written apart, and served as one document.
async fn document() -> Json<Value> {
    let parse = |text| serde_json::from_str::<Value>(text).expect("the embedded files are JSON");
    let mut document = parse(include_str!("openapi.json"));
    document["components"]["schemas"] = parse(include_str!("schemas.json"));
    Json(document)
}

async fn agents(Connected(client): Connected) -> Reply {
    Ok(Json(json!({"agents": client.agents().await?})))
}

async fn targets(Connected(client): Connected) -> Json<Value> {
    let system = &client.project.system;
    let contract = |contract: &Contract| json!({"contract": contract.id.to_string(), "schema": contract.schema.json()});
    let kinds = (system.workflows.keys().map(|name| (name, "workflow")))
        .chain(system.teams.keys().map(|name| (name, "team")))
        .chain(system.agents.keys().map(|name| (name, "agent")));
    let target = |(name, kind): (&String, &str)| {
        let ports = &system.ports[name];
        let accepts: Vec<Value> = ports.accepts.majors().map(|accepted| contract(accepted)).collect();
        let produces = ports.produces.as_deref().map(contract);
        json!({"name": name, "kind": kind, "description": ports.description, "accepts": accepts, "produces": produces})
    };
    Json(json!({"system": system.name, "targets": kinds.map(target).collect::<Vec<_>>()}))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Newest {
    limit: Option<usize>,
}

async fn dead_letters(Connected(client): Connected, Query(query): Query<Newest>) -> Reply {
    let (limit, letters) = (page_size(query.limit)?, client.dead_letters().await?);
    Ok(Json(json!({"dead_letters": letters[letters.len().saturating_sub(limit)..], "total": letters.len()})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Messages {
    agent: Option<String>,
    limit: Option<usize>,
}

async fn messages(Connected(client): Connected, Query(query): Query<Messages>) -> Reply {
    Ok(Json(json!({"messages": client.messages(query.agent.as_deref(), page_size(query.limit)?).await?})))
}

async fn memories(Connected(client): Connected, Path(agent): Path<String>) -> Reply {
    let unknown = |error: Error| Problem::from(error).with_status(StatusCode::NOT_FOUND);
    client.project.system.agent(&agent).map_err(unknown)?;
    Ok(Json(json!({"agent": agent, "memories": client.memories(&agent).await?})))
}
