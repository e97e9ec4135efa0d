//! `muster schema` and `muster completions`: what editors and shells need to know. Neither needs a project.

use clap_complete::Shell;

use crate::cli::output::{Exit, print_line};

pub(crate) fn schema() -> Exit {
    print_line(format_args!("{:#}", crate::manifest::json_schema()));
    Exit::Success
}

/// `muster` is the definition of the whole command line.
pub(crate) fn completions(shell: Shell, muster: &clap::Command) -> Exit {
    // The generators offer hidden commands too, so they get a copy without those.
    let mut visible = clap::Command::new("muster")
        .version(env!("CARGO_PKG_VERSION"))
        .args(muster.get_arguments().cloned())
        .subcommands(muster.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut visible, "muster", &mut script);
    print_line(String::from_utf8_lossy(&script).trim_end());
    Exit::Success
}
