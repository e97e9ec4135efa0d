//! The tables of `muster.toml`, and their defaults.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use indexmap::IndexMap;
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::contract::{Catalog, Intake, Reference};
use crate::spec::{self, Kind, Limits, Notify, Ports, Problem, Span, Step, System};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    name: String,
    #[serde(default)]
    agents: IndexMap<String, Agent>,
    #[serde(default)]
    workflows: IndexMap<String, Workflow>,
    #[serde(default)]
    limits: Limits,
    #[serde(default)]
    leader: Leader,
    #[serde(default)]
    broker: Broker,
    #[serde(default)]
    notify: Notify,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Leader {
    replicas: Option<u32>,
    concurrency: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Broker {
    replicas: Option<NonZeroU32>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Agent {
    description: String,
    binary: Option<String>,
    exec: Option<Vec<String>>,
    stdout: Option<Stdout>,
    #[serde(deserialize_with = "one_or_many")]
    accepts: Vec<String>,
    produces: Option<String>,
    config: Map<String, Value>,
    env: BTreeMap<String, String>,
    secrets: Vec<String>,
    replicas: Option<u32>,
    concurrency: Option<NonZeroU32>,
    timeout: Option<Span>,
    max_attempts: Option<NonZeroU32>,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Stdout {
    Json,
    Text,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Workflow {
    description: String,
    steps: Vec<Step>,
    #[serde(deserialize_with = "one_or_many")]
    accepts: Vec<String>,
    produces: Option<String>,
    output: Option<Value>,
    deadline: Option<Span>,
}

fn one_or_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(one) => Ok(vec![one]),
        many => Vec::deserialize(many).map_err(|_| serde::de::Error::custom("expected a string, or a list of strings")),
    }
}

impl Manifest {
    pub fn into_system(self, catalog: Catalog) -> Result<System, Problem> {
        let mut system = System {
            name: self.name,
            limits: self.limits,
            leader_replicas: self.leader.replicas.unwrap_or(1),
            leader_concurrency: self.leader.concurrency.map_or(1024, NonZeroU32::get) as usize,
            stream_replicas: self.broker.replicas.map_or(1, NonZeroU32::get) as usize,
            notify: self.notify,
            ..System::default()
        };
        for (name, agent) in self.agents {
            let within = |problem: Problem| problem.within(&["agents", &name]);
            let ports =
                ports(&catalog, &agent.description, &agent.accepts, agent.produces.as_deref()).map_err(within)?;
            system.ports.insert(name.clone(), ports);
            system.agents.insert(name.clone(), agent.into_spec(&name).map_err(within)?);
        }
        for (name, Workflow { description, steps, accepts, produces, output, deadline }) in self.workflows {
            let ports = ports(&catalog, &description, &accepts, produces.as_deref());
            system.ports.insert(name.clone(), ports.map_err(|problem| problem.within(&["workflows", &name]))?);
            system.workflows.insert(name, spec::Workflow { steps, output, deadline });
        }
        Ok(System { catalog, ..system })
    }
}

impl Agent {
    fn into_spec(self, name: &str) -> Result<spec::Agent, Problem> {
        let kind = match (self.binary, self.exec) {
            (Some(_), None) if self.stdout.is_some() => {
                return Err(Problem::new(&["stdout"], "`stdout` is a key of `exec` agents", "remove it"));
            }
            (Some(binary), None) => Kind::Binary(binary),
            (None, Some(command)) if command.is_empty() => {
                return Err(Problem::new(&["exec"], "`exec` is empty", "list the program and its arguments"));
            }
            (None, Some(command)) => Kind::Exec { command, text_output: self.stdout == Some(Stdout::Text) },
            _ => {
                let remedy = "give it either `exec = [\"program\", \"argument\"]` or `binary = \"program\"`";
                return Err(Problem::new(&[], format!("agent `{name}` must be of exactly one kind"), remedy));
            }
        };
        let variables =
            self.env.keys().map(|name| ("env", name)).chain(self.secrets.iter().map(|name| ("secrets", name)));
        for (key, variable) in variables {
            if variable.is_empty() || !variable.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
                let remedy = "use only letters, digits and `_`; the value of a secret does not belong in the manifest";
                return Err(Problem::new(
                    &[key],
                    format!("`{key}` has an entry that is not a variable's name"),
                    remedy,
                ));
            }
        }
        let timeout = self.timeout.unwrap_or(Span::secs(300));
        if timeout.0.is_zero() {
            return Err(Problem::new(&["timeout"], "no task can finish in no time", "set a `timeout` such as \"5m\""));
        }
        Ok(spec::Agent {
            kind,
            config: self.config.into(),
            env: self.env,
            replicas: self.replicas.unwrap_or(1),
            concurrency: self.concurrency.map_or(8, NonZeroU32::get) as usize,
            timeout,
            max_attempts: self.max_attempts.map_or(3, NonZeroU32::get),
        })
    }
}

fn ports(catalog: &Catalog, description: &str, accepts: &[String], produces: Option<&str>) -> Result<Ports, Problem> {
    let resolve = |key: &str, text: &str| {
        let reference: Reference =
            text.parse().map_err(|cause| Problem::new(&[key], cause, "write it as name@major"))?;
        catalog.resolve(&reference).cloned().map_err(|(cause, remedy)| Problem::new(&[key], cause, remedy))
    };
    let accepted = accepts.iter().map(|text| resolve("accepts", text)).collect::<Result<Vec<_>, _>>()?;
    Ok(Ports {
        description: description.to_owned(),
        accepts: Intake::new(catalog, &accepted),
        produces: produces.map(|text| resolve("produces", text)).transpose()?,
    })
}
