//! Joins a string that streams in pieces. A server that counts in UTF-16 may cut the string inside a surrogate pair.

use serde_bytes::ByteBuf;

use crate::chat::RawJson;

/// What to do with half of a surrogate pair whose other half never comes.
#[derive(Debug, Clone, Copy, Default)]
pub(super) enum LoneHalf {
    /// Replace it by U+FFFD. This is for prose.
    #[default]
    Replaced,
    /// Write it as an escape, such as `\ud83d`. This is for JSON text, whose parser then refuses it and names its path.
    Escaped,
}

#[derive(Default)]
pub(super) struct PieceJoiner {
    lone: LoneHalf,
    /// The half that ended the last piece.
    held: Option<u16>,
}

impl PieceJoiner {
    pub fn new(lone: LoneHalf) -> Self {
        Self { lone, held: None }
    }

    /// Returns the text that is complete with this piece. A piece that is not a JSON string is ignored.
    pub fn push(&mut self, piece: RawJson) -> String {
        if !piece.is_string() {
            return String::new();
        }
        // When serde reads a string as bytes, it encodes a lone half in three bytes, as if it were a character.
        let bytes = serde_json::from_str::<ByteBuf>(piece.as_written()).unwrap_or_default();
        let mut text = String::new();
        let mut rest = bytes.as_slice();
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

    /// Returns the replacement for the half that is still held, or an empty string if there is none.
    pub fn finish(&mut self) -> String {
        match (self.held.take(), self.lone) {
            (None, _) => String::new(),
            (Some(_), LoneHalf::Replaced) => char::REPLACEMENT_CHARACTER.into(),
            (Some(half), LoneHalf::Escaped) => format!("\\u{half:04x}"),
        }
    }
}
