//! From a diff to a version number and an order of deployment.

use semver::Version;
use serde::Serialize;

use super::{Diff, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Bump {
    None,
    Patch,
    Minor,
    Major,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Either,
    Consumers,
    Producers,
    /// Consumers accept both majors first, with a migration between them.
    Migration,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Judgement {
    pub(crate) needs: Bump,
    /// Whether the version rose by at least `needs`; `None` unless both versions are known.
    pub(crate) version_ok: Option<bool>,
    pub(crate) deploy_first: Order,
    /// False when the change breaks or cannot be judged, and no new major version fences it off.
    pub(crate) ok: bool,
    pub(crate) summary: String,
}

impl Diff {
    pub(crate) fn judge(&self, old: Option<&Version>, new: Option<&Version>) -> Judgement {
        let worst = self.new_reads_old.max(self.old_reads_new);
        // Any 2.x consumer may meet any 2.x payload, so a minor version must hold in both directions.
        let (needs, effect) = match worst {
            Verdict::Breaks => (Bump::Major, self.breakage()),
            Verdict::Undecided => (Bump::Major, "Compatibility cannot be decided, which counts as breaking."),
            Verdict::SafeIfDeclared => (Bump::Minor, "Compatible, as long as writers send only declared fields."),
            Verdict::Safe if !self.changes.is_empty() => (Bump::Minor, "Compatible."),
            Verdict::Safe if self.edited => (Bump::Patch, "Only annotations or layout changed."),
            Verdict::Safe => (Bump::None, "No change."),
        };
        let versions = old.zip(new);
        let given = versions.and_then(|(old, new)| bump(old, new));
        let version_ok = versions.map(|_| given >= Some(needs));
        let new_major = given == Some(Bump::Major);
        // A consumer refuses a major that it does not accept, whatever the payload, so producers cannot lead one.
        let deploy_first = match (self.new_reads_old.is_compatible(), self.old_reads_new.is_compatible()) {
            (true, true) if !new_major => Order::Either,
            (true, _) => Order::Consumers,
            (false, true) if !new_major => Order::Producers,
            (false, _) => Order::Migration,
        };
        let numbering = match (versions, needs) {
            (Some((old, new)), _) if version_ok == Some(true) && old == new => None,
            (Some((old, new)), _) if version_ok == Some(true) => Some(format!("{old} to {new} is a fitting version.")),
            (Some((old, new)), _) if given.is_none() => Some(format!("{new} is older than {old}; swap the two.")),
            (Some((old, new)), _) => Some(format!("{new} is the wrong version: call it {}.", next(old, needs))),
            (None, Bump::None) => None,
            (None, Bump::Patch) => Some("It needs a new patch version.".to_owned()),
            (None, Bump::Minor) => Some("It needs a new minor version.".to_owned()),
            (None, Bump::Major) => Some("It needs a new major version.".to_owned()),
        };
        let order = match deploy_first {
            Order::Either if needs == Bump::None => None,
            Order::Either => Some("Deploy in either order."),
            Order::Consumers if new_major => Some("Deploy consumers first, accepting both majors."),
            Order::Consumers => Some("Deploy consumers first."),
            Order::Producers => Some("Deploy producers first."),
            Order::Migration => {
                Some("First let consumers accept both majors, with a migration; then switch producers.")
            }
        };
        let summary = [Some(effect), numbering.as_deref(), order].into_iter().flatten().collect::<Vec<_>>().join(" ");
        Judgement { needs, version_ok, deploy_first, ok: worst.is_compatible() || new_major, summary }
    }

    fn breakage(&self) -> &'static str {
        match (self.new_reads_old, self.old_reads_new) {
            (Verdict::Breaks, Verdict::Breaks) => "Breaks in both directions.",
            (Verdict::Breaks, _) => "Breaks new consumers of old payloads.",
            _ => "Breaks old consumers of new payloads.",
        }
    }
}

/// `None` when the version went down.
fn bump(old: &Version, new: &Version) -> Option<Bump> {
    (new >= old).then(|| match new {
        _ if new.major != old.major => Bump::Major,
        _ if new.minor != old.minor => Bump::Minor,
        _ if new != old => Bump::Patch,
        _ => Bump::None,
    })
}

fn next(old: &Version, bump: Bump) -> Version {
    match bump {
        Bump::Major => Version::new(old.major.saturating_add(1), 0, 0),
        Bump::Minor => Version::new(old.major, old.minor.saturating_add(1), 0),
        Bump::Patch | Bump::None => Version::new(old.major, old.minor, old.patch.saturating_add(1)),
    }
}
