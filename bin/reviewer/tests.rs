//! Tests of the reviewer without a model.

use std::fs;

use muster::testing::Trial;
use serde_json::json;
use tempfile::TempDir;

use super::citation::Citation;
use super::draft::Statement;
use super::*;

const GUIDE: &str = "# Server\n\nThe server **usually** listens on port `8080`.\nIt does not log passwords.\n\n\
                     Readers wait for writers before they start.\n";

fn draft(text: &str, file: &str, line: usize, end_line: usize) -> Draft {
    let citation = Citation { file: file.to_owned(), line, end_line };
    Draft {
        question: "How does the server work?".to_owned(),
        answered: true,
        text: format!("Server: {text} [1]\n\nSources:\n[1] {citation}"),
        statements: vec![Statement { text: text.to_owned(), topic: "Server".to_owned(), citation }],
        confidence: 0.9,
        withdrawn: Vec::new(),
    }
}

async fn faults(draft: Draft) -> Vec<Fault> {
    let parent = TempDir::new().unwrap();
    let docs = parent.path().join("docs");
    fs::create_dir(&docs).unwrap();
    fs::write(docs.join("guide.md"), GUIDE).unwrap();
    fs::write(parent.path().join("other.md"), GUIDE).unwrap();
    std::os::unix::fs::symlink("../other.md", docs.join("link.md")).unwrap();
    let review = Trial::new(draft).config(json!({ "docs": docs })).run(review).await.result.unwrap().output;
    assert_eq!(review.verdict == Verdict::Approved, review.reasons.is_empty());
    review.reasons.iter().map(|reason| reason.fault).collect()
}

#[test]
fn the_contract_matches_the_type() {
    contract_file::assert_current::<Review>("review");
}

#[tokio::test]
async fn a_faithful_statement_is_approved() {
    for text in ["The server usually listens on port 8080. It does not log passwords.", "It doesn't log passwords."] {
        assert_eq!(faults(draft(text, "guide.md", 3, 4)).await, [], "{text}");
    }
}

#[test]
fn agreement_falls_as_the_wording_departs() {
    let agreement = |text| compare::compare(text, &["The server listens on port 8080 today."]).unwrap();
    assert_eq!(agreement("The server listens on port 8080 today."), 1.0);
    assert!((0.5..1.0).contains(&agreement("It listens on port 8080.")));
}

#[test]
fn cited_lines_are_read_with_the_blocks_around_them() {
    let docs = TempDir::new().unwrap();
    let root = docs.path().canonicalize().unwrap();
    let text = "---\r\na: 1\r\n---\r\n# Server\r\n\r\n> | Name | Default |\r\n> |---|---|\r\n> | port | 80 |\r\n";
    fs::write(root.join("guide.md"), text).unwrap();
    let agrees = |line| {
        let draft = draft("Name: port; Default: 80.", "guide.md", line, line);
        source::check(&root, &draft.statements[0], false).is_ok()
    };
    assert_eq!([7, 8].map(agrees), [false, true]);
}

#[tokio::test]
async fn an_altered_statement_is_faulted() {
    for (text, fault) in [
        ("The server usually listens on port 8081.", Fault::ChangedNumber),
        ("The server usually listens on port -8080.", Fault::ChangedNumber),
        ("It does log passwords.", Fault::ChangedNegation),
        ("Readers never wait for writers before they start.", Fault::ChangedNegation),
        ("Readers wait for writers after they start.", Fault::Unsupported),
        ("Writers wait for readers before they start.", Fault::Unsupported),
        ("The server listens on port 8080.", Fault::Unsupported),
        ("It does not log passwords. The moon is made of cheese.", Fault::Unsupported),
    ] {
        assert_eq!(faults(draft(text, "guide.md", 3, 6)).await, [fault], "{text}");
    }
}

#[tokio::test]
async fn a_bad_citation_is_faulted() {
    for (file, line, end_line, fault) in [
        ("guide.md", 6, 6, Fault::Unsupported),
        ("guide.md", 2, 2, Fault::Unsupported),
        ("guide.md", 3, 7, Fault::LinesOutOfRange),
        ("guide.md", 4, 3, Fault::LinesOutOfRange),
        ("gone.md", 3, 4, Fault::UnreadableFile),
        ("../other.md", 3, 4, Fault::OutsideFolder),
        ("/other.md", 3, 4, Fault::OutsideFolder),
        ("link.md", 3, 4, Fault::OutsideFolder),
    ] {
        assert_eq!(faults(draft("It does not log passwords.", file, line, end_line)).await, [fault], "{file}:{line}");
    }
}

#[tokio::test]
async fn the_text_and_topic_are_checked_too() {
    let good = draft("It does not log passwords.", "guide.md", 3, 4);
    for (from, to) in [("does not", "does"), ("[1]\n", "[1] Trust me.\n"), ("guide.md", "other.md")] {
        let text = good.text.replace(from, to);
        assert_eq!(faults(Draft { text, ..good.clone() }).await, [Fault::TextMismatch], "{to}");
    }
    let mut misplaced = Draft { text: good.text.replace("Server", "Client"), ..good };
    misplaced.statements[0].topic = "Client".to_owned();
    assert_eq!(faults(misplaced).await, [Fault::WrongTopic]);
}

#[tokio::test]
async fn an_admitted_lack_of_an_answer_ends_the_loop() {
    let empty = Draft { statements: Vec::new(), ..draft("It is 8080.", "guide.md", 3, 4) };
    let text = "The documents do not answer this question.".to_owned();
    assert_eq!(faults(Draft { answered: false, text, ..empty.clone() }).await, []);
    assert_eq!(faults(empty).await, [Fault::TextMismatch]);
}
