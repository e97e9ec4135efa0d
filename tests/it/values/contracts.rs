//! Values and contracts.

use serde_json::json;

use crate::support::{System, assert_has, completed};

#[test]
fn a_right_value_passes_and_a_refusal_gives_the_true_cause() {
    let contract = json!({"properties": {
        "took": {"type": "string", "format": "duration"},
        "at": {"type": "string", "format": "date-time"},
        "price": {"multipleOf": 0.01},
        "id": {"maximum": u64::MAX - 1},
        "page": {"pattern": r"^(?!\s*$)(?:(?!<script).)*$"},
    }});
    let manifest = "agents.echo = { exec = ['cat'], accepts = 'sale@1', produces = 'sale@1' }";
    let system = System::with_files(manifest, &[("contracts/sale/1.0.0.json", &contract.to_string())]);
    let _processes = system.start(&["echo"]);
    let sale = json!({"took": "-P1DT1.5S", "at": "2025-01-02T03:04:05+02:00", "price": 19.99, "id": u64::MAX - 1});
    assert_eq!(completed(system.run("echo", sale.clone())), sale);

    for (input, words) in [
        (json!({"at": "2025-01-02T03:04:05"}), ["$.at", "lacks a time zone"]),
        (json!({"id": u64::MAX}), ["$.id", "at most 18446744073709551614"]),
        (json!({"page": "a".repeat(1_200_000)}), ["$.page", "the engine reached its limit"]),
    ] {
        system.write("input.json", input.to_string());
        assert_has(&system.muster(&["run", "echo", "--input", "@input.json"]).expect(2).stderr, &words);
    }
}
