//! No pair is called compatible while a payload of the writer fails the reader.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::Value;

use super::generate::Generator;
use crate::contract::diff::{Verdict, diff};
use crate::contract::schema::{Node, Schema};

const PAYLOADS: usize = 40;

/// Directions that were put to the test: their schemas differ, and the writer had a valid payload.
#[derive(Debug, Default)]
struct Tally {
    safe: u32,
    safe_if_declared: u32,
    /// Called incompatible, and a payload did fail. This shows that the payloads can find a break.
    confirmed: u32,
    payloads: u32,
}

/// Whether every field of `value` is declared by a subschema that applies to it. Shares no logic with the diff.
fn only_declared(nodes: &[Node<'_>], value: &Value) -> bool {
    let mut readings = vec![Vec::new()];
    for node in nodes {
        readings = combine(&readings, &applying(*node, value));
    }
    readings.iter().any(|parts| match value {
        Value::Object(fields) => fields.iter().all(|(name, field)| {
            let requires = |part: &Node<'_>| part.list("required").any(|listed| listed.json() == name);
            let children: Vec<_> = parts.iter().flat_map(|part| part.field(name)).collect();
            let typed_entry = children.iter().any(|child| child.json().get("type").is_some());
            (typed_entry || parts.iter().any(|part| part.property(name).is_some() || requires(part)))
                && only_declared(&children, field)
        }),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .all(|(at, item)| only_declared(&parts.iter().filter_map(|part| part.item(at)).collect::<Vec<_>>(), item)),
        _ => true,
    })
}

/// The subschemas that apply to `value`, once for each choice among the union branches that accept it.
fn applying<'a>(node: Node<'a>, value: &Value) -> Vec<Vec<Node<'a>>> {
    let mut readings = vec![vec![node]];
    for part in node.target().into_iter().chain(node.list("allOf")) {
        readings = combine(&readings, &applying(part, value));
    }
    for union in ["anyOf", "oneOf"].into_iter().filter(|union| node.get(union).is_some()) {
        let branches = node.list(union).filter(|branch| branch.accepts(value));
        readings = combine(&readings, &branches.flat_map(|branch| applying(branch, value)).collect::<Vec<_>>());
    }
    readings
}

fn combine<'a>(left: &[Vec<Node<'a>>], right: &[Vec<Node<'a>>]) -> Vec<Vec<Node<'a>>> {
    left.iter().flat_map(|a| right.iter().map(move |b| [&a[..], b].concat())).collect()
}

fn try_pair(seed: u64, tally: &mut Tally) -> Result<(), TestCaseError> {
    let mut generator = Generator::new(seed);
    let old = generator.document();
    let mut new = old.clone();
    (0..=seed % 3).for_each(|_| generator.mutate(&mut new));
    // An edit can leave a schema that is defined as itself.
    let (Ok(old), Ok(new)) = (Schema::compile(old), Schema::compile(new)) else { return Ok(()) };
    let diff = diff(&old, &new);
    let payloads: Vec<_> =
        [old.json(), new.json()].iter().cycle().take(PAYLOADS).map(|root| generator.payload(root, root, 5)).collect();
    for (writer, reader, verdict) in [(&old, &new, diff.new_reads_old), (&new, &old, diff.old_reads_new)] {
        let mut sent: Vec<_> = payloads.iter().filter(|payload| writer.accepts(payload)).collect();
        if verdict == Verdict::SafeIfDeclared {
            sent.retain(|payload| only_declared(&[writer.root()], payload));
        }
        let failing = sent.iter().find(|payload| !reader.accepts(payload));
        if let Some(payload) = failing {
            prop_assert!(
                !verdict.is_compatible(),
                "{verdict:?}\nwriter {}\nreader {}\n{payload}",
                writer.json(),
                reader.json()
            );
            prop_assert!((1..=10).contains(&reader.check(payload).unwrap_err().len()), "{}\n{payload}", reader.json());
            tally.confirmed += 1;
        } else if !sent.is_empty() && !diff.changes.is_empty() && verdict.is_compatible() {
            *if verdict == Verdict::Safe { &mut tally.safe } else { &mut tally.safe_if_declared } += 1;
            tally.payloads += sent.len() as u32;
        }
        for payload in sent.into_iter().take(3) {
            let mut filled = payload.clone();
            writer.fill_defaults(&mut filled);
            prop_assert!(writer.accepts(&filled), "defaults broke {payload} under {}", writer.json());
        }
    }
    Ok(())
}

/// `PROPTEST_CASES` raises the number of pairs.
#[test]
fn no_compatible_pair_has_a_failing_payload() {
    let cases = Config::default().cases.max(1500);
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..Config::default()
    };
    let tally = RefCell::new(Tally::default());
    if let Err(failure) = TestRunner::new(config).run(&any::<u64>(), |seed| try_pair(seed, &mut tally.borrow_mut())) {
        panic!("{failure}");
    }
    let tally = tally.into_inner();
    println!("{cases} pairs: {tally:?}");
    assert!(tally.safe > cases / 8 && tally.safe_if_declared > cases / 75 && tally.confirmed > cases / 8, "{tally:?}");
}
