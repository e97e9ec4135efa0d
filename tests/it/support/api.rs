//! A caller of `muster serve`, which holds each request and each answer against the OpenAPI document.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::time::Duration;

use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use super::{Process, System, eventually};

pub struct Api {
    pub process: Process,
    pub url: String,
    pub document: Value,
    /// The `operationId` of each call that has succeeded.
    pub exercised: RefCell<BTreeSet<String>>,
    client: Client,
    token: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Value,
}

impl Answer {
    #[track_caller]
    pub fn expect(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{:#}", self.body);
        self.body
    }
}

impl Api {
    pub fn serve(system: &System) -> Self {
        Self::start(system, &["serve", "--listen", "127.0.0.1:0"])
    }

    /// Returns once a submit would be taken.
    pub fn start(system: &System, args: &[&str]) -> Self {
        let process = system.spawn(args);
        let url = eventually("the server names its address", || {
            Some(process.log().split_once("HTTP API are at ")?.1.split_once('\n')?.0.to_owned())
        });
        let client =
            Client::builder().no_proxy().pool_max_idle_per_host(0).timeout(Duration::from_secs(90)).build().unwrap();
        let token = system.env.iter().find(|(name, _)| name == "MUSTER_TOKEN").map(|(_, token)| token.clone());
        let mut api = Self { process, url, document: Value::Null, exercised: RefCell::default(), client, token };
        eventually("the server is ready", || api.bare("GET", "/readyz").send().unwrap().error_for_status().ok());
        api.document = api.request("GET", "openapi.json").send().unwrap().json().unwrap();
        api
    }

    /// A request for any path, with no token.
    pub fn bare(&self, method: &str, path: &str) -> RequestBuilder {
        self.client.request(method.parse().unwrap(), format!("{}{path}", self.url))
    }

    pub fn request(&self, method: &str, route: &str) -> RequestBuilder {
        self.token.iter().fold(self.bare(method, &format!("/api/v1/{route}")), RequestBuilder::bearer_auth)
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Answer {
        self.send(self.request("GET", route))
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: Value) -> Answer {
        self.send(self.request("POST", route).json(&body))
    }

    #[track_caller]
    pub fn submit(&self, key: &str, target: &str, input: Value) -> Answer {
        let body = json!({"target": target, "input": input});
        self.send(self.request("POST", "runs").header("idempotency-key", key).json(&body))
    }

    #[track_caller]
    pub fn await_status(&self, run: &str, status: &str) -> Value {
        eventually(&format!("{run} is {status}"), || {
            Some(self.get(&format!("runs/{run}")).expect(200)).filter(|report| report["status"] == status)
        })
    }

    #[track_caller]
    pub fn send(&self, request: RequestBuilder) -> Answer {
        let request = request.build().unwrap();
        let operation = self.operation(request.method().as_str(), request.url().path());
        let sent = request.body().and_then(|body| serde_json::from_slice::<Value>(body.as_bytes()?).ok());
        let response = self.client.execute(request).unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body: Value = response.json().unwrap();
        let schema = |part: &Value| part["content"]["application/json"]["schema"].clone();
        if status < 300 {
            self.hold(schema(&operation["responses"][status.to_string()]), &body);
            sent.inspect(|sent| self.hold(schema(&operation["requestBody"]), sent));
            self.exercised.borrow_mut().insert(operation["operationId"].as_str().unwrap().to_owned());
        } else {
            self.hold(named("Problem"), &body);
        }
        Answer { status, headers, body }
    }

    pub fn open_events(&self, run: &str, last: &str) -> Response {
        self.request("GET", &format!("runs/{run}/events")).header("last-event-id", last).send().unwrap()
    }

    /// The id and the data of each event after `last`, as they come.
    pub fn events(&self, run: &str, last: &str) -> impl Iterator<Item = (String, Value)> + use<'_> {
        let response = self.open_events(run, last).error_for_status().unwrap();
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        self.exercised.borrow_mut().insert("watchRun".to_owned());
        let mut id = String::new();
        BufReader::new(response).lines().map(Result::unwrap).filter_map(move |line| {
            line.strip_prefix("id: ").inspect(|given| id = (*given).to_owned());
            let data: Value = serde_json::from_str(line.strip_prefix("data: ")?).unwrap();
            Some((id.clone(), data))
        })
    }

    /// Null if the document has none.
    fn operation(&self, method: &str, path: &str) -> &Value {
        let fits = |template: &str| {
            template.split('/').count() == path.split('/').count()
                && template.split('/').zip(path.split('/')).all(|(part, given)| part == given || part.starts_with('{'))
        };
        let found = self.document["paths"].as_object().unwrap().iter().find(|(template, _)| fits(template));
        found.map_or(&Value::Null, |(_, methods)| &methods[method.to_lowercase()])
    }

    #[track_caller]
    fn hold(&self, mut schema: Value, value: &Value) {
        assert!(schema.is_object(), "the document does not describe {value:#}");
        schema["components"] = self.document["components"].clone();
        close(&mut schema["components"]["schemas"]);
        if let Err(error) = jsonschema::validator_for(&schema).unwrap().validate(value) {
            panic!("against the document, {error} in {value:#}");
        }
    }
}

fn named(schema: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{schema}")})
}

/// The document leaves room for later keys. Here a key that it does not have is a fault.
fn close(schema: &mut Value) {
    let Some(keywords) = schema.as_object_mut() else { return };
    keywords.values_mut().for_each(close);
    if keywords.contains_key("properties") {
        keywords.insert("additionalProperties".to_owned(), json!(false));
    }
}
