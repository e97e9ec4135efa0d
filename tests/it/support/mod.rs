//! A project in a temporary folder, with a real broker and real processes. All of it is gone when the test ends.

pub mod api;
pub mod model;
pub mod peer;
mod process;
pub mod relay;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use process::{Output, Process};
use serde_json::Value;

/// Short enough that tests of failover are quick, and long enough for a busy machine.
pub const LEASE: Duration = Duration::from_secs(2);
const LIMITS: &str = "limits.lease = \"2s\"\nlimits.heartbeat = \"250ms\"\nlimits.dead_after = \"2s\"\n";

pub static NATS_SERVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let found =
        Command::new(env!("CARGO_BIN_EXE_muster")).arg("nats-server").stderr(Stdio::inherit()).output().unwrap();
    assert!(found.status.success(), "these tests need a nats-server");
    String::from_utf8(found.stdout).unwrap().trim().into()
});

/// Waits for a condition. The deadline is far off: it ends a hung test, and measures nothing.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

/// The path of one of this package's programs.
pub fn program(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_BIN_EXE_muster")).parent().unwrap();
    let found = [folder.join(name), folder.join("examples").join(name)].into_iter().find(|path| path.exists());
    found.unwrap_or_else(|| panic!("{name} is not built; run `cargo build --examples`, or `make test`"))
}

pub struct System {
    broker: Option<Process>,
    /// Unset for a project whose commands start their own broker.
    pub url: Option<String>,
    /// Given to every process.
    pub env: Vec<(String, String)>,
    folder: tempfile::TempDir,
}

impl System {
    /// An empty folder, and no broker.
    pub fn empty() -> Self {
        Self { broker: None, url: None, env: Vec::new(), folder: tempfile::tempdir().unwrap() }
    }

    /// A project and its broker. Nothing else runs yet.
    pub fn new(manifest: &str) -> Self {
        Self::with_files(manifest, &[])
    }

    pub fn with_files(manifest: &str, files: &[(&str, &str)]) -> Self {
        let mut system = Self::empty();
        files.iter().for_each(|(file, text)| system.write(file, text));
        system.write_manifest(manifest);
        system.start_broker(&[]);
        system
    }

    /// Adds a name and short leases to the text, and makes keys. More limits go first, as `limits.inbox = 3`.
    pub fn write_manifest(&self, manifest: &str) {
        self.write("muster.toml", format!("name = \"test\"\n{LIMITS}{manifest}"));
        self.muster(&["keys", "init"]).expect(0);
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    pub fn write(&self, file: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(file).parent().unwrap()).unwrap();
        std::fs::write(self.path(file), content).unwrap();
    }

    /// Empty for a file that is not there.
    pub fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.path(file)).unwrap_or_default()
    }

    /// On a free port the first time, and on the same port and data after that.
    pub fn start_broker(&mut self, options: &[&str]) {
        self.start_broker_with(&[&["-js", "-sd", "broker"], options].concat());
    }

    /// With no options but these and the address.
    pub fn start_broker_with(&mut self, options: &[&str]) {
        let port = self.url.as_deref().and_then(|url| url.rsplit(':').next()).unwrap_or("-1");
        let mut command = Command::new(&*NATS_SERVER);
        command.args(["-a", "127.0.0.1", "-p", port]).args(options);
        let broker = Process::spawn("nats-server", command.current_dir(self.path("")));
        broker.await_log("Server is ready");
        let address =
            broker.log().split("client connections on ").nth(1).unwrap().split_whitespace().next().unwrap().to_owned();
        (self.url, self.broker) = (Some(format!("nats://{address}")), Some(broker));
    }

    pub fn broker(&self) -> &Process {
        self.broker.as_ref().unwrap()
    }

    pub fn kill_broker(&mut self) {
        self.broker = None;
    }

    /// A command in the project, with none of the test runner's own settings.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(program(name));
        for (variable, _) in std::env::vars().filter(|(name, _)| {
            ["NATS_", "MUSTER_", "OTEL_", "RUST_LOG", "TRACEPARENT"].iter().any(|ours| name.starts_with(ours))
        }) {
            command.env_remove(variable);
        }
        command.current_dir(self.path("")).env("NATS_SERVER_BIN", &*NATS_SERVER).envs(self.env.iter().cloned());
        command.envs(self.url.iter().map(|url| ("NATS_URL", url)));
        command
    }

    /// Like [`Self::command`], for a process that may have this many MiB.
    pub fn capped(&self, name: &str, mebibytes: u64) -> Command {
        let (inner, mut command) = (self.command(name), Command::new("prlimit"));
        command.arg(format!("--data={}", mebibytes << 20)).arg(inner.get_program()).current_dir(self.path(""));
        for (name, value) in inner.get_envs() {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }

    pub fn leader(&self) -> Process {
        Process::spawn("leader", &mut self.command("muster-leader")).ready()
    }

    /// A replica of an agent: `muster-agent`, or the program that its `binary` names. Start a leader first.
    pub fn agent(&self, name: &str) -> Process {
        self.spawn_agent(name).ready()
    }

    /// Like [`Self::agent`], without waiting until it is ready.
    pub fn spawn_agent(&self, name: &str) -> Process {
        let manifest: toml::Table = self.read("muster.toml").parse().unwrap();
        match manifest["agents"][name].get("binary").and_then(toml::Value::as_str) {
            Some(binary) => Process::spawn(name, self.command(binary).env("AGENT", name)),
            None => Process::spawn(name, self.command("muster-agent").arg(name)),
        }
    }

    /// A leader, then one replica of each of these agents.
    pub fn start(&self, agents: &[&str]) -> Vec<Process> {
        let leader = self.leader();
        let starting: Vec<Process> = agents.iter().map(|name| self.spawn_agent(name)).collect();
        [leader].into_iter().chain(starting.into_iter().map(Process::ready)).collect()
    }

    /// Starts a `muster` command and leaves it running.
    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::spawn("muster", self.command("muster").args(args))
    }

    /// Runs a `muster` command to its end.
    pub fn muster(&self, args: &[&str]) -> Output {
        self.spawn(args).finish()
    }

    /// Queues a run, and returns its id.
    pub fn submit(&self, target: &str, input: Value) -> String {
        self.muster(&["run", target, "--input", &input.to_string(), "--detach"]).expect(0).stdout.trim().to_owned()
    }

    /// Makes a run, and returns its report once it has ended or waits for a person.
    pub fn run(&self, target: &str, input: Value) -> Value {
        self.muster(&["run", target, "--input", &input.to_string(), "--json"]).json()
    }

    /// The report of a run, once it has ended or waits for a person.
    pub fn watch(&self, run: &str) -> Value {
        self.muster(&["runs", "watch", run, "--json"]).json()
    }

    pub fn show(&self, run: &str) -> Value {
        self.muster(&["runs", "show", run, "--json"]).expect(0).json()
    }

    /// Waits until the first step of a run says this of why nobody takes its task.
    #[track_caller]
    pub fn await_stalled(&self, run: &str, words: &str) {
        eventually(&format!("the run says {words:?}"), || {
            self.show(run)["steps"][0]["stalled"].as_str().is_some_and(|why| why.contains(words)).then_some(())
        });
    }

    pub fn dead_letters(&self) -> Vec<Value> {
        self.muster(&["escalations", "list", "--json"]).expect(0).json()["dead_letters"].as_array().unwrap().clone()
    }

    /// What the replicas of a `test-agent` say that they did: `event` is `start` or `end`.
    pub fn ran(&self, agent: &str, event: &str) -> Vec<Value> {
        let log = self.read("ran.log");
        let lines = log
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).unwrap());
        lines.filter(|line: &Value| line["agent"] == agent && line["event"] == event).collect()
    }

    /// Waits until a `test-agent` has started this many tasks.
    #[track_caller]
    pub fn await_starts(&self, agent: &str, count: usize) -> Vec<Value> {
        eventually(&format!("{agent} has started {count} tasks"), || {
            Some(self.ran(agent, "start")).filter(|starts| starts.len() >= count)
        })
    }
}

impl Drop for System {
    /// The supervisor's log is the only record of what a command's own broker and programs said.
    fn drop(&mut self) {
        let log = self.read(".muster/local.log");
        if std::thread::panicking() && !log.is_empty() {
            eprintln!("--- .muster/local.log\n{}", log.lines().take(200).collect::<Vec<_>>().join("\n"));
        }
    }
}

/// Asserts that a run is complete, and returns its output.
#[track_caller]
pub fn completed(report: Value) -> Value {
    assert_eq!(report["status"], "complete", "{report:#}");
    report["output"].clone()
}

/// One field of each item of a list, as a list.
#[track_caller]
pub fn each(items: &Value, pointer: &str) -> Value {
    items.as_array().unwrap().iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
