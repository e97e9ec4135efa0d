//! A string that streams in pieces. A server that counts in UTF-16 may cut it inside a surrogate pair.

use serde_bytes::ByteBuf;

use crate::chat::RawJson;

/// What becomes of half a pair that stays alone.
#[derive(Debug, Clone, Copy, Default)]
pub(super) enum LoneHalf {
    /// By U+FFFD, in prose.
    #[default]
    Replaced,
    /// As `\ud83d`, in JSON text, whose reader then refuses it with its path.
    Escaped,
}

#[derive(Default)]
pub(super) struct Joiner {
    lone: LoneHalf,
    /// The half that ended the last piece.
    held: Option<u16>,
}

impl Joiner {
    pub fn new(lone: LoneHalf) -> Self {
        Self { lone, held: None }
    }

    /// The text that this piece completes. What is not a string is no piece.
    pub fn push(&mut self, piece: RawJson) -> String {
        // Read as bytes, a half comes in three of them, as if it were a character.
        let bytes = piece.is_string().then(|| serde_json::from_str::<ByteBuf>(piece.as_written()).ok());
        let bytes = bytes.flatten().unwrap_or_default();
        let (mut text, mut rest) = (String::new(), bytes.as_slice());
        while let Some(whole) = rest.utf8_chunks().next().map(|chunk| chunk.valid()) {
            if !whole.is_empty() {
                text.extend([&self.finish(), whole]);
            }
            let Some(([_, upper, lower], after)) = rest[whole.len()..].split_first_chunk() else { break };
            let half = 0xd000 | u16::from(upper & 0x3f) << 6 | u16::from(lower & 0x3f);
            match self.held.and_then(|first| String::from_utf16(&[first, half]).ok()) {
                Some(pair) => {
                    text += &pair;
                    self.held = None;
                }
                None => {
                    text += &self.finish();
                    self.held = Some(half);
                }
            }
            rest = after;
        }
        text
    }

    /// What stands for the half that is still held, if there is one.
    pub fn finish(&mut self) -> String {
        match (self.held.take(), self.lone) {
            (None, _) => String::new(),
            (Some(_), LoneHalf::Replaced) => char::REPLACEMENT_CHARACTER.into(),
            (Some(half), LoneHalf::Escaped) => format!("\\u{half:04x}"),
        }
    }
}
