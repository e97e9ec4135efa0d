//! `muster`

fn main() -> std::process::ExitCode {
    muster::programs::muster()
}
