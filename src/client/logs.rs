//! Reading what the tasks of a run have printed, and their tracebacks.
//!
//! A run's log does not say which attempts have a log, so each is looked up. That leaves the whole cost with the
//! reader.

use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::Client;
use crate::bus::{Log, StartLog};
use crate::error::{Error, Result};
use crate::protocol::{Address, Place};
use crate::run::{LogSource, Run, TaskLog};
use crate::text::{clip, suggest};

const CONCURRENT_LOOKUPS: usize = 32;
/// A page ends with the attempt that takes it over this size.
const PAGE_BYTES: usize = 2 << 20;
/// About what a log takes besides its texts.
const BYTES_PER_LOG: usize = 300;
/// How many failed attempts a report looks up.
const LOGS_IN_A_REPORT: usize = 10;

/// A part of a run's logs, from [`Client::logs`].
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct LogPage {
    /// In the order in which the tasks were assigned, and the starts of each task oldest first.
    pub logs: Vec<TaskLog>,
    /// If there may be more: the value of `after` that gets them.
    pub next: Option<String>,
}

/// The numbers of the tasks that lead from a run through its nested runs to a task, and then that of an attempt.
type Position = Vec<usize>;

/// The search for one page.
struct Search<'a> {
    step: Option<&'a str>,
    /// A task of the outermost run that is searched.
    task: Option<&'a str>,
    after: Position,
    page: LogPage,
    bytes: usize,
}

enum Stored {
    Logs(Vec<TaskLog>),
    Nested(Box<Run>, Place),
}

impl Client {
    /// What the tasks of a run and of its nested runs have printed, and their tracebacks. A start of a handler has its
    /// log once it has ended, and a silent one has none.
    ///
    /// `step` keeps one step, with everything that is nested in it. `after` is the [`next`](LogPage::next) of the page
    /// before.
    pub async fn logs(&self, run_id: &str, step: Option<&str>, after: Option<&str>) -> Result<LogPage> {
        let after = after.map(parse_position).transpose()?.unwrap_or_default();
        let Some(run) = self.find(run_id).await?.1.started() else { return Ok(LogPage::default()) };
        if let Some(step) = step {
            check_step(&run, step)?;
        }
        let mut search = Search { step, task: None, after, page: LogPage::default(), bytes: 0 };
        self.fill_page(&run, &Place::default(), &[], &mut search).await?;
        Ok(search.page)
    }

    /// Like [`Self::logs`], for one task with all that is nested in it. It is `None` if the run has no such task.
    #[cfg(feature = "cli")]
    pub(crate) async fn task_logs(&self, run_id: &str, task_id: &str, after: Option<&str>) -> Result<Option<LogPage>> {
        let after = after.map(parse_position).transpose()?.unwrap_or_default();
        let Some(run) = self.read_run(run_id).await?.filter(|run| run.has_task(task_id)) else {
            return Ok(None);
        };
        let mut search = Search { step: None, task: Some(task_id), after, page: LogPage::default(), bytes: 0 };
        self.fill_page(&run, &Place::default(), &[], &mut search).await?;
        Ok(Some(search.page))
    }

    /// `place` and `position` are those of `run`.
    fn fill_page<'a>(
        &'a self,
        run: &'a Run,
        place: &'a Place,
        position: &'a [usize],
        search: &'a mut Search<'_>,
    ) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let lookups = search.lookups(run, place, position);
            let read = |(position, source)| async move { Ok::<_, Error>((position, self.read_stored(source).await?)) };
            let mut found = stream::iter(lookups).map(read).buffered(CONCURRENT_LOOKUPS);
            while search.page.next.is_none()
                && let Some((position, stored)) = found.try_next().await?
            {
                match stored {
                    Stored::Logs(logs) => search.add(logs, &position),
                    Stored::Nested(inner, place) => self.fill_page(&inner, &place, &position, search).await?,
                }
            }
            Ok(())
        })
    }

    /// The logs for a run's report. A failure to read them is only logged, since the report is of use without them.
    pub(super) async fn logs_of_failures(&self, run: &Run) -> Vec<TaskLog> {
        let mut logs = Vec::new();
        if let Err(error) = self.add_failures(run, &Place::default(), LOGS_IN_A_REPORT, &mut logs).await {
            tracing::warn!("cannot read the logs of a run's tasks: {}", error.message());
        }
        logs.reverse();
        logs
    }

    /// Looks at up to `limit` failures, latest first, and returns how many it has looked at.
    fn add_failures<'a>(
        &'a self,
        run: &'a Run,
        place: &'a Place,
        limit: usize,
        logs: &'a mut Vec<TaskLog>,
    ) -> BoxFuture<'a, Result<usize>> {
        Box::pin(async move {
            let sources: Vec<LogSource> = run.failed_log_sources(place).take(limit).collect();
            let mut seen = 0;
            for source in sources {
                if seen == limit {
                    break;
                }
                seen += match self.read_stored(source).await? {
                    Stored::Logs(mut starts) => {
                        logs.extend(starts.pop());
                        1
                    }
                    Stored::Nested(inner, place) => self.add_failures(&inner, &place, limit - seen, logs).await?.max(1),
                };
            }
            Ok(seen)
        })
    }

    async fn read_stored(&self, source: LogSource) -> Result<Stored> {
        let LogSource { agent, address, place, is_nested, .. } = source;
        if is_nested {
            let (_, inner) = Log::read(&self.bus, &address.root, &address.task).await?;
            return Ok(inner.map_or(Stored::Logs(Vec::new()), |inner| Stored::Nested(Box::new(inner), place)));
        }
        let describe = |start: StartLog| TaskLog {
            run_id: address.run.clone(),
            step: place.step.clone(),
            item: place.item,
            agent: agent.clone(),
            task_id: address.task.clone(),
            attempt: start.attempt,
            replica: start.replica,
            ended: start.ended,
            timestamp: start.ended_at.to_string(),
            printed: start.printed,
            truncated: start.truncated,
            traceback: start.traceback,
        };
        Ok(Stored::Logs(self.bus.task_logs().get(&agent, &address).await?.into_iter().map(describe).collect()))
    }
}

impl Search<'_> {
    /// The attempts and the nested runs of a run that this page may have logs of.
    fn lookups(&self, run: &Run, place: &Place, position: &[usize]) -> Vec<(Position, LogSource)> {
        let mut lookups = Vec::new();
        for source in run.log_sources(place) {
            let step = source.place.step.as_str();
            let is_wanted = |wanted| is_within(step, wanted) || (source.is_nested && is_within(wanted, step));
            let is_other_task = position.is_empty() && self.task.is_some_and(|task| task != source.address.task);
            if is_other_task || !self.step.is_none_or(is_wanted) {
                continue;
            }
            let of_task = [position, &[source.task]].concat();
            if source.is_nested {
                if of_task > self.after || self.after.starts_with(&of_task) {
                    lookups.push((of_task, source));
                }
                continue;
            }
            for attempt in 1..=source.address.attempt {
                let of_attempt = [&of_task[..], &[attempt as usize]].concat();
                if of_attempt > self.after {
                    let address = Address { attempt, ..source.address.clone() };
                    lookups.push((of_attempt, LogSource { address, ..source.clone() }));
                }
            }
        }
        lookups
    }

    fn add(&mut self, logs: Vec<TaskLog>, position: &[usize]) {
        for log in logs {
            self.bytes += BYTES_PER_LOG + log.printed.len() + log.traceback.as_ref().map_or(0, String::len);
            self.page.logs.push(log);
        }
        if self.bytes >= PAGE_BYTES {
            self.page.next = Some(position.iter().map(usize::to_string).collect::<Vec<_>>().join("."));
        }
    }
}

/// Whether a step is `outer`, or is nested in it.
fn is_within(step: &str, outer: &str) -> bool {
    step.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

fn check_step(run: &Run, step: &str) -> Result<()> {
    let steps = run.step_reports();
    if steps.iter().any(|own| is_within(step, &own.id)) {
        return Ok(());
    }
    let cause = format!("run `{}` has no step `{}`", run.start.run_id, clip(step, 200));
    Err(Error::usage(cause).help(clip(&suggest(step, steps.iter().map(|own| &own.id)), 500)))
}

fn parse_position(text: &str) -> Result<Position> {
    text.split('.').map(str::parse).collect::<Result<_, _>>().map_err(|_| {
        Error::usage(format!("{:?} is not a place in a run's logs", clip(text, 80)))
            .help("give `after` the `next` of the page before")
    })
}
