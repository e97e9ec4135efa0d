//! The owner of a run, which logs each decision first and acts on it afterwards.
//!
//! This file has the [`Owner`] and its main loop. The parts of that loop are in the other files:
//!
//! - `mailbox` waits for inputs, and gathers them into a batch.
//! - `notifications` handles the frames that agents and other leaders send about the run.
//! - `journals` takes handlers' requests for operations, and sends back what has been logged about them.
//! - `decide` loads the run's payloads, and passes the inputs to the run logic.
//! - `release` has the ways in which an owner gives a run up.
//!
//! A leader holds thousands of owners' futures while they wait, and a future is as large as its largest state. So
//! calls that need much room for only a moment are wrapped in `Box::pin`.

mod decide;
mod journals;
mod mailbox;
mod notifications;
mod release;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use self::journals::JournalReaders;
use self::mailbox::Batch;
pub(super) use self::mailbox::{Command, Mailbox, MailboxItem, MovedChild};
use self::notifications::RelayFence;
use super::admission::{Queue, RunPermit};
use super::effects::RunningEffect;
use super::registry::{LocalOwner, RunLock};
use super::replay::Replayed;
use super::telemetry::{record_event, spans};
use super::{Leader, crash_loop};
use crate::bus::{Appended, Delivery, Log, WorkingSet, retry_forever};
use crate::error::Result;
use crate::memory::UNBUDGETED_BYTES;
use crate::protocol::{Address, Place, Timestamp};
use crate::replica::AckAction;
use crate::run::{Effect, Event, Input, Run};

/// How long an event that changes no decision may wait for an append that happens anyway, and how long a run goes
/// before the index says `running`. A quick run thus needs neither write.
const FLUSH_DELAY: Duration = Duration::from_millis(250);

/// The one writer of a run's log, for as long as no other replica claims the run.
///
/// A claimant creates an owner for one inbox message, with [`Owner::new`]. [`Owner::claim`] makes the first decision
/// in memory, and [`Owner::commit`] appends it to the log. If another replica has appended first, the owner ends with
/// [`Owner::abandon_claim`]. Otherwise [`Owner::drive`] repeats four steps: start the effects that the state calls
/// for, wait for inputs, decide, and commit. The loop ends in one of three ways:
///
/// - The run finishes or parks, and [`Owner::release`] does the last writes.
/// - Another replica claims the run, and [`Owner::step_down`] works out whose the message is now.
/// - The replica is stopping, and the message is handed back.
///
/// Dropping an owner stops its effects and frees its [`RunPermit`]. A crash at any point loses nothing, because the
/// message is not acknowledged before `drive` returns, and the next owner replays the log.
pub(super) struct Owner {
    pub leader: Arc<Leader>,
    /// The sequence of the inbox message that the run is claimed under.
    message: u64,
    log: Log,
    pub run: Box<Run>,
    /// Events that have been applied to `run`, and wait for the next commit.
    unlogged: Vec<(Timestamp, Event)>,
    /// Whether an append has failed, so that `run` has events which the log lacks.
    is_ahead_of_log: bool,
    payloads: WorkingSet,
    payloads_loaded_at: Instant,
    payloads_used_at: Instant,
    /// How often this owner has released the payloads.
    payload_releases: u32,
    queue: Arc<Queue>,
    run_permit: Option<RunPermit>,
    /// Whether the previous owner may still be driving the run.
    has_rival: bool,
    /// Whether the run's parent may have seen it parked.
    was_seen_parked: bool,
    /// Until this time, the run is suspected of killing leaders. See [`crash_loop`].
    suspect_until: Option<Instant>,
    /// Tasks from this number on were assigned by this owner, so nobody else has dispatched them.
    pub first_own_task: usize,
    /// When the last append to the log began. This was the run's owner at some moment after that.
    pub last_append_at: Instant,
    /// How many of the run's attempts have had their spans emitted.
    traced_attempts: usize,
    pub effects: HashMap<Effect, RunningEffect>,
    /// How many effects this owner has started, which is also the id of the latest.
    pub effects_started: u64,
    relay_fence: RelayFence,
    journal_readers: JournalReaders,
    /// The waits that this owner has added to the index or removed from it.
    pub touched_waits: BTreeSet<usize>,
    /// Where the run is within its root run, once that is known.
    pub place_in_root: Option<Place>,
}

/// Which tasks a claim unblocks. A task is blocked while its nested run is parked.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unblock {
    Nothing,
    Task(usize),
    AllTasks,
}

impl Owner {
    pub fn new(
        leader: &Arc<Leader>,
        delivery: &Delivery,
        replayed: Replayed,
        run_permit: Option<RunPermit>,
    ) -> Box<Self> {
        let Replayed { log, mut run, payloads } = replayed;
        // The earlier owners have taken these out of the index, before they logged that the waits had closed.
        run.take_closed_waits();
        let message = delivery.raw.sequence;
        let now = Instant::now();
        Box::new(Self {
            leader: leader.clone(),
            message,
            queue: leader.admission.queue_of(&run),
            run_permit,
            has_rival: run.owner().is_some() && run.is_active(),
            was_seen_parked: run.was_ever_parked(),
            suspect_until: crash_loop::is_suspect(delivery).then(|| now + leader.bus.limits.lease.0 * 2),
            first_own_task: run.task_count(),
            last_append_at: now,
            traced_attempts: spans::exported_attempts(&run, &leader.replica.id, message),
            place_in_root: run.place_in_root(),
            log,
            run,
            unlogged: Vec::new(),
            is_ahead_of_log: false,
            payloads,
            payloads_loaded_at: now,
            payloads_used_at: now,
            payload_releases: 0,
            effects: HashMap::new(),
            effects_started: 0,
            relay_fence: RelayFence::new(leader),
            journal_readers: JournalReaders::new(),
            touched_waits: BTreeSet::new(),
        })
    }

    fn address(&self) -> Address {
        Address::of_run(&self.run.start.root_id, &self.run.start.run_id)
    }

    /// Adds an event that the run's state reflects already to the next commit.
    pub fn add_unlogged(&mut self, event: Event) {
        self.unlogged.push((Timestamp::now(), event));
    }

    /// Decides on a claim followed by `inputs`. The events are not logged until [`Owner::commit`].
    pub async fn claim(&mut self, unblock: Unblock, inputs: Vec<Input>) -> Result<()> {
        let claim = self.claim_input(self.message, unblock);
        self.load_and_decide([claim].into_iter().chain(inputs).collect()).await
    }

    fn claim_input(&self, message: u64, unblock: Unblock) -> Input {
        let unblocks = match unblock {
            Unblock::Nothing => Some(Vec::new()),
            Unblock::Task(task) => Some(vec![task]),
            Unblock::AllTasks => None,
        };
        Input::Claim { replica: self.leader.replica.id.clone(), message, unblocks }
    }

    /// Drives a run whose claim is logged. Returns what to do with the message that it is claimed under.
    pub async fn drive(mut self: Box<Self>, run_lock: RunLock) -> Result<AckAction> {
        let leader = self.leader.clone();
        let address = self.address();
        let mut listener = leader.live_router.listen(&address);
        let (mailbox, mut receiver) = mpsc::unbounded_channel();
        run_lock.set_owner(LocalOwner { message: self.message, mailbox: mailbox.clone() });
        if self.has_rival {
            Box::pin(self.announce_claim()).await;
        }
        if Box::pin(self.apply_parent_cancel()).await? == Appended::Superseded {
            return Box::pin(self.step_down(&run_lock.key)).await;
        }
        let mut flush_at = Some(Instant::now() + FLUSH_DELAY);
        let mut is_indexed = false;
        let mut reconnected_at = leader.bus.link().restored_at;
        while self.run.is_active() {
            let mut batch = Batch::default();
            if self.reserve_room() {
                self.reconcile_effects(&mailbox).await?;
                self.fill_batch(&mut batch, &mut receiver, &mut listener, &mut flush_at).await?;
            } else {
                batch.inputs.push(Input::NoPermit);
            }

            // During an outage, another replica may have claimed the run, or the broker may have lost the log.
            let previously_reconnected_at = std::mem::replace(&mut reconnected_at, leader.bus.link().restored_at);
            batch.must_check_log |= reconnected_at != previously_reconnected_at;
            if batch.is_superseded || (batch.must_check_log && !Box::pin(self.is_still_owner()).await?) {
                return Box::pin(self.step_down(&run_lock.key)).await;
            }

            self.decide_with_crash_guard(batch.inputs).await?;
            if batch.flush || self.unlogged.iter().any(|(_, event)| !event.can_be_logged_later()) {
                if self.commit().await? == Appended::Superseded {
                    return Box::pin(self.step_down(&run_lock.key)).await;
                }
            } else if flush_at.is_none() && !self.unlogged.is_empty() {
                flush_at = Some(Instant::now() + FLUSH_DELAY);
            }
            if !self.journal_readers.is_empty() {
                Box::pin(self.send_journals()).await;
            }
            for done in batch.confirmations {
                let _ = done.send(());
            }

            if batch.flush && self.run.is_active() {
                if !is_indexed {
                    is_indexed = true;
                    if Box::pin(self.update_index()).await? == Appended::Superseded {
                        return Box::pin(self.step_down(&run_lock.key)).await;
                    }
                }
                if leader.replica.stopping.is_cancelled() {
                    return Ok(AckAction::HandBack(Duration::ZERO));
                }
            }
        }
        // This drops the commands that came too late. Their claimants wait for this owner to exit, and try again.
        drop(receiver);
        Box::pin(self.release(&run_lock.key)).await
    }

    /// Gets a [`RunPermit`] if the run needs one, or resizes the one that it has. Returns whether the run may go on,
    /// given `leader.concurrency` and the memory budget.
    fn reserve_room(&mut self) -> bool {
        let bytes = self.run.footprint() + self.payloads.bytes().min(UNBUDGETED_BYTES);
        if let Some(run_permit) = &mut self.run_permit {
            return run_permit.resize(bytes) || self.run.is_stopping();
        }
        if !self.run.effects().iter().any(Effect::needs_permit) {
            return true;
        }
        self.run_permit =
            if self.has_rival { Some(self.queue.take_over(bytes)) } else { self.queue.arrive(bytes).into_permit() };
        self.run_permit.is_some() || self.run.is_stopping()
    }

    /// Appends the unlogged events to the log. [`Appended::Superseded`] means that this is no longer the owner.
    pub async fn commit(&mut self) -> Result<Appended> {
        let events = std::mem::take(&mut self.unlogged);
        let closed_waits = self.run.take_closed_waits();
        if !closed_waits.is_empty() {
            Box::pin(self.unindex_waits(closed_waits)).await?;
        }
        if !events.is_empty() {
            self.last_append_at = Instant::now();
        }
        let appended = Box::pin(self.log.append(&events)).await?;
        self.is_ahead_of_log = appended == Appended::Superseded;
        if appended == Appended::Stored {
            for (time, event) in &events {
                record_event(&self.leader.project.system, &self.run, *time, event);
            }
            for attempt in &self.run.attempts[self.traced_attempts..] {
                spans::emit_attempt(&self.run.start, attempt);
            }
            self.traced_attempts = self.run.attempts.len();
        }
        Ok(appended)
    }

    /// Asks the broker whether the log still ends with this owner's last append.
    async fn is_still_owner(&mut self) -> Result<bool> {
        // The mutex is never contended. It lets each try of the closure borrow the log mutably.
        let log = tokio::sync::Mutex::new(&mut self.log);
        retry_forever("read a run's log", || async { log.lock().await.is_current().await }).await
    }

    /// For a nested run: the result slot in which its parent waits for it.
    fn parent_slot(&self) -> Option<Address> {
        let start = &self.run.start;
        let run = start.parent.as_ref()?.run_id.clone();
        Some(Address {
            root: start.root_id.clone(),
            run,
            task: start.run_id.clone(),
            attempt: 1,
            session: start.session.clone(),
        })
    }

    /// Cancels a nested run if its parent has put a CANCEL in its result slot or its stop slot, and commits.
    ///
    /// A parent fills the slot and then sends the CANCEL, while a nested run writes its log and then reads the slot. So
    /// at least one of them sees the other, even when the CANCEL arrives before there is a run to claim.
    async fn apply_parent_cancel(&mut self) -> Result<Appended> {
        let may_undo = self.run.start.parent.as_ref().is_some_and(|parent| parent.may_undo);
        if let Some(slot) = self.parent_slot().map(|slot| if may_undo { slot.stop_slot() } else { slot })
            && self.run.finished.is_none()
            && !self.run.is_ending()
            && let Some(cancel) = self.leader.cancel_in_slot(&slot).await?
        {
            self.claim(Unblock::Nothing, vec![cancel]).await?;
        }
        self.commit().await
    }
}
