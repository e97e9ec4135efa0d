//! `muster-leader`

fn main() -> std::process::ExitCode {
    muster::programs::leader()
}
