//! Opens a batch's file, decodes it to UTF-8, and stores a stream so that it can be read more than once.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::error::{Error, Result};
use crate::text::{EncodingDetector, Undecodable, announced_encoding};

pub(super) type Reader = Box<dyn BufRead + Send>;

const CHUNK_BYTES: usize = 64 << 10;

pub(super) enum Source {
    File(StoredFile),
    /// Standard input or a pipe, which can be read only once.
    Stream(Reader),
}

/// A file that is read from its start for each pass.
pub(super) struct StoredFile {
    file: File,
    encoding: Option<&'static Encoding>,
}

impl Source {
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> Result<Self> {
        if path == Path::new("-") {
            return decoding_reader(io::stdin(), encoding).map(Self::Stream);
        }
        let file = File::open(path)
            .map_err(|error| Error::usage(error.to_string()).help("name a CSV, TSV, JSON or JSON Lines file"))?;
        if path.is_file() {
            Ok(Self::File(StoredFile { file, encoding }))
        } else {
            decoding_reader(file, encoding).map(Self::Stream)
        }
    }

    /// Makes the source readable more than once. A stream is copied to a temporary file that has no name, and so
    /// disappears with this process.
    pub fn store(self) -> Result<StoredFile> {
        let mut stream = match self {
            Self::File(stored) => return Ok(stored),
            Self::Stream(stream) => stream,
        };
        let copy_error = |error: io::Error| {
            Error::system(format!("cannot copy it to a temporary file: {error}"))
                .help("set TMPDIR to a folder with room, or name a file")
        };
        let mut file = tempfile::tempfile().map_err(copy_error)?;
        match io::copy(&mut stream, &mut file) {
            Ok(_) => Ok(StoredFile { file, encoding: None }),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => Err(read_error(error)),
            Err(error) => Err(copy_error(error)),
        }
    }
}

impl StoredFile {
    /// Starts a pass over the file. All readers share one file position, so an earlier reader must not be used after
    /// this.
    pub fn read(&self) -> Result<Reader> {
        let mut file = self.file.try_clone().map_err(read_error)?;
        file.rewind().map_err(read_error)?;
        decoding_reader(file, self.encoding)
    }

    /// Reads the whole file to gather evidence of its encoding. Where a byte order mark or `--encoding` names one, the
    /// survey sees the decoded text.
    pub fn survey(&self) -> Result<EncodingDetector> {
        let mut reader = self.read()?;
        let mut survey = EncodingDetector::default();
        let mut chunk = Vec::new();
        while (&mut reader).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map_err(read_error)? > 0 {
            // If the chunk ends inside a UTF-8 character, the start of that character is kept for the next chunk.
            let next = reader.fill_buf().map_err(read_error)?;
            let is_inside_character = next.first().is_some_and(|byte| byte & 0xc0 == 0x80);
            let start = chunk.iter().rev().take(3).position(|byte| *byte >= 0xc0).filter(|_| is_inside_character);
            let whole = chunk.len() - start.map_or(0, |back| back + 1);
            survey.add(&chunk[..whole]);
            chunk.drain(..whole);
        }
        Ok(survey)
    }

    /// Makes every later pass return UTF-8. Returns true if the file is not UTF-8, and is read as Windows-1252.
    pub fn detect_encoding(&mut self) -> Result<bool> {
        let encoding = self.survey()?.encoding().map_err(encoding_error)?;
        if encoding != UTF_8 {
            self.encoding = Some(encoding);
        }
        Ok(encoding != UTF_8)
    }
}

pub(super) fn read_error(error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::InvalidData => "export the file again, or name its encoding with --encoding",
        _ => "name a CSV, TSV, JSON or JSON Lines file",
    };
    Error::usage(error.to_string()).help(remedy)
}

pub(super) fn encoding_error(why: Undecodable) -> Error {
    Error::usage(why.located()).help(match why {
        Undecodable::StrayByte { .. } | Undecodable::OtherEncoding { .. } => {
            format!("{}; or name its encoding, as in --encoding windows-1251 or --encoding shift_jis", why.remedy())
        }
        _ => why.remedy().to_owned(),
    })
}

/// Drops a byte order mark, and decodes to UTF-8 if the start of the file or `named_encoding` tells the encoding.
/// Otherwise the bytes pass through unchanged.
fn decoding_reader(source: impl Read + Send + 'static, named_encoding: Option<&'static Encoding>) -> Result<Reader> {
    let mut source = BufReader::with_capacity(CHUNK_BYTES, source);
    // A stream may have sent only one short line so far, so this waits for no more bytes than a byte order mark needs.
    let mut head = Vec::new();
    while head.len() < 4 && !head.contains(&b'\n') {
        let more = source.fill_buf().map_err(read_error)?;
        let length = more.len();
        if length == 0 {
            break;
        }
        head.extend(more);
        source.consume(length);
    }
    // These start a ZIP archive (such as .xlsx), an OLE file (such as .xls) and a gzip file.
    if [&b"PK\x03\x04"[..], b"\xd0\xcf\x11\xe0", b"\x1f\x8b"].iter().any(|magic| head.starts_with(magic)) {
        return Err(
            Error::usage("it is a workbook or an archive, not text").help("save the sheet as CSV, or unpack the file")
        );
    }
    let (encoding, bom_length) = match announced_encoding(&head).map_err(encoding_error)? {
        Some((encoding, bom_length)) if encoding == UTF_8 => (None, bom_length),
        Some((encoding, bom_length)) if bom_length > 0 || named_encoding.is_none() => (Some(encoding), bom_length),
        _ => (named_encoding, 0),
    };
    let source = Cursor::new(head.split_off(bom_length)).chain(source);
    Ok(match encoding {
        Some(encoding) => {
            let decoder = encoding.new_decoder_without_bom_handling();
            Box::new(BufReader::new(Transcoder { source, decoder, line: 1, state: State::Reading }))
        }
        None => Box::new(source),
    })
}

/// A reader that decodes to UTF-8. It fails at a malformed character, and does not replace it.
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
