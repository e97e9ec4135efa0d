//! The Rust side of `make bench`: a no-op agent, a client that makes runs, and the same two on bare JetStream.

mod bare;
mod measure;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use muster::{Client, Failure, Reply, Request, RunFilter, RunStatus, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use measure::{Outcome, measure};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Serialize, Deserialize, JsonSchema)]
struct Parcel {
    text: String,
}

/// 256 bytes as JSON.
fn parcel() -> Value {
    json!({"text": "x".repeat(256 - r#"{"text":""}"#.len())})
}

#[tokio::main]
async fn main() -> Outcome<()> {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let figures = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["agent", name] => return Ok(muster::agent(name).serve(pass_on).await?),
        ["bare-worker"] => return bare::work().await,
        ["bare", count, in_flight] => bare::ask(parcel().to_string(), count.parse()?, in_flight.parse()?).await?,
        ["runs", target, count, in_flight] => {
            let (client, input) = (Client::connect().await?, parcel());
            let run = async |_| match client.run(Request::new(target, input.clone())).await? {
                report if report.status == RunStatus::Complete && report.output == input => Ok(()),
                report => Err(format!("run {} went wrong: {}", report.run_id, report.summary).into()),
            };
            measure(count.parse()?, in_flight.parse()?, run).await?
        }
        ["submit", target, count] => {
            let client = Client::connect().await?;
            measure(count.parse()?, 64, async |_| Ok(client.submit(Request::new(target, parcel())).await.map(drop)?)).await?
        }
        ["labelled", target, count, customers] => {
            let (client, customers) = (Client::connect().await?, customers.parse::<usize>()?);
            let customer = |number: usize| (number % customers).to_string();
            let request = |number| Request::new(target, parcel()).label("customer", customer(number));
            measure(count.parse()?, 256, async |number| Ok(client.run(request(number)).await.map(drop)?)).await?
        }
        ["find", count, customers] => {
            let (client, customers) = (Client::connect().await?, customers.parse::<usize>()?);
            let find = async |_| {
                let filter = RunFilter::new().label("customer", fastrand::usize(..customers).to_string());
                match client.runs(&filter, None, 20).await?.runs.len() {
                    3 => Ok(()),
                    found => Err(format!("{filter:?} finds {found} runs").into()),
                }
            };
            measure(count.parse()?, 1, find).await?
        }
        _ => return Err("usage: load agent NAME | runs TARGET COUNT IN_FLIGHT | submit TARGET COUNT | labelled TARGET COUNT CUSTOMERS | find COUNT CUSTOMERS | bare-worker | bare COUNT IN_FLIGHT".into()),
    };
    println!("{figures}");
    Ok(())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    sleep_ms: u64,
    /// Prints the time of each start.
    announce: bool,
    /// How often it passes its input through the agent `pass`.
    calls: u32,
    /// The shortest and the longest time for a durable sleep. It prints how late it goes on.
    sleep_secs: Option<(f64, f64)>,
}

async fn pass_on(task: Task<Parcel>) -> Result<Reply<Parcel>, Failure> {
    let config: Config = task.config()?;
    if config.announce {
        println!("{}", SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs_f64());
    }
    if config.sleep_ms > 0 {
        tokio::time::sleep(Duration::from_millis(config.sleep_ms)).await;
    }
    if let Some((shortest, longest)) = config.sleep_secs {
        let plan = async { Ok((SystemTime::now(), shortest + fastrand::f64() * (longest - shortest))) };
        let (began, seconds): (SystemTime, f64) = task.once("plan", plan).await?;
        task.sleep("nap", Duration::from_secs_f64(seconds)).await?;
        println!("late {}", began.elapsed()?.as_secs_f64() - seconds);
    }
    let mut passed = None;
    for _ in 0..config.calls {
        passed = Some(task.call("pass", "pass", passed.as_ref().unwrap_or(&task.input)).await?);
    }
    Ok(Reply::new(passed.unwrap_or(task.input)))
}
