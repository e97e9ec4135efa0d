//! Passes a running handler's notes on to the leader, and stores its text.

use tokio::sync::{Notify, mpsc};

use crate::bus::{Bus, OutgoingText, TextWriter};
use crate::protocol::{Address, Body, Progress};

/// Returns once `ended` is notified, `text` is closed, and all that was reported before is sent.
pub(super) async fn relay_progress(
    bus: &Bus,
    address: &Address,
    mut notes: mpsc::Receiver<Progress>,
    text: &OutgoingText,
    is_first_start: bool,
    ended: &Notify,
) {
    let send = |progress| bus.live().send_to_leader(address, Body::Progress(progress));
    let relay_notes = async {
        loop {
            tokio::select! {
                biased;
                () = ended.notified() => break,
                Some(note) = notes.recv() => send(note).await,
            }
        }
        // A thread that the handler has left behind must not keep this going.
        notes.close();
        while let Ok(note) = notes.try_recv() {
            send(note).await;
        }
    };
    let store_text = async {
        let mut writer = TextWriter::new(bus, address, text, is_first_start);
        while address.is_in_run()
            && let Some(announcements) = writer.store_next().await
        {
            for announcement in announcements {
                send(announcement).await;
            }
        }
    };
    tokio::join!(relay_notes, store_text);
}
