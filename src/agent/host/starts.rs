//! The record of an attempt's starts, by which a task that kills its process is told from one that was only deployed over.
//!
//! A first delivery writes nothing unless it is handed back, so a later one that finds no record knows of a crash.

use crate::bus::{Bus, Delivery, retry_forever};
use crate::error::Result;
use crate::protocol::{Address, Interruption, StartRecord, Timestamp};

const NOTE: &str = "history";
/// Beyond this, the oldest of the starts that were handed back are forgotten.
const MOST: usize = 32;

pub(crate) struct Starts<'a> {
    bus: &'a Bus,
    address: &'a Address,
    /// Those that gave no result, oldest first.
    pub earlier: Vec<StartRecord>,
    /// Whether the attempt has a record, which is then written before each start.
    is_kept: bool,
    is_written: bool,
}

impl<'a> Starts<'a> {
    pub async fn read(bus: &'a Bus, delivery: &Delivery, address: &'a Address) -> Result<Self> {
        let is_kept_from_the_first = Self::crashes_in_company(bus) == 0;
        let mut starts = Self { bus, address, earlier: Vec::new(), is_kept: false, is_written: false };
        // The broker may call a later delivery the first, as after its restart.
        let is_old = Timestamp::now().since(delivery.raw.time) > bus.limits.lease.0;
        if is_kept_from_the_first || delivery.count > 1 || is_old {
            let unrecorded = match delivery.count {
                _ if is_kept_from_the_first => Some(Vec::new()),
                1 => None,
                _ => Some(vec![StartRecord::default()]),
            };
            let earlier = starts.stored().await?.or(unrecorded);
            (starts.is_kept, starts.earlier) = (earlier.is_some(), earlier.unwrap_or_default());
        }
        Ok(starts)
    }

    /// After this many crashes, a task runs alone.
    pub fn crashes_in_company(bus: &Bus) -> u32 {
        (bus.limits.deliveries.get() - 1).min(2)
    }

    pub fn crashes(&self) -> u32 {
        self.earlier.iter().filter(|start| start.ended != Interruption::HandedBack).count() as u32
    }

    /// Records a start as the crash that it will have been, unless something else is recorded afterwards.
    pub async fn begin(&mut self, start: StartRecord) -> Result<()> {
        if self.is_kept {
            self.write(&[&self.earlier[..], &[start]].concat()).await?;
            self.is_written = true;
        }
        Ok(())
    }

    /// Records that the task goes back to its inbox in good order, after these starts, which may be none.
    pub async fn hand_back(mut self, own: Vec<StartRecord>) -> Result<()> {
        if !self.is_kept {
            match self.stored().await? {
                Some(_) if own.is_empty() => return Ok(()),
                stored => self.earlier = stored.unwrap_or_default(),
            }
        } else if own.is_empty() && !self.is_written {
            return Ok(());
        }
        self.earlier.extend(own);
        if self.earlier.len() > MOST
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
