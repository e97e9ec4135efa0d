//! `muster deploy`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use serde_json::json;

use crate::cli::Globals;
use crate::cli::output::{Exit, counted, note, out, out_json, quoted};
use crate::deploy::{Deployment, compose, k8s, nats};
use crate::error::Result;
use crate::manifest::shown;

#[derive(Args)]
pub(crate) struct Deploy {
    /// What to write
    target: Target,
    /// Where to write it [default: deploy/TARGET in the project]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The project's image [default: its name]
    #[arg(long, value_name = "NAME[:TAG]", value_parser = image)]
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

fn image(text: &str) -> Result<String, &'static str> {
    let safe = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/@".contains(c));
    let valid = safe && text.starts_with(|first: char| first.is_ascii_alphanumeric());
    valid.then(|| text.to_owned()).ok_or("write it as registry.example.com/name:tag")
}

pub(crate) fn deploy(globals: &Globals, args: Deploy) -> Result<Exit> {
    let project = globals.project()?;
    let deployment = Deployment::new(&project, args.image)?;
    let (name, files) = match args.target {
        Target::Compose => ("compose", compose::files(&deployment)?),
        Target::K8s => ("k8s", k8s::files(&deployment)?),
        Target::Nats => ("nats", nats::files(&deployment)),
    };
    let folder = args.out.unwrap_or_else(|| project.root.join("deploy").join(name));
    let mut written = files.write(&folder)?;
    let (here, root) = (quoted(&shown(&folder)), quoted(&shown(&project.root)));
    let build = format!("docker build --tag {} {root}", deployment.image);
    let next = match args.target {
        Target::Compose => format!("{build}\n  cd {here} && docker compose up --detach"),
        Target::K8s => format!("{build} && docker push {}\n  kubectl apply --kustomize {here}/base", deployment.image),
        Target::Nats => format!("nats-server --config {here}/nats.conf"),
    };
    let mut keyless = deployment.identities_without_public_key();
    if !matches!(args.target, Target::Nats) {
        written.extend(deployment.write_image_files()?);
        keyless = deployment.identities_missing_a_key();
    }
    if !keyless.is_empty() {
        note(format_args!(
            "warning: it cannot start without the keys of {}\n  \
             help: put them in .muster/keys/, or make them with `muster keys init`; then run this again",
            keyless.join(", ")
        ));
    }
    if globals.json {
        out_json(&json!({"files": written, "image": deployment.image, "missing_keys": keyless}));
    } else {
        out(format_args!("Wrote {}, for {}. Next:\n\n  {next}", counted(written.len(), "file"), shown(&folder)));
    }
    Ok(Exit::Success)
}
