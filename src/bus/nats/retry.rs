//! Retrying a broker call without end. The only module that names the `backoff` crate, which is unmaintained.

use std::time::Duration;

use backoff::ExponentialBackoffBuilder;
use backoff::backoff::Backoff;

use crate::error::Result;

/// Repeats `call` until it succeeds, or fails in a way that repeating cannot mend.
pub(crate) async fn retry_forever<T, F: Future<Output = Result<T>>>(
    what: &str,
    mut call: impl FnMut() -> F,
) -> Result<T> {
    const LONGEST: Duration = Duration::from_secs(1);
    let schedule = || {
        ExponentialBackoffBuilder::new()
            .with_initial_interval(Duration::from_millis(20))
            .with_multiplier(2.0)
            .with_max_interval(LONGEST)
            .with_max_elapsed_time(None)
            .build()
    };
    let (mut pauses, mut failures) = (None, 0_u64);
    loop {
        // On the heap, or every future that waits for this one would be as large as the largest call that it may make.
        let error = match Box::pin(call()).await {
            Err(error) if error.is_retryable() => error,
            settled => return settled,
        };
        failures += 1;
        if failures % 30 == 3 {
            tracing::warn!("cannot {what} yet, and will keep trying: {}", error.message());
        }
        let pause = pauses.get_or_insert_with(|| Box::new(schedule())).next_backoff();
        Box::pin(tokio::time::sleep(pause.unwrap_or(LONGEST))).await;
    }
}
