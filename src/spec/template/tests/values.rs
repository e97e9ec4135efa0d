//! Tests that a value goes through a template unchanged, and that what JSON cannot hold is refused.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn any_string() -> impl Strategy<Value = String> {
    let awkward = vec![
        "",
        "$serde_json::private::RawValue",
        "$serde_json::private::Number",
        "{{ input }}",
        "{% x",
        "[1]",
        "a\n\n",
    ];
    prop_oneof![
        prop::sample::select(awkward).prop_map(str::to_owned),
        prop::collection::vec(any::<char>(), 0..8).prop_map(String::from_iter),
    ]
}

fn any_json() -> impl Strategy<Value = Value> {
    let edges =
        vec![json!(u64::MAX), json!(i64::MIN), json!(-0.0), json!(1.0), json!(1e21), json!(5e-324), json!(null)];
    let scalar = prop_oneof![
        prop::sample::select(edges),
        any::<bool>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(|bits| Value::from(f64::from_bits(bits))),
        any_string().prop_map(Value::from),
    ];
    scalar.prop_recursive(3, 24, 4, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((any_string(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(11), failure_persistence: None, ..ProptestConfig::default() })]

    /// Compares text, since `==` takes -0.0 for 0.0 and ignores the order of keys.
    #[test]
    fn any_json_goes_through_unchanged(value in any_json()) {
        let scope = Scope::default().with("input", &value);
        let render = |template: Value| scope.render(&template, defaults()).unwrap();
        let text = value.to_string();
        for whole in ["{{ input }}", "{{- input }}", "{{- input -}}", "{{ {'k': [input]}['k'][0] }}"] {
            prop_assert_eq!(&render(json!(whole)).to_string(), &text);
        }
        prop_assert_eq!(&render(json!({"": ["{{ input }}"]}))[""][0].to_string(), &text);
        prop_assert_eq!(&scope.items("[input]", defaults()).unwrap()[0].to_string(), &text);
        for json in ["{{ input | tojson }}", " {{ input | tojson(indent=2) }}"] {
            let read: Value = crate::json::parse(render(json!(json)).as_str().unwrap()).unwrap();
            prop_assert_eq!(&read.to_string(), &text);
        }
        let printed = value.as_str().unwrap_or(if value.is_null() { "" } else { &text });
        prop_assert_eq!(render(json!("<{{ input }}\n")), json!(format!("<{printed}\n")));
        prop_assert_eq!(scope.holds("input == input", defaults()), Ok(true));
    }
}

#[test]
fn what_json_cannot_hold_is_refused_with_its_path() {
    for (expression, words) in [
        ("[1, n ** 9]", "at $.to[1], the integer 1953125000000000000000000000000000"),
        ("'18446744073709551616' | int", "at $.to, the integer 18446744073709551616"),
        ("{'a b': 1e308 * n}", r#"at $.to["a b"], inf"#),
        ("1e308 / 1e-9 - 1e308 * n", "at $.to, NaN"),
        ("['inf' | float] | tojson", "at $[0], inf"),
        ("{'a': [input.gone]}", "at $.to.a[0], a value that is undefined"),
        ("{'a': input.gone} | tojson", "at $.a, a value that is undefined"),
        ("{input.gone: 1}", "at $.to, a key that is undefined"),
        ("[{1: 'a', '1': 'b'}]", r#"at $.to[0], two keys that are both "1""#),
        ("{true: 'a', 'true': 'b'} | tojson", r#"two keys that are both "true""#),
        ("0.123456789012345678901", "0.123456789012345678901, which does not fit"),
        ("1e999", "1e999, which does not fit"),
        ("'nan' | float", "to `float`"),
        ("'1e999' | float(0)", "to `float`"),
        ("'0.123456789012345678901' | float", "to `float`"),
        ("9007199254740993 | float", "to `float`"),
        ("['9007199254740993.0'] | map('int') | list", "to `int`"),
        ("'0.99999999999999999999' | int", "to `int`"),
        ("'nan' | int", "to `int`"),
        ("1e40 | int | string", "to `int`"),
        ("'many' | int", "invalid"),
    ] {
        let error = scope().render(&json!({"to": format!("{{{{ {expression} }}}}")}), SMALL).unwrap_err();
        assert!(matches!(&error, TemplateError::Invalid(why) if why.contains(words)), "{expression}: {error}");
        let in_text = scope().render(&json!(format!("Dear\n{{{{ {expression} }}}}")), SMALL);
        assert!(in_text.as_ref().is_err_and(|error| error.to_string().contains(expression)), "{in_text:?}");
        assert!(scope().holds(expression, SMALL).is_err(), "{expression}");
    }
}

#[test]
fn conversions_that_keep_the_number_work() {
    for (expression, expected) in [
        ("'18446744073709551615' | int", json!(u64::MAX)),
        ("['3.7' | int, -3.7 | int, '1e18' | int, 'many' | int(7)]", json!([3, -3, 1_000_000_000_000_000_000_u64, 7])),
        ("'1e500' | int(base=16)", json!(0x1e500)),
        ("['+007.' | float, '.5' | float, '19.99' | float, 2 | float, 1_000.5]", json!([7.0, 0.5, 19.99, 2.0, 1000.5])),
        ("n < 'inf' | float", json!(true)),
        ("(2 ** 70) | string", json!("1180591620717411303424")),
        ("[2 ** 70] | tojson", json!("[1180591620717411303424]")),
        ("{1: 'a', '2': 'b'}", json!({"1": "a", "2": "b"})),
        ("9007199254740993 == 9007199254740992 + n - n", json!(false)),
    ] {
        assert_eq!(scope().render(&json!(format!("{{{{ {expression} }}}}")), SMALL), Ok(expected), "{expression}");
    }
    assert_eq!(scope().render(&json!("{{-n}}"), SMALL), Ok(json!(-5000)));
}
