//! `muster init`.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::cli::Globals;
use crate::cli::args::{Init, Template};
use crate::cli::output::{Exit, note, out, out_json, quoted};
use crate::error::{Error, Result};
use crate::manifest::{Project, shown};

/// Files of this repository, by their path below a folder of it.
macro_rules! embed {
    ($folder:literal: $($file:literal),+ $(,)?) => {
        &[$(($file, include_str!(concat!("../../../", $folder, $file)))),+]
    };
}

pub(super) type Files = &'static [(&'static str, &'static str)];

pub(super) const BRIEF: Files = embed!("examples/brief/":
    "muster.toml",
    "contracts/question/1.0.0.json",
    "contracts/findings/1.0.0.json",
    "contracts/assignment/1.0.0.json",
    "contracts/draft/1.0.0.json",
    "contracts/review/1.0.0.json",
);

const EXEC: Files = embed!("examples/exec/": "muster.toml", "count.py", "report.py", "contracts/counts/1.0.0.json");

const TEAM: Files = embed!("examples/team/": "muster.toml");

/// Written into a project, so that it runs with a bare `python3`.
const SDK: Files = embed!("sdk/python/":
    "muster/__init__.py",
    "muster/_agent.py",
    "muster/_failure.py",
    "muster/_handler.py",
    "muster/_host.py",
    "muster/_job.py",
    "muster/_json.py",
    "muster/_plain.py",
    "muster/_process.py",
    "muster/_pydantic_dump.py",
    "muster/_pydantic_layout.py",
    "muster/_pydantic_load.py",
    "muster/_pydantic_schema.py",
    "muster/_same.py",
    "muster/_shapes.py",
    "muster/_task.py",
    "muster/_values.py",
    "muster/testing.py",
    "muster/py.typed",
);

const PYTHON: Files = embed!("examples/python/":
    "muster.toml",
    "agent.py",
    "test_agent.py",
    "contracts/article/1.0.0.json",
    "contracts/summary/1.0.0.json",
);

const RUST: Files = embed!("examples/rust/":
    "muster.toml",
    "src/main.rs",
    "contracts/article/1.0.0.json",
    "contracts/summary/1.0.0.json",
);

/// Under its real name, Cargo would take the template for a package and leave it out of Muster's own.
const CARGO_TOML: &str = include_str!("../../../examples/rust/Cargo.toml.in");

/// Where the library that this program was built from is, if it is still there.
const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

const GARDEN: Files = embed!("examples/garden/": "muster.toml", "adam.py", "eve.py", "world.py", "world.txt");

pub(crate) fn init(globals: &Globals, args: &Init) -> Result<Exit> {
    let cargo_toml = CARGO_TOML.replace("MUSTER_SOURCE", &toml::Value::from(SOURCE).to_string());
    let summarize =
        r#"muster run summarize --input '{"body": "Bees dance. The dance tells other bees where to fly."}'"#;
    let (files, try_it) = match args.template {
        Template::Brief => {
            ([BRIEF, globals.manual].concat(), format!("muster run brief \"{}\"", super::demo::QUESTION))
        }
        Template::Exec => {
            (EXEC.to_vec(), "muster run words \"the quick brown fox jumps over the lazy dog\"".to_owned())
        }
        Template::Team => (
            TEAM.to_vec(),
            "MUSTER_MODEL=qwen3 muster run panel \"We rewrite our billing system over the summer.\"".to_owned(),
        ),
        Template::Python => ([PYTHON, SDK].concat(), summarize.to_owned()),
        Template::Rust => (
            [RUST, &[("Cargo.toml", &cargo_toml), (".gitignore", "/target\n")]].concat(),
            format!("cargo build\n  {summarize}"),
        ),
        Template::Garden => (
            [GARDEN, SDK].concat(),
            ["muster run adam water", "muster memory eve", "muster tick", "muster memory eve", "muster messages"]
                .join("\n  "),
        ),
    };
    let root =
        std::path::absolute(&args.dir).map_err(|error| Error::usage(format!("cannot use that folder: {error}")))?;
    if let Some((taken, _)) = files.iter().find(|(file, _)| root.join(file).symlink_metadata().is_ok()) {
        return Err(Error::usage(format!("{} exists already", shown(&root.join(taken))))
            .help("name a new folder: `muster init DIR`"));
    }
    let project = Project::load(&write(&root, &files, &system_name(&root))?)?;
    project.init_keys()?;
    project.reconcile_lockfile(true, false)?;
    if matches!(args.template, Template::Rust) && !Path::new(SOURCE).join("Cargo.toml").is_file() {
        note("warning: Muster's source is not on this machine; set the `path` or `git` of muster-agents in Cargo.toml");
    }
    if globals.json {
        out_json(
            &json!({"manifest": project.manifest, "files": files.iter().map(|(file, _)| file).collect::<Vec<_>>()}),
        );
    } else {
        let enter = if args.dir == Path::new(".") {
            String::new()
        } else {
            format!("  cd {}\n", quoted(&args.dir.to_string_lossy()))
        };
        out(format_args!("Made {}. Try it:\n\n{enter}  {try_it}", shown(&project.manifest)));
    }
    Ok(Exit::Success)
}

/// Writes a template under a name of its own, and returns its manifest.
pub(crate) fn write(root: &Path, files: &[(&str, &str)], name: &str) -> Result<PathBuf> {
    for (file, text) in files {
        let rename =
            |line: &str| if line.starts_with("name = ") { format!("name = \"{name}\"\n") } else { format!("{line}\n") };
        let text = if *file == "muster.toml" { text.lines().map(rename).collect() } else { (*text).to_owned() };
        let path = root.join(file);
        let written = std::fs::create_dir_all(path.parent().unwrap_or(root)).and_then(|()| std::fs::write(&path, text));
        written.map_err(|error| {
            Error::system(format!("cannot write {}: {error}", shown(&path)))
                .help("choose a folder that you can write to")
        })?;
    }
    Ok(root.join("muster.toml"))
}

fn system_name(root: &Path) -> String {
    let folder = root.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let words: Vec<&str> = folder.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    Some(words.join("-").chars().take(48).collect::<String>())
        .filter(|name| !name.is_empty())
        .unwrap_or_else(|| "project".to_owned())
}
