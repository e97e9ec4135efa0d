//! A child process that ends with its test, and shows its log if the test fails.

use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde_json::Value;
use tempfile::NamedTempFile;

use super::eventually;

/// Dropping it is `kill -9`.
pub struct Process {
    label: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

#[derive(Debug)]
pub struct Output {
    /// None if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Process {
    pub fn spawn(label: &str, command: &mut Command) -> Self {
        Self::spawn_with_stdin(label, command, Stdio::null())
    }

    pub fn spawn_with_stdin(label: &str, command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let child =
            command.stdin(stdin).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap()).spawn().unwrap();
        Self { label: label.to_owned(), child, stdout, stderr }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        // The other threads go on until the one that got this signal has had its turn on a processor.
        if signal == Signal::STOP {
            waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        }
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.stderr.path()).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("{} logs {text:?}", self.label), || self.log().contains(text).then_some(()));
    }

    /// The status and the body at a path of its `MUSTER_HTTP_ADDR`.
    pub fn probe(&self, path: &str) -> (u16, String) {
        self.await_log("probes and metrics are at");
        let address = self.log().split("metrics are at ").nth(1).unwrap().split(['\n', '"']).next().unwrap().to_owned();
        let response =
            reqwest::blocking::Client::builder().no_proxy().build().unwrap().get(address + path).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    /// Waits until `/readyz` refuses with these words.
    #[track_caller]
    pub fn await_unready(&self, words: &str) {
        eventually(&format!("{} is not ready, and says {words:?}", self.label), || {
            matches!(self.probe("/readyz"), (503, why) if why.contains(words)).then_some(())
        });
    }

    pub fn ready(self) -> Self {
        self.await_log("the replica is ready");
        self
    }

    #[track_caller]
    pub fn finish(mut self) -> Output {
        let status = eventually(&format!("{} exits", self.label), || self.child.try_wait().unwrap());
        Output { code: status.code(), stdout: std::fs::read_to_string(self.stdout.path()).unwrap(), stderr: self.log() }
    }

    /// SIGTERM, and the wait for its drain.
    #[track_caller]
    pub fn stop(self) -> Output {
        self.signal(Signal::TERM);
        self.finish()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            eprintln!("--- {} ({})\n{}", self.label, self.pid(), lines[lines.len().saturating_sub(30)..].join("\n"));
        }
    }
}

impl Output {
    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self:?}"))
    }

    #[track_caller]
    pub fn json_lines(&self) -> Value {
        self.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()).collect()
    }
}
