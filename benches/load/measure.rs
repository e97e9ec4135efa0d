//! Keeps a number of operations in flight, and times them.

use std::time::Instant;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub async fn measure(count: usize, in_flight: usize, operation: impl AsyncFn(usize) -> Outcome<()>) -> Outcome<Value> {
    let timed = async |number| {
        let began = Instant::now();
        operation(number).await.map(|()| began.elapsed().as_secs_f64() * 1e3)
    };
    let began = Instant::now();
    let mut times: Vec<f64> = stream::iter(0..count).map(timed).buffer_unordered(in_flight).try_collect().await?;
    let per_second = count as f64 / began.elapsed().as_secs_f64();
    times.sort_by(f64::total_cmp);
    Ok(json!({"per_second": per_second, "p50_ms": times[count / 2], "p99_ms": times[count * 99 / 100]}))
}
