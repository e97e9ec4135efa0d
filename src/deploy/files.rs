//! A set of files, and writing it without harm to what the user has written.

use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::{Error, Result};
use crate::manifest::identities::replace;
use crate::manifest::shown;

const HEADER: &str = "# Written by `muster deploy`, which replaces it. Keep your changes in a file of your own.\n";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Handling {
    /// Replaced, if it still starts with the header.
    Generated,
    /// Replaced. Any container's user can read it, and only its folder keeps others out.
    Copy,
    /// The user's to fill in, so written only once.
    Secrets,
}

#[derive(Default)]
pub(crate) struct Files(Vec<(String, String, Handling)>);

impl Files {
    pub(super) fn add(&mut self, path: impl Into<String>, text: String, handling: Handling) {
        let text = if handling == Handling::Generated { format!("{HEADER}{text}") } else { text };
        self.0.push((path.into(), text, handling));
    }

    pub(super) fn add_yaml(&mut self, path: &str, documents: &[Value]) -> Result<()> {
        let texts: Result<Vec<String>, _> = documents.iter().map(serde_saphyr::to_string).collect();
        let texts = texts.map_err(|error| Error::system(format!("cannot write {path}: {error}")))?;
        self.add(path, texts.join("---\n"), Handling::Generated);
        Ok(())
    }

    /// Returns the paths that it has written.
    pub fn write(mut self, folder: &Path) -> Result<Vec<PathBuf>> {
        self.add(".gitignore", ".muster/\n.env\nusers.conf\n".to_owned(), Handling::Generated);
        // First, so that no secret is ever there without it.
        self.0.rotate_right(1);
        for (path, ..) in self.0.iter().filter(|(.., handling)| *handling == Handling::Generated) {
            let path = folder.join(path);
            if fs::read(&path).is_ok_and(|text| !text.starts_with(HEADER.trim_end().as_bytes())) {
                return Err(Error::usage(format!("{} was not written by `muster deploy`", shown(&path)))
                    .help("move it away, or choose another folder with --out"));
            }
        }
        let mut written = Vec::new();
        for (path, text, handling) in self.0 {
            let path = folder.join(path);
            if handling != Handling::Secrets || !path.exists() {
                put(&path, &text, if handling == Handling::Secrets { 0o600 } else { 0o644 })?;
                written.push(path);
            }
        }
        Ok(written)
    }
}

/// Modes are set whatever the umask, since containers read these files as other users.
pub(super) fn put(path: &Path, text: &str, mode: u32) -> Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let attempt = || -> io::Result<()> {
        let is_new = !folder.exists();
        fs::create_dir_all(folder)?;
        if folder.ends_with(".muster") {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o700))?;
        } else if is_new {
            fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
        }
        replace(path, text, mode)?;
        fs::set_permissions(path, fs::Permissions::from_mode(mode))
    };
    attempt().map_err(|error| {
        Error::system(format!("cannot write {}: {error}", shown(path))).help("choose a folder that you can write to")
    })
}
