//! Turning the state of a watched run into the updates that its watcher has not had yet.

use serde::Serialize;

use super::Watch;
use crate::error::Result;
use crate::run::{Decision, Report, StepReport, StepResult};

/// Something that happened in a run. As JSON, `type` names the variant.
#[derive(Debug, Clone, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Update {
    /// A step has a new status.
    Step(StepReport),
    /// An agent has reported progress, or streamed a chunk of text. A watcher that is late or disconnected misses the
    /// notes, and gets each chunk of the last hour once and in order.
    #[non_exhaustive]
    Progress {
        /// The run, which may be a nested one.
        run_id: String,
        /// The step in that run.
        step: String,
        /// From 0 to 1.
        fraction: Option<f64>,
        /// In words.
        note: Option<String>,
        /// A piece of the output.
        chunk: Option<String>,
        /// The task whose text the chunk is a piece of. An agent of the first release gives none, nor the next two.
        #[serde(skip_serializing_if = "Option::is_none")]
        task_id: Option<String>,
        /// The agent that does that task.
        #[serde(skip_serializing_if = "Option::is_none")]
        agent: Option<String>,
        /// How many characters of the task's text come before the chunk. If a watcher has had fewer, the rest has
        /// expired.
        #[serde(skip_serializing_if = "Option::is_none")]
        offset: Option<u64>,
    },
    /// A task's text so far must be dropped, as when the task starts again. What still holds of it comes again.
    #[non_exhaustive]
    Reset {
        /// The run, which may be a nested one.
        run_id: String,
        /// The step in that run.
        step: String,
        /// The task.
        task_id: String,
        /// The agent that does it.
        agent: String,
    },
    /// An attempt has its result.
    Result(Box<StepResult>),
    /// The run or a person made a choice.
    Decision(Decision),
    /// The run has ended, or can do no more until a person answers. Nothing follows.
    Done(Box<Report>),
}

/// How many bytes of results one call of `queue_updates` loads, apart from the last result that it takes.
const RESULT_BATCH_BYTES: u64 = 256 * 1024;

#[derive(Clone)]
pub(super) enum ReportedStep {
    /// The step may still change. It has `None` until it is first reported.
    Open(Option<Box<StepReport>>),
    Final,
}

impl Watch {
    /// Queues the updates that are new. If there are many large results, it queues a few, and leaves the rest for the
    /// next call.
    pub(super) async fn queue_updates(&mut self) -> Result<()> {
        let Some(run) = &self.run else { return Ok(()) };
        self.text_queue.extend(Box::pin(self.text.next(&self.run_id, run)).await?);
        if !self.text_queue.is_empty() {
            return Ok(());
        }
        let first = self.results.min(run.attempts.len());
        let mut taken = first..first;
        let mut bytes = 0;
        while taken.end < run.attempts.len() && bytes < RESULT_BATCH_BYTES {
            bytes += run.attempts[taken.end].outcome.output.size();
            taken.end += 1;
        }
        let outputs: Vec<_> =
            run.attempts[taken.clone()].iter().map(|attempt| attempt.outcome.output.clone()).collect();
        let _held = self.client.bus.hold_in_memory(self.log.root(), "a result", outputs).await?;
        let has_all_results = taken.end == run.attempts.len();
        let mut results = run.results(taken);
        let decisions = run.decisions_from(self.decisions);
        self.results += results.len();
        results.iter_mut().for_each(StepResult::conceal);
        // Results and decisions are merged and not sorted, so that each kind keeps the order of the log even where two
        // leaders' clocks disagree.
        let mut decisions = decisions.into_iter().peekable();
        for result in results {
            while let Some(decision) = decisions.next_if(|decision| decision.timestamp < result.timestamp) {
                self.queue.push_back(Update::Decision(decision));
                self.decisions += 1;
            }
            self.queue.push_back(Update::Result(Box::new(result)));
        }
        if has_all_results {
            self.decisions += decisions.len();
            self.queue.extend(decisions.map(Update::Decision));
            self.steps.resize(run.step_count(), ReportedStep::Open(None));
            for (index, reported) in self.steps.iter_mut().enumerate() {
                let ReportedStep::Open(last) = reported else { continue };
                let step = run.step_report(index);
                if last.as_deref() != Some(&step) {
                    self.queue.push_back(Update::Step(step.clone()));
                    *last = Some(Box::new(step));
                }
                if run.is_step_final(index) {
                    *reported = ReportedStep::Final;
                }
            }
        }
        Ok(())
    }
}
