//! The memory limits of containers. Each is in MiB.

use crate::spec::{Agent, Kind, Size, System};

/// A process needs this much besides its work, however small `limits.memory` is.
pub(super) const SMALLEST_LIMIT: u64 = 128;

pub(super) fn mebibytes(size: Size) -> u64 {
    size.0.div_ceil(1 << 20)
}

/// The limit for a replica of `identity`. A process budgets at most half of its container's memory, so twice
/// `limits.memory` is the least that leaves it the whole budget. The commands of an agent are outside that budget, and
/// get as much again.
pub(super) fn limit_of(system: &System, identity: &str) -> u64 {
    let cap = match system.limits.memory_cap {
        Some(cap) => mebibytes(cap),
        None => mebibytes(system.limits.memory) * 2,
    };
    let own = cap.max(SMALLEST_LIMIT);
    let has_commands = system.agents.get(identity).is_some_and(|agent| runs_commands(system, agent));
    if has_commands { own * 2 } else { own }
}

fn runs_commands(system: &System, agent: &Agent) -> bool {
    match &agent.kind {
        Kind::Binary(_) => false,
        Kind::Exec { .. } | Kind::Worker(_) => true,
        Kind::Model(model_agent) => {
            system.mcp.iter().any(|(name, server)| !server.command.is_empty() && !model_agent.allowed(name).is_empty())
        }
    }
}

/// The value of `GOMEMLIMIT` for a Go program in a container with this limit. Go does not read the container's limit,
/// and would let its heap grow to twice what is in use.
pub(super) fn go_limit(limit: u64) -> String {
    format!("{}MiB", limit * 4 / 5)
}
