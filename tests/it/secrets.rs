//! Which processes get the variables in `secrets`, when all are started from one environment.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::model::{ScriptedModel, text};
use crate::support::{Process, System, completed, eventually, program};

/// Each program notes what it sees in a file of the name that it is given, and becomes the rest of its arguments.
const SPY: &str = "#!/bin/sh
echo \"$OF_A,$OF_KIT,$OF_NOBODY,$RENAMED\" > $1.tmp; mv $1.tmp $1.seen; shift; exec \"$@\"";

const MANIFEST: &str = r#"
agents.a = { exec = ["./spy", "a", "cat"], secrets = ["OF_A"] }
agents.twin = { exec = ["./spy", "twin", "cat"], secrets = ["OF_A"] }
agents.reader = { exec = ["./spy", "reader", "cat"], env = { RENAMED = "${OF_A}" } }
agents.command.exec = ["./spy", "command", "cat"]
agents.worker.worker = ["./spy", "worker", "python3", "obedient.py"]
agents.program = { binary = "./program", env = { AGENT = "program" } }
agents.bot = { model = "m", tools = ["kit.*"] }
mcp.kit = { command = ["./spy", "kit", "python3", "kit.py"], secrets = ["OF_KIT"] }
notify.command = ["./spy", "notify", "cat"]
workflows.all.steps = [
    { id = "a", agent = "a" },
    { id = "twin", agent = "twin" },
    { id = "reader", agent = "reader" },
    { id = "command", agent = "command" },
    { id = "worker", agent = "worker" },
    { id = "program", agent = "program" },
    { id = "bot", agent = "bot", approve = "after" },
]
"#;

fn project(model: &ScriptedModel) -> System {
    let mut system = System::empty();
    let own_program = format!("#!/bin/sh\nexec ./spy program {:?}", program("test-agent"));
    for (file, script) in [("spy", SPY), ("program", &own_program)] {
        system.write(file, script);
        std::fs::set_permissions(system.path(file), std::fs::Permissions::from_mode(0o755)).unwrap();
    }
    system.write("obedient.py", include_str!("../agent/obedient.py"));
    system.write("kit.py", include_str!("../mcp/plain.py"));
    system.write_manifest(&(model.tables(&["m"]) + MANIFEST));
    let sdk = concat!(env!("CARGO_MANIFEST_DIR"), "/sdk/python");
    let variables = [("OF_A", "a"), ("OF_KIT", "kit"), ("OF_NOBODY", "open"), ("PYTHONPATH", sdk)];
    system.env.extend(variables.map(|(name, value)| (name.to_owned(), value.to_owned())));
    system
}

fn assert_each_sees_only_its_own(system: &System) {
    assert_eq!(system.run("all", json!({}))["status"], "waiting");
    for (spy, seen) in [
        ("a", "a,,open,"),
        ("twin", "a,,open,"),
        ("reader", "a,,open,a"),
        ("command", ",,open,"),
        ("worker", ",,open,"),
        ("program", ",,open,"),
        ("kit", ",kit,open,"),
        ("notify", ",,open,"),
    ] {
        let file = format!("{spy}.seen");
        eventually(&format!("{spy} has run"), || system.path(&file).exists().then_some(()));
        assert_eq!(system.read(&file).trim(), seen, "{spy}");
    }
}

#[test]
fn under_dev() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let system = project(&model);
    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    dev.await_log("the replica is ready");
    assert_each_sees_only_its_own(&system);
    dev.stop().expect(0);
}

#[test]
fn under_dev_when_they_come_from_the_env_file() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let mut system = project(&model);
    system.env.retain(|(name, _)| !name.starts_with("OF_"));
    system.write(".env", "OF_A=a\nOF_KIT=kit\nOF_NOBODY=open\n");
    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    dev.await_log("the replica is ready");
    assert_each_sees_only_its_own(&system);
    dev.stop().expect(0);
}

#[test]
fn under_dev_when_a_variable_of_the_agent_is_not_set() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let system = project(&model);
    system.write("muster.toml", system.read("muster.toml").replace("AGENT = \"program\"", "AGENT = \"${NOT_SET}\""));
    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    eventually("the program has run", || system.path("program.seen").exists().then_some(()));
    assert_eq!(system.read("program.seen").trim(), ",,open,");
    dev.stop().expect(0);
}

#[test]
fn under_a_command_that_starts_its_own_system() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let system = project(&model);
    for (agent, seen) in [("a", "a,,open,"), ("program", ",,open,")] {
        completed(system.run(agent, json!({})));
        assert_eq!(system.read(&format!("{agent}.seen")).trim(), seen);
    }
}

#[test]
fn in_replicas_that_are_started_by_hand() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let mut system = project(&model);
    system.start_broker(&[]);
    let _hosts = system.start(&["a", "twin", "reader", "command", "worker", "bot"]);
    let _program = Process::spawn("program", system.command("muster").args(["start", "program"])).ready();
    assert_each_sees_only_its_own(&system);
}
