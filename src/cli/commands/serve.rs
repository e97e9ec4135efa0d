//! `muster serve`: serves the web page and the HTTP API. `muster dev` runs the same server.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cli::globals::Globals;
use crate::cli::output::{Exit, note};
use crate::client::Client;
use crate::error::Result;
use crate::local::{self, Need};
use crate::manifest::{Project, env};
use crate::protocol::OPERATOR;
use crate::replica::Signals;
use crate::web::Server;

const DEFAULT_PORT: u16 = 7700;

#[derive(Args)]
pub(crate) struct ListenArgs {
    /// Where to serve the page and the API; anywhere but on loopback needs MUSTER_TOKEN [default: 127.0.0.1:7700]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// A name under which the server is reached, besides its addresses and localhost; needs MUSTER_TOKEN
    #[arg(long, value_name = "NAME", env = "MUSTER_ALLOWED_HOSTS", value_delimiter = ',')]
    allow_host: Vec<String>,
}

impl ListenArgs {
    async fn bind(&self, default_port: u16) -> Result<Server> {
        let address = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into());
        let mut hosts = self.allow_host.clone();
        // clap has read this variable from the environment, but not from `.env`.
        if hosts.is_empty()
            && let Some(names) = env::var("MUSTER_ALLOWED_HOSTS")
        {
            hosts = names.split(',').map(str::to_owned).collect();
        }
        Server::bind(address, env::var("MUSTER_TOKEN"), &hosts).await
    }

    /// Binds the server of `muster dev`. Several projects may be in development at once, so without `--listen` it takes
    /// any free port if the default one is in use.
    pub(super) async fn bind_for_dev(&self) -> Result<Server> {
        match self.bind(DEFAULT_PORT).await {
            Err(_) if self.listen.is_none() => self.bind(0).await,
            bound => bound,
        }
    }
}

pub(crate) async fn serve(globals: &Globals, args: &ListenArgs) -> Result<Exit> {
    let project = Arc::new(globals.project()?);
    let mut signals = Signals::listen()?;
    let server = args.bind(DEFAULT_PORT).await?;
    let mut attachment = None;
    if env::var("NATS_URL").is_none() {
        project.init_keys()?;
        attachment = Some(local::attach(&project.root, &project.manifest, Need::Everything).await?);
    }
    print_url(&server.url());
    let current_client = watch::Sender::new(None);
    let stopping = CancellationToken::new();
    let connect = async {
        let url = attachment.as_ref().map(|local| local.url.as_str());
        current_client.send_replace(Some(Client::open_waiting_for_broker(project, url).await?));
        std::future::pending().await
    };
    let until_stopped = async {
        let outcome = tokio::select! {
            failed = connect => failed,
            () = signals.next() => Ok(Exit::Success),
        };
        stopping.cancel();
        outcome
    };
    let (outcome, ()) = tokio::join!(until_stopped, server.run(current_client.subscribe(), stopping.clone()));
    replace_client(&current_client, None).await;
    if let Some(attachment) = attachment {
        attachment.leave().await;
    }
    outcome
}

/// Runs the server of `muster dev` until a signal comes. The first notice on `reloaded` shows that this process has
/// become the project's supervisor. Each later one means that the project must be loaded again.
pub(super) async fn serve_for_dev(
    server: Server,
    manifest: &Path,
    mut reloaded: watch::Receiver<()>,
    mut signals: Signals,
) {
    let current_client = watch::Sender::new(None);
    let stopping = CancellationToken::new();
    let url = server.url();
    let reconnect_on_change = async {
        while reloaded.changed().await.is_ok() {
            let client = loop {
                // The broker may still be starting. Any other error is left for the supervisor to report.
                if let Ok(project) = Project::load(manifest)
                    && let Ok(client) = Client::open(Arc::new(project), OPERATOR, None).await
                {
                    break client;
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            };
            if !replace_client(&current_client, Some(client)).await {
                print_url(&url);
            }
        }
    };
    let until_stopped = async {
        tokio::select! {
            () = reconnect_on_change => {}
            () = signals.next() => {}
        }
        stopping.cancel();
        replace_client(&current_client, None).await;
    };
    tokio::join!(until_stopped, server.run(current_client.subscribe(), stopping.clone()));
}

/// Gives the server another client, and closes the previous one. Returns whether there was one. Requests that already
/// have the previous client keep it.
async fn replace_client(current_client: &watch::Sender<Option<Client>>, client: Option<Client>) -> bool {
    let Some(former) = current_client.send_replace(client) else { return false };
    former.bus.close().await;
    true
}

fn print_url(url: &str) {
    note(format_args!("The web page and the HTTP API are at {url}"));
}
