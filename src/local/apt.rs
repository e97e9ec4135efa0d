//! Unpacks a package from the system's apt sources, without root and without changing apt's own state.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use tokio::io::AsyncReadExt;
use tokio::process::Command;

use crate::process::ChildProcess;
use crate::text::printable;

/// apt reads these after the system's settings, which still decide on proxies and trust. The hooks are cleared because
/// they assume root and change the system's state. Of the indexes, only the lists of packages are downloaded.
const SETTINGS: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Update::Post-Invoke-Stats;
#clear Acquire::IndexTargets::deb::Translations;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::DEP-11-icons-small;
#clear Acquire::IndexTargets::deb::DEP-11-icons;
#clear Acquire::IndexTargets::deb::Contents-deb;
#clear Acquire::IndexTargets::deb::CNF;
Acquire::Retries "1";
Acquire::http::Timeout "15";
Acquire::https::Timeout "15";
Dir::Cache::pkgcache "";
Dir::Cache::srcpkgcache "";
"#;

/// Downloads the package, working in the new folder `work`, and returns the folder that holds its files.
pub(super) async fn unpack(package: &str, work: &Path) -> Result<PathBuf, String> {
    let unwritable = |error| format!("cannot write to {}: {error}", work.display());
    for folder in ["lists/partial", "cache/archives/partial"] {
        fs::create_dir_all(work.join(folder)).map_err(unwritable)?;
    }
    fs::write(work.join("apt.conf"), SETTINGS).map_err(unwritable)?;
    let mut apt = Apt { work, options: Vec::new() };
    apt.set("Dir::State::lists", &work.join("lists"));
    apt.set("Dir::Cache", &work.join("cache"));
    if !apt.accepts_sources().await {
        apt.use_only_valid_sources().await.map_err(unwritable)?;
    }

    // An update fails if any one source does, so only a failed download is an error. The update's error is added to it.
    let update = apt.apt_get(&["update"]).await;
    let download = apt.apt_get(&["download", package]).await;
    if let Err(cause) = download {
        return Err(match update {
            Err(earlier) => format!("{cause} ({earlier})"),
            Ok(()) => cause,
        });
    }

    let archive = files_in(work).into_iter().find(|path| has_extension(path, "deb"));
    let files = work.join("files");
    run(Command::new("dpkg-deb").arg("-x").arg(archive.ok_or("apt downloaded nothing")?).arg(&files)).await?;
    Ok(files)
}

struct Apt<'a> {
    work: &'a Path,
    options: Vec<OsString>,
}

impl Apt<'_> {
    fn set(&mut self, name: &str, path: &Path) {
        let mut option = OsString::from(format!("{name}="));
        option.push(path);
        self.options.extend(["-o".into(), option]);
    }

    async fn apt_get(&self, args: &[&str]) -> Result<(), String> {
        let mut command = Command::new("apt-get");
        run(command.args(["-q", "-c", "apt.conf"]).args(&self.options).args(args).current_dir(self.work)).await
    }

    async fn accepts_sources(&self) -> bool {
        self.apt_get(&["update", "--print-uris"]).await.is_ok()
    }

    /// Switches to a copy of the sources that has only the entries that apt accepts. One malformed entry makes apt
    /// refuse them all.
    async fn use_only_valid_sources(&mut self) -> std::io::Result<()> {
        let copy = self.work.join("sources");
        // The copy is private, because an entry can hold a password.
        DirBuilder::new().mode(0o700).create(&copy)?;
        self.set("Dir::Etc::sourcelist", Path::new("/dev/null"));
        self.set("Dir::Etc::sourceparts", &copy);
        for (number, (extension, entry)) in system_sources().await.into_iter().enumerate() {
            let path = copy.join(format!("{number:04}.{extension}"));
            fs::write(&path, entry)?;
            if !self.accepts_sources().await {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// Every entry of the system's sources, with the file extension of its format.
async fn system_sources() -> Vec<(&'static str, String)> {
    let mut files = Vec::from_iter(configured_path("Dir::Etc::sourcelist/f").await);
    files.extend(configured_path("Dir::Etc::sourceparts/d").await.iter().flat_map(|folder| files_in(folder)));
    let mut entries = Vec::new();
    for file in files {
        let Ok(text) = fs::read_to_string(&file) else { continue };
        for (extension, separator) in [("list", "\n"), ("sources", "\n\n")] {
            if has_extension(&file, extension) {
                let found = text.split(separator).filter(|entry| !is_comment(entry));
                entries.extend(found.map(|entry| (extension, format!("{entry}\n"))));
            }
        }
    }
    entries
}

fn is_comment(entry: &str) -> bool {
    entry.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with('#'))
}

async fn configured_path(name: &str) -> Option<PathBuf> {
    let output = Command::new("apt-config").args(["shell", "VALUE", name]).output().await.ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().strip_prefix("VALUE='")?.strip_suffix('\'')?.into())
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path()).collect();
    files.sort();
    files
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// Runs a command. If it fails, returns the first error that it printed.
async fn run(command: &mut Command) -> Result<(), String> {
    let name = command.as_std().get_program().display().to_string();
    let failed = |error| format!("cannot run {name}: {error}");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut process = ChildProcess::spawn(command).map_err(failed)?;
    let mut errors = Vec::new();
    if let Some(mut stderr) = process.child.stderr.take() {
        stderr.read_to_end(&mut errors).await.map_err(failed)?;
    }
    let status = process.child.wait().await.map_err(failed)?;
    if status.success() {
        return Ok(());
    }
    let errors = String::from_utf8_lossy(&errors);
    let cause = errors.lines().find_map(|line| line.strip_prefix("E: ")).or_else(|| errors.lines().next());
    Err(format!("{name}: {}", cause.map_or_else(|| status.to_string(), printable)))
}
