//! `muster contracts`: compares two versions of a contract, and shows which versions are in use.
//!
//! `diff` and `usage` are the two commands. `version` loads what `diff` compares, `recorded` makes the check of
//! `--recorded`, and `findings` puts its result into words.

mod diff;
mod findings;
mod recorded;
mod usage;
mod version;

use clap::Subcommand;

pub(crate) use self::diff::diff;
pub(crate) use self::usage::usage;
use crate::spec::HumanDuration;

#[derive(Subcommand)]
pub(crate) enum ContractsCommand {
    /// List the changes between two versions, and say whether the number is right and whom to deploy first
    #[command(after_help = "Exit codes: 0 all is well, 1 a change breaks or cannot be judged, or a recorded payload \
                            would be refused, 2 a bad file")]
    Diff(diff::DiffArgs),
    /// Show who sent and accepted which version, and whether an old one can be dropped
    Usage {
        /// How far to look back
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = HumanDuration::parse)]
        since: HumanDuration,
    },
}
