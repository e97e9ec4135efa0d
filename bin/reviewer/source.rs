//! Reads the lines that a statement cites from the disk, and checks the statement against them.

use std::path::{Component, Path, PathBuf};

use super::citation::Citation;
use super::compare::{self, Objection, words};
use super::draft::Statement;
use super::folder;
use super::markup::{Document, Format};
use super::review::Fault;

/// The source of a statement that has passed the checks of this module.
pub struct Source {
    pub text: String,
    /// How closely the statement follows it, from 0 to 1.
    pub agreement: f64,
}

/// With `reworded`, the statement may use other words than its source, because a model then checks their meaning.
pub fn check(root: &Path, statement: &Statement, reworded: bool) -> Result<Source, Objection> {
    let &Citation { ref file, line, end_line } = &statement.citation;
    let path = resolve(root, file)?;
    let format = Format::of(file).ok_or_else(|| unreadable("not Markdown, reStructuredText or plain text"))?;
    let text = folder::read(&path).map_err(unreadable)?;
    let lines = text.lines().count();
    if line == 0 || line > end_line || end_line > lines {
        return Err(Objection::new(Fault::LinesOutOfRange, format!("these are not among the file's {lines} lines")));
    }

    // The whole file is parsed, since a table row or a line of code means little without what is above it.
    let document = Document::parse(&text, format);
    let cited: Vec<_> = document.passages.iter().filter(|p| p.line <= end_line && line <= p.end_line).collect();
    let passages: Vec<_> = cited.iter().map(|passage| passage.text.as_str()).collect();
    let text = passages.join("\n\n");
    let agreement = match compare::compare(&statement.text, &passages) {
        Err(Objection { fault: Fault::Unsupported, .. }) if reworded && !passages.is_empty() => {
            compare::compare_reworded(&statement.text, &format!("{} {text}", statement.topic))?
        }
        compared => compared?,
    };

    let sections = cited.iter().flat_map(|passage| document.enclosing(passage));
    let titles: Vec<_> = sections.flat_map(|section| words(&document.sections[section].title)).collect();
    if words(&statement.topic).iter().any(|word| !titles.contains(word)) {
        return Err(Objection::new(Fault::WrongTopic, format!("the lines do not stand under \"{}\"", statement.topic)));
    }
    Ok(Source { text, agreement })
}

fn resolve(root: &Path, file: &str) -> Result<PathBuf, Objection> {
    let outside = || Objection::new(Fault::OutsideFolder, "the path leaves the documents folder".to_owned());
    // The path is checked as text first, so that the error does not reveal which files exist elsewhere.
    if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let path = root.join(file).canonicalize().map_err(unreadable)?;
    if path.starts_with(root) { Ok(path) } else { Err(outside()) }
}

fn unreadable(why: impl std::fmt::Display) -> Objection {
    Objection::new(Fault::UnreadableFile, format!("cannot read the file: {why}"))
}
