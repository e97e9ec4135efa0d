//! Other people's brokers. This file has those that ask for credentials or TLS.

mod accounts;

use std::process::Command;

use serde_json::json;

use crate::support::{Process, System, completed};

const SECRET: &str = "s3cret/p@ss";
const WRONG: &str = "wr0ng-guess";

fn project() -> System {
    let system = System::empty();
    system.write_manifest("agents.worker.binary = \"test-agent\"");
    system
}

fn set(system: &mut System, variables: &[(&str, &str)]) {
    system.env = variables.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect();
}

#[track_caller]
fn assert_works(system: &System) {
    let all = [system.leader(), system.agent("worker")];
    completed(system.run("worker", json!({})));
    assert!(all.iter().all(|process| !process.log().contains("s3cret")));
}

/// A command and a replica alike: waiting would not mend it.
#[track_caller]
fn assert_refused(system: &System, remedy: &str, secret: &str) {
    let leader = Process::spawn("leader", &mut system.command("muster-leader"));
    for process in [system.spawn(&["runs", "list"]), leader, system.spawn_agent("worker")] {
        let output = process.finish().expect(1);
        assert!(output.stderr.contains(remedy) && !format!("{output:?}").contains(secret), "{output:?}");
    }
}

#[test]
fn a_user_and_password_come_from_variables_or_the_url() {
    let mut system = project();
    system.start_broker(&["--user", "ann", "--pass", SECRET]);
    assert_refused(&system, "NATS_PASSWORD", SECRET);
    set(&mut system, &[("NATS_USER", "ann"), ("NATS_PASSWORD", WRONG)]);
    assert_refused(&system, "NATS_PASSWORD", WRONG);
    set(&mut system, &[("NATS_USER", "ann"), ("NATS_PASSWORD", SECRET)]);
    assert_works(&system);

    set(&mut system, &[]);
    let url = system.url.clone().unwrap();
    system.url = Some(url.replace("//", &format!("//ann:{WRONG}@")));
    assert_refused(&system, "NATS_PASSWORD", WRONG);
    system.url = Some(url.replace("//", "//ann:s3cret%2Fp%40ss@"));
    system.muster(&["runs", "list"]).expect(0);
}

#[test]
fn a_token_is_checked() {
    let mut system = project();
    system.start_broker(&["--auth", SECRET]);
    set(&mut system, &[("NATS_TOKEN", WRONG)]);
    assert_refused(&system, "NATS_TOKEN", WRONG);
    set(&mut system, &[("NATS_TOKEN", SECRET)]);
    assert_works(&system);
}

#[test]
fn an_nkey_is_checked() {
    let (mut system, key, stranger) = (project(), nkeys::KeyPair::new_user(), nkeys::KeyPair::new_user());
    system.write("nats.conf", format!("authorization {{ users = [{{ nkey: {} }}] }}", key.public_key()));
    system.start_broker(&["-c", "nats.conf"]);
    set(&mut system, &[("NATS_NKEY", "user.nk")]);
    system.write("user.nk", stranger.seed().unwrap());
    assert_refused(&system, "NATS_NKEY", &stranger.seed().unwrap());
    system.write("user.nk", WRONG);
    let said = system.muster(&["runs", "list"]).expect(2).stderr;
    assert!(said.contains("NATS_NKEY does not hold an nkey seed") && !said.contains(WRONG), "{said}");
    system.write("user.nk", key.seed().unwrap() + "\n");
    assert_works(&system);
}

/// Writes `<name>.pem` and `<name>.key`: an authority, or a certificate for loopback that `ca` has signed.
pub fn certify(system: &System, name: &str, ca: Option<&str>) {
    let mut line = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 -subj /CN={name} \
         -keyout {name}.key -out {name}.pem"
    );
    if let Some(ca) = ca {
        line += &format!(
            " -CA {ca}.pem -CAkey {ca}.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        );
    }
    let made = Command::new("openssl").args(line.split_whitespace()).current_dir(system.path("")).output().unwrap();
    assert!(made.status.success(), "{made:?}");
}

#[test]
fn tls_works_with_a_private_authority_and_a_client_certificate() {
    let mut system = project();
    for (name, ca) in [("ca", None), ("rogue", None), ("server", Some("ca")), ("client", Some("ca"))] {
        certify(&system, name, ca);
    }
    system.start_broker(&["--tlsverify", "--tlscert", "server.pem", "--tlskey", "server.key", "--tlscacert", "ca.pem"]);
    let trusting = |ca| [("NATS_CA", ca), ("NATS_CERT", "client.pem"), ("NATS_KEY", "client.key")];
    set(&mut system, &trusting("rogue.pem"));
    assert_refused(&system, "NATS_CA", "PRIVATE KEY");
    set(&mut system, &[("NATS_CA", "ca.pem")]);
    assert_refused(&system, "NATS_CERT", "PRIVATE KEY");
    set(&mut system, &trusting("ca.pem"));
    assert_works(&system);
}
