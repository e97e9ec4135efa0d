//! Every subject, stream and consumer name. `docs/reference/protocol.md` lists them for other implementations.

use std::fmt::{Display, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::contract::Lane;
use crate::protocol::Address;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::bus) enum Store {
    Inbox,
    Results,
    Log,
    Blobs,
    Index,
    Presence,
    Dead,
    Sessions,
    Pace,
    Mail,
    Memory,
    Waits,
}

impl Store {
    /// The inbox is last: once it is there, so are the others.
    pub const ALL: [Self; 12] = [
        Self::Results,
        Self::Log,
        Self::Blobs,
        Self::Index,
        Self::Presence,
        Self::Dead,
        Self::Sessions,
        Self::Pace,
        Self::Mail,
        Self::Memory,
        Self::Waits,
        Self::Inbox,
    ];

    /// The first tokens of the subjects that it holds. The first one names the stream.
    pub fn kinds(self) -> &'static [&'static str] {
        match self {
            Self::Inbox => &["inbox"],
            Self::Results => &["result", "note"],
            Self::Log => &["log"],
            Self::Blobs => &["blob"],
            Self::Index => &["index"],
            Self::Presence => &["presence"],
            Self::Dead => &["dead"],
            Self::Sessions => &["session"],
            Self::Pace => &["pace", "rate"],
            Self::Mail => &["mail", "mailnote"],
            Self::Memory => &["memory", "clock"],
            Self::Waits => &["wait"],
        }
    }
}

pub(in crate::bus) struct Names {
    pub system: String,
}

/// An id as one token of a subject. Ids are users' text, so all but letters, digits, `_` and `-` become `%XX`.
pub(in crate::bus) struct Token<'a>(pub &'a str);

impl Display for Token<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        utf8_percent_encode(self.0, ESCAPED).fmt(f)
    }
}

impl Names {
    pub fn stream(&self, store: Store) -> String {
        format!("muster_{}_{}", self.system, store.kinds()[0])
    }

    pub fn subject(&self, rest: impl Display) -> String {
        let mut subject = String::with_capacity(160);
        write!(subject, "muster.{}.{rest}", self.system).expect("writing to a string cannot fail");
        subject
    }

    /// The prefix of the subjects on which the broker answers an identity. No other may subscribe to it.
    pub fn replies(&self, identity: &str) -> String {
        format!("_INBOX.{}.{identity}", self.system)
    }

    pub fn consumer(agent: &str, lane: &Lane) -> String {
        format!("{agent}~{}", lane.token())
    }

    pub fn inbox(&self, agent: &str, lane: &Lane) -> String {
        self.subject(format_args!("inbox.{agent}.{}", lane.token()))
    }

    pub fn every_lane(&self, agent: &str) -> String {
        self.subject(format_args!("inbox.{agent}.*"))
    }

    /// The create-only slot of one attempt.
    pub fn result(&self, agent: &str, address: &Address) -> String {
        self.subject(format_args!("result.{}.{agent}.{}.{}", run(address), Token(&address.task), address.attempt))
    }

    /// What an agent stores about a task besides its result.
    pub fn note(&self, agent: &str, address: &Address, name: &str) -> String {
        self.subject(format_args!("note.{}.{agent}.{}.{}", run(address), Token(&address.task), Token(name)))
    }

    /// Where an agent sends ACK and PROGRESS. The broker announces stored results below it.
    pub fn live(&self, agent: &str, address: &Address) -> String {
        self.subject(format_args!("live.{}.{agent}", run(address)))
    }

    /// Where the leader sends PROGRESS to clients. The broker announces log entries just above it.
    pub fn progress(&self, address: &Address) -> String {
        self.subject(format_args!("watch.{}.progress", run(address)))
    }

    pub fn cancel(&self, agent: &str) -> String {
        self.subject(format_args!("cancel.{agent}"))
    }

    pub fn log(&self, root: &str, run: &str) -> String {
        self.subject(format_args!("log.{}.{}", Token(root), Token(run)))
    }

    pub fn chunk(&self, root: &str, digest: &str, number: u64) -> String {
        self.subject(format_args!("blob.{}.{}.{number}", Token(root), Token(digest)))
    }

    /// Root runs are apart from nested ones, so that a listing reads only them.
    pub fn listing(&self, root: &str, run: &str) -> String {
        match root == run {
            true => self.subject(format_args!("index.run.{}", Token(run))),
            false => self.subject(format_args!("index.nested.{}.{}", Token(root), Token(run))),
        }
    }

    pub fn alarm(&self, root: &str, run: &str) -> String {
        self.subject(format_args!("index.alarm.{}.{}", Token(root), Token(run)))
    }

    pub fn attention(&self, root: &str) -> String {
        self.subject(format_args!("index.attention.{}", Token(root)))
    }

    pub fn wait(&self, root: &str, run: &str, number: usize) -> String {
        self.subject(format_args!("wait.{}.{}.{number}", Token(root), Token(run)))
    }

    pub fn presence(&self, name: &str, replica: &str) -> String {
        self.subject(format_args!("presence.{name}.{}", Token(replica)))
    }
}

pub(in crate::bus) fn run(address: &Address) -> String {
    format!("{}.{}", Token(&address.root), Token(&address.run))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_stays_one_token() {
        assert_eq!(Token("a.b *>\r\n%é-_1").to_string(), "a%2Eb%20%2A%3E%0D%0A%25%C3%A9-_1");
    }

    #[test]
    fn a_lane_has_no_at_sign_on_the_broker() {
        let (names, lane) = (Names { system: "s".to_owned() }, Lane::from_token("draft~1"));
        assert_eq!(lane.to_string(), "draft@1");
        assert_eq!(names.inbox("writer", &lane), "muster.s.inbox.writer.draft~1");
        assert_eq!(Names::consumer("writer", &lane), "writer~draft~1");
    }
}
