//! The supervisor's files in a project's `.muster/`: its locks, its socket, its output and the broker's address.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;
use tokio::net::{UnixListener, UnixStream};

use crate::error::Error;

/// How often to look again at a lock or socket, neither of which announces a change.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(3);

const SOCKET: &str = "supervisor.sock";
/// macOS allows 104 bytes and Linux 108.
const MAX_SOCKET_PATH_BYTES: usize = 100;

#[derive(Clone, Debug)]
pub(super) struct StateDir {
    pub root: PathBuf,
    pub path: PathBuf,
}

impl StateDir {
    /// Works out the paths, and creates nothing on disk.
    pub(super) fn locate(root: &Path) -> Result<Self, Error> {
        // The parent of a bare file name is the empty path, which `absolute` refuses.
        let root = path::absolute(Path::new(".").join(root)).map_err(|error| {
            Error::system(format!("cannot read the current folder: {error}")).help("change to a folder that exists")
        })?;
        Ok(Self { path: root.join(".muster"), root })
    }

    pub(super) fn create(root: &Path) -> Result<Self, Error> {
        let state = Self::locate(root)?;
        fs::create_dir_all(&state.path).map_err(|error| state.io_error(error))?;
        let ignore = state.path.join(".gitignore");
        if !ignore.exists() {
            fs::write(ignore, "*\n").map_err(|error| state.io_error(error))?;
        }
        Ok(state)
    }

    pub(super) fn io_error(&self, error: io::Error) -> Error {
        Error::system(format!("cannot use {}: {error}", self.path.display()))
            .help("keep the project in a writable folder on a local disk, or set NATS_URL to use another broker")
    }

    /// Takes the lock that makes its holder the project's supervisor. Returns `None` if the lock is held.
    pub(super) fn try_lock(&self) -> Result<Option<File>, Error> {
        try_lock(&self.path.join("supervisor.lock")).map_err(|error| self.io_error(error))
    }

    /// Opens the broker's folder, for [`Self::check_unchanged`].
    pub(super) fn open_store(&self) -> Option<File> {
        File::open(self.path.join("jetstream")).ok()
    }

    /// Fails if the supervisor's open lock, or the broker's folder, is no longer at its path. The broker would go on
    /// accepting runs, and write them to files that have been removed.
    pub(super) fn check_unchanged(&self, lock: &File, store: Option<&File>) -> Result<(), Error> {
        let is_at = |file: &File, name: &str| match (file.metadata(), fs::metadata(self.path.join(name))) {
            (Ok(open), Ok(named)) => (open.dev(), open.ino()) == (named.dev(), named.ino()),
            (_, Err(error)) => error.kind() != io::ErrorKind::NotFound,
            (Err(_), _) => true,
        };
        if is_at(lock, "supervisor.lock") && store.is_none_or(|store| is_at(store, "jetstream")) {
            return Ok(());
        }
        Err(Error::system(format!("{} was removed or replaced while the broker was using it", self.path.display()))
            .help("if you are restoring a copy, put it in place again now that nothing runs; then start `muster dev`"))
    }

    /// Takes the lock that a client holds while it starts a supervisor, so that several clients do not start one each.
    pub(super) fn try_lock_start(&self) -> Result<Option<File>, Error> {
        try_lock(&self.path.join("start.lock")).map_err(|error| self.io_error(error))
    }

    pub(super) fn log_path(&self) -> PathBuf {
        self.path.join("local.log")
    }

    pub(super) fn open_log(&self) -> Result<File, Error> {
        File::options().create(true).append(true).open(self.log_path()).map_err(|error| self.io_error(error))
    }

    pub(super) fn last_port(&self) -> Option<u16> {
        fs::read_to_string(self.path.join("broker.port")).ok()?.trim().parse().ok().filter(|port| *port != 0)
    }

    pub(super) fn write_broker_url(&self, url: &str, port: u16) -> io::Result<()> {
        fs::write(self.path.join("broker.port"), format!("{port}\n"))?;
        // The file is renamed into place, so that a reader never sees half of it.
        let draft = self.path.join("broker.url.new");
        fs::write(&draft, format!("{url}\n"))?;
        fs::rename(draft, self.path.join("broker.url"))
    }

    pub(super) fn remove_broker_url(&self) {
        let _ = fs::remove_file(self.path.join("broker.url"));
    }

    pub(super) fn listen(&self) -> io::Result<UnixListener> {
        self.listen_at(SOCKET).map(|(listener, ..)| listener)
    }

    /// Binds a socket, and also returns its [address](Self::socket_address). Only the holder of the supervisor's lock
    /// may call this, because it replaces any socket that an earlier supervisor has left.
    pub(super) fn listen_at(&self, name: &str) -> io::Result<(UnixListener, PathBuf, Option<TempDir>)> {
        let _ = fs::remove_file(self.path.join(name));
        let (path, link) = self.socket_address(name)?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok((listener, path, link))
    }

    pub(super) async fn connect(&self) -> io::Result<UnixStream> {
        fs::symlink_metadata(self.path.join(SOCKET))?;
        let (path, _link) = self.socket_address(SOCKET)?;
        UnixStream::connect(path).await
    }

    pub(super) fn remove_socket(&self) {
        let _ = fs::remove_file(self.path.join(SOCKET));
    }

    /// Returns a path to a socket that is short enough for the system. If the real path is too long, it goes through
    /// a link in a temporary folder, which the caller must keep until it has bound or connected.
    fn socket_address(&self, name: &str) -> io::Result<(PathBuf, Option<TempDir>)> {
        let direct = self.path.join(name);
        if direct.as_os_str().len() <= MAX_SOCKET_PATH_BYTES {
            return Ok((direct, None));
        }
        let folder = match tempfile::tempdir() {
            Ok(folder) if folder.path().join("m").join(name).as_os_str().len() <= MAX_SOCKET_PATH_BYTES => folder,
            _ => tempfile::tempdir_in("/tmp")?,
        };
        let link = folder.path().join("m");
        symlink(&self.path, &link)?;
        Ok((link.join(name), Some(folder)))
    }
}

/// Waits for a lock by polling, because Ctrl-C could not cancel a blocked thread.
pub(super) async fn wait_for_lock(path: &Path) -> io::Result<File> {
    loop {
        match try_lock(path)? {
            Some(lock) => return Ok(lock),
            None => tokio::time::sleep(POLL_INTERVAL * 10).await,
        }
    }
}

/// Lock files are never removed: two processes could then each lock a different file of the same name.
fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
