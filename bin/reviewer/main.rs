//! `muster-reviewer`: checks each statement of a draft against the lines that it cites.
//!
//! `source` reads the cited lines and has `compare` match their words with the statement's. `text` checks that the
//! brief says only what its statements say. If the agent has a model, `model` then asks it about the meaning.

#[path = "../brief/citation.rs"]
mod citation;
#[cfg(test)]
#[path = "../brief/contract_file.rs"]
mod contract_file;
#[path = "../brief/draft.rs"]
mod draft;
#[path = "../brief/folder.rs"]
mod folder;
#[path = "../brief/markup/mod.rs"]
mod markup;
#[path = "../brief/review.rs"]
mod review;
#[path = "../brief/sentences.rs"]
mod sentences;

mod compare;
mod model;
mod source;
#[cfg(test)]
mod tests;
mod text;

use muster::{Failure, Reply, Task};

use compare::Objection;
use draft::Draft;
use review::{Fault, Reason, Review, Verdict};
use source::Source;

/// A statement in which no check has found a fault so far.
struct Passed {
    /// Its place among the draft's statements.
    index: usize,
    source: Source,
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), muster::Error> {
    muster::agent("reviewer").serve(review).await
}

async fn review(task: Task<Draft>) -> Result<Reply<Review>, Failure> {
    let root = folder::locate(&task)?;
    let draft = &task.input;
    let total = draft.statements.len();
    let model = task.model();
    let mut reasons = Vec::new();
    let mut passed = Vec::new();
    for (index, statement) in draft.statements.iter().enumerate() {
        let citation = &statement.citation;
        task.progress(index as f64 / total as f64, format!("checking {citation}"));
        match source::check(&root, statement, model.is_some()) {
            Ok(source) => passed.push(Passed { index, source }),
            Err(Objection { fault, why }) => reasons.push(reason_against(draft, index, fault, &why)),
        }
    }
    if let Err(detail) = text::check(draft) {
        reasons.push(Reason { fault: Fault::TextMismatch, detail, citation: None });
    }
    // The model can add to the faults that code has found, and cannot take one away.
    if let Some(model) = model
        && !passed.is_empty()
    {
        reasons.extend(model::check(&model, draft, &mut passed).await?);
    }
    let agreement: f64 = passed.iter().fold(0.0, |sum, Passed { source, .. }| sum + source.agreement);
    let confirmed: Vec<_> =
        passed.iter().map(|Passed { index, .. }| draft.statements[*index].citation.source()).collect();

    let verdict = if reasons.is_empty() { Verdict::Approved } else { Verdict::NeedsRevision };
    let (summary, confidence) = match total {
        // With nothing cited there is nothing to confirm, so the review is no surer than the draft.
        0 if reasons.is_empty() => ("The draft says that it has no answer.".to_owned(), draft.confidence),
        0 => ("The draft cites nothing.".to_owned(), 0.0),
        _ => {
            // A fault in the brief as a whole counts as one more statement, with no agreement.
            let checks = total + reasons.iter().filter(|reason| reason.citation.is_none()).count();
            (format!("{} of {total} statements agree with their sources.", confirmed.len()), agreement / checks as f64)
        }
    };
    let review = Review { verdict, summary, reasons, withdrawn: draft.withdrawn.clone() };
    Ok(Reply::new(review).confidence(confidence).sources(confirmed))
}

fn reason_against(draft: &Draft, index: usize, fault: Fault, why: &str) -> Reason {
    let citation = &draft.statements[index].citation;
    Reason { fault, detail: format!("statement {} ({citation}): {why}", index + 1), citation: Some(citation.clone()) }
}
