//! Tests of the version and the order of deployment that a change needs.

use semver::Version;
use serde_json::{Value, json};

use crate::contract::diff::diff;
use crate::contract::diff::version_bump::{Bump, Judgement, Order};
use crate::contract::schema::fixtures::{closed, object, schema, with};

fn base() -> Value {
    object(json!({"a": {"type": "string"}}), &[])
}

fn judge(new: &Value, version: Option<&str>) -> Judgement {
    let version = version.map(|text| Version::parse(text).unwrap());
    diff(&schema(base()), &schema(new.clone())).judge(Some(&Version::new(1, 2, 0)), version.as_ref())
}

#[test]
fn each_kind_of_change_gets_its_bump_and_its_order() {
    let described = with(base(), "description", json!("words"));
    let grown = object(json!({"a": {"type": "string"}, "b": {"type": "string"}}), &[]);
    let required = with(base(), "required", json!(["a"]));
    let removed = object(json!({}), &[]);
    let undecided = with(base(), "not", json!({"required": ["z"]}));
    let replaced = closed(json!({"b": {}}), &["b"]);
    let cases = [
        (&base(), Some("1.2.0"), Bump::None, Some(true), Order::Either, true),
        (&described, Some("1.2.0"), Bump::Patch, Some(false), Order::Either, true),
        (&described, Some("1.2.1"), Bump::Patch, Some(true), Order::Either, true),
        (&grown, Some("1.2.1"), Bump::Minor, Some(false), Order::Either, true),
        (&grown, Some("1.3.0"), Bump::Minor, Some(true), Order::Either, true),
        (&grown, Some("1.1.0"), Bump::Minor, Some(false), Order::Either, true),
        (&grown, Some("2.0.0"), Bump::Minor, Some(true), Order::Consumers, true),
        (&required, Some("1.3.0"), Bump::Major, Some(false), Order::Producers, false),
        (&required, Some("2.0.0"), Bump::Major, Some(true), Order::Migration, true),
        (&removed, None, Bump::Major, None, Order::Consumers, false),
        (&undecided, Some("1.3.0"), Bump::Major, Some(false), Order::Producers, false),
        (&undecided, Some("2.0.0"), Bump::Major, Some(true), Order::Migration, true),
        (&replaced, None, Bump::Major, None, Order::Migration, false),
    ];
    for (new, version, needs, version_ok, order, ok) in cases {
        let found = judge(new, version);
        assert_eq!(
            (found.needs, found.version_ok, found.deploy_first, found.ok),
            (needs, version_ok, order, ok),
            "{new} {version:?}"
        );
    }
    assert_eq!(
        judge(&grown, Some("1.2.1")).summary,
        "Compatible, as long as writers send only declared fields. \
         1.2.1 is the wrong version: call it 1.3.0. Deploy in either order."
    );
}
