//! Streams a run's updates as server-sent events.
//!
//! An event's id is the number of results and the number of decisions that have been sent. Both come in the order of
//! the run's log, so the two counts are a position in that log. Once there has been text, the id also has the place of
//! its last stored batch. A client can therefore resume from an id on any replica of this server, and after any
//! restart.

use std::convert::Infallible;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::app::App;
use super::error::{ApiError, ApiResult, bad_request};
use super::extract::{Connected, Path, Query};
use super::runs::ReportBody;
use crate::bus::TextPosition;
use crate::client::outline::Notice;
use crate::client::{Update, Watch};
use crate::error::Error;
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
    let Some(position) = resume_from(&headers)? else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let start = Some((watch.after(position.results, position.decisions, position.text), position));
    let events = stream::unfold(start, |state| async move {
        let (watch, position) = state?;
        let (event, state) = next_event(watch, position).await;
        Some((event, state))
    });
    Ok(respond(app, events))
}

/// Streams only progress and text, and that the run has changed. It is for a reader that fetches the parts it shows.
pub(super) async fn changes(
    State(app): State<App>,
    Connected(client): Connected,
    Path(run): Path<String>,
    headers: HeaderMap,
) -> ApiResult<Response> {
    let watch = client.watch(&run).await.map_err(ApiError::from_run_lookup)?;
    let Some(position) = resume_from(&headers)? else { return Ok(StatusCode::NO_CONTENT.into_response()) };
    let start =
        ChangeStream { watch: watch.after(0, 0, position.text), seen: 0, is_catching_up: position.text.is_none() };
    Ok(respond(app, stream::unfold(Some(start), |changes| async move { Some(changes?.next_event().await) })))
}

/// The position that `Last-Event-ID` names, or `None` after the last event. A browser's `EventSource` connects again
/// whenever a stream ends, until it gets the status 204.
fn resume_from(headers: &HeaderMap) -> ApiResult<Option<Position>> {
    match headers.get("last-event-id").map(|id| id.to_str().unwrap_or("?")) {
        None | Some("") => Ok(Some(Position::default())),
        Some(DONE) => Ok(None),
        Some(id) => Position::parse(id).map(Some).ok_or_else(|| bad_request("Last-Event-ID is not the id of an event")),
    }
}

fn respond(app: App, events: impl Stream<Item = Event> + Send + 'static) -> Response {
    // The stream opens with a comment, because a proxy holds the headers back until there is a body, and a pending run
    // has no event yet.
    let events = stream::iter([Event::default().comment("open")]).chain(events).map(Ok::<_, Infallible>);
    let events = Sse::new(events.take_until(app.stopping.cancelled_owned())).keep_alive(KeepAlive::default());
    ([("x-accel-buffering", "no")], events).into_response()
}

struct ChangeStream {
    watch: Watch,
    seen: usize,
    /// Whether the text that was stored before the stream began is still being read.
    is_catching_up: bool,
}

impl ChangeStream {
    /// Waits for the next event. Returns it with the stream, or with `None` if it is the last.
    async fn next_event(mut self) -> (Event, Option<Self>) {
        let data = loop {
            match self.watch.next_notice(&mut self.seen).await {
                Ok(Notice::Progress(update)) if self.is_of_the_past(&update) => {}
                Ok(Notice::Progress(update)) => break to_json(&update),
                Ok(Notice::Changed) => {
                    self.is_catching_up = false;
                    break to_json(&json!({"type": "changed"}));
                }
                Ok(Notice::Ended) => return (Event::default().id(DONE).data(to_json(&json!({"type": "done"}))), None),
                Err(error) => return (error_event(error), None),
            }
        };
        let position = Position { text: self.watch.text_position(), ..Position::default() };
        (Event::default().id(position.to_id()).data(data), Some(self))
    }

    /// Whether an update has text of a task that had ended before the stream began. A long list has much of that.
    fn is_of_the_past(&self, update: &Update) -> bool {
        match update {
            Update::Progress { task_id: Some(task_id), .. } | Update::Reset { task_id, .. } => {
                self.is_catching_up && self.watch.is_task_closed(task_id)
            }
            _ => false,
        }
    }
}

fn error_event(error: Error) -> Event {
    let error = ApiError::from(error);
    Event::default().data(to_json(&EventData { fields: error.body(), r#type: EventType::Error }))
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
        Err(error) => return (error_event(error), None),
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
