//! `muster-agent`

fn main() -> std::process::ExitCode {
    muster::programs::agent()
}
