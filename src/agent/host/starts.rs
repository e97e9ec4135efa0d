//! The stored history of an attempt's starts. It tells a task that kills its process from one that was only interrupted
//! by deploys.
//!
//! A first delivery writes nothing unless it is handed back. So if a later delivery finds no history, the first one
//! must have crashed.

use crate::bus::{Bus, Delivery, retry_forever};
use crate::error::Result;
use crate::protocol::{Address, Interruption, StartRecord, Timestamp};

/// The name of the note in which the history is stored.
const NOTE: &str = "history";
/// A longer history drops its oldest start that was handed back.
const MAX_STARTS: usize = 32;

pub(super) struct Starts<'a> {
    bus: &'a Bus,
    address: &'a Address,
    /// The earlier starts that gave no result, oldest first.
    pub earlier: Vec<StartRecord>,
    /// Whether the attempt has a history, in which each further start is then recorded before it begins.
    has_history: bool,
    /// Whether `begin` has recorded a start.
    recorded_start: bool,
}

impl<'a> Starts<'a> {
    pub async fn read(bus: &'a Bus, delivery: &Delivery, address: &'a Address) -> Result<Self> {
        // With a limit of one delivery, a single crash fails the task, so it must be recorded and not inferred.
        let always_record = Self::crashes_before_isolation(bus) == 0;
        let mut starts = Self { bus, address, earlier: Vec::new(), has_history: false, recorded_start: false };
        // After a restart, the broker may count a redelivery as the first delivery.
        let is_old = Timestamp::now().since(delivery.raw.time) > bus.limits.lease.0;
        if always_record || delivery.count > 1 || is_old {
            let earlier = match starts.stored().await? {
                Some(stored) => stored,
                None if always_record => Vec::new(),
                None if delivery.count == 1 => return Ok(starts),
                // The first delivery wrote nothing, so it crashed.
                None => vec![StartRecord::default()],
            };
            starts.has_history = true;
            starts.earlier = earlier;
        }
        Ok(starts)
    }

    /// After this many crashes, a task runs alone.
    pub fn crashes_before_isolation(bus: &Bus) -> u32 {
        (bus.limits.deliveries.get() - 1).min(2)
    }

    pub fn crashes(&self) -> u32 {
        self.earlier.iter().filter(|start| start.ended != Interruption::HandedBack).count() as u32
    }

    /// Records a start in advance as a crash, since a process that dies cannot record anything. `hand_back` corrects
    /// it.
    pub async fn begin(&mut self, start: StartRecord) -> Result<()> {
        if self.has_history {
            self.write(&[&self.earlier[..], &[start]].concat()).await?;
            self.recorded_start = true;
        }
        Ok(())
    }

    /// Records that the task goes back to its inbox without a crash of this replica. `own` has the starts of this
    /// delivery, and may be empty.
    pub async fn hand_back(mut self, own: Vec<StartRecord>) -> Result<()> {
        if !self.has_history {
            match self.stored().await? {
                Some(_) if own.is_empty() => return Ok(()),
                stored => self.earlier = stored.unwrap_or_default(),
            }
        } else if own.is_empty() && !self.recorded_start {
            return Ok(());
        }
        self.earlier.extend(own);
        if self.earlier.len() > MAX_STARTS
            && let Some(oldest) = self.earlier.iter().position(|start| start.ended == Interruption::HandedBack)
        {
            self.earlier.remove(oldest);
        }
        self.write(&self.earlier).await
    }

    async fn stored(&self) -> Result<Option<Vec<StartRecord>>> {
        retry_forever("read a task's starts", || self.bus.notes().get(self.address, NOTE)).await
    }

    async fn write(&self, starts: &[StartRecord]) -> Result<()> {
        retry_forever("record a task's starts", || self.bus.notes().put(self.address, NOTE, &starts)).await
    }
}
