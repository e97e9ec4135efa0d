//! Tests of the writer without a model.

use muster::testing::Trial;

use super::citation::Citation;
use super::findings::Claim;
use super::review::{Fault, Reason, Verdict};
use super::*;

fn claim(text: &str, line: usize, confidence: f64) -> Claim {
    let citation = Citation { file: "guide.md".to_owned(), line, end_line: line + 1 };
    Claim { text: text.to_owned(), topic: "Server".to_owned(), citation, confidence }
}

/// A review that faults the draft's first statement.
fn objection(draft: &Draft) -> Option<Review> {
    let citation = Some(draft.statements[0].citation.clone());
    let reasons = vec![Reason { fault: Fault::Unsupported, detail: "no".to_owned(), citation }];
    Some(Review {
        verdict: Verdict::NeedsRevision,
        summary: String::new(),
        reasons,
        withdrawn: draft.withdrawn.clone(),
    })
}

async fn brief(claims: &[Claim], feedback: Option<Review>) -> Reply<Draft> {
    let findings = Findings {
        question: "Which port?".to_owned(),
        claims: claims.to_vec(),
        confidence: claims[0].confidence,
        unknown_words: vec!["port".to_owned()],
        notes: Vec::new(),
    };
    Trial::new(Assignment { findings, feedback }).run(write).await.result.unwrap()
}

#[test]
fn contracts_match_the_types() {
    contract_file::assert_current::<Assignment>("assignment");
    contract_file::assert_current::<Draft>("draft");
}

#[tokio::test]
async fn every_statement_is_marked_and_listed() {
    let reply = brief(&[claim("It uses 8080.", 3, 0.9), claim("Change it:\n    port = 1", 7, 0.8)], None).await;
    let expected =
        "Server: It uses 8080. [1]\n\nChange it: [2]\n    port = 1\n\nSources:\n[1] guide.md:3-4\n[2] guide.md:7-8";
    assert_eq!(reply.output.text, expected);
    assert_eq!(reply.sources, ["guide.md:3", "guide.md:7"]);
    assert!(!reply.partial);
}

#[tokio::test]
async fn a_brief_has_about_150_words() {
    let claims: Vec<_> = (1..12).map(|line| claim(&"word ".repeat(30), line, 0.9)).collect();
    assert_eq!(brief(&claims, None).await.output.text.matches("word").count(), 150);
}

#[tokio::test]
async fn weak_evidence_is_not_quoted() {
    let reply = brief(&[claim("Wine is sweet.", 3, 0.49)], None).await;
    let text = &reply.output.text;
    assert!(reply.partial && reply.output.statements.is_empty());
    assert!(text.contains("do not answer") && text.contains("\"port\"") && !text.contains("Wine"), "{text}");
}

#[tokio::test]
async fn a_faulted_statement_is_replaced_and_never_returns() {
    let claims = [claim(&"first ".repeat(140), 3, 0.9), claim("Second.", 7, 0.6)];
    let first = brief(&claims, None).await.output;
    assert!(!first.text.contains("Second"));

    let second = brief(&claims, objection(&first)).await.output;
    assert!(second.text.contains("Second") && !second.text.contains("first"));
    assert_eq!(second.confidence, 0.6);

    let third = brief(&claims, objection(&second)).await;
    assert!(third.partial && third.output.statements.is_empty());
    assert!(third.output.text.contains("did not pass review"));
}
