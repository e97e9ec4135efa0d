//! Keeping the project's programs running.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;
use tokio::sync::broadcast;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::running::{Backoff, Running, describe};
use super::stop::Stop;
use super::{Fleet, Mode, Program, ProgramExit};

/// What all programs have in common.
#[derive(Clone)]
pub(super) struct Setting {
    pub root: PathBuf,
    pub mode: Mode,
    pub log: Log,
    pub troubles: broadcast::Sender<ProgramExit>,
}

impl Setting {
    /// Under `dev` a replica has time to finish its tasks. On demand it hands them back, as somebody is waiting.
    pub(super) fn grace(&self) -> Duration {
        match self.mode {
            Mode::Dev => Duration::from_secs(35),
            Mode::OnDemand => Duration::from_secs(3),
        }
    }
}

struct Member {
    label: String,
    stop: Stop,
    gone: CancellationToken,
}

/// The programs of the current fleet, and those of earlier ones that are still stopping.
pub(super) struct Crew {
    setting: Setting,
    stop: Stop,
    fingerprint: Option<String>,
    members: Vec<Member>,
}

impl Crew {
    pub(super) fn new(setting: Setting, stop: Stop) -> Self {
        Self { setting, stop, fingerprint: None, members: Vec::new() }
    }

    /// Makes this the running fleet, unless it is already.
    pub(super) fn follow(&mut self, fleet: Fleet, url: &str) {
        if self.fingerprint.as_ref() == Some(&fleet.fingerprint) {
            return;
        }
        let labels: Vec<_> = fleet.programs.iter().map(|program| program.label.as_str()).collect();
        let verb = if self.fingerprint.is_some() { "the project changed; restarting" } else { "starting" };
        self.setting.log.note(format!("{verb} {}", labels.join(", ")));
        self.fingerprint = Some(fleet.fingerprint);
        self.dismiss();

        let mut hired = Vec::new();
        for program in fleet.programs {
            // Each waits for its own predecessor, which may hold a port, but not for a slow one of another label.
            let same_label = self.members.iter().filter(|member| member.label == program.label);
            let predecessors: Vec<_> = same_label.map(|member| member.gone.clone()).collect();
            let (stop, gone) = (self.stop.part(), CancellationToken::new());
            hired.push(Member { label: program.label.clone(), stop: stop.clone(), gone: gone.clone() });
            let (setting, url) = (self.setting.clone(), url.to_owned());
            tokio::spawn(async move {
                let _gone = gone.drop_guard();
                all_gone(predecessors).await;
                keep(&program, &url, &setting, &stop).await;
            });
        }
        self.members.extend(hired);
    }

    /// Resolves when the programs that have been told to stop so far are gone.
    pub(super) fn dismissed(&self) -> impl Future<Output = ()> + Send + use<> {
        let dismissed = self.members.iter().filter(|member| member.stop.asked.is_cancelled());
        all_gone(dismissed.map(|member| member.gone.clone()).collect())
    }

    pub(super) async fn stop(mut self) {
        self.dismiss();
        self.dismissed().await;
    }

    fn dismiss(&mut self) {
        self.members.retain(|member| !member.gone.is_cancelled());
        self.members.iter().for_each(|member| member.stop.asked.cancel());
    }
}

async fn all_gone(members: Vec<CancellationToken>) {
    for gone in members {
        gone.cancelled().await;
    }
}

async fn keep(program: &Program, url: &str, setting: &Setting, stop: &Stop) {
    let label = &program.label;
    let mut backoff = Backoff::new();
    while !stop.asked.is_cancelled() {
        let (cause, code, last_lines) =
            match Running::start(command(program, url, setting), label, &setting.log, |_| true) {
                Ok(mut running) => {
                    let exit = stop.asked.run_until_cancelled(running.exited()).await;
                    let last_lines = running.finish(setting.grace(), stop).await;
                    let Some(status) = exit else { return };
                    (describe(status), status.and_then(|status| status.code()), last_lines)
                }
                Err(error) => {
                    let reason = format!("cannot run {}: {error}", program.command.display());
                    (format!("did not start ({reason})"), None, reason)
                }
            };
        // It fails only when no client is listening.
        let _ = setting.troubles.send(ProgramExit { label: label.clone(), code, last_lines });
        let pause = backoff.pause_after_death(Instant::now());
        setting.log.note(format!("{label} {cause}; restarting it in {pause:?}"));
        stop.asked.run_until_cancelled(sleep(pause)).await;
    }
}

fn command(program: &Program, url: &str, setting: &Setting) -> Command {
    let mut command = Command::new(&program.command);
    command.args(&program.args).current_dir(&setting.root).stdin(Stdio::null());
    for name in &program.hidden {
        command.env_remove(name);
    }
    command.envs(program.env.iter().cloned()).env("NATS_URL", url);
    if setting.mode == Mode::OnDemand {
        command.env("MUSTER_DRAIN", "0s");
    }
    command
}
