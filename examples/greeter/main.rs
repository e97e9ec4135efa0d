//! A typed agent that takes two major versions of its contract, and sees only the newer.

use muster::{Failure, Reply, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// `person@1`, which only the migration sees.
#[derive(Deserialize)]
struct OldPerson {
    name: String,
}

/// Somebody to greet.
#[derive(Serialize, Deserialize, JsonSchema)]
struct Person {
    given: String,
    family: Option<String>,
}

/// What to say to them.
#[derive(Serialize, JsonSchema)]
struct Greeting {
    text: String,
}

#[tokio::main]
async fn main() -> Result<(), muster::Error> {
    muster::agent("greeter").migrate("person", 1, 2, split_name).serve(greet).await
}

/// A migration file can move a field, but it cannot cut one in two.
fn split_name(old: OldPerson) -> Result<Person, String> {
    let mut words = old.name.split_whitespace().map(str::to_owned);
    Ok(Person { given: words.next().ok_or("the name is blank")?, family: words.next_back() })
}

async fn greet(task: Task<Person>) -> Result<Reply<Greeting>, Failure> {
    let Person { given, family } = &task.input;
    let text = match family {
        Some(family) => format!("Good day, {given} of the {family} family."),
        None => format!("Hello, {given}."),
    };
    Ok(Reply::new(Greeting { text }))
}
