//! `muster-researcher`: finds the passages of a folder of documents that answer a question.
//!
//! `corpus` reads the folder, `query` finds the key words of the question, `rank` scores every passage against them,
//! and `claims` quotes the best passages. `english` holds the word lists. The modules in `bin/brief` are shared with
//! the writer and the reviewer.

#[path = "../brief/citation.rs"]
mod citation;
#[cfg(test)]
#[path = "../brief/contract_file.rs"]
mod contract_file;
#[path = "../brief/findings.rs"]
mod findings;
#[path = "../brief/folder.rs"]
mod folder;
#[path = "../brief/markup/mod.rs"]
mod markup;
#[path = "../brief/sentences.rs"]
mod sentences;

mod claims;
mod corpus;
mod english;
mod query;
mod rank;
#[cfg(test)]
mod tests;

use muster::{Failure, Reply, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use corpus::Corpus;
use findings::{ANSWER_THRESHOLD, Findings};
use query::{MAX_TERMS, Query};

/// A question for the documents.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Question {
    /// The question, in English.
    #[schemars(length(min = 1), pattern(r"\S"))]
    question: String,
    /// Also match misspelt and partial words, and look further around each passage.
    #[serde(default)]
    wide: bool,
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), muster::Error> {
    muster::agent("researcher").serve(research).await
}

async fn research(task: Task<Question>) -> Result<Reply<Findings>, Failure> {
    let Question { question, wide } = &task.input;
    task.progress(0.1, "reading the documents");
    let Corpus { files, mut notes } = Corpus::load(&folder::locate(&task)?)?;

    let passages: usize = files.iter().map(|file| file.document.passages.len()).sum();
    task.progress(0.6, format!("ranking {passages} passages from {} files", files.len()));
    let mut query = Query::new(question, *wide);
    match query.terms.len() {
        0 => notes.push("the question has only common words, so there was nothing to search for".to_owned()),
        MAX_TERMS => notes.push(format!("only the first {MAX_TERMS} key words of the question were searched for")),
        _ => {}
    }
    let ranking = rank::rank(&files, &mut query);
    let claims = claims::select(&ranking, &mut query);

    let confidence = claims.iter().map(|claim| claim.confidence).fold(0.0, f64::max);
    let mut sources = Vec::new();
    if confidence >= ANSWER_THRESHOLD {
        sources.extend(claims.iter().map(|claim| claim.citation.source()));
    }
    let unknown_words = ranking.unknown_words;
    let findings = Findings { question: question.clone(), claims, confidence, unknown_words, notes: notes.clone() };
    let mut reply = Reply::new(findings).confidence(confidence).sources(sources);
    for note in notes {
        reply = reply.caveat(note);
    }
    Ok(reply)
}
