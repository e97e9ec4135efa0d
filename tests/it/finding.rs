//! Labels, the filters of a list, and cancelling and retrying by filter.

use std::time::{Duration, SystemTime};

use muster::{Client, Request, RunFilter, RunStatus};
use serde_json::{Value, json};

use crate::support::api::Api;
use crate::support::peer::{Identity, Peer};
use crate::support::{Output, System, assert_has, completed, each, eventually};

const MANIFEST: &str = r#"
agents.echo.binary = "test-agent"
agents.gate.exec = ["sh", "-c", "echo >> tries; test -e open && cat"]
agents.gate.max_attempts = 1
workflows.inner.steps = [{ id = "echo", agent = "echo" }]
workflows.outer.steps = [{ id = "inner", agent = "inner" }]
workflows.gated.steps = [{ id = "echo", agent = "echo" }, { id = "gate", agent = "gate" }]
workflows.gated.per_key.key = "labels.import"
workflows.signed.steps = [{ id = "echo", agent = "echo", approve = "before" }]
"#;

fn muster(system: &System, command: &str) -> Output {
    system.muster(&command.split(' ').collect::<Vec<_>>())
}

#[track_caller]
fn await_listed(system: &System, filters: &str, runs: Value) -> Value {
    eventually(&format!("{filters} lists {runs}"), || {
        let page = muster(system, &format!("runs list {filters} --json")).expect(0).json();
        (each(&page["runs"], "/run_id") == runs).then(|| page["runs"].clone())
    })
}

#[track_caller]
fn await_count(system: &System, filters: &str, count: usize) {
    eventually(&format!("{filters} lists {count} runs"), || {
        let page = muster(system, &format!("runs list {filters} --limit 1000 --json")).expect(0).json();
        (page["runs"].as_array()?.len() == count).then_some(())
    });
}

fn connect(system: &System) -> (tokio::runtime::Runtime, Client) {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(Client::connect_to(system.path("muster.toml"), system.url.as_ref().unwrap()));
    (runtime, client.unwrap())
}

#[test]
fn runs_are_found_by_session_label_and_time_and_nested_runs_inherit_labels() {
    let system = System::new(MANIFEST);
    let _processes = system.start(&["echo"]);
    let peer = Peer::new(&system);
    let report = muster(&system, "run outer --id a --label who=a.*>=é --label plan=free --priority low --json").json();
    muster(&system, "run echo --id b --label plan=free --session s").expect(0);
    let between = humantime::format_rfc3339_micros(SystemTime::now());
    muster(&system, "run echo --id c --label plan=paid --session s").expect(0);
    muster(&system, "run echo --id d").expect(0);

    let nested = system.show(report["results"][0]["task_id"].as_str().unwrap());
    assert_eq!((&nested["parent_run_id"], &nested["priority"]), (&json!("a"), &json!("low")));
    assert_eq!(nested["labels"], json!({"plan": "free", "who": "a.*>=é"}));

    let rows = await_listed(&system, "--label plan=free --status complete", json!(["b", "a"]));
    assert_eq!((&rows[0]["session_id"], &rows[0]["labels"]), (&json!("s"), &json!({"plan": "free"})));
    assert!(rows[0]["duration_ms"].is_u64() && rows[0]["cost"].is_null(), "{rows:#}");
    await_listed(&system, "--label plan=free --label who=a.*>=é", json!(["a"]));
    await_listed(&system, "--session s", json!(["c", "b"]));
    await_listed(&system, "--session s --label plan=free", json!(["b"]));
    await_listed(&system, "--label plan=free --target outer --since 1d", json!(["a"]));
    await_listed(&system, &format!("--session s --since {between}"), json!(["c"]));
    await_listed(&system, &format!("--since {between}"), json!(["d", "c"]));
    await_listed(&system, "--label plan=none", json!([]));
    assert_has(&muster(&system, "runs list --session s").stdout, &["SESSION", "plan=paid"]);
    assert_has(&muster(&system, "runs show a").stdout, &["plan=free, who="]);

    // Neither junk nor a second posting changes a list.
    let stored = peer.stored("label.term.*");
    assert_eq!(stored.len(), 6, "one posting for each label and session of a root run");
    for posting in stored {
        peer.put(&posting.subject, "junk");
        peer.put(&posting.subject, posting.payload);
    }
    await_listed(&system, "--label plan=free", json!(["b", "a"]));
}

#[test]
fn bad_options_are_refused_by_name() {
    let system = System::new(MANIFEST);
    for (command, words) in [
        ("run echo --label plan", "KEY=VALUE"),
        ("run echo --label a=1 --label a=2", "two values"),
        ("run echo --label a*=1", "cannot be the name of a label"),
        ("run echo --priority urgent", "high, normal or low"),
        ("run echo --at 2027-03-01T02:00", "+01:00"),
        ("run echo --after 1h --at 2027-03-01T02:00Z", "cannot be used with"),
        ("batch echo muster.toml --label a=", "needs a value"),
        ("runs list --since yesterday", "nor a duration"),
        ("runs list --label a=", "needs a value"),
        ("runs cancel --yes", "required"),
        ("runs cancel a --label a=1", "cannot be used with"),
        ("runs retry a --yes", "cannot be used with"),
        ("runs retry --status failed --yes --wait 1s", "follow one run"),
    ] {
        assert_has(&muster(&system, command).expect(2).stderr, &[words]);
    }
}

#[test]
fn a_filter_reads_what_it_finds_and_its_pages_hold_each_run_once() {
    let system = System::new(MANIFEST);
    let peer = Peer::new(&system);
    let leader = system.leader();
    peer.await_stored("label.backfill", 1);
    leader.stop();
    let (runtime, client) = connect(&system);
    // `ends` has two dense stretches with a gap between them.
    let is_end = |n: &usize| !(50..250).contains(n);
    for n in 0..300 {
        let request = Request::new("echo", n).id(n.to_string()).label("all", "yes");
        let request = request.label("group", (n % 100).to_string()).label("end", is_end(&n).to_string());
        runtime.block_on(client.submit(request)).unwrap();
    }
    let page = |filter: &RunFilter, before, limit| runtime.block_on(client.runs(filter, before, limit)).unwrap();

    let rare = RunFilter::new().label("all", "yes").label("group", "7");
    let reads = peer.count_reads("index", || {
        let ids: Vec<String> = page(&rare, None, 20).runs.into_iter().map(|run| run.run_id).collect();
        assert_eq!(ids, ["207", "107", "7"]);
    });
    assert_eq!(reads, 3);
    let reads = peer.count_reads("label", || drop(page(&RunFilter::new().label("all", "yes"), None, 5)));
    assert!(reads < 100, "{reads} reads");

    let ends = RunFilter::new().label("end", "true").label("all", "yes").status(RunStatus::Pending);
    for limit in [7, 50, 1000] {
        let (mut ids, mut before) = (Vec::new(), None);
        loop {
            let page = page(&ends, before, limit);
            ids.extend(page.runs.iter().map(|run| run.run_id.parse::<usize>().unwrap()));
            before = page.next;
            if before.is_none() {
                break;
            }
        }
        assert_eq!(ids, (0..300).rev().filter(is_end).collect::<Vec<_>>());
    }
    let other = runtime.block_on(client.runs(&RunFilter::new(), page(&ends, None, 1).next, 1));
    assert_has(other.unwrap_err().message(), &["not from a page of this filter"]);
    let later = RunFilter::new().label("all", "yes").since(SystemTime::now() + Duration::from_secs(60));
    assert_eq!(peer.count_reads("index", || assert!(page(&later, None, 5).runs.is_empty())), 0);
}

#[test]
fn a_run_without_a_session_or_labels_touches_no_posting() {
    let system = System::new(MANIFEST);
    let (_processes, peer) = (system.start(&["echo"]), Peer::new(&system));
    peer.await_stored("label.backfill", 1);
    completed(system.run("outer", json!(1)));
    await_count(&system, "--status complete", 1);
    assert_eq!(peer.stored("label.>").len(), 1);
}

#[test]
fn postings_expire_with_their_run_and_so_do_those_that_a_crash_has_left() {
    let system = System::new(&format!("limits.retention = '2s'\n{MANIFEST}"));
    let (_processes, peer) = (system.start(&["echo"]), Peer::new(&system));
    let orphan = json!({"format": 1, "record": {"run_id": "gone"}});
    let subject = "label.term.0";
    peer.put(subject, Identity::of(&system, "leader").seal("record", subject, &orphan));
    muster(&system, "run signed --id first --label a=1").expect(3);
    muster(&system, "run signed --id parked --label a=1").expect(3);
    muster(&system, "run echo --id done --label a=1 --session s").expect(0);
    peer.await_stored("label.run.done", 0);
    // Deleting the last of three postings and then the first would hide the second from nats-server 2.9.10.
    muster(&system, "runs cancel first").expect(0);
    peer.await_stored("label.run.first", 0);
    peer.await_stored("label.term.*", 1);
    await_listed(&system, "--label a=1", json!(["parked"]));
}

#[test]
fn lost_postings_are_made_again() {
    let system = System::new(MANIFEST);
    let (processes, peer) = (system.start(&["echo"]), Peer::new(&system));
    muster(&system, "run echo --id a --label a=1").expect(0);
    await_listed(&system, "--status complete", json!(["a"]));
    drop(processes);
    peer.delete_stream("label");
    await_listed(&system, "--label a=1", json!(["a"]));
    let _leader = system.leader();
    peer.await_stored("label.backfill", 1);
    assert_eq!(peer.stored("label.term.*").len(), 1);
    await_listed(&system, "--label a=1", json!(["a"]));
}

#[test]
fn a_cancel_by_filter_counts_first_and_spares_other_runs() {
    let system = System::new(MANIFEST);
    let _processes = system.start(&["echo"]);
    system.write("in.jsonl", "1\n".repeat(40));
    muster(&system, "batch signed in.jsonl --label import=march").expect(3);
    muster(&system, "run echo --id done --label import=march").expect(0);
    muster(&system, "run signed --id other --label import=april").expect(3);
    await_count(&system, "--status waiting", 41);
    await_count(&system, "--status complete", 1);

    let counted = muster(&system, "runs cancel --label import=march").expect(0);
    assert_eq!(counted.stdout, "40 runs to cancel\n");
    await_count(&system, "--status waiting", 41);
    let cancelled = muster(&system, "runs cancel --label import=march --yes --reason wrong").expect(0);
    assert_has(&cancelled.stderr, &["40 of 40 runs stopped"]);
    assert_has(&system.show(cancelled.stdout.lines().last().unwrap())["summary"].to_string(), &["cancelled: wrong"]);
    await_count(&system, "--status cancelled", 40);
    assert_eq!([&system.show("done")["status"], &system.show("other")["status"]], ["complete", "waiting"]);
    assert_eq!(muster(&system, "runs cancel --label import=march --yes --json").expect(0).json()["matched"], 0);
}

#[test]
fn a_repeated_retry_by_filter_joins_the_earlier_one() {
    let system = System::new(MANIFEST);
    let _processes = system.start(&["echo", "gate"]);
    let tries = || system.read("tries").len();
    system.write("in.jsonl", "1\n2\n3\n");
    muster(&system, "batch gated in.jsonl --id b --label import=march").expect(1);
    muster(&system, "run echo --label import=march").expect(0);
    await_count(&system, "--status failed", 3);
    assert_eq!(muster(&system, "runs retry --label import=march").expect(0).stdout, "3 runs to retry\n");

    let retry = |more: &str| muster(&system, &format!("runs retry --label import=march --yes --json{more}"));
    let first = retry("").expect(1).json()["runs"].take();
    assert_eq!((each(&first, "/joined"), tries()), (json!([false, false, false]), 6));
    await_count(&system, "--status failed --label import=march", 6);

    assert_has(&muster(&system, "runs retry --label import=march").expect(0).stderr, &["For 3 of them"]);

    system.write("open", "");
    let repeated = retry("").expect(1);
    assert_has(&repeated.stderr, &["0 retried now, 3 earlier", "--again"]);
    assert_eq!((each(&repeated.json()["runs"], "/retry_id"), tries()), (each(&first, "/retry_id"), 6));

    let again = retry(" --again").expect(0).json()["runs"].take();
    assert_eq!((each(&again, "/run_id"), tries()), (each(&first, "/retry_id"), 9));
    await_count(&system, "--status complete --label import=march", 4);
    assert_eq!(system.ran("echo", "start").len(), 4, "the finished steps were reused");

    let unknown = retry(" --target gated --status failed --from nowhere").expect(1).json();
    assert_has(&unknown["runs"][2]["error"].to_string(), &["no step `nowhere`"]);

    muster(&system, &format!("forget {} --yes", first[0]["retry_id"].as_str().unwrap())).expect(0);
    let refused = retry("").expect(1).json();
    assert_has(&refused["runs"][0]["error"].to_string(), &["was forgotten", "`muster runs retry`"]);
    assert_eq!(tries(), 9);
    assert_has(&muster(&system, "runs cancel --target gatde --yes").expect(0).stderr, &["`gatde`", "`gated`?"]);
}

#[test]
fn a_local_system_cancels_and_retries_by_filter() {
    let system = System::empty();
    system.write_manifest(
        "agents.cat.exec = ['cat']\nworkflows.signed.steps = [{ id = 'a', agent = 'cat', approve = 'before' }]",
    );
    system.write("in.jsonl", "1\n2\n");
    muster(&system, "batch signed in.jsonl --label a=1").expect(3);
    assert_has(&muster(&system, "runs cancel --label a=1 --yes").expect(0).stderr, &["2 of 2 runs stopped"]);
    assert_has(&muster(&system, "runs retry --label a=1 --yes").expect(3).stderr, &["retries: 2 waiting"]);
}

#[test]
fn the_api_takes_the_options_of_a_run_and_the_filters() {
    let system = System::new(MANIFEST);
    system.leader().stop();
    let (api, peer) = (Api::serve(&system), Peer::new(&system));
    let submit = |mut body: Value| {
        body["target"] = json!("echo");
        api.post("runs", body)
    };
    let labels = json!({"a": "1", "b": "x&y"});
    let report =
        submit(json!({"labels": labels, "priority": "high", "session_id": "s", "at": "2100-01-01T01:00+01:00"}));
    let report = report.expect(202);
    assert_eq!((&report["labels"], &report["priority"], &report["session_id"]), (&labels, &json!("high"), &json!("s")));
    assert_has(&peer.stored("inbox.leader.*")[0].content().to_string(), &["\"start_at\":4102444800000000"]);
    submit(json!({"labels": {"a": "1"}, "after": "48h"})).expect(202);
    for bad in [
        json!({"after": "soon"}),
        json!({"at": "2100-01-01"}),
        json!({"after": "1h", "at": "2100-01-01T00:00Z"}),
        json!({"priority": "urgent"}),
        json!({"labels": {"a b": "1"}}),
    ] {
        submit(bad).expect(400);
    }

    let found = |query: &str| each(&api.get(&format!("runs?{query}")).expect(200)["runs"], "/run_id");
    assert_eq!(found("label=a=1").as_array().unwrap().len(), 2);
    for query in ["label=a%3D1&label=b%3Dx%26y", "session_id=s&since=1h"] {
        assert_eq!(found(query), json!([report["run_id"]]));
    }
    for bad in ["label=a", "since=soon", "session=s", "target=a&target=b", "before=x"] {
        api.get(&format!("runs?{bad}")).expect(400);
    }
    let counted = api.post("bulk/cancel", json!({"filter": {"labels": {"a": "1"}}})).expect(200);
    assert_eq!((&counted["matched"], &counted["runs"]), (&json!(2), &json!([])));
    assert!(peer.stored("inbox.leader.control").is_empty());
    api.post("bulk/cancel", json!({"filter": {}, "confirm": true})).expect(400);
}
