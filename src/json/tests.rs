//! Tests that a JSON value is either kept exactly or refused with its path.

use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;

fn refusal(text: &str) -> String {
    match parse::<Value>(text) {
        Err(ParseError::LossyValue(lossy)) => lossy.to_string(),
        other => panic!("{text} gave {other:?}"),
    }
}

#[test]
fn a_number_that_fits_is_kept() {
    for (literal, value) in [
        ("18446744073709551615", json!(u64::MAX)),
        ("-9223372036854775808", json!(i64::MIN)),
        ("9007199254740993", json!(9_007_199_254_740_993_u64)),
        ("1.50000000000000000000000", json!(1.5)),
        ("1E+22", json!(1e22)),
        ("5e-324", json!(5e-324)),
        ("0e999", json!(0.0)),
        ("0.30000000000000004", json!(0.1 + 0.2)),
        // As C's `%.17g` writes it.
        ("0.10000000000000001", json!(0.1)),
    ] {
        assert_eq!(parse::<Value>(literal).unwrap(), value, "{literal}");
        assert_eq!(exact_number(literal), Some(Ok(value.as_number().unwrap().clone())));
    }
}

#[test]
fn a_number_that_would_be_rounded_is_refused_with_its_path() {
    for literal in [
        "18446744073709551616",
        "-9223372036854775809",
        "100000000000000000000",
        "9007199254740993.0",
        "99999999999999.99",
        "0.1234567890123456789",
        "1e999",
        "1e-999",
        "1e99999999999999999999",
        "3e-324",
    ] {
        let said = refusal(&format!(r#"{{"a": [true, {{"b c": {literal}}}]}}"#));
        assert!(said.starts_with(r#"at $.a[1]["b c"], "#) && said.contains(literal), "{said}");
    }
}

#[test]
fn what_only_looks_like_a_number_is_none() {
    for text in ["", "-", "007", "+1", "1.", ".5", "1e", "1,5", " 1", "0x10", "NaN", "١"] {
        assert_eq!(exact_number(text), None, "{text}");
    }
    assert_eq!(parse::<Value>(r#"["\\", "18446744073709551617 \" NaN"]"#).unwrap()[0], "\\");
}

#[test]
fn what_json_cannot_hold_is_named() {
    assert_eq!(refusal(r#"{"x": [NaN]}"#), "at $.x[0], NaN is not a number that JSON has; send null or a string");
    assert!(refusal(r#"{"x": "cut \ud83d"}"#).starts_with(r"at $.x, \ud83d is half of a surrogate pair"));
    assert!(refusal(r#"{"x": {"\ude00": 1}}"#).starts_with(r"at $.x, \ude00 is half"));
    assert!(refusal(r#"[{"a": 1, "b": {"a": 2}, "\u0061": 3}]"#).starts_with("at $[0].a, the key is given twice"));
    assert_eq!(parse::<Value>(r#"{"a": 1, "a":1, "b": "\ud83d\ude00 \\ud83d"}"#).unwrap()["b"], r"😀 \ud83d");
}

#[test]
fn broken_text_is_left_to_the_parser() {
    for text in ["", "[1,]", "{\"a\" 1}", "\"\\", "\"\\u12", "order 18446744073709551617", &"[".repeat(100_000)] {
        assert!(matches!(parse::<Value>(text), Err(ParseError::Invalid(_))), "{text}");
    }
}

#[test]
fn halves_are_replaced_and_pairs_stay() {
    let replaced = replace_half_surrogates(br#""\ud83d \ud83d\ud83d\ude00 \\ud83d \ude00""#);
    assert_eq!(parse::<String>(replaced).unwrap(), "\u{fffd} \u{fffd}😀 \\ud83d \u{fffd}");
}

#[test]
fn the_keys_that_serde_json_may_take_for_syntax_are_data() {
    for key in ["$serde_json::private::RawValue", "$serde_json::private::Number"] {
        let value = json!([{key: "1"}]);
        assert_eq!(parse::<Value>(value.to_string()).unwrap(), value, "a dependency has turned on a feature");
        assert_eq!(parse::<Decoded>(value.to_string()).unwrap().value, value);
        assert_eq!(find_misread_by_serde(&value), None);
    }
}

#[test]
fn a_rust_float_that_is_not_finite_is_refused_with_its_path() {
    #[derive(serde::Serialize)]
    enum Scores {
        ById(BTreeMap<u32, Vec<Option<f32>>>),
    }
    let scores = |score| Scores::ById(BTreeMap::from([(7, vec![None, Some(score)])]));
    assert_eq!(to_value(&scores(0.5)).unwrap(), json!({"ById": {"7": [null, 0.5]}}));
    assert!(to_value(&scores(f32::NAN)).unwrap_err().to_string().starts_with("at $.ById.7[1], NaN is not"));
    assert!(to_value(&f64::NEG_INFINITY).is_err());
}

#[test]
fn a_type_that_reads_something_else_than_it_writes_is_found_out() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Order {
        #[serde(rename(serialize = "orderId"), default)]
        order_id: u32,
        tags: std::collections::HashSet<u32>,
    }
    let orders = |order_id| vec![Order { order_id, tags: (0..50).collect() }];
    assert_eq!(check_round_trip(&orders(0)), Ok(()));
    assert!(check_round_trip(&orders(7)).unwrap_err().starts_with("would come back changed at $[0].orderId;"));
}

#[test]
fn only_the_places_that_matter_are_refused() {
    let text = br#"{"a": NaN, "a": "\ud83d", "outputs": 1e999, "output": [0, 1e999]}"#;
    assert_eq!(check_where(text, |path| is_in_field(path, "output")).unwrap_err().path, "$.output[1]");
    assert_eq!(check_where(text, |_| false), Ok(()));
}

proptest! {
    #[test]
    fn every_float_passes_however_a_program_writes_it(bits: u64) {
        let float = f64::from_bits(bits);
        prop_assume!(float.is_finite());
        for literal in [json!(float).to_string(), format!("{float:?}"), format!("{float:.16e}")] {
            prop_assert_eq!(parse::<f64>(&literal).unwrap().to_bits(), bits);
        }
    }

    #[test]
    fn no_text_makes_the_scanner_panic(text in r#"([\[\]{}:," ]|\\u?|d83d|de00|-?[0-9]{1,20}|[.e]|NaN|é){0,30}"#) {
        let is_json = serde_json::from_str::<Value>(&text).is_ok();
        prop_assert!(is_json || parse::<Value>(&text).is_err());
        prop_assert_eq!(replace_half_surrogates(text.as_bytes()).len(), text.len());
    }
}
