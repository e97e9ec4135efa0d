//! Every outgoing HTTP client is built here, so that all treat proxies alike. A server on this machine is reached
//! directly, and any other as `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` say.

use std::net::IpAddr;
use std::time::Duration;

use reqwest::{Client, Url, blocking, redirect};

use crate::error::{Error, Result};

pub(crate) fn parse_url(text: &str) -> Option<Url> {
    Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// A client for one server. It follows no redirect, since that would hand the key to another host.
pub(crate) fn client(url: &Url) -> Result<Client> {
    let builder = Client::builder().redirect(redirect::Policy::none());
    let builder = builder.user_agent(concat!("muster/", env!("CARGO_PKG_VERSION")));
    if is_local(url) { builder.no_proxy() } else { builder }.build().map_err(cannot_set_up)
}

/// For the OTLP exporter, which has a thread of its own and follows redirects.
pub(crate) fn blocking_client(url: &Url, timeout: Duration) -> Result<blocking::Client> {
    let builder = blocking::Client::builder().timeout(timeout);
    let builder = if is_local(url) { builder.no_proxy() } else { builder };
    // Building it blocks, which reqwest refuses to do on a thread of the runtime.
    let built = std::thread::spawn(move || builder.build()).join();
    built.unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map_err(cannot_set_up)
}

/// A proxy would look for such a server on its own machine.
fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    match host.parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

fn cannot_set_up(error: reqwest::Error) -> Error {
    Error::system(format!("cannot set up HTTP: {}", causes(&error)))
}

/// An error followed by its causes, as the outermost one seldom says what happened.
pub(crate) fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machine_is_known_under_each_of_its_names() {
        let local = |host: &str| is_local(&parse_url(&format!("http://{host}:80/x")).unwrap());
        for host in ["LocalHost", "localhost.", "a.localhost", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]", "0.0.0.0"] {
            assert!(local(host), "{host}");
        }
        for host in ["localhost.example", "127.0.0.1.example", "192.0.2.1", "localhost@example"] {
            assert!(!local(host), "{host}");
        }
    }
}
