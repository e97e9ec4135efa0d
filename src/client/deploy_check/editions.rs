//! Running replicas of an earlier release, which do not know a key that the manifest uses.

use crate::manifest::Project;
use crate::protocol::{EDITION_OF_APPROVED_CALLS, EDITION_OF_OPERATIONS, EDITION_OF_SCHEDULING, Heartbeat, LEADER};
use crate::spec::audit::Finding;

/// The keys that one edition has added, by the table that they belong to.
struct AddedKeys {
    edition: u32,
    limits: &'static [&'static str],
    /// The keys of each entry of a table such as `agents`.
    entries: &'static [(&'static str, &'static [&'static str])],
    steps: &'static [&'static str],
}

const ADDED_KEYS: [AddedKeys; 4] = [
    AddedKeys { edition: 1, limits: &["memory", "memory_cap"], entries: &[("agents", &["request"])], steps: &[] },
    AddedKeys {
        edition: EDITION_OF_OPERATIONS,
        limits: &["operations", "signals", "suspend_after"],
        entries: &[("agents", &["calls"])],
        steps: &["sleep", "wait_for", "ask", "produces", "timeout", "approve_when", "undo"],
    },
    AddedKeys {
        edition: EDITION_OF_APPROVED_CALLS,
        limits: &[],
        entries: &[
            ("agents", &["approve", "history"]),
            ("teams", &["tools", "approve"]),
            ("models", &["api", "effort", "headers", "extra", "fallback", "cached_input_price", "cache_write_price"]),
            ("mcp", &["timeout"]),
        ],
        steps: &[],
    },
    AddedKeys {
        edition: EDITION_OF_SCHEDULING,
        limits: &["session_retention"],
        entries: &[
            ("agents", &["per_key"]),
            ("workflows", &["per_key"]),
            ("teams", &["per_key"]),
            ("schedules", &["target"]),
        ],
        steps: &[],
    },
];

impl AddedKeys {
    /// The paths of those of these keys that the manifest sets.
    fn in_use(&self, project: &Project) -> Vec<String> {
        let written = &project.written;
        let mut tables = vec![("limits".to_owned(), &written["limits"], self.limits)];
        for (table, keys) in self.entries {
            let entries = written[table].as_object().into_iter().flatten();
            tables.extend(entries.map(|(name, entry)| (format!("{table}.{name}"), entry, *keys)));
        }
        for name in project.system.workflows.keys() {
            let steps = written["workflows"][name]["steps"].as_array().into_iter().flatten();
            tables.extend(steps.map(|step| (format!("workflows.{name}.steps"), step, self.steps)));
        }
        let mut paths = Vec::new();
        for (path, table, keys) in tables {
            paths.extend(keys.iter().filter(|key| !table[key].is_null()).map(|key| format!("{path}.{key}")));
        }
        paths
    }
}

/// A leader, and any replica of the first release, refuses a manifest with a key that it does not know. A later agent
/// refuses only such a key in its own table.
pub(super) fn outdated_replicas(project: &Project, live: &[(&str, &Heartbeat)]) -> Vec<Finding> {
    let finding = |(name, replica): &(&str, &Heartbeat)| {
        let later = ADDED_KEYS.iter().filter(|added| added.edition > replica.edition);
        let unknown: Vec<String> = later.flat_map(|added| added.in_use(project)).collect();
        let own_table = format!("agents.{name}.");
        let is_refused = |key: &&String| replica.edition == 0 || *name == LEADER || key.starts_with(&own_table);
        let describe = |key: &String| format!("a running replica is of a release that does not know `{key}`");
        Some(match unknown.iter().find(is_refused) {
            Some(key) => {
                let remedy = "rebuild it with this release and deploy that first, then add the key";
                Finding::error(*name, format!("{}, and would not start again", describe(key)), remedy)
            }
            None => Finding::warning(*name, describe(unknown.first()?), "it ignores the key; upgrade it when you can"),
        })
    };
    live.iter().filter_map(finding).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::audit::Level;

    #[test]
    fn a_replica_is_named_with_a_key_that_its_edition_lacks() {
        let root = tempfile::tempdir().unwrap();
        let manifest = "name = 's'
            agents.caller = { worker = ['cat'], calls = ['plain'] }
            agents.plain.exec = ['cat']
            workflows.nap.steps = [{ id = 'a', sleep = '1h' }]
            models.m = { provider = 'openai', model = 'x', cached_input_price = 1, cache_write_price = 2 }
            teams.desk = { mode = 'route', model = 'm', members = ['plain'], tools = ['ask'] }";
        std::fs::write(root.path().join("muster.toml"), manifest).unwrap();
        let project = Project::find(Some(root.path())).unwrap();
        for (name, edition, level) in [
            ("leader", 1, Some(Level::Error)),
            ("caller", 1, Some(Level::Error)),
            ("plain", 0, Some(Level::Error)),
            ("plain", 1, Some(Level::Warning)),
            ("leader", EDITION_OF_OPERATIONS, Some(Level::Error)),
            ("caller", EDITION_OF_OPERATIONS, Some(Level::Warning)),
            ("leader", EDITION_OF_APPROVED_CALLS, None),
        ] {
            let findings = outdated_replicas(&project, &[(name, &Heartbeat { edition, ..Heartbeat::default() })]);
            assert_eq!(findings.first().map(|finding| finding.level), level, "{name} of edition {edition}");
        }
        let manifest = format!("{manifest}\nschedules.s = {{ target = 'plain', every = '1h' }}");
        std::fs::write(root.path().join("muster.toml"), manifest).unwrap();
        let scheduled = Project::find(Some(root.path())).unwrap();
        for (edition, count) in [(EDITION_OF_APPROVED_CALLS, 1), (EDITION_OF_SCHEDULING, 0)] {
            let leader = Heartbeat { edition, ..Heartbeat::default() };
            assert_eq!(outdated_replicas(&scheduled, &[(LEADER, &leader)]).len(), count);
        }
        let keys = ADDED_KEYS[2].in_use(&project).join(" ");
        assert!(keys.contains("cached_input_price") && keys.contains("cache_write_price"), "{keys}");
    }
}
