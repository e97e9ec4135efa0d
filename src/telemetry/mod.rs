//! Logs, metrics and OpenTelemetry traces.
//!
//! A process starts with [`Telemetry`] in `setup`, which installs the log format of `logs` and the `export` of traces.
//! `settings` reads the environment, and `variables` the kinds of value that OpenTelemetry defines. `sampler` decides
//! which traces are exported.
//!
//! - To add a metric, give it a field in `metrics::Metrics` and register it in `metrics::render`.
//! - To add a span, call [`Span::emit`] where the work ends. `attributes` builds the attributes that several kinds of
//!   span share.

mod attributes;
mod export;
mod logs;
pub(crate) mod metrics;
mod sampler;
mod settings;
mod setup;
mod span;
mod variables;

pub(crate) use attributes::{MAX_CONTENT_CHARS, captures_content, content, messaging, tokens};
pub(crate) use metrics::METRICS;
pub(crate) use settings::trace_link;
pub(crate) use setup::{Telemetry, export_lag};
pub(crate) use span::{Span, TraceParent};
