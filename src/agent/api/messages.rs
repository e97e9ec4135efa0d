//! Messages and memory, as a Rust handler sees them.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use super::reply::Failure;
use super::task::Task;
use crate::mail::{Memory, Standing, Talk};
use crate::protocol::Message;

impl<I> Task<I> {
    /// Sends a message. Success means only that the message is queued. If another attempt at this task sends the same
    /// message, it is not sent again.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # async fn ask(task: muster::Task<()>) -> Result<(), muster::Failure> {
    /// let question = task.talk(muster::Talk::question("eve", "Is there water nearby?")).await?;
    /// let reply = task.await_reply(&question, Duration::from_secs(30)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn talk(&self, talk: Talk) -> Result<Message, Failure> {
        let _working = self.job.activity.operations.other_work();
        self.job.talk(&json!(talk), None).await.map_err(Failure)
    }

    /// The first reply to a message that this agent has sent, or `None` if none comes in time. The task's own
    /// timeout is paused during the wait.
    pub async fn await_reply(&self, question: &Message, timeout: Duration) -> Result<Option<Message>, Failure> {
        let _working = self.job.activity.operations.other_work();
        self.job.await_reply(&question.id, timeout).await.map_err(Failure)
    }

    /// All of this agent's memories, oldest first.
    pub async fn memories(&self) -> Result<Vec<Memory>, Failure> {
        let _working = self.job.activity.operations.other_work();
        self.job.memories(usize::MAX).await.map_err(Failure)
    }

    /// Marks one of this agent's memories as verified or refuted.
    pub async fn mark(&self, message_id: &str, status: Standing) -> Result<Memory, Failure> {
        let _working = self.job.activity.operations.other_work();
        self.job.mark(message_id, status, None).await.map_err(Failure)
    }

    /// The current tick of the system's logical clock.
    pub async fn tick(&self) -> Result<u64, Failure> {
        let _working = self.job.activity.operations.other_work();
        self.job.tick().await.map_err(Failure)
    }
}

impl Task<Message> {
    /// Keeps the message that is being handled as an unverified memory. Only the handler of a message may call this.
    pub async fn remember(&self) -> Result<Memory, Failure> {
        self.job.remember(None).await.map_err(Failure)
    }

    /// Starts a run of a target in the agent's `may_start`, and returns the run's id. Only the handler of a message may
    /// call this.
    pub async fn start(&self, target: &str, input: impl Serialize) -> Result<String, Failure> {
        self.job.start(target, serde_json::to_value(input).map_err(Failure::permanent)?).await.map_err(Failure)
    }
}
