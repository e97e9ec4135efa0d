//! `muster-reviewer`: checks each statement of a draft against the lines that it cites.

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
mod source;
#[cfg(test)]
mod tests;
mod text;

use muster::{Failure, Reply, Task};

use draft::Draft;
use review::{Fault, Reason, Review, Verdict};

#[tokio::main]
async fn main() -> Result<(), muster::Error> {
    muster::agent("reviewer").serve(review).await
}

async fn review(task: Task<Draft>) -> Result<Reply<Review>, Failure> {
    let (root, draft) = (folder::locate(&task)?, &task.input);
    let total = draft.statements.len();
    let (mut reasons, mut confirmed, mut agreement) = (Vec::new(), Vec::new(), 0.0);
    for (index, statement) in draft.statements.iter().enumerate() {
        let citation = &statement.citation;
        task.progress(index as f64 / total as f64, format!("checking {citation}"));
        match source::check(&root, statement) {
            Ok(share) => {
                agreement += share;
                confirmed.push(citation.source());
            }
            Err((fault, why)) => {
                let detail = format!("statement {} ({citation}): {why}", index + 1);
                reasons.push(Reason { fault, detail, citation: Some(citation.clone()) });
            }
        }
    }
    if let Err(detail) = text::check(draft) {
        reasons.push(Reason { fault: Fault::TextMismatch, detail, citation: None });
    }

    let verdict = if reasons.is_empty() { Verdict::Approved } else { Verdict::NeedsRevision };
    let (summary, confidence) = match total {
        // With nothing cited there is nothing to confirm, so the review is no surer than the draft.
        0 if reasons.is_empty() => ("The draft says that it has no answer.".to_owned(), draft.confidence),
        0 => ("The draft cites nothing.".to_owned(), 0.0),
        _ => {
            let checks = total + reasons.iter().filter(|reason| reason.citation.is_none()).count();
            (format!("{} of {total} statements agree with their sources.", confirmed.len()), agreement / checks as f64)
        }
    };
    let review = Review { verdict, summary, reasons, withdrawn: draft.withdrawn.clone() };
    Ok(Reply::new(review).confidence(confidence).sources(confirmed))
}
