//! The NATS permissions that each identity needs, which `muster deploy` writes into the broker's configuration.
//!
//! Any new subject or JetStream request in the bus must be allowed here, for each identity that uses it.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::stream_kind::StreamKind;
use super::subjects::{Subjects, consumer_name};
use crate::contract::Lane;
use crate::protocol::{LEADER, OPERATOR};
use crate::spec::{Agent, System};

/// The subjects on which one identity may publish and subscribe.
pub(crate) struct Permissions {
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    subjects: Subjects,
}

/// The names of the stream and of the consumer that hold a lane.
pub(crate) fn consumer_of(system: &System, agent: &str, lane: &Lane) -> (String, String) {
    let subjects = Subjects { system: system.name.clone() };
    (subjects.stream_name(StreamKind::Inbox), consumer_name(agent, lane))
}

impl Permissions {
    pub fn of(system: &System, identity: &str) -> Self {
        let subjects = Subjects { system: system.name.clone() };
        let mut allowed =
            Self { publish: Vec::new(), subscribe: vec![format!("{}.>", subjects.reply_prefix(identity))], subjects };
        match system.agents.get(identity) {
            Some(agent) => allowed.allow_agent(system, identity, agent),
            None if identity == OPERATOR => allowed.allow_operator(),
            None => allowed.allow_leader(system),
        }
        allowed.allow_requests_to_domains();
        allowed
    }

    /// A leaf node checks a request under the subject with the domain, and the domain's own servers without it.
    fn allow_requests_to_domains(&mut self) {
        let requests = self.publish.iter().filter_map(|subject| subject.strip_prefix("$JS.API."));
        let to_domains: Vec<String> = requests.map(|request| format!("$JS.*.API.{request}")).collect();
        self.publish.extend(to_domains);
    }

    fn allow_operator(&mut self) {
        let submit_lanes = Lane::at_every_priority([Lane::runs(0)]);
        self.allow_publish(submit_lanes.iter().map(|lane| format!("inbox.leader.{}", lane.token())));
        self.allow_publish(["inbox.leader.control", "index.run.*", "index.pause.*", "blob.>", "clock.now"]);
        self.allow_publish(["key.*.*", "label.term.*", "label.run.*"]);
        self.allow_publish(["index.replay.*".to_owned(), format!("note.*.*.{OPERATOR}.*.*")]);
        self.allow_subscribe(["watch.>", "presence.leader.*"]);
        self.publish.push("$JS.API.INFO".to_owned());
        self.allow_request(
            "STREAM.INFO",
            &[
                StreamKind::Inbox,
                StreamKind::Results,
                StreamKind::Index,
                StreamKind::Mail,
                StreamKind::Waits,
                StreamKind::Keys,
                StreamKind::Labels,
                StreamKind::Text,
            ],
        );
        self.allow_request("STREAM.MSG.GET", &all_but(&[StreamKind::Sessions, StreamKind::RateLimits]));
    }

    fn allow_leader(&mut self, system: &System) {
        // The leader may use every consumer, because it has a lane for each target that has ever had a backlog, even if
        // the manifest no longer has that target.
        self.allow_replica(LEADER, ["*".to_owned()].into_iter());
        // The leader writes to agents' result slots too, to cancel an attempt or to time it out.
        self.allow_publish([
            "inbox.>",
            "result.>",
            "log.>",
            "index.>",
            "wait.>",
            "key.*.*",
            "label.>",
            "session.*",
            "watch.*.*.progress",
            "cancel.*",
            "journal.*.*",
            "probe.*.*",
        ]);
        self.allow_publish([format!("note.*.*.{LEADER}.*.*")]);
        self.allow_model_rate_limits(system, system.teams.values().map(|team| &team.model));
        self.allow_subscribe(["live.>", "presence.*.*"]);
        for request in ["STREAM.INFO", "STREAM.CREATE", "STREAM.UPDATE"] {
            self.allow_request(request, &StreamKind::ALL);
        }
        self.allow_request("STREAM.MSG.GET", &all_but(&[StreamKind::Memory]));
        self.allow_request(
            "STREAM.PURGE",
            &[StreamKind::Results, StreamKind::Log, StreamKind::Blobs, StreamKind::Index],
        );
        self.allow_request(
            "STREAM.MSG.DELETE",
            &[StreamKind::Inbox, StreamKind::Index, StreamKind::Waits, StreamKind::Keys, StreamKind::Labels],
        );
        // These are for retention, which reads old messages through consumers of its own.
        self.allow_request("STREAM.MSG.DELETE", &[StreamKind::Results, StreamKind::Log, StreamKind::Blobs]);
        for kind in [StreamKind::Results, StreamKind::Log, StreamKind::Blobs, StreamKind::Index, StreamKind::Labels] {
            for request in ["CONSUMER.CREATE", "CONSUMER.MSG.NEXT", "CONSUMER.DELETE"] {
                self.publish.push(format!("$JS.API.{request}.{}.*", self.subjects.stream_name(kind)));
            }
        }
        // These are for `muster forget`, and for `limits.session_retention`.
        self.allow_request(
            "STREAM.PURGE",
            &[StreamKind::Sessions, StreamKind::Mail, StreamKind::Waits, StreamKind::Text],
        );
        self.allow_request("STREAM.MSG.DELETE", &[StreamKind::DeadLetters]);
        self.publish.push("$JS.API.INFO".to_owned());
        self.allow_request("CONSUMER.LIST", &[StreamKind::Inbox]);
        self.publish.push(format!("$JS.API.CONSUMER.DELETE.{}.*", self.subjects.stream_name(StreamKind::Inbox)));
        self.publish.push(format!("$JS.API.CONSUMER.CREATE.{}.>", self.subjects.stream_name(StreamKind::Inbox)));
    }

    fn allow_agent(&mut self, system: &System, name: &str, agent: &Agent) {
        // The agent may pull the lanes of every version of its contracts, because replicas of the previous deploy may
        // still pull a lane that this deploy drops.
        let accepts = &system.interfaces[name].accepts;
        let versions = system.catalog.all().map(|contract| &contract.id).filter(|id| accepts.knows(&id.name));
        let lanes = Lane::at_every_priority(Lane::served_with(versions)).into_iter().chain([Lane::mail()]);
        self.allow_replica(name, lanes.map(|lane| consumer_name(name, &lane)));
        self.allow_publish([format!("result.*.*.{name}.*.*"), format!("note.*.*.{name}.*.*")]);
        // Even an agent that may send messages to nobody must be able to record that its message was refused.
        self.allow_publish(["mail", "mailnote", "memory"].map(|kind| format!("{kind}.{name}.>")));
        let audience: Vec<String> = system.audience(name).map(|other| format!("inbox.{other}.mail")).collect();
        let can_send_messages = !audience.is_empty();
        self.allow_publish(audience);
        if can_send_messages {
            self.allow_publish([format!("rate.{name}")]);
        }
        if !agent.message_policy.may_start.is_empty() {
            self.allow_publish(["inbox.leader.runs-0"]);
        }
        let has_rate_limited_model = self.allow_model_rate_limits(system, agent.model.iter());
        self.allow_subscribe([format!("cancel.{name}"), format!("journal.{name}.*"), format!("presence.{name}.*")]);
        self.allow_request("STREAM.INFO", &[StreamKind::Inbox, StreamKind::Text]);
        let read = [
            StreamKind::Inbox,
            StreamKind::Results,
            StreamKind::Blobs,
            StreamKind::Presence,
            StreamKind::Mail,
            StreamKind::Memory,
            StreamKind::Text,
        ];
        self.allow_request("STREAM.MSG.GET", &read);
        if can_send_messages || has_rate_limited_model {
            self.allow_request("STREAM.MSG.GET", &[StreamKind::RateLimits]);
        }
    }

    /// Allows what both the leader and the agents need.
    fn allow_replica(&mut self, name: &str, consumers: impl Iterator<Item = String>) {
        self.allow_publish([format!("presence.{name}.*"), format!("live.*.*.{name}"), format!("dead.{name}.*")]);
        self.allow_publish(["blob.>".to_owned(), format!("text.*.*.{name}.*")]);
        self.allow_publish([format!("probe.{name}.*")]);
        self.allow_subscribe([format!("inbox.{name}.*"), format!("probe.{name}.*")]);
        for consumer in consumers {
            let consumer = format!("{}.{consumer}", self.subjects.stream_name(StreamKind::Inbox));
            self.publish.extend([
                format!("$JS.API.CONSUMER.INFO.{consumer}"),
                format!("$JS.API.CONSUMER.MSG.NEXT.{consumer}"),
                format!("$JS.ACK.{consumer}.>"),
                // Some brokers put a domain and an account into the subject of an acknowledgement.
                format!("$JS.ACK.*.*.{consumer}.>"),
            ]);
        }
    }

    /// Returns whether any of the models, or of their fallbacks, has a rate limit.
    fn allow_model_rate_limits<'a>(&mut self, system: &System, models: impl Iterator<Item = &'a String>) -> bool {
        let models = models.flat_map(|name| system.with_fallbacks(name));
        let limited: BTreeSet<_> =
            models.filter(|(_, model)| model.requests_per_minute.is_some()).map(|(name, _)| name).collect();
        self.allow_publish(limited.iter().map(|model| format!("pace.{model}")));
        !limited.is_empty()
    }

    fn allow_publish(&mut self, subjects: impl IntoIterator<Item: Display>) {
        self.publish.extend(subjects.into_iter().map(|subject| self.subjects.prefixed(subject)));
    }

    fn allow_subscribe(&mut self, subjects: impl IntoIterator<Item: Display>) {
        self.subscribe.extend(subjects.into_iter().map(|subject| self.subjects.prefixed(subject)));
    }

    /// Allows one request of the JetStream API on each of the streams.
    fn allow_request(&mut self, request: &str, kinds: &[StreamKind]) {
        self.publish.extend(kinds.iter().map(|kind| format!("$JS.API.{request}.{}", self.subjects.stream_name(*kind))));
    }
}

fn all_but(left_out: &[StreamKind]) -> Vec<StreamKind> {
    StreamKind::ALL.into_iter().filter(|kind| !left_out.contains(kind)).collect()
}
