//! Agents and clients whose manifest was written for a later release.

use muster::{Client, Request, RunStatus};
use serde_json::json;

use crate::support::{Process, System, assert_has, completed, eventually};

const TODAY: &str = r#"
agents.cat = { exec = ["cat"], talks_to = ["eve"] }
agents.adam = { binary = "test-talker", talks_to = ["eve"] }
agents.eve = { binary = "test-talker", may_start = ["eve"], talks_to = ["adam"] }
agents.idle.exec = ["cat"]
workflows.flow.accepts = "article@1"
workflows.flow.steps = [{ id = "first", agent = "cat" }, { id = "second", agent = "cat" }]
"#;
const LATER: &str = r#"
limits.later = 1
leader.later = 1
notify.later = 1
schedules.nightly.cron = "0 0 * * *"
agents.idle.later = 1
workflows.flow.key = "{{ input.body }}"
workflows.coded.code = "flow.py"
teams.desk = { mode = "later", members = ["cat"] }
"#;

/// The leader and the commands read `muster.toml`, as if they understood all of `later.toml`.
fn project() -> (System, Process) {
    let article = r#"{"type": "object", "required": ["body"]}"#;
    let system = System::with_files(TODAY, &[("contracts/article/1.0.0.json", article)]);
    system.write("later.toml", system.read("muster.toml") + LATER);
    let leader = system.leader();
    (system, leader)
}

fn spawn(system: &System, program: &str, args: &[&str], agent: &str) -> Process {
    let mut command = system.command(program);
    Process::spawn(program, command.args(args).env("AGENT", agent).env("MUSTER_MANIFEST", "later.toml"))
}

#[test]
fn agents_work_talk_and_start_runs() {
    let (system, _leader) = project();
    let agents = [
        spawn(&system, "muster-agent", &["cat"], ""),
        spawn(&system, "test-talker", &[], "adam"),
        spawn(&system, "test-talker", &[], "eve"),
    ]
    .map(Process::ready);
    agents.iter().for_each(|agent| assert_has(&agent.log(), &["warning: `limits.later` is ignored"]));
    assert_eq!(completed(system.run("cat", json!("hello"))), "hello");

    let say = json!([{"to": "eve", "content": "start"}, {"to": "cat", "content": "psst"}]);
    assert_has(&completed(system.run("adam", json!({"say": say})))["said"][1].to_string(), &["may not talk to `cat`"]);
    eventually("the run that eve has started tells adam", || {
        system.ran("adam", "start").iter().any(|message| message["content"] == "from a run").then_some(())
    });
}

#[test]
fn a_client_runs_and_retries_a_workflow_that_it_cannot_read_and_still_checks_its_contract() {
    let (system, _leader) = project();
    let _cat = system.agent("cat");
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let client = Client::connect_to(system.path("later.toml"), system.url.as_ref().unwrap()).await.unwrap();
        let report = client.run(Request::new("flow", json!({"body": "text"}))).await.unwrap();
        assert_eq!((report.status, report.output), (RunStatus::Complete, json!({"body": "text"})));
        let again = client.retry(&report.run_id, Some("second")).await.unwrap().finish().await.unwrap();
        assert_eq!(again.status, RunStatus::Complete);

        let refused = client.run(Request::new("flow", json!({}))).await.unwrap_err();
        assert_has(refused.message(), &["body"]);
        for target in ["coded", "desk"] {
            client.submit(Request::new(target, "anything")).await.map(drop).unwrap();
        }
    });
}

#[test]
fn the_leader_the_commands_and_an_agent_with_a_later_key_of_its_own_refuse() {
    let (system, _leader) = project();
    for (program, args) in
        [("muster-leader", &[][..]), ("muster", &["check"]), ("muster", &["run", "cat"]), ("muster-agent", &["idle"])]
    {
        assert_has(&spawn(&system, program, args, "").finish().expect(2).stderr, &["unknown key `later`"]);
    }
}
