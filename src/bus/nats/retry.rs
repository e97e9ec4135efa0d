//! Retrying a broker call through an outage. The `backoff` crate is unmaintained, so only this file uses it.

use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;

use crate::error::Result;

/// Repeats `call` until it succeeds, or returns an error that is not retryable. `what` names the action in the warning
/// that repeated failures cause.
pub(crate) async fn retry_forever<T, F: Future<Output = Result<T>>>(
    what: &str,
    mut call: impl FnMut() -> F,
) -> Result<T> {
    const MAX_PAUSE: Duration = Duration::from_secs(1);
    let schedule = || {
        ExponentialBackoffBuilder::new()
            .with_initial_interval(Duration::from_millis(20))
            .with_multiplier(2.0)
            .with_max_interval(MAX_PAUSE)
            .with_max_elapsed_time(None)
            .build()
    };
    let mut pauses = None;
    let mut failures = 0_u64;
    loop {
        // The call is boxed, or every future that awaits this one would be as large as the largest call that it may
        // make.
        let error = match Box::pin(call()).await {
            Err(error) if error.is_retryable() => error,
            result => return result,
        };
        failures += 1;
        if failures % 30 == 3 {
            tracing::warn!("cannot {what} yet, and will keep trying: {}", error.message());
        }
        let pause = pauses.get_or_insert_with(|| Box::new(schedule())).next_backoff();
        Box::pin(tokio::time::sleep(pause.unwrap_or(MAX_PAUSE))).await;
    }
}
