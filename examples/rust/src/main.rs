//! Summarizes an article by its first sentence.

use muster::{Failure, Reply, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, JsonSchema)]
struct Article {
    body: String,
}

#[derive(Debug, Serialize, JsonSchema)]
struct Summary {
    text: String,
}

#[tokio::main]
async fn main() -> Result<(), muster::Error> {
    muster::agent("summarize").serve(summarize).await
}

async fn summarize(task: Task<Article>) -> Result<Reply<Summary>, Failure> {
    task.progress(0.5, "reading");
    let mut sentences = task.input.body.trim().split_inclusive(['.', '!', '?']);
    let first = sentences.next().ok_or(Failure::permanent("the article is empty"))?;
    Ok(Reply::new(Summary { text: first.to_owned() }))
}

#[cfg(test)]
mod tests {
    use muster::testing::Trial;

    use super::*;

    #[tokio::test]
    async fn the_summary_is_the_first_sentence() {
        let article = Article { body: "Bees dance. The dance tells other bees where to fly.".to_owned() };
        let outcome = Trial::new(article).run(summarize).await;
        assert_eq!(outcome.result.unwrap().output.text, "Bees dance.");
    }
}
