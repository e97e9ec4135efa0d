//! Messages between agents, and the memories that agents keep of them.
//!
//! A message is a frame in the `mail` lane of its recipient's inbox, so it is as durable as a task. Everything that
//! happens to it is stored as a create-only event, signed by whoever did it, which makes every step safe to repeat.
//!
//! [`Mailer`] has all the operations, which are spread over these files:
//!
//! - `talk` has [`Talk`], a sender's description of a message.
//! - `send` checks a message and puts it in the recipient's inbox.
//! - `receive` checks it again, waits until it is due, and delivers it.
//! - `event` stores and reads the events.
//! - `memory` stores and reads the messages that an agent has kept.
//!
//! A rule that needs only the manifest and the message goes in `System::admit_message`, which both sides call. The
//! agent's own handler is called from `agent/host/`.

mod event;
mod memory;
mod receive;
mod send;
mod talk;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex};

pub use self::event::{MessageEvent, Occasion};
pub(crate) use self::memory::MemoryCache;
pub use self::memory::{Memory, Standing};
pub(crate) use self::send::SendContext;
pub use self::talk::Talk;
use crate::bus::Bus;
use crate::manifest::Project;

/// One agent's access to its messages and its memories.
///
/// To send, call [`Mailer::talk`]. To receive, call [`Mailer::open`] and [`Mailer::admit`], wait until the message is
/// due, and call [`Mailer::deliver`]. [`Mailer::await_tick`] works only while [`Mailer::follow_clock`] is running.
pub(crate) struct Mailer {
    pub bus: Bus,
    pub project: Arc<Project>,
    memory_cache: tokio::sync::Mutex<MemoryCache>,
    /// The ids of recently received messages, by the minute in which they were stored and by their sender.
    arrivals: Mutex<BTreeMap<(u64, String), HashSet<String>>>,
    /// The last reading of the logical clock. It is updated only while a message waits for a tick.
    clock: tokio::sync::watch::Sender<u64>,
}

impl Mailer {
    /// The mailer acts as the identity with which `bus` is connected.
    pub fn new(bus: Bus, project: Arc<Project>) -> Self {
        Self { bus, project, memory_cache: Default::default(), arrivals: Mutex::default(), clock: Default::default() }
    }

    fn name(&self) -> &str {
        self.bus.identity()
    }
}
