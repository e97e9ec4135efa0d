//! The OpenAPI document. Its operations are written in `openapi.json`, and its schemas are generated from the types
//! that the handlers read and write. Generated clients use the schemas' names, so a renamed type keeps its old name
//! with `#[schemars(rename)]`.

use schemars::Schema;
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use serde_json::{Map, Value};

use super::error::ErrorBody;
use super::json::Json;
use super::{bulk, events, forget, lists, replays, runs, schedules, signals, waits};
use crate::client::listing::RunPage;
use crate::client::outline::OpenWaits;
use crate::client::overview::activity::Activity;
use crate::client::overview::queues::KeyQueues;
use crate::client::replay::CaseDetail;
use crate::client::{Forgotten, LogPage};
use crate::run::TaskReport;
use crate::run::conversation::exchange::RunExchange;
use crate::run::conversation::view::ConversationPage;
use crate::run::view::outline::detail::Detail;
use crate::run::view::outline::items::ItemPage;
use crate::run::view::outline::timeline::TimelinePage;
use crate::run::view::outline::{DecisionPage, Outline};

pub(super) async fn document() -> Json<Value> {
    let mut document: Value = serde_json::from_str(include_str!("openapi.json")).expect("the embedded file is JSON");
    let mut schemas = request_schemas();
    schemas.extend(response_schemas());
    document["components"]["schemas"] = schemas.into();
    Json(document)
}

fn request_schemas() -> Map<String, Value> {
    let mut generator = settings().for_deserialize().into_generator();
    generator.subschema_for::<runs::Submission>();
    generator.subschema_for::<runs::Cancellation>();
    generator.subschema_for::<runs::RetryBody>();
    generator.subschema_for::<bulk::BulkCancel>();
    generator.subschema_for::<bulk::BulkRetry>();
    generator.subschema_for::<waits::Approval>();
    generator.subschema_for::<waits::Rejection>();
    generator.subschema_for::<waits::AnswerBody>();
    generator.subschema_for::<waits::Resolution>();
    generator.subschema_for::<signals::Signal>();
    generator.subschema_for::<forget::ForgetRequest>();
    generator.take_definitions(true)
}

fn response_schemas() -> Map<String, Value> {
    // The types have defaults so that old stored records can be read. Those say nothing about a response, so they are
    // removed.
    let remove_default = RecursiveTransform(|schema: &mut Schema| drop(schema.remove("default")));
    let mut generator = settings().for_serialize().with_transform(remove_default).into_generator();
    generator.subschema_for::<ErrorBody>();
    generator.subschema_for::<RunPage>();
    generator.subschema_for::<bulk::BulkResults>();
    generator.subschema_for::<runs::ReportBody>();
    generator.subschema_for::<TaskReport>();
    generator.subschema_for::<LogPage>();
    generator.subschema_for::<events::EventData<()>>();
    generator.subschema_for::<waits::Waits>();
    generator.subschema_for::<schedules::Schedules>();
    generator.subschema_for::<lists::Agents>();
    generator.subschema_for::<lists::Targets>();
    generator.subschema_for::<lists::DeadLetters>();
    generator.subschema_for::<lists::Messages>();
    generator.subschema_for::<lists::Memories>();
    generator.subschema_for::<Forgotten>();
    generator.subschema_for::<replays::Replays>();
    generator.subschema_for::<replays::ReplayCases>();
    generator.subschema_for::<CaseDetail>();
    generator.subschema_for::<Outline>();
    generator.subschema_for::<OpenWaits>();
    generator.subschema_for::<ItemPage>();
    generator.subschema_for::<TimelinePage>();
    generator.subschema_for::<DecisionPage>();
    generator.subschema_for::<Detail>();
    generator.subschema_for::<ConversationPage>();
    generator.subschema_for::<RunExchange>();
    generator.subschema_for::<Activity>();
    generator.subschema_for::<KeyQueues>();
    generator.take_definitions(true)
}

fn settings() -> SchemaSettings {
    SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into())
        .with_transform(RecursiveTransform(use_plain_enum))
}

/// Turns a `oneOf` of constants into an `enum`, which client generators handle much better. Schemars makes such a
/// `oneOf` for an enum with documented variants.
fn use_plain_enum(schema: &mut Schema) {
    let Some(variants) = schema.get("oneOf").and_then(Value::as_array) else { return };
    let names: Option<Vec<Value>> = variants.iter().map(|variant| variant.get("const").cloned()).collect();
    let Some(names) = names else { return };
    schema.remove("oneOf");
    schema.insert("type".to_owned(), "string".into());
    schema.insert("enum".to_owned(), names.into());
}
