//! The checked definitions of a system: what a manifest means. This module does no I/O.
//!
//! [`crate::manifest`] reads the TOML, fills in the defaults and builds a [`System`]. [`System::check`] then applies
//! the rules of each file here, and reports a broken one as a [`DefinitionError`] with the path of the key. Code above
//! this module relies on those rules, and does not check them again.
//!
//! - `system` has the whole system, and the checks that span several tables.
//! - `agent`, `workflow`, `team`, `model`, `model_agent`, `mcp`, `approval`, `per_key`, `messages`, `limits` and
//!   `stream_sizes` each define one part of it.
//! - `schedule` defines a schedule, and `timing` works out its times.
//! - `graph` orders the steps of a workflow, and `workflow_check` and `step_kind_check` check them.
//! - `plan` is the copy of the definitions that a run stores when it starts. `version` computes the digests by which a
//!   retry sees that a definition has changed.
//! - `template` evaluates templates and conditions, and `audit` has the deeper checks of `muster check`.
//! - `error`, `names` and `units` have the small types and rules that the others share.
//!
//! # Adding a key or a kind of step
//!
//! There is one type for all steps, and a step's keys decide what it does. So a new kind of step is a new key.
//!
//! 1. Add an optional field to [`Step`] in `workflow`. The manifest is read straight into that type. Skip the field
//!    when it is not set, because steps are stored in run logs and go into digests.
//! 2. Add its rules to `workflow_check`, and say in `step_kind_check` which kinds of step take it. If it holds a
//!    template, also have `audit::handoff` check the fields that it reads. If it calls an agent, add that agent to
//!    `Step::callees`.
//! 3. Implement it, as the opening comment of [`crate::run`] describes.
//!
//! # Adding a kind of agent
//!
//! 1. Add a variant to [`Kind`] in `agent`, and say in `version` which of its settings go into its digest.
//! 2. Add its keys to `manifest/agents.rs`, and to `manifest/variables.rs` if they may hold `${VAR}`.
//! 3. Implement it in `crate::agent::kinds`. The compiler points out the other matches on [`Kind`].

mod agent;
mod approval;
#[cfg(feature = "cli")]
pub(crate) mod audit;
mod error;
mod graph;
mod limits;
mod mcp;
mod messages;
mod model;
mod model_agent;
mod names;
mod per_key;
mod plan;
#[cfg(feature = "cli")]
mod schedule;
mod step_kind_check;
mod stream_sizes;
mod system;
mod team;
pub(crate) mod template;
#[cfg(feature = "cli")]
mod timing;
mod units;
mod version;
mod workflow;
mod workflow_check;

pub(crate) use agent::{Agent, Kind};
pub(crate) use approval::{ApprovalRules, Hold};
pub(crate) use error::DefinitionError;
pub(crate) use graph::Graph;
pub(crate) use limits::Limits;
pub(crate) use mcp::McpServer;
pub(crate) use messages::{MessageLimits, MessagePolicy, MessageRefusal};
pub(crate) use model::{Api, Model, Provider, check_effort};
pub(crate) use model_agent::{MARK_MEMORY, ModelAgentSpec, REMEMBER, TALK, UPDATE_STATE};
pub(crate) use names::{check_name, check_variable};
pub(crate) use per_key::{Key, KeySource, PerKey, WhenFull};
pub(crate) use plan::{AttemptPolicy, Plan};
#[cfg(feature = "cli")]
pub use schedule::Overlap;
#[cfg(feature = "cli")]
pub(crate) use schedule::{SCHEDULE_LABEL, Schedule};
pub(crate) use stream_sizes::StreamSizes;
pub(crate) use system::{Interface, Notify, System, resolve_contract};
pub(crate) use team::{ASK, Mode, SET_CONTEXT, Team};
#[cfg(feature = "cli")]
pub(crate) use timing::{Times, Timing};
pub(crate) use units::{HumanDuration, Size};
pub(crate) use version::check_version;
pub(crate) use workflow::{Approve, Exhausted, OnError, Step, Workflow};
