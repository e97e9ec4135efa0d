//! Compares bounds, lengths, patterns and formats.

use serde_json::Value;

use super::Verdict;
use super::finding::{Finding, Place, Topic, mark_undecided};
use crate::contract::schema::words::{self, count};
use crate::contract::schema::{Bound, End, Kinds, Shape, SizeRange, is_multiple};
use crate::text::clip;

pub(super) fn sizes(writer: SizeRange, reader: SizeRange, noun: &str, at: &Place) -> Vec<Finding> {
    let mut found = Vec::new();
    if writer.min < reader.min {
        let describe_side = |min| format!("at least {}", count(min, noun));
        found.push(at.finding(Topic::Bound, Verdict::Breaks, describe_side(writer.min), describe_side(reader.min)));
    }
    if reader.max.is_some_and(|limit| writer.max.is_none_or(|max| max > limit)) {
        let describe_side = |max: Option<u64>| {
            max.map_or(format!("any number of {noun}s"), |max| format!("at most {}", count(max, noun)))
        };
        found.push(at.finding(Topic::Bound, Verdict::Breaks, describe_side(writer.max), describe_side(reader.max)));
    }
    found
}

/// The lengths that an array may have, counting a tuple that allows nothing after its last position.
pub(super) fn item_count_range(shape: &Shape<'_>) -> SizeRange {
    let SizeRange { min, max } = shape.size_range("minItems", "maxItems");
    let end = (0..=shape.prefix_len()).find(|position| Shape::is_never(&shape.item(*position)));
    SizeRange { min, max: max.into_iter().chain(end.map(|end| end as u64)).min() }
}

pub(super) fn arrays(writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
    let mut found = sizes(item_count_range(writer), item_count_range(reader), "item", at);
    if reader.unique_items() && !writer.unique_items() && item_count_range(writer).max.is_none_or(|max| max > 1) {
        found.push(at.finding(Topic::Bound, Verdict::Breaks, "duplicate items", "unique items"));
    }
    found
}

pub(super) fn strings(writer: &Shape<'_>, reader: &Shape<'_>, at: &Place) -> Vec<Finding> {
    let length = |shape: &Shape<'_>| shape.size_range("minLength", "maxLength");
    let mut found = sizes(length(writer), length(reader), "character", at);
    // The writer's pattern or format may imply what the reader asks for, and that cannot be decided.
    let is_plain_text = writer.patterns().is_empty() && writer.formats().is_empty();
    if !is_plain_text && length(writer) == SizeRange::ANY {
        mark_undecided(&mut found);
    }
    if reader.formats().iter().any(|format| !writer.formats().contains(format)) {
        let describe_side = |shape: &Shape<'_>| match shape.formats()[..] {
            [] => "a string in any format".to_owned(),
            ref formats => format!("the format {}", formats.join(" and ")),
        };
        let verdict = if is_plain_text { Verdict::Breaks } else { Verdict::Undecided };
        found.push(at.finding(Topic::Format, verdict, describe_side(writer), describe_side(reader)));
    }
    if reader.patterns().iter().any(|pattern| !writer.patterns().contains(pattern)) {
        let describe_side = |shape: &Shape<'_>| match shape.patterns()[..] {
            [] => "a string with no pattern".to_owned(),
            ref patterns => format!("the pattern /{}/", clip(&patterns.join("/ and /"), 120)),
        };
        // A pattern may match every string, so the verdict is `Breaks` only if an example passes the writer and fails
        // the reader.
        let examples =
            ["a", "0", " ", "!"].map(|text| Value::from(text.repeat(length(writer).min.clamp(1, 1000) as usize)));
        let has_failing_example =
            is_plain_text && examples.iter().any(|example| !writer.refuses(example) && reader.refuses(example));
        let verdict = if has_failing_example { Verdict::Breaks } else { Verdict::Undecided };
        found.push(at.finding(Topic::Pattern, verdict, describe_side(writer), describe_side(reader)));
    }
    found
}

pub(super) fn numbers(writer: &Shape<'_>, reader: &Shape<'_>, kind: Kinds, at: &Place) -> Vec<Finding> {
    let mut found = Vec::new();
    for (end, unbounded) in [(End::Lower, "numbers with no minimum"), (End::Upper, "numbers with no maximum")] {
        let Some(limit) = reader.bound(end) else { continue };
        let sent_bound =
            writer.bound(end).map(|bound| if kind == Kinds::INTEGER { Bound::for_integers(bound) } else { bound });
        if !sent_bound.is_some_and(|sent_bound| sent_bound.implies(&limit)) {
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
        // A fractional step leaves the verdict open. For example, the integers that are multiples of 1.5 are all
        // multiples of 3.
        let is_certain = steps.is_empty() || (needed.is_u64() && steps.iter().all(|step| step.is_u64()));
        let describe_side = |shape: &Shape<'_>| match shape.keyword("multipleOf").next() {
            Some(step) => format!("multiples of {step}"),
            None => "numbers with no step".to_owned(),
        };
        let verdict = if is_certain { Verdict::Breaks } else { Verdict::Undecided };
        found.push(at.finding(Topic::Bound, verdict, describe_side(writer), describe_side(reader)));
    }
    found
}
