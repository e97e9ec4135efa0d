//! The types behind [`Task::call`](crate::Task::call), [`sleep`](crate::Task::sleep),
//! [`wait_for`](crate::Task::wait_for), [`ask`](crate::Task::ask) and [`first`](crate::Task::first).

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Serialize;

use super::reply::Failure;
use crate::agent::host::checkpoints::current_work;
use crate::agent::host::job::Job;
use crate::agent::host::operations::{invalid, milliseconds};
use crate::agent::host::performing::Performed;
use crate::protocol::{Action, Contender, Payload, TaskError};
use crate::spec::HumanDuration;

/// A call, a sleep, a wait or a question, which the run's leader carries out and records. It is a future that gives
/// `Result<T, Failure>`, and it starts when it is first polled. `K` says which options it has.
///
/// A handler that waits only for operations is *suspended*: it is dropped, and later starts again from its top, maybe
/// in another process. Its recorded operations then give their results at once. **Anything else that it does is done
/// again**, unless it is inside [`Task::once`](crate::Task::once).
///
/// Operations can be joined with `join!`, `try_join!` or `join_all`. To race them, use
/// [`Task::first`](crate::Task::first) and not `select!`, since a replay may find them all ready. Dropping an operation
/// does not cancel it: that happens when the handler's step ends.
///
/// `FuturesUnordered`, `buffered`, a `join_all` of over 30 futures and `spawn` hide what their futures wait for. While
/// operations are open in one of those, put any other work that awaits into `once`, or the handler may be suspended in
/// the middle of it.
#[must_use = "an operation does nothing until it is awaited"]
pub struct Operation<T, K = ()> {
    stage: Stage,
    read: Option<Read<T>>,
    kind: PhantomData<fn() -> K>,
}

type Read<T> = Box<dyn FnOnce(Performed) -> Result<T, TaskError> + Send>;

enum Stage {
    Planned(Box<Plan>),
    Open(BoxFuture<'static, Performed>),
    Ended,
}

struct Plan {
    job: Job,
    name: String,
    /// An error is kept until the operation is awaited.
    action: Result<Action, TaskError>,
}

/// Marks an [`Operation`] that calls an agent, a workflow or a team.
pub enum Call {}

/// Marks an [`Operation`] that waits for a signal.
pub enum WaitFor {}

/// Marks an [`Operation`] that asks a person.
pub enum Ask {}

/// A [`Duration`], or text such as `"500ms"`, `"48h"` or `"3d"`.
pub trait IntoDuration {
    /// The duration, or why this is none.
    fn into_duration(self) -> Result<Duration, String>;
}

impl IntoDuration for Duration {
    fn into_duration(self) -> Result<Duration, String> {
        Ok(self)
    }
}

impl IntoDuration for &str {
    fn into_duration(self) -> Result<Duration, String> {
        HumanDuration::parse(self).map(|duration| duration.0)
    }
}

impl IntoDuration for &String {
    fn into_duration(self) -> Result<Duration, String> {
        self.as_str().into_duration()
    }
}

impl IntoDuration for String {
    fn into_duration(self) -> Result<Duration, String> {
        self.as_str().into_duration()
    }
}

pub(super) fn payload_of(what: &str, value: &impl Serialize) -> Result<Payload, String> {
    crate::json::to_value(value).map(Payload::new).map_err(|error| format!("its {what} is not JSON: {error}"))
}

impl<T: 'static, K> Operation<T, K> {
    pub(super) fn new(
        job: &Job,
        name: &str,
        action: Result<Action, String>,
        read: impl FnOnce(Performed) -> Result<T, TaskError> + Send + 'static,
    ) -> Self {
        let plan = Plan { job: job.clone(), name: name.to_owned(), action: action.map_err(|why| invalid(name, why)) };
        Self { stage: Stage::Planned(Box::new(plan)), read: Some(Box::new(read)), kind: PhantomData }
    }

    pub(super) fn first(job: &Job, name: &str, operations: impl IntoIterator<Item = Self>) -> Operation<T> {
        let mut reads = Vec::new();
        let contender = |operation: Self| match (operation.stage, operation.read) {
            (Stage::Planned(plan), Some(read)) => {
                reads.push(read);
                Ok(Contender { action: plan.action?, name: plan.name })
            }
            _ => Err(invalid(name, "one of its operations has been started already")),
        };
        let of: Result<_, _> = operations.into_iter().map(contender).collect();
        let plan = Plan { job: job.clone(), name: name.to_owned(), action: of.map(|of| Action::First { of }) };
        let read = move |performed: Performed| reads.swap_remove(performed.index)(performed);
        Operation { stage: Stage::Planned(Box::new(plan)), read: Some(Box::new(read)), kind: PhantomData }
    }

    /// Converts the result, so that operations of different kinds and types can go into one
    /// [`Task::first`](crate::Task::first).
    pub fn map<U>(self, convert: impl FnOnce(T) -> U + Send + 'static) -> Operation<U> {
        let read = self.read.map(|read| Box::new(move |performed| read(performed).map(convert)) as Read<U>);
        Operation { stage: self.stage, read, kind: PhantomData }
    }

    /// An option has no effect on an operation that has started.
    fn with(mut self, change: impl FnOnce(&mut Action) -> Result<(), String>) -> Self {
        if let Stage::Planned(plan) = &mut self.stage
            && let Ok(action) = &mut plan.action
            && let Err(why) = change(action)
        {
            plan.action = Err(invalid(&plan.name, why));
        }
        self
    }

    fn with_timeout(self, timeout: impl IntoDuration) -> Self {
        self.with(|action| {
            if let Action::WaitFor { timeout_ms, .. } | Action::Ask { timeout_ms, .. } = action {
                *timeout_ms = Some(milliseconds(timeout.into_duration()?)?);
            }
            Ok(())
        })
    }
}

impl<T: 'static> Operation<T, Call> {
    /// If the call succeeds and the run later fails, is cancelled or passes its deadline, `target` is called with
    /// `{"input": …, "output": …}`. It must be in the agent's `calls`.
    pub fn undo(self, target: impl Into<String>) -> Self {
        self.with(|action| {
            if let Action::Call { undo, .. } = action {
                *undo = Some(target.into());
            }
            Ok(())
        })
    }
}

impl<T: 'static> Operation<T, WaitFor> {
    /// Gives `None` if no signal has come within this time.
    pub fn timeout(self, timeout: impl IntoDuration) -> Self {
        self.with_timeout(timeout)
    }
}

impl<T: 'static> Operation<T, Ask> {
    /// Gives `None` if nobody has answered within this time.
    pub fn timeout(self, timeout: impl IntoDuration) -> Self {
        self.with_timeout(timeout)
    }

    /// Shows the person this value beside the question.
    pub fn show(self, value: impl Serialize) -> Self {
        self.with(|action| {
            if let Action::Ask { show, .. } = action {
                *show = payload_of("`show`", &value)?;
            }
            Ok(())
        })
    }
}

impl Plan {
    fn open(self) -> Result<Stage, TaskError> {
        // A replay skips the work of a checkpoint, so it would never claim the operation.
        if !current_work().names().is_empty() {
            return Err(invalid(&self.name, "it is inside `once`; an operation is recorded by itself, so move it out"));
        }
        Ok(Stage::Open(Box::pin(self.job.open_operation(self.name, self.action?)?.end())))
    }
}

impl Stage {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Performed, TaskError>> {
        *self = match std::mem::replace(self, Self::Ended) {
            Self::Planned(plan) => plan.open()?,
            other => other,
        };
        let Self::Open(open) = self else { panic!("an operation was polled after it had ended") };
        let performed = ready!(open.as_mut().poll(context));
        *self = Self::Ended;
        Poll::Ready(Ok(performed))
    }
}

impl<T, K> Future for Operation<T, K> {
    type Output = Result<T, Failure>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let performed = ready!(self.stage.poll(context));
        let read = self.read.take().expect("an operation ends once");
        Poll::Ready(performed.and_then(read).map_err(Failure))
    }
}
