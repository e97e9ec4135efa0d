//! Stores the log of a job that has ended, without the agent's secrets.

use super::job::Activity;
use super::state::Host;
use crate::bus::{StartLog, retry_forever};
use crate::manifest::{Project, env};
use crate::protocol::{Address, Outcome};
use crate::spec;
use crate::sync::lock;
use crate::text::Secrets;

/// A variable with one of these words in its name is taken for a secret, even if no `secrets` lists it.
const SECRET_WORDS: [&str; 7] = ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIALS", "HEADERS"];

/// The values of the variables that an agent's `secrets` lists, of any others whose names say that they are secret, and
/// the password of any that is a URL.
pub(super) fn secrets_of(project: &Project, agent: &spec::Agent) -> Secrets {
    let is_secret = |name: &String| {
        let is_model_key = project.system.models.values().any(|model| model.api_key_env.as_ref() == Some(name));
        let is_so_named = name.to_uppercase().split('_').any(|word| SECRET_WORDS.contains(&word));
        agent.secrets.contains(name) || is_model_key || is_so_named
    };
    let inherited =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let given = agent.env.iter().filter_map(|(name, value)| Some((name.clone(), env::expand(value).ok()?)));
    let mut secrets = Secrets::default();
    for (name, value) in inherited.chain(given) {
        if is_secret(&name) {
            // A key of several lines may be printed with its line feeds escaped.
            value.lines().for_each(|line| secrets.add_setting(line));
        }
        if let Some(password) = reqwest::Url::parse(&value).ok().as_ref().and_then(reqwest::Url::password) {
            secrets.add_setting(password);
        }
    }
    secrets
}

/// The job whose log is to be stored.
pub(super) struct EndedJob<'a> {
    pub address: &'a Address,
    /// The number of the attempt as the handler saw it.
    pub attempt: u32,
    pub activity: &'a Activity,
    /// Whether an earlier delivery may have stored a log for this attempt.
    pub is_repeat: bool,
}

impl Host {
    /// Call this before the result is stored, so that whoever sees the result finds the log. A log that the broker
    /// refuses is given up, since it must not cost the task its result. `outcome` is `None` if the job was cancelled,
    /// or is handed back.
    pub(super) async fn store_log(&self, job: &EndedJob<'_>, outcome: Option<&Outcome>) {
        let log = std::mem::take(&mut *lock(&job.activity.log));
        let common = || StartLog { attempt: job.attempt, replica: self.replica.id.clone(), ..StartLog::default() };
        let starts = log.finish(outcome, &self.secrets, common);
        if starts.is_empty() {
            return;
        }
        let (bus, address) = (&self.bus, job.address);
        let is_handed_back = self.replica.drain_expired.is_cancelled() || self.replica.is_suspended();
        let is_cancelled = outcome.is_none() && !is_handed_back;
        let store = || async {
            // The slot of a cancelled attempt is empty only if its run has been forgotten in the meantime.
            if is_cancelled && bus.results().get(bus.identity(), address).await?.is_none() {
                return Ok(());
            }
            let mut all = if job.is_repeat { bus.task_logs().get(bus.identity(), address).await? } else { Vec::new() };
            all.retain(|earlier| !starts.contains(earlier));
            all.extend(starts.iter().cloned());
            bus.task_logs().put(address, &all).await
        };
        // The future is boxed, so that it takes no room in that of every task.
        if let Err(error) = Box::pin(retry_forever("store a task's log", store)).await {
            tracing::warn!("cannot store a task's log: {}", error.message());
        }
    }
}
