//! The HTTP API of `muster serve` and `muster dev`.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::{Process, System, assert_has, completed, each, eventually};

const DESK: &str = r#"
limits.payload = "64KiB"
agents.echo = { binary = "test-agent", talks_to = ["publisher"] }
agents.publisher = { binary = "test-agent", accepts = "article@1" }
workflows.signed.steps = [{ id = "draft", agent = "echo", approve = "after" }, { id = "send", agent = "echo" }]
workflows.news.steps = [{ id = "write", agent = "echo" }, { id = "publish", agent = "publisher" }]
workflows.unsure.steps = [{ id = "guess", agent = "echo", gate = { retry_below = 0.5, exhausted = "escalate" } }]
workflows.patient.steps = [
    { id = "ask", ask = "Which?" }, { id = "rest", sleep = "1d" }, { id = "paid", wait_for = "a/b" },
]
workflows.listed.steps = [{ id = "each", agent = "echo", for_each = "input" }]
workflows.keyed = { per_key = { key = "input.key" }, steps = [{ id = "hold", wait_for = "never" }] }
schedules.leap = { target = "echo", cron = "0 0 29 2 *" }
"#;
const ARTICLE: &str = r#"{"type": "object", "required": ["body"], "properties": {"body": {"type": "string"}}}"#;

fn desk(env: &[(&str, &str)]) -> (System, Vec<Process>) {
    let mut system = System::with_files(DESK, &[("contracts/article/1.0.0.json", ARTICLE)]);
    let processes = system.start(&["echo", "publisher"]);
    system.env.extend(env.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())));
    (system, processes)
}

/// Starts a run, and returns its first wait.
fn park(api: &Api, run: &str, target: &str, input: Value) -> Value {
    api.submit(run, target, input).expect(202);
    api.await_status(run, "waiting")["waiting"][0].take()
}

#[test]
fn the_document_has_every_route_and_method_and_describes_every_answer() {
    let (system, _processes) = desk(&[("MUSTER_JAEGER_URL", "http://jaeger.example")]);
    let api = Api::serve(&system);
    let paths = api.document["paths"].as_object().unwrap();
    let unknown = api.get("nothing").expect(404);
    let routes = unknown["error"]["remedy"].as_str().unwrap().split_once(": ").unwrap().1;
    assert_eq!(routes.split(", ").collect::<BTreeSet<_>>(), paths.keys().map(String::as_str).collect());
    for (path, operations) in paths {
        let refused = api.send(api.bare("PATCH", &path.replace(['{', '}'], "")));
        let allowed = refused.headers["allow"].to_str().unwrap().to_lowercase();
        let allowed: BTreeSet<&str> = allowed.split(',').filter(|method| *method != "head").collect();
        assert_eq!(allowed, operations.as_object().unwrap().keys().map(String::as_str).collect(), "{path}");
        refused.expect(405);
    }

    for (run, target) in [("yes", "signed"), ("no", "signed"), ("never", "signed"), ("bad", "news")] {
        park(&api, run, target, json!({"title": run}));
    }
    assert_eq!(api.get("waits").expect(200)["waiting"].as_array().unwrap().len(), 4);
    api.post("waits/yes:0/approve", json!({})).expect(200);
    api.post("waits/no:0/reject", json!({"reason": "no"})).expect(200);
    api.post("waits/bad:0/resolve", json!({"action": "fail"})).expect(200);
    let cancelled = api.post("runs/never/cancel", json!({"reason": "too late"})).expect(200);
    assert_has(&cancelled["summary"].to_string(), &["cancelled: too late"]);
    assert_eq!(api.events("yes", "").last().unwrap().1["status"], "complete");

    park(&api, "slow", "patient", json!({}));
    assert_eq!(api.post("waits/slow:0/answer", json!({"input": 1})).expect(200)["suspended"][0]["kind"], "sleep");
    assert_eq!(api.send(api.request("POST", "runs/slow/wake")).expect(200)["suspended"][0]["name"], "a/b");
    api.post("runs/slow/signals/a%2Fb", json!({"input": 2})).expect(200);
    assert_eq!(api.await_status("slow", "complete")["output"], 2);

    let mut report = api.get("runs/yes").expect(200);
    let link = report.as_object_mut().unwrap().shift_remove("trace_url").unwrap();
    assert_eq!(link, format!("http://jaeger.example/trace/{}", report["trace_id"].as_str().unwrap()));
    assert_eq!(report, system.show("yes"));
    let task = api.get(&format!("runs/yes/tasks/{}", report["results"][1]["task_id"].as_str().unwrap())).expect(200);
    assert_eq!((&task["producer"], &task["input"]), (&json!("echo"), &json!({"title": "yes"})));

    assert_eq!(api.get("runs/yes/logs").expect(200), json!({"logs": [], "next": null}));

    system.muster(&["send", "--from", "echo", "publisher", "hello"]).expect(0);
    eventually("it is remembered", || {
        let kept = api.get("agents/publisher/memories").expect(200);
        (each(&kept["memories"], "/content") == json!(["hello"])).then_some(())
    });
    assert_eq!(each(&api.get("messages?agent=echo").expect(200)["messages"], "/content"), json!(["hello"]));
    assert_eq!(each(&api.get("agents").expect(200)["agents"], "/name"), json!(["leader", "echo", "publisher"]));
    assert_eq!(api.get("targets").expect(200)["targets"][7]["accepts"][0]["contract"], "article@1.0.0");
    assert_eq!(api.get("runs").expect(200)["runs"].as_array().unwrap().len(), 5);
    let act = |action: &str| api.send(api.request("POST", &format!("schedules/leap/{action}")));
    assert_eq!(act("pause").expect(200)["paused"], true);
    assert_eq!(act("run").expect(202)["target"], "echo");
    assert_eq!(act("resume").expect(200)["paused"], false);
    assert_eq!(each(&api.get("schedules").expect(200)["schedules"], "/name"), json!(["leap"]));
    eventually("the cancelled run is retried", || {
        let retried = api.post("bulk/retry", json!({"filter": {"status": "cancelled"}, "confirm": true})).expect(200);
        (each(&retried["runs"], "/run_id") == json!(["never"])).then_some(())
    });
    let cancelled = api.post("bulk/cancel", json!({"filter": {"target": "signed"}, "confirm": true})).expect(200);
    api.await_status(cancelled["runs"][0]["run_id"].as_str().unwrap(), "cancelled");
    assert_eq!(api.post("runs/yes/retry", json!({})).expect(202)["target"], "signed");
    exercise_the_routes_of_the_page(&system, &api);
    assert_eq!(api.get("dead-letters").expect(200)["total"], 0);
    assert_eq!(api.post("forget", json!({"run_id": "never", "confirm": true})).expect(200)["removed"]["runs"], 1);
    assert_eq!(api.get("openapi.json").expect(200), api.document);

    let operations = paths.values().flat_map(|methods| methods.as_object().unwrap().values());
    let documented = operations.map(|operation| operation["operationId"].as_str().unwrap().to_owned()).collect();
    assert_eq!(*api.exercised.borrow(), documented);
}

/// `outline`, `conversations`, `overview` and `replay` test what these give.
fn exercise_the_routes_of_the_page(system: &System, api: &Api) {
    api.submit("list", "listed", json!([{}, {}])).expect(202);
    let task = api.await_status("list", "complete")["results"][0]["task_id"].take();
    let task = format!("tasks/{}", task.as_str().unwrap());
    let of_a_task = [format!("{task}/conversation"), format!("{task}/logs")];
    let of_a_run =
        ["outline", "waits", "items?step=each", "timeline", "decisions", "detail", "conversation", "exchange"];
    for route in of_a_run.into_iter().chain(of_a_task.iter().map(String::as_str)) {
        api.get(&format!("runs/list/{route}")).expect(200);
    }
    assert_has(&api.request("GET", "runs/list/changes").send().unwrap().text().unwrap(), &[r#""type":"done""#]);
    api.exercised.borrow_mut().insert("watchRunChanges".to_owned());

    api.get("activity").expect(200);
    api.submit("held", "keyed", json!({"key": "k"})).expect(202);
    let key = api.get("keys").expect(200)["queues"][0]["id"].take();
    api.get(&format!("keys/{}", key.as_str().unwrap())).expect(200);

    let replayed = system.muster(&["replay", "echo", "--target", "listed", "--yes", "--json"]).expect(0).json();
    let replay = format!("replays/{}", replayed["replay_id"].as_str().unwrap());
    let case = format!("{replay}/cases/{}", replayed["cases"][0]["run_id"].as_str().unwrap());
    for route in ["replays", &replay, &format!("{replay}/cases"), &case] {
        api.get(route).expect(200);
    }
}

#[test]
fn one_key_makes_one_run_on_any_server() {
    let (system, _processes) = desk(&[]);
    let (one, other) = (Api::serve(&system), Api::serve(&system));
    let accepted = one.submit("order 7/a", "echo", json!(1));
    assert_eq!(accepted.headers["location"], "/api/v1/runs/order%207%2Fa");
    assert_eq!(other.submit("order 7/a", "echo", json!(1)).expect(202)["run_id"], "order 7/a");
    assert_eq!(one.await_status("order%207%2Fa", "complete")["output"], 1);
    assert_eq!(other.submit("order 7/a", "echo", json!(1)).expect(202)["output"], 1);
    other.submit("order 7/a", "echo", json!(2)).expect(409);
    assert_eq!(system.ran("echo", "start").len(), 1);

    let unkeyed = || one.post("runs", json!({"target": "echo"})).expect(202)["run_id"].take();
    assert_ne!(unkeyed(), unkeyed());
}

#[test]
fn a_retry_reuses_finished_steps_and_one_key_makes_one_retry() {
    let (system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    let retry = |run: &str, key: &str, body: Value| {
        api.send(api.request("POST", &format!("runs/{run}/retry")).header("idempotency-key", key).json(&body))
    };
    park(&api, "first", "signed", json!(1));
    assert_has(&retry("first", "second", json!({})).expect(409).to_string(), &["has not ended"]);
    api.post("waits/first:0/approve", json!({})).expect(200);
    api.await_status("first", "complete");

    let accepted = retry("first", "second", json!({"from": "send"}));
    assert_eq!(accepted.headers["location"], "/api/v1/runs/second");
    assert_eq!(accepted.expect(202)["run_id"], "second");
    assert_eq!(each(&api.await_status("second", "complete")["results"], "/attempt"), json!([0, 1]));
    assert_eq!(retry("first", "second", json!({"from": "send"})).expect(202)["status"], "complete");
    assert_eq!(system.ran("echo", "start").len(), 3);

    api.submit("other", "echo", json!(1)).expect(202);
    for (answer, status, word) in [
        (retry("first", "first", json!({})), 409, "a key of its own"),
        (retry("first", "other", json!({})), 409, "another Idempotency-Key"),
        (retry("first", "third", json!({"from": "sned"})), 400, "send"),
        (retry("nobody", "third", json!({})), 404, "nobody"),
    ] {
        assert_has(&answer.expect(status).to_string(), &[word]);
    }
}

#[test]
fn runs_are_filtered_and_paged() {
    let (system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    let listed = |query: &str, runs: Value| {
        eventually(&format!("{query} lists {runs}"), || {
            Some(api.get(&format!("runs?{query}")).expect(200)).filter(|page| each(&page["runs"], "/run_id") == runs)
        })
    };
    for run in ["a", "b", "c"] {
        api.submit(run, "echo", json!(run)).expect(202);
        listed("status=complete&limit=1", json!([run]));
    }
    park(&api, "w", "signed", json!(1));
    listed("status=waiting", json!(["w"]));
    let first = listed("target=echo&limit=2", json!(["c", "b"]));
    assert_eq!(listed(&format!("target=echo&limit=2&before={}", first["next"]), json!(["a"]))["next"], Value::Null);
}

#[test]
fn a_wait_takes_one_answer_and_only_one_that_fits() {
    let (system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    park(&api, "s", "signed", json!("draft"));
    api.post("waits/s:0/reject", json!({"reason": " "})).expect(400);
    api.post("waits/s:0/resolve", json!({"action": "accept"})).expect(400);
    let approved = api.post("waits/s:0/approve", json!({"by": "legal"})).expect(200);
    assert_has(&approved["decisions"].to_string(), &["legal approved it"]);
    api.post("waits/s:0/reject", json!({"reason": "second thoughts"})).expect(409);
    assert_eq!(api.await_status("s", "complete")["output"], "draft");

    assert_eq!(park(&api, "n", "news", json!({}))["mismatches"][0]["path"], "$.body");
    let supply = |wait: &str, payload: Value| {
        api.post(&format!("waits/{wait}/resolve"), json!({"action": "supply", "payload": payload}))
    };
    assert_has(&supply("n:0", json!({"body": 1})).expect(400).to_string(), &["$.body"]);
    api.post("waits/n:0/approve", json!({})).expect(400);
    api.post("waits/n:0/resolve", json!({"action": "accept"})).expect(400);
    api.post("waits/n:0/resolve", json!({"action": "retry"})).expect(200);
    api.await_status("n", "waiting");
    supply("n:1", json!({"body": "B"})).expect(200);
    assert_eq!(api.await_status("n", "complete")["output"], json!({"body": "B"}));

    assert_eq!(park(&api, "u", "unsure", json!({"confidence": 0.1}))["cause"], "low_confidence");
    api.post("waits/u:0/resolve", json!({"action": "accept"})).expect(200);
    assert_eq!(api.events("u", "").last().unwrap().1["output"], json!({"confidence": 0.1}));
}

#[test]
fn events_resume_from_any_id_on_any_server_with_none_missed_or_repeated() {
    let (system, _processes) = desk(&[]);
    let (first, second) = (Api::serve(&system), Api::serve(&system));
    let is_logged = |(_, data): &(String, Value)| data["type"] == "result" || data["type"] == "decision";
    first.submit("r", "signed", json!({"fail_until": 2})).expect(202);
    let mut stream = first.events("r", "");
    let mut heard: Vec<(String, Value)> = stream.by_ref().take_while(|(_, data)| data["status"] != "waiting").collect();
    first.process.signal(rustix::process::Signal::TERM);
    heard.extend(stream);

    second.post("waits/r:0/approve", json!({})).expect(200);
    let last = heard.last().unwrap().0.clone();
    heard.extend(second.events("r", &last));
    let (id, report) = heard.pop().unwrap();
    assert_eq!((id.as_str(), &report["status"]), ("done", &json!("complete")));
    heard.retain(is_logged);
    let of_type = |events: &[(String, Value)], name: &str| -> Value {
        let mut data: Vec<Value> = events.iter().map(|(_, data)| data.clone()).collect();
        data.retain_mut(|data| data.as_object_mut().unwrap().shift_remove("type").unwrap() == name);
        json!(data)
    };
    assert_eq!(each(&report["results"], "/attempt"), json!([1, 2, 1, 2]));
    assert_eq!(
        [of_type(&heard, "result"), of_type(&heard, "decision")],
        ["results", "decisions"].map(|key| report[key].clone())
    );

    for (index, (id, _)) in heard.iter().enumerate() {
        let rest: Vec<_> = second.events("r", id).filter(is_logged).collect();
        for name in ["result", "decision"] {
            assert_eq!(of_type(&rest, name), of_type(&heard[index + 1..], name), "after {id}");
        }
    }
    assert_eq!(["done", "junk"].map(|id| second.open_events("r", id).status().as_u16()), [204, 400]);
    first.process.finish().expect(0);
}

#[test]
fn a_bad_request_is_told_why_and_queues_nothing() {
    let (system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    let raw = |media: &str, body: &str| {
        api.send(api.request("POST", "runs").header("content-type", media).body(body.to_owned()))
    };
    for (answer, status, word) in [
        (api.submit("k", "ecko", json!(1)), 400, "echo"),
        (api.submit("k", "publisher", json!({})), 400, "$.body"),
        (api.submit("..", "echo", json!(1)), 400, "Idempotency-Key"),
        (api.submit(&"k".repeat(129), "echo", json!(1)), 400, "128"),
        (api.submit("k", "echo", json!("x".repeat(128 * 1024))), 413, "limits.payload"),
        (api.post("runs", json!({"target": "echo", "inptu": 1})), 400, "inptu"),
        (raw("application/json", "{"), 400, "EOF"),
        (raw("text/plain", r#"{"target": "echo"}"#), 415, "Content-Type"),
        (api.get("runs?limit=0"), 400, "limit"),
        (api.get("runs?status=asleep"), 400, "asleep"),
        (api.get("runs/nobody"), 404, "nobody"),
        (api.get("runs/nobody/events"), 404, "nobody"),
        (api.post("runs/nobody/cancel", json!({})), 404, "nobody"),
        (api.post("waits/nobody/approve", json!({})), 404, "nobody"),
        (api.get("agents/nobody/memories"), 404, "nobody"),
    ] {
        assert_has(&answer.expect(status).to_string(), &[word]);
    }
    assert_eq!(api.get("runs").expect(200)["runs"], json!([]));
}

#[test]
fn other_sites_and_other_hosts_are_refused() {
    let (system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    let submit = |name: &str, value: &str| {
        api.send(api.request("POST", "runs").header(name, value).json(&json!({"target": "echo"})))
    };
    for (name, value) in [
        ("host", "other.example"),
        ("host", "localhost.other.example"),
        ("origin", "http://other.example"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
    ] {
        assert_eq!(submit(name, value).expect(403)["error"]["kind"], "denied", "{name}: {value}");
    }
    assert_eq!(api.get("runs").expect(200)["runs"], json!([]));
    for (name, value) in [("host", "localhost:7700"), ("origin", api.url.as_str()), ("sec-fetch-site", "same-origin")] {
        submit(name, value).expect(202);
    }
    let page = api.bare("GET", "/").header("sec-fetch-site", "cross-site").send().unwrap().error_for_status().unwrap();
    let policy = page.headers()["content-security-policy"].to_str().unwrap();
    assert_has(policy, &["default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"]);
}

#[test]
fn beyond_loopback_it_needs_a_token_and_with_one_every_call_does() {
    let (mut system, _processes) = desk(&[]);
    for options in [["--listen", "0.0.0.0:0"], ["--allow-host", "muster.example"]] {
        assert_has(&system.muster(&["serve", options[0], options[1]]).expect(2).stderr, &["MUSTER_TOKEN"]);
    }
    system.env.push(("MUSTER_TOKEN".into(), "open-sesame".into()));
    let api = Api::start(&system, &["serve", "--listen", "127.0.0.1:0", "--allow-host", "muster.example"]);
    for (path, operations) in api.document["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys() {
            let request = || api.bare(&method.to_uppercase(), &path.replace(['{', '}'], ""));
            assert_eq!(api.send(request()).headers["www-authenticate"], "Bearer");
            api.send(request().bearer_auth("open-sesam")).expect(401);
        }
    }
    api.send(api.request("GET", "runs").header("host", "muster.example")).expect(200);
    api.send(api.request("GET", "runs").header("host", "other.example")).expect(403);
    assert_eq!(["/", "/healthz", "/metrics"].map(|path| api.bare("GET", path).send().unwrap().status()), [200; 3]);
    for (method, path) in [("GET", "/readyz"), ("HEAD", "/healthz"), ("GET", "/page/main.js")] {
        assert_eq!(api.bare(method, path).send().unwrap().status(), 200, "{method} {path}");
    }
    for (method, path, with_token) in [
        ("GET", "/later", 404),
        ("GET", "/api", 404),
        ("GET", "/page/later.js", 404),
        ("GET", "/metrics/later", 404),
        ("POST", "/", 405),
        ("POST", "/healthz", 405),
    ] {
        api.send(api.bare(method, path)).expect(401);
        api.send(api.bare(method, path).bearer_auth("open-sesame")).expect(with_token);
    }
}

#[test]
fn it_says_so_while_the_broker_is_away_and_then_goes_on() {
    let (mut system, _processes) = desk(&[]);
    let api = Api::serve(&system);
    let readiness = || api.bare("GET", "/readyz").send().unwrap().status();
    system.kill_broker();
    eventually("it is not ready", || (readiness() == 503).then_some(()));
    let refused = api.submit("r", "echo", json!(1));
    assert_eq!((refused.status, refused.headers.contains_key("retry-after")), (503, true));
    system.start_broker(&[]);
    eventually("a submit is taken", || (api.submit("r", "echo", json!(1)).status == 202).then_some(()));
    assert_eq!(completed(system.watch("r")), 1);
}

#[test]
fn dev_serves_it_follows_edits_and_keeps_the_token_from_commands() {
    let mut system = System::empty();
    system.env.push(("MUSTER_TOKEN".into(), "open-sesame".into()));
    system.write_manifest("agents.first.exec = [\"cat\"]\n");
    let api = Api::start(&system, &["dev", "--listen", "127.0.0.1:0"]);
    let added = r#"agents.added.exec = ["sh", "-c", "printenv MUSTER_TOKEN || echo 1"]"#;
    system.write("muster.toml", system.read("muster.toml") + added);
    eventually("the new agent is a target", || (api.submit("r", "added", json!(1)).status == 202).then_some(()));
    assert_eq!(completed(system.watch("r")), 1);
    api.process.stop().expect(0);
}
