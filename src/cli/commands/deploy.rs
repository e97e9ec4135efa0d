//! `muster deploy`: writes the files that `crate::deploy` generates, and says what to do next.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, note, print_json, print_line, shell_quoted};
use crate::deploy::{Deployment, compose, k8s, nats};
use crate::error::Result;
use crate::manifest::display_path;

#[derive(Args)]
pub(crate) struct DeployArgs {
    /// What to write
    target: Target,
    /// Where to write it [default: deploy/TARGET in the project]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The project's image [default: its name]
    #[arg(long, value_name = "NAME[:TAG]", value_parser = parse_image)]
    image: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Target {
    /// Docker Compose: a broker, Jaeger, the web page, two leaders and every agent
    Compose,
    /// Kubernetes, with Kustomize: the same with a broker of three nodes, and an overlay for KEDA
    K8s,
    /// The configuration of a nats-server, with a user for each identity
    Nats,
}

fn parse_image(text: &str) -> Result<String, &'static str> {
    let safe = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/@".contains(c));
    let valid = safe && text.starts_with(|first: char| first.is_ascii_alphanumeric());
    if valid { Ok(text.to_owned()) } else { Err("write it as registry.example.com/name:tag") }
}

pub(crate) fn deploy(globals: &Globals, args: DeployArgs) -> Result<Exit> {
    let project = globals.project()?;
    let deployment = Deployment::new(&project, args.image)?;
    let (name, files) = match args.target {
        Target::Compose => ("compose", compose::files(&deployment)?),
        Target::K8s => ("k8s", k8s::files(&deployment)?),
        Target::Nats => ("nats", nats::files(&deployment)),
    };
    let folder = args.out.unwrap_or_else(|| project.root.join("deploy").join(name));
    let mut written = files.write(&folder)?;
    // A broker needs only the public keys. The other targets need the private keys too.
    let mut missing_keys = deployment.identities_without_public_key();
    if !matches!(args.target, Target::Nats) {
        written.extend(deployment.write_image_files()?);
        missing_keys = deployment.identities_missing_a_key();
    }
    if !missing_keys.is_empty() {
        note(format_args!(
            "warning: it cannot start without the keys of {}\n  \
             help: put them in .muster/keys/, or make them with `muster keys init`; then run this again",
            missing_keys.join(", ")
        ));
    }
    let quoted_folder = shell_quoted(&display_path(&folder));
    let root = shell_quoted(&display_path(&project.root));
    let mut build = format!("docker build --tag {} {root}", deployment.image);
    if let Some(first) = deployment.image_prerequisite(&root) {
        build = format!("{first}\n  {build}");
    }
    let next = match args.target {
        Target::Compose => format!("{build}\n  cd {quoted_folder} && docker compose up --detach"),
        Target::K8s => {
            format!("{build} && docker push {}\n  kubectl apply --kustomize {quoted_folder}/base", deployment.image)
        }
        Target::Nats => format!("nats-server --config {quoted_folder}/nats.conf"),
    };
    if globals.json {
        print_json(&json!({"files": written, "image": deployment.image, "missing_keys": missing_keys}));
    } else {
        print_line(format_args!(
            "Wrote {}, for {}. Next:\n\n  {next}",
            counted(written.len(), "file"),
            display_path(&folder)
        ));
    }
    Ok(Exit::Success)
}
