//! The attributes that describe this process on all of its spans.

use opentelemetry::KeyValue;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::resource::TelemetryResourceDetector;
use percent_encoding::percent_decode_str;

use crate::telemetry::variables::{Variable, Warnings};

/// `OTEL_RESOURCE_ATTRIBUTES` overrides Muster's own names, and `OTEL_SERVICE_NAME` overrides both.
pub(super) fn from_env(system: &str, service: &str, warnings: &mut Warnings) -> Resource {
    let mut resource = Resource::builder_empty()
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_service_name(service.to_owned())
        .with_attribute(KeyValue::new("service.namespace", system.to_owned()));
    // The SDK's own reader of this variable does not decode percent signs.
    if let Some(attributes) = Variable::read("OTEL_RESOURCE_ATTRIBUTES") {
        let decode = |text: &str| percent_decode_str(text.trim()).decode_utf8_lossy().into_owned();
        for (index, item) in attributes.items().enumerate() {
            match item.split_once('=').filter(|(key, _)| !key.is_empty()) {
                Some((key, value)) => resource = resource.with_attribute(KeyValue::new(decode(key), decode(value))),
                None => {
                    let remedy = "write KEY=VALUE, and a comma in a value as %2C";
                    warnings.add(&attributes, &format!("item {} is ignored", index + 1), remedy);
                }
            }
        }
    }
    if let Some(name) = Variable::read("OTEL_SERVICE_NAME") {
        resource = resource.with_service_name(name.value);
    }
    resource.build()
}
