//! `--output`: results beside their inputs. The file is replaced in one step, once every result is in.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::options::Format;
use super::sheet::Sheet;
use crate::error::{Error, Result};

pub(super) struct Results {
    path: PathBuf,
    pub format: Format,
    /// For each result a line with its input and a line with its row. A table's columns are known only at the end.
    spool: BufWriter<File>,
}

impl Results {
    /// Finds out now, before any run, whether the file can be written.
    pub fn new(path: &Path, input: &Path) -> Result<Self> {
        let refuse = |cause: &str, remedy: &str| {
            Err(Error::usage(format!("cannot write {}: {cause}", path.display())).help(remedy))
        };
        let Some(format) = Format::of_extension(path).filter(|format| *format != Format::Json) else {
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
        // A link stays a link.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        match tempfile::tempfile_in(folder(&real)) {
            Ok(spool) => Ok(Self { path: real, format, spool: BufWriter::new(spool) }),
            Err(error) => refuse(&error.kind().to_string(), "give --output a file in a folder that can be written"),
        }
    }

    /// Both are JSON on one line.
    pub fn add(&mut self, input: &str, row: &str) -> Result<()> {
        writeln!(self.spool, "{input}\n{row}").map_err(|error| self.failed(error))
    }

    pub fn finish(mut self, sheet: Sheet) -> Result<()> {
        self.write(sheet).map_err(|error| self.failed(error))
    }

    fn write(&mut self, mut sheet: Sheet) -> io::Result<()> {
        let mut builder = tempfile::Builder::new();
        let draft = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder(&self.path))?;
        if let Ok(existing) = fs::metadata(&self.path) {
            draft.as_file().set_permissions(existing.permissions())?;
        }
        let mut out = BufWriter::new(draft.as_file());
        let parse = |text: &str| crate::json::parse::<Value>(text).map_err(io::Error::other);
        if self.format == Format::Jsonl {
            self.each(|input, row| writeln!(out, "{},\"input\":{input}}}", &row[..row.len() - 1]))?;
        } else {
            self.each(|input, row| {
                sheet.survey(&parse(input)?, &parse(row)?);
                Ok(())
            })?;
            let mut writer = sheet.start(&mut out)?;
            self.each(|input, row| Ok(writer.write_record(sheet.cells(&parse(input)?, &parse(row)?))?))?;
            writer.flush()?;
        }
        out.into_inner()?.sync_all()?;
        draft.persist(&self.path)?;
        Ok(())
    }

    fn each(&mut self, mut visit: impl FnMut(&str, &str) -> io::Result<()>) -> io::Result<()> {
        self.spool.rewind()?;
        let mut lines = BufReader::new(self.spool.get_ref()).lines();
        while let (Some(input), Some(row)) = (lines.next(), lines.next()) {
            visit(&input?, &row?)?;
        }
        Ok(())
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::system(format!("cannot write {}: {error}", self.path.display()))
            .help("the runs are kept: mend that, and repeat the command with the same --id")
    }
}

fn folder(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}
