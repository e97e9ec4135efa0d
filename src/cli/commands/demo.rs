//! `muster demo`: the brief pipeline in a project of its own, which is gone afterwards.

use serde_json::json;

use super::init::{BRIEF, write};
use crate::cli::output::follow::{epilogue, until_done};
use crate::cli::output::{Exit, note, out, out_json};
use crate::cli::system::connection::Connection;
use crate::cli::{Globals, args};
use crate::client::Request;
use crate::error::{Error, Result};
use crate::manifest::Project;
use crate::run::Report;

pub(super) const QUESTION: &str = "Who owns a run when the leader is killed?";

pub(crate) async fn demo(globals: &Globals, args: args::Demo) -> Result<Exit> {
    let scratch = tempfile::Builder::new().prefix("muster-demo-").tempdir();
    let scratch = scratch.map_err(|error| {
        Error::system(format!("cannot make a temporary folder: {error}")).help("set TMPDIR to a writable one")
    })?;
    let manifest = write(scratch.path(), &[BRIEF, globals.manual].concat(), "demo")?;
    if let Some(docs) = &args.docs {
        let folder = docs.canonicalize().ok().filter(|folder| folder.is_dir());
        let folder = folder.ok_or_else(|| {
            Error::usage(format!("{} is not a folder", docs.display())).help("give --docs a folder of documents")
        })?;
        let folder = toml::Value::from(folder.to_string_lossy().replace("${", "$${"));
        let text = crate::manifest::read_text(&manifest)?.replace("docs = \"docs\"", &format!("docs = {folder}"));
        std::fs::write(&manifest, text)
            .map_err(|error| Error::system(format!("cannot write the demo's manifest: {error}")))?;
    }
    let project = Project::load(&manifest)?;
    let question = args.question.unwrap_or_else(|| QUESTION.to_owned());
    let request = Request::new("brief", json!(question));
    request.check(&project.system).map_err(|error| error.help("ask a question in words"))?;
    if !globals.quiet {
        let docs = args.docs.map_or_else(
            || "Muster's own manual (--docs names another folder)".to_owned(),
            |docs| docs.display().to_string(),
        );
        note(format_args!("Question:  {question}\nDocuments: {docs}\n"));
    }
    Connection::disposable(project, async |session| {
        session.start_programs("brief").await?;
        let watch = session.client.submit(request).await?;
        let report = until_done(globals, session, watch, &args::Follow::default()).await?;
        if globals.json {
            out_json(&report)
        } else {
            print_brief(&report)
        }
        epilogue(globals, &report);
        Ok(report.status.into())
    })
    .await
}

fn print_brief(report: &Report) {
    let review = report.results.iter().rfind(|result| result.step == "review").map(|result| &result.output);
    if let Some((text, review)) = report.output.as_str().zip(review) {
        let [verdict, summary] = ["verdict", "summary"].map(|field| review[field].as_str().unwrap_or_default());
        out(format_args!("\n{text}\n\nReview: {verdict}. {summary}\n"));
    }
}
