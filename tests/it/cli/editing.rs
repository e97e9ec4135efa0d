//! `muster schema` and `muster completions`, outside any project.

use std::process::Command;

use serde_json::json;

use crate::support::{System, assert_has};

#[test]
fn the_schema_accepts_a_manifest_and_refuses_a_misspelt_key() {
    let schema = System::empty().muster(&["schema"]).expect(0).json();
    let validator = jsonschema::validator_for(&schema).unwrap();
    assert!(validator.is_valid(&json!({"name": "a", "agents": {"b": {"exec": ["cat"], "timeout": "1m"}}})));
    assert!(!validator.is_valid(&json!({"name": "a", "agents": {"b": {"exec": ["cat"], "timout": "1m"}}})));
}

#[test]
fn bash_completes_commands_options_and_values() {
    let system = System::empty();
    system.write("muster.bash", system.muster(&["completions", "bash"]).expect(0).stdout);
    let complete = |line: &str| {
        let script = r#"source ./muster.bash
            read -r -a registered <<< "$(complete -p muster)"
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
            "${registered[-2]}" muster "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
            echo "${COMPREPLY[@]}""#;
        let mut bash = Command::new("bash");
        let done =
            bash.args(["-c", script, "bash"]).args(line.split(' ')).current_dir(system.path("")).output().unwrap();
        assert_eq!(String::from_utf8_lossy(&done.stderr), "");
        String::from_utf8(done.stdout).unwrap().trim().to_owned()
    };
    assert_eq!(complete("muster lo"), "logs");
    assert_eq!(complete("muster runs ret"), "retry");
    assert_eq!(complete("muster logs RUN --st"), "--step");
    assert_eq!(complete("muster runs list --js"), "--json");
    assert_eq!(complete("muster completions z"), "zsh");
    assert_eq!(complete("muster sup"), "", "a hidden command is offered");

    for shell in ["zsh", "fish"] {
        assert_has(&system.muster(&["completions", shell]).expect(0).stdout, &["muster", "escalations"]);
    }
    assert_has(&system.muster(&["completions", "csh"]).expect(2).stderr, &["bash", "zsh"]);
}
