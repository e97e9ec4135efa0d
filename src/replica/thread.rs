//! The thread that holds a replica's connection, pulls its work, renews its leases and sends its heartbeats. No work
//! runs on it, so nothing that a task does can delay those.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

pub(super) fn spawn<T: Send + 'static>(chore: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    let start = || Builder::new_multi_thread().worker_threads(1).thread_name("muster-leases").enable_all().build();
    AbortOnDropHandle::new(RUNTIME.get_or_init(|| start().expect("the system allows one more thread")).spawn(chore))
}

/// Runs a future there, and passes on its panic.
pub(super) async fn run<T: Send + 'static>(chore: impl Future<Output = T> + Send + 'static) -> T {
    spawn(chore).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
