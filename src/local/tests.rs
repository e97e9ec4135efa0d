//! Tests of a supervisor in this process, with a real broker, and with shell scripts as its programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::shutdown::Shutdown;
use super::state_dir::{POLL_INTERVAL, StateDir};
use super::supervisor::{ProgramLoader, serve};
use super::*;
use crate::error::{Error, ErrorKind};

const TIMEOUT: Duration = Duration::from_secs(30);

struct Project {
    root: PathBuf,
    /// The one program. An empty script stands for a broken manifest.
    script: Arc<Mutex<String>>,
    _folder: TempDir,
}

impl Project {
    fn new(script: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().join("a folder too deep for a socket, café ".repeat(4).trim());
        fs::create_dir(&root).unwrap();
        Self { root, script: Arc::new(Mutex::new(script.into())), _folder: folder }
    }

    fn edit(&self, script: &str) {
        *self.script.lock().unwrap() = script.into();
    }

    fn loader(&self) -> ProgramLoader {
        let script = self.script.clone();
        Arc::new(move || {
            let script = script.lock().unwrap().clone();
            if script.is_empty() {
                return Err(Error::usage("the manifest is broken").help("mend it"));
            }
            let args = vec!["-c".into(), script.clone()];
            let program = Program { label: "agent".into(), command: "sh".into(), args, ..Program::default() };
            Ok(ProgramSet { programs: vec![program], fingerprint: script })
        })
    }

    async fn supervise(&self, mode: Mode) -> (Shutdown, JoinHandle<()>) {
        // A first download must not count against the deadlines.
        nats_server().await.unwrap();
        let (root, loader, shutdown) = (self.root.clone(), self.loader(), Shutdown::default());
        let handle = shutdown.clone();
        let task =
            tokio::spawn(async move { drop(serve(&root, mode, DevHooks::default(), loader, shutdown).await.unwrap()) });
        let state = StateDir::locate(&self.root).unwrap();
        until(async || state.connect().await.is_ok()).await;
        (handle, task)
    }

    async fn attach(&self, need: Need) -> Result<Attachment, Error> {
        attach(&self.root, Path::new("muster.toml"), need).await
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.root.join(file)).unwrap_or_default().trim().into()
    }
}

async fn until(condition: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never held");
        sleep(POLL_INTERVAL).await;
    }
}

fn address(url: &str) -> &str {
    url.strip_prefix("nats://").unwrap()
}

#[tokio::test]
async fn programs_start_when_asked_for_and_all_stops_with_the_last_client() {
    let project =
        Project::new("trap 'cp .muster/broker.url end; exit' TERM; echo $NATS_URL $MUSTER_DRAIN >env; sleep 60 & wait");
    let (_, supervisor) = project.supervise(Mode::OnDemand).await;
    let reader = project.attach(Need::Broker).await.unwrap();
    let url = reader.url.clone();
    TcpStream::connect(address(&url)).await.unwrap();
    assert_eq!(project.read(".muster/broker.url"), url);
    assert_eq!(project.read(".muster/.gitignore"), "*");
    assert_eq!(project.read("env"), "");
    assert!(!reader.dev && !dev_is_running(&project.root).await);

    let runner = project.attach(Need::Everything).await.unwrap();
    until(async || project.read("env") == format!("{url} 0s")).await;
    reader.leave().await;
    assert!(!supervisor.is_finished());
    runner.leave().await;
    assert_eq!(project.read("end"), url, "the program stops while the broker is still up");
    assert_eq!(project.read(".muster/broker.url"), "");
    supervisor.await.unwrap();
}

#[tokio::test]
async fn a_program_that_dies_is_reported_and_restarted() {
    let project = Project::new("echo starting; echo no key >&2; exit 3");
    project.supervise(Mode::OnDemand).await;
    let mut client = project.attach(Need::Everything).await.unwrap();
    for _ in 0..2 {
        let exit = timeout(TIMEOUT, client.next_program_exit()).await.unwrap();
        assert_eq!((&*exit.label, exit.code, &*exit.last_lines), ("agent", Some(3), "starting\nno key"));
    }
    client.leave().await;
}

#[tokio::test]
async fn a_new_client_gets_the_project_as_it_is_now() {
    let project = Project::new("echo one >version; sleep 60");
    project.supervise(Mode::OnDemand).await;
    let first = project.attach(Need::Everything).await.unwrap();
    project.edit("");
    let error = project.attach(Need::Everything).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    assert_eq!((error.message(), error.remedy()), ("the manifest is broken", Some("mend it")));

    project.edit("echo two >version; sleep 60");
    let second = project.attach(Need::Everything).await.unwrap();
    until(async || project.read("version") == "two").await;
    first.leave().await;
    second.leave().await;
}

#[tokio::test]
async fn a_port_that_was_taken_since_last_time_is_given_up() {
    let project = Project::new("");
    let stranger = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let taken = stranger.local_addr().unwrap();
    StateDir::create(&project.root).unwrap().write_broker_url("stale", taken.port()).unwrap();
    project.supervise(Mode::OnDemand).await;
    let client = project.attach(Need::Broker).await.unwrap();
    assert_ne!(address(&client.url), taken.to_string());
    client.leave().await;
}

#[tokio::test]
async fn dev_follows_changes_outlives_clients_and_refuses_a_second_dev() {
    let project = Project::new("sleep 60");
    let (shutdown, supervisor) = project.supervise(Mode::Dev).await;
    project.attach(Need::Everything).await.unwrap().leave().await;
    assert!(dev_is_running(&project.root).await);
    let error =
        serve(&project.root, Mode::Dev, DevHooks::default(), project.loader(), Shutdown::default()).await.unwrap_err();
    assert!(error.message().contains("already running"));

    project.edit("trap '' TERM; echo stubborn >version; sleep 60");
    until(async || project.read("version") == "stubborn").await;

    let mut client = project.attach(Need::Broker).await.unwrap();
    shutdown.requested.cancel();
    assert_eq!(timeout(TIMEOUT, client.next_program_exit()).await.unwrap().label, ProgramExit::SUPERVISOR);
    assert!(!supervisor.is_finished());
    shutdown.forced.cancel();
    timeout(TIMEOUT, supervisor).await.unwrap().unwrap();
}
