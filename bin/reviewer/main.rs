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
mod judge;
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
    let (total, model) = (draft.statements.len(), task.model());
    let (mut reasons, mut sound) = (Vec::new(), Vec::new());
    for (index, statement) in draft.statements.iter().enumerate() {
        let citation = &statement.citation;
        task.progress(index as f64 / total as f64, format!("checking {citation}"));
        match source::check(&root, statement, model.is_some()) {
            Ok(source) => sound.push((index, source)),
            Err((fault, why)) => reasons.push(against(draft, index, fault, &why)),
        }
    }
    if let Err(detail) = text::check(draft) {
        reasons.push(Reason { fault: Fault::TextMismatch, detail, citation: None });
    }
    // The model can add to the faults that code has found, and cannot take one away.
    if let Some(model) = model.filter(|_| !sound.is_empty()) {
        reasons.extend(judge::judge(&model, draft, &mut sound).await?);
    }
    let agreement: f64 = sound.iter().fold(0.0, |sum, (_, source)| sum + source.agreement);
    let confirmed: Vec<_> = sound.iter().map(|(index, _)| draft.statements[*index].citation.source()).collect();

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

fn against(draft: &Draft, index: usize, fault: Fault, why: &str) -> Reason {
    let citation = &draft.statements[index].citation;
    Reason { fault, detail: format!("statement {} ({citation}): {why}", index + 1), citation: Some(citation.clone()) }
}
