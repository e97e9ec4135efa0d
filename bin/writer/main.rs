//! `muster-writer`: composes a cited brief from the researcher's findings.
//!
//! Without a model, `compose` chooses claims and quotes them. With one, `model` has it choose and word the statements.
//! In both cases `compose` lays out the text and its citations.

#[path = "../brief/citation.rs"]
mod citation;
#[cfg(test)]
#[path = "../brief/contract_file.rs"]
mod contract_file;
#[path = "../brief/draft.rs"]
mod draft;
#[path = "../brief/findings.rs"]
mod findings;
#[path = "../brief/review.rs"]
mod review;

mod compose;
mod model;
#[cfg(test)]
mod tests;

use muster::{Failure, Reply, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use draft::Draft;
use findings::Findings;
use review::Review;

/// What to write a brief from.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Assignment {
    findings: Findings,
    /// The review of the previous draft; null in the first round.
    #[serde(default)]
    feedback: Option<Review>,
}

#[tokio::main]
pub(crate) async fn main() -> Result<(), muster::Error> {
    muster::agent("writer").serve(write).await
}

async fn write(task: Task<Assignment>) -> Result<Reply<Draft>, Failure> {
    let Assignment { findings, feedback } = &task.input;
    task.progress(0.5, if feedback.is_some() { "revising the brief" } else { "composing the brief" });
    let draft = match task.model() {
        Some(model) => model::compose(&model, findings, feedback.as_ref()).await?,
        None => compose::compose(findings, feedback.as_ref()),
    };

    let sources: Vec<_> = draft.statements.iter().map(|statement| statement.citation.source()).collect();
    let Draft { answered, confidence, .. } = draft;
    let withdrawn = draft.withdrawn.clone();
    let mut reply = Reply::new(draft).confidence(confidence).sources(sources);
    for citation in withdrawn {
        reply = reply.caveat(format!("left out {citation}, which the review could not confirm"));
    }
    Ok(if answered { reply } else { reply.partial().caveat("no answer was found in the documents") })
}
