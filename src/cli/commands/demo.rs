//! `muster demo`: runs the workflow of the template `brief` in a temporary project.

use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::json;

use super::shared::follow::{FollowArgs, print_summary, watch_until_done};
use super::shared::templates::{BRIEF, BRIEF_QUESTION, write_project};
use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note, print_json, print_line};
use crate::cli::system::Connection;
use crate::client::Request;
use crate::error::{Error, Result};
use crate::manifest::{Project, read_text};
use crate::run::Report;

#[derive(Args)]
pub(crate) struct DemoArgs {
    /// What to find out [default: a question about Muster]
    question: Option<String>,
    /// A folder of Markdown, reStructuredText and plain text files [default: Muster's own manual]
    #[arg(long, value_name = "DIR")]
    docs: Option<PathBuf>,
}

pub(crate) async fn demo(globals: &Globals, args: DemoArgs) -> Result<Exit> {
    let scratch = tempfile::Builder::new().prefix("muster-demo-").tempdir();
    let scratch = scratch.map_err(|error| {
        Error::system(format!("cannot make a temporary folder: {error}")).help("set TMPDIR to a writable one")
    })?;
    let manifest = write_project(scratch.path(), &[BRIEF, globals.manual].concat(), "demo")?;
    if let Some(docs) = &args.docs {
        set_docs_folder(&manifest, docs)?;
    }
    let project = Project::load(&manifest)?;
    let question = args.question.unwrap_or_else(|| BRIEF_QUESTION.to_owned());
    let request = Request::new("brief", json!(question));
    request.check(&project.system).map_err(|error| error.help("ask a question in words"))?;
    if !globals.quiet {
        let docs = args.docs.map_or_else(
            || "Muster's own manual (--docs names another folder)".to_owned(),
            |docs| docs.display().to_string(),
        );
        note(format_args!("Question:  {question}\nDocuments: {docs}\n"));
    }
    Connection::disposable(project, async |connection| {
        connection.start_programs("brief").await?;
        let watch = connection.client.submit(request).await?;
        let report = watch_until_done(globals, connection, watch, &FollowArgs::default()).await?;
        if globals.json {
            print_json(&report)
        } else {
            print_brief(&report)
        }
        print_summary(globals, &report);
        Ok(report.status.into())
    })
    .await
}

/// Edits the demo's manifest, so that it reads the documents in `docs`.
fn set_docs_folder(manifest: &Path, docs: &Path) -> Result<()> {
    let folder = docs.canonicalize().ok().filter(|folder| folder.is_dir());
    let folder = folder.ok_or_else(|| {
        Error::usage(format!("{} is not a folder", docs.display())).help("give --docs a folder of documents")
    })?;
    // The manifest would take `${` in the path for the start of a variable.
    let folder = toml::Value::from(folder.to_string_lossy().replace("${", "$${"));
    let text = read_text(manifest)?.replace("docs = \"docs\"", &format!("docs = {folder}"));
    std::fs::write(manifest, text).map_err(|error| Error::system(format!("cannot write the demo's manifest: {error}")))
}

fn print_brief(report: &Report) {
    let review = report.results.iter().rfind(|result| result.step == "review").map(|result| &result.output);
    if let Some((text, review)) = report.output.as_str().zip(review) {
        let [verdict, summary] = ["verdict", "summary"].map(|field| review[field].as_str().unwrap_or_default());
        print_line(format_args!("\n{text}\n\nReview: {verdict}. {summary}\n"));
    }
}
