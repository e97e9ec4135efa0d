//! The project's own Dockerfile, on top of Muster's image, and what is kept out of it.

use std::path::PathBuf;

use super::files::put;
use super::{Deployment, USER};
use crate::error::Result;
use crate::manifest::read_text;

/// The last line that matches wins, so these go at the end.
const IGNORED: &str = "\
# No key or secret goes into an image. `muster deploy` keeps these lines last.
**/.muster
**/.env
";

impl Deployment<'_> {
    /// Both files are the user's to edit. Returns the paths that it has written.
    pub fn write_image_files(&self) -> Result<Vec<PathBuf>> {
        let (dockerfile, ignore) = (self.project.root.join("Dockerfile"), self.project.root.join(".dockerignore"));
        let mut written = Vec::new();
        let ignored = if ignore.exists() { read_text(&ignore)? } else { ".git\ntarget\ndeploy\n".to_owned() };
        if !ignored.ends_with(IGNORED) {
            put(&ignore, &format!("{}\n\n{IGNORED}", ignored.replace(IGNORED, "").trim_end()), 0o644)?;
            written.push(ignore);
        }
        if !dockerfile.exists() {
            put(&dockerfile, &self.dockerfile(), 0o644)?;
            written.push(dockerfile);
        }
        Ok(written)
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
