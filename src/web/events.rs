//! A run's updates as server-sent events.
//!
//! Results and decisions each come in the order of the log, so the two counts are a position in it. That is an event's
//! id. It holds on any replica of this server, and after any restart.

use std::convert::Infallible;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::Serialize;

use super::App;
use super::extract::{Connected, Path, malformed};
use super::problem::{Problem, Reply};
use super::runs::linked;
use crate::client::{Update, Watch};

/// The id of the last event.
const DONE: &str = "done";

#[derive(Clone, Copy, Default)]
struct Position {
    results: usize,
    decisions: usize,
}

impl Position {
    fn parse(id: &str) -> Option<Self> {
        let (results, decisions) = id.split_once('-')?;
        Some(Self { results: results.parse().ok()?, decisions: decisions.parse().ok()? })
    }
}

pub(super) async fn stream(
    State(app): State<App>,
    Connected(client): Connected,
    Path(run): Path<String>,
    headers: HeaderMap,
) -> Reply<Response> {
    let watch = client.watch(&run).await.map_err(Problem::unknown_run)?.through_waits();
    let position = match headers.get("last-event-id").map(|id| id.to_str().unwrap_or("?")) {
        None | Some("") => Position::default(),
        // This is what stops an `EventSource` from connecting again.
        Some(DONE) => return Ok(StatusCode::NO_CONTENT.into_response()),
        Some(id) => Position::parse(id).ok_or_else(|| malformed("Last-Event-ID is not the id of an event"))?,
    };
    let start = Some((watch.after(position.results, position.decisions), position));
    let events = stream::unfold(start, |state| async move {
        let (watch, position) = state?;
        let (event, state) = next(watch, position).await;
        Some((Ok::<_, Infallible>(event), state))
    });
    // A proxy holds the headers back until there is a body, and a pending run has nothing to say.
    let events = stream::iter([Ok(Event::default().comment("open"))]).chain(events);
    let events = Sse::new(events.take_until(app.stopping.cancelled_owned())).keep_alive(KeepAlive::default());
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

/// The `data` of one event. Besides `type`, it has the keys of a Step, a Result, a Decision, a Report or a Problem.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Event", bound = "")]
pub(super) struct Tagged<T> {
    #[serde(flatten)]
    #[schemars(skip)]
    fields: T,
    r#type: EventType,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(dead_code, reason = "an `Update` writes the first four itself")]
enum EventType {
    Step,
    Progress,
    Result,
    Decision,
    Done,
    Error,
}

fn text(data: &impl Serialize) -> String {
    serde_json::to_string(data).expect("an update is valid JSON")
}

/// The next event, and where to go on from unless it is the last.
async fn next(mut watch: Watch, mut position: Position) -> (Event, Option<(Watch, Position)>) {
    let update = match watch.next().await {
        Ok(update) => update,
        Err(error) => {
            let problem = Problem::from(error);
            return (Event::default().data(text(&Tagged { fields: problem.body(), r#type: EventType::Error })), None);
        }
    };
    match &update {
        Update::Result(_) => position.results += 1,
        Update::Decision(_) => position.decisions += 1,
        Update::Step(_) | Update::Progress { .. } => {}
        Update::Done(report) => {
            return (
                Event::default().id(DONE).data(text(&Tagged { fields: linked(report), r#type: EventType::Done })),
                None,
            );
        }
    }
    let id = format!("{}-{}", position.results, position.decisions);
    (Event::default().id(id).data(text(&update)), Some((watch, position)))
}
