//! Builds every outgoing HTTP client, so that all of them treat proxies alike. A server on this machine is reached
//! directly. For any other server, `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` apply.

use std::net::IpAddr;

use reqwest::{Client, ClientBuilder, Url, redirect};

use crate::error::{Error, Result};

/// Parses an `http` or `https` URL.
pub(crate) fn parse_url(text: &str) -> Option<Url> {
    Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

/// Builds a client for the server at `url`. It follows no redirect, since that could send an API key to another host.
pub(crate) fn client(url: &Url) -> Result<Client> {
    let builder = builder(url).redirect(redirect::Policy::none());
    builder.user_agent(concat!("muster/", env!("CARGO_PKG_VERSION"))).build().map_err(setup_error)
}

/// Starts a client for the server at `url`. It speaks HTTP/1, since only the export of traces over gRPC needs HTTP/2.
pub(crate) fn builder(url: &Url) -> ClientBuilder {
    let builder = Client::builder().http1_only();
    if is_local(url) { builder.no_proxy() } else { builder }
}

/// Whether `url` names this machine. Such a request must bypass a proxy, which would look for the server on the proxy's
/// own machine.
fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    match host.parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(address) => address.is_loopback() || address.is_unspecified(),
        Err(_) => host == "localhost" || host.ends_with(".localhost"),
    }
}

fn setup_error(error: reqwest::Error) -> Error {
    Error::system(format!("cannot set up HTTP: {}", causes(&error)))
}

/// Formats an error followed by its causes, because the outermost error of an HTTP client seldom says what happened.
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
