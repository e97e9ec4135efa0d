//! Compares objects: declared fields, undeclared fields, and their names and number.

use serde_json::Value;

use super::finding::{Finding, Owner, Place, Topic, mark_undecided, worst};
use super::relate::{is_any, same};
use super::walk::Walk;
use super::{Verdict, limits};
use crate::contract::schema::words::{self, brief, describe};
use crate::contract::schema::{Kinds, Node, Shape, SizeRange};

impl Walk {
    pub(super) fn objects(&mut self, writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
        let (sent, taken) = (writer.names(), reader.names());
        let (always_sent, required_by_reader) = (writer.required(), reader.required());
        let mut found = Vec::new();
        for name in sent.union(&taken).copied() {
            let here = at.field(name);
            if !sent.contains(name) || !taken.contains(name) {
                let owner = if sent.contains(name) { Owner::Writer } else { Owner::Reader };
                found.push(self.one_sided_field(writer, reader, name, owner, &here));
                continue;
            }
            if required_by_reader.contains(name) && !always_sent.contains(name) {
                found.push(here.finding(Topic::Required, Verdict::Breaks, "optional", "required"));
            }
            let [writer_default, reader_default] =
                [writer, reader].map(|shape| shape.field_annotation(name, "default"));
            if writer_default != reader_default {
                let describe_side = |default: Option<&Value>| default.map_or("none".to_owned(), brief);
                found.push(here.finding(
                    Topic::Default,
                    Verdict::Safe,
                    describe_side(writer_default),
                    describe_side(reader_default),
                ));
            }
            found.extend(self.compare(&writer.field(name), &reader.field(name), &here));
        }
        if !writer.is_closed() {
            for part in &reader.parts {
                found.extend(self.undeclared_fields(writer, *part, at));
            }
        }
        found.extend(reader.children("propertyNames").into_iter().filter_map(|rule| field_names(writer, rule, at)));
        let SizeRange { min, max } = writer.size_range("minProperties", "maxProperties");
        let max = max.into_iter().chain(writer.is_closed().then_some(sent.len() as u64)).min();
        let sent_sizes = SizeRange { min: min.max(always_sent.len() as u64), max };
        found.extend(limits::sizes(sent_sizes, reader.size_range("minProperties", "maxProperties"), "field", at));
        found
    }

    /// Compares a field that only one side declares.
    fn one_sided_field(
        &mut self,
        writer: &Shape<'_>,
        reader: &Shape<'_>,
        name: &str,
        owner: Owner,
        at: &Place,
    ) -> Finding {
        let (sent, taken) = (writer.field(name), reader.field(name));
        let declaring = if owner == Owner::Writer { writer } else { reader };
        let required = declaring.required().contains(name);
        let verdict = match owner {
            Owner::Reader if required => Verdict::Breaks,
            Owner::Reader if is_any(&sent) && !is_any(&taken) => Verdict::SafeIfDeclared,
            _ => worst(&self.compare(&sent, &taken, at)),
        };
        let deprecated = declaring.field_annotation(name, "deprecated").is_some_and(|flag| *flag == true);
        let topic = Topic::Field { owner, required, deprecated };
        match owner {
            Owner::Writer => at.finding(topic, verdict, describe(&sent), ""),
            Owner::Reader => at.finding(topic, verdict, "", describe(&taken)),
        }
    }

    /// Compares the fields that neither side declares, for one part of the reader.
    fn undeclared_fields(&mut self, writer: &Shape<'_>, part: Node<'_>, at: &Place) -> Vec<Finding> {
        let here = at.suffixed(".*");
        let has = |node: Node<'_>, pattern: &str| node.entries("patternProperties").any(|(other, _)| other == pattern);
        let patterned = || writer.parts.iter().flat_map(|part| part.entries("patternProperties"));
        let rest = writer.children("additionalProperties");
        let mut found = Vec::new();
        for (pattern, taken) in part.entries("patternProperties") {
            let mut sent: Vec<_> = patterned().filter(|(other, _)| *other == pattern).map(|(_, node)| node).collect();
            let writer_lacks_pattern = sent.is_empty();
            if !writer.has_patterned_fields() {
                sent.clone_from(&rest);
            }
            let mut more = self.compare(&sent, &[taken], &here);
            if writer_lacks_pattern {
                mark_undecided(&mut more);
            }
            found.extend(more);
        }
        let Some(taken) = part.child("additionalProperties").filter(|taken| !is_any(&[*taken])) else { return found };
        for (_, sent) in patterned().filter(|(pattern, _)| !has(part, pattern)) {
            let mut more = self.compare(&[sent], &[taken], &here);
            if part.get("patternProperties").is_some() {
                mark_undecided(&mut more);
            }
            found.extend(more);
        }
        if Shape::is_never(&rest) {
            return found;
        }
        if is_any(&rest) || Shape::is_never(&[taken]) {
            let describe_side = |nodes: &[Node<'_>]| {
                if Shape::is_never(nodes) {
                    "no undeclared fields".to_owned()
                } else {
                    format!("undeclared fields holding {}", describe(nodes))
                }
            };
            let verdict = if writer.is_map() { Verdict::Breaks } else { Verdict::SafeIfDeclared };
            found.push(at.finding(Topic::Openness, verdict, describe_side(&rest), describe_side(&[taken])));
        } else {
            found.extend(self.compare(&rest, &[taken], &here));
        }
        found
    }
}

/// Compares the writer's field names with one `propertyNames` rule of the reader.
fn field_names(writer: &Shape<'_>, rule: Node<'_>, at: &Place) -> Option<Finding> {
    let own = writer.children("propertyNames");
    // Zod gives every record `{"type": "string"}` here, which says nothing.
    let allows_any_name =
        is_any(&[rule]) || rule.json().as_object().is_some_and(|map| map.len() == 1 && rule.json()["type"] == "string");
    if allows_any_name || own.iter().any(|own| same(*own, rule)) {
        return None;
    }
    // The names that the writer can send, if they can be listed.
    let possible: Option<Vec<Value>> = if writer.is_closed() {
        Some(writer.names().into_iter().map(Value::from).collect())
    } else {
        Shape::listed(&own).map(|names| names.into_iter().filter(|name| name.is_string()).cloned().collect())
    };
    let verdict = match possible {
        Some(names) if names.iter().all(|name| rule.accepts(name)) => return None,
        Some(_) => Verdict::Breaks,
        None => Verdict::Undecided,
    };
    let describe_side = |nodes: &[Node<'_>]| {
        let shapes = Shape::all(nodes).unwrap_or_default();
        format!("fields named by {}", words::shapes(&shapes, Kinds::STRING))
    };
    Some(at.finding(Topic::Rule, verdict, describe_side(&own), describe_side(&[rule])))
}
