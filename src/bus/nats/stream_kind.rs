//! The JetStream streams that a system has, and the subjects that each one holds.

/// One of a system's streams. Several stores may share a stream: the run index, the alarms and the snapshots of
/// sessions are all in `Index`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::bus) enum StreamKind {
    Inbox,
    Results,
    Log,
    Blobs,
    Index,
    Presence,
    DeadLetters,
    Sessions,
    RateLimits,
    Mail,
    Memory,
    Waits,
    Keys,
    Labels,
    Text,
}

impl StreamKind {
    /// The streams in the order in which a leader creates them. `Inbox` must stay last, because other processes take
    /// it as the sign that all the streams exist.
    pub const ALL: [Self; 15] = [
        Self::Results,
        Self::Log,
        Self::Blobs,
        Self::Index,
        Self::Presence,
        Self::DeadLetters,
        Self::Sessions,
        Self::RateLimits,
        Self::Mail,
        Self::Memory,
        Self::Waits,
        Self::Keys,
        Self::Labels,
        Self::Text,
        Self::Inbox,
    ];

    /// What follows `muster_SYSTEM_` in the stream's name.
    pub fn name(self) -> &'static str {
        self.subject_prefixes()[0]
    }

    /// The tokens that follow `muster.SYSTEM.` in the stream's subjects.
    pub fn subject_prefixes(self) -> &'static [&'static str] {
        match self {
            Self::Inbox => &["inbox"],
            Self::Results => &["result", "note"],
            Self::Log => &["log"],
            Self::Blobs => &["blob"],
            Self::Index => &["index"],
            Self::Presence => &["presence"],
            Self::DeadLetters => &["dead"],
            Self::Sessions => &["session"],
            Self::RateLimits => &["pace", "rate"],
            Self::Mail => &["mail", "mailnote"],
            Self::Memory => &["memory", "clock"],
            Self::Waits => &["wait"],
            Self::Keys => &["key"],
            Self::Labels => &["label"],
            Self::Text => &["text"],
        }
    }
}
