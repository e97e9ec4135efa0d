//! What the host hands to any kind of handler.

use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::protocol::{Address, ContractId, Outcome, Payload, Progress, TaskContext};
use crate::telemetry::TraceParent;
use crate::text::clip;

/// Must return soon after the job is cancelled; one that does not is left behind.
pub(super) type Handler = Box<dyn Fn(Job) -> BoxFuture<'static, Outcome> + Send + Sync>;

/// One attempt, with its input checked and lifted.
#[derive(Clone)]
pub(super) struct Job {
    pub address: Address,
    pub step: Option<String>,
    pub input: Payload,
    pub contract: Option<ContractId>,
    pub context: TaskContext,
    pub trace: TraceParent,
    pub setting: Arc<Setting>,
    pub progress: mpsc::Sender<Progress>,
    pub cancelled: CancellationToken,
}

/// What every job of a replica shares.
#[derive(Default)]
pub(super) struct Setting {
    pub config: Value,
    pub dir: PathBuf,
}

impl Job {
    /// Progress is not stored, and a handler must never wait for it: what does not fit the queue is dropped.
    pub fn report(&self, fraction: Option<f64>, note: &str) {
        let fraction = fraction.filter(|fraction| fraction.is_finite()).map(|fraction| fraction.clamp(0.0, 1.0));
        let _ = self.progress.try_send(Progress { fraction, note: Some(clip(note, 2000)), ..Progress::default() });
    }
}
