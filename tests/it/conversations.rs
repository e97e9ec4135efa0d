//! The routes that show conversations. What they show is held against what the model's server has received.

use muster::File;
use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::model::{Asked, Dialect, Say, ScriptedModel, call, text};
use crate::support::peer::{Identity, Peer};
use crate::support::{Process, System, assert_has, completed, each, eventually};

const AMOUNT: &str = r#"{"type": "object", "required": ["amount"], "properties": {"amount": {"type": "integer"}}}"#;
const SECRET: &str = "hunter2-hunter2";

struct Shop {
    api: Api,
    processes: Vec<Process>,
    system: System,
}

fn manifest(server: &ScriptedModel, more: &str) -> String {
    format!(
        "{}models.m.input_price = 3
        models.m.output_price = 15
        mcp.shop.command = ['python3', 'shop.py']
        agents.echo = {{ binary = 'test-agent', description = 'Says it back' }}
        workflows.twice.steps = [{{ id = 'a', agent = 'echo' }}, {{ id = 'b', agent = 'echo' }}]
        agents.bot.model = 'm'
        {more}",
        server.tables(&["m"])
    )
}

fn shop(server: &ScriptedModel, more: &str, agents: &[&str]) -> Shop {
    let files = [("contracts/amount/1.0.0.json", AMOUNT), ("shop.py", include_str!("models/shop.py"))];
    let mut system = System::with_files(&manifest(server, more), &files);
    system.env.push(("PASSPHRASE".into(), SECRET.into()));
    let processes = system.start(agents);
    Shop { api: Api::serve(&system), processes, system }
}

impl Shop {
    #[track_caller]
    fn get(&self, route: &str) -> Value {
        self.api.get(route).expect(200)
    }

    #[track_caller]
    fn submit(&self, run: &str, target: &str, input: Value) {
        let body = json!({"target": target, "input": input, "session_id": "s"});
        self.api.send(self.api.request("POST", "runs").header("idempotency-key", run).json(&body)).expect(202);
    }

    #[track_caller]
    fn run(&self, run: &str, target: &str, input: Value) -> Value {
        self.submit(run, target, input);
        completed(self.system.watch(run))
    }

    /// The route of the conversation of a run's first task, which may still be at work.
    #[track_caller]
    fn first_task(&self, run: &str) -> String {
        let task = eventually("the run has a task", || {
            let exchange = self.get(&format!("runs/{run}/exchange"));
            let report = self.get(&format!("runs/{run}"));
            let task = exchange["conversations"][0]["task_id"].as_str().or(report["results"][0]["task_id"].as_str());
            task.map(str::to_owned)
        });
        format!("runs/{run}/tasks/{task}/conversation")
    }

    #[track_caller]
    fn await_waits(&self, run: &str, count: usize) -> Vec<Value> {
        eventually("the run waits", || {
            let exchange = self.get(&format!("runs/{run}/exchange"));
            exchange["waiting"]
                .as_array()
                .filter(|waits| waits.len() == count && exchange["status"] == "waiting")
                .cloned()
        })
    }

    #[track_caller]
    fn settle(&self, wait: &Value, verb: &str, body: Value) {
        self.api.post(&format!("waits/{}/{verb}", wait.as_str().unwrap()), body).expect(200);
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Asserts that the turns, up to the answer in the last of them, have the very messages and tools of that request.
#[track_caller]
fn assert_shows(turns: &[Value], last: &Asked) {
    let setup = &turns[0]["setup"];
    let mut shown = Vec::new();
    let mut add = |role: &str, text: &Value, calls: &Value| {
        shown.push(json!([role, text, each(calls, "/name"), each(calls, "/arguments")]));
        for call in list(calls) {
            // Chat Completions has no field that marks an error.
            let mark = if call["status"] == "failed" { "Error: " } else { "" };
            shown.push(json!(["tool", format!("{mark}{}", call["result"]["text"].as_str().unwrap()), [], []]));
        }
    };
    for past in list(&setup["history"]) {
        add(past["role"].as_str().unwrap(), &past["content"]["text"], &past["calls"]);
    }
    add("user", &setup["request"]["text"], &json!([]));
    for (number, turn) in turns.iter().enumerate() {
        list(&turn["told"]).iter().for_each(|told| add("user", told, &json!([])));
        if number + 1 < turns.len() {
            add("assistant", &turn["text"], &turn["calls"]);
        }
    }
    let as_received = |message: &Value| {
        let calls = json!(list(&message["tool_calls"]));
        let arguments = list(&calls).iter().map(|call| call["function"]["arguments"].as_str().unwrap());
        let arguments: Value = arguments.map(|text| serde_json::from_str::<Value>(text).unwrap()).collect();
        let text = message["content"].as_str().or(message["content"][0]["text"].as_str()).unwrap_or_default();
        let text = text.split("\n\nThe file ").next();
        json!([message["role"], text, each(&calls, "/function/name"), arguments])
    };
    let received = last.messages().iter().filter(|message| message["role"] != "system").map(as_received);
    assert_eq!(shown, received.collect::<Vec<_>>());
    let tools = json!(list(&last.body["tools"]));
    assert_eq!(each(&setup["tools"], "/name"), each(&tools, "/function/name"));
    for (shown, sent) in list(&setup["tools"]).iter().zip(list(&tools)) {
        assert_eq!(shown["description"], sent["function"]["description"].as_str().unwrap_or_default());
    }
}

/// Like [`assert_shows`], for a last turn that repairs an answer. Its request has the earlier calls as plain text, so
/// that the server can enforce the schema.
#[track_caller]
fn assert_shows_with_repair(conversation: &Value, asked: &[Asked]) {
    let (repair, turns) = list(&conversation["turns"]).split_last().unwrap();
    let [.., before, last] = asked else { panic!("the model was not asked twice") };
    assert_shows(turns, before);
    assert_eq!(repair["told"], json!([last.messages().last().unwrap()["content"]]));
}

#[test]
fn a_model_agent_shows_what_it_was_sent_with_each_call_and_its_approval() {
    let amount = |amount: u64| json!({"amount": amount});
    let server = ScriptedModel::new(move |asked, _| match asked.turn() {
        0 => Say::Calls(vec![
            ("pay", amount(1)),
            ("pay", amount(2)),
            ("ask", json!({"question": "Which?"})),
            ("nothing", json!({})),
        ]),
        1 => Say::Calls(vec![("pay", amount(3)), ("twice", json!({"task": "hi"}))]),
        2 => text("not JSON"),
        _ => text(amount(9)),
    });
    let more = "agents.bot.instructions = 'Say ${PASSPHRASE} ${TONE:-kindly}.'
        agents.bot.tools = ['shop.*', 'ask']
        agents.bot.calls = ['twice']
        agents.bot.produces = 'amount@1'
        agents.bot.approve = { 'shop.pay' = true }";
    let shop = shop(&server, more, &["bot", "echo"]);
    let picture = File::new("a.png", "image/png", [b"\x89PNG".as_slice(), &[7; 30_000]].concat());
    shop.submit("r", "bot", json!({"long": "x".repeat(40_000), "picture": picture}));
    shop.await_waits("r", 3);
    let route = shop.first_task("r");
    let open = shop.get(&route);
    let calls = &open["turns"][0]["calls"];
    assert_eq!(
        (&open["is_open"], each(calls, "/status")),
        (&json!(true), json!(["waiting", "waiting", "waiting", "failed"]))
    );
    assert_eq!(each(calls, "/kind"), json!(["mcp", "mcp", "question", "refused"]));
    shop.settle(&calls[0]["approval"]["wait_id"], "approve", json!({"input": amount(10), "by": "ada"}));
    shop.settle(&calls[1]["approval"]["wait_id"], "reject", json!({"reason": "no", "by": "bob"}));
    shop.settle(&shop.await_waits("r", 1)[0]["id"], "answer", json!({"input": "That one"}));
    shop.settle(&shop.await_waits("r", 1)[0]["id"], "approve", json!({}));
    let report = shop.system.watch("r");

    let whole = shop.get(&route);
    let last = server.asked("m").pop().unwrap();
    assert_shows_with_repair(&whole, &server.asked("m"));
    let turns = &whole["turns"];
    let setup = &turns[0]["setup"];
    assert_eq!(
        (&setup["system"], &setup["request"]["files"]),
        (&json!("Say ${PASSPHRASE} kindly."), &json!([picture]))
    );
    assert!(last.said_by("system").starts_with(&format!("Say {SECRET} kindly.")));
    assert_has(setup["schema"].as_str().unwrap(), &["amount"]);
    assert!(list(turns)[1..].iter().all(|turn| turn["setup"].is_null()));
    let edit = &turns[0]["calls"][0]["approval"];
    assert_eq!(json!([edit["status"], edit["by"], edit["arguments"]]), json!(["edited", "ada", amount(10)]));
    assert_eq!(turns[0]["calls"][1]["approval"]["status"], "rejected");
    assert_eq!(
        (each(turns, "/model"), each(turns, "/usage/input_tokens")),
        (json!(["m", "m", "m", "m"]), json!([100, 100, 100, 100]))
    );
    assert_eq!((&whole["usage"], &whole["is_open"]), (&report["usage"], &json!(false)));
    let nested = shop.get(&format!("runs/{}", turns[1]["calls"][1]["nested_run_id"].as_str().unwrap()));
    assert_eq!(nested["target"], "twice");

    // A page that begins later still finds the approval of the third `pay`.
    let second = shop.get(&format!("{route}?from=1&limit=1"));
    assert_eq!((&second["turns"], &second["next"]), (&json!([turns[1]]), &json!(2)));
    assert_eq!(second["turns"][0]["calls"][0]["approval"]["status"], "approved");

    let exchange = shop.get("runs/r/exchange");
    assert_eq!((&exchange["input"], &exchange["output"]), (&report["input"], &amount(9)));
    let mut rulings: Vec<_> = list(&exchange["settled"]).iter().map(|wait| wait["ruling"].as_str().unwrap()).collect();
    rulings.sort_unstable();
    assert_eq!(rulings, ["answer", "approve", "approve", "reject"]);

    shop.api.get("runs/r/tasks/none/conversation").expect(404);
    shop.api.get("runs/none/exchange").expect(404);
    shop.api.get(&format!("{route}?limit=0")).expect(400);
    assert_eq!(shop.get(&format!("{route}?from={}", u64::MAX))["turns"], json!([]));

    let peer = Peer::new(&shop.system);
    assert_eq!(peer.subjects_with(SECRET), [""; 0]);
    remove_records(&peer, &Identity::of(&shop.system, "bot"));
    let old = shop.get(&route);
    assert_eq!((&old["request"], each(&old["turns"], "/setup")), (&setup["request"], json!([null, null, null, null])));
    assert_eq!(each(&old["turns"], "/calls"), each(turns, "/calls"));
    assert_eq!(shop.get(&format!("{route}?from=1"))["turns"][0]["calls"], turns[1]["calls"]);
}

/// Leaves the checkpoints as a release that kept no records has stored them.
fn remove_records(peer: &Peer, agent: &Identity) {
    for stored in peer.stored("note.>") {
        let mut content = stored.content();
        if content["record"].as_object_mut().and_then(|checkpoint| checkpoint.shift_remove("record")).is_some() {
            peer.delete(&stored);
            peer.put(&stored.subject, agent.seal("record", &stored.subject, &content));
        }
    }
}

#[test]
fn the_history_and_the_prompt_are_those_of_the_time_and_a_deploy_in_between_shows() {
    let server = ScriptedModel::new(|asked, _| {
        let last = asked.messages().last().unwrap();
        match last["content"].as_str().unwrap() {
            _ if last["role"] == "tool" => text("x".repeat(3000)),
            "Ask me" => call("ask", json!({"question": "Well?"})),
            _ => call("look", json!({"amount": 1})),
        }
    });
    let with = |instructions: &str| {
        format!(
            "agents.bot.history = 2
            agents.bot.tools = ['shop.look', 'ask']
            agents.bot.instructions = '{instructions}'"
        )
    };
    let mut shop = shop(&server, &with("Old."), &["bot"]);
    for run in ["one", "two", "three", "four"] {
        shop.run(run, "bot", json!(run));
    }
    let last_of_four = server.asked("m").pop().unwrap();
    shop.submit("five", "bot", json!("Ask me"));
    let wait = shop.await_waits("five", 1).remove(0);
    shop.processes.clear();
    shop.system.write_manifest(&manifest(&server, &with("New.")));
    shop.processes = shop.system.start(&["bot"]);
    shop.settle(&wait["id"], "answer", json!({"input": "Fine"}));
    shop.system.watch("five");

    let four = shop.get(&format!("{}?history=true", shop.first_task("four")));
    assert_shows(list(&four["turns"]), &last_of_four);
    let setup = &four["turns"][0]["setup"];
    assert_eq!(
        json!([setup["system"], setup["history_turns"], setup["history"][0]["content"]["text"]]),
        json!(["Old.", 2, "two"])
    );
    assert_eq!(each(&shop.get(&shop.first_task("five"))["turns"], "/setup/system"), json!(["Old.", "New."]));
}

#[test]
fn a_task_without_an_answer_shows_its_request_and_its_streamed_text_or_its_error() {
    let server = ScriptedModel::new(|asked, _| match asked.said_by("user").as_str() {
        "Stall" => Say::Stall,
        "Refuse" => Say::Raw(400, "", json!({"error": {"message": "no such model"}}).to_string()),
        _ if asked.turn() == 1 => text("Sorry"),
        _ => {
            let call = json!({"index": 0, "id": "c", "function": {"name": "look", "arguments": "{amount: 1"}});
            let event =
                json!({"choices": [{"delta": {"content": "é🤔", "tool_calls": [call]}, "finish_reason": "stop"}]});
            Say::Raw(200, "content-type: text/event-stream\r\n", format!("data: {event}\n\ndata: [DONE]\n\n"))
        }
    });
    let shop = shop(&server, "agents.bot.tools = ['shop.look']", &["bot"]);
    shop.submit("stalls", "bot", json!("Stall"));
    let route = format!("{}?text=true", shop.first_task("stalls"));
    let open =
        eventually("its text is there", || Some(shop.get(&route)).filter(|open| open["streamed_text"] == "Well"));
    assert_eq!(
        json!([open["kind"], open["request"]["text"], open["turns"], open["is_open"]]),
        json!(["model", "Stall", [], true])
    );

    shop.submit("fails", "bot", json!("Refuse"));
    shop.api.await_status("fails", "failed");
    let failed = shop.get(&shop.first_task("fails"));
    assert_eq!((&failed["request"]["text"], &failed["is_open"]), (&json!("Refuse"), &json!(false)));
    assert_has(failed["error"].as_str().unwrap(), &["no such model"]);
    assert_has(shop.get("runs/fails/exchange")["error"].as_str().unwrap(), &["no such model"]);

    shop.run("garbles", "bot", json!("Garble"));
    let turn = shop.get(&shop.first_task("garbles"))["turns"][0].take();
    assert_eq!((&turn["streamed"], &turn["calls"][0]["arguments"]), (&json!(2), &Value::Null));
    assert_has(turn["calls"][0]["arguments_error"].as_str().unwrap(), &["not JSON", "{amount: 1"]);
}

#[test]
fn a_team_shows_its_turns_with_the_steps_that_they_became() {
    let server = ScriptedModel::new(|asked, number| match number {
        0 => text(json!({"amount": 1})),
        1 => {
            Say::Calls(vec![("echo", json!({"task": "one"})), ("nobody", json!({})), ("twice", json!({"task": "two"}))])
        }
        _ if asked.may_call() => text("not JSON"),
        _ => text(json!({"amount": 2})),
    });
    let more = "[teams.desk]
        model = 'm'
        mode = 'coordinate'
        members = ['echo', 'twice']
        instructions = 'Say ${PASSPHRASE}.'
        produces = 'amount@1'
        num_history_runs = 1
        add_history_to_messages = true
        approve = { echo = true }";
    let shop = shop(&server, more, &["echo"]);
    shop.run("first", "desk", json!("Hello"));
    shop.submit("r", "desk", json!("Again"));
    let wait = shop.await_waits("r", 1).remove(0);
    let held = shop.get("runs/r/conversation")["turns"][0]["calls"][0].take();
    assert_eq!(
        json!([held["status"], held["approval"]["wait_id"], held["result"]]),
        json!(["waiting", wait["id"], null])
    );
    shop.settle(&wait["id"], "approve", json!({"input": "edited"}));
    shop.system.watch("r");

    let whole = shop.get("runs/r/conversation?history=true");
    let last = server.asked("m").pop().unwrap();
    assert_shows_with_repair(&whole, &server.asked("m"));
    let turns = &whole["turns"];
    let system = turns[0]["setup"]["system"].as_str().unwrap();
    assert!(
        system.ends_with("Say ${PASSPHRASE}.")
            && last.said_by("system").starts_with(&system.replace("${PASSPHRASE}", SECRET))
    );
    assert_eq!(each(turns, "/step"), json!(["leader.1", "leader.2", "leader.3"]));
    assert_eq!((each(turns, "/model"), &turns[1]["setup"]), (json!(["m", "m", "m"]), &Value::Null));
    assert_eq!(each(&turns[0]["calls"], "/step"), json!(["echo.1", null, "twice.1"]));
    assert_eq!(turns[0]["calls"][0]["approval"]["arguments"], "edited");
    assert!(turns[0]["calls"][2]["nested_run_id"].is_string());
    let rest = shop.get("runs/r/conversation?from=1&limit=1");
    assert_eq!((&rest["turns"], &rest["next"]), (&json!([turns[1]]), &json!(2)));
    assert_eq!(
        shop.get("runs/r/exchange")["conversations"],
        json!([{"run_id": "r", "task_id": null, "agent": "desk"}])
    );
}

#[test]
fn reasoning_is_shown_as_text_in_every_dialect_that_has_any_and_nothing_signed_is() {
    let server = ScriptedModel::hosted(|_, _| text("Done"));
    let dialects = [Dialect::Responses, Dialect::Anthropic, Dialect::OpenRouter];
    let lines = |dialect: Dialect| {
        format!(
            "{}agents.{name}.model = '{name}'\n",
            server.tables_for(dialect, &[dialect.name()]),
            name = dialect.name()
        )
    };
    let shop = shop(&server, &dialects.map(lines).concat(), &dialects.map(Dialect::name));
    for (number, name) in dialects.map(Dialect::name).into_iter().enumerate() {
        shop.run(name, name, json!("Think"));
        let conversation = shop.get(&shop.first_task(name));
        assert_eq!(conversation["turns"][0]["reasoning"], format!("Private thought {number}.0: \"naïve\" 🤔"));
        assert!(!conversation.to_string().contains("sig"), "{conversation}");
    }
}

#[test]
fn a_rust_handler_shows_its_questions_to_its_model_its_operations_and_its_own_logs() {
    let server = ScriptedModel::new(|_, number| text(format!("Answer {number}")));
    let more = "agents.code = { binary = 'test-agent', model = 'm', calls = ['echo'], config.word = '${PASSPHRASE}' }
        agents.loud.exec = ['sh', '-c', 'cat >&2; echo 1']
        workflows.both.steps = [{ id = 'each', agent = 'loud', for_each = '{{ input }}' }]";
    let shop = shop(&server, more, &["code", "echo", "loud"]);
    let script = json!([
        {"model": "First?"},
        {"once": "other", "do": [{"emit": " and "}]},
        {"call": "say", "target": "echo", "input": "hi"},
        {"model": format!("Is it {SECRET}?")},
    ]);
    shop.run("r", "code", json!({"script": script}));
    let route = shop.first_task("r");
    let whole = shop.get(&format!("{route}?text=true"));
    assert_eq!(each(&whole["turns"], "/setup/system"), json!(["First?", "Is it [redacted]?"]));
    assert_eq!(each(&whole["turns"], "/text"), json!(["Answer 0", "Answer 1"]));
    assert_eq!((&whole["kind"], &whole["streamed_text"]), (&json!("handler"), &json!("Answer 0 and Answer 1")));
    assert_eq!(each(&whole["turns"], "/streamed_as"), json!([null, null]));
    let operation = &whole["operations"][0];
    assert_eq!(
        json!([operation["name"], operation["step"], operation["result"]["text"]]),
        json!(["echo", "say", "hi"])
    );
    let next = shop.get(&format!("{route}?limit=1"))["next"].take();
    assert_eq!(shop.get(&format!("{route}?from={next}"))["turns"], json!([whole["turns"][1]]));

    shop.run("items", "both", json!(["one", "two"]));
    for result in list(&shop.get("runs/items")["results"]) {
        let logs = shop.get(&format!("runs/items/tasks/{}/logs", result["task_id"].as_str().unwrap()));
        assert_eq!(each(&logs["logs"], "/item"), json!([result["item"]]));
    }
    shop.api.get("runs/items/tasks/none/logs").expect(404);
}
