//! The text that one start of a handler has made, and the part of it that watchers do not have yet. No I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::Batch;
use crate::protocol::digest;
use crate::sync::lock;

/// The names of the checkpoints whose work is under way at some place in a handler, the outermost first.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Within(Arc<[String]>);

impl Within {
    pub fn and(&self, name: &str) -> Self {
        self.names().iter().cloned().chain([name.to_owned()]).collect()
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|known| known == name)
    }
}

impl FromIterator<String> for Within {
    fn from_iter<I: IntoIterator<Item = String>>(names: I) -> Self {
        Self(names.into_iter().collect())
    }
}

/// What watchers have of a task's text when its handler is suspended. It is part of a stored format.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct SentText {
    /// Of the last batch, or 0.
    sequence: u64,
    characters: u64,
    /// By digest: how often a chunk from outside any checkpoint is in the text. Chunks are matched by content and
    /// count, and not by position, since branches replay in any order.
    chunks: BTreeMap<String, u32>,
    /// The digests of the names of the checkpoints whose text is in it.
    checkpoints: BTreeSet<String>,
}

/// A handler's text on its way to the broker. No method waits.
///
/// The handler calls `emit`. Around the work of a checkpoint, the host calls `retract`, then `text_of` to store the
/// text with the checkpoint, and then `settle`. A replay calls only `settle`. The writer takes batches until `close`.
///
/// All the text of the start is kept, so that it can be sent again whenever watchers must drop a part of theirs.
pub(crate) struct OutgoingText {
    state: Mutex<State>,
    pub(super) changed: Notify,
}

#[derive(Default)]
struct State {
    pieces: Vec<(Within, String)>,
    bytes: u64,
    max_bytes: u64,
    /// Whether some text was left out because of `max_bytes`.
    is_cut: bool,
    /// The finished checkpoints whose text is in `pieces`.
    settled: BTreeSet<String>,
    /// By digest: how often this start has emitted a chunk outside any checkpoint.
    repeats: HashMap<String, u32>,
    /// What watchers have, or will have once the batch that the writer holds is stored.
    sent: SentText,
    unsent: VecDeque<String>,
    must_replace: bool,
    is_closed: bool,
}

impl Default for OutgoingText {
    fn default() -> Self {
        Self::new(SentText::default(), u64::MAX)
    }
}

impl OutgoingText {
    /// `sent` is from the suspension that this start ends, if there was one.
    pub fn new(sent: SentText, max_bytes: u64) -> Self {
        Self { state: Mutex::new(State { sent, max_bytes, ..State::default() }), changed: Notify::new() }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        if !state.is_closed {
            change(&mut state);
            self.changed.notify_one();
        }
    }

    pub fn emit(&self, within: &Within, text: &str) {
        self.change(|state| {
            // No replay repeats the work of a finished checkpoint, so what comes from inside one is always new.
            let is_new = !within.names().is_empty() || state.count_chunk(text);
            state.add(within, text, is_new);
        });
    }

    /// The text that the work of a checkpoint has made so far.
    pub fn text_of(&self, name: &str) -> String {
        lock(&self.state).text_of(name)
    }

    /// Takes back the text of a checkpoint's work, unless that work has finished.
    pub fn retract(&self, name: &str) {
        self.change(|state| {
            if !state.settled.contains(name) {
                state.remove(|within| within.has(name));
            }
        });
    }

    /// Takes back the text of all work that has not finished.
    pub fn retract_unfinished(&self) {
        self.change(|state| {
            let settled = state.settled.clone();
            state.remove(|within| within.names().first().is_some_and(|outermost| !settled.contains(outermost)));
        });
    }

    /// Takes back what an earlier start has sent and this one has not made, as after a deploy. Call it once the handler
    /// has returned, since until then a branch may still replay that.
    pub fn retract_unreplayed(&self) {
        self.change(|state| {
            let has_all_chunks = state.sent.chunks.iter().all(|(key, count)| state.repeats.get(key) == Some(count));
            if !has_all_chunks || state.sent.checkpoints.len() != state.settled.len() {
                state.start_over();
            }
        });
    }

    /// Makes sure that the text of a finished checkpoint is there, and only once.
    pub fn settle(&self, within: &Within, name: &str, text: &str) {
        self.change(|state| {
            if state.settled.contains(name) {
                return;
            }
            let has_made_it = state.text_of(name) == text;
            if !has_made_it {
                state.remove(|within| within.has(name));
            }
            if !text.is_empty() {
                state.settled.insert(name.to_owned());
                let is_new = state.sent.checkpoints.insert(short_digest(name));
                if !has_made_it {
                    state.add(&within.and(name), text, is_new);
                }
            }
        });
    }

    /// For a handler that starts again from its top after a crash.
    pub fn restart(&self) {
        self.change(|state| {
            state.pieces.clear();
            state.bytes = 0;
            state.settled.clear();
            state.repeats.clear();
            state.start_over();
        });
    }

    /// Ignores all further text. The writer ends once it has stored the rest.
    pub fn close(&self) {
        self.change(|state| state.is_closed = true);
    }

    pub fn is_cut(&self) -> bool {
        lock(&self.state).is_cut
    }

    /// Call it once the writer has ended. `None` if there has been no text.
    pub fn sent(&self) -> Option<SentText> {
        Some(lock(&self.state).sent.clone()).filter(|sent| *sent != SentText::default())
    }

    /// The chunks as they were emitted, for a test that has no writer.
    pub fn take_unsent(&self) -> Vec<String> {
        lock(&self.state).unsent.drain(..).collect()
    }

    pub(super) fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    pub(super) fn sequence(&self) -> u64 {
        lock(&self.state).sent.sequence
    }

    pub(super) fn confirm(&self, sequence: u64) {
        lock(&self.state).sent.sequence = sequence;
    }

    /// The subject ends at `sequence`, with something that this start does not know.
    pub(super) fn replace_after(&self, sequence: u64) {
        let mut state = lock(&self.state);
        state.start_over();
        state.sent.sequence = sequence;
        state.must_replace = true;
    }

    pub(super) fn take_batch(&self, max_bytes: usize) -> Option<Batch> {
        let mut state = lock(&self.state);
        let mut text = String::new();
        while let Some(next) = state.unsent.front_mut() {
            if text.len() + next.len() > max_bytes {
                let end = (0..=max_bytes - text.len()).rfind(|at| next.is_char_boundary(*at)).unwrap_or(0);
                text.extend(next.drain(..end));
                break;
            }
            text.push_str(next);
            state.unsent.pop_front();
        }
        let replaces = std::mem::take(&mut state.must_replace);
        let offset = state.sent.characters;
        state.sent.characters += text.chars().count() as u64;
        (replaces || !text.is_empty()).then_some(Batch { replaces, offset, text })
    }
}

impl State {
    /// Returns whether watchers lack the chunk.
    fn count_chunk(&mut self, text: &str) -> bool {
        let key = short_digest(text);
        let repeats = self.repeats.entry(key.clone()).or_default();
        *repeats += 1;
        let count = self.sent.chunks.entry(key).or_default();
        let is_new = *repeats > *count;
        *count = (*count).max(*repeats);
        is_new
    }

    fn add(&mut self, within: &Within, text: &str, is_new: bool) {
        self.is_cut |= self.bytes + text.len() as u64 > self.max_bytes;
        if self.is_cut || text.is_empty() {
            return;
        }
        self.bytes += text.len() as u64;
        match self.pieces.last_mut() {
            Some((last, piece)) if last == within => piece.push_str(text),
            _ => self.pieces.push((within.clone(), text.to_owned())),
        }
        if is_new {
            self.unsent.push_back(text.to_owned());
        }
    }

    fn text_of(&self, name: &str) -> String {
        self.pieces.iter().filter(|(within, _)| within.has(name)).map(|(_, piece)| piece.as_str()).collect()
    }

    fn remove(&mut self, is_unwanted: impl Fn(&Within) -> bool) {
        let removed: Vec<_> = self.pieces.extract_if(.., |(within, _)| is_unwanted(within)).collect();
        for (within, piece) in &removed {
            self.bytes -= piece.len() as u64;
            within.names().iter().for_each(|name| _ = self.settled.remove(name));
        }
        if !removed.is_empty() {
            self.start_over();
        }
    }

    /// Has watchers drop what they have, and queues all that this start has made.
    fn start_over(&mut self) {
        self.must_replace |= self.sent.characters > 0;
        self.unsent = self.pieces.iter().map(|(_, piece)| piece.clone()).collect();
        self.sent = SentText {
            sequence: self.sent.sequence,
            characters: 0,
            chunks: self.repeats.iter().map(|(key, count)| (key.clone(), *count)).collect(),
            checkpoints: self.settled.iter().map(|name| short_digest(name)).collect(),
        };
    }
}

fn short_digest(text: &str) -> String {
    digest(text.as_bytes())[..12].to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(names: &[&str]) -> Within {
        names.iter().map(|name| (*name).to_owned()).collect()
    }

    /// Gives a watcher all the batches, and returns how often it had to drop its text.
    fn deliver(text: &OutgoingText, watcher: &mut String) -> usize {
        let mut resets = 0;
        while let Some(batch) = text.take_batch(5) {
            if batch.replaces {
                watcher.clear();
                resets += 1;
            }
            assert_eq!(batch.offset, watcher.chars().count() as u64);
            assert!(batch.text.len() <= 5);
            watcher.push_str(&batch.text);
        }
        resets
    }

    fn resumed(text: &OutgoingText) -> OutgoingText {
        OutgoingText::new(text.sent().unwrap(), u64::MAX)
    }

    #[test]
    fn a_resume_sends_only_what_is_new_in_whatever_order_it_replays() {
        let (first, mut watcher) = (OutgoingText::default(), String::new());
        ["é🙂🙂 ", "b ", "b "].iter().for_each(|chunk| first.emit(&within(&[]), chunk));
        first.emit(&within(&["call"]), "said ");
        first.settle(&within(&[]), "call", "said ");
        deliver(&first, &mut watcher);
        let second = resumed(&first);
        second.settle(&within(&[]), "call", "said ");
        ["b ", "b ", "é🙂🙂 ", "b "].iter().for_each(|chunk| second.emit(&within(&[]), chunk));
        second.retract_unreplayed();
        assert_eq!((deliver(&second, &mut watcher), &*watcher), (0, "é🙂🙂 b b said b "));
    }

    #[test]
    fn a_replay_that_says_something_else_ends_with_only_that() {
        let (first, mut watcher) = (OutgoingText::default(), String::new());
        first.emit(&within(&[]), "at noon");
        deliver(&first, &mut watcher);
        let second = resumed(&first);
        second.emit(&within(&[]), "at night");
        second.retract_unreplayed();
        assert_eq!((deliver(&second, &mut watcher), &*watcher), (1, "at night"));
    }

    #[test]
    fn a_conflict_in_the_middle_of_a_replay_loses_neither_half() {
        let (first, mut watcher) = (OutgoingText::default(), String::new());
        ["a", "b"].iter().for_each(|chunk| first.emit(&within(&[]), chunk));
        first.settle(&within(&[]), "call", "c");
        deliver(&first, &mut watcher);
        watcher.push_str("from a start that crashed");
        let second = resumed(&first);
        second.emit(&within(&[]), "a");
        second.replace_after(7);
        second.emit(&within(&[]), "b");
        second.settle(&within(&[]), "call", "c");
        assert_eq!((deliver(&second, &mut watcher), &*watcher), (1, "abc"));
    }

    #[test]
    fn work_that_is_done_again_loses_its_text_and_keeps_that_of_its_finished_parts() {
        let (text, mut watcher) = (OutgoingText::default(), String::new());
        text.emit(&within(&[]), "start ");
        text.emit(&within(&["outer", "inner"]), "inner ");
        text.settle(&within(&["outer"]), "inner", "inner ");
        text.emit(&within(&["outer"]), "cut o");
        text.emit(&within(&["beside"]), "failed ");
        deliver(&text, &mut watcher);
        text.retract("outer");
        text.settle(&within(&["outer"]), "inner", "inner ");
        text.emit(&within(&["outer"]), "whole");
        assert_eq!(text.text_of("outer"), "inner whole");
        text.settle(&within(&[]), "outer", "inner whole");
        text.retract_unfinished();
        assert_eq!((deliver(&text, &mut watcher), &*watcher), (1, "start inner whole"));
    }

    #[test]
    fn the_checkpoint_of_another_copy_replaces_what_this_one_has_made() {
        let (text, mut watcher) = (OutgoingText::default(), String::new());
        text.emit(&within(&["call"]), "mine");
        deliver(&text, &mut watcher);
        text.settle(&within(&[]), "call", "theirs");
        text.settle(&within(&[]), "call", "theirs");
        assert_eq!((deliver(&text, &mut watcher), &*watcher), (1, "theirs"));
    }

    #[test]
    fn text_that_nobody_has_seen_is_dropped_without_a_reset() {
        let (text, mut watcher) = (OutgoingText::default(), String::new());
        text.emit(&within(&[]), "lost");
        text.restart();
        text.emit(&within(&[]), "kept");
        assert_eq!((deliver(&text, &mut watcher), &*watcher), (0, "kept"));
    }

    #[test]
    fn the_text_ends_at_its_limit_and_has_no_hole() {
        let (text, mut watcher) = (OutgoingText::new(SentText::default(), 6), String::new());
        ["abcd", "efgh", "i"].iter().for_each(|chunk| text.emit(&within(&[]), chunk));
        deliver(&text, &mut watcher);
        assert_eq!((&*watcher, text.is_cut()), ("abcd", true));
    }
}
