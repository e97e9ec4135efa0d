//! Log lines on standard error. They are text, or one flat JSON object each with `MUSTER_LOG_FORMAT=json`.

use std::io::IsTerminal;

use serde_json::{Map, Value};
use tracing::{Event, Subscriber};
use tracing_subscriber::field::RecordFields;
use tracing_subscriber::fmt::format::{JsonFields, Writer};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields, FormattedFields};
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Layer, Registry};

use super::settings::var;
use crate::protocol::Timestamp;

/// Builds the layer that writes the logs. `level` applies unless `RUST_LOG` is set.
pub(super) fn layer(level: &str, service: &str) -> Box<dyn Layer<Registry> + Send + Sync> {
    // `rmcp` logs a server's errors with any secret that they echo. Muster reports the same errors without.
    // The connector logs each failed try to reconnect, where Muster logs each new reason.
    let libraries = "async_nats=error,async_nats::connector=off,rmcp=off,opentelemetry=off,opentelemetry_sdk=off";
    let default = || EnvFilter::new(format!("{level},{libraries}"));
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| default());
    let lines = fmt::layer().with_writer(std::io::stderr);
    if var("MUSTER_LOG_FORMAT").is_some_and(|format| format.eq_ignore_ascii_case("json")) {
        let format = FlatJson { service: service.to_owned() };
        lines.fmt_fields(JsonFields::new()).event_format(format).with_filter(filter).boxed()
    } else {
        lines.with_ansi(std::io::stderr().is_terminal()).with_target(false).with_filter(filter).boxed()
    }
}

/// Writes the fields of an event and of its spans into one object. Log stores look for `trace_id` at the top level,
/// and the usual JSON format would nest it in a list of spans.
struct FlatJson {
    service: String,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut out: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        let parse = |json: &str| serde_json::from_str::<Map<String, Value>>(json).unwrap_or_default();
        let head = [
            ("timestamp", Timestamp::now().to_string()),
            ("level", event.metadata().level().to_string()),
            ("service", self.service.clone()),
        ];
        let mut line: Map<String, Value> =
            head.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            if let Some(fields) = span.extensions().get::<FormattedFields<JsonFields>>() {
                line.extend(parse(fields));
            }
        }
        line.extend(parse(&json_of(event)?));
        writeln!(out, "{}", Value::Object(line))
    }
}

fn json_of(fields: impl RecordFields) -> Result<String, std::fmt::Error> {
    let mut json = String::new();
    JsonFields::new().format_fields(Writer::new(&mut json), fields)?;
    Ok(json)
}
