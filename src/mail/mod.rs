//! Messages between agents, and the memories that come of them.
//!
//! A message is a frame in the `mail` lane of its recipient's inbox, so it is as durable as a task. Everything that
//! happens to it is a create-only event, signed by whoever did it, which makes every step safe to repeat.

mod event;
mod memory;
mod receive;
mod talk;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

pub use event::{MessageEvent, Occasion};
pub(crate) use memory::MemoryCache;
pub use memory::{Memory, Standing};
pub(crate) use talk::SendContext;
pub use talk::Talk;

use crate::bus::Bus;
use crate::manifest::Project;

/// One agent's access to its mail and its memory.
pub(crate) struct Mailer {
    pub bus: Bus,
    pub project: Arc<Project>,
    recollection: tokio::sync::Mutex<MemoryCache>,
    /// The ids that each sender has stored, by the minute.
    arrivals: Mutex<BTreeMap<(u64, String), HashSet<String>>>,
    /// The logical clock, followed only while a message waits for it.
    clock: tokio::sync::watch::Sender<u64>,
}

impl Mailer {
    /// Speaks as the identity that the bus has.
    pub fn new(bus: Bus, project: Arc<Project>) -> Self {
        Self { bus, project, recollection: Default::default(), arrivals: Mutex::default(), clock: Default::default() }
    }

    fn name(&self) -> &str {
        self.bus.identity()
    }
}
