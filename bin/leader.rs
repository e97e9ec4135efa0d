//! `muster-leader`

/// A leader makes many small values on one thread and drops them on another, which the system's allocator does slowly.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    muster::programs::leader()
}
