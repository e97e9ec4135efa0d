//! The bytes of a batch's file: opened, turned into UTF-8, and kept where they can be read twice.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::error::{Error, Result};
use crate::text::{Survey, Undecodable, announced_encoding};

pub(super) type Reader = Box<dyn BufRead + Send>;

const PIECE: usize = 64 << 10;

pub(super) enum Source {
    File(Stored),
    /// Standard input or a pipe, which can be read only once.
    Stream(Reader),
}

/// A file that is read from its start for each pass.
pub(super) struct Stored {
    file: File,
    encoding: Option<&'static Encoding>,
}

impl Source {
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self> {
        if path == Path::new("-") {
            return decoded(io::stdin(), encoding).map(Self::Stream);
        }
        let unreadable =
            |error: io::Error| Error::usage(error.to_string()).help("name a CSV, TSV, JSON or JSON Lines file");
        let file = File::open(path).map_err(unreadable)?;
        if path.is_file() {
            Ok(Self::File(Stored { file, encoding }))
        } else {
            decoded(file, encoding).map(Self::Stream)
        }
    }

    /// Copies a stream to a temporary file that has no name, and so is gone with this process.
    pub fn store(self) -> Result<Stored> {
        let mut stream = match self {
            Self::File(stored) => return Ok(stored),
            Self::Stream(stream) => stream,
        };
        let full = |error: io::Error| {
            Error::system(format!("cannot copy it to a temporary file: {error}"))
                .help("set TMPDIR to a folder with room, or name a file")
        };
        let mut file = tempfile::tempfile().map_err(full)?;
        match io::copy(&mut stream, &mut file) {
            Ok(_) => Ok(Stored { file, encoding: None }),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(unreadable(error)),
            Err(error) => Err(full(error)),
        }
    }
}

impl Stored {
    /// Readers share one position, so a new one ends the use of the last.
    pub fn read(&self) -> Result<Reader> {
        let mut file = self.file.try_clone().map_err(unreadable)?;
        file.rewind().map_err(unreadable)?;
        decoded(file, self.encoding)
    }

    /// What the bytes are that no byte order mark or option accounts for.
    pub fn survey(&self) -> Result<Survey> {
        let (mut reader, mut survey, mut piece) = (self.read()?, Survey::default(), Vec::new());
        while (&mut reader).take(PIECE as u64).read_to_end(&mut piece).map_err(unreadable)? > 0 {
            let next = reader.fill_buf().map_err(unreadable)?;
            let is_inside_character = next.first().is_some_and(|byte| byte & 0xc0 == 0x80);
            let start = piece.iter().rev().take(3).position(|byte| *byte >= 0xc0).filter(|_| is_inside_character);
            let whole = piece.len() - start.map_or(0, |back| back + 1);
            survey.add(&piece[..whole]);
            piece.drain(..whole);
        }
        Ok(survey)
    }

    /// Makes every later pass give UTF-8. Returns whether the file had to be taken for Windows-1252.
    pub fn settle_encoding(&mut self) -> Result<bool> {
        let encoding = self.survey()?.encoding().map_err(undecodable)?;
        if encoding != UTF_8 {
            self.encoding = Some(encoding);
        }
        Ok(encoding != UTF_8)
    }
}

pub(super) fn unreadable(error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::InvalidData => "export the file again, or name its encoding with --encoding",
        _ => "name a CSV, TSV, JSON or JSON Lines file",
    };
    Error::usage(error.to_string()).help(remedy)
}

pub(super) fn undecodable(why: Undecodable) -> Error {
    Error::usage(why.located()).help(match why {
        Undecodable::StrayByte { .. } | Undecodable::OtherEncoding { .. } => {
            format!("{}; or name its encoding, as in --encoding windows-1251 or --encoding shift_jis", why.remedy())
        }
        _ => why.remedy().to_owned(),
    })
}

/// Drops a byte order mark, and gives UTF-8 if the file's start or `given` says what it is. Else the bytes stay.
fn decoded(source: impl Read + Send + 'static, given: Option<&'static Encoding>) -> Result<Reader> {
    let mut source = BufReader::with_capacity(PIECE, source);
    // A stream may have no more than a short line so far, so this waits only for what could be a byte order mark.
    let mut head = Vec::new();
    while head.len() < 4 && !head.contains(&b'\n') {
        let more = source.fill_buf().map_err(unreadable)?;
        let length = more.len();
        if length == 0 {
            break;
        }
        head.extend(more);
        source.consume(length);
    }
    if [&b"PK\x03\x04"[..], b"\xd0\xcf\x11\xe0", b"\x1f\x8b"].iter().any(|magic| head.starts_with(magic)) {
        return Err(
            Error::usage("it is a workbook or an archive, not text").help("save the sheet as CSV, or unpack the file")
        );
    }
    let (encoding, mark) = match announced_encoding(&head).map_err(undecodable)? {
        Some((encoding, mark)) if encoding == UTF_8 => (None, mark),
        Some((encoding, mark)) if mark > 0 || given.is_none() => (Some(encoding), mark),
        _ => (given, 0),
    };
    let source = Cursor::new(head.split_off(mark)).chain(source);
    Ok(match encoding {
        Some(encoding) => {
            let decoder = encoding.new_decoder_without_bom_handling();
            Box::new(BufReader::new(Transcoder { source, decoder, line: 1, state: State::Reading }))
        }
        None => Box::new(source),
    })
}

/// Gives UTF-8, and fails at a malformed character instead of replacing it.
struct Transcoder<R> {
    source: R,
    decoder: Decoder,
    line: usize,
    state: State,
}

enum State {
    Reading,
    Malformed,
    Ended,
}

impl<R: BufRead> Read for Transcoder<R> {
    /// `buffer` must have room for a character, as that of a `BufReader` has.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.state {
                State::Reading => {}
                State::Ended => return Ok(0),
                State::Malformed => {
                    let cause =
                        format!("line {}: a character is not valid {}", self.line, self.decoder.encoding().name());
                    return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
                }
            }
            let bytes = self.source.fill_buf()?;
            let is_last = bytes.is_empty();
            let (result, read, written) = self.decoder.decode_to_utf8_without_replacement(bytes, buffer, is_last);
            self.source.consume(read);
            self.line += memchr::memchr_iter(b'\n', &buffer[..written]).count();
            match result {
                DecoderResult::Malformed(..) => self.state = State::Malformed,
                DecoderResult::InputEmpty if is_last => self.state = State::Ended,
                _ => {}
            }
            if written > 0 {
                return Ok(written);
            }
        }
    }
}
