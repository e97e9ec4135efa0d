//! Finding and erasing the messages between agents that runs have sent.
//!
//! Whatever an agent has said while it handled such a message may quote it, so those messages count too. A run that an
//! agent has started because of one is a run of its own, and stays.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use crate::bus::{Bus, Receipt};
use crate::error::Result;
use crate::mail::MessageEvent;

/// A message, with the message in whose handler it was sent, unless one of the runs has sent it.
struct Sent {
    id: String,
    because_of: Option<String>,
}

/// The ids of the messages that the runs have caused, each after the one that has led to it. What stays of them is
/// noted in the receipt.
pub(super) async fn sent_by(bus: &Bus, runs: &BTreeSet<String>, receipt: &mut Receipt) -> Result<Vec<String>> {
    let select = |MessageEvent { event, message_id: id, cause, .. }| match (event.as_str(), cause.run_id) {
        ("queued" | "rejected", Some(run)) if runs.contains(&run) => Some(Sent { id, because_of: None }),
        // A handler's message that is refused gets no `sent` event on the message that has led to it.
        ("rejected", None) => cause.message_id.map(|cause| Sent { id, because_of: Some(cause) }),
        _ => None,
    };
    let (direct, rejected): (Vec<Sent>, Vec<Sent>) =
        bus.mail().search_events(select).await?.into_iter().partition(|sent| sent.because_of.is_none());
    let mut ids: IndexSet<String> = direct.into_iter().map(|sent| sent.id).collect();
    let mut next = 0;
    while let Some(id) = ids.get_index(next).cloned() {
        next += 1;
        ids.extend(rejected.iter().filter(|sent| sent.because_of.as_ref() == Some(&id)).map(|sent| sent.id.clone()));
        for (agent, MessageEvent { event, cause, detail, .. }) in bus.mail().events_of(&id).await? {
            match event.as_str() {
                "sent" if cause.run_id.is_none() => ids.extend(detail),
                "started" => receipt.started_runs.extend(detail.filter(|run| !runs.contains(run))),
                "remembered" => _ = receipt.remembered_by.insert(agent),
                _ => {}
            }
        }
    }
    Ok(ids.into_iter().collect())
}

/// Takes the messages out of their inboxes, and removes their records. The last goes first, so that after an
/// interruption the remaining ones can still be found.
pub(super) async fn erase(bus: &Bus, ids: &[String]) -> Result<()> {
    if ids.is_empty() {
        return Ok(());
    }
    for sequence in bus.eraser().queued_messages(&ids.iter().cloned().collect()).await? {
        bus.eraser().remove_from_inbox(sequence).await?;
    }
    for id in ids.iter().rev() {
        bus.mail().erase(id).await?;
    }
    Ok(())
}
