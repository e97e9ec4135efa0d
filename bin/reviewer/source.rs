//! Reads the lines that a statement cites, afresh from the disk.

use std::path::{Component, Path, PathBuf};

use crate::citation::Citation;
use crate::compare::{self, Objection, words};
use crate::draft::Statement;
use crate::folder;
use crate::markup::{Document, Format};
use crate::review::Fault;

/// A statement's source, in which code finds no fault.
pub struct Source {
    pub text: String,
    /// How closely the statement follows it, from 0 to 1.
    pub agreement: f64,
}

/// With `reworded`, other words than the source's are no fault, since a model goes on to judge their meaning.
pub fn check(root: &Path, statement: &Statement, reworded: bool) -> Result<Source, Objection> {
    let &Citation { ref file, line, end_line } = &statement.citation;
    let path = resolve(root, file)?;
    let format = Format::of(file).ok_or_else(|| unreadable("not Markdown, reStructuredText or plain text"))?;
    let text = folder::read(&path).map_err(unreadable)?;
    let lines = text.lines().count();
    if line == 0 || line > end_line || end_line > lines {
        return Err((Fault::LinesOutOfRange, format!("these are not among the file's {lines} lines")));
    }

    // The whole file is parsed, since a table row or a line of code means little without what is above it.
    let document = Document::parse(&text, format);
    let cited: Vec<_> = document.passages.iter().filter(|p| p.line <= end_line && line <= p.end_line).collect();
    let passages: Vec<_> = cited.iter().map(|passage| passage.text.as_str()).collect();
    let text = passages.join("\n\n");
    let agreement = match compare::compare(&statement.text, &passages) {
        Err((Fault::Unsupported, _)) if reworded && !passages.is_empty() => {
            compare::loosely(&statement.text, &format!("{} {text}", statement.topic))?
        }
        compared => compared?,
    };

    let sections = cited.iter().flat_map(|passage| document.enclosing(passage));
    let titles: Vec<_> = sections.flat_map(|section| words(&document.sections[section].title)).collect();
    if words(&statement.topic).iter().any(|word| !titles.contains(word)) {
        return Err((Fault::WrongTopic, format!("the lines do not stand under \"{}\"", statement.topic)));
    }
    Ok(Source { text, agreement })
}

fn resolve(root: &Path, file: &str) -> Result<PathBuf, Objection> {
    let outside = || (Fault::OutsideFolder, "the path leaves the documents folder".to_owned());
    // Judged by its spelling first, so that the answer does not reveal which files exist elsewhere.
    if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let path = root.join(file).canonicalize().map_err(unreadable)?;
    if path.starts_with(root) { Ok(path) } else { Err(outside()) }
}

fn unreadable(why: impl std::fmt::Display) -> Objection {
    (Fault::UnreadableFile, format!("cannot read the file: {why}"))
}
