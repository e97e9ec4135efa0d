//! `muster deploy`: writes the files that `crate::deploy` generates, and says what to do next.

mod flags;
mod target;

use std::path::PathBuf;

use clap::Args;
use serde_json::json;

use self::flags::Flags;
use self::target::Target;
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, counted, note, print_json, print_line, shell_quoted};
use crate::deploy::{BrokerSize, Deployment, compose, k8s, nats, previous};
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
    #[command(flatten)]
    flags: Flags,
}

fn parse_image(text: &str) -> Result<String, &'static str> {
    let safe = text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/@".contains(c));
    let valid = safe && text.starts_with(|first: char| first.is_ascii_alphanumeric());
    if valid { Ok(text.to_owned()) } else { Err("write it as registry.example.com/name:tag") }
}

pub(crate) fn deploy(globals: &Globals, args: DeployArgs) -> Result<Exit> {
    let project = globals.project()?;
    let given_flags = args.flags.given();
    let overlay = if args.flags.asks_for_keda() { "keda" } else { "base" };
    let deployment = Deployment::new(&project, args.flags.into_options(args.target, args.image)?)?;
    let (name, mut files) = match args.target {
        Target::Compose => ("compose", compose::files(&deployment)?),
        Target::K8s => ("k8s", k8s::files(&deployment)?),
        Target::Nats => ("nats", nats::files(&deployment)),
    };
    let folder = args.out.unwrap_or_else(|| project.root.join("deploy").join(name));
    previous::record_options(&mut files, &folder, &given_flags)?;
    let had_no_limits = previous::has_broker_without_limits(&folder);
    let mut written = files.write(&folder)?;
    if let Some(size) = deployment.generated_broker().filter(|_| had_no_limits) {
        warn_of_upgrade(args.target, size);
    }
    for agent in k8s::undescribed_when_idle(&deployment) {
        note(format_args!(
            "warning: while `{agent}` has no replica, the models that may call it get no description of it\n  \
             help: give it a `description` in the manifest"
        ));
    }
    if let Some(path) = deployment.credentials_in_project() {
        note(format_args!(
            "warning: {} is in the project, so `docker build` would copy it into the image\n  \
             help: move it into .muster/ or out of the project, or list it in .dockerignore",
            display_path(path)
        ));
    }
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
            format!(
                "{build} && docker push {}\n  kubectl apply --kustomize {quoted_folder}/{overlay}",
                deployment.image
            )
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

fn warn_of_upgrade(target: Target, size: BrokerSize) {
    let changes = match target {
        Target::Nats => "",
        Target::Compose | Target::K8s => ", move it from NATS 2.10 to 2.15, and limit every container's memory",
    };
    note(format_args!(
        "warning: unlike the earlier files, these limit the broker's store to {}{changes}\n  \
         help: if the system is running, first read \"Files of an earlier release\" in docs/operations/deployment.md; \
         --volume-size sets the store's limit",
        size.store_limit()
    ));
}
