//! Reads the checkpoints of a task's conversation.

use serde::de::DeserializeOwned;

use super::unreadable;
use crate::bus::{Bus, Checkpoint};
use crate::chat::ToolOutput;
use crate::chat::checkpoints::{CallPlan, ModelTurn, model_checkpoint, output_checkpoint, plan_checkpoint, turn_name};
use crate::error::Result;
use crate::protocol::Address;

/// The conversation of a `model` agent's task, as that agent has stored it.
#[derive(Clone, Copy)]
pub(super) struct StoredConversation<'a> {
    pub bus: &'a Bus,
    pub address: &'a Address,
    pub agent: &'a str,
}

impl StoredConversation<'_> {
    /// The checkpoint of a call to the model, whose payloads are not loaded.
    pub async fn find_turn(self, turn: u32) -> Result<Option<Checkpoint>> {
        self.find(model_checkpoint(&turn_name("", turn))).await
    }

    pub async fn turn(self, turn: u32) -> Result<Option<ModelTurn>> {
        self.read(model_checkpoint(&turn_name("", turn))).await
    }

    pub async fn plan(self, turn: u32, call: usize) -> Result<Option<CallPlan>> {
        self.read(plan_checkpoint(&output_checkpoint(&turn_name("", turn), call))).await
    }

    pub async fn output(self, turn: u32, call: usize) -> Result<Option<ToolOutput>> {
        self.read(output_checkpoint(&turn_name("", turn), call)).await
    }

    async fn find(self, name: String) -> Result<Option<Checkpoint>> {
        self.bus.checkpoints().get_of(self.agent, self.address, &name).await
    }

    async fn read<T: DeserializeOwned>(self, name: String) -> Result<Option<T>> {
        let what = format!("checkpoint `{name}`");
        let Some(found) = self.find(name).await? else { return Ok(None) };
        let _held = self.bus.hold_in_memory(&self.address.root, &what, [found.value.clone()]).await?;
        found.value.parse().map(Some).map_err(|error| unreadable(&what, &error))
    }
}
