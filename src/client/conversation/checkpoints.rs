//! Reads the checkpoints of a task's conversation.

use serde::de::DeserializeOwned;

use crate::bus::Bus;
use crate::chat::ToolOutput;
use crate::chat::checkpoints::{CallPlan, ModelTurn, model_checkpoint, output_checkpoint, plan_checkpoint, turn_name};
use crate::error::{Error, Result};
use crate::protocol::Address;

/// One conversation of a task, as its agent has stored it.
#[derive(Clone, Copy)]
pub(super) struct StoredConversation<'a> {
    pub bus: &'a Bus,
    pub address: &'a Address,
    pub agent: &'a str,
    pub name: &'a str,
}

impl StoredConversation<'_> {
    pub async fn turn(self, turn: u32) -> Result<Option<ModelTurn>> {
        self.read(model_checkpoint(&turn_name(self.name, turn))).await
    }

    pub async fn plan(self, turn: u32, call: usize) -> Result<Option<CallPlan>> {
        self.read(plan_checkpoint(&output_checkpoint(&turn_name(self.name, turn), call))).await
    }

    pub async fn output(self, turn: u32, call: usize) -> Result<Option<ToolOutput>> {
        self.read(output_checkpoint(&turn_name(self.name, turn), call)).await
    }

    async fn read<T: DeserializeOwned>(self, name: String) -> Result<Option<T>> {
        let Some(found) = self.bus.checkpoints().get_of(self.agent, self.address, &name).await? else {
            return Ok(None);
        };
        let what = format!("checkpoint `{name}`");
        let _held = self.bus.hold_in_memory(&self.address.root, &what, [found.value.clone()]).await?;
        found.value.parse().map(Some).map_err(|error| Error::unreadable(format!("{what} cannot be read: {error}")))
    }
}
