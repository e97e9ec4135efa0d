//! Builds the lines that the host writes to a worker. No I/O.

use std::collections::VecDeque;

use serde::Serialize;
use serde_json::{Value, json};

use crate::agent::host::job::Job;
use crate::protocol::Blob;

/// The large values that a worker process has been sent and still keeps, with the most recently used at the back.
#[derive(Default)]
pub(super) struct Cache(VecDeque<Blob>);

impl Cache {
    const MAX_VALUES: usize = 256;
    const MAX_BYTES: u64 = 32 << 20;
    /// A job's request and steps stay cached whatever their size. Otherwise they would be sent again for each item of a
    /// `for_each`.
    const MIN_VALUES: usize = 2;

    /// Returns whether the value is new, and so has to be sent.
    fn insert(&mut self, blob: &Blob) -> bool {
        let known = self.0.iter().rposition(|known| known == blob).and_then(|index| self.0.remove(index));
        self.0.push_back(blob.clone());
        known.is_none()
    }

    /// Removes and returns the values that no longer fit.
    fn trim(&mut self) -> Vec<Blob> {
        let mut bytes = 0;
        let newest_first = self.0.iter().rev().take(Self::MAX_VALUES);
        let fitting = newest_first.take_while(|blob| {
            bytes += blob.size;
            bytes <= Self::MAX_BYTES
        });
        let excess = self.0.len().saturating_sub(fitting.count().max(Self::MIN_VALUES));
        self.0.drain(..excess).collect()
    }
}

/// The lines that start a job, in order. `kind` is `task` or `message`, and `cache` is `None` if the worker keeps no
/// values.
pub(super) fn start(kind: &str, id: u64, job: &Job, mut cache: Option<&mut Cache>) -> Vec<String> {
    let mut rest = job.context_json();
    rest["task_id"] = job.address.task.as_str().into();
    rest["attempt"] = job.attempt().into();
    rest["traceparent"] = job.trace.to_string().into();
    // The handler of a message has no run under which a log could be stored.
    rest["log"] = job.address.is_in_run().into();
    // The large parts are available as JSON text already, so that text is spliced in.
    let mut line = format!(r#"{{"type":"{kind}","id":{id},"input":{},"#, &*job.input.text());
    let mut lines = Vec::new();
    for (key, part) in [("request", &job.context.request), ("steps", &job.context.steps)] {
        let (Some(cache), Some(blob)) = (cache.as_deref_mut(), part.blob()) else {
            line += &format!(r#""{key}":{},"#, &*part.text());
            continue;
        };
        let digest = json!(blob.digest);
        if cache.insert(blob) {
            lines.push(format!(r#"{{"type":"cache","digest":{digest},"value":{}}}"#, &*part.text()));
        }
        rest["cached"][key] = digest;
    }
    lines.push(line + &rest.to_string()[1..]);
    let evicted = cache.map(Cache::trim).unwrap_or_default();
    lines.extend(evicted.iter().map(|blob| json!({"type": "evict", "digest": blob.digest}).to_string()));
    lines
}

pub(super) fn cancel(id: u64) -> String {
    json!({"type": "cancel", "id": id}).to_string()
}

pub(super) fn suspend(id: u64) -> String {
    json!({"type": "cancel", "id": id, "suspend": true}).to_string()
}

pub(super) fn answer(id: u64, call: u64, answer: Result<Value, impl Serialize>) -> String {
    let (key, value) = answer.map_or_else(|error| ("error", json!(error)), |value| ("value", value));
    json!({"type": "answer", "id": id, "call": call, key: value}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_bounded_and_evicts_what_was_used_longest_ago() {
        let blob = |number: usize, size: u64| Blob { digest: number.to_string(), size };
        let mut cache = Cache::default();
        assert!((0..Cache::MAX_VALUES).all(|number| cache.insert(&blob(number, 1))));
        assert!(!cache.insert(&blob(0, 1)) && cache.trim().is_empty());
        assert!(cache.insert(&blob(1000, 1)));
        assert_eq!(cache.trim(), [blob(1, 1)]);

        let huge = [blob(1001, Cache::MAX_BYTES), blob(1002, Cache::MAX_BYTES)];
        assert!(huge.iter().all(|blob| cache.insert(blob)));
        assert_eq!(cache.trim().len(), Cache::MAX_VALUES);
        assert_eq!(cache.0, huge);
    }
}
