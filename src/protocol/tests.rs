//! Golden vectors, the rules of evolution, and seeded properties of the codec and the signatures.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;

const SUBJECT: &str = "muster.demo.inbox.writer.findings~2";

fn signer(name: &str, byte: u8) -> Signer {
    let seed = nkeys::KeyPair::new_from_raw(nkeys::KeyPairType::User, [byte; 32]).unwrap().seed().unwrap();
    Signer::from_seed(name, &seed).unwrap()
}

fn keyring(retired: Option<Timestamp>) -> Keyring {
    let mut keyring = Keyring::default();
    keyring.trust(LEADER, signer(LEADER, 1).public_key(), retired).unwrap();
    keyring.trust("writer", signer("writer", 2).public_key(), None).unwrap();
    keyring
}

fn frame(from: &str, to: &str, body: Body) -> Frame {
    let address = match body {
        Body::Heartbeat(_) => Address::default(),
        _ => Address { task: "task-1".to_owned(), ..Address::of_run("run-1", "run-1") },
    };
    let (message_id, timestamp) =
        ("01a2ab75-512e-7092-9d7d-a401e8373b14".to_owned(), Timestamp::from_micros(1_798_189_200_000_000));
    Frame { message_id, from: from.to_owned(), to: to.to_owned(), address, timestamp, body }
}

fn task(input: Value) -> Frame {
    let contract = Some(ContractId { name: "findings".to_owned(), version: semver::Version::new(2, 0, 0) });
    let body = TaskBody { input: Payload::new(input), contract, timeout_ms: Some(300_000), ..TaskBody::default() };
    frame(LEADER, "writer", Body::Task(Box::new(body)))
}

fn samples() -> Vec<Frame> {
    let result = Outcome {
        confidence: 0.75,
        sources: vec!["a.md:3".to_owned()],
        ..Outcome::complete(Payload::new(json!("text")))
    };
    let heartbeat = Heartbeat {
        replica: "writer-1".to_owned(),
        slots: 8,
        held: ["task-1.1".to_owned()].into(),
        ..Heartbeat::default()
    };
    let answer = Answer {
        wait: 0,
        key: None,
        ruling: Ruling::Reject,
        by: "editor".to_owned(),
        reason: Some("too long".to_owned()),
        payload: None,
    };
    vec![
        task(json!({"claims": ["é", 1, null]})),
        frame("writer", LEADER, Body::Ack(Ack { replica: "writer-1".to_owned(), extensions: 0 })),
        frame("writer", LEADER, Body::Progress(Progress { fraction: Some(0.5), ..Progress::default() })),
        frame("writer", LEADER, Body::Result(Box::new(result))),
        frame("writer", LEADER, Body::Heartbeat(Box::new(heartbeat))),
        frame(LEADER, "writer", Body::Cancel(Cancel { reason: "no longer needed".to_owned(), timed_out: false })),
        frame(OPERATOR, LEADER, Body::Answer(answer)),
    ]
}

/// These are apart from the other samples, because the vector of a shared signature covers exactly those.
fn samples_of_operations() -> Vec<Frame> {
    let action =
        Action::Call { target: "pay".to_owned(), input: Payload::new(json!(5)), undo: Some("refund".to_owned()) };
    let (id, name, subject) = ("op-1".to_owned(), "charge".to_owned(), "s".to_owned());
    let request = OperationRequest { id: id.clone(), name: name.clone(), ordinal: 0, subject: subject.clone(), action };
    let result = Box::new(OperationResult { output: Payload::new(json!("paid")), ..OperationResult::default() });
    let entries = vec![JournalEntry::Opened { id: id.clone(), name, subject }, JournalEntry::Ended { id, result }];
    let signal = Signal { name: "paid".to_owned(), key: "k-1".to_owned(), payload: Payload::new(json!(true)) };
    let operations = Operations { replica: "writer-1".to_owned(), seen: 0, requests: vec![request] };
    vec![
        frame("writer", LEADER, Body::Operations(operations)),
        frame(LEADER, "writer", Body::Journal(JournalPage { from: 0, total: 2, entries })),
        frame(OPERATOR, LEADER, Body::Signal(Box::new(SignalBody::Send(signal)))),
        frame(OPERATOR, LEADER, Body::Forget(ForgetBody { runs: vec!["run-2".to_owned()], session: None })),
    ]
}

#[test]
fn only_its_own_sender_may_send_a_frame_about_operations() {
    for sample in samples_of_operations() {
        for from in ["writer", LEADER, OPERATOR] {
            let frame = Frame { from: from.to_owned(), ..sample.clone() };
            assert_eq!(frame.check_authority(from).is_ok(), from == sample.from, "{from} {}", sample.body.method());
        }
    }
    let deliver = Body::Signal(Box::new(SignalBody::Deliver { pause: 0, payload: Payload::default() }));
    assert!(frame(OPERATOR, LEADER, deliver).check_authority(OPERATOR).is_err());
}

/// Other implementations test against this file, so a line in it never changes.
#[test]
fn frames_and_signatures_match_the_golden_vectors() {
    let sealed = Sealed::seal(&signer(LEADER, 1), Domain::Frame, SUBJECT, samples()[0].encode());
    let vectors = std::fs::read_to_string("docs/reference/vectors.txt").unwrap();
    let vector = |name: &str| {
        let line = vectors.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        hex::decode(line.unwrap_or_else(|| panic!("no vector for {name}"))).unwrap()
    };
    for frame in samples().into_iter().chain(samples_of_operations()) {
        let bytes = vector(frame.body.method());
        assert_eq!(hex::encode(frame.encode()), hex::encode(&bytes), "{}", frame.body.method());
        assert_eq!(Frame::decode(&bytes).unwrap(), frame);
    }
    assert_eq!(hex::encode(sealed), hex::encode(vector("SEALED")));
    assert_eq!(hex::encode(&together(samples().iter().map(Frame::encode))[0]), hex::encode(vector("SHARED")));
}

fn together(contents: impl Iterator<Item = Vec<u8>>) -> Vec<Vec<u8>> {
    let unsealed = |bytes| Unsealed { domain: Domain::Frame, subject: SUBJECT.to_owned(), bytes };
    Sealed::seal_together(&KEYS.0, contents.map(unsealed).collect())
}

#[test]
fn a_shared_signature_holds_for_each_message_and_for_no_other() {
    let open = |domain, subject, payload: &[u8]| {
        let opened = Sealed::open(&KEYS.1, domain, subject, payload, Timestamp::default());
        opened.map(|sealed| sealed.bytes).map_err(|refusal| refusal.cause)
    };
    for count in [1, 2, 3, 5, 8, 13, 64] {
        for (byte, payload) in (0..).zip(together((0..count).map(|byte| vec![byte]))) {
            assert_eq!(open(Domain::Frame, SUBJECT, &payload), Ok(vec![byte]));
            // The signature is cached by now, and the cache must not accept it for anything else.
            assert_eq!(open(Domain::Log, SUBJECT, &payload), Err(Cause::Forged));
            assert_eq!(open(Domain::Frame, "muster.other", &payload), Err(Cause::Forged));
        }
    }
    let genuine = together((0..4).map(|byte| vec![byte])).remove(0);
    assert_eq!(open(Domain::Frame, SUBJECT, &genuine), Ok(vec![0]));
    for place in 0..genuine.len() {
        let mut changed = genuine.clone();
        changed[place] ^= 1;
        assert!(open(Domain::Frame, SUBJECT, &changed).is_err(), "byte {place}");
    }
}

/// A frame as a peer of another version might write it.
fn edited(frame: &Frame, edit: impl FnOnce(&mut Value)) -> Result<Frame, Refusal> {
    let mut value: Value = codec::decode(&frame.encode()).unwrap();
    edit(&mut value);
    Frame::decode(&codec::encode(&value))
}

#[test]
fn a_later_minor_version_with_more_fields_reads_the_same() {
    for frame in samples() {
        let newer = edited(&frame, |value| {
            (value["schema_version"], value["novel"], value["body"]["novel"]) =
                (json!("1.9.0"), json!([1]), json!({"a": 1}));
        });
        assert_eq!(newer.unwrap(), frame);
    }
}

#[test]
fn a_result_needs_only_its_status() {
    let bare = edited(&samples()[3], |value| value["body"] = json!({"status": "complete"})).unwrap();
    assert_eq!(bare.body, Body::Result(Box::new(Outcome::complete(Payload::default()))));
}

#[test]
fn what_cannot_be_understood_is_refused_by_name() {
    let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        ("/schema_version", json!("2.0.0"), Cause::UnknownVersion, "2.0.0"),
        ("/method", json!("SHOUT"), Cause::UnknownMethod, "SHOUT"),
        ("/body/confidence", json!(20), Cause::Malformed, "confidence 20"),
        ("/task_id", json!("x".repeat(129)), Cause::Malformed, "task_id"),
        ("/body/output/value", deep, Cause::TooDeep, "120"),
    ];
    for (pointer, value, cause, named) in cases {
        let refusal = edited(&samples()[3], |frame| *frame.pointer_mut(pointer).unwrap() = value).unwrap_err();
        assert!(refusal.cause == cause && refusal.detail.contains(named), "{refusal}");
    }
    for byte in 0..=u8::MAX {
        let trailing = Frame::decode(&[samples()[0].encode(), vec![byte]].concat()).unwrap_err();
        assert_eq!(trailing.to_string(), "malformed: bytes follow the MessagePack value", "{byte:#x}");
    }
}

#[test]
fn a_signature_holds_for_one_signer_subject_domain_and_time() {
    let (before, retired) = (Timestamp::from_micros(1), Timestamp::from_micros(2));
    let open = |signer: Signer, domain, subject, stored| {
        let sealed = Sealed::seal(&signer, Domain::Frame, SUBJECT, b"bytes".to_vec());
        Sealed::open(&keyring(Some(retired)), domain, subject, &sealed, stored)
            .map(|sealed| sealed.bytes)
            .map_err(|refusal| refusal.cause)
    };
    assert_eq!(open(signer(LEADER, 1), Domain::Frame, SUBJECT, before), Ok(b"bytes".to_vec()));
    assert_eq!(open(signer(LEADER, 1), Domain::Frame, SUBJECT, retired), Err(Cause::RetiredKey));
    assert_eq!(open(signer(LEADER, 1), Domain::Log, SUBJECT, before), Err(Cause::Forged));
    assert_eq!(open(signer(LEADER, 1), Domain::Frame, "muster.other", before), Err(Cause::Forged));
    assert_eq!(open(signer(LEADER, 2), Domain::Frame, SUBJECT, before), Err(Cause::Forged));
    assert_eq!(open(signer(LEADER, 3), Domain::Frame, SUBJECT, before), Err(Cause::UnknownKey));
}

#[test]
fn each_identity_may_say_only_its_own_part() {
    for sample in samples() {
        assert_eq!(sample.check_authority(&sample.from), Ok(()));
        assert_eq!(sample.check_authority("somebody").unwrap_err().cause, Cause::Forged);
    }
    let [task, _, _, result, _, cancel, answer] = <[Frame; 7]>::try_from(samples()).unwrap().map(|sample| sample.body);
    // The leader checks an agent's request for a run against `may_start` later, since the frame does not show it.
    assert_eq!(frame("writer", LEADER, task.clone()).check_authority("writer"), Ok(()));
    let message = |sender: &str, recipient: &str| {
        let (sender, recipient) = (sender.to_owned(), recipient.to_owned());
        Body::Message(Box::new(super::Message { sender, recipient, ..Default::default() }))
    };
    let overreach = [
        ("reviewer", "writer", task.clone()),
        (OPERATOR, "writer", message(OPERATOR, "writer")),
        (LEADER, "writer", message(LEADER, "writer")),
        ("reviewer", "writer", message("reviewer", "researcher")),
        (OPERATOR, "writer", task),
        (OPERATOR, LEADER, result),
        ("writer", LEADER, cancel),
        ("writer", LEADER, answer),
    ];
    for (from, to, body) in overreach {
        assert_eq!(frame(from, to, body).check_authority(from).unwrap_err().cause, Cause::NotAllowed);
    }
}

#[test]
fn ids_sort_in_the_order_in_which_they_were_made() {
    let ids: Vec<String> = (0..1000).map(|_| new_id()).collect();
    assert!(ids.is_sorted_by(|a, b| a < b));
    assert_eq!(uuid::Uuid::parse_str(&ids[0]).unwrap().get_version_num(), 7);
}

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 32, 5, |inner| {
        let object = prop::collection::vec((any::<String>(), inner.clone()), 0..5).prop_map(Value::from_iter);
        prop_oneof![prop::collection::vec(inner, 0..5).prop_map(Value::from), object]
    })
}

/// Deriving a key takes far longer than a case does.
static KEYS: LazyLock<(Signer, Keyring)> = LazyLock::new(|| (signer(LEADER, 1), keyring(None)));

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_payload_survives_the_wire(input in any_json()) {
        let sealed = Sealed::seal(&KEYS.0, Domain::Frame, SUBJECT, task(input.clone()).encode());
        let opened = Sealed::open(&KEYS.1, Domain::Frame, SUBJECT, &sealed, Timestamp::default()).unwrap();
        prop_assert_eq!(Frame::decode(&opened.bytes).unwrap(), task(input));
    }

    #[test]
    fn no_changed_bit_passes_as_something_else(place: prop::sample::Index, bit in 0..8u8) {
        let bytes = samples()[0].encode();
        let mut sealed = Sealed::seal(&KEYS.0, Domain::Frame, SUBJECT, bytes.clone());
        let place = place.index(sealed.len());
        sealed[place] ^= 1 << bit;
        let opened = Sealed::open(&KEYS.1, Domain::Frame, SUBJECT, &sealed, Timestamp::default());
        prop_assert!(opened.map_or(true, |opened| opened.bytes == bytes && opened.signer == LEADER));
    }

    #[test]
    fn a_frame_that_is_cut_short_is_refused(sample in 0..7usize, length: prop::sample::Index) {
        let bytes = samples()[sample].encode();
        prop_assert_eq!(Frame::decode(&bytes[..length.index(bytes.len())]).unwrap_err().cause, Cause::Malformed);
    }

    #[test]
    fn noise_is_refused(noise: Vec<u8>) {
        prop_assert!(Frame::decode(&noise).is_err());
        prop_assert!(Sealed::open(&KEYS.1, Domain::Frame, SUBJECT, &noise, Timestamp::default()).is_err());
    }
}

#[test]
fn a_frame_that_needs_no_run_may_not_name_one_under_an_empty_root() {
    let rootless = edited(&samples()[4], |value| (value["root_id"], value["run_id"]) = (json!(""), json!("run-1")));
    assert_eq!(rootless.unwrap_err().cause, Cause::Malformed);
}

/// The bytes are read both as a frame and as the wrapper around one.
#[test]
fn fuzz_the_frame_decoder() {
    let (keyring, genuine) = (keyring(None), samples()[0].encode());
    let mut inputs: Vec<Vec<u8>> = samples().iter().chain(&samples_of_operations()).map(Frame::encode).collect();
    inputs.push(Sealed::seal(&signer(LEADER, 1), Domain::Frame, SUBJECT, genuine.clone()));
    inputs.push(together([genuine.clone(), Vec::new(), vec![1]].into_iter()).remove(0));
    let blob = json!({"blob": {"digest": digest(b"1"), "size": 1}});
    let usage = json!({"calls": 1, "input_tokens": 2, "output_tokens": 3, "model_ms": 4, "cost": 0.5});
    let violation = json!({"side": "input", "mismatches": [{"path": "$", "expected": "a", "actual": "b"}]});
    let error = json!({"class": "contract_violation", "message": "m", "code": "c", "violation": violation});
    let fuller = [
        ("RESULT", json!({"status": "failed", "error": error, "changes": blob, "metadata": {"usage": usage}})),
        ("TASK", json!({"input": blob, "target": "t", "origin": {"message_id": "a-1", "hops": 1}})),
        (
            "MESSAGE",
            json!({"id": "a-1", "sender": "a", "recipient": "b", "kind": "inform", "content": "c",
            "sent_tick": 1, "deliver_tick": 2, "hops": 0}),
        ),
    ];
    for (method, body) in fuller {
        let mut value: Value = codec::decode(&genuine).unwrap();
        (value["method"], value["body"]) = (json!(method), body);
        inputs.push(codec::encode(&value));
        Frame::decode(&codec::encode(&value)).unwrap();
    }
    crate::fuzz::fuzz("frames", inputs, |bytes| {
        if let Ok(sealed) = Sealed::open(&keyring, Domain::Frame, SUBJECT, bytes, Timestamp::default()) {
            assert_eq!((sealed.signer.as_str(), &sealed.bytes), (LEADER, &genuine), "a forgery verifies");
        }
        match Frame::decode(bytes) {
            Ok(frame) => {
                let again = frame.encode();
                assert_eq!(Frame::decode(&again).unwrap().encode(), again);
                let allowed = frame.check_authority(&frame.from).is_ok();
                format!("{} {allowed} {}", frame.body.method(), frame.timestamp)
            }
            Err(refusal) => {
                assert!(refusal.detail.len() < 3000);
                refusal.detail
            }
        }
    });
}
