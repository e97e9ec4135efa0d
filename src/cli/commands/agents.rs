//! `muster agents` and `muster inbox peek`.

use serde_json::json;

use crate::cli::Globals;
use crate::cli::output::{Exit, note, one_line, out_json, table};
use crate::cli::system::connection::Connection;
use crate::client::fleet::{AgentView, ReplicaView, TaskView};
use crate::error::Result;

pub(crate) async fn agents(globals: &Globals) -> Result<Exit> {
    Connection::with(globals.project()?, async |session| {
        let agents = session.client.agents().await?;
        if globals.json {
            out_json(&json!({"agents": agents}));
            return Ok(Exit::Success);
        }
        table(["AGENT", "WAITING", "REPLICA", "STATE", "LOAD", "ACCEPTS", "PRODUCES"], agents.iter().flat_map(rows));
        for replica in agents.iter().flat_map(|agent| &agent.replicas).filter(|replica| replica.alive) {
            replica.problem.iter().for_each(|problem| note(format_args!("{} cannot work: {problem}", replica.id)));
        }
        if session.is_transient() && !agents.iter().any(|agent| agent.alive) {
            note("Nothing is running. `muster dev` starts it all, and `muster run` does for as long as it needs.");
        }
        Ok(Exit::Success)
    })
    .await
}

fn rows(agent: &AgentView) -> Vec<[String; 7]> {
    let row = |replica: &ReplicaView| {
        let (load, produces) =
            (format!("{}/{}", replica.running, replica.slots), replica.produces.clone().unwrap_or_default());
        [
            agent.name.clone(),
            agent.waiting.to_string(),
            replica.id.clone(),
            replica.state.to_owned(),
            load,
            replica.accepts.join(", "),
            produces,
        ]
    };
    match &agent.replicas[..] {
        [] => vec![[&agent.name, &agent.waiting.to_string(), "-", "no replica", "", "", ""].map(str::to_owned)],
        replicas => replicas.iter().map(row).collect(),
    }
}

pub(crate) async fn peek(globals: &Globals, agent: &str, limit: usize) -> Result<Exit> {
    Connection::with(globals.project()?, async |session| {
        let tasks = session.client.peek(agent, limit).await?;
        let row = |task: &TaskView| {
            let state = if task.held { "held" } else { "queued" };
            let what = task
                .refusal
                .as_ref()
                .map_or_else(|| task.input.to_string(), |refusal| format!("will be refused: {refusal}"));
            let [run, step] = [&task.run_id, &task.step].map(|text| text.clone().unwrap_or_default());
            [task.queued_at.to_string(), state.to_owned(), task.lane.clone(), run, step, one_line(&what, 80)]
        };
        match &tasks[..] {
            _ if globals.json => out_json(&json!({"agent": agent, "tasks": tasks})),
            [] => note(format_args!("The inbox of `{agent}` is empty.")),
            tasks => table(["SINCE", "STATE", "LANE", "RUN", "STEP", "INPUT"], tasks.iter().map(row)),
        }
        Ok(Exit::Success)
    })
    .await
}
