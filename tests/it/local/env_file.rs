//! The `.env` beside the manifest.

use serde_json::json;

use crate::support::model::{ScriptedModel, text};
use crate::support::{System, assert_has, completed};

const SHOW: &str = r#"
[agents.show]
exec = ["sh", "-c", "printf %s \"$A,$B,$RENAMED\""]
stdout = "text"
env = { RENAMED = "${A:-none}" }
"#;

fn project() -> System {
    let system = System::empty();
    system.write_manifest(SHOW);
    system
}

#[test]
fn it_serves_the_manifest_and_the_agents_and_never_overrides_the_environment() {
    let mut system = project();
    system.write("muster.toml", system.read("muster.toml") + "timeout = '${LIMIT}'\n");
    assert_has(&system.muster(&["check"]).expect(2).stderr, &["${LIMIT}, which is not set"]);

    // As Windows PowerShell saves it.
    let saved = "\u{feff}export A=pa$$wörd\r\nB=file\r\nLIMIT='1m'".encode_utf16().flat_map(u16::to_le_bytes);
    system.write(".env", saved.collect::<Vec<u8>>());
    system.env.push(("B".into(), "outer".into()));
    system.muster(&["check"]).expect(0);
    assert_eq!(completed(system.run("show", json!({}))), "pa$$wörd,outer,pa$$wörd");
}

#[test]
fn it_gives_a_model_its_key() {
    let model = ScriptedModel::new(|_, _| text("done"));
    let system = System::empty();
    system.write_manifest(&(model.tables(&["m"]) + "models.m.api_key_env = 'TEST_KEY'\nagents.bot.model = 'm'\n"));
    system.write(".env", "TEST_KEY=sk-test\n");
    assert_eq!(completed(system.run("bot", json!("Go"))), "done");
    assert_has(&model.asked("m")[0].head, &["Bearer sk-test"]);
}

#[test]
fn it_chooses_no_broker_and_dev_follows_its_edits() {
    let elsewhere = System::new("");
    let system = project();
    let ignored = format!("NATS_URL={}\nNATS_CREDS=missing.creds\n", elsewhere.url.as_ref().unwrap());
    system.write(".env", format!("{ignored}A=1\nB=gone\n"));
    let dev = system.spawn(&["dev", "--listen", "127.0.0.1:0"]);
    dev.await_log("the replica is ready");
    assert_eq!(completed(system.run("show", json!({}))), "1,gone,1");

    system.write(".env", format!("{ignored}A=\"sk-secret\n"));
    dev.await_log(".env, line 3: a quote is not closed");
    let refused = system.muster(&["run", "show"]).expect(2).stderr;
    assert_has(&refused, &[".env, line 3: a quote is not closed"]);

    system.write(".env", format!("{ignored}A=2\n"));
    assert_eq!(completed(system.run("show", json!({}))), "2,,2");
    let log = dev.stop().expect(0).stderr;
    assert_eq!(log.matches("ignored unless set in the environment: NATS_URL, NATS_CREDS").count(), 1, "{log}");
    assert!(!(log + &refused).contains("sk-secret"));
}

#[test]
fn it_is_not_read_where_nats_url_names_a_system() {
    let system = System::new(SHOW);
    system.write(".env", "A=file\nnot an assignment\n");
    let _leader = system.leader();
    let _agent = system.spawn(&["start", "show"]).ready();
    assert_eq!(completed(system.run("show", json!({}))), ",,none");
}

#[test]
fn a_virtualenv_of_that_name_is_left_alone() {
    let system = project();
    system.write(".env/pyvenv.cfg", "home = /usr/bin\n");
    system.muster(&["check"]).expect(0);
}
