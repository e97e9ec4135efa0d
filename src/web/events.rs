//! Streams a run's updates as server-sent events.
//!
//! An event's id is the number of results and the number of decisions that have been sent. Both come in the order of
//! the run's log, so the two counts are a position in that log. Once there has been text, the id also has the place of
//! its last stored batch. A client can therefore resume from an id on any replica of this server, and after any restart.

use std::convert::Infallible;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::app::App;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query};
use super::runs::ReportBody;
use crate::bus::TextPosition;
use crate::client::{Update, Watch};
use crate::protocol::Timestamp;

/// The id of the last event.
const DONE: &str = "done";

/// How far a client has read. As an event's id it is `<results>-<decisions>`, and then any `-<sequence>-<time>`.
#[derive(Clone, Copy, Default)]
struct Position {
    results: usize,
    decisions: usize,
    text: Option<TextPosition>,
}

impl Position {
    fn parse(id: &str) -> Option<Self> {
        let numbers: Vec<u64> = id.split('-').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let (results, decisions, text) = match numbers[..] {
            [results, decisions] => (results, decisions, None),
            [results, decisions, sequence, time] => {
                (results, decisions, Some(TextPosition { sequence, stored_at: Timestamp::from_micros(time) }))
            }
            _ => return None,
        };
        Some(Self { results: results.try_into().ok()?, decisions: decisions.try_into().ok()?, text })
    }

    fn to_id(self) -> String {
        let text = self
            .text
            .map(|text| format!("-{}-{}", text.sequence, text.stored_at.since(Timestamp::default()).as_micros()));
        format!("{}-{}{}", self.results, self.decisions, text.unwrap_or_default())
    }
}

#[derive(Deserialize)]
pub(super) struct Options {
    through_waits: Option<bool>,
}

pub(super) async fn stream(
    State(app): State<App>,
    Connected(client): Connected,
    Path(run): Path<String>,
    Query(Options { through_waits }): Query<Options>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let watch = client.watch(&run).await.map_err(ApiError::from_run_lookup)?;
    let watch = if through_waits.unwrap_or(true) { watch.through_waits() } else { watch };
    let position = match headers.get("last-event-id").map(|id| id.to_str().unwrap_or("?")) {
        None | Some("") => Position::default(),
        // A browser's `EventSource` connects again whenever a stream ends, until it gets the status 204.
        Some(DONE) => return Ok(StatusCode::NO_CONTENT.into_response()),
        Some(id) => Position::parse(id).ok_or_else(|| bad_request("Last-Event-ID is not the id of an event"))?,
    };
    let start = Some((watch.after(position.results, position.decisions, position.text), position));
    let events = stream::unfold(start, |state| async move {
        let (watch, position) = state?;
        let (event, state) = next_event(watch, position).await;
        Some((Ok::<_, Infallible>(event), state))
    });
    // The stream opens with a comment, because a proxy holds the headers back until there is a body, and a pending run
    // has no event yet.
    let events = stream::iter([Ok(Event::default().comment("open"))]).chain(events);
    let events = Sse::new(events.take_until(app.stopping.cancelled_owned())).keep_alive(KeepAlive::default());
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

/// The `data` of one event. Besides `type`, it has the keys of a Step, a Result, a Decision, a Report or a Problem.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Event", bound = "")]
pub(super) struct EventData<T> {
    #[serde(flatten)]
    #[schemars(skip)]
    fields: T,
    r#type: EventType,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[expect(dead_code, reason = "an `Update` writes the first five itself")]
enum EventType {
    Step,
    Progress,
    Reset,
    Result,
    Decision,
    Done,
    Error,
}

fn to_json(data: &impl Serialize) -> String {
    serde_json::to_string(data).expect("an update is valid JSON")
}

/// Waits for the next event. Returns it with the state for the event after it, or with `None` if it is the last.
async fn next_event(mut watch: Watch, mut position: Position) -> (Event, Option<(Watch, Position)>) {
    let update = match watch.next().await {
        Ok(update) => update,
        Err(error) => {
            let error = ApiError::from(error);
            let data = to_json(&EventData { fields: error.body(), r#type: EventType::Error });
            return (Event::default().data(data), None);
        }
    };
    match &update {
        Update::Result(_) => position.results += 1,
        Update::Decision(_) => position.decisions += 1,
        Update::Step(_) => {}
        Update::Progress { .. } | Update::Reset { .. } => position.text = watch.text_position(),
        Update::Done(report) => {
            let data = to_json(&EventData { fields: ReportBody::new(report), r#type: EventType::Done });
            // A run that only waits goes on later, and so may its stream.
            let id = if report.status.is_finished() { DONE.to_owned() } else { position.to_id() };
            return (Event::default().id(id).data(data), None);
        }
    }
    (Event::default().id(position.to_id()).data(to_json(&update)), Some((watch, position)))
}
