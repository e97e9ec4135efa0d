//! Holds the recorded payloads of a contract against a new version of it. It only reads from the broker.

use futures_util::TryStreamExt;

use super::evidence::Evidence;
use super::walk::Recorded;
use crate::client::{Client, RunFilter};
use crate::contract::{Reference, Schema, Trial};
use crate::error::Result;
use crate::protocol::Payload;
use crate::run::handoffs::{HandoffKind, RecordedHandoff};
use crate::run::{Run, Start, request_digest};

/// How many bytes may be hashed, and how many combinations tried, to find which defaults one input was sent without.
const MAX_BYTES_TRIED: u64 = 4 << 20;
const MAX_TRIES: u64 = 4096;

/// Which payloads to check, and against what.
pub(crate) struct RecordedCheck {
    /// The versions whose payloads are checked.
    pub versions: Reference,
    pub old_schema: Schema,
    pub trial: Trial,
    /// Whether to keep every refusal, and not only counts and examples.
    pub lists_refusals: bool,
}

impl RecordedCheck {
    /// Checks the runs that match a filter. `on_progress` is told how many root runs are done, and how many there are.
    pub async fn run(
        &self,
        client: &Client,
        filter: &RunFilter,
        on_progress: impl Fn(usize, usize),
    ) -> Result<Evidence> {
        let ids = client.recorded_run_ids(filter).await?;
        let total = ids.len();
        let mut evidence = Evidence::default();
        let mut runs = client.read_recorded(ids);
        while let Some(recorded) = runs.try_next().await? {
            on_progress(evidence.runs, total);
            match recorded {
                Recorded::Run(run) => self.check_run(client, &run, &mut evidence).await?,
                Recorded::Unreadable { run_id, why } => evidence.add_unreadable_run(run_id, why),
            }
        }
        Ok(evidence)
    }

    async fn check_run(&self, client: &Client, run: &Run, evidence: &mut Evidence) -> Result<()> {
        let start = &run.start;
        if start.parent.is_none() {
            evidence.runs += 1;
            let migrated = start.received.as_ref().filter(|received| !received.migrations.is_empty());
            if migrated.is_some_and(|received| self.versions.matches(&received.contract)) {
                evidence.already_migrated += 1;
            }
        }
        if run.is_partly_read() {
            let why = "a part of its log is from a later release; upgrade Muster";
            evidence.add_unreadable_run(start.run_id.clone(), why.to_owned());
        }
        for handoff in run.handoffs(&self.versions.name) {
            if !self.versions.matches(&handoff.contract) {
                *evidence.other_versions.entry(handoff.contract.to_string()).or_default() += 1;
                continue;
            }
            let payload = handoff.payload.clone();
            match client.bus.hold_in_memory(&start.root_id, "it", [payload.clone()]).await {
                Ok(_held) => self.check_payload(start, handoff, evidence),
                Err(error) if error.is_retryable() => return Err(error),
                Err(_) if client.is_being_removed(&start.root_id).await? => break,
                Err(error) => evidence.add_unloadable_payload(handoff.origin, error.message().to_owned()),
            }
            // The guard frees only large payloads, and a run may have thousands of smaller ones.
            payload.release();
        }
        Ok(())
    }

    fn check_payload(&self, start: &Start, handoff: RecordedHandoff, evidence: &mut Evidence) {
        let RecordedHandoff { origin, contract, mut payload } = handoff;
        if origin.kind == HandoffKind::RunInput && self.may_hide_a_refusal(start) {
            match self.input_as_sent(start) {
                Some(sent) => payload = sent,
                None => evidence.with_old_defaults += 1,
            }
        }
        evidence.checked += 1;
        if let Err(violation) = self.trial.check(&contract, &payload) {
            evidence.count_refusal(&origin, &violation.mismatches);
            if self.lists_refusals {
                evidence.list_refusal(origin, &contract, violation.mismatches);
            }
        }
    }

    /// A workflow or a team records its input with the defaults filled in, which would hide a field that the new
    /// version requires. Before a migration they are filled in anyway.
    fn may_hide_a_refusal(&self, start: &Start) -> bool {
        self.trial.migrations.is_empty()
            && start.received.as_ref().is_some_and(|received| received.migrations.is_empty())
    }

    /// Works out what was sent from the digest of the request.
    fn input_as_sent(&self, start: &Start) -> Option<Payload> {
        let is_sent = |input: &Payload| request_digest(&start.target, input) == start.request;
        if is_sent(&start.input) {
            return Some(start.input.clone());
        }
        let max_tries = (MAX_BYTES_TRIED / start.input.size().max(1)).clamp(1, MAX_TRIES);
        let is_original = |input: &serde_json::Value| is_sent(&Payload::new(input.clone()));
        self.old_schema.without_filled_defaults(&start.input.value(), max_tries, is_original).map(Payload::new)
    }
}
