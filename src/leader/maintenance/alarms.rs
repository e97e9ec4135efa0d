//! The job that fires alarms. An alarm wakes a run at a set time, or once a task that no replica took can be taken. It
//! may also carry a notice that did not fit in the control lane, or guard a claim.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::bus::{Alarm, AlarmCursor};
use crate::contract::Lane;
use crate::error::Result;
use crate::leader::Leader;
use crate::leader::notice::wake_up_body;
use crate::protocol::{Address, LEADER, Priority, Timestamp, Wake};
use crate::run::{Fleet, UnservedTask};

/// How many alarms of one queue are fired in a round, so that thousands for one target do not delay another target's.
/// The guards of claims count as a queue of their own.
const MAX_PER_QUEUE: usize = 256;
const CONCURRENT_ALARMS: usize = 32;
const MIN_PAUSE: Duration = Duration::from_millis(20);

/// The id of an alarm's root run, and the alarm's name.
type AlarmKey = (String, String);

/// The latest alarm of each key, with its sequence in the store.
type KnownAlarms = HashMap<AlarmKey, (u64, Alarm)>;

fn key_of(alarm: &Alarm) -> AlarmKey {
    (alarm.root_id.clone(), alarm.name())
}

pub(super) async fn run(leader: &Arc<Leader>) {
    let limits = &leader.bus.limits;
    let mut cursor = AlarmCursor::default();
    let mut alarms = KnownAlarms::new();
    let mut fully_read_at = Instant::now();
    loop {
        // All alarms are read again now and then, because a broker node that was rejoining its cluster may have
        // answered from an old copy.
        if fully_read_at.elapsed() > limits.lease.0 * 120 {
            cursor = AlarmCursor::default();
            fully_read_at = Instant::now();
        }
        let has_fired = run_round(leader, &mut cursor, &mut alarms).await.unwrap_or_else(|error| {
            tracing::debug!("cannot ring alarms now: {}", error.message());
            false
        });
        let until_next =
            alarms.values().map(|(_, alarm)| alarm.at.since(Timestamp::now())).filter(|wait| !wait.is_zero()).min();
        let pause = until_next.unwrap_or(Duration::MAX).clamp(MIN_PAUSE, limits.heartbeat.0);
        sleep(if has_fired { Duration::ZERO } else { pause }).await;
    }
}

/// Reads the new alarms, and fires those that are due. Returns whether any has fired.
async fn run_round(leader: &Arc<Leader>, cursor: &mut AlarmCursor, alarms: &mut KnownAlarms) -> Result<bool> {
    let new = leader.bus.alarms().read_new(cursor).await?;
    if new.from_the_start {
        alarms.clear();
    }
    alarms.extend(new.alarms.into_iter().map(|(sequence, alarm)| (key_of(&alarm), (sequence, alarm))));
    let mut due = find_due(leader, alarms).await?;
    if take_tickets(leader, &due).await.is_err() {
        due.retain(|(_, alarm)| alarm.joins.is_none());
    }
    // An alarm that fails to fire stays in `alarms`, and is tried again in the next round.
    let try_fire = |(sequence, alarm): (u64, Alarm)| async move {
        fire(leader, sequence, &alarm).await.is_ok().then(|| key_of(&alarm))
    };
    let fired: Vec<AlarmKey> =
        stream::iter(due).map(try_fire).buffered(CONCURRENT_ALARMS).filter_map(std::future::ready).collect().await;
    for key in &fired {
        alarms.remove(key);
    }
    Ok(!fired.is_empty())
}

/// The alarms to fire in this round, with their sequences: by priority, and then in the order in which they were set.
/// Those that take a ticket come last, in the order of their times and then of their submits.
async fn find_due(leader: &Leader, alarms: &KnownAlarms) -> Result<Vec<(u64, Alarm)>> {
    let first_unserved = first_unserved_by_lane(leader, alarms).await?;
    let now = Timestamp::now();
    let is_served = |(task, priority): (&UnservedTask, Priority)| {
        first_unserved.get(&(&task.agent, &task.lane, priority)).is_some_and(|first| task.message < *first)
    };
    let is_due = |alarm: &Alarm| alarm.at <= now || untaken_tasks(alarm).any(is_served);
    let mut due: Vec<&(u64, Alarm)> = alarms.values().filter(|(_, alarm)| is_due(alarm)).collect();
    let ticket_order = |alarm: &Alarm| alarm.joins.as_ref().map(|ticket| (alarm.at, ticket.submitted));
    due.sort_by_key(|(sequence, alarm)| (ticket_order(alarm), priority_of(alarm).rank(), *sequence));

    let mut count_by_queue = HashMap::<(Option<&Lane>, bool), usize>::new();
    let mut in_this_round = Vec::new();
    for (sequence, alarm) in due {
        let queue = alarm.resume.as_ref().map(|resume| &resume.queue);
        let count = count_by_queue.entry((queue, alarm.guards.is_some())).or_default();
        *count += 1;
        if *count <= MAX_PER_QUEUE {
            in_this_round.push((*sequence, alarm.clone()));
        }
    }
    Ok(in_this_round)
}

/// Gives the delayed runs their places in the queues of their keys, one after another. Woken runs go on side by side,
/// and so would lose their order if each took its own. Every leader takes the same tickets in the same order.
async fn take_tickets(leader: &Leader, due: &[(u64, Alarm)]) -> Result<()> {
    for (sequence, alarm) in due {
        if let Some(ticket) = &alarm.joins
            && leader.bus.alarms().is_set(*sequence).await?
        {
            leader.bus.key_queues().join_for_run(&ticket.key, &ticket.holder, &ticket.seed, 0).await?;
        }
    }
    Ok(())
}

/// The priority of the queue in which the alarm's run will wait for its turn.
fn priority_of(alarm: &Alarm) -> Priority {
    alarm.resume.as_ref().map_or(Priority::Normal, |resume| resume.queue.priority())
}

fn untaken_tasks(alarm: &Alarm) -> impl Iterator<Item = (&UnservedTask, Priority)> {
    alarm.resume.iter().flat_map(|resume| &resume.untaken).map(|task| (task, priority_of(alarm)))
}

/// For each agent, lane and priority that an alarm names: the sequence of the first task that waits there with no
/// replica to take it, or `u64::MAX` if there is none. Heartbeats alone cannot show this, because a replica may have
/// come, done a task and gone again while no leader was looking.
async fn first_unserved_by_lane<'a>(
    leader: &Leader,
    alarms: &'a KnownAlarms,
) -> Result<HashMap<(&'a String, &'a Lane, Priority), u64>> {
    let mut lanes = HashMap::new();
    for (_, alarm) in alarms.values() {
        lanes.extend(untaken_tasks(alarm).map(|(task, priority)| ((&task.agent, &task.lane, priority), u64::MAX)));
    }
    for ((agent, lane, priority), first) in &mut lanes {
        if leader.takes(agent, lane) {
            continue;
        }
        // A task of any priority is in the normal lane if it was sent while an older replica was serving.
        for lane in BTreeSet::from([lane.normal(), lane.with_priority(*priority)]) {
            if let Some(queued) = leader.bus.inboxes().next_queued(agent, Some(&lane), 0).await? {
                *first = queued.raw.sequence.min(*first);
            }
        }
    }
    Ok(lanes)
}

/// Sends what an alarm stands for, and then removes the alarm. Does nothing if the alarm has been fired or replaced.
async fn fire(leader: &Arc<Leader>, sequence: u64, alarm: &Alarm) -> Result<()> {
    let bus = &leader.bus;
    if !bus.alarms().is_set(sequence).await? {
        return Ok(());
    }
    if let Some(message) = alarm.guards {
        return Box::pin(leader.check_claim(sequence, alarm, message)).await;
    }
    let address = Address::of_run(&alarm.root_id, &alarm.run_id);
    if let Some(notice) = &alarm.notice {
        leader.send_notice(&address, notice).await?;
        return bus.alarms().finish(sequence).await;
    }
    match &alarm.resume {
        Some(resume) if resume.deadline.is_none_or(|deadline| Timestamp::now() < deadline) => {
            leader.enqueue_wake_up(&leader.admission.queue(resume.queue.clone()), &address, resume.bytes).await?;
            // The deadline must still end the run while it waits in its queue.
            match resume.deadline {
                Some(at) => {
                    bus.alarms().replace(sequence, &Alarm { at, resume: None, ..alarm.clone() }).await.map(drop)
                }
                None => bus.alarms().finish(sequence).await,
            }
        }
        // A run that is past its deadline only has to end, and one that has taken a ticket only has to look at it. So
        // neither need wait in its queue.
        _ => {
            let body = wake_up_body("its time has come", Wake::default());
            bus.inboxes().send(LEADER, &Lane::control(), &address, body, None, None).await?;
            bus.alarms().finish(sequence).await
        }
    }
}
