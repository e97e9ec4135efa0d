//! Pairs the findings of the two directions, and puts them into words.

use indexmap::IndexMap;
use serde::Serialize;

use super::Verdict;
use super::finding::{Finding, Owner, Place, Topic};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Change {
    /// `$.claims[].line` is in every item, `$.pair[0]` in a tuple, `$.scores.*` in every entry of a map.
    pub(crate) path: String,
    pub(crate) kind: ChangeKind,
    pub(crate) text: String,
    pub(crate) new_reads_old: Verdict,
    pub(crate) old_reads_new: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ChangeKind {
    RequiredFieldAdded,
    OptionalFieldAdded,
    FieldRemoved,
    FieldMadeRequired,
    FieldMadeOptional,
    TypeNarrowed,
    TypeWidened,
    TypeChanged,
    EnumNarrowed,
    EnumWidened,
    EnumChanged,
    BoundNarrowed,
    BoundWidened,
    BoundChanged,
    VariantAdded,
    VariantRemoved,
    ObjectClosed,
    ObjectOpened,
    PatternChanged,
    FormatChanged,
    DefaultChanged,
    RuleChanged,
}

/// What identifies a difference in both directions. Its topic is stated as if the old schema were the writer.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Difference {
    place: Place,
    topic: Topic,
    old: String,
    new: String,
}

/// One difference, with what each direction found about it.
pub(super) struct Pair {
    difference: Difference,
    /// What happens when a new reader gets an old payload.
    forward: Option<Finding>,
    /// What happens when an old reader gets a new payload.
    backward: Option<Finding>,
}

/// Groups the findings by difference, and keeps the worst one of each direction.
pub(super) fn pair(forward: Vec<Finding>, backward: Vec<Finding>) -> Vec<Pair> {
    let mut pairs = IndexMap::new();
    let forward = forward.into_iter().map(|finding| (finding, true));
    let backward = backward.into_iter().map(|finding| (finding, false));
    for (finding, is_forward) in forward.chain(backward) {
        let Finding { place, mut topic, writer: mut old, reader: mut new, .. } = finding.clone();
        if !is_forward {
            std::mem::swap(&mut old, &mut new);
            if let Topic::Field { owner, .. } = &mut topic {
                *owner = if *owner == Owner::Writer { Owner::Reader } else { Owner::Writer };
            }
        }
        let difference = Difference { place, topic, old, new };
        let pair = pairs.entry(difference.clone()).or_insert(Pair { difference, forward: None, backward: None });
        let kept = if is_forward { &mut pair.forward } else { &mut pair.backward };
        if kept.as_ref().is_none_or(|earlier| earlier.verdict < finding.verdict) {
            *kept = Some(finding);
        }
    }
    pairs.into_values().collect()
}

fn verdict(finding: Option<&Finding>) -> Verdict {
    finding.map_or(Verdict::Safe, |finding| finding.verdict)
}

impl Pair {
    fn kind(&self) -> ChangeKind {
        use ChangeKind::*;
        let by_direction = |narrowed, widened, changed| match (&self.forward, &self.backward) {
            (Some(_), None) => narrowed,
            (None, Some(_)) => widened,
            _ => changed,
        };
        match self.difference.topic {
            Topic::Field { owner: Owner::Writer, .. } => FieldRemoved,
            Topic::Field { required: true, .. } => RequiredFieldAdded,
            Topic::Field { .. } => OptionalFieldAdded,
            Topic::Required => by_direction(FieldMadeRequired, FieldMadeOptional, RuleChanged),
            Topic::Type => by_direction(TypeNarrowed, TypeWidened, TypeChanged),
            Topic::Values => by_direction(EnumNarrowed, EnumWidened, EnumChanged),
            Topic::Bound => by_direction(BoundNarrowed, BoundWidened, BoundChanged),
            Topic::Variant => by_direction(VariantRemoved, VariantAdded, RuleChanged),
            Topic::Openness => by_direction(ObjectClosed, ObjectOpened, RuleChanged),
            Topic::Pattern => PatternChanged,
            Topic::Format => FormatChanged,
            Topic::Default => DefaultChanged,
            Topic::Rule => RuleChanged,
        }
    }

    fn change(&self, mut text: String) -> Change {
        if let Some(variant) = &self.difference.place.variant {
            text = format!("where {variant}: {text}");
        }
        let kind = self.kind();
        // An old reader that looks for a removed field finds nothing, whatever validation says.
        let old_reads_new =
            if kind == ChangeKind::FieldRemoved { Verdict::Breaks } else { verdict(self.backward.as_ref()) };
        Change {
            path: self.difference.place.path.clone(),
            kind,
            text,
            new_reads_old: verdict(self.forward.as_ref()),
            old_reads_new,
        }
    }

    /// The difference in words for two versions of one contract.
    pub(super) fn as_edit(&self) -> Change {
        use ChangeKind::*;
        let Difference { old, new, .. } = &self.difference;
        let mut text = match self.kind() {
            RequiredFieldAdded => format!("new required field ({new})"),
            OptionalFieldAdded if verdict(self.backward.as_ref()) == Verdict::Breaks => {
                format!("new optional field ({new}), which `additionalProperties` of old readers refuses")
            }
            OptionalFieldAdded => format!("new optional field ({new})"),
            FieldRemoved => format!("field removed ({old}); old readers that use it get nothing"),
            VariantAdded => format!("new alternative: {new}"),
            VariantRemoved => format!("alternative removed: {old}"),
            DefaultChanged => format!("the default was {old}, now {new}"),
            _ if old == new => format!("the versions differ in {new}"),
            _ => format!("was {old}, now {new}"),
        };
        for (finding, readers) in [(&self.forward, "new"), (&self.backward, "old")] {
            if let Some(refused) = finding.as_ref().and_then(|finding| finding.refused.as_ref()) {
                text.push_str(&format!("; {readers} readers refuse {refused}"));
            }
        }
        let mut change = self.change(text);
        match change.new_reads_old.max(change.old_reads_new) {
            Verdict::SafeIfDeclared => change.text.push_str("; safe as long as writers send only declared fields"),
            Verdict::Undecided => change.text.push_str("; the effect cannot be decided"),
            Verdict::Safe | Verdict::Breaks => {}
        }
        change
    }

    /// The difference in words for a producer and a consumer, or `None` if the consumer can read the producer's
    /// payloads.
    pub(super) fn as_handoff(&self) -> Option<Change> {
        let finding = self.forward.as_ref().filter(|finding| !finding.verdict.is_compatible())?;
        let Finding { writer, reader, .. } = finding;
        let mut text = match finding.topic {
            Topic::Required => "the reader requires this field, the writer may omit it".to_owned(),
            Topic::Field { owner: Owner::Reader, required: true, .. } => {
                format!("the reader requires this field ({reader}), the writer does not declare it")
            }
            Topic::Field { owner: Owner::Reader, .. } => {
                format!("the reader takes {reader}, the writer's map may hold something else under this name")
            }
            Topic::Field { .. } => format!("the writer may send this field ({writer}), the reader does not allow it"),
            _ if writer == reader && finding.refused.is_none() => format!("the two sides differ in {reader}"),
            Topic::Variant => format!("the writer may send {writer}, the reader has no such alternative"),
            _ => {
                format!("the reader takes {reader}, the writer may send {}", finding.refused.as_ref().unwrap_or(writer))
            }
        };
        if finding.verdict == Verdict::Undecided {
            text.push_str("; whether that always fits cannot be decided");
        }
        Some(self.change(text))
    }

    pub(super) fn warning(&self) -> Option<String> {
        matches!(self.difference.topic, Topic::Field { owner: Owner::Writer, deprecated: false, .. }).then(|| {
            format!(
                "{} was removed without first being deprecated; \
                 release a version that marks it \"deprecated\": true, so that its readers get notice",
                self.difference.place.path
            )
        })
    }
}
