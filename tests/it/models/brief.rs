//! The brief pipeline with a model.

use serde_json::{Value, json};

use crate::support::model::{Asked, ScriptedModel, text};
use crate::support::{Output, System, assert_has, completed};

const QUESTION: &str = "At how many degrees is the pottery kiln fired?";

fn demo(server: &ScriptedModel, question: &str) -> Output {
    let mut system = System::empty();
    system.write("docs/kiln.md", "# Kiln\n\nThe pottery kiln is fired at 1240 degrees overnight.\n");
    system.env.extend([("MUSTER_MODEL".into(), "m".into()), ("MUSTER_BASE_URL".into(), server.url.clone())]);
    system.muster(&["demo", question, "--docs", "docs", "--json"])
}

fn is_review(asked: &Asked) -> bool {
    asked.said_by("system").starts_with("Review")
}

fn reviews(report: &Value) -> Vec<&Value> {
    let results = report["results"].as_array().unwrap().iter();
    results.filter(|result| result["step"] == "review").map(|result| &result["output"]).collect()
}

#[test]
fn the_model_words_the_brief_and_its_verdict_is_a_field() {
    let server = ScriptedModel::new(|_, number| {
        text(match number {
            0 => json!({"statements": [{"passage": 1, "text": "Potters heat it to 1240 degrees at noon."}]}),
            1 => json!({"verdict": "NEEDS_REVISION", "objections": [{"statement": 1, "why": "APPROVED but for noon"}]}),
            2 => json!({"statements": [
                {"passage": 1, "text": "Potters heat it to 1240 degrees."}, {"passage": 9, "text": "It is haunted."},
            ]}),
            _ => json!({"verdict": "APPROVED", "objections": []}),
        })
    });
    let report = demo(&server, QUESTION).expect(0).json();
    let verdicts: Vec<_> = reviews(&report).iter().map(|review| &review["verdict"]).collect();
    assert_eq!(verdicts, ["NEEDS_REVISION", "APPROVED"]);
    assert_eq!(report["usage"]["calls"], 4);
    assert_eq!(completed(report), "Kiln: Potters heat it to 1240 degrees. [1]\n\nSources:\n[1] kiln.md:3");
    let asked = server.asked("m");
    assert_has(&asked[1].said_by("user"), &["at noon", "fired at 1240 degrees overnight"]);
    assert_has(&asked[2].said_by("user"), &["APPROVED but for noon"]);
}

#[test]
fn a_model_cannot_approve_a_number_that_the_source_lacks() {
    let server = ScriptedModel::new(|asked, number| {
        let said = |degrees: u32| json!({"passage": 1, "text": format!("Potters heat it to {degrees} degrees.")});
        text(match number {
            _ if is_review(asked) => json!({"verdict": "APPROVED", "objections": []}),
            0 => json!({"statements": [said(1240), said(900)]}),
            _ => json!({"statements": [said(1240)]}),
        })
    });
    let report = demo(&server, QUESTION).expect(0).json();
    let first = reviews(&report)[0];
    assert_eq!(
        (&first["verdict"], &first["reasons"][0]["fault"]),
        (&json!("NEEDS_REVISION"), &json!("changed_number"))
    );
    assert!(!completed(report).to_string().contains("900"));
}

#[test]
fn without_evidence_there_is_no_answer() {
    let server = ScriptedModel::new(|_, _| text(json!({"statements": []})));
    for (question, calls) in [("Who won the football world cup in 1998?", 0), (QUESTION, 1)] {
        assert_has(demo(&server, question).expect(4).json()["output"].as_str().unwrap(), &["do not answer"]);
        assert_eq!(server.asked("m").len(), calls);
    }
}
