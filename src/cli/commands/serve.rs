//! `muster serve`, and the same server inside `muster dev`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::cli::Globals;
use crate::cli::output::{Exit, note};
use crate::client::Client;
use crate::error::Result;
use crate::local::{self, Need};
use crate::manifest::{Project, env};
use crate::protocol::OPERATOR;
use crate::replica::Signals;
use crate::web::Server;

const PORT: u16 = 7700;

#[derive(Args)]
pub(crate) struct Listen {
    /// Where to serve the page and the API; anywhere but on loopback needs MUSTER_TOKEN [default: 127.0.0.1:7700]
    #[arg(long, value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// A name under which the server is reached, besides its addresses and localhost; needs MUSTER_TOKEN
    #[arg(long, value_name = "NAME", env = "MUSTER_ALLOWED_HOSTS", value_delimiter = ',')]
    allow_host: Vec<String>,
}

impl Listen {
    async fn bind(&self, default_port: u16) -> Result<Server> {
        let address = self.listen.unwrap_or((Ipv4Addr::LOCALHOST, default_port).into());
        Server::bind(address, env::var("MUSTER_TOKEN"), &self.allow_host).await
    }

    /// Several projects may be in development at once, so only an address that was asked for has to be free.
    pub async fn bind_for_dev(&self) -> Result<Server> {
        match self.bind(PORT).await {
            Err(_) if self.listen.is_none() => self.bind(0).await,
            bound => bound,
        }
    }
}

pub(crate) async fn serve(globals: &Globals, args: &Listen) -> Result<Exit> {
    let (project, mut signals) = (Arc::new(globals.project()?), Signals::listen()?);
    let server = args.bind(PORT).await?;
    let mut attachment = None;
    if env::var("NATS_URL").is_none() {
        project.init_keys()?;
        attachment = Some(local::attach(&project.root, &project.manifest, Need::Everything).await?);
    }
    announce(&server.url());
    let (current, stopping) = (watch::Sender::new(None), CancellationToken::new());
    let connect = async {
        let url = attachment.as_ref().map(|local| local.url.as_str());
        current.send_replace(Some(Client::open_patiently(project, url).await?));
        std::future::pending().await
    };
    let until_stopped = async {
        let ended = tokio::select! {
            failed = connect => failed,
            () = signals.next() => Ok(Exit::Success),
        };
        stopping.cancel();
        ended
    };
    let (ended, ()) = tokio::join!(until_stopped, server.run(current.subscribe(), stopping.clone()));
    replace(&current, None).await;
    if let Some(attachment) = attachment {
        attachment.leave().await;
    }
    ended
}

/// Serves until a signal comes. The first change of `fingerprint` says that this process has the project's broker, and
/// each later one that the project has to be read again.
pub(crate) async fn beside_dev(
    server: Server,
    manifest: &Path,
    mut fingerprint: watch::Receiver<String>,
    mut signals: Signals,
) {
    let (current, stopping, url) = (watch::Sender::new(None), CancellationToken::new(), server.url());
    let follow = async {
        while fingerprint.changed().await.is_ok() {
            let client = loop {
                // The broker may still be starting. What else can be wrong, the supervisor reports.
                if let Ok(project) = Project::load(manifest)
                    && let Ok(client) = Client::open(Arc::new(project), OPERATOR, None).await
                {
                    break client;
                }
                tokio::time::sleep(Duration::from_millis(200)).await;
            };
            if !replace(&current, Some(client)).await {
                announce(&url);
            }
        }
    };
    let until_stopped = async {
        tokio::select! {
            () = follow => {}
            () = signals.next() => {}
        }
        stopping.cancel();
        replace(&current, None).await;
    };
    tokio::join!(until_stopped, server.run(current.subscribe(), stopping.clone()));
}

/// Returns whether there was a client before. Requests that have that one go on with it.
async fn replace(current: &watch::Sender<Option<Client>>, client: Option<Client>) -> bool {
    let Some(former) = current.send_replace(client) else { return false };
    former.bus.close().await;
    true
}

fn announce(url: &str) {
    note(format_args!("The web page and the HTTP API are at {url}"));
}
