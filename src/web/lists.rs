//! The handlers that only list: agents, targets, dead letters, messages and memories.

use axum::http::StatusCode;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::error::{ApiError, ApiResult};
use super::extract::{Connected, Path, Query, page_size};
use super::json::Json;
use crate::bus::DeadLetter;
use crate::bus::Descriptions;
use crate::client::MessageReport;
use crate::client::fleet::AgentView;
use crate::contract::Contract;
use crate::error::Error;
use crate::mail::Memory;
use crate::spec::System;

#[derive(Serialize, JsonSchema)]
pub(super) struct Agents {
    agents: Vec<AgentView>,
}

pub(super) async fn agents(Connected(client): Connected) -> ApiResult<Json<Agents>> {
    Ok(Json(Agents { agents: client.agents().await? }))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Targets {
    system: String,
    targets: Vec<Target>,
}

/// Something that can be run.
#[derive(Serialize, JsonSchema)]
struct Target {
    name: String,
    kind: TargetKind,
    description: String,
    accepts: Vec<ContractView>,
    produces: Option<ContractView>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TargetKind {
    Workflow,
    Team,
    Agent,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Contract")]
struct ContractView {
    contract: String,
    schema: Value,
}

impl Target {
    fn new(system: &System, name: &str, kind: TargetKind, descriptions: &Descriptions) -> Self {
        let interface = &system.interfaces[name];
        Self {
            name: name.to_owned(),
            kind,
            description: descriptions.get(name).cloned().unwrap_or_default(),
            accepts: interface.accepts.majors().map(|contract| ContractView::new(contract)).collect(),
            produces: interface.produces.as_deref().map(ContractView::new),
        }
    }
}

impl ContractView {
    fn new(contract: &Contract) -> Self {
        Self { contract: contract.id.to_string(), schema: contract.schema.json().clone() }
    }
}

pub(super) async fn targets(Connected(client): Connected) -> ApiResult<Json<Targets>> {
    let system = &client.project.system;
    let descriptions = &client.bus.presence().descriptions(system).await?;
    let workflows = system.workflows.keys().map(|name| Target::new(system, name, TargetKind::Workflow, descriptions));
    let teams = system.teams.keys().map(|name| Target::new(system, name, TargetKind::Team, descriptions));
    let agents = system.agents.keys().map(|name| Target::new(system, name, TargetKind::Agent, descriptions));
    Ok(Json(Targets { system: system.name.clone(), targets: workflows.chain(teams).chain(agents).collect() }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct DeadLetterFilter {
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct DeadLetters {
    /// The newest ones, oldest first.
    dead_letters: Vec<DeadLetter>,
    total: usize,
}

pub(super) async fn dead_letters(
    Connected(client): Connected,
    Query(filter): Query<DeadLetterFilter>,
) -> ApiResult<Json<DeadLetters>> {
    let limit = page_size(filter.limit)?;
    let mut all = client.dead_letters().await?;
    let total = all.len();
    Ok(Json(DeadLetters { dead_letters: all.split_off(total.saturating_sub(limit)), total }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct MessageFilter {
    agent: Option<String>,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Messages {
    messages: Vec<MessageReport>,
}

pub(super) async fn messages(
    Connected(client): Connected,
    Query(filter): Query<MessageFilter>,
) -> ApiResult<Json<Messages>> {
    let messages = client.messages(filter.agent.as_deref(), page_size(filter.limit)?).await?;
    Ok(Json(Messages { messages }))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Memories {
    agent: String,
    memories: Vec<Memory>,
}

pub(super) async fn memories(Connected(client): Connected, Path(agent): Path<String>) -> ApiResult<Json<Memories>> {
    let not_found = |error: Error| ApiError::from(error).with_status(StatusCode::NOT_FOUND);
    client.project.system.agent(&agent).map_err(not_found)?;
    let memories = client.memories(&agent).await?;
    Ok(Json(Memories { agent, memories }))
}
