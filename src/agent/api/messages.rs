//! Messages and memory, as a Rust handler sees them.

use std::time::Duration;

use serde::Serialize;
use serde_json::json;

use crate::agent::{Failure, Task};
use crate::mail::{Memory, Standing, Talk};
use crate::protocol::Message;

impl<I> Task<I> {
    /// Sends a message. Success means that it is queued, and no more. Another attempt at this task that says the
    /// same does not send it again.
    ///
    /// ```no_run
    /// # use std::time::Duration;
    /// # async fn ask(task: muster::Task<()>) -> Result<(), muster::Failure> {
    /// let question = task.talk(muster::Talk::question("eve", "Is there water nearby?")).await?;
    /// let reply = task.await_reply(&question, Duration::from_secs(30)).await?;
    /// # Ok(()) }
    /// ```
    pub async fn talk(&self, talk: Talk) -> Result<Message, Failure> {
        self.job.talk(&json!(talk), None).await.map_err(Failure)
    }

    /// The first reply to a message that this agent has sent, or `None` if none comes in time. The task's own
    /// timeout stands still meanwhile.
    pub async fn await_reply(&self, question: &Message, timeout: Duration) -> Result<Option<Message>, Failure> {
        self.job.await_reply(&question.id, timeout).await.map_err(Failure)
    }

    /// Everything that this agent has kept, oldest first.
    pub async fn memories(&self) -> Result<Vec<Memory>, Failure> {
        self.job.memories(usize::MAX).await.map_err(Failure)
    }

    /// Says of one of this agent's memories that it is verified or refuted.
    pub async fn mark(&self, message_id: &str, status: Standing) -> Result<Memory, Failure> {
        self.job.mark(message_id, status, None).await.map_err(Failure)
    }

    /// Where the system's logical clock stands.
    pub async fn tick(&self) -> Result<u64, Failure> {
        self.job.tick().await.map_err(Failure)
    }
}

impl Task<Message> {
    /// In the handler of a message: keeps it as a memory, which is unverified.
    pub async fn remember(&self) -> Result<Memory, Failure> {
        self.job.remember(None).await.map_err(Failure)
    }

    /// In the handler of a message: starts a run of one of the agent's `may_start`, and returns its id.
    pub async fn start(&self, target: &str, input: impl Serialize) -> Result<String, Failure> {
        self.job.start(target, serde_json::to_value(input).map_err(Failure::permanent)?).await.map_err(Failure)
    }
}
