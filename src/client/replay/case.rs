//! Has one recorded task replayed and judged, and stores the comparison.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use serde_json::{Value, json};

use super::compare::{Side, compare};
use super::drive::Skipped;
use super::plan::ReplayOptions;
use super::report::{Case, Judgement};
use crate::bus::{IndexRecord, LoadGuard};
use crate::client::find::Lookup;
use crate::client::waits::Open;
use crate::client::{Client, Found};
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Address, Body, Payload, Place, Priority, Replay, TaskBody, Timestamp, digest};
use crate::run::replay::RecordedTask;
use crate::run::{Run, RunStatus};
use crate::sync::lock;
use crate::text::clip;

/// Of one task. A call whose input is a large map would otherwise add all its keys.
const MAX_ARGUMENT_NAMES: usize = 100;

/// The broker's announcement of a log entry may be lost.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A recorded run with all its payloads.
pub(super) struct LoadedSource {
    pub run: Run,
    pub _held: LoadGuard,
}

pub(super) enum Ended {
    Compared { case: Box<Case>, sequence: u64 },
    Waiting { run_id: String },
    Skipped(Skipped),
}

#[derive(Clone, Copy)]
pub(super) struct Replayer<'a> {
    pub client: &'a Client,
    pub id: &'a str,
    pub options: &'a ReplayOptions,
    /// Collects the `NAME.KEY` of the recorded calls' arguments.
    pub argument_names: &'a Mutex<BTreeSet<String>>,
}

impl Replayer<'_> {
    /// It is safe to repeat. The error is one of the broker, or one that every other case would have too.
    pub async fn replay(self, source: &LoadedSource, task: &RecordedTask) -> Result<Ended> {
        match self.try_replay(&source.run, task).await {
            Err(error) if matches!(error.kind(), ErrorKind::Usage | ErrorKind::Unreadable) => {
                let Address { run, task, .. } = task.ended.address.clone();
                Ok(Ended::Skipped(Skipped { run_id: run, task_id: Some(task), why: error.message().to_owned() }))
            }
            ended => ended,
        }
    }

    async fn try_replay(self, source: &Run, task: &RecordedTask) -> Result<Ended> {
        let ReplayOptions { candidate, live, ignored_arguments, .. } = self.options;
        let mut recording = task.recording(source, candidate);
        let before = Side::recorded(self.client, &self.options.agent, task, &mut recording).await?;
        lock(self.argument_names).extend(before.argument_names().take(MAX_ARGUMENT_NAMES));
        let replay = Replay {
            live: *live,
            ignored_arguments: ignored_arguments.clone(),
            recording: Some(Payload::of(&recording)),
            ..self.request_for(candidate)
        };
        drop(recording);
        let request = TaskBody {
            input: task.input().unstored_copy(),
            contract: task.contract().cloned(),
            replay: Some(Box::new(replay)),
            ..TaskBody::default()
        };
        let run = self.run(source, &self.run_id("case", task), request).await?;
        if run.finished.is_none() {
            return Ok(Ended::Waiting { run_id: run.start.run_id });
        }
        if run.status() == RunStatus::Cancelled {
            return Err(Error::conflict("its replay was cancelled"));
        }
        let after = Side::replayed(self.client, candidate, &run).await?;
        let mut case = compare(&self.client.project.system, self.options, source, task, &before, &after);
        if let Some(judge) = self.options.judge.as_ref().filter(|_| case.fields.iter().any(|f| f.starts_with('$'))) {
            let judged = self.judge(judge, source, task, &after).await?;
            if judged.finished.is_none() {
                return Ok(Ended::Waiting { run_id: judged.start.run_id });
            }
            case.judgement = Some(self.judgement(&judged).await?);
        }
        let sequence = self.client.bus.replays().put_case(self.id, &case.run_id, &case).await?;
        Ok(Ended::Compared { case: Box::new(case), sequence })
    }

    fn run_id(self, role: &str, task: &RecordedTask) -> String {
        format!("replay-{}", &digest(format!("{}/{role}/{}", self.id, task.ended.address.task).as_bytes())[..32])
    }

    fn request_for(self, target: &str) -> Replay {
        Replay { id: self.id.to_owned(), target: Some(target.to_owned()), ..Replay::default() }
    }

    /// Submits a run unless it exists, and waits until it has ended or waits for a person or a signal. It has the
    /// session and the labels of the recorded run, so that `muster forget` finds it. It gives way to real work.
    async fn run(self, source: &Run, run_id: &str, request: TaskBody) -> Result<Run> {
        let client = self.client;
        let address = Address { session: source.start.session.clone(), ..Address::of_run(run_id, run_id) };
        let request = TaskBody { labels: source.start.labels.clone(), priority: Priority::Low, ..request };
        let recording = request.replay.iter().flat_map(|replay| &replay.recording);
        for (what, payload) in
            [("its input", &request.input)].into_iter().chain(recording.map(|r| ("its recording", r)))
        {
            client.bus.limits.admit(payload).map_err(|why| Error::usage(format!("{what} {why}")))?;
        }
        let mut entries = client.bus.live().watch_log(&address).await?;
        loop {
            match client.look_up(run_id).await? {
                Lookup::Found(_, Found::Started(run)) if run.finished.is_some() => return Ok(*run),
                Lookup::Found(_, Found::Started(run)) if run.parked_for().is_some() => {
                    // The run may have had its answer, and be about to wake.
                    let Open { waits, suspended } = client.open_within(&run, Place::default()).await?;
                    if !waits.is_empty() || suspended.iter().any(|wait| wait.kind == "signal") {
                        return Ok(*run);
                    }
                }
                Lookup::Found(_, Found::Started(_) | Found::Pending(_)) => {}
                Lookup::Found(_, Found::Refused(report)) => return Err(Error::system(report.summary)),
                Lookup::Forgotten(_) => return Err(Error::not_found("its replay has been forgotten")),
                // This is also so after the broker has been restored from a copy.
                Lookup::Unknown => self.submit(&address, &request).await?,
            }
            let _ = tokio::time::timeout(POLL_INTERVAL, entries.next()).await;
            while entries.ready().await.is_some() {}
        }
    }

    async fn submit(self, address: &Address, request: &TaskBody) -> Result<()> {
        let mut request = TaskBody { input: request.input.unstored_copy(), ..request.clone() };
        for recording in request.replay.iter_mut().flat_map(|replay| &mut replay.recording) {
            *recording = recording.unstored_copy();
        }
        let record = IndexRecord::pending(address, &request, Timestamp::now(), 0);
        let lane = Lane::runs(0).with_priority(request.priority);
        let message = self.client.send(&lane, address, Body::Task(Box::new(request)), None).await?;
        self.client.bus.index().put(&IndexRecord { message: Some(message), ..record }).await
    }

    /// The judge is not under test and has no recording, so its own calls are made.
    async fn judge(self, judge: &str, source: &Run, task: &RecordedTask, after: &Side) -> Result<Run> {
        let input = json!({
            "input": task.input().to_value(),
            "before": task.ended.outcome.output.to_value(),
            "after": after.outcome.output.to_value(),
        });
        let replay = Some(Box::new(Replay { live: true, ..self.request_for(judge) }));
        let request = TaskBody { input: Payload::new(input), replay, ..TaskBody::default() };
        self.run(source, &self.run_id("judge", task), request).await
    }

    async fn judgement(self, run: &Run) -> Result<Judgement> {
        let outcome = &run.finished.as_ref().expect("the run has finished").outcome;
        self.client.bus.blobs().load(&run.start.root_id, vec![&outcome.output]).await?;
        let output = outcome.output.value();
        // A model that has no contract answers with text.
        let from_text = output.as_str().and_then(|text| serde_json::from_str::<Value>(text).ok());
        let answer = from_text.as_ref().unwrap_or(&output);
        let score = answer.as_f64().or_else(|| answer["score"].as_f64());
        let no_score =
            || format!("its output is neither a number nor has a `score`: {}", clip(&answer.to_string(), 200));
        let error = outcome.task_error().map(|error| clip(&error.message, 1000));
        Ok(Judgement {
            run_id: run.start.run_id.clone(),
            score,
            reason: answer["reason"].as_str().map(|reason| clip(reason, 1000)),
            error: error.or_else(|| score.is_none().then(no_score)),
        })
    }
}
