//! Writes the project's Dockerfile, and its `.dockerignore`. The Dockerfile builds on Muster's image, or installs the
//! wheel if that is where this program came from.

use std::path::PathBuf;

use super::constants::USER;
use super::deployment::Deployment;
use super::files::write_file;
use crate::error::Result;
use crate::manifest::read_text;
use crate::process::installation::bundled_server;

/// In `.dockerignore` the last line that matches wins, so these lines go at the end.
const IGNORED: &str = "\
# No key or secret goes into an image. `muster deploy` keeps these lines last.
**/.muster
**/.env
";

/// The folder of the project from which an image installs Muster's wheel.
const WHEELS: &str = "wheels";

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

    /// The command that must come before `docker build`, if the Dockerfile installs a wheel that the project lacks.
    pub fn image_prerequisite(&self, quoted_root: &str) -> Option<String> {
        let dockerfile = read_text(&self.project.root.join("Dockerfile")).ok()?;
        let mut files = std::fs::read_dir(self.project.root.join(WHEELS)).into_iter().flatten().flatten();
        let has_wheel = files.any(|file| file.file_name().to_string_lossy().starts_with("muster_agents-"));
        (dockerfile.contains(&format!("COPY {WHEELS}/")) && !has_wheel).then(|| {
            format!("mkdir -p {quoted_root}/{WHEELS} && cp PATH/TO/muster_agents-*.whl {quoted_root}/{WHEELS}/")
        })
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
        let base = if bundled_server().is_some() { base_from_wheel() } else { base_from_source() };
        format!("{base}\nENV MUSTER_MANIFEST={manifest}\nCOPY --chown={USER}:{USER} . .\n")
    }
}

fn base_from_source() -> String {
    format!(
        "# Muster's own image is built from its source: docker build --file deploy/Dockerfile --tag muster:{version} .\n\
         ARG MUSTER_IMAGE=muster:{version}\n\
         FROM ${{MUSTER_IMAGE}}\n\
         \n\
         # Install what your agents need, such as:\n\
         # USER root\n\
         # RUN apt-get update && apt-get install --yes --no-install-recommends python3\n\
         # USER {USER}:{USER}\n",
        version = env!("CARGO_PKG_VERSION")
    )
}

fn base_from_wheel() -> String {
    format!(
        r#"# Put Muster's wheel in {WHEELS}/, and list the packages that your agents need in requirements.txt.
ARG PYTHON_IMAGE=python:3.13-slim
FROM ${{PYTHON_IMAGE}}

COPY {WHEELS}/*.whl requirements*.txt /opt/install/
RUN cd /opt/install && touch requirements.txt && python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --find-links . muster_agents-*.whl --requirement requirements.txt \
 && echo 'muster:x:{USER}:{USER}::/tmp:/usr/sbin/nologin' >>/etc/passwd \
 && echo 'muster:x:{USER}:' >>/etc/group \
 && install --directory --owner {USER} --group {USER} /app
ENV PATH=/opt/venv/bin:$PATH
USER {USER}:{USER}
WORKDIR /app
CMD ["muster", "--help"]
"#
    )
}
