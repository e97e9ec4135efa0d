//! The versions that results record, by which a retry tells that an agent has changed.

use serde_json::{Value, json};

use super::{DefinitionError, Kind, Plan, System};
use crate::protocol::digest;

/// Starts a version that Muster has worked out, and no author's.
const DIGEST: &str = "sha256:";

pub(crate) fn check_version(version: &str) -> Result<(), DefinitionError> {
    if (1..=128).contains(&version.len()) && !version.contains(char::is_control) {
        return Ok(());
    }
    let cause = format!("{:?} cannot be the version of an agent", crate::text::clip(version, 80));
    Err(DefinitionError::new(&["version"], cause, "use 1 to 128 bytes of printable text"))
}

impl System {
    /// A digest of what an agent is told to do, by which model and under which contracts. `expand` fills in `${VAR}`,
    /// and gives `None` if it cannot.
    ///
    /// Results are stored with it, so what goes into it must stay the same from release to release. Limits, `config` and
    /// `env` stay out: to mend one of them and retry must not repeat the work that has finished.
    pub fn agent_digest(&self, name: &str, expand: impl Fn(&str) -> Option<String>) -> Option<String> {
        let agent = self.agents.get(name)?;
        let orders = match &agent.kind {
            Kind::Binary(_) => Value::Null,
            // As it is written, since a variable in a command is as a rule a secret or an address.
            Kind::Exec { command, text_output } => json!([command, text_output]),
            Kind::Worker(command) => json!(command),
            Kind::Model(prompted) => json!([expand(&prompted.instructions)?, prompted.tools]),
        };
        self.digest_of(name, orders, agent.model.as_deref(), expand)
    }

    /// The version of an agent that has no replica to ask, if the manifest is enough to compare with `recorded`. It is
    /// not if the agent reads a variable for it, or has given a version in its code.
    pub fn version_as_written(&self, name: &str, recorded: &str) -> Option<String> {
        let constant = |text: &str| (!text.contains("${")).then(|| text.to_owned());
        match &self.agents.get(name)?.version {
            Some(given) => constant(given),
            None => self.agent_digest(name, constant).filter(|_| recorded.starts_with(DIGEST)),
        }
    }

    /// The same for a workflow or a team, as a plan has it. Those who work for it have versions of their own.
    pub fn nested_digest(&self, plan: &Plan, name: &str) -> Option<String> {
        let as_written = |text: &str| Some(text.to_owned());
        if let Some(team) = plan.teams.get(name) {
            let orders = json!([team.mode, team.members, team.instructions]);
            return self.digest_of(name, orders, Some(&team.model), as_written);
        }
        let workflow = plan.workflows.get(name)?;
        self.digest_of(name, json!([workflow.steps, workflow.output]), None, as_written)
    }

    fn digest_of(
        &self,
        name: &str,
        orders: Value,
        model: Option<&str>,
        expand: impl Fn(&str) -> Option<String>,
    ) -> Option<String> {
        let model = match model.and_then(|table| self.models.get(table)) {
            Some(model) => json!([expand(&model.provider)?, expand(&model.model)?, model.temperature]),
            None => Value::Null,
        };
        let ports = self.ports.get(name)?;
        let mut accepts: Vec<_> = ports.accepts.versions().iter().map(|known| (&known.id, &known.digest)).collect();
        accepts.sort();
        let produces = ports.produces.as_ref().map(|known| (&known.id, &known.digest));
        let text = json!([orders, model, accepts, produces]).to_string();
        Some(format!("{DIGEST}{}", &digest(text.as_bytes())[..16]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANIFEST: &str = "name = 's'
        models.m = { provider = 'openai', model = 'small', max_tokens = 10 }
        agents.a = { model = 'm', instructions = 'Be brief.', timeout = '1m', config = { retries = 1 } }";

    fn version(manifest: &str) -> Option<String> {
        crate::manifest::from_text(manifest, Default::default()).unwrap().version_as_written("a", DIGEST)
    }

    #[test]
    fn a_digest_follows_the_instructions_and_the_model_and_no_limit() {
        let with = |old, new| version(&MANIFEST.replace(old, new));
        assert_eq!(version(MANIFEST).unwrap(), "sha256:562164e1881d623e", "stored results would all count as changed");
        for (old, new) in [("brief", "kind"), ("small", "large"), ("openai", "anthropic")] {
            assert_ne!(with(old, new).unwrap(), version(MANIFEST).unwrap());
        }
        for (old, new) in [("10", "20"), ("1m", "2m"), ("retries = 1", "retries = 2")] {
            assert_eq!(with(old, new), version(MANIFEST));
        }
        assert_eq!(with("small", "${MODEL}"), None);
        assert_eq!(with("timeout", "version = '7', timeout").unwrap(), "7");
    }
}
