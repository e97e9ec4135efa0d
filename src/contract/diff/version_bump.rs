//! Works out from a diff which version number a change needs, and whether consumers or producers are deployed first.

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

/// Which side to deploy first. The names of the variants are the values of `deploy_first` in JSON output.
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
    /// False when the change breaks or cannot be judged, and the new version is not a new major.
    pub(crate) ok: bool,
    pub(crate) summary: String,
}

impl Diff {
    pub(crate) fn judge(&self, old: Option<&Version>, new: Option<&Version>) -> Judgement {
        let worst = self.new_reads_old.max(self.old_reads_new);
        // Any 2.x consumer may meet any 2.x payload, so a minor version must hold in both directions.
        let (needs, effect) = match worst {
            Verdict::Breaks => (Bump::Major, self.describe_break()),
            Verdict::Undecided => (Bump::Major, "Compatibility cannot be decided, which counts as breaking."),
            Verdict::SafeIfDeclared => (Bump::Minor, "Compatible, as long as writers send only declared fields."),
            Verdict::Safe if !self.changes.is_empty() => (Bump::Minor, "Compatible."),
            Verdict::Safe if self.edited => (Bump::Patch, "Only annotations or layout changed."),
            Verdict::Safe => (Bump::None, "No change."),
        };
        let versions = old.zip(new);
        let actual_bump = versions.and_then(|(old, new)| bump(old, new));
        let version_ok = versions.map(|_| actual_bump >= Some(needs));
        let new_major = actual_bump == Some(Bump::Major);
        // A consumer refuses a major that it does not accept, whatever the payload, so with a new major the producers
        // never go first.
        let deploy_first = match (self.new_reads_old.is_compatible(), self.old_reads_new.is_compatible()) {
            (true, true) if !new_major => Order::Either,
            (true, _) => Order::Consumers,
            (false, true) if !new_major => Order::Producers,
            (false, _) => Order::Migration,
        };
        let numbering = match (versions, needs) {
            (Some((old, new)), _) if version_ok == Some(true) && old == new => None,
            (Some((old, new)), _) if version_ok == Some(true) => Some(format!("{old} to {new} is a fitting version.")),
            (Some((old, new)), _) if actual_bump.is_none() => Some(format!("{new} is older than {old}; swap the two.")),
            (Some((old, new)), _) => Some(format!("{new} is the wrong version: call it {}.", next_version(old, needs))),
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

    fn describe_break(&self) -> &'static str {
        match (self.new_reads_old, self.old_reads_new) {
            (Verdict::Breaks, Verdict::Breaks) => "Breaks in both directions.",
            (Verdict::Breaks, _) => "Breaks new consumers of old payloads.",
            _ => "Breaks old consumers of new payloads.",
        }
    }
}

/// The part of the version that rose, or `None` if the version went down.
fn bump(old: &Version, new: &Version) -> Option<Bump> {
    if new < old {
        None
    } else if new.major != old.major {
        Some(Bump::Major)
    } else if new.minor != old.minor {
        Some(Bump::Minor)
    } else if new != old {
        Some(Bump::Patch)
    } else {
        Some(Bump::None)
    }
}

fn next_version(old: &Version, bump: Bump) -> Version {
    match bump {
        Bump::Major => Version::new(old.major.saturating_add(1), 0, 0),
        Bump::Minor => Version::new(old.major, old.minor.saturating_add(1), 0),
        Bump::Patch | Bump::None => Version::new(old.major, old.minor, old.patch.saturating_add(1)),
    }
}
