//! Asking the leader to erase runs and sessions. The client chooses the runs, and the leader checks each again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::find::{Lookup, unknown};
use super::listing::RunFilter;
use super::{Client, Found, check_id};
use crate::bus::Receipt;
use crate::contract::Lane;
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::{Address, Body, EDITION_OF_SCHEDULING, ForgetBody, LEADER, Labels, new_id};

/// How long a request waits while no leader is alive.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// How often the runs of a session are looked for, if new ones keep arriving while the others are erased.
const MAX_ROUNDS: usize = 3;
/// How many unfinished runs an error names.
const NAMED_RUNS: usize = 5;

/// What to erase. Pass it to [`Client::forget`].
#[derive(Debug, Clone)]
#[must_use]
pub struct Forget {
    which: Which,
    is_dry_run: bool,
}

#[derive(Debug, Clone)]
enum Which {
    Run(String),
    Session(String),
    Labels(Labels),
}

impl Forget {
    /// One run, with the runs that are nested in it.
    pub fn run(id: impl Into<String>) -> Self {
        Self { which: Which::Run(id.into()), is_dry_run: false }
    }

    /// All runs of a session, and the session's state and history.
    pub fn session(id: impl Into<String>) -> Self {
        Self { which: Which::Session(id.into()), is_dry_run: false }
    }

    /// The runs that have all of these labels. There must be at least one.
    pub fn labels(labels: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        let labels = labels.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { which: Which::Labels(labels), is_dry_run: false }
    }

    /// Only finds the runs, and erases nothing.
    pub fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }
}

/// What [`Client::forget`] has erased, and what it has not.
#[derive(Debug, Clone, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Forgotten {
    /// False for a dry run.
    pub erased: bool,
    /// The ids of the root runs that matched.
    pub runs: Vec<String>,
    /// The session that is erased with them.
    pub session_id: Option<String>,
    /// How many things of each kind were removed, such as `runs`, `results` and `chunks`. A kind of which there were
    /// none is left out.
    pub removed: BTreeMap<String, u64>,
    /// The places that may still hold data of the runs.
    pub kept: Vec<Kept>,
}

/// A place that may still hold data of a forgotten run.
#[derive(Debug, Clone, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Kept {
    /// `session`, `memory`, `message` or `run` for one that has an `id`. Otherwise `ids`, `copies`, `traces` or
    /// `backups`.
    pub kind: String,
    /// The session, the agent whose memory it is, the message or the run.
    pub id: Option<String>,
    /// What stays there, in words.
    pub note: String,
}

impl Kept {
    fn new(kind: &str, id: Option<&str>, note: impl Into<String>) -> Self {
        Self { kind: kind.to_owned(), id: id.map(str::to_owned), note: note.into() }
    }

    fn session(id: &str) -> Self {
        let note = format!("session `{id}` keeps its state and history, and its other runs have copies of those");
        Self::new("session", Some(id), note)
    }

    fn memory(agent: &str) -> Self {
        Self::new("memory", Some(agent), format!("`{agent}` keeps its memory of what it was told"))
    }

    fn message(id: &str) -> Self {
        Self::new("message", Some(id), format!("message `{id}`, because of which the run was started"))
    }

    fn run(id: &str) -> Self {
        Self::new("run", Some(id), format!("run `{id}`, which an agent started because of an erased message"))
    }

    /// What stays of any run.
    fn always() -> [Self; 4] {
        [
            ("ids", "the ids of the runs, in tombstones, for `limits.retention`"),
            ("copies", "copies in other runs such as retries, in agents' memories, and wherever agents, tools and models have put them"),
            ("traces", "traces, logs, and the notifications that were sent"),
            ("backups", "backups, and erased bytes in the broker's files until it rewrites those"),
        ]
        .map(|(kind, note)| Self::new(kind, None, note))
    }
}

/// The runs to erase, and what is known to stay of them.
#[derive(Default)]
struct Selection {
    runs: BTreeSet<String>,
    sessions: BTreeSet<String>,
    /// The message because of which the run was started.
    origin: Option<String>,
}

impl Client {
    /// Erases finished runs for good, with their results, checkpoints, large payloads, nested runs, messages and dead
    /// letters. It returns once a leader has done so, and is safe to repeat.
    ///
    /// If one of the runs has not ended, it erases nothing, and the error is a
    /// [`Conflict`](crate::UsageKind::Conflict). The id of a forgotten run cannot be used again for `limits.retention`.
    ///
    /// ```no_run
    /// # async fn erase(client: muster::Client) -> Result<(), muster::Error> {
    /// let forgotten = client.forget(muster::Forget::labels([("customer", "c-17")])).await?;
    /// for kept in &forgotten.kept {
    ///     println!("not erased: {}", kept.note);
    /// }
    /// # Ok(()) }
    /// ```
    pub async fn forget(&self, what: Forget) -> Result<Forgotten> {
        Box::pin(self.forget_with_progress(what, |_, _| ())).await
    }

    /// Calls `progress` before each request, with the number of runs that are erased and the number of all.
    pub(crate) async fn forget_with_progress(
        &self,
        Forget { which, is_dry_run }: Forget,
        progress: impl Fn(usize, usize),
    ) -> Result<Forgotten> {
        let session = if let Which::Session(id) = &which { Some(id.clone()) } else { None };
        let Selection { mut runs, sessions, origin } = self.select(&which).await?;
        let mut total = Receipt::default();
        if !is_dry_run && self.bus.provisioning().is_done().await? {
            let mut left = runs.clone();
            for round in 1.. {
                self.erase(&left, session.as_deref(), &mut total, &progress).await?;
                let Some(session) = session.as_ref().filter(|_| !total.is_session_erased) else { break };
                if round == MAX_ROUNDS {
                    return Err(Error::conflict(format!(
                        "session `{session}` is not erased, because it keeps getting runs"
                    ))
                    .help("stop what submits them, and repeat the request"));
                }
                left = self.select(&which).await?.runs;
                runs.extend(left.iter().cloned());
            }
        }
        let mut kept: Vec<Kept> =
            sessions.iter().filter(|id| Some(*id) != session.as_ref()).map(|id| Kept::session(id)).collect();
        kept.extend(origin.as_deref().map(Kept::message));
        kept.extend(total.remembered_by.iter().map(|agent| Kept::memory(agent)));
        kept.extend(total.started_runs.difference(&runs).map(|id| Kept::run(id)));
        kept.extend(Kept::always());
        let runs = runs.into_iter().collect();
        Ok(Forgotten { erased: !is_dry_run, runs, session_id: session, removed: total.removed.0, kept })
    }

    async fn select(&self, which: &Which) -> Result<Selection> {
        match which {
            Which::Run(id) => self.select_run(id).await,
            Which::Session(id) => self.select_matching(&RunFilter::new().session(id)).await,
            Which::Labels(labels) if labels.is_empty() => {
                Err(Error::usage("with no label, every run would be erased").help("name at least one label"))
            }
            Which::Labels(labels) => {
                self.select_matching(&RunFilter { labels: labels.clone(), ..RunFilter::default() }).await
            }
        }
    }

    async fn select_run(&self, id: &str) -> Result<Selection> {
        if check_id("a run", id).is_err() || !self.bus.provisioning().is_done().await? {
            return Err(unknown(id));
        }
        let record = self.bus.index().find(id).await?;
        if let Some(root) = record.as_ref().map(|record| &record.root_id).filter(|root| *root != id) {
            return Err(Error::conflict(format!("run `{id}` is a part of run `{root}`, which has copies of its data"))
                .help(format!("forget `{root}`")));
        }
        let mut selection = Selection { runs: BTreeSet::from([id.to_owned()]), ..Selection::default() };
        selection.sessions.extend(record.as_ref().and_then(|record| record.session.clone()));
        match self.look_up(id).await {
            Ok(Lookup::Unknown) => return Err(unknown(id)),
            Ok(Lookup::Found(_, Found::Started(run))) if run.finished.is_some() => {
                selection.sessions.extend(run.start.session.clone());
                selection.origin = run.start.origin.as_ref().map(|origin| origin.message_id.clone());
            }
            Ok(Lookup::Found(_, Found::Started(_) | Found::Pending(_))) => return Err(unfinished(&[id], false)),
            Ok(Lookup::Found(_, Found::Refused(_)) | Lookup::Forgotten(_)) => {}
            // A run whose log is damaged can be erased too.
            Err(error)
                if error.kind() == ErrorKind::Unreadable && record.is_some_and(|run| run.status.is_finished()) => {}
            Err(error) => return Err(error),
        }
        Ok(selection)
    }

    async fn select_matching(&self, filter: &RunFilter) -> Result<Selection> {
        let mut selection = Selection::default();
        let mut still_going = Vec::new();
        for run in self.all_runs(&RunFilter { includes_replays: true, ..filter.clone() }).await? {
            // The index is written a moment after the log, so it may not yet say that a run has ended.
            if !run.status.is_finished() && still_going.len() <= NAMED_RUNS && self.is_going(&run.run_id).await? {
                still_going.push(run.run_id.clone());
            }
            selection.sessions.extend(run.session);
            selection.runs.insert(run.run_id);
        }
        if still_going.is_empty() { Ok(selection) } else { Err(unfinished(&still_going, false)) }
    }

    async fn is_going(&self, run_id: &str) -> Result<bool> {
        Ok(match self.look_up(run_id).await? {
            Lookup::Found(_, Found::Started(run)) => run.finished.is_none(),
            Lookup::Found(_, Found::Pending(_)) => true,
            Lookup::Found(_, Found::Refused(_)) | Lookup::Forgotten(_) | Lookup::Unknown => false,
        })
    }

    /// Sends the runs in as many requests as they need, and the session with the last. Adds each receipt to `total`.
    async fn erase(
        &self,
        runs: &BTreeSet<String>,
        session: Option<&str>,
        total: &mut Receipt,
        progress: &impl Fn(usize, usize),
    ) -> Result<()> {
        let mut left = runs.iter().cloned();
        let mut session = session.map(str::to_owned);
        while left.len() > 0 || session.is_some() {
            progress(runs.len() - left.len(), runs.len());
            let runs = left.by_ref().take(ForgetBody::MAX_RUNS).collect();
            let session = session.take_if(|_| left.len() == 0);
            let receipt = self.request_forget(ForgetBody { runs, session }).await?;
            total.removed.merge(receipt.removed);
            total.unfinished.extend(receipt.unfinished);
            total.remembered_by.extend(receipt.remembered_by);
            total.started_runs.extend(receipt.started_runs);
            total.is_session_erased = receipt.is_session_erased;
        }
        if total.unfinished.is_empty() {
            return Ok(());
        }
        Err(unfinished(&Vec::from_iter(&total.unfinished), !total.removed.0.is_empty()))
    }

    /// Sends one request, and waits for its receipt for as long as a leader is alive.
    async fn request_forget(&self, body: ForgetBody) -> Result<Receipt> {
        const STILL_STORED: &str = "the request is stored, and a leader will go on with it; repeat it to see it done";
        self.require_leaders_of(EDITION_OF_SCHEDULING, "how to forget runs").await?;
        let request = new_id();
        let message =
            self.send(&Lane::control(), &Address::of_run(&request, &request), Body::Forget(body), None).await?;
        let mut leader_seen_at = Instant::now();
        let mut pause = Duration::from_millis(10);
        loop {
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(250));
            // The leader stores the receipt before it acknowledges the request, so the inbox is read first.
            let is_queued = self.bus.inboxes().get(message).await?.is_some();
            if let Some(receipt) = self.bus.receipts().get(&request).await? {
                return Ok(receipt);
            }
            match (self.why_refused(message).await?, is_queued) {
                (Some(why), true) => {
                    let remedy = "if the broker's log shows a `Violation`, give it this release's permissions";
                    return Err(Error::broker(format!("the leader cannot erase the runs yet ({why})"))
                        .help(format!("{remedy}; {STILL_STORED}")));
                }
                (Some(why), false) => {
                    return Err(Error::new(ErrorKind::Denied, format!("the leader refused the request ({why})"))
                        .help("mend that, and repeat the request"));
                }
                (None, false) => {
                    return Err(Error::broker("the request is gone from the leader's inbox, with no answer")
                        .help("repeat the request"));
                }
                (None, true) => {}
            }
            if self.bus.presence().list(LEADER).await?.iter().any(|leader| leader.is_alive(&self.bus)) {
                leader_seen_at = Instant::now();
            } else if leader_seen_at.elapsed() > LEADER_TIMEOUT {
                return Err(
                    Error::broker("the runs are not erased yet, because no leader is running").help(STILL_STORED)
                );
            }
        }
    }
}

fn unfinished(runs: &[impl AsRef<str>], are_others_erased: bool) -> Error {
    let names: Vec<String> = runs.iter().take(NAMED_RUNS).map(|run| format!("`{}`", run.as_ref())).collect();
    let cause = match runs.len() {
        1 => format!("run {} has not ended", names[0]),
        ..=NAMED_RUNS => format!("the runs {} have not ended", names.join(", ")),
        _ => format!("the runs {} and others have not ended", names.join(", ")),
    };
    let outcome = if are_others_erased { "only some of the runs were erased" } else { "nothing was erased" };
    Error::conflict(format!("{outcome}, because {cause}"))
        .help("wait for the end, or cancel with `muster runs cancel`, and then repeat the request")
}
