//! Reads every document of a folder. Nothing is cached, so an edit shows in the next answer.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use muster::Failure;
use walkdir::{DirEntry, WalkDir};

use super::folder::{self, REMEDY};
use super::markup::{Document, Format};

/// How many skipped files are named, of those that cannot be read and of those of another type.
const MAX_NOTES: usize = 10;

pub struct File {
    /// The path from the folder, with `/` between its parts.
    pub name: String,
    pub document: Document,
}

pub struct Corpus {
    pub files: Vec<File>,
    /// What was skipped, and why.
    pub notes: Vec<String>,
}

impl Corpus {
    /// `root` must have its links resolved.
    pub fn load(root: &Path) -> Result<Self, Failure> {
        let mut files = Vec::new();
        let mut notes = Vec::new();
        let mut seen = HashSet::new();
        let mut skip = |path: &Path, why: &str| {
            notes.push(format!("skipped {}: {why}", path.strip_prefix(root).unwrap_or(path).display()));
        };
        let mut other_kinds = Vec::new();
        let mut walk = WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            match entry {
                Ok(entry) if entry.file_type().is_dir() => {
                    let entered = if is_ignored(&entry) { Ok(false) } else { first_visit(&entry, root, &mut seen) };
                    if let Err(why) = &entered {
                        skip(entry.path(), why);
                    }
                    if entered != Ok(true) {
                        walk.skip_current_dir();
                    }
                }
                Ok(entry) if entry.is_hidden() => {}
                Ok(entry) => match Format::of(&entry.file_name().to_string_lossy()) {
                    Some(format) => match read(&entry, format, root, &mut seen) {
                        Ok(file) => files.extend(file),
                        Err(why) => skip(entry.path(), &why),
                    },
                    None => other_kinds.push(entry.relative_path().display().to_string()),
                },
                // A link to a folder above leads only to files that are read anyway.
                Err(error) if error.loop_ancestor().is_some() => {}
                Err(error) => {
                    let why = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                    skip(error.path().unwrap_or(root), &why);
                }
            }
        }
        let notes = summarize_skipped(notes, other_kinds);
        if files.iter().all(|file: &File| file.document.passages.is_empty()) {
            let skipped = if notes.is_empty() { String::new() } else { format!(" ({})", notes.join("; ")) };
            return Err(Failure::permanent(format!("no document with text in {}{skipped}; {REMEDY}", root.display())));
        }
        Ok(Self { files, notes })
    }
}

/// Cuts the notes to a readable number, and adds one for all the files of other types.
fn summarize_skipped(mut notes: Vec<String>, mut other_kinds: Vec<String>) -> Vec<String> {
    if notes.len() > MAX_NOTES {
        let more = notes.split_off(MAX_NOTES).len();
        notes.push(format!("skipped {more} more"));
    }
    if !other_kinds.is_empty() {
        let more = other_kinds.split_off(other_kinds.len().min(MAX_NOTES)).len();
        let more = if more == 0 { String::new() } else { format!(" and {more} more") };
        notes.push(format!("skipped {}{more}: not Markdown, reStructuredText or plain text", other_kinds.join(", ")));
    }
    notes
}

fn is_ignored(entry: &DirEntry) -> bool {
    entry.is_hidden() || entry.file_name() == "target" || entry.file_name() == "node_modules"
}

/// Returns false if another link has already led to this entry. A link that leaves the folder is an error, because the
/// reviewer accepts no citation outside it.
fn first_visit(entry: &DirEntry, root: &Path, seen: &mut HashSet<PathBuf>) -> Result<bool, String> {
    let real = entry.path().canonicalize().map_err(|error| error.to_string())?;
    if real.starts_with(root) { Ok(seen.insert(real)) } else { Err("a link that leaves the folder".to_owned()) }
}

/// Returns `None` for a file that has already been read through another link.
fn read(entry: &DirEntry, format: Format, root: &Path, seen: &mut HashSet<PathBuf>) -> Result<Option<File>, String> {
    if !first_visit(entry, root, seen)? {
        return Ok(None);
    }
    let name = entry.relative_path().to_str().ok_or("its name is not UTF-8, so it cannot be cited")?;
    let document = Document::parse(&folder::read(entry.path())?, format);
    Ok(Some(File { name: name.replace(std::path::MAIN_SEPARATOR, "/"), document }))
}
