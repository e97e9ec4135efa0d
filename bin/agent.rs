//! `muster-agent`: serves one `exec`, `worker` or `model` agent of the manifest.

fn main() -> std::process::ExitCode {
    muster::programs::agent()
}
