//! Who may ask: the Host header, the site that a browser names, and the token.

use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::page;
use super::problem::Problem;
use crate::error::{Error, Result};
use crate::protocol::digest;

/// With Trusted Types and no policy, the browser itself refuses to parse a string as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

/// Only these and the page's own files can be read without the token, so a new route is closed from the start.
const PROBES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

pub(super) struct Guard {
    on_loopback: bool,
    /// Digests are compared, so that the time taken says nothing of the token's length either.
    token_digest: Option<String>,
    hosts: Vec<String>,
}

impl Guard {
    pub fn new(address: IpAddr, token: Option<String>, hosts: &[String]) -> Result<Self> {
        let remedy = "set MUSTER_TOKEN to a secret, such as the output of `openssl rand -hex 32`";
        // A secret that was read from a file often ends in a newline.
        let token = token.as_deref().map(str::trim).filter(|token| !token.is_empty());
        let hosts: Vec<String> = hosts.iter().map(|host| host.trim().to_owned()).filter(|h| !h.is_empty()).collect();
        if let Some(host) = hosts.iter().find(|host| !host.parse::<Authority>().is_ok_and(|a| a.host() == *host)) {
            return Err(Error::usage(format!("`{host}` is not a host name")).help("leave out the scheme and the port"));
        }
        match token {
            None if !address.is_loopback() => {
                Err(Error::usage(format!("other machines can reach {address}, and there is no token")).help(remedy))
            }
            None if !hosts.is_empty() => {
                Err(Error::usage("other machines can reach an allowed host, and there is no token").help(remedy))
            }
            Some(token) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(Error::usage("the token has a space, or a character that is not ASCII").help(remedy))
            }
            _ => {
                let token_digest = token.map(|token| digest(token.as_bytes()));
                Ok(Self { on_loopback: address.is_loopback(), token_digest, hosts })
            }
        }
    }

    fn check(&self, request: &Request) -> Result<(), Problem> {
        let (path, headers) = (request.uri().path(), request.headers());
        let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
        let is_probe = only_reads && PROBES.contains(&path);
        // Probes and scrapers use whatever name their platform gives the process.
        if !self.on_loopback && is_probe {
            return Ok(());
        }
        let host = text(headers, "host").unwrap_or_default();
        if !self.knows(host) {
            let cause = format!("this server does not answer to the host {:?}", crate::text::clip(host, 200));
            let remedy = "use its address, or name the host in --allow-host or MUSTER_ALLOWED_HOSTS";
            return Err(Problem::new(StatusCode::FORBIDDEN, cause, remedy));
        }
        // A link from elsewhere may open the page, which holds no data and does nothing unasked.
        let opens_page = path == "/" && request.method() == Method::GET;
        if !opens_page && is_cross_site(headers, host) {
            let remedy = "use this server's own page, or call it from a program that is not a browser";
            return Err(Problem::new(StatusCode::FORBIDDEN, "the request comes from another site", remedy));
        }
        let is_public = is_probe || (only_reads && page::has_file(path));
        if !is_public && !self.has_token(headers) {
            let remedy = "send the server's MUSTER_TOKEN as `Authorization: Bearer TOKEN`";
            return Err(Problem::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong", remedy));
        }
        Ok(())
    }

    /// Whoever owns a name can point it at this machine, which makes their page same-origin. An address is nobody's.
    fn knows(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else { return false };
        let name = authority.host();
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| address.is_loopback() || !self.on_loopback)
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(name))
    }

    fn has_token(&self, headers: &HeaderMap) -> bool {
        let Some(expected) = &self.token_digest else { return true };
        text(headers, "authorization").and_then(|value| value.split_once(' ')).is_some_and(|(scheme, token)| {
            let given = digest(token.trim().as_bytes());
            scheme.eq_ignore_ascii_case("bearer")
                && verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
        })
    }
}

/// Browsers send `Sec-Fetch-Site` only to HTTPS and loopback. Elsewhere, `Origin` comes with whatever can change things.
fn is_cross_site(headers: &HeaderMap, host: &str) -> bool {
    match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => !origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(host)),
        (None, None) => false,
    }
}

/// A header that is there and is not text counts as empty, which no check accepts.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

pub(super) async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let checked = guard.check(&request);
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err(problem) => problem.into_response(),
    };
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
