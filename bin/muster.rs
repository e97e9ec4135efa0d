//! `muster`: the command line, with the pages of the manual that its demo reads.

macro_rules! embed_pages {
    ($($page:literal),+ $(,)?) => {
        &[$((concat!("docs/", $page), include_str!(concat!("../docs/", $page)))),+]
    };
}

/// The documents from which `muster demo` and the template `brief` answer questions.
const MANUAL: &[(&str, &str)] = embed_pages![
    "guides/agents.md",
    "guides/batch.md",
    "guides/contracts.md",
    "guides/local.md",
    "guides/messages.md",
    "guides/models.md",
    "guides/python.md",
    "guides/teams.md",
    "guides/workflows.md",
    "internals/architecture.md",
    "reference/cli.md",
    "reference/environment.md",
    "reference/errors.md",
    "reference/manifest.md",
    "reference/protocol.md",
    "reference/values.md",
    "reference/workers.md",
    "start/concepts.md",
];

fn main() -> std::process::ExitCode {
    muster::programs::muster_with_manual(MANUAL)
}
