//! What `muster deploy` writes.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::yaml;
use crate::support::{NATS_SERVER, System, assert_has};

const TARGETS: [&str; 3] = ["compose", "k8s", "nats"];

/// The texts below a folder, but for those that its `.gitignore` keeps from being committed.
fn committed(folder: &Path) -> BTreeMap<String, String> {
    let ignored = std::fs::read_to_string(folder.join(".gitignore")).unwrap();
    let is_kept = |entry: &walkdir::DirEntry| ignored.lines().all(|line| entry.file_name() != line.trim_matches('/'));
    let entries = walkdir::WalkDir::new(folder).into_iter().filter_entry(is_kept).map(Result::unwrap);
    let files = entries.map(walkdir::DirEntry::into_path).filter(|path| path.is_file());
    files
        .map(|path| (path.strip_prefix(folder).unwrap().display().to_string(), std::fs::read_to_string(&path).unwrap()))
        .collect()
}

fn deployed(manifest: &str) -> System {
    let system = System::empty();
    system.write_manifest(manifest);
    TARGETS.iter().for_each(|target| drop(system.muster(&["deploy", target]).expect(0)));
    system
}

#[test]
fn the_deploy_folder_is_the_output_for_the_brief_pipeline() {
    let (system, source) = (System::empty(), Path::new(env!("CARGO_MANIFEST_DIR")));
    system.muster(&["init", "brief", "--template", "brief"]).expect(0);
    std::fs::copy(source.join("examples/brief/muster.toml"), system.path("brief/muster.toml")).unwrap();
    system.muster(&["--manifest", "brief/muster.toml", "keys", "init"]).expect(0);
    for target in TARGETS {
        system.muster(&["--manifest", "brief/muster.toml", "deploy", target]).expect(0);
        let [ours, fresh] = [source, &system.path("brief")].map(|root| committed(&root.join("deploy").join(target)));
        assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(fresh.keys()), "run `make deploy-files`");
        for (file, text) in fresh {
            assert_eq!(ours[&file], text, "deploy/{target}/{file} is out of date; run `make deploy-files`");
        }
    }
}

const VARIED: &str = r#"
models.lead = { provider = "openai", model = "m", api_key_env = "X_LEAD_KEY" }
models.member = { provider = "openai", model = "${X_MODEL:-m}", api_key_env = "X_MEMBER_KEY" }
mcp.tracker = { url = "http://127.0.0.1:1/mcp", headers = { Authorization = "Bearer ${X_TRACKER}" } }
agents.chat = { model = "member", tools = ["tracker.*"] }
agents.pay = { exec = ["pay", "${X_ACCOUNT}"], secrets = ["X_BANK"], env = { A = "${X_REGION:-eu}" } }
agents.plain.exec = ["cat"]
teams.desk = { model = "lead", mode = "coordinate", members = ["chat"] }
"#;

#[test]
fn a_variable_goes_only_to_the_processes_that_read_it() {
    let system = deployed(VARIED);
    let compose = yaml(&system, "deploy/compose/compose.yaml");
    let expected = [
        ("leader", "leader", vec!["X_LEAD_KEY"]),
        ("web", "web", vec!["MUSTER_TOKEN"]),
        ("chat", "agents/chat", vec!["X_MEMBER_KEY", "X_MODEL", "X_TRACKER"]),
        ("pay", "agents/pay", vec!["X_ACCOUNT", "X_BANK", "X_REGION"]),
        ("plain", "agents/plain", vec![]),
    ];
    for (name, file, variables) in expected {
        let service = &compose["services"][name];
        let names = service["environment"].as_object().unwrap().keys();
        assert_eq!(Vec::from_iter(names.filter(|name| name.starts_with("X_") || name.contains("TOKEN"))), variables);
        assert_eq!(crate::support::each(&service["secrets"], "/source"), json!([format!("{name}-key"), "identities"]));

        let deployment = yaml(&system, &format!("deploy/k8s/base/{file}.yaml"));
        let env = deployment["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
        let supplied = Vec::from_iter(env.iter().filter_map(|variable| variable.pointer("/valueFrom/secretKeyRef")));
        assert_eq!(Vec::from_iter(supplied.iter().map(|from| from["key"].as_str().unwrap())), variables);
        assert!(supplied.iter().all(|from| from["name"] == format!("{name}-identity")));
    }
    let pay = &compose["services"]["pay"]["environment"];
    assert_eq!([&pay["X_BANK"], &pay["X_REGION"]], [&json!("${X_BANK?set it in .env}"), &Value::Null]);
}

#[test]
fn no_secret_can_be_committed_or_copied_into_an_image() {
    let mut system = System::empty();
    system.write_manifest(VARIED);
    system.write(".dockerignore", "!.muster\n");
    system.env.extend(["X_BANK", "X_MODEL", "X_LEAD_KEY"].map(|name| (name.to_owned(), "hunter2".to_owned())));
    TARGETS.iter().for_each(|target| drop(system.muster(&["deploy", target]).expect(0)));
    let generated = ["compose/.env", "k8s/base/.muster/nats.env", "k8s/base/.muster/web.env"]
        .map(|file| system.read(&format!("deploy/{file}")))
        .map(|text| text.lines().rfind(|line| !line.starts_with('#')).unwrap().split_once('=').unwrap().1.to_owned());
    let keys = ["leader", "operator", "pay"].map(|name| system.read(&super::key_of(name)).trim().to_owned());
    for (file, text) in TARGETS.iter().flat_map(|target| committed(&system.path("deploy").join(target))) {
        let mut secrets = generated.iter().chain(&keys).map(String::as_str).chain(["hunter2"]);
        assert!(!secrets.any(|secret| text.contains(secret)), "{file} has a secret");
    }
    let ignored = system.read(".dockerignore");
    assert!(ignored.starts_with("!.muster\n") && ignored.ends_with("**/.muster\n**/.env\n"), "{ignored}");
}

#[test]
fn names_and_text_stay_text() {
    let agents = ["no", "null", "a_b", "a-b", "nats", "web"]
        .map(|name| format!("agents.{name} = {{ exec = ['echo', '$HOME: \"}}'], description = \"$x\\n- y: z\" }}\n"));
    let system = deployed(&agents.concat());
    let compose = yaml(&system, "deploy/compose/compose.yaml");
    let services = compose["services"].as_object().unwrap().values();
    let started = Vec::from_iter(services.filter(|s| s["command"][1] == "start").map(|s| s["command"][2].clone()));
    assert_eq!(started.len(), 7);
    assert!(["no", "null", "a_b", "a-b", "nats", "web"].iter().all(|name| started.contains(&json!(name))));
    // To a reader of YAML 1.1, such as docker-compose 1, a bare `no` is false.
    let text = system.read("deploy/compose/compose.yaml");
    assert!(!text.contains("$HOME") && !text.contains("$x") && !text.contains(" no\n") && !text.contains(" no:"));
    let checked = Command::new(&*NATS_SERVER).arg("-t").arg("-c").arg(system.path("deploy/nats/nats.conf")).output();
    assert!(checked.as_ref().unwrap().status.success(), "{checked:?}");
    assert_has(&system.muster(&["deploy", "compose", "--image", "a${B}"]).expect(2).stderr, &["name:tag"]);
}

#[test]
fn what_the_user_wrote_is_kept() {
    let system = deployed("agents.plain.exec = ['cat']");
    let own = ["Dockerfile", "deploy/compose/.env", "other/compose.yaml"];
    own.iter().for_each(|file| system.write(file, "mine"));
    system.muster(&["deploy", "compose"]).expect(0);
    assert_has(&system.muster(&["deploy", "compose", "--out", "other"]).expect(2).stderr, &["was not written by"]);
    assert_eq!(own.map(|file| system.read(file)), ["mine"; 3]);
}

#[test]
fn without_keys_it_warns_and_the_broker_does_not_start_open() {
    let system = System::empty();
    system.write("muster.toml", "name = 'test'\nagents.plain.exec = ['cat']");
    assert_has(&system.muster(&["deploy", "nats"]).expect(0).stderr, &["leader, operator, plain", "muster keys init"]);
    let checked = Command::new(&*NATS_SERVER).arg("-t").arg("-c").arg(system.path("deploy/nats/nats.conf")).output();
    assert_has(&String::from_utf8_lossy(&checked.unwrap().stderr), &["users.conf"]);
}
