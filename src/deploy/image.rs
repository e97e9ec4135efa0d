//! Writes the project's Dockerfile, which builds on Muster's image, and its `.dockerignore`.

use std::path::PathBuf;

use super::constants::USER;
use super::deployment::Deployment;
use super::files::write_file;
use crate::error::Result;
use crate::manifest::read_text;

/// In `.dockerignore` the last line that matches wins, so these lines go at the end.
const IGNORED: &str = "\
# No key or secret goes into an image. `muster deploy` keeps these lines last.
**/.muster
**/.env
";

impl Deployment<'_> {
    /// Writes the Dockerfile if there is none, and makes `.dockerignore` end with `IGNORED`. The user's other edits to
    /// both are kept. Returns the paths that it has written.
    pub fn write_image_files(&self) -> Result<Vec<PathBuf>> {
        let dockerfile = self.project.root.join("Dockerfile");
        let ignore = self.project.root.join(".dockerignore");
        let mut written = Vec::new();
        let ignored = if ignore.exists() { read_text(&ignore)? } else { ".git\ntarget\ndeploy\n".to_owned() };
        let venv = self.venv_pattern().filter(|pattern| ignored.lines().all(|line| line != pattern));
        if venv.is_some() || !ignored.ends_with(IGNORED) {
            let mut lines = ignored.replace(IGNORED, "").trim_end().to_owned();
            if let Some(pattern) = venv {
                lines = format!("{lines}\n{pattern}");
            }
            write_file(&ignore, &format!("{lines}\n\n{IGNORED}"), 0o644)?;
            written.push(ignore);
        }
        if !dockerfile.exists() {
            write_file(&dockerfile, &self.dockerfile(), 0o644)?;
            written.push(dockerfile);
        }
        Ok(written)
    }

    /// The line that keeps the manifest's `venv` out of the image, where its links to this machine's Python would be
    /// broken. A folder outside the project needs none.
    fn venv_pattern(&self) -> Option<String> {
        let folder = self.project.root.join(self.project.system.venv.as_ref()?);
        let inside = folder.strip_prefix(&self.project.root).ok().filter(|path| !path.starts_with(".."))?;
        let mut pattern = String::from("/");
        for c in inside.to_str().filter(|path| !path.is_empty() && !path.contains(char::is_control))?.chars() {
            if r"*?[\".contains(c) {
                pattern.push('\\');
            }
            pattern.push(c);
        }
        Some(pattern)
    }

    fn dockerfile(&self) -> String {
        let manifest = self.project.manifest.file_name().unwrap_or_default().to_string_lossy();
        let manifest = serde_json::Value::from(format!("/app/{manifest}")).to_string().replace('$', "\\$");
        format!(
            "# Muster's own image is built from its source: docker build --file deploy/Dockerfile --tag muster:{version} .\n\
             ARG MUSTER_IMAGE=muster:{version}\n\
             FROM ${{MUSTER_IMAGE}}\n\
             \n\
             # Install what your agents need, such as:\n\
             # USER root\n\
             # RUN apt-get update && apt-get install --yes --no-install-recommends python3\n\
             # USER {USER}:{USER}\n\
             \n\
             ENV MUSTER_MANIFEST={manifest}\n\
             COPY --chown={USER}:{USER} . .\n",
            version = env!("CARGO_PKG_VERSION")
        )
    }
}
