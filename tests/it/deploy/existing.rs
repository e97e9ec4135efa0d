//! A deployment on a broker and a collector that already exist.

use serde_json::{Value, json};

use super::{container, guarded, yaml};
use crate::support::{Process, System, assert_has, completed, each};

const MANIFEST: &str = "agents.echo.exec = ['cat']";

fn deploy(system: &System, target: &str, flags: &str) {
    system.muster(&[vec!["deploy", target], flags.split(' ').collect()].concat()).expect(0);
}

/// Runs `muster` with the variables and the secret files that Compose would give a service. `supplied` stands for
/// `.env`.
fn as_service(system: &System, name: &str, supplied: &[(&str, &str)], args: &[&str]) -> Process {
    let compose = yaml(system, "deploy/compose/compose.yaml");
    let service = &compose["services"][name];
    let mut command = system.command("muster");
    command.env_remove("NATS_URL").env_remove("NATS_NKEY");
    for (variable, value) in service["environment"].as_object().unwrap() {
        let Some(value) = value.as_str().filter(|_| variable.starts_with("NATS_") || variable == "MUSTER_KEY_FILE")
        else {
            continue;
        };
        if let Some(secret) = service["secrets"].as_array().unwrap().iter().find(|secret| secret["target"] == value) {
            let file = compose["secrets"][secret["source"].as_str().unwrap()]["file"].as_str().unwrap();
            command.env(variable, system.path("deploy/compose").join(file));
        } else if value.starts_with("${") {
            command.env(variable, supplied.iter().find(|(name, _)| name == variable).unwrap().1);
        } else {
            command.env(variable, value);
        }
    }
    Process::spawn(name, command.args(args))
}

fn assert_a_run_completes(system: &System, login: &str, supplied: &[(&str, &str)]) {
    deploy(system, "compose", &format!("--broker {} --broker-login {login}", system.url.as_ref().unwrap()));
    let _leader = as_service(system, "leader", supplied, &["start", "leader"]).ready();
    let _agent = as_service(system, "echo", supplied, &["start", "echo"]).ready();
    let run = as_service(system, "web", supplied, &["run", "echo", "--input", "7", "--json"]);
    assert_eq!(completed(run.finish().json()), 7);
}

#[test]
fn processes_log_in_to_an_existing_broker_in_each_way() {
    assert_a_run_completes(&guarded(MANIFEST), "key", &[]);
    let password = [("NATS_USER", "ann"), ("NATS_PASSWORD", "sesame")];
    type Variables<'a> = &'a [(&'a str, &'a str)];
    let cases: [(_, &[&str], Variables); 3] = [
        ("password", &["--user", "ann", "--pass", "sesame"], &password),
        ("token", &["--auth", "sesame"], &[("NATS_TOKEN", "sesame")]),
        ("none", &[], &[]),
    ];
    for (login, options, supplied) in cases {
        let mut system = System::empty();
        system.write_manifest(MANIFEST);
        system.start_broker(options);
        assert_a_run_completes(&system, login, supplied);
    }
}

#[test]
fn each_process_gets_its_own_credentials_and_no_broker_or_jaeger_is_run() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    for identity in ["leader", "operator", "echo"] {
        system.write(&format!(".muster/creds/{identity}.creds"), format!("credentials of {identity}"));
    }
    system.write("ca.pem", "an authority");
    let flags = "--broker tls://a.example:4222,tls://b.example:4222 --broker-creds .muster/creds --broker-ca ca.pem \
                 --broker-domain hub --broker-replicas 3 \
                 --collector https://otel.example:4317 --collector-protocol grpc";
    deploy(&system, "compose", flags);
    deploy(&system, "k8s", flags);

    let compose = yaml(&system, "deploy/compose/compose.yaml");
    assert_eq!(Vec::from_iter(compose["services"].as_object().unwrap().keys()), ["leader", "web", "echo"]);
    assert!(!system.read("deploy/compose/compose.yaml").contains("depends_on") && compose["volumes"].is_null());
    let base = yaml(&system, "deploy/k8s/base/kustomization.yaml");
    assert_eq!(base["resources"], json!(["namespace.yaml", "leader.yaml", "web.yaml", "agents/echo.yaml"]));
    assert_eq!(each(&base["configMapGenerator"], "/name"), json!(["identities"]));
    assert!(!system.path("deploy/k8s/keda").exists());

    for (file, identity) in [("leader", "leader"), ("web", "operator"), ("agents/echo", "echo")] {
        let name = file.trim_start_matches("agents/");
        let pod = container(&system, file);
        let pod_variables = pod["env"].as_array().unwrap().iter();
        let on_k8s: Value = pod_variables.map(|it| (it["name"].as_str().unwrap(), it["value"].clone())).collect();
        for variables in [&compose["services"][name]["environment"], &on_k8s] {
            assert_eq!(variables["NATS_URL"], "tls://a.example:4222,tls://b.example:4222");
            assert_eq!(variables["NATS_JS_DOMAIN"], "hub");
            assert_eq!(variables["OTEL_EXPORTER_OTLP_ENDPOINT"], "https://otel.example:4317");
            assert_eq!(variables["OTEL_EXPORTER_OTLP_PROTOCOL"], "grpc");
            assert_eq!(variables.get("OTEL_EXPORTER_OTLP_HEADERS").is_some(), name != "web");
            assert_eq!(variables["MUSTER_BROKER_REPLICAS"] == "3", name == "leader");
            assert!(variables.get("NATS_NKEY").is_none() && variables.get("MUSTER_JAEGER_URL").is_none());
            for mounted in
                [each(&compose["services"][name]["secrets"], "/target"), each(&pod["volumeMounts"], "/mountPath")]
            {
                assert_eq!([&mounted[1], &mounted[2]], [&variables["NATS_CREDS"], &variables["NATS_CA"]]);
            }
        }
        for folder in ["compose", "k8s/base"] {
            let copy = |suffix: &str| system.read(&format!("deploy/{folder}/.muster/{name}.{suffix}"));
            assert_eq!([copy("creds"), copy("ca")], [format!("credentials of {identity}"), "an authority".to_owned()]);
        }
    }
}

#[test]
fn an_overlay_that_watches_the_generated_broker_does_not_outlive_it() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    system.muster(&["deploy", "k8s"]).expect(0);
    assert_has(&system.read("deploy/k8s/keda/scalers.yaml"), &["nats-nodes"]);
    deploy(&system, "k8s", "--broker nats://nats.shared:4222");
    assert_eq!(std::fs::read_dir(system.path("deploy/k8s/keda")).unwrap().count(), 0);

    deploy(&system, "k8s", "--broker nats://nats.shared:4222 --broker-monitor https://nats.shared --broker-account A");
    let trigger = &yaml(&system, "deploy/k8s/keda/scalers.yaml")["spec"]["triggers"][0]["metadata"];
    let found = ["natsServerMonitoringEndpoint", "useHttps", "account"].map(|key| &trigger[key]);
    assert_eq!(found, ["nats.shared:443", "true", "A"]);
}

#[test]
fn the_files_of_a_broker_and_a_jaeger_that_are_no_longer_run_are_removed() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    let generated =
        ["compose/nats/nats.conf", "compose/jaeger/config.yaml", "k8s/base/nats.yaml", "k8s/base/jaeger.yaml"];
    let exist = || generated.map(|file| system.path("deploy").join(file).exists());
    for target in ["compose", "k8s"] {
        system.muster(&["deploy", target]).expect(0);
    }
    assert_eq!(exist(), [true; 4]);
    for target in ["compose", "k8s"] {
        deploy(&system, target, "--broker nats://nats.shared:4222 --collector http://otel.shared:4318");
    }
    assert_eq!(exist(), [false; 4]);
}

#[test]
fn credentials_that_would_be_copied_into_the_image_get_a_warning() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    for (file, is_copied) in [("all.creds", true), (".muster/all.creds", false)] {
        system.write(file, "credentials");
        let args = ["deploy", "compose", "--broker", "nats://nats.shared:4222", "--broker-creds", file];
        assert_eq!(system.muster(&args).expect(0).stderr.contains("copy it into the image"), is_copied, "{file}");
    }
}

#[test]
fn the_range_of_one_agent_is_not_dropped_by_mistake() {
    let system = System::empty();
    system.write_manifest(&format!("{MANIFEST}\nagents.other.exec = ['cat']"));
    deploy(&system, "k8s", "--scale echo=0..20 --scale other=2..4");
    deploy(&system, "k8s", "--scale echo=0..30 --scale other=2..4");
    assert_has(&system.muster(&["deploy", "k8s", "--scale", "echo=0..30"]).expect(2).stderr, &["other=2..4"]);
}

#[test]
fn bad_flags_are_refused_before_anything_is_written() {
    let system = System::empty();
    system.write_manifest(MANIFEST);
    let cases = [
        ("compose --broker nats://ann:sesame@host", "--broker-login"),
        ("compose --collector https://host/?key=sesame", "OTEL_EXPORTER_OTLP_HEADERS"),
        ("compose --collector http://host:4318/v1/traces", "leave that out"),
        ("compose --broker nats://host --broker-replicas 9", "5 at most"),
        ("compose --broker host:4222", "nats://HOST:PORT"),
        ("compose --broker nats://${HOST}", "nats://HOST:PORT"),
        ("compose --collector grpc://host:4317", "http://HOST:PORT"),
        ("compose --broker nats://host --broker-creds .muster", "leader.creds is not a file"),
        ("compose --broker nats://host --broker-ca ca.pem", "ca.pem is not a file"),
        ("compose --broker nats://host --broker-domain a.b", "the domain's name"),
        ("compose --broker nats://host --volume-size 1GiB", "cannot be used with"),
        ("compose --broker-domain hub", "--broker <URL>"),
        ("compose --volume-size 10", "at least 512MiB"),
        ("compose --scale echo=0..2", "only for `k8s`"),
        ("nats --collector http://host", "only for `compose` and `k8s`"),
        ("k8s --scale ecko=0..2", "name one of echo"),
        ("k8s --scale echo=3..2", "at least MIN"),
        ("k8s --scale echo=0..0", "at least 1"),
        ("k8s --scale echo=3", "AGENT=MIN..MAX"),
        ("k8s --scale echo=0..2 --scale echo=1..2", "twice"),
        ("k8s --scale echo=0..2 --broker nats://host", "give --broker-monitor"),
        ("k8s --broker nats://host --broker-monitor http://host:8222", "--broker-account"),
        ("k8s --broker nats://host --broker-monitor http://host/jsz --broker-account A", "has a path"),
    ];
    for (words, remedy) in cases {
        let error = system.muster(&[vec!["deploy"], words.split(' ').collect()].concat()).expect(2).stderr;
        assert!(error.contains(remedy) && !error.contains("sesame"), "{words}: {error}");
    }
    assert!(!system.path("deploy").exists());
}
