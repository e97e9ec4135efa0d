//! How an owner takes a handler's requests for operations, and sends the handler's replica their journal.
//!
//! None of this is stored. A new owner knows no reader until the replica asks again, which it does as long as it waits.

use std::collections::HashMap;

use super::Owner;
use super::mailbox::Batch;
use crate::bus::retry_forever;
use crate::error::{ErrorKind, Result};
use crate::protocol::{Address, Operations, Payload, TaskError, code};
use crate::run::Input;
use crate::text::clip;

/// The replicas that follow a journal, by the task's number and the replica's id. A task has two while a replica that
/// has lost its lease still runs the handler.
pub(super) type JournalReaders = HashMap<(usize, String), JournalReader>;

pub(super) struct JournalReader {
    attempt: u32,
    /// How many entries the replica has been sent.
    position: usize,
    /// Whether it has asked since it was last sent a page.
    wants_reply: bool,
}

impl Owner {
    pub(super) async fn handle_operations(
        &mut self,
        task: usize,
        address: &Address,
        operations: Operations,
        batch: &mut Batch,
    ) -> Result<()> {
        let Operations { replica, seen, requests } = operations;
        let attempt = address.attempt;
        let fresh = JournalReader { attempt, position: seen, wants_reply: true };
        match self.journal_readers.get_mut(&(task, clip(&replica, 200))) {
            Some(reader) if reader.attempt == attempt && !requests.is_empty() => reader.wants_reply = true,
            _ => _ = self.journal_readers.insert((task, clip(&replica, 200)), fresh),
        }
        for request in &requests {
            for payload in request.action.payloads() {
                if let Some(why) = self.why_unusable(&address.root, payload).await? {
                    let cause = format!("a value of the operation `{}` was refused: {why}", clip(&request.name, 128));
                    batch.inputs.push(Input::Fail(TaskError::permanent(code::REFUSED, cause)));
                    return Ok(());
                }
            }
        }
        if !requests.is_empty() {
            batch.inputs.push(Input::Requested { task, attempt, requests });
        }
        Ok(())
    }

    /// A replica checks what it sends, so this finds something only if that replica is faulty, or has other limits.
    async fn why_unusable(&self, root: &str, payload: &Payload) -> Result<Option<String>> {
        let bus = &self.leader.bus;
        if let Err(why) = bus.limits.admit_size(payload.size()) {
            return Ok(Some(format!("it {why}")));
        }
        match retry_forever("check an operation", || bus.blobs().find_lossy_value(root, payload)).await {
            Ok(lossy) => Ok(lossy.map(|lossy| lossy.to_string())),
            Err(error) if error.kind() == ErrorKind::Unreadable => Ok(Some(error.message().to_owned())),
            Err(error) => Err(error),
        }
    }

    /// Sends each reader what its journal has gained. Call it only when all events that add to a journal are logged.
    pub(super) async fn send_journals(&mut self) {
        let run = &self.run;
        self.journal_readers.retain(|(task, _), reader| run.is_in_flight(*task, reader.attempt));
        let mut sends = Vec::new();
        for ((task, replica), reader) in &mut self.journal_readers {
            if std::mem::take(&mut reader.wants_reply) || reader.position < run.journal_length(*task) {
                let page = run.journal_page(*task, reader.position);
                reader.position = page.from + page.entries.len();
                let live = self.leader.bus.live();
                sends.push(
                    async move { live.send_journal(run.agent_of(*task), replica, &run.address(*task), page).await },
                );
            }
        }
        futures_util::future::join_all(sends).await;
    }
}
