//! Telling a person that a run waits for them. It happens at least once for each wait.

use std::process::Stdio;
use std::time::Duration;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::bus::{Raw, retry_forever};
use crate::error::{Error, Result};
use crate::leader::Leader;
use crate::manifest::command::UserCommand;
use crate::manifest::{Project, env};
use crate::outgoing::{self, causes};
use crate::process::{ChildProcess, describe_exit};
use crate::protocol::{Cause, Place, Refusal, Timestamp};
use crate::run::Run;

const TRIES: u32 = 3;
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) struct Notifier {
    command: Option<UserCommand>,
    webhook: Option<(reqwest::Client, reqwest::Url)>,
}

impl Notifier {
    pub fn new(project: &Project) -> Result<Self> {
        let notify = &project.system.notify;
        let command =
            (!notify.command.is_empty()).then(|| UserCommand::new(project, &notify.command, &Default::default()));
        // An empty URL turns the webhook off, so that `${HOOK:-}` works where there is none.
        let url = notify.webhook.as_deref().map(env::expand).transpose()?.filter(|url| !url.is_empty());
        let webhook = url.map(|url| {
            let url = outgoing::parse_url(&url).ok_or_else(|| {
                Error::usage("`notify.webhook` is not a URL").help("start it with https:// or http://")
            })?;
            outgoing::client(&url).map(|client| (client, url))
        });
        Ok(Self { command: command.transpose()?, webhook: webhook.transpose()? })
    }

    async fn run_command(&self, notice: &str) -> Result<(), String> {
        let Some(command) = &self.command else { return Ok(()) };
        let failed = |error: std::io::Error| format!("cannot run `{}`: {error}", command.program());
        let mut process =
            ChildProcess::spawn(command.build().stdin(Stdio::piped()).stdout(Stdio::null())).map_err(failed)?;
        if let Some(mut stdin) = process.child.stdin.take() {
            let _ = stdin.write_all(notice.as_bytes()).await;
        }
        let status = process.child.wait().await.map_err(failed)?;
        if status.success() { Ok(()) } else { Err(format!("`{}` {}", command.program(), describe_exit(status))) }
    }

    async fn call_webhook(&self, notice: &str) -> Result<(), String> {
        let Some((client, url)) = &self.webhook else { return Ok(()) };
        let sent =
            client.post(url.clone()).header("content-type", "application/json").body(notice.to_owned()).send().await;
        // The URL of a webhook is often its only secret.
        match sent.map_err(|error| format!("the webhook failed: {}", causes(&error.without_url())))?.status() {
            status if status.is_success() => Ok(()),
            status => Err(format!("the webhook answered {status}")),
        }
    }
}

impl Leader {
    /// The id of a wait and what to say of it, if there is anybody to tell. Its payload must be loaded.
    pub(super) fn notice(&self, run: &Run, wait: usize) -> Option<(String, String)> {
        let waiting =
            run.open_wait(wait, &Place::default()).filter(|_| self.project.system.notify.is_set())?.describe();
        let (mut notice, root) = (json!(waiting), &run.start.root_id);
        notice["system"] = json!(self.project.system.name);
        notice["root_run_id"] = json!(root);
        notice["text"] = json!(format!(
            "An {} waits in run {root}. See it with: muster escalations show {}",
            waiting.kind, waiting.id
        ));
        Some((waiting.id, format!("{notice}\n")))
    }

    pub(crate) async fn notify(&self, root: &str, notice: Option<(String, String)>) {
        let _ = retry_forever("write the index", || self.bus.waits().mark_attention(root)).await;
        let Some((id, notice)) = notice else { return };
        let sent =
            tokio::join!(insist(|| self.notifier.run_command(&notice)), insist(|| self.notifier.call_webhook(&notice)));
        for why in [sent.0, sent.1].into_iter().filter_map(Result::err) {
            let raw = Raw {
                subject: format!("notify {id}"),
                sequence: 0,
                payload: why.clone().into(),
                time: Timestamp::now(),
            };
            self.bus
                .dead_letters()
                .record(&raw, &Refusal::new(Cause::Undelivered, format!("nobody was told of {id}: {why}")))
                .await;
        }
    }
}

async fn insist<F: Future<Output = Result<(), String>>>(send: impl Fn() -> F) -> Result<(), String> {
    let mut sent = Ok(());
    for earlier in 0..TRIES {
        tokio::time::sleep(Duration::from_millis(250) * earlier).await;
        sent = tokio::time::timeout(PATIENCE, send())
            .await
            .unwrap_or_else(|_| Err(format!("no answer within {PATIENCE:?}")));
        if sent.is_ok() {
            break;
        }
    }
    sent
}
