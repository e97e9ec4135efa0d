//! What each identity asks of the broker, as NATS permissions. A new subject or request in this module belongs here too.

use super::subjects::{Names, Store};
use crate::contract::Lane;
use crate::protocol::{LEADER, OPERATOR};
use crate::spec::{Agent, System};

pub(crate) struct Permissions {
    pub publish: Vec<String>,
    pub subscribe: Vec<String>,
    names: Names,
}

/// The stream and the consumer of a lane.
pub(crate) fn consumer_of(system: &System, agent: &str, lane: &Lane) -> (String, String) {
    (Names { system: system.name.clone() }.stream(Store::Inbox), Names::consumer(agent, lane))
}

impl Permissions {
    pub fn of(system: &System, identity: &str) -> Self {
        let names = Names { system: system.name.clone() };
        let mut allowed =
            Self { publish: Vec::new(), subscribe: vec![format!("{}.>", names.replies(identity))], names };
        match system.agents.get(identity) {
            Some(agent) => allowed.agent(system, identity, agent),
            None if identity == OPERATOR => allowed.operator(),
            None => allowed.leader(system),
        }
        allowed
    }

    fn operator(&mut self) {
        self.write(["inbox.leader.runs-0", "inbox.leader.control", "index.run.*", "blob.>", "clock.now"]);
        self.hear(["watch.>"]);
        self.ask("STREAM.INFO", &[Store::Inbox, Store::Results, Store::Index, Store::Mail, Store::Waits]);
        self.ask("STREAM.MSG.GET", &all_but(&[Store::Sessions, Store::Pace]));
    }

    fn leader(&mut self, system: &System) {
        // Every consumer: it has a lane for each target that has ever had a backlog, whatever the manifest says today.
        self.replica(LEADER, ["*".to_owned()].into_iter());
        // It writes to agents' slots too, to cancel an attempt or to time it out.
        self.write([
            "inbox.>",
            "result.>",
            "log.>",
            "index.>",
            "wait.>",
            "session.*",
            "watch.*.*.progress",
            "cancel.*",
        ]);
        self.write([format!("note.*.*.{LEADER}.*.*")]);
        self.pace(system, system.teams.values().map(|team| &team.model));
        self.hear(["live.>", "presence.*.*"]);
        for request in ["STREAM.INFO", "STREAM.CREATE", "STREAM.UPDATE"] {
            self.ask(request, &Store::ALL);
        }
        self.ask("STREAM.MSG.GET", &all_but(&[Store::Mail, Store::Memory]));
        self.ask("STREAM.PURGE", &[Store::Results, Store::Log, Store::Blobs, Store::Index]);
        self.ask("STREAM.MSG.DELETE", &[Store::Inbox, Store::Index, Store::Waits]);
        self.ask("CONSUMER.LIST", &[Store::Inbox]);
        self.publish.push(format!("$JS.API.CONSUMER.CREATE.{}.>", self.names.stream(Store::Inbox)));
    }

    fn agent(&mut self, system: &System, name: &str, agent: &Agent) {
        // Every version of its contracts, since replicas of the last deploy may still pull a lane that this one drops.
        let accepts = &system.ports[name].accepts;
        let versions = system.catalog.all().map(|contract| &contract.id).filter(|id| accepts.knows(&id.name));
        let lanes = Lane::served_with(versions).into_iter().chain([Lane::mail()]);
        self.replica(name, lanes.map(|lane| Names::consumer(name, &lane)));
        self.write([format!("result.*.*.{name}.*.*"), format!("note.*.*.{name}.*.*")]);
        // Even an agent that may talk to nobody records that its message was refused.
        self.write(["mail", "mailnote", "memory"].map(|kind| format!("{kind}.{name}.>")));
        let audience: Vec<String> = system.audience(name).map(|other| format!("inbox.{other}.mail")).collect();
        let talks = !audience.is_empty();
        self.write(audience.into_iter().chain(talks.then(|| format!("rate.{name}"))));
        self.write((!agent.message_policy.may_start.is_empty()).then_some("inbox.leader.runs-0"));
        let is_paced = self.pace(system, agent.model.iter());
        self.hear([format!("cancel.{name}"), format!("presence.{name}.*")]);
        self.ask("STREAM.INFO", &[Store::Inbox]);
        let read = [Store::Inbox, Store::Results, Store::Blobs, Store::Presence, Store::Mail, Store::Memory];
        self.ask("STREAM.MSG.GET", &read);
        if talks || is_paced {
            self.ask("STREAM.MSG.GET", &[Store::Pace]);
        }
    }

    /// What the leader and the agents have in common.
    fn replica(&mut self, name: &str, consumers: impl Iterator<Item = String>) {
        self.write([format!("presence.{name}.*"), format!("live.*.*.{name}"), format!("dead.{name}.*")]);
        self.write(["blob.>"]);
        self.hear([format!("inbox.{name}.*")]);
        for consumer in consumers {
            let consumer = format!("{}.{consumer}", self.names.stream(Store::Inbox));
            self.publish.extend([
                format!("$JS.API.CONSUMER.INFO.{consumer}"),
                format!("$JS.API.CONSUMER.MSG.NEXT.{consumer}"),
                format!("$JS.ACK.{consumer}.>"),
                // The form with a domain and an account in it.
                format!("$JS.ACK.*.*.{consumer}.>"),
            ]);
        }
    }

    /// Returns whether any of the models has a rate to keep to.
    fn pace<'a>(&mut self, system: &System, models: impl Iterator<Item = &'a String>) -> bool {
        let paced: std::collections::BTreeSet<_> =
            models.filter(|model| system.models[*model].requests_per_minute.is_some()).collect();
        self.write(paced.iter().map(|model| format!("pace.{model}")));
        !paced.is_empty()
    }

    fn write(&mut self, subjects: impl IntoIterator<Item: std::fmt::Display>) {
        self.publish.extend(subjects.into_iter().map(|subject| self.names.subject(subject)));
    }

    fn hear(&mut self, subjects: impl IntoIterator<Item: std::fmt::Display>) {
        self.subscribe.extend(subjects.into_iter().map(|subject| self.names.subject(subject)));
    }

    fn ask(&mut self, request: &str, stores: &[Store]) {
        self.publish.extend(stores.iter().map(|store| format!("$JS.API.{request}.{}", self.names.stream(*store))));
    }
}

fn all_but(left_out: &[Store]) -> Vec<Store> {
    Store::ALL.into_iter().filter(|store| !left_out.contains(store)).collect()
}
