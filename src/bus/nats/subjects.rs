//! The subjects, and the names of streams and consumers. `docs/reference/protocol.md` lists them all for other
//! implementations. Some stores build their own subjects with [`Subjects::prefixed`].

use std::fmt::{Display, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::stream_kind::StreamKind;
use crate::contract::Lane;
use crate::protocol::Address;

/// Builds the subjects and stream names of one system.
pub(in crate::bus) struct Subjects {
    pub system: String,
}

/// Displays an id as one token of a subject. Users choose ids, so every byte except letters, digits, `_` and `-` is
/// written as `%XX`.
pub(in crate::bus) struct Token<'a>(pub &'a str);

impl Display for Token<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        utf8_percent_encode(self.0, ESCAPED).fmt(f)
    }
}

impl Subjects {
    pub fn stream_name(&self, kind: StreamKind) -> String {
        format!("muster_{}_{}", self.system, kind.name())
    }

    /// The subject `muster.SYSTEM.REST`.
    pub fn prefixed(&self, rest: impl Display) -> String {
        let mut subject = String::with_capacity(160);
        write!(subject, "muster.{}.{rest}", self.system).expect("writing to a string cannot fail");
        subject
    }

    /// The prefix of the subjects on which the broker answers an identity. No other identity may subscribe to them.
    pub fn reply_prefix(&self, identity: &str) -> String {
        format!("_INBOX.{}.{identity}", self.system)
    }

    pub fn inbox(&self, agent: &str, lane: &Lane) -> String {
        self.prefixed(format_args!("inbox.{agent}.{}", lane.token()))
    }

    pub fn every_lane(&self, agent: &str) -> String {
        self.prefixed(format_args!("inbox.{agent}.*"))
    }

    /// The result slot of one attempt.
    pub fn result(&self, agent: &str, address: &Address) -> String {
        self.prefixed(format_args!(
            "result.{}.{agent}.{}.{}",
            run_tokens(address),
            Token(&address.task),
            address.attempt
        ))
    }

    /// A note or a checkpoint that an agent stores about a task.
    pub fn note(&self, agent: &str, address: &Address, name: &str) -> String {
        self.prefixed(format_args!("note.{}.{agent}.{}.{}", run_tokens(address), Token(&address.task), Token(name)))
    }

    /// The batches of a task's streamed text, through all its attempts.
    pub fn text(&self, agent: &str, address: &Address) -> String {
        self.prefixed(format_args!("text.{}.{agent}.{}", run_tokens(address), Token(&address.task)))
    }

    /// Where an agent sends ACK, PROGRESS and OPERATIONS. The broker announces stored results on longer subjects with
    /// this prefix.
    pub fn live(&self, agent: &str, address: &Address) -> String {
        self.prefixed(format_args!("live.{}.{agent}", run_tokens(address)))
    }

    /// Where the leader sends PROGRESS to clients. The broker announces log entries on the same subject without its
    /// last token.
    pub fn progress(&self, address: &Address) -> String {
        self.prefixed(format_args!("watch.{}.progress", run_tokens(address)))
    }

    pub fn cancel(&self, agent: &str) -> String {
        self.prefixed(format_args!("cancel.{agent}"))
    }

    /// Where the leader sends one replica the journals of its tasks.
    pub fn journal(&self, agent: &str, replica: &str) -> String {
        self.prefixed(format_args!("journal.{agent}.{}", Token(replica)))
    }

    pub fn log(&self, root: &str, run: &str) -> String {
        self.prefixed(format_args!("log.{}.{}", Token(root), Token(run)))
    }

    pub fn chunk(&self, root: &str, digest: &str, number: u64) -> String {
        self.prefixed(format_args!("blob.{}.{}.{number}", Token(root), Token(digest)))
    }

    /// A run's record in the index. Nested runs have their own prefix, so that a list of runs reads only root runs.
    pub fn index_record(&self, root: &str, run: &str) -> String {
        if root == run {
            self.prefixed(format_args!("index.run.{}", Token(run)))
        } else {
            self.prefixed(format_args!("index.nested.{}.{}", Token(root), Token(run)))
        }
    }

    pub fn alarm(&self, root: &str, run: &str) -> String {
        self.prefixed(format_args!("index.alarm.{}.{}", Token(root), Token(run)))
    }

    pub fn attention(&self, root: &str) -> String {
        self.prefixed(format_args!("index.attention.{}", Token(root)))
    }

    pub fn wait(&self, root: &str, run: &str, number: usize) -> String {
        self.prefixed(format_args!("wait.{}.{}.{number}", Token(root), Token(run)))
    }

    pub fn presence_of_all(&self, name: &str) -> String {
        self.prefixed(format!("presence.{name}.*"))
    }

    pub fn presence(&self, name: &str, replica: &str) -> String {
        self.prefixed(format_args!("presence.{name}.{}", Token(replica)))
    }

    /// The subject on which one replica listens, and nobody else.
    pub fn probe(&self, name: &str, replica: &str) -> String {
        self.prefixed(format_args!("probe.{name}.{}", Token(replica)))
    }
}

pub(in crate::bus) fn consumer_name(agent: &str, lane: &Lane) -> String {
    format!("{agent}~{}", lane.token())
}

/// The agent and the lane that [`consumer_name`] was given.
pub(in crate::bus) fn lane_of_consumer(name: &str) -> Option<(String, Lane)> {
    name.split_once('~').map(|(agent, lane)| (agent.to_owned(), Lane::from_token(lane)))
}

/// The tokens `ROOT.RUN`.
pub(in crate::bus) fn run_tokens(address: &Address) -> String {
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
        let subjects = Subjects { system: "s".to_owned() };
        let lane = Lane::from_token("draft~1");
        assert_eq!(lane.to_string(), "draft@1");
        assert_eq!(subjects.inbox("writer", &lane), "muster.s.inbox.writer.draft~1");
        assert_eq!(consumer_name("writer", &lane), "writer~draft~1");
    }
}
