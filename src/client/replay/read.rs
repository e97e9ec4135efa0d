//! Reads back what replays have found.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::report::{Case, ReplayReport, StoredReplay};
use crate::client::{Client, check_id};
use crate::error::{Error, Result};

/// A case with its payloads in full.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ReplayCaseDetail")]
pub(crate) struct CaseDetail {
    #[serde(flatten)]
    case: Case,
    input: Value,
    /// The recorded output.
    before_output: Value,
    /// The new output. After a failure it is null, or the output that broke the agent's own contract.
    after_output: Value,
}

impl Client {
    /// Newest first.
    pub(super) async fn stored_replays(&self) -> Result<Vec<StoredReplay>> {
        if !self.bus.provisioning().is_done().await? {
            return Ok(Vec::new());
        }
        // A record that is rewritten during the scan is found twice.
        let found: Vec<StoredReplay> = self.bus.replays().list().await?;
        let key = |stored: &StoredReplay| (stored.report.created_at.clone(), stored.report.replay_id.clone());
        let by_age: BTreeMap<_, _> = found.into_iter().map(|stored| (key(&stored), stored)).collect();
        Ok(by_age.into_values().rev().collect())
    }

    async fn stored_replay(&self, id: &str) -> Result<StoredReplay> {
        let may_exist = check_id("a replay", id).is_ok() && self.bus.provisioning().is_done().await?;
        let stored = if may_exist { self.bus.replays().get(id).await? } else { None };
        stored.ok_or_else(|| {
            Error::not_found(format!("there is no replay `{id}`")).help("a replay is kept for `limits.retention`")
        })
    }

    pub(super) async fn cases_of(&self, stored: &StoredReplay) -> Result<Vec<Case>> {
        let last =
            if stored.report.finished { stored.last_sequence } else { self.bus.results().last_sequence().await? };
        let found: Vec<Case> = self.bus.replays().cases(&stored.report.replay_id, stored.first_sequence, last).await?;
        let by_run: BTreeMap<_, _> = found.into_iter().map(|case| (case.run_id.clone(), case)).collect();
        Ok(by_run.into_values().collect())
    }

    /// Newest first.
    pub(crate) async fn replays(&self) -> Result<Vec<ReplayReport>> {
        Ok(self.stored_replays().await?.into_iter().map(|stored| stored.report).collect())
    }

    pub(crate) async fn replay_report(&self, id: &str) -> Result<ReplayReport> {
        Ok(self.stored_replay(id).await?.report)
    }

    /// The worst first. Those whose runs have expired or been forgotten are left out.
    pub(crate) async fn replay_cases(&self, id: &str) -> Result<Vec<Case>> {
        let mut cases = self.cases_of(&self.stored_replay(id).await?).await?;
        Case::sort(&mut cases);
        Ok(cases)
    }

    pub(crate) async fn replay_case(&self, id: &str, run_id: &str) -> Result<CaseDetail> {
        self.stored_replay(id).await?;
        let unknown = || {
            Error::not_found(format!("replay `{id}` has no case `{run_id}`"))
                .help("a case expires, and is forgotten, with its run")
        };
        check_id("a run", run_id).map_err(|_| unknown())?;
        let case: Case = self.bus.replays().case(id, run_id).await?.ok_or_else(unknown)?;
        let run = self.find(run_id).await?.1.started().ok_or_else(unknown)?;
        let mut attempts = run.attempts.iter().rev();
        let last = attempts.find(|attempt| Some(&attempt.task_id) == case.after.task_id.as_ref());
        let output = last.map(|attempt| attempt.outcome.output.clone()).unwrap_or_default();
        let _held = self.bus.hold_in_memory(run_id, "the case", [run.start.input.clone(), output.clone()]).await?;
        Ok(CaseDetail {
            case,
            input: run.start.input.to_value(),
            before_output: run.recorded_output().cloned().unwrap_or_default(),
            after_output: output.to_value(),
        })
    }
}
