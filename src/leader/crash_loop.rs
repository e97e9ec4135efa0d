//! Finding a run that kills leaders. All the runs of a leader die together, so deliveries cannot name it.
//!
//! A run whose message keeps coming back is a suspect. Before each of its first decisions it is given a strike, which
//! is taken back afterwards, so only a death in between leaves one. A run that has a strike decides alone among the
//! suspects.
//!
//! A strike is the id of the replica that gave it. Two leaders may try one run at once, and a count that each put
//! back as it had found it would creep up with no death at all.

use std::collections::BTreeSet;

use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};

use super::Leader;
use crate::bus::{Delivery, retry_forever};
use crate::error::Result;
use crate::protocol::{Address, TaskError, code};

const NOTE: &str = "strikes";
const MOST_STRIKES: u32 = 3;

pub(super) fn is_suspect(delivery: &Delivery) -> bool {
    delivery.count >= 3
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    GoOn,
    /// Fail it, which takes no decision that reads a payload.
    SetAside,
    /// Even that has killed leaders.
    DoNotTouch,
}

/// A decision of a suspect, from its strike until [`Trial::survived`].
pub(super) struct Trial<'a> {
    leader: &'a Leader,
    address: Address,
    strikes: u32,
    _place: (Option<RwLockReadGuard<'a, ()>>, Option<RwLockWriteGuard<'a, ()>>),
}

impl<'a> Trial<'a> {
    /// `before_waiting` must give up any memory that another suspect could be waiting for.
    pub async fn begin(leader: &'a Leader, address: Address, before_waiting: impl FnOnce()) -> Result<Self> {
        let strikes = strikes_by_others(leader, &address).await?.len() as u32;
        let place = match leader.suspects.try_read().ok().filter(|_| strikes == 0) {
            Some(shared) => (Some(shared), None),
            None => {
                before_waiting();
                match strikes {
                    0 => (Some(leader.suspects.read().await), None),
                    _ => (None, Some(leader.suspects.write().await)),
                }
            }
        };
        let trial = Self { leader, address, strikes, _place: place };
        trial.record(Some(leader.replica.id.clone())).await.map(|()| trial)
    }

    pub fn verdict(&self) -> Verdict {
        match self.strikes {
            ..MOST_STRIKES => Verdict::GoOn,
            strikes if strikes < MOST_STRIKES + 2 => Verdict::SetAside,
            _ => Verdict::DoNotTouch,
        }
    }

    pub async fn survived(self) -> Result<()> {
        self.record(None).await
    }

    async fn record(&self, own_strike: Option<String>) -> Result<()> {
        let mut strikes = strikes_by_others(self.leader, &self.address).await?;
        strikes.extend(own_strike);
        retry_forever("record a run's strikes", || self.leader.bus.notes().put(&self.address, NOTE, &strikes)).await
    }
}

async fn strikes_by_others(leader: &Leader, address: &Address) -> Result<BTreeSet<String>> {
    let stored = retry_forever("read a run's strikes", || leader.bus.notes().get(address, NOTE)).await?;
    let mut strikes: BTreeSet<String> = stored.unwrap_or_default();
    strikes.remove(&leader.replica.id);
    Ok(strikes)
}

pub(super) fn fault(run_id: &str) -> TaskError {
    let cause = format!(
        "run {run_id} was set aside, because a leader died each of the last {MOST_STRIKES} times that it worked on it"
    );
    TaskError::permanent(
        code::CRASH_LOOP,
        format!("{cause}; give leaders more memory or mend its templates, and retry it"),
    )
}
