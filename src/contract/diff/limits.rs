//! Compares bounds, lengths, patterns and formats.

use serde_json::Value;

use super::Verdict;
use super::finding::{Finding, Place, Topic, doubt};
use crate::contract::schema::words::{self, count};
use crate::contract::schema::{Bound, End, Kinds, Shape, is_multiple};
use crate::text::clip;

type Span = (u64, Option<u64>);

pub(super) fn spans(writer: Span, reader: Span, noun: &str, at: &Place) -> Vec<Finding> {
    let mut found = Vec::new();
    if writer.0 < reader.0 {
        let say = |min| format!("at least {}", count(min, noun));
        found.push(at.finding(Topic::Bound, Verdict::Breaks, say(writer.0), say(reader.0)));
    }
    if reader.1.is_some_and(|limit| writer.1.is_none_or(|max| max > limit)) {
        let say = |max: Option<u64>| {
            max.map_or(format!("any number of {noun}s"), |max| format!("at most {}", count(max, noun)))
        };
        found.push(at.finding(Topic::Bound, Verdict::Breaks, say(writer.1), say(reader.1)));
    }
    found
}

/// The lengths that an array may have, counting a tuple that allows nothing after its last position.
pub(super) fn item_span(shape: &Shape<'_>) -> Span {
    let (min, max) = shape.span("minItems", "maxItems");
    let end = (0..=shape.prefix_len()).find(|position| Shape::is_never(&shape.item(*position)));
    (min, max.into_iter().chain(end.map(|end| end as u64)).min())
}

pub(super) fn arrays(writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
    let mut found = spans(item_span(writer), item_span(reader), "item", at);
    if reader.unique_items() && !writer.unique_items() && item_span(writer).1.is_none_or(|max| max > 1) {
        found.push(at.finding(Topic::Bound, Verdict::Breaks, "duplicate items", "unique items"));
    }
    found
}

pub(super) fn strings(writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
    let length = |shape: &Shape<'_>| shape.span("minLength", "maxLength");
    let mut found = spans(length(writer), length(reader), "character", at);
    // A pattern or a format may imply a length, a pattern or a format, and there is no telling which.
    let free = writer.patterns().is_empty() && writer.formats().is_empty();
    if !free && length(writer) == (0, None) {
        doubt(&mut found);
    }
    if reader.formats().iter().any(|format| !writer.formats().contains(format)) {
        let say = |shape: &Shape<'_>| match shape.formats()[..] {
            [] => "a string in any format".to_owned(),
            ref formats => format!("the format {}", formats.join(" and ")),
        };
        let verdict = if free { Verdict::Breaks } else { Verdict::Undecided };
        found.push(at.finding(Topic::Format, verdict, say(writer), say(reader)));
    }
    if reader.patterns().iter().any(|pattern| !writer.patterns().contains(pattern)) {
        let say = |shape: &Shape<'_>| match shape.patterns()[..] {
            [] => "a string with no pattern".to_owned(),
            ref patterns => format!("the pattern /{}/", clip(&patterns.join("/ and /"), 120)),
        };
        // A pattern may match everything, so it takes an example to be sure.
        let examples =
            ["a", "0", " ", "!"].map(|text| Value::from(text.repeat(length(writer).0.clamp(1, 1000) as usize)));
        let shown = free && examples.iter().any(|example| !writer.refuses(example) && reader.refuses(example));
        found.push(at.finding(
            Topic::Pattern,
            if shown { Verdict::Breaks } else { Verdict::Undecided },
            say(writer),
            say(reader),
        ));
    }
    found
}

pub(super) fn numbers(writer: &Shape<'_>, reader: &Shape<'_>, kind: Kinds, at: &Place) -> Vec<Finding> {
    let mut found = Vec::new();
    for (end, unbounded) in [(End::Lower, "numbers with no minimum"), (End::Upper, "numbers with no maximum")] {
        let Some(limit) = reader.bound(end) else { continue };
        let reach =
            writer.bound(end).map(|bound| if kind == Kinds::INTEGER { Bound::for_integers(bound) } else { bound });
        if !reach.is_some_and(|reach| reach.implies(&limit)) {
            let sent = writer.bound(end).map_or(unbounded.to_owned(), |bound| words::bound(&bound));
            found.push(at.finding(Topic::Bound, Verdict::Breaks, sent, words::bound(&limit)));
        }
    }
    let one = Value::from(1);
    let steps: Vec<_> = writer.keyword("multipleOf").chain((kind == Kinds::INTEGER).then_some(&one)).collect();
    for needed in reader.keyword("multipleOf") {
        if steps.iter().any(|step| is_multiple(step, needed)) {
            continue;
        }
        // The whole multiples of a fraction may be multiples of more: those of 1.5 are multiples of 3.
        let exact = steps.is_empty() || (needed.is_u64() && steps.iter().all(|step| step.is_u64()));
        let say = |shape: &Shape<'_>| match shape.keyword("multipleOf").next() {
            Some(step) => format!("multiples of {step}"),
            None => "numbers with no step".to_owned(),
        };
        found.push(at.finding(
            Topic::Bound,
            if exact { Verdict::Breaks } else { Verdict::Undecided },
            say(writer),
            say(reader),
        ));
    }
    found
}
