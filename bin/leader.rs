//! `muster-leader`: one replica of the leader, which drives runs.

use std::time::Duration;

/// A leader makes many small values on one thread and drops them on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // The allocator gives free memory back only while it is busy, so an idle leader would stay at its peak.
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(Duration::from_secs(5));
            mimalloc::collect(true);
        }
    });
    muster::programs::leader()
}
