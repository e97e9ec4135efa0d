//! A session is a log of what each of its runs changed. It outlives those runs.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use super::Bus;
use super::names::{Store, Token};
use crate::error::{Error, Result};
use crate::protocol::{Cause, Changes, LEADER, Payload};

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The id of the TASK that asked for the run. A run that crashed may write twice, and only the first counts.
    seed: String,
    changes: Payload,
}

impl Bus {
    pub async fn add_to_session(&self, session: &str, seed: &str, changes: &Payload) -> Result<()> {
        // A copy, since the original may be stored under its run, and expires with it.
        let entry = Entry { seed: seed.to_owned(), changes: Payload::new(changes.value().clone()) };
        self.spill(&blob_root(session), vec![&entry.changes]).await?;
        self.put_record(&self.session_subject(session), &entry).await
    }

    /// Shows the changes of each run to `see`, oldest first.
    pub async fn read_session(&self, session: &str, mut see: impl FnMut(Changes)) -> Result<()> {
        let unreadable = |why: String| Error::unreadable(format!("cannot read session `{session}`: {why}"));
        let (subject, mut seen, mut from) = (self.session_subject(session), HashSet::new(), 0);
        loop {
            let page = self.scan(Store::Sessions, &subject, from, 64).await?;
            let Some(last) = page.last() else { return Ok(()) };
            from = last.sequence + 1;
            for raw in &page {
                match self.open_record::<Entry>(raw, &[LEADER]) {
                    Ok(entry) if seen.insert(entry.seed.clone()) => {
                        self.load(&blob_root(session), vec![&entry.changes]).await?;
                        see(entry.changes.parse().map_err(|error| unreadable(error.to_string()))?);
                    }
                    Ok(_) => {}
                    Err(refusal) if refusal.cause == Cause::UnknownVersion => return Err(unreadable(refusal.detail)),
                    Err(refusal) => self.note_junk(raw, &refusal).await,
                }
            }
        }
    }

    fn session_subject(&self, session: &str) -> String {
        self.names.subject(format_args!("session.{}", Token(session)))
    }
}

/// No run has a control character in its id, so no run's expiry reaches these.
fn blob_root(session: &str) -> String {
    format!("\n{session}")
}
