//! `muster send`, `messages`, `memory` and `tick`: the commands for messages between agents.

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Args;
use serde_json::json;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, one_line, print_json, print_line, print_table};
use crate::cli::system::{Connection, finish_pending_work, wait_until_idle};
use crate::client::MessageReport;
use crate::error::{Error, ErrorKind, Result};
use crate::mail::{Mailer, Occasion, SendContext, Talk};
use crate::protocol::{MessageKind, id_of, new_id};
use crate::spec::HumanDuration;

#[derive(Args)]
pub(crate) struct SendArgs {
    /// The agent to tell
    to: String,
    /// What to say
    content: String,
    /// The agent to speak as; its key must be in .muster/keys/ or MUSTER_KEY_FILE
    #[arg(long, value_name = "AGENT")]
    from: String,
    /// inform, question or reply [default: reply with --reply-to, else inform]
    #[arg(long, value_parser = |text: &str| serde_json::from_value::<MessageKind>(text.into()).map_err(|error| error.to_string()))]
    kind: Option<MessageKind>,
    /// The id of the message that this answers
    #[arg(long, value_name = "ID")]
    reply_to: Option<String>,
    /// Hold it back for this long
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    after: Option<HumanDuration>,
    /// Hold it back until the logical clock has moved on this far
    #[arg(long, value_name = "N", conflicts_with = "at_tick")]
    after_ticks: Option<u64>,
    /// Hold it back until the logical clock says this
    #[arg(long, value_name = "TICK")]
    at_tick: Option<u64>,
    /// Wait this long for a reply, and print it; exit 3 if none comes
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    wait: Option<HumanDuration>,
}

#[derive(Args)]
pub(crate) struct MessagesArgs {
    /// One message, with the cause and the trace of each event
    id: Option<String>,
    /// Only messages from or to this agent
    #[arg(long, conflicts_with = "id")]
    agent: Option<String>,
    /// How many
    #[arg(long, value_name = "N", default_value = "20")]
    limit: NonZeroUsize,
}

#[derive(Args)]
pub(crate) struct TickArgs {
    /// How far to move the clock; 0 only reads it
    #[arg(default_value = "1")]
    by: u64,
    /// Wait up to this long until the messages that are due are consumed and no run is running; else exit 3
    #[arg(long, value_name = "DURATION", value_parser = HumanDuration::parse)]
    wait: Option<HumanDuration>,
}

pub(crate) async fn send(globals: &Globals, args: SendArgs) -> Result<Exit> {
    let project = globals.project()?;
    project.system.agent(&args.from)?;
    let SendArgs { to, content, from, kind, reply_to, after, after_ticks, at_tick, wait } = args;
    let kind = kind.unwrap_or(if reply_to.is_some() { MessageKind::Reply } else { MessageKind::Inform });
    let talk = json!(Talk {
        to,
        kind,
        content,
        reply_to,
        after_seconds: after.map(|after| after.0.as_secs_f64()),
        after_ticks,
        at_tick
    });
    Connection::with_identity(project, &from, async |connection| {
        connection.start_programs("").await?;
        let bus = connection.client.bus.clone();
        let project = connection.client.project.clone();
        bus.provisioning().wait_until_done(Duration::from_secs(10)).await?;
        let mailer = Mailer::new(bus, project);
        let context = SendContext { cause: Occasion::default(), origin: None, trace: None, teammates: &[] };
        let message = mailer.talk(&id_of(&from, &new_id()), &talk, &context).await?.map_err(|(code, why)| {
            let kind =
                if matches!(code, "rate_limit" | "inbox_full") { ErrorKind::InboxFull } else { ErrorKind::Usage };
            Error::new(kind, format!("the message was refused: {why}"))
        })?;
        let reply = match wait {
            Some(wait) => tokio::time::timeout(wait.0, mailer.await_reply(&message.id)).await.ok().transpose()?,
            None => None,
        };
        match &reply {
            _ if globals.json => print_json(&json!({"message": message, "reply": reply})),
            Some(reply) => print_line(&reply.content),
            None => print_line(&message.id),
        }
        finish_pending_work(connection).await?;
        Ok(if wait.is_some() && reply.is_none() { Exit::Unfinished } else { Exit::Success })
    })
    .await
}

pub(crate) async fn tick(globals: &Globals, args: TickArgs) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        connection.start_programs("").await?;
        let tick = connection.client.tick(args.by).await?;
        if globals.json {
            print_json(&json!({"tick": tick}));
        } else {
            print_line(tick);
        }
        match args.wait {
            Some(wait) => Ok(if wait_until_idle(connection, wait.0).await? { Exit::Success } else { Exit::Unfinished }),
            None => finish_pending_work(connection).await.map(|()| Exit::Success),
        }
    })
    .await
}

pub(crate) async fn messages(globals: &Globals, args: MessagesArgs) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        let reports = match &args.id {
            Some(id) => vec![connection.client.message(id).await?],
            None => connection.client.messages(args.agent.as_deref(), args.limit.get()).await?,
        };
        match &reports[..] {
            _ if globals.json => print_json(&json!({"messages": reports})),
            [] => note("No agent has sent a message."),
            _ => reports.iter().for_each(|report| print_message(report, args.id.is_some())),
        }
        Ok(Exit::Success)
    })
    .await
}

/// Prints a message and its events. With `in_full`, each event also names what caused it.
fn print_message(MessageReport { message, events, .. }: &MessageReport, in_full: bool) {
    let in_reply_to = message.reply_to.as_ref().map(|id| format!(" to {}", one_line(id, 200))).unwrap_or_default();
    print_line(format_args!(
        "{}  {} → {}  {}{in_reply_to}, sent at tick {} for {}\n  {:?}",
        one_line(&message.id, 200),
        message.sender,
        one_line(&message.recipient, 80),
        message.kind,
        message.sent_tick,
        message.deliver_tick,
        message.content
    ));
    for event in events {
        let Occasion { run_id, task_id, tool_call_id, trace_id, .. } = &event.cause;
        let mut details = Vec::from_iter(event.detail.clone());
        if in_full {
            let ids = [("run", run_id), ("task", task_id), ("tool call", tool_call_id), ("trace", trace_id)];
            details.extend(ids.into_iter().filter_map(|(name, id)| Some(format!("{name} {}", id.as_ref()?))));
        }
        let line = format!("{}  {:10}  {}  {}", event.timestamp, event.event, event.by, details.join(", "));
        print_line(format_args!("  {}", one_line(line.trim_end(), 2400)));
    }
    print_line("");
}

pub(crate) async fn memory(globals: &Globals, agent: &str) -> Result<Exit> {
    Connection::with(globals.project()?, async |connection| {
        let memories = connection.client.memories(agent).await?;
        if globals.json {
            print_json(&json!({"agent": agent, "memories": memories}));
        } else if memories.is_empty() {
            note(format_args!("`{agent}` has no memories."));
        } else {
            let rows = memories
                .into_iter()
                .map(|m| [m.message_id, m.tick.to_string(), m.sender, m.status.to_string(), m.content]);
            print_table(["MESSAGE", "TICK", "FROM", "STATUS", "CONTENT"], rows);
        }
        Ok(Exit::Success)
    })
    .await
}
