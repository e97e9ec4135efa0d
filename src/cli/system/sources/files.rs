//! What each source file refers to, and which Python modules a project has.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use walkdir::{DirEntry, WalkDir};

use super::python::{Imports, read_imports};
use crate::text::decode_text;

const SCRIPT_EXTENSIONS: [&str; 16] =
    ["js", "mjs", "cjs", "jsx", "ts", "mts", "cts", "tsx", "sh", "bash", "rb", "pl", "php", "lua", "R", "jar"];
/// Folders of installed packages.
const INSTALLED: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];
/// Only this much of a file is searched for the files that it refers to.
const MAX_READ_BYTES: u64 = 1 << 20;

/// Changes whenever a file is saved, also by a rename.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stamp {
    modified: Option<SystemTime>,
    size: u64,
    inode: u64,
}

impl Stamp {
    /// Returns `None` if there is no such file.
    pub fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok().filter(|file| file.is_file())?;
        Some(Self { modified: file.modified().ok(), size: file.len(), inode: file.ino() })
    }
}

pub(super) enum Content {
    Python(Imports),
    /// Code in another language, with its text.
    Script(String),
    /// Not code. An agent may write to it.
    Data,
}

/// Reads each file again only after it has changed.
#[derive(Default)]
pub(super) struct ContentCache(HashMap<PathBuf, (Stamp, Arc<Content>)>);

impl ContentCache {
    pub fn get(&mut self, path: &Path, stamp: Stamp) -> Arc<Content> {
        if let Some((_, content)) = self.0.get(path).filter(|(known, _)| *known == stamp) {
            return content.clone();
        }
        let content = Arc::new(read_content(path));
        self.0.insert(path.to_owned(), (stamp, content.clone()));
        content
    }
}

fn read_content(path: &Path) -> Content {
    let read = |limit| {
        let mut bytes = Vec::new();
        // A file that cannot be read refers to no other. The program that needs it reports the cause.
        let _ = File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes));
        decode_text(&bytes).unwrap_or_default()
    };
    let head = read(256);
    let interpreter = head.lines().next().and_then(|line| line.strip_prefix("#!"));
    if is_python(path) || interpreter.is_some_and(|line| line.contains("python")) {
        Content::Python(read_imports(&read(MAX_READ_BYTES)))
    } else if has_code_extension(path) || interpreter.is_some() {
        Content::Script(read(MAX_READ_BYTES))
    } else {
        Content::Data
    }
}

fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

pub(super) fn has_code_extension(path: &Path) -> bool {
    is_python(path)
        || path.extension().is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known))
}

pub(super) fn is_installed(path: &Path) -> bool {
    path.iter().any(|part| INSTALLED.iter().any(|name| part == *name))
}

/// Whether the file belongs to a copy of Muster's SDK, which loads no module of the user's.
pub(super) fn is_in_sdk(file: &Path) -> bool {
    file.ancestors().any(|folder| folder.ends_with("muster") && folder.join("_host.py").is_file())
}

/// Lists the Python files below `root`, except those in hidden folders, virtual environments and caches.
pub(super) fn python_files(root: &Path) -> Vec<PathBuf> {
    let is_skipped = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let is_marked = || ["pyvenv.cfg", "CACHEDIR.TAG"].iter().any(|mark| entry.path().join(mark).exists());
        name.starts_with('.')
            || entry.file_type().is_dir() && (name == "__pycache__" || INSTALLED.contains(&&*name) || is_marked())
    };
    let entries = WalkDir::new(root).min_depth(1).into_iter().filter_entry(|entry| !is_skipped(entry));
    entries.flatten().map(DirEntry::into_path).filter(|path| is_python(path)).collect()
}

/// The folders that `pip install -e` has added to the module search path of a virtual environment.
pub(super) fn editable_folders(venv: &Path) -> Vec<PathBuf> {
    let list = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let installed = list(venv.join("lib")).flat_map(|python| list(python.join("site-packages")));
    let mut folders = Vec::new();
    for file in installed.filter(|file| file.extension().is_some_and(|extension| extension == "pth")) {
        let text = fs::read_to_string(file).unwrap_or_default();
        folders.extend(text.lines().map(PathBuf::from).filter(|folder| folder.is_absolute()));
    }
    folders
}
