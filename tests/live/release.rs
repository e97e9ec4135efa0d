//! Conversations that release 26de4f1 began, and that today's programs end; and its replicas under today's leader.
//!
//! That release did not keep a model's turn as it came, so its checkpoints and logs lack what strict servers want back.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::support::model::{Asked, Dialect, Say, ScriptedModel, text};
use crate::support::{Process, System, assert_has, completed, eventually};

/// One of the release's programs, in the project and with its environment.
fn old(system: &System, program: &str) -> Command {
    let folder = std::env::var("OLD_RELEASE").expect("OLD_RELEASE names a folder; `make test-upgrade` sets it");
    let mut command = Command::new(Path::new(&folder).join(program));
    for (name, value) in system.command(program).get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.current_dir(system.path(""));
    command
}

/// The release makes the first turn of an agent and of a team, and is killed while their calls are under way.
fn upgrade_in_mid_conversation(dialect: Dialect, hosted: bool, new_settings: &str) -> ScriptedModel {
    let script = |asked: &Asked, _| {
        let calls = |first, second| Say::Calls(vec![first, second]);
        let clerk = |item| ("clerk", json!({"item": item, "wait_for": "go"}));
        match (asked.tools().contains(&"clerk"), asked.turn()) {
            (false, 0) => calls(("note", json!({"text": "tea"})), ("hold", json!({}))),
            (false, 1) => calls(("note", json!({"text": "jam"})), ("note", json!({"text": "oil"}))),
            (true, 0) => calls(clerk("tea"), clerk("hold")),
            (true, 1) => calls(clerk("jam"), clerk("oil")),
            _ => text(asked.said_by("tool")),
        }
    };
    let server = if hosted { ScriptedModel::hosted(script) } else { ScriptedModel::new(script) };
    let name = dialect.name();
    let manifest = format!(
        "{}mcp.kit.command = ['python3', 'kit.py']
        agents.bot = {{ model = '{name}', tools = ['kit.note', 'kit.hold'] }}
        agents.clerk = {{ binary = 'test-agent', accepts = 'order@1' }}
        teams.desk = {{ mode = 'coordinate', model = '{name}', members = ['clerk'] }}\n",
        server.tables_for(dialect, &[name])
    );
    let files = [("contracts/order/1.0.0.json", r#"{"type": "object"}"#), ("kit.py", include_str!("../mcp/plain.py"))];
    let system = System::with_files(&manifest, &files);
    let leader = Process::spawn("old leader", &mut old(&system, "muster-leader")).ready();
    let bot = Process::spawn("old bot", old(&system, "muster-agent").arg("bot")).ready();
    let _clerk = system.agent("clerk");
    let runs = ["bot", "desk"].map(|target| {
        let queued = Process::spawn("old muster", old(&system, "muster").args(["run", target, "Go", "--detach"]));
        queued.finish().expect(0).stdout.trim().to_owned()
    });
    system.await_starts("clerk", 2);
    eventually("the agent is in its tool", || system.read("calls.log").contains("hold").then_some(()));

    drop((leader, bot));
    system.write_manifest(&(manifest + new_settings));
    system.write("go", "");
    let _processes = system.start(&["bot"]);
    for run in runs {
        assert_has(completed(system.watch(&run)).as_str().unwrap(), &["tea", "hold", "jam", "oil"]);
    }
    let asked = server.asked(name);
    assert_eq!((asked.len(), server.refusals()), (6, Vec::new()));
    for last in asked.iter().filter(|asked| asked.turn() == 2) {
        assert!(last.unchanged[1], "the turn from after the upgrade is lost: {:#}", last.body);
    }
    server
}

#[test]
fn on_anthropic() {
    upgrade_in_mid_conversation(Dialect::Anthropic, true, "");
}

#[test]
fn on_gemini() {
    upgrade_in_mid_conversation(Dialect::Gemini, true, "");
}

#[test]
fn on_openrouter() {
    upgrade_in_mid_conversation(Dialect::OpenRouter, true, "");
}

/// The release could not call tools with a current model of OpenAI's, so this one does not think.
#[test]
fn a_task_that_began_on_chat_completions_ends_there() {
    let server = upgrade_in_mid_conversation(Dialect::Chat, false, "models.chat.api = 'responses'");
    assert!(server.asked("chat").iter().all(|asked| asked.dialect == Dialect::Chat));
}

#[test]
fn a_replica_of_the_release_gets_the_tasks_of_every_priority() {
    let system = System::new("agents.echo.exec = ['cat']");
    let _leader = system.leader();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let connect = muster::Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap());
    let client = runtime.block_on(connect).unwrap();
    let submit = |priority| {
        let request = muster::Request::new("echo", json!({"n": 1})).priority(priority);
        runtime.block_on(client.submit(request)).unwrap().run_id().to_owned()
    };
    let earlier = submit(muster::Priority::High);
    system.await_stalled(&earlier, "no live replica");
    let _echo = Process::spawn("old echo", old(&system, "muster-agent").arg("echo")).ready();
    for run in [earlier, submit(muster::Priority::High), submit(muster::Priority::Low)] {
        assert_eq!(completed(system.watch(&run)), json!({"n": 1}));
    }
}
