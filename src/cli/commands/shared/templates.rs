//! The files of the starter projects, for `muster init` and `muster demo`.
//!
//! A new template is a folder in `examples/`, a list of its files here, and a variant of `Template` in `init.rs`.

use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::manifest::display_path;

/// Embeds files from a folder of this repository. Each keeps its path relative to that folder.
macro_rules! embed {
    ($folder:literal: $($file:literal),+ $(,)?) => {
        &[$(($file, include_str!(concat!("../../../../", $folder, $file)))),+]
    };
}

/// Pairs of a path and a text.
type Files = &'static [(&'static str, &'static str)];

pub(crate) const BRIEF: Files = embed!("examples/brief/":
    "muster.toml",
    "contracts/question/1.0.0.json",
    "contracts/findings/1.0.0.json",
    "contracts/assignment/1.0.0.json",
    "contracts/draft/1.0.0.json",
    "contracts/review/1.0.0.json",
);

/// The question that the demo asks by default, and that `muster init` suggests for `BRIEF`.
pub(crate) const BRIEF_QUESTION: &str = "Who owns a run when the leader is killed?";

pub(crate) const EXEC: Files =
    embed!("examples/exec/": "muster.toml", "count.py", "report.py", "contracts/counts/1.0.0.json");

pub(crate) const TEAM: Files = embed!("examples/team/": "muster.toml");

/// The Python SDK. It is written into a project, so that the project runs with a bare `python3`.
pub(crate) const SDK: Files = embed!("sdk/python/":
    "muster/__init__.py",
    "muster/_agent.py",
    "muster/_arguments.py",
    "muster/_async_branches.py",
    "muster/_async_waits.py",
    "muster/_branches.py",
    "muster/_debugger.py",
    "muster/_failure.py",
    "muster/_file.py",
    "muster/_handler.py",
    "muster/_host.py",
    "muster/_job.py",
    "muster/_json.py",
    "muster/_operations.py",
    "muster/_output.py",
    "muster/_plain.py",
    "muster/_process.py",
    "muster/_pydantic_dump.py",
    "muster/_pydantic_layout.py",
    "muster/_pydantic_load.py",
    "muster/_pydantic_schema.py",
    "muster/_same.py",
    "muster/_shapes.py",
    "muster/_stub_agent.py",
    "muster/_stub_chat.py",
    "muster/_stub_model.py",
    "muster/_system.py",
    "muster/_system_folder.py",
    "muster/_system_manifest.py",
    "muster/_system_process.py",
    "muster/_system_runs.py",
    "muster/_task.py",
    "muster/_thread_branches.py",
    "muster/_trial_operations.py",
    "muster/_values.py",
    "muster/client/__init__.py",
    "muster/client/_async.py",
    "muster/client/_blocking.py",
    "muster/client/_calls.py",
    "muster/client/_errors.py",
    "muster/client/_events.py",
    "muster/client/_records.py",
    "muster/client/_requests.py",
    "muster/client/_stream.py",
    "muster/client/_text.py",
    "muster/client/_transport.py",
    "muster/integrations/__init__.py",
    "muster/integrations/_changes.py",
    "muster/integrations/_current.py",
    "muster/integrations/_handler.py",
    "muster/integrations/_journal.py",
    "muster/integrations/_trail.py",
    "muster/integrations/_versions.py",
    "muster/integrations/langgraph/__init__.py",
    "muster/integrations/langgraph/_agent.py",
    "muster/integrations/langgraph/_breakpoints.py",
    "muster/integrations/langgraph/_decisions.py",
    "muster/integrations/langgraph/_execution.py",
    "muster/integrations/langgraph/_interrupts.py",
    "muster/integrations/langgraph/_journal.py",
    "muster/integrations/langgraph/_log.py",
    "muster/integrations/langgraph/_models.py",
    "muster/integrations/langgraph/_operations.py",
    "muster/integrations/langgraph/_questions.py",
    "muster/integrations/langgraph/_run.py",
    "muster/integrations/langgraph/_saver.py",
    "muster/integrations/langgraph/_session.py",
    "muster/integrations/langgraph/_subgraphs.py",
    "muster/integrations/langgraph/_text.py",
    "muster/integrations/langgraph/_tools.py",
    "muster/integrations/langgraph/_values.py",
    "muster/integrations/openai_agents/__init__.py",
    "muster/integrations/openai_agents/_agent.py",
    "muster/integrations/openai_agents/_approvals.py",
    "muster/integrations/openai_agents/_guardrails.py",
    "muster/integrations/openai_agents/_mcp.py",
    "muster/integrations/openai_agents/_model.py",
    "muster/integrations/openai_agents/_outputs.py",
    "muster/integrations/openai_agents/_policies.py",
    "muster/integrations/openai_agents/_runner.py",
    "muster/integrations/openai_agents/_tools.py",
    "muster/integrations/pydantic_ai/__init__.py",
    "muster/integrations/pydantic_ai/_agent.py",
    "muster/integrations/pydantic_ai/_deferred.py",
    "muster/integrations/pydantic_ai/_durability.py",
    "muster/integrations/pydantic_ai/_plans.py",
    "muster/py.typed",
    "muster/testing.py",
);

pub(crate) const PYTHON: Files = embed!("examples/python/":
    "muster.toml",
    "agent.py",
    "test_agent.py",
    "contracts/article/1.0.0.json",
    "contracts/summary/1.0.0.json",
);

pub(crate) const RUST: Files = embed!("examples/rust/":
    "muster.toml",
    "src/main.rs",
    "contracts/article/1.0.0.json",
    "contracts/summary/1.0.0.json",
);

/// The `Cargo.toml` of the Rust template. It is stored under another name, because Cargo would otherwise take the
/// template's folder for a package, and leave it out of Muster's own package.
pub(crate) const CARGO_TOML: &str = include_str!("../../../../examples/rust/Cargo.toml.in");

/// The folder from which this program was built. It may no longer exist.
pub(crate) const SOURCE_DIR: &str = env!("CARGO_MANIFEST_DIR");

pub(crate) const GARDEN: Files =
    embed!("examples/garden/": "muster.toml", "adam.py", "eve.py", "world.py", "world.txt");

/// It has no copy of the SDK, since it needs packages anyway.
pub(crate) const SUPPORT: Files = embed!("examples/support/":
    "muster.toml",
    ".env.example",
    "app.py",
    "shop.py",
    "tools.py",
    "test_desk.py",
    "static/index.html",
    "static/chat.css",
    "static/chat.js",
    "contracts/nothing/1.0.0.json",
    "contracts/refund/1.0.0.json",
);

pub(crate) const SUPPORT_GITIGNORE: &str = include_str!("../../../../examples/support/.gitignore");

/// Writes a template's files into `root`, with `name` as the system's name. Returns the path of the manifest.
pub(crate) fn write_project(root: &Path, files: &[(&str, &str)], name: &str) -> Result<PathBuf> {
    for (file, text) in files {
        let rename =
            |line: &str| if line.starts_with("name = ") { format!("name = \"{name}\"\n") } else { format!("{line}\n") };
        let text = if *file == "muster.toml" { text.lines().map(rename).collect() } else { (*text).to_owned() };
        let path = root.join(file);
        let written = std::fs::create_dir_all(path.parent().unwrap_or(root)).and_then(|()| std::fs::write(&path, text));
        written.map_err(|error| {
            Error::system(format!("cannot write {}: {error}", display_path(&path)))
                .help("choose a folder that you can write to")
        })?;
    }
    Ok(root.join("muster.toml"))
}
