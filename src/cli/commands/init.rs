//! `muster init`: writes a starter project.

use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use serde_json::json;

use super::shared::templates::{
    BRIEF, BRIEF_QUESTION, CARGO_TOML, EXEC, GARDEN, PYTHON, RUST, SDK, SOURCE_DIR, SUPPORT, SUPPORT_GITIGNORE, TEAM,
    write_project,
};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_json, print_line, shell_quoted};
use crate::error::{Error, Result};
use crate::manifest::{Project, display_path};
use crate::process::installation::bundled_server;

#[derive(Args)]
pub(crate) struct InitArgs {
    /// Where to put it; no file is overwritten
    #[arg(default_value = ".")]
    dir: PathBuf,
    /// What to start from
    #[arg(long, value_name = "NAME", default_value = "brief")]
    template: Template,
}

#[derive(Clone, Copy, ValueEnum)]
enum Template {
    /// The researcher, writer and reviewer of `muster demo`
    Brief,
    /// Two short Python scripts, and a contract between them
    Exec,
    /// Two model agents, and teams that route and coordinate them
    Team,
    /// A long-lived Python agent
    Python,
    /// A typed Rust agent, as a Cargo package
    Rust,
    /// Adam tells Eve where water is, and Eve checks; in Python, with no model
    Garden,
    /// A support desk in Python: a chat page that streams, tools, approvals and tests
    Support,
}

const SUPPORT_STEPS: &str = "muster run orders --session ada

To chat, you need a model, and Muster's wheel installed with the extra `support`:

  cp .env.example .env    # then name your model in .env
  muster dev              # the staff's page is at http://127.0.0.1:7700
  uvicorn app:app         # in a second terminal; the chat is at http://127.0.0.1:8000

`pytest` runs the tests, which need no model.";

pub(crate) fn init(globals: &Globals, args: &InitArgs) -> Result<Exit> {
    let cargo_toml = CARGO_TOML.replace("MUSTER_SOURCE", &toml::Value::from(SOURCE_DIR).to_string());
    let summarize =
        r#"muster run summarize --input '{"body": "Bees dance. The dance tells other bees where to fly."}'"#;
    // The wheel has installed the SDK, and a copy would hide that one from Python.
    let sdk = if bundled_server().is_none() { SDK } else { &[] };
    let (mut files, first_commands) = match args.template {
        Template::Brief => ([BRIEF, globals.manual].concat(), format!("muster run brief \"{}\"", BRIEF_QUESTION)),
        Template::Exec => {
            (EXEC.to_vec(), "muster run words \"the quick brown fox jumps over the lazy dog\"".to_owned())
        }
        Template::Team => (
            TEAM.to_vec(),
            "MUSTER_MODEL=qwen3 muster run panel \"We rewrite our billing system over the summer.\"".to_owned(),
        ),
        Template::Python => ([PYTHON, sdk].concat(), summarize.to_owned()),
        Template::Rust => ([RUST, &[("Cargo.toml", &cargo_toml)]].concat(), format!("cargo build\n  {summarize}")),
        Template::Garden => (
            [GARDEN, sdk].concat(),
            ["muster run adam water", "muster memory eve", "muster tick", "muster memory eve", "muster messages"]
                .join("\n  "),
        ),
        Template::Support => (SUPPORT.to_vec(), SUPPORT_STEPS.to_owned()),
    };
    let root =
        std::path::absolute(&args.dir).map_err(|error| Error::usage(format!("cannot use that folder: {error}")))?;
    // Many new repositories have a `.gitignore` already. That one is kept, and is no reason to refuse.
    let has_gitignore = root.join(".gitignore").symlink_metadata().is_ok();
    if !has_gitignore {
        let ignored = match args.template {
            Template::Rust => "/target\n.env\n",
            Template::Support => SUPPORT_GITIGNORE,
            _ => ".env\n.venv/\n__pycache__/\n",
        };
        files.push((".gitignore", ignored));
    }
    if let Some((existing, _)) = files.iter().find(|(file, _)| root.join(file).symlink_metadata().is_ok()) {
        return Err(Error::usage(format!("{} exists already", display_path(&root.join(existing))))
            .help("name a new folder: `muster init DIR`"));
    }
    let project = Project::load(&write_project(&root, &files, &system_name(&root))?)?;
    project.init_keys()?;
    project.reconcile_lockfile(true, false)?;
    if matches!(args.template, Template::Rust) && !Path::new(SOURCE_DIR).join("Cargo.toml").is_file() {
        note("warning: Muster's source is not on this machine; set the `path` or `git` of muster-agents in Cargo.toml");
    }
    if matches!(args.template, Template::Support) && has_gitignore {
        note("warning: your .gitignore is unchanged; make sure that it lists .env, which will hold your model's key");
    }
    if globals.json {
        print_json(
            &json!({"manifest": project.manifest, "files": files.iter().map(|(file, _)| file).collect::<Vec<_>>()}),
        );
    } else {
        let cd_command = if args.dir == Path::new(".") {
            String::new()
        } else {
            format!("  cd {}\n", shell_quoted(&args.dir.to_string_lossy()))
        };
        print_line(format_args!("Made {}. Try it:\n\n{cd_command}  {first_commands}", display_path(&project.manifest)));
    }
    Ok(Exit::Success)
}

/// Makes a valid name for a system from the name of the project's folder.
fn system_name(root: &Path) -> String {
    let folder = root.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let words: Vec<&str> = folder.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name: String = words.join("-").chars().take(48).collect();
    if name.is_empty() { "project".to_owned() } else { name }
}
