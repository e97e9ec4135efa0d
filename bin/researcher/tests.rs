//! Tests of the researcher on small folders.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use muster::testing::Trial;
use serde_json::json;
use tempfile::TempDir;

use super::*;

const GUIDE: &str = "# Server\n\nThe server listens on port 8080. It logs every request.\n\n## Backups\n\n\
                     They run each night at two.\n\nOld ones are kept for 30 days.\n\n## Settings\n\n\
                     | Name | Default |\n|---|---|\n| timeout | 45 s |\n| workers | 4 |\n";

fn folder(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    folder
}

async fn attempt(docs: &Path, question: &str, wide: bool) -> Result<Reply<Findings>, Failure> {
    let input = Question { question: question.to_owned(), wide };
    Trial::new(input).config(json!({ "docs": docs })).run(research).await.result
}

async fn ask(docs: &TempDir, question: &str) -> Findings {
    attempt(docs.path(), question, false).await.unwrap().output
}

#[test]
fn contracts_match_the_types() {
    contract_file::assert_current::<Question>("question");
    contract_file::assert_current::<Findings>("findings");
}

#[tokio::test]
async fn one_small_file_answers_from_prose_headings_and_tables() {
    let docs = folder(&[("guide.md", GUIDE.as_bytes())]);
    for (question, line, answer) in [
        ("Which port does the server listen on?", 3, "8080"),
        ("How long are backups kept?", 9, "30 days"),
        ("What is the default timeout?", 15, "45 s"),
    ] {
        let reply = attempt(docs.path(), question, false).await.unwrap();
        assert_eq!(reply.sources[0], format!("guide.md:{line}"), "{question}");
        assert!(reply.output.claims[0].text.contains(answer), "{question}");
    }
}

#[tokio::test]
async fn sharing_words_with_the_documents_is_no_answer_even_in_a_wide_search() {
    let docs = folder(&[("guide.md", GUIDE.as_bytes())]);
    for question in ["Do port workers run at night?", "How much should I tip the server?", "What is it?", "???"] {
        let reply = attempt(docs.path(), question, true).await.unwrap();
        assert!(reply.output.confidence < ANSWER_THRESHOLD, "{question}: {}", reply.output.confidence);
        assert!(reply.sources.is_empty());
    }
    assert_eq!(ask(&docs, "Which port does Postgres use?").await.unknown_words, ["Postgres"]);
}

#[tokio::test]
async fn a_wide_search_finds_what_a_slip_hid() {
    let docs = folder(&[("guide.md", GUIDE.as_bytes())]);
    let question = "What is the default timeuot?";
    let wide = attempt(docs.path(), question, true).await.unwrap().output;
    assert!(ask(&docs, question).await.confidence < ANSWER_THRESHOLD);
    assert!(wide.confidence >= ANSWER_THRESHOLD && wide.claims[0].text.contains("45 s"), "{wide:?}");
    assert!(wide.confidence < ask(&docs, "What is the default timeout?").await.confidence);
}

#[tokio::test]
async fn every_encoding_reads_like_a_clean_file() {
    let text = "Hours\r\n=====\r\n\r\nThe café opens at nine.\r\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = text.chars().map(|c| c as u8).collect();
    for bytes in [format!("\u{feff}{text}").into_bytes(), utf16, latin1] {
        let claims = ask(&folder(&[("mes notes/Café.RST", &bytes)]), "When does the cafe open?").await.claims;
        assert_eq!((claims[0].topic.as_str(), claims[0].text.as_str()), ("Hours", "The café opens at nine."));
        assert_eq!(claims[0].citation.source(), "mes notes/Café.RST:4");
    }
}

#[tokio::test]
async fn what_is_no_document_is_skipped() {
    let stray: &[u8] = b"The server listens on port 1.";
    let outside = folder(&[("a.md", stray)]);
    let docs = folder(&[
        ("guide.md", GUIDE.as_bytes()),
        ("logo.txt", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\x01"),
        (".git/a.md", stray),
        ("target/a.md", stray),
        ("web/node_modules/a.md", stray),
    ]);
    symlink(docs.path(), docs.path().join("web/loop")).unwrap();
    symlink(outside.path(), docs.path().join("away")).unwrap();
    let findings = ask(&docs, "Which port does the server listen on?").await;
    assert_eq!(findings.claims.iter().map(|claim| claim.citation.source()).collect::<Vec<_>>(), ["guide.md:3"]);
    assert_eq!(
        findings.notes,
        ["skipped away: a link that leaves the folder", "skipped logo.txt: not text in UTF-8, UTF-16 or Latin-1"]
    );
}

#[tokio::test]
async fn a_missing_or_empty_folder_names_cause_and_remedy() {
    let docs = folder(&[("empty.md", b"")]);
    for (path, cause) in [(docs.path().join("gone"), "cannot open"), (docs.path().to_owned(), "no document with text")]
    {
        let failure = format!("{:?}", attempt(&path, "Why?", false).await.err());
        assert!(failure.contains(cause) && failure.contains("config.docs"), "{failure}");
    }
}

#[tokio::test]
async fn a_bare_cross_reference_is_followed() {
    let glossary = "# TTL\n\nSee time to live.\n\n# Time to live\n\nHow long a cached record stays valid.\n";
    let findings = ask(&folder(&[("glossary.md", glossary.as_bytes())]), "What is the TTL?").await;
    let quoted: Vec<_> = findings.claims.iter().map(|claim| (claim.text.as_str(), claim.citation.line)).collect();
    assert_eq!(quoted, [("See time to live.", 3), ("How long a cached record stays valid.", 7)]);
}
