//! Finds programs on disk.

use std::env;
use std::path::{self, Path, PathBuf};

use crate::error::Error;
use crate::process::is_executable;

/// The absolute path of a project's program.
///
/// A name with a slash is relative to `root`. Any other is looked for beside this executable, then in `PATH`, then in
/// the project's `target/release` and `target/debug`, where the newer build wins.
pub(crate) fn find_program(name: &str, root: &Path) -> Result<PathBuf, Error> {
    if name.contains('/') {
        let path = root.join(name);
        return executable(&path).ok_or_else(|| {
            if path.is_file() {
                Error::usage(format!("{} is not executable", path.display()))
                    .help(format!("run `chmod +x {name}` in {}", root.display()))
            } else {
                Error::usage(format!("there is no program at {}", path.display()))
                    .help("build it, or correct its path, which is relative to the manifest")
            }
        });
    }
    let beside = || executable(&env::current_exe().ok()?.with_file_name(name));
    let built = || {
        ["target/debug", "target/release"]
            .iter()
            .filter_map(|folder| executable(&root.join(folder).join(name)))
            .max_by_key(|path| path.metadata().and_then(|file| file.modified()).ok())
    };
    beside().or_else(|| in_path(name).next()).or_else(built).ok_or_else(|| {
        Error::usage(format!("cannot find the program `{name}` beside muster, in PATH or in the project's target/"))
            .help("build it with `cargo build`, install it, or give its path in the manifest")
    })
}

/// Every executable of that name in `PATH`, in order.
pub(super) fn in_path(name: &str) -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = env::var_os("PATH").iter().flat_map(env::split_paths).collect();
    folders.into_iter().filter_map(move |folder| executable(&folder.join(name)))
}

/// Returns the absolute path, if it is an executable file. It must be absolute because children run in another folder.
pub(super) fn executable(path: &Path) -> Option<PathBuf> {
    if is_executable(path) { path::absolute(path).ok() } else { None }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File, Permissions};
    use std::os::unix::fs::PermissionsExt;
    use std::time::{Duration, SystemTime};

    use super::*;

    fn create(path: &Path, mode: u32, age: u64) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let file = File::create(path).unwrap();
        file.set_permissions(Permissions::from_mode(mode)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
    }

    #[test]
    fn the_newer_build_wins() {
        let root = tempfile::tempdir().unwrap();
        let [debug, release] = ["debug", "release"].map(|kind| root.path().join(format!("target/{kind}/an-agent")));
        create(&debug, 0o755, 10);
        create(&release, 0o755, 20);
        assert_eq!(find_program("an-agent", root.path()).unwrap(), debug);
        create(&release, 0o755, 0);
        assert_eq!(find_program("an-agent", root.path()).unwrap(), release);
    }

    #[test]
    fn a_name_with_a_slash_is_relative_to_the_root() {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("bin/agent");
        assert!(find_program("bin/agent", root.path()).unwrap_err().message().contains("no program"));
        create(&path, 0o644, 0);
        assert!(find_program("bin/agent", root.path()).unwrap_err().message().contains("not executable"));
        create(&path, 0o755, 0);
        assert_eq!(find_program("bin/agent", root.path()).unwrap(), path);
    }
}
