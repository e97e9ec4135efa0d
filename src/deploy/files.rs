//! A set of generated files, which is written without overwriting the user's own.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, Result};
use crate::manifest::display_path;
use crate::manifest::write_atomically;

const HEADER: &str = "# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.\n";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileKind {
    /// A generated file. It replaces an existing file only if that starts with `HEADER`.
    Generated,
    /// A copy of a key file, which is always replaced. Any container's user can read it, so only its folder's mode
    /// keeps other users out.
    Copy,
    /// A file for the user to fill in. It is written only if it does not exist.
    Secrets,
}

struct File {
    /// The path, relative to the output folder.
    path: String,
    text: String,
    kind: FileKind,
}

/// The files of one deployment. They are collected in memory, and then written together by `write`.
#[derive(Default)]
pub(crate) struct Files {
    added: Vec<File>,
    /// The paths at which an earlier run may have written a file that must not be used any more.
    removed: Vec<String>,
}

impl Files {
    pub(super) fn add(&mut self, path: impl Into<String>, text: String, kind: FileKind) {
        let text = if kind == FileKind::Generated { format!("{HEADER}{text}") } else { text };
        self.added.push(File { path: path.into(), text, kind });
    }

    /// Has `write` delete a generated file, if it is there.
    pub(super) fn remove(&mut self, path: impl Into<String>) {
        self.removed.push(path.into());
    }

    pub(super) fn add_yaml(&mut self, path: &str, documents: &[Value]) -> Result<()> {
        let texts: Result<Vec<String>, _> = documents.iter().map(serde_saphyr::to_string).collect();
        let texts = texts.map_err(|error| Error::system(format!("cannot write {path}: {error}")))?;
        self.add(path, texts.join("---\n"), FileKind::Generated);
        Ok(())
    }

    /// Writes the files into `folder`, and returns the paths that it has written. If a generated file would replace one
    /// of the user's, it writes nothing.
    pub fn write(mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        self.add(".gitignore", ".muster/\n.env\nusers.conf\n".to_owned(), FileKind::Generated);
        // The `.gitignore` is written first, so that no secret is ever there without it.
        self.added.rotate_right(1);
        for File { path, .. } in self.added.iter().filter(|file| file.kind == FileKind::Generated) {
            let path = folder.join(path);
            if fs::read(&path).is_ok_and(|text| !is_generated(&text)) {
                return Err(Error::usage(format!("{} was not written by `muster deploy`", display_path(&path)))
                    .help("move it away, or choose another folder with --out"));
            }
        }
        let mut written = Vec::new();
        for File { path, text, kind } in self.added {
            let path = folder.join(path);
            if kind != FileKind::Secrets || !path.exists() {
                write_file(&path, &text, if kind == FileKind::Secrets { 0o600 } else { 0o644 })?;
                written.push(path);
            }
        }
        for path in self.removed.iter().map(|path| folder.join(path)) {
            if fs::read(&path).is_ok_and(|text| is_generated(&text)) {
                fs::remove_file(&path).map_err(|error| {
                    Error::system(format!("cannot remove {}: {error}", display_path(&path))).help("remove it yourself")
                })?;
            }
        }
        Ok(written)
    }
}

fn is_generated(text: &[u8]) -> bool {
    text.starts_with(HEADER.trim_end().as_bytes())
}

/// Writes a file. It sets the modes whatever the umask is, since containers read these files as other users.
pub(super) fn write_file(path: &Path, text: &str, mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let attempt = || -> io::Result<()> {
        let is_new = !folder.exists();
        fs::create_dir_all(folder)?;
        if folder.ends_with(".muster") {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
        } else if is_new {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        }
        write_atomically(path, text, mode)?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    };
    attempt().map_err(|error| {
        Error::system(format!("cannot write {}: {error}", display_path(path)))
            .help("choose a folder that you can write to")
    })
}
