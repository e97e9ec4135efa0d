//! The owner of a run: log first, then act.
//!
//! A leader holds thousands of these futures while they wait, so what takes room for only a moment is boxed.

mod release;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};

use super::Leader;
use super::admission::{Arrival, Queue, RunPermit};
use super::crash_loop::{self, Trial};
use super::effects::{Relay, Running};
use super::registry::{LocalOwner, Place, Replayed};
use super::telemetry::account;
use super::telemetry::spans;
use crate::bus::{Appended, Delivery, Listener, Loading, Log, WorkingSet, retry_forever};
use crate::error::Result;
use crate::memory::LIGHT;
use crate::protocol::{self, Address, Body, Frame, LEADER, TaskError, Timestamp, code};
use crate::replica::AckAction;
use crate::run::{Effect, Env, Event, Input, Run};

/// How long news that changes no decision may wait for an append that happens anyway, and how long a run goes
/// before the index says `running`. A quick run needs neither write.
pub(super) const LAG: Duration = Duration::from_millis(250);

/// Boxed, since the channel of every run sets room aside for 32.
pub(super) type Mailbox = mpsc::UnboundedSender<Box<Note>>;

pub(super) enum Note {
    /// What an effect has found, with the number of that effect.
    Input(u64, Input),
    Command(Command),
}

/// A control message that this leader has received for a run that it owns.
pub(super) struct Command {
    pub message: u64,
    pub input: Option<Input>,
    /// The nested run that has moved on, or that any may have.
    pub child: Option<String>,
    pub names_no_child: bool,
    pub is_suspect: bool,
    /// Told once the message has had its effect. If it is dropped, the message must be dealt with anew.
    pub done: oneshot::Sender<()>,
}

/// An owner is made for a message in hand. It makes a first decision with [`Owner::claim`] and appends it with
/// [`Owner::commit`]; if that succeeds, [`Owner::drive`] goes on until the run ends, parks or passes to another.
pub(super) struct Owner {
    pub leader: Arc<Leader>,
    /// The inbox message that the run is claimed under.
    pub message: u64,
    pub log: Log,
    pub run: Box<Run>,
    pub unlogged: Vec<(Timestamp, Event)>,
    /// Whether an append has failed, so that the state has events which the log has not.
    pub is_ahead_of_log: bool,
    pub payloads: WorkingSet,
    loaded_at: Instant,
    used_at: Instant,
    releases: u32,
    pub queue: Arc<Queue>,
    pub run_permit: Option<RunPermit>,
    /// Whether another owner may still be driving the run.
    pub has_rival: bool,
    /// Whether the run's parent may have seen it parked.
    pub was_seen_parked: bool,
    /// Until then, its decisions are those of a [suspect](suspicion).
    suspect_until: Option<Instant>,
    /// Tasks from this number on were assigned by this owner, so nobody else has dispatched them.
    pub first_own_task: usize,
    /// Attempts up to this number have had their spans emitted.
    traced: usize,
    pub effects: HashMap<Effect, Running>,
    pub effects_started: u64,
    pub relay: Relay,
    /// The waits that it has added to the index, or taken out of it.
    pub indexed_waits: BTreeSet<usize>,
    pub place_in_root: Option<protocol::Place>,
}

/// What one turn of an owner has gathered.
#[derive(Default)]
pub(super) struct Batch {
    pub inputs: Vec<Input>,
    commands: Vec<oneshot::Sender<()>>,
    /// Whether there is reason to think that the log has gone on without this owner.
    pub doubts_log: bool,
    /// Whether it is known to have.
    pub is_superseded: bool,
    flush: bool,
}

impl Owner {
    pub fn new(
        leader: &Arc<Leader>,
        delivery: &Delivery,
        replayed: Replayed,
        run_permit: Option<RunPermit>,
    ) -> Box<Self> {
        let (Replayed { log, run, payloads }, message, now) = (replayed, delivery.raw.sequence, Instant::now());
        Box::new(Self {
            leader: leader.clone(),
            message,
            queue: leader.queue_of(&run),
            run_permit,
            has_rival: run.owner().is_some() && run.is_active(),
            was_seen_parked: run.was_ever_parked(),
            suspect_until: crash_loop::is_suspect(delivery).then(|| now + leader.bus.limits.lease.0 * 2),
            first_own_task: run.task_count(),
            traced: spans::surely_exported(&run, &leader.replica.id, message),
            place_in_root: run.place_in_root(),
            log,
            run,
            unlogged: Vec::new(),
            is_ahead_of_log: false,
            payloads,
            loaded_at: now,
            used_at: now,
            releases: 0,
            effects: HashMap::new(),
            effects_started: 0,
            relay: Relay::new(leader),
            indexed_waits: BTreeSet::new(),
        })
    }

    pub fn address(&self) -> Address {
        Address::of_run(&self.run.start.root_id, &self.run.start.run_id)
    }

    /// Decides a claim and all that follows from `inputs`.
    pub async fn claim(&mut self, unblocks: Option<Vec<usize>>, inputs: Vec<Input>) -> Result<()> {
        let claim = self.claim_input(self.message, unblocks);
        self.load_and_decide([claim].into_iter().chain(inputs).collect()).await
    }

    fn claim_input(&self, message: u64, unblocks: Option<Vec<usize>>) -> Input {
        Input::Claim { replica: self.leader.replica.id.clone(), message, unblocks }
    }

    pub async fn drive(mut self: Box<Self>, place: Place) -> Result<AckAction> {
        let (leader, address) = (self.leader.clone(), self.address());
        let mut listener = leader.live_router.listen(&address);
        let (mailbox, mut notes) = mpsc::unbounded_channel();
        place.open(LocalOwner { message: self.message, mailbox: mailbox.clone() });
        if self.has_rival {
            Box::pin(self.announce_claim()).await;
        }
        if Box::pin(self.heed_parent()).await? == Appended::Superseded {
            return Box::pin(self.let_go(&place.key)).await;
        }
        let (mut flush_at, mut is_listed) = (Some(Instant::now() + LAG), false);
        let mut connection = leader.bus.link().restored_at;
        while self.run.is_active() {
            let mut batch = Batch::default();
            if self.has_room() {
                self.perform(&mailbox).await?;
                self.await_news(&mut batch, &mut notes, &mut listener, &mut flush_at).await?;
            } else {
                batch.inputs.push(Input::NoRoom);
            }
            batch.doubts_log |= std::mem::replace(&mut connection, leader.bus.link().restored_at) != connection;
            if batch.is_superseded || (batch.doubts_log && !Box::pin(self.is_current()).await?) {
                return Box::pin(self.let_go(&place.key)).await;
            }
            self.decide_guarded(batch.inputs).await?;
            if !batch.flush && self.unlogged.iter().all(|(_, event)| event.can_wait()) {
                flush_at = flush_at.or_else(|| (!self.unlogged.is_empty()).then(|| Instant::now() + LAG));
            } else if self.commit().await? == Appended::Superseded {
                return Box::pin(self.let_go(&place.key)).await;
            }
            batch.commands.into_iter().for_each(|done| _ = done.send(()));
            if batch.flush && self.run.is_active() {
                if !std::mem::replace(&mut is_listed, true) {
                    Box::pin(self.list()).await?;
                }
                if leader.replica.stopping.is_cancelled() {
                    return Ok(AckAction::HandBack(Duration::ZERO));
                }
            }
        }
        // Commands that came too late are dropped, and their messages wait for this owner to go.
        drop(notes);
        Box::pin(self.release(&place.key)).await
    }

    /// Waits for something to happen, and takes in whatever else is ready, so that one append serves it all.
    async fn await_news(
        &mut self,
        batch: &mut Batch,
        notes: &mut mpsc::UnboundedReceiver<Box<Note>>,
        listener: &mut Listener,
        flush_at: &mut Option<Instant>,
    ) -> Result<()> {
        let leader = self.leader.clone();
        let alarm = self.run.next_alarm(leader.bus.limits.lease.0).map(|at| at.since(Timestamp::now()));
        let release = self.payloads.is_reserved().then(|| Box::pin(self.time_to_release()));
        tokio::select! {
            Some(note) = notes.recv() => self.take_note(*note, batch),
            news = listener.next() => Box::pin(self.hear(news, batch)).await?,
            () = sleep(alarm.unwrap_or_default()), if alarm.is_some() => {}
            () = sleep_until(flush_at.unwrap_or_else(Instant::now)), if flush_at.is_some() => (batch.flush, *flush_at) = (true, None),
            Some(()) = futures_util::future::OptionFuture::from(release) => self.release_payloads(),
            () = leader.bus.restored() => {}
            () = leader.replica.stopping.cancelled() => batch.flush = true,
        }
        while let Ok(note) = notes.try_recv() {
            self.take_note(*note, batch);
        }
        for _ in 0..256 {
            match listener.ready().await {
                Some(news) => Box::pin(self.hear(news, batch)).await?,
                None => break,
            }
        }
        Ok(())
    }

    fn take_note(&mut self, note: Note, batch: &mut Batch) {
        match note {
            // That a nested run is parked is old news once it has woken this one.
            Note::Input(effect, Input::Blocked { task, attempt } | Input::Stalled { task, attempt, .. })
                if self
                    .effects
                    .get(&Effect::Dispatch { task, attempt })
                    .is_none_or(|running| running.number != effect) => {}
            Note::Input(_, input) => batch.inputs.push(input),
            Note::Command(command) => self.take_command(command, batch),
        }
    }

    /// A message's claim is logged with what it says, so that it has its effect once however often it is delivered.
    fn take_command(&mut self, command: Command, batch: &mut Batch) {
        let Command { message, input, child, names_no_child, is_suspect, done } = command;
        batch.commands.push(done);
        if is_suspect {
            self.suspect_until = Some(Instant::now() + self.leader.bus.limits.lease.0);
        }
        let woken: Vec<usize> = child.and_then(|child| self.run.task_of_child(&child)).into_iter().collect();
        if self.run.was_claimed_under(message) || (input.is_none() && woken.is_empty() && !names_no_child) {
            // There is nothing to log, which would show whether this is still the owner.
            batch.doubts_log = true;
            return;
        }
        let is_woken = |task: usize| woken.contains(&task) || (names_no_child && self.run.answerer(task) == LEADER);
        self.effects.retain(|effect, _| !matches!(effect, Effect::Dispatch { task, .. } if is_woken(*task)));
        batch.inputs.retain(
            |input| !matches!(input, Input::Blocked { task, .. } | Input::Stalled { task, .. } if is_woken(*task)),
        );
        batch.inputs.extend(input.is_some().then(|| self.claim_input(message, Some(Vec::new()))));
        batch.inputs.push(self.claim_input(self.message, Some(woken).filter(|_| !names_no_child)));
        batch.inputs.extend(input);
    }

    /// Whether the run may go on here, by `leader.concurrency` and by its size.
    fn has_room(&mut self) -> bool {
        let bytes = self.run.footprint() + self.payloads.bytes().min(LIGHT);
        if let Some(run_permit) = &mut self.run_permit {
            return run_permit.resize(bytes) || self.run.is_ending();
        }
        if !self.run.effects().iter().any(Effect::needs_room) {
            return true;
        }
        self.run_permit = match self.has_rival {
            true => Some(self.queue.take_over(bytes)),
            false => {
                if let Arrival::Admitted(run_permit) = self.queue.arrive(bytes) {
                    Some(run_permit)
                } else {
                    None
                }
            }
        };
        self.run_permit.is_some()
    }

    /// Resolves once the run has been idle for a while, or has had its turn and another waits for the memory. One that
    /// has had to load its payloads again keeps them for longer, so that loading stays a small part of its time.
    fn time_to_release(&self) -> impl Future<Output = ()> + use<> {
        // A byte takes about a nanosecond to fetch and parse.
        let (bus, loading) = (self.leader.bus.clone(), Duration::from_nanos(self.payloads.bytes()));
        let idle_at = self.used_at + 2 * LAG + loading * (2_u32.pow(self.releases.min(5)) - 1);
        let turn_ends_at = self.loaded_at + loading;
        async move {
            let wanted = async {
                sleep_until(turn_ends_at).await;
                bus.memory.wanted().await;
            };
            let _ = tokio::time::timeout_at(idle_at, wanted).await;
        }
    }

    pub fn release_payloads(&mut self) {
        self.payloads.add(self.run.take_new_payloads());
        self.payloads.release();
        self.run.drop_parsed();
        self.releases += 1;
    }

    async fn decide_guarded(&mut self, inputs: Vec<Input>) -> Result<()> {
        let is_suspect = self.suspect_until.is_some_and(|until| Instant::now() < until);
        if !is_suspect || !self.needs_payloads(&inputs, Timestamp::now()) {
            return self.load_and_decide(inputs).await;
        }
        let (leader, address) = (self.leader.clone(), self.address());
        let trial = Box::pin(Trial::begin(&leader, address, || self.release_payloads())).await?;
        let decided = Box::pin(self.load_and_decide(inputs)).await;
        trial.survived().await.and(decided)
    }

    fn needs_payloads(&self, inputs: &[Input], now: Timestamp) -> bool {
        let ends = |input: &Input| matches!(input, Input::Cancel { .. } | Input::Fail(_));
        let is_due = || self.run.next_alarm(self.leader.bus.limits.lease.0).is_some_and(|at| at <= now);
        let goes_on = self.run.finished.is_none() && !self.run.is_ending() && !inputs.iter().any(ends);
        goes_on && (inputs.iter().any(Input::reads_payloads) || is_due())
    }

    /// The effects that follow from a decision must be started before the payloads are released.
    async fn load_and_decide(&mut self, mut inputs: Vec<Input>) -> Result<()> {
        let mut now = Timestamp::now();
        let needs_payloads = self.needs_payloads(&inputs, now);
        if needs_payloads {
            self.payloads.add(self.run.take_new_payloads());
            self.payloads.add(inputs.iter().filter_map(Input::payload).cloned());
            let was_loaded = self.payloads.is_reserved();
            if let Loading::TooLarge(why) = self.load_payloads().await? {
                let cause = format!("the run's payloads {why}; give the leader more memory and retry the run");
                inputs.push(Input::Fail(TaskError::permanent(code::LIMIT, cause)));
            }
            now = Timestamp::now();
            if !was_loaded {
                self.loaded_at = Instant::now();
            }
        }
        let env = Env { now, system: &self.leader.project.system, fleet: &*self.leader };
        self.unlogged.extend(self.run.decide(&env, inputs).into_iter().map(|event| (now, event)));
        if needs_payloads {
            self.used_at = Instant::now();
        }
        Ok(())
    }

    async fn load_payloads(&mut self) -> Result<Loading> {
        let (bus, line) = (&self.leader.bus, &self.queue.line);
        let parts = tokio::sync::Mutex::new((&mut self.payloads, &mut self.run));
        retry_forever("load a run's payloads", || async {
            let (payloads, run) = &mut *parts.lock().await;
            payloads.load(bus, Some(line), || run.drop_parsed()).await
        })
        .await
    }

    pub async fn commit(&mut self) -> Result<Appended> {
        let events = std::mem::take(&mut self.unlogged);
        if events.iter().any(|(_, event)| matches!(event, Event::Answered(_) | Event::Ending { .. })) {
            Box::pin(self.unindex_closed_waits(&events)).await?;
        }
        let appended = Box::pin(self.log.append(&events)).await?;
        self.is_ahead_of_log = appended == Appended::Superseded;
        if appended == Appended::Stored {
            events.iter().for_each(|(time, event)| account(&self.leader.project.system, &self.run, *time, event));
            self.run.attempts[self.traced..].iter().for_each(|attempt| spans::attempt(&self.run.start, attempt));
            self.traced = self.run.attempts.len();
        }
        Ok(appended)
    }

    pub async fn is_current(&mut self) -> Result<bool> {
        let log = tokio::sync::Mutex::new(&mut self.log);
        retry_forever("read a run's log", || async { log.lock().await.is_current().await }).await
    }

    /// The slot in which a nested run's parent waits for its result.
    pub fn parent_slot(&self) -> Option<Address> {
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

    /// A parent fills the slot and then sends CANCEL; a nested run writes its log and then reads the slot. So at
    /// least one of them sees the other, even when the CANCEL comes before there is a run to claim.
    async fn heed_parent(&mut self) -> Result<Appended> {
        if let Some(slot) = self.parent_slot().filter(|_| self.run.finished.is_none())
            && let Some(Frame { body: Body::Cancel(cancel), .. }) =
                retry_forever("read a slot", || self.leader.bus.results().get(LEADER, &slot)).await?
        {
            self.claim(Some(Vec::new()), vec![Input::Cancel { reason: cancel.reason }]).await?;
        }
        self.commit().await
    }
}
