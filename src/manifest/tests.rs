//! A mistake in a manifest is refused with its line and a remedy.

use super::{Project, from_text};
use crate::contract::Catalog;

/// Three lines, so that what a case adds starts on the fourth.
const AGENT: &str = "name = 'test'\n[agents.writer]\nexec = ['cat']\n";
/// Three more.
const STEP: &str = "[[workflows.flow.steps]]\nid = 'draft'\nagent = 'writer'\n";

#[track_caller]
fn assert_refused(text: &str, line: usize, words: &str) {
    let Err(error) = from_text(text, Catalog::default()) else { panic!("accepted:\n{text}") };
    let said = format!("{} {}", error.message(), error.remedy().unwrap_or_default());
    assert!(said.starts_with(&format!("muster.toml:{line}:")) && said.contains(words), "{said}\nfor:\n{text}");
}

#[test]
fn a_bad_key_of_an_agent() {
    for (key, words) in [
        ("timout = '5m'", "did you mean `timeout`"),
        ("timeout = 'soon'", "soon"),
        ("timeout = '0s'", "no time"),
        ("timeout = '${MUSTER_TEST_UNSET}'", "not set"),
        ("concurrency = 0", "whole number from 1"),
        ("replicas = -1", "a whole number"),
        ("stdout = 'txt'", "did you mean `text`"),
        ("accepts = 'article@1'", "add contracts/article/"),
        ("accepts = 1", "a list of strings"),
        ("secrets = ['KEY=value']", "not a variable's name"),
        ("exec = ['cat']", "duplicate"),
        ("description = unquoted", "quote"),
        ("description", "key with no value, expected `=`"),
        ("description =\u{a0}'x'", "U+00A0"),
        ("[agents.other]", "exactly one kind"),
        ("[agent.other]", "did you mean `agents`"),
    ] {
        assert_refused(&format!("{AGENT}{key}\n"), 4, words);
    }
    assert_refused(&AGENT.replace("['cat']", "'cat file'"), 3, "a list");
    assert_refused(&AGENT.replace("writer", "leader"), 2, "taken");
    assert_refused(&AGENT.replace("writer", "'a.b'"), 2, "a.b");
    assert_refused("", 1, "`name` is missing");
}

#[test]
fn a_bad_key_of_a_step() {
    for (key, words) in [
        ("foreach = 'input'", "did you mean `for_each`"),
        ("needs = ['drat']", "did you mean `draft`"),
        ("needs = ['draft']", "needs itself"),
        ("needs = 'draft'", "a list"),
        ("input = '{{ item }}'", "reads `item`"),
        ("input = '{{ steps.draft.output }}'", "only the steps that it needs"),
        ("input = '{{ input'", "Jinja"),
        ("when = 'input =='", "Jinja"),
        ("max_parallel = 2", "without `for_each`"),
        ("gate = { retry_below = 60 }", "as 0.6"),
        ("gate = { retry_below = '0.5' }", "a number"),
        ("gate = 0.5", "a table"),
        ("gate = { retry_below = 0.5, fallback = 'writr' }", "did you mean `writer`"),
        ("gate = { retry_below = 0.5, fallback = { agnet = 'writer' } }", "did you mean `agent`"),
        ("revise = { max = 2 }", "add `while`"),
        ("approve = 'afterwards'", "did you mean `after`"),
        ("approve = true", "before"),
    ] {
        assert_refused(&format!("{AGENT}{STEP}{key}\n"), 7, words);
    }
    assert_refused(&format!("{AGENT}{STEP}{STEP}"), 8, "two steps");
    assert_refused(&format!("{AGENT}{}", STEP.replace("writer", "writr")), 6, "did you mean `writer`");
    assert_refused(&format!("{AGENT}{}", STEP.replace("writer", "flow")), 4, "runs itself");
    assert_refused(&format!("{AGENT}{}", STEP.replace("[[", "[").replace("]]", "]")), 4, "a list");
}

#[test]
fn a_bad_limit() {
    for (key, words) in [("lease = '1ms'", "at least"), ("leas = '1s'", "`lease`"), ("items = 'x'", "a whole number")] {
        assert_refused(&format!("{AGENT}[limits]\n{key}\n"), 5, words);
    }
}

#[test]
fn defaults_are_as_documented_and_secrets_are_not_read_on_loading() {
    let system = from_text(&format!("{AGENT}env.KEY = '${{MUSTER_TEST_UNSET}}'\n"), Catalog::default()).unwrap();
    let agent = &system.agents["writer"];
    assert_eq!((agent.replicas, agent.concurrency, agent.max_attempts, agent.timeout.0.as_secs()), (1, 8, 3, 300));
    assert_eq!(agent.env["KEY"], "${MUSTER_TEST_UNSET}");
}

#[test]
fn a_misplaced_contract_file_is_named() {
    for (file, text, words) in [
        ("article/v1.json", "{}", "neither a version nor a migration"),
        ("article/2-to-1.json", "{}", "neither a version nor a migration"),
        ("article/1-to-2.json", r#"{"steps": []}"#, "does not exist"),
        ("article/1.0.0.json", r#"{"$ref": "other.json"}"#, "other.json"),
    ] {
        let root = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(root.path().join("contracts/article")).unwrap();
        std::fs::write(root.path().join("contracts").join(file), text).unwrap();
        std::fs::write(root.path().join("muster.toml"), AGENT).unwrap();
        let error = Project::load(&root.path().join("muster.toml")).err().unwrap();
        assert!(error.message().contains(file) && error.message().contains(words), "{error}");
    }
}
