//! Detects the encoding of a text file, and decodes it.
//!
//! A byte order mark decides the encoding. Without one, UTF-16 is recognised by its zero bytes. Any other file is UTF-8
//! if all of it is valid UTF-8. It is Windows-1252, which includes Latin-1, if it has no UTF-8 beyond ASCII and could
//! be Western text.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};

/// The bytes to which Windows-1252 gives no character.
const UNASSIGNED: &[u8] = b"\x81\x8d\x8f\x90\x9d";
/// Quotation marks, dashes, the ellipsis, the bullet and the no-break space, which may stand beside any letter.
const PUNCTUATION: &[u8] = b"\x84\x85\x91\x92\x93\x94\x95\x96\x97\xa0\xab\xbb";
/// A run of this many different non-ASCII letters shows that a text is not Western. Western words do not have so many
/// accented letters in a row, but words in other scripts do.
const FOREIGN_RUN: usize = 4;

/// Why bytes cannot be read as text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Undecodable {
    #[error("it is binary, not text")]
    Binary,
    #[error("it has a zero byte, which text does not")]
    Zero { line: usize },
    #[error("it is in UTF-32")]
    Utf32,
    #[error("it is in UTF-16, but a character is cut in half")]
    BrokenUtf16,
    #[error("the byte 0x{byte:02X} is not UTF-8, though other characters are")]
    StrayByte { line: usize, byte: u8 },
    #[error("the text at the byte 0x{byte:02X} is neither UTF-8 nor Windows-1252")]
    OtherEncoding { line: usize, byte: u8 },
}

impl Undecodable {
    /// Describes the error, with its line if it has one.
    pub fn located(&self) -> String {
        match self {
            Self::Zero { line } | Self::StrayByte { line, .. } | Self::OtherEncoding { line, .. } => {
                format!("line {line}: {self}")
            }
            _ => self.to_string(),
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::StrayByte { .. } => "type that character again, and save the file as UTF-8",
            _ => "save it as text in UTF-8",
        }
    }
}

/// Decodes a text file as editors save them: UTF-8 or UTF-16 with or without a byte order mark, or Latin-1
/// (Windows-1252). In a file that mixes UTF-8 with Latin-1 bytes, each is read as what it is. Line ends become `\n`.
/// Returns `None` for a binary file, for broken UTF-16, and for text that is plainly in some other encoding.
///
/// ```
/// assert_eq!(muster::decode_text(b"caf\xe9\r\n").as_deref(), Some("café\n"));
/// assert_eq!(muster::decode_text(b"Zo\xc3\xab's caf\xe9").as_deref(), Some("Zoë's café"));
/// assert_eq!(muster::decode_text(b"\x89PNG\r\n\x1a\n\0\0\0\r"), None);
/// ```
pub fn decode_text(bytes: &[u8]) -> Option<String> {
    match decode(bytes) {
        Err(Undecodable::StrayByte { .. }) => {
            let mut text = String::with_capacity(bytes.len());
            for chunk in bytes.utf8_chunks() {
                text += chunk.valid();
                text += &WINDOWS_1252.decode_without_bom_handling(chunk.invalid()).0;
            }
            finish(text.trim_start_matches('\u{feff}').into()).ok()
        }
        decoded => decoded.ok(),
    }
}

/// Like [`decode_text`], but it says what is wrong, and does not guess what a stray byte in UTF-8 stands for.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, Undecodable> {
    let text = match announced_encoding(bytes)? {
        Some((utf16, mark)) if utf16 != UTF_8 => {
            utf16.decode_without_bom_handling_and_without_replacement(&bytes[mark..]).ok_or(Undecodable::BrokenUtf16)?
        }
        _ => match std::str::from_utf8(bytes) {
            Ok(text) => text.trim_start_matches('\u{feff}').into(),
            Err(_) => {
                let mut detector = EncodingDetector::default();
                detector.add(bytes);
                detector.encoding()?.decode_without_bom_handling(bytes).0
            }
        },
    };
    finish(text)
}

/// Refuses decoded text that looks binary, and turns all line ends into `\n`.
fn finish(text: Cow<'_, str>) -> Result<String, Undecodable> {
    // Only the control characters that JSON must escape are counted, so that valid JSON is never taken for binary.
    let is_control = |c: &char| *c < ' ' && !c.is_whitespace() && *c != '\u{1b}';
    let max_controls = 8 + text.len().min(4096) / 50;
    if text.contains('\0') || text.chars().take(4096).filter(is_control).count() > max_controls {
        return Err(Undecodable::Binary);
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.into_owned() })
}

/// Returns the encoding that the start of a file shows, if any, and the length of its byte order mark.
pub(crate) fn announced_encoding(bytes: &[u8]) -> Result<Option<(&'static Encoding, usize)>, Undecodable> {
    if bytes.starts_with(b"\xff\xfe\0\0") || bytes.starts_with(b"\0\0\xfe\xff") {
        return Err(Undecodable::Utf32);
    }
    // Latin text in UTF-16 has a zero in most of its high bytes, and in hardly any of its low ones.
    let head = &bytes[..bytes.len().min(1024)];
    let zeros = |offset: usize| head.iter().skip(offset).step_by(2).filter(|byte| **byte == 0).count();
    let is_utf16 = |high: usize, low: usize| high > head.len() / 4 && low <= high / 16;
    Ok(Encoding::for_bom(bytes).or_else(|| match (zeros(0), zeros(1)) {
        (even, odd) if is_utf16(odd, even) => Some((UTF_16LE, 0)),
        (even, odd) if is_utf16(even, odd) => Some((UTF_16BE, 0)),
        _ => None,
    }))
}

/// Tells UTF-8 from Windows-1252 in a file that is read piece by piece. Call [`Self::add`] with each piece in order,
/// and then [`Self::encoding`]. No piece may end inside a character.
#[derive(Default)]
pub(crate) struct EncodingDetector {
    line_feeds: usize,
    carriage_returns: usize,
    /// Whether any character beyond ASCII is well-formed UTF-8.
    pub has_utf8: bool,
    /// The line of the first zero byte.
    zero: Option<usize>,
    /// The first stray byte, which is one that is not UTF-8, with its line.
    stray: Option<(usize, u8)>,
    /// The first stray byte that cannot be Western text either, with its line.
    foreign: Option<(usize, u8)>,
    /// The different letters in the current run of stray bytes.
    run: Vec<u8>,
}

impl EncodingDetector {
    pub fn add(&mut self, piece: &[u8]) {
        if let Ok(text) = std::str::from_utf8(piece) {
            return self.add_utf8(text);
        }
        for chunk in piece.utf8_chunks() {
            self.add_utf8(chunk.valid());
            for byte in chunk.invalid() {
                self.add_stray(*byte);
            }
        }
    }

    pub fn encoding(&self) -> Result<&'static Encoding, Undecodable> {
        if let Some(line) = self.zero {
            return Err(Undecodable::Zero { line });
        }
        if let Some((line, byte)) = self.foreign {
            return Err(Undecodable::OtherEncoding { line, byte });
        }
        match self.stray {
            Some((line, byte)) if self.has_utf8 => Err(Undecodable::StrayByte { line, byte }),
            Some(_) => Ok(WINDOWS_1252),
            None => Ok(UTF_8),
        }
    }

    fn add_utf8(&mut self, text: &str) {
        if let Some(zero) = memchr::memchr(0, text.as_bytes()).filter(|_| self.zero.is_none()) {
            self.add_utf8(&text[..zero]);
            self.zero = Some(self.line());
        }
        self.has_utf8 = self.has_utf8 || (!text.is_ascii() && text.chars().any(is_surely_utf8));
        self.line_feeds += memchr::memchr_iter(b'\n', text.as_bytes()).count();
        self.carriage_returns += memchr::memchr_iter(b'\r', text.as_bytes()).count();
        // Two bytes of a word in another encoding may be well-formed UTF-8 by chance, so only ASCII ends a run.
        if text.bytes().any(|byte| byte.is_ascii()) {
            self.run.clear();
        }
    }

    fn add_stray(&mut self, byte: u8) {
        let place = (self.line(), byte);
        self.stray.get_or_insert(place);
        if !PUNCTUATION.contains(&byte) && !self.run.contains(&byte) {
            self.run.push(byte);
        }
        if UNASSIGNED.contains(&byte) || self.run.len() >= FOREIGN_RUN {
            self.foreign.get_or_insert(place);
        }
    }

    fn line(&self) -> usize {
        1 + self.line_feeds.max(self.carriage_returns)
    }
}

/// Whether a character shows that the file is UTF-8. ASCII does not. Nor does a character whose bytes could be a word's
/// last letter and its punctuation in Windows-1252, as in `ß“` or `é…»`, since those are valid UTF-8 by chance.
fn is_surely_utf8(c: char) -> bool {
    match c.encode_utf8(&mut [0; 4]).as_bytes() {
        [_] => false,
        [0xc9 | 0xdf | 0xe0 | 0xe1 | 0xe8 | 0xe9 | 0xed, rest @ ..] => {
            !rest.iter().all(|byte| PUNCTUATION.contains(byte))
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_reads_the_same() {
        let text = "Déjà vu\r\nline two\r\n";
        let little: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
        let files = [
            text.as_bytes().to_vec(),
            [b"\xef\xbb\xbf", text.as_bytes()].concat(),
            [&b"\xff\xfe"[..], &little].concat(),
            [&b"\xfe\xff"[..], &big].concat(),
            little,
            big,
            b"D\xe9j\xe0 vu\rline two\r".to_vec(),
        ];
        for file in files {
            assert_eq!(decode_text(&file).as_deref(), Some("Déjà vu\nline two\n"), "{file:?}");
        }
    }

    #[test]
    fn binary_without_zeros_is_not_text() {
        let noise: Vec<u8> = (1..=255).cycle().take(2001).collect();
        assert_eq!(decode_text(&noise), None);
    }

    #[test]
    fn json_with_the_control_characters_that_it_allows_is_text() {
        let json = format!("\"{}\"", "\u{7f}\u{80}\u{9f}".repeat(100));
        assert_eq!(decode(json.as_bytes()), Ok(json));
    }

    #[test]
    fn a_stray_byte_is_named_or_spoils_nothing_else() {
        let bytes = b"\xef\xbb\xbfZo\xc3\xab\r\ncaf\xe9";
        assert_eq!(decode(bytes), Err(Undecodable::StrayByte { line: 2, byte: 0xe9 }));
        assert_eq!(decode_text(bytes).as_deref(), Some("Zoë\ncafé"));
    }

    #[test]
    fn western_text_is_read_and_other_scripts_are_not_taken_for_it() {
        let western = "«\u{a0}Été…\u{a0}» „Gruß“ ação, þýðing, jäääär ———— 5\u{a0}€";
        assert_eq!(decode(&WINDOWS_1252.encode(western).0).as_deref(), Ok(western));
        for (label, text) in
            [("cp1251", "Привет"), ("gbk", "你好世界"), ("sjis", "こんにちは"), ("euc-kr", "안녕하세요")]
        {
            let bytes = Encoding::for_label(label.as_bytes()).unwrap().encode(text).0;
            assert!(matches!(decode(&bytes), Err(Undecodable::OtherEncoding { line: 1, .. })), "{label}");
            assert_eq!(decode_text(&bytes), None, "{label}");
        }
    }

    #[test]
    fn wide_encodings_are_whole_or_refused() {
        assert_eq!(decode(b"\xff\xfea\0\x3d\xd8b\0"), Err(Undecodable::BrokenUtf16));
        assert_eq!(decode(b"\xff\xfea\0b"), Err(Undecodable::BrokenUtf16));
        assert_eq!(decode(b"\xff\xfe\0\0a\0\0\0"), Err(Undecodable::Utf32));
        assert_eq!(decode(b"a\0\0\0b\0\0\0"), Err(Undecodable::Binary));
        let text = "The character 一 has a zero in its low byte.";
        assert_eq!(decode(&text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).as_deref(), Ok(text));
    }
}
