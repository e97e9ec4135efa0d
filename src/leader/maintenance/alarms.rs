//! Waking parked runs: at a time, or once a task that nobody took can be taken.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::bus::{Alarm, AlarmCursor, Signal, retry_forever};
use crate::contract::Lane;
use crate::error::{ErrorKind, Result};
use crate::leader::registry::Key;
use crate::leader::{Leader, wake_up};
use crate::protocol::{Address, Body, LEADER, Timestamp, Wake};
use crate::run::{Fleet, UnservedTask};

/// The most that one queue gets in a round, so that ten thousand alarms of one target do not delay another's.
const ROUND: usize = 256;

/// The latest alarm of each name, with its sequence.
type Alarms = HashMap<Key, (u64, Alarm)>;

fn key_of(alarm: &Alarm) -> Key {
    (alarm.root_id.clone(), alarm.name())
}

impl Leader {
    /// Tells a run of its parent or its child. The sender may hold a place in the control lane, so it must not wait
    /// for one: if the lane is full, an alarm delivers the signal later.
    pub(crate) async fn signal(&self, root: &str, run: &str, signal: Signal) -> Result<()> {
        retry_forever("reach a run", || async {
            match self.send_signal(&Address::of_run(root, run), &signal).await {
                Err(error) if error.kind() == ErrorKind::InboxFull => {
                    let signal = Some(Box::new(signal.clone()));
                    self.bus.alarms().set(&Alarm { signal, ..Alarm::at(Timestamp::now(), root, run) }).await
                }
                sent => sent,
            }
        })
        .await
    }

    async fn send_signal(&self, address: &Address, signal: &Signal) -> Result<()> {
        let body = match signal {
            Signal::Cancel(cancel) => Body::Cancel(cancel.clone()),
            Signal::ChildMoved(child) => {
                wake_up("a nested run has moved on", Wake { child: Some(child.clone()), bytes: 0 })
            }
        };
        self.bus.inboxes().send(LEADER, &Lane::control(), address, body, None, None).await.map(drop)
    }

    pub(crate) async fn ring_alarms(self: &Arc<Self>) {
        let (mut cursor, mut alarms) = (AlarmCursor::default(), Alarms::new());
        let mut read_at = Instant::now();
        loop {
            // A node that is rejoining its cluster may have answered from an old copy.
            if read_at.elapsed() > self.bus.limits.lease.0 * 120 {
                (cursor, read_at) = (AlarmCursor::default(), Instant::now());
            }
            let has_rung = self.ring_due(&mut cursor, &mut alarms).await.unwrap_or_else(|error| {
                tracing::debug!("cannot ring alarms now: {}", error.message());
                false
            });
            let next =
                alarms.values().map(|(_, alarm)| alarm.at.since(Timestamp::now())).filter(|wait| !wait.is_zero()).min();
            let pause = next.unwrap_or(Duration::MAX).clamp(Duration::from_millis(20), self.bus.limits.heartbeat.0);
            sleep(if has_rung { Duration::ZERO } else { pause }).await;
        }
    }

    async fn ring_due(self: &Arc<Self>, cursor: &mut AlarmCursor, alarms: &mut Alarms) -> Result<bool> {
        let new = self.bus.alarms().read_new(cursor).await?;
        if new.from_the_start {
            alarms.clear();
        }
        alarms.extend(new.alarms.into_iter().map(|(sequence, alarm)| (key_of(&alarm), (sequence, alarm))));
        let (waiting_from, now) = (self.first_untaken(alarms).await?, Timestamp::now());
        let has_moved = |task: &UnservedTask| {
            waiting_from.get(&(&task.agent, &task.lane)).is_some_and(|first| task.message < *first)
        };
        let is_due =
            |alarm: &Alarm| alarm.at <= now || alarm.resume.iter().flat_map(|resume| &resume.untaken).any(has_moved);
        let mut due: Vec<&(u64, Alarm)> = alarms.values().filter(|(_, alarm)| is_due(alarm)).collect();
        due.sort_by_key(|(sequence, _)| *sequence);
        let mut in_this_round = HashMap::<Option<&Lane>, usize>::new();
        due.retain(|(_, alarm)| {
            let count = in_this_round.entry(alarm.resume.as_ref().map(|resume| &resume.queue)).or_default();
            *count += 1;
            *count <= ROUND
        });
        let due: Vec<(u64, Alarm)> = due.into_iter().cloned().collect();
        let ring = |(sequence, alarm): (u64, Alarm)| async move {
            self.ring(sequence, &alarm).await.ok().map(|()| key_of(&alarm))
        };
        let rung: Vec<Key> = stream::iter(due).map(ring).buffered(32).filter_map(std::future::ready).collect().await;
        rung.iter().for_each(|key| drop(alarms.remove(key)));
        Ok(!rung.is_empty())
    }

    /// For each lane that an alarm names: the sequence from which its tasks still wait with nobody to take them. A
    /// replica may have come, done a task and gone again while no leader was looking.
    async fn first_untaken<'a>(&self, alarms: &'a Alarms) -> Result<HashMap<(&'a String, &'a Lane), u64>> {
        let tasks = alarms.values().flat_map(|(_, alarm)| &alarm.resume).flat_map(|resume| &resume.untaken);
        let mut lanes: HashMap<_, _> = tasks.map(|task| ((&task.agent, &task.lane), u64::MAX)).collect();
        for ((agent, lane), first) in lanes.iter_mut().filter(|((agent, lane), _)| !self.takes(agent, lane)) {
            *first = self
                .bus
                .inboxes()
                .next_queued(agent, Some(lane), 0)
                .await?
                .map_or(u64::MAX, |queued| queued.raw.sequence);
        }
        Ok(lanes)
    }

    /// A run past its deadline only has to end, which needs no turn in its queue.
    async fn ring(self: &Arc<Self>, sequence: u64, alarm: &Alarm) -> Result<()> {
        if !self.bus.alarms().is_set(sequence).await? {
            return Ok(());
        }
        let address = Address::of_run(&alarm.root_id, &alarm.run_id);
        if let Some(signal) = &alarm.signal {
            self.send_signal(&address, signal).await?;
            return self.bus.alarms().finish(sequence, None).await;
        }
        let Some(resume) =
            alarm.resume.as_ref().filter(|resume| resume.deadline.is_none_or(|at| Timestamp::now() < at))
        else {
            self.bus
                .inboxes()
                .send(LEADER, &Lane::control(), &address, wake_up("the deadline has come", Wake::default()), None, None)
                .await?;
            return self.bus.alarms().finish(sequence, None).await;
        };
        self.wake_in_turn(&self.admission.queue(resume.queue.clone()), &address, resume.bytes).await?;
        self.bus.alarms().finish(sequence, resume.deadline.map(|at| Alarm { at, resume: None, ..alarm.clone() })).await
    }
}
