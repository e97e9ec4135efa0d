//! The file of `--output`, which has each result beside its input.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::options::Format;
use super::sheet::Sheet;
use crate::error::{Error, Result};

/// The file of results. It is made before any run starts, and `add` collects the results in a temporary file. `finish`
/// then replaces the real file in one step, so an interrupted batch leaves that file as it was.
pub(super) struct ResultsFile {
    path: PathBuf,
    pub format: Format,
    /// Two lines for each result: its input and its row. They are spooled because a table's columns are known only at
    /// the end.
    spool: BufWriter<File>,
}

impl ResultsFile {
    /// Fails if the file cannot be written, so that the user learns of it before any run starts.
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        let refuse = |cause: &str, remedy: &str| {
            Err(Error::usage(format!("cannot write {}: {cause}", path.display())).help(remedy))
        };
        let Some(format) = Format::from_extension(path).filter(|format| *format != Format::Json) else {
            return refuse("its extension names no format of results", "give --output a .csv, .tsv or .jsonl file");
        };
        if let Ok(existing) = fs::metadata(path) {
            let input = fs::metadata(if input == Path::new("-") { Path::new("/dev/stdin") } else { input });
            if input.is_ok_and(|input| (input.dev(), input.ino()) == (existing.dev(), existing.ino())) {
                return refuse("it is the input", "give --output another file");
            }
            if !existing.is_file() || existing.permissions().readonly() {
                return refuse("it is read-only, or not a regular file", "give --output another file");
            }
        }
        // If the path is a symbolic link, its target is replaced, and the link is kept.
        let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        match tempfile::tempfile_in(parent_folder(&target)) {
            Ok(spool) => Ok(Self { path: target, format, spool: BufWriter::new(spool) }),
            Err(error) => refuse(&error.kind().to_string(), "give --output a file in a folder that can be written"),
        }
    }

    /// Adds a result. `input` and `row` must each be JSON on one line.
    pub fn add(&mut self, input: &str, row: &str) -> Result<()> {
        writeln!(self.spool, "{input}\n{row}").map_err(|error| self.write_error(error))
    }

    pub fn finish(mut self, sheet: Sheet) -> Result<()> {
        self.write(sheet).map_err(|error| self.write_error(error))
    }

    fn write(&mut self, mut sheet: Sheet) -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(parent_folder(&self.path))?;
        if let Ok(existing) = fs::metadata(&self.path) {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        let mut out = BufWriter::new(draft.as_file());
        let parse = |text: &str| crate::json::parse::<Value>(text).map_err(io::Error::other);
        if self.format == Format::Jsonl {
            // The input is added as a last field, in place of the row's closing brace.
            self.for_each_result(|input, row| writeln!(out, "{},\"input\":{input}}}", &row[..row.len() - 1]))?;
        } else {
            self.for_each_result(|input, row| {
                sheet.add_columns_for(&parse(input)?, &parse(row)?);
                Ok(())
            })?;
            let mut writer = sheet.write_header(&mut out)?;
            self.for_each_result(|input, row| Ok(writer.write_record(sheet.cells(&parse(input)?, &parse(row)?))?))?;
            writer.flush()?;
        }
        out.into_inner()?.sync_all()?;
        draft.persist(&self.path)?;
        Ok(())
    }

    fn for_each_result(&mut self, mut visit: impl FnMut(&str, &str) -> io::Result<()>) -> io::Result<()> {
        self.spool.rewind()?;
        let mut lines = BufReader::new(self.spool.get_ref()).lines();
        while let (Some(input), Some(row)) = (lines.next(), lines.next()) {
            visit(&input?, &row?)?;
        }
        Ok(())
    }

    fn write_error(&self, error: io::Error) -> Error {
        Error::system(format!("cannot write {}: {error}", self.path.display()))
            .help("the runs are kept: mend that, and repeat the command with the same --id")
    }
}

fn parent_folder(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}
