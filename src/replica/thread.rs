//! The thread that holds a replica's connection, pulls its work, renews its leases and sends its heartbeats. No
//! handler runs on this thread, so a handler that blocks cannot delay any of that.

use std::sync::OnceLock;

use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// Starts a future on the thread. Dropping the handle stops it.
pub(super) fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> AbortOnDropHandle<T> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    let start = || Builder::new_multi_thread().worker_threads(1).thread_name("muster-leases").enable_all().build();
    AbortOnDropHandle::new(RUNTIME.get_or_init(|| start().expect("the system allows one more thread")).spawn(future))
}

/// Runs a future on the thread, and passes on its panic.
pub(super) async fn run<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    spawn(future).await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
