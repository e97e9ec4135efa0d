//! Checks a handoff in which one step's output becomes another's input unchanged.

use super::Finding;
use super::composed::{ComposedSchema, top_level_fields};
use super::fit::check_fit;
use super::producer::Producer;
use crate::protocol::Payload;
use crate::spec::System;

/// A handoff in which the producer's output becomes the consumer's input unchanged.
pub(crate) struct DirectHandoff<'a> {
    pub place: String,
    pub producer: Producer<'a>,
    pub consumer: &'a str,
    /// Why the consuming step may get null and still run, such as "`draft` is skipped or fails".
    pub(super) null_whenever: Option<String>,
}

pub(super) fn check_direct(system: &System, handoff: &DirectHandoff<'_>) -> Vec<Finding> {
    let DirectHandoff { place, producer, consumer, null_whenever } = handoff;
    let produced = producer.contract(system);
    let producer = producer.name();
    let accepted = &system.interfaces[*consumer].accepts;
    let mut findings = Vec::new();
    if let Some(cause) = null_whenever
        && accepted.identify(&Payload::default(), |_| false).is_err()
    {
        let message = format!("`{consumer}` gets null, which it does not accept, whenever {cause}");
        findings.push(Finding::warning(place, message, "give this step a `when`, or an `input` that covers that case"));
    }
    let Some(produced) = produced else {
        if accepted.majors().next().is_some() {
            let message = format!("`{producer}` has no contract, so this handoff is checked only when it happens");
            findings.push(Finding::warning(place, message, format!("give `{producer}` a `produces`")));
        }
        return findings;
    };
    let readers: Vec<_> = match accepted.major_of(&produced.id) {
        Some(same) if same.id >= produced.id => return findings,
        Some(older) => vec![older],
        None if accepted.knows(&produced.id.name) => {
            let (name, major) = (&produced.id.name, produced.id.version.major);
            let message = format!("`{producer}` produces {}, which `{consumer}` does not accept", produced.id);
            let remedy = format!("add \"{name}@{major}\" to the `accepts` of `{consumer}`");
            return vec![Finding::error(place, message, remedy)];
        }
        None => accepted.majors().collect(),
    };
    let mut schema = ComposedSchema::default();
    let root = schema.part(produced, "");
    let what = format!("{} from `{producer}` does not fit `{consumer}`", produced.id);
    findings.extend(check_fit(place, &what, &readers, &schema, &root));
    // If the two contracts have different names for a field and the consumer's is optional, every payload is valid, but
    // the value never arrives. So warn when each side has a field that the other lacks.
    if let [reader] = &readers[..]
        && let Some(sent) = top_level_fields(produced)
        && let Some(read) = top_level_fields(reader)
        && let Some(missing) = read.iter().find(|name| !sent.contains(name))
        && let Some(unread) = sent.iter().find(|name| !read.contains(name))
        && findings.is_empty()
        && reader.id.name != produced.id.name
    {
        let message = format!("`{consumer}` reads `{missing}`, which `{producer}` never sends, and ignores `{unread}`");
        findings.push(Finding::warning(place, message, "if they are the same field, map it with `input`"));
    }
    findings
}
