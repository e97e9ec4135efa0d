//! Finding a run that kills leaders, for example by exhausting their memory.
//!
//! All the runs of a leader are redelivered when it dies, so the number of deliveries only makes a run a *suspect*.
//! The leader stores a *strike* before each of a suspect's first decisions and removes it afterwards, so a strike
//! remains only if the leader died during that decision. A run that has a strike decides alone among the suspects.
//!
//! A leader that is killed for any other reason leaves strikes too. So a run that gets past the [`Stage`] at which it
//! was struck loses those strikes. Otherwise a healthy run would collect them, and would hold up the others each time.
//!
//! Strikes are stored as a set of replica ids, and not as a count. Two leaders may try one run at once, and if each
//! restored the count that it had found, the count could grow without any crash.

use std::collections::BTreeSet;

use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::Leader;
use crate::bus::{Delivery, retry_forever};
use crate::error::Result;
use crate::protocol::{Address, TaskError, code};

/// The name of the note in which a run's strikes are stored.
const STRIKES_NOTE: &str = "strikes";
const DELIVERIES_TO_SUSPECT: u64 = 3;
const STRIKES_TO_SET_ASIDE: u32 = 3;
const STRIKES_TO_SKIP: u32 = STRIKES_TO_SET_ASIDE + 2;
/// How many suspects decide at once. A kill strikes all of them, and they must then take turns.
pub(super) const SUSPECTS_AT_ONCE: u32 = 32;
// What follows the replica's id in a strike of each stage but the last.
const ARRIVAL_SUFFIX: &str = " arrival";
const CLAIM_SUFFIX: &str = " claim";

pub(super) fn is_suspect(delivery: &Delivery) -> bool {
    delivery.count >= DELIVERIES_TO_SUSPECT
}

/// What to do with a run, given its strikes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    Proceed,
    /// Fail the run. That decision reads no payload, so it should be safe.
    SetAside,
    /// Do not even read the run's log, because leaders have also died while setting it aside.
    Skip,
}

/// What a leader is doing for a run. Surviving one stage says nothing of those that follow it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    /// A claim for which the run has not been given room. It may end in a wait for room.
    Arrival,
    Claim,
    Decision,
}

impl Stage {
    fn of(strike: &str) -> Self {
        if strike.ends_with(ARRIVAL_SUFFIX) {
            Self::Arrival
        } else if strike.ends_with(CLAIM_SUFFIX) {
            Self::Claim
        } else {
            Self::Decision
        }
    }

    fn strike_by(self, replica: &str) -> String {
        match self {
            Self::Arrival => format!("{replica}{ARRIVAL_SUFFIX}"),
            Self::Claim => format!("{replica}{CLAIM_SUFFIX}"),
            Self::Decision => replica.to_owned(),
        }
    }
}

/// This replica's strike against a suspect, which lasts for one decision: from [`Strike::add`] to [`Strike::remove`].
/// Dropping it releases the lock, but leaves the strike in the store.
pub(super) struct Strike<'a> {
    leader: &'a Leader,
    address: Address,
    /// How many strikes the run had from other replicas.
    earlier_strikes: u32,
    _guard: SuspectGuard<'a>,
}

/// A hold on `Leader::suspect_lock`.
enum SuspectGuard<'a> {
    Shared { _guard: RwLockReadGuard<'a, ()> },
    Exclusive { _guard: RwLockWriteGuard<'a, ()> },
}

impl<'a> Strike<'a> {
    /// Waits until the suspect may decide, and stores the strike. `before_waiting` must free any memory that the
    /// suspect which holds the lock could be waiting for.
    pub async fn add(
        leader: &'a Leader,
        address: Address,
        stage: Stage,
        before_waiting: impl FnOnce(),
    ) -> Result<Self> {
        let earlier_strikes = strikes_by_others(leader, &address).await?.len() as u32;
        let guard = match leader.suspect_lock.try_read().ok().filter(|_| earlier_strikes == 0) {
            Some(shared) => SuspectGuard::Shared { _guard: shared },
            None => {
                before_waiting();
                if earlier_strikes == 0 {
                    SuspectGuard::Shared { _guard: leader.suspect_lock.read().await }
                } else {
                    SuspectGuard::Exclusive { _guard: leader.suspect_lock.write().await }
                }
            }
        };
        let strike = Self { leader, address, earlier_strikes, _guard: guard };
        // A leader that is stopping exits when its drain ends, whichever suspect's turn it is then.
        if !leader.replica.stopping.is_cancelled() {
            strike.update(|strikes| _ = strikes.insert(stage.strike_by(&leader.replica.id))).await?;
        }
        Ok(strike)
    }

    pub fn verdict(&self) -> Verdict {
        match self.earlier_strikes {
            ..STRIKES_TO_SET_ASIDE => Verdict::Proceed,
            STRIKES_TO_SET_ASIDE..STRIKES_TO_SKIP => Verdict::SetAside,
            STRIKES_TO_SKIP.. => Verdict::Skip,
        }
    }

    /// Removes the strike from the store, since the leader has survived. The other replicas' strikes go too, for the
    /// stages that the run has `passed`.
    pub async fn remove(self, passed: &[Stage]) -> Result<()> {
        self.update(|strikes| strikes.retain(|strike| !passed.contains(&Stage::of(strike)))).await
    }

    /// Stores what `change` makes of the strikes of the other replicas.
    async fn update(&self, change: impl FnOnce(&mut BTreeSet<String>)) -> Result<()> {
        let mut strikes = strikes_by_others(self.leader, &self.address).await?;
        change(&mut strikes);
        retry_forever("record a run's strikes", || self.leader.bus.notes().put(&self.address, STRIKES_NOTE, &strikes))
            .await
    }
}

async fn strikes_by_others(leader: &Leader, address: &Address) -> Result<BTreeSet<String>> {
    let stored = retry_forever("read a run's strikes", || leader.bus.notes().get(address, STRIKES_NOTE)).await?;
    let mut strikes: BTreeSet<String> = stored.unwrap_or_default();
    strikes.retain(|strike| *strike != Stage::of(strike).strike_by(&leader.replica.id));
    Ok(strikes)
}

/// The error with which a run fails when it is set aside.
pub(super) fn set_aside_error(run_id: &str) -> TaskError {
    let cause = format!(
        "run {run_id} was set aside, because a leader died each of the last {STRIKES_TO_SET_ASIDE} times that it \
         worked on it"
    );
    TaskError::permanent(
        code::CRASH_LOOP,
        format!("{cause}; give leaders more memory or mend its templates, and retry it"),
    )
}
