//! The projects under `examples/`, as their READMEs use them.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Process, System, assert_has, each, program};

/// A copy of an example, which passes `muster check` with the lock file that it has.
fn example(name: &str) -> System {
    let (system, source) = (System::empty(), Path::new(env!("CARGO_MANIFEST_DIR")).join("examples").join(name));
    let is_ours = |entry: &walkdir::DirEntry| !entry.file_name().to_string_lossy().starts_with(['.', '_']);
    for file in walkdir::WalkDir::new(&source).into_iter().filter_entry(is_ours).flatten() {
        if let Ok(content) = std::fs::read(file.path()) {
            system.write(file.path().strip_prefix(&source).unwrap().to_str().unwrap(), content);
        }
    }
    let lock = system.read("contracts.lock");
    system.muster(&["check"]).expect(0);
    assert_eq!(system.read("contracts.lock"), lock, "run `muster check` in examples/{name}");
    system
}

/// A version manager's `python3` takes far longer to find the interpreter than the scripts take to run.
fn skip_python_shims(system: &System) {
    let found = Command::new("python3").args(["-c", "import sys; print(sys.executable, end='')"]).output().unwrap();
    system.write("muster.toml", system.read("muster.toml").replace("python3", str::from_utf8(&found.stdout).unwrap()));
}

#[test]
fn release_notes_fit_each_store_and_are_signed_off() {
    let system = example("release-notes");
    skip_python_shims(&system);
    let git = |args: &[&str]| {
        let mut git = Command::new("git");
        git.env_clear().env("PATH", std::env::var("PATH").unwrap()).current_dir(system.path(""));
        Process::spawn("git", git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"]).args(args))
            .finish()
            .expect(0);
    };
    git(&["init"]);
    let fixes = (1..=12).map(|number| format!("fix: screen {number} no longer forgets its place after a rotation"));
    for subject in
        ["feat(ui): dark mode (#7)", "feat: offline maps", "chore: tidy"].map(str::to_owned).into_iter().chain(fixes)
    {
        git(&["commit", "--allow-empty", "-m", &subject]);
    }

    let drafts = system.muster(&["run", "notes", "--id", "v2", "--json"]).expect(3).json();
    assert_eq!(each(&drafts["waiting"], "/item"), json!([0, 1]));
    system.muster(&["runs", "approve", "v2", "--item", "0"]).expect(3);
    system.muster(&["runs", "reject", "v2", "--item", "1", "--reason", "leave out \"dark mode\""]).expect(3);
    let notes = system.muster(&["runs", "approve", "v2"]).expect(0).json();

    let [long, short] = ["app_store", "google_play"].map(|store| notes[store].as_str().unwrap());
    assert!(long.starts_with("New: Offline maps\nNew: Dark mode\nFixed: Screen 12") && long.lines().count() == 14);
    assert!(short.starts_with("New: Offline maps\nFixed: Screen 12") && short.ends_with("more."), "{short}");
    assert!(short.chars().count() <= 500 && long.chars().count() > 500);
}

#[test]
fn a_ticket_that_always_fails_stops_no_other() {
    let system = example("tickets");
    skip_python_shims(&system);
    let tickets = Process::spawn("generate", Command::new("python3").arg(system.path("generate.py")).arg("20"));
    system.write("tickets.jsonl", tickets.finish().expect(0).stdout + r#"{"id": "last", "body": "Urgent: refund!"}"#);

    let ended = system.muster(&["batch", "triage", "tickets.jsonl"]).expect(1);
    assert_has(&ended.stderr, &["line 17: failed", "T-17 has no words", "20 complete, 1 failed"]);
    let rows = ended.json_lines();
    for line in (1..=20).filter(|line| *line != 17) {
        assert_eq!(rows[line - 1]["output"]["id"], format!("T-{line}"));
    }
    assert_eq!(rows[20]["output"], json!({"id": "last", "queue": "finance", "priority": 2}));
    assert!(rows.as_array().unwrap().iter().any(|row| row["caveats"] != json!([])));
    let usage = system.muster(&["contracts", "usage", "--json"]).json();
    assert_eq!(usage["contracts"][2]["sent"]["operator"]["count"], 21);
}

#[test]
fn a_rust_agent_exports_its_contracts_and_migrates_in_code() {
    let mut system = example("greeter");
    for (side, file) in [("accepts", "person/2.0.0"), ("produces", "greeting/1.0.0")] {
        let exported = Process::spawn("greeter", system.command("greeter").args(["--contract", side])).finish();
        assert_eq!(exported.json(), system.read(&format!("contracts/{file}.json")).parse::<Value>().unwrap());
    }
    let examples = program("greeter").parent().unwrap().display().to_string();
    system.env.push(("PATH".into(), format!("{examples}:{}", std::env::var("PATH").unwrap())));
    let report = system.run("greeter", json!({"name": "Ada Lovelace"}));
    assert_eq!(report["output"]["text"], "Good day, Ada of the Lovelace family.");
    assert_eq!(report["results"][0]["metadata"]["received"]["migrations"], json!(["person/1-to-2"]));
    let blank = system.run("greeter", json!({"name": " "}));
    assert_has(&blank["waiting"][0]["reason"].to_string(), &["the name is blank"]);
}

#[test]
fn a_rust_agent_refuses_to_start_when_its_types_disagree_with_the_files() {
    for (file, field) in [("person/2.0.0", "family"), ("greeting/1.0.0", "text")] {
        let (system, file) = (example("greeter"), format!("contracts/{file}.json"));
        system.write(&file, system.read(&file).replace(field, "renamed"));
        let refused = system.spawn_agent("greeter").finish().expect(1);
        assert_has(&refused.stderr, &["disagrees with", &format!("$.{field}")]);
    }
}

/// The template's program is built as the example `summarize`. `make test-template` builds it as a user does.
#[test]
fn the_rust_template_names_this_library_and_fits_its_contracts() {
    let system = System::empty();
    assert_has(&system.muster(&["init", "--template", "rust"]).expect(0).stdout, &["cargo build"]);
    let package: toml::Value = toml::from_str(&system.read("Cargo.toml")).unwrap();
    assert_eq!(package["dependencies"]["muster-agents"]["path"].as_str(), Some(env!("CARGO_MANIFEST_DIR")));

    std::fs::create_dir_all(system.path("target/debug")).unwrap();
    std::os::unix::fs::symlink(program("summarize"), system.path("target/debug/summarize")).unwrap();
    let ended = system.muster(&["run", "summarize", "--input", r#"{"body": "Bees dance. They fly."}"#]).expect(0);
    assert_eq!(ended.json(), json!({"text": "Bees dance."}));
}

#[test]
fn a_template_ignores_its_build_and_its_secrets_unless_there_is_a_gitignore() {
    let system = System::empty();
    system.write("mine/.gitignore", "*.log\n");
    for (folder, ignored) in [("new", "/target\n.env\n"), ("mine", "*.log\n")] {
        system.muster(&["init", folder, "--template", "rust"]).expect(0);
        assert_eq!(system.read(&format!("{folder}/.gitignore")), ignored);
    }
    system.muster(&["init", "scripts", "--template", "exec"]).expect(0);
    assert!(system.read("scripts/.gitignore").starts_with(".env\n"));
}
