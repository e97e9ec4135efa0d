//! Decides whether a request is answered at all, from its Host header, the site that a browser says it comes from, and
//! its token. It also adds the security headers to every response.

use std::net::IpAddr;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::error::ApiError;
use super::page;
use crate::error::{Error, Result};
use crate::protocol::digest;
use crate::text::clip;

/// This requires Trusted Types and allows no policy for them, so the browser itself refuses to parse a string as
/// markup. Pictures in payloads are `data:` URLs, which unlike `blob:` URLs never have this server's origin.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SECURITY_HEADERS: [(&str, &str); 5] = [
    ("content-security-policy", CONTENT_SECURITY_POLICY),
    ("x-content-type-options", "nosniff"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

/// Only these paths and the page's own files can be read without the token, so a new route is protected by default.
const PROBES: [&str; 3] = ["/healthz", "/readyz", "/metrics"];

/// The rules on who may use the server.
pub(super) struct Guard {
    on_loopback: bool,
    /// The digest of the token. Digests are compared instead of tokens, so that the time taken does not reveal the
    /// token's length.
    token_digest: Option<String>,
    /// The names, besides `localhost`, that a Host header may have.
    hosts: Vec<String>,
}

impl Guard {
    /// Refuses settings under which other machines could use the server without a token.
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

    fn check(&self, request: &Request) -> Result<(), ApiError> {
        let path = request.uri().path();
        let headers = request.headers();
        let only_reads = matches!(*request.method(), Method::GET | Method::HEAD);
        let is_probe = only_reads && PROBES.contains(&path);
        // Probes and scrapers use whatever host name their platform gives the process, so their Host is not checked.
        if !self.on_loopback && is_probe {
            return Ok(());
        }
        let host = header_text(headers, "host").unwrap_or_default();
        if !self.is_allowed_host(host) {
            let cause = format!("this server does not answer to the host {:?}", clip(host, 200));
            let remedy = "use its address, or name the host in --allow-host or MUSTER_ALLOWED_HOSTS";
            return Err(ApiError::new(StatusCode::FORBIDDEN, cause, remedy));
        }
        // A link on another site may open the page, because the page itself holds no data, and changes nothing until
        // the user asks.
        let opens_page = path == "/" && request.method() == Method::GET;
        if !opens_page && is_cross_site(headers, host) {
            let remedy = "use this server's own page, or call it from a program that is not a browser";
            return Err(ApiError::new(StatusCode::FORBIDDEN, "the request comes from another site", remedy));
        }
        let is_public = is_probe || (only_reads && page::has_file(path));
        if !is_public && !self.has_token(headers) {
            let remedy = "send the server's MUSTER_TOKEN as `Authorization: Bearer TOKEN`";
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "the token is missing or wrong", remedy));
        }
        Ok(())
    }

    /// Guards against DNS rebinding. The owner of a domain name can point it at this machine, which makes the owner's
    /// page same-origin with this server. So a name must be listed. An IP address cannot be redirected like that, so it
    /// need not be, unless the server listens on loopback and the address is another one.
    fn is_allowed_host(&self, host: &str) -> bool {
        let Some(authority) = host.parse::<Authority>().ok().filter(|_| !host.contains('@')) else { return false };
        let name = authority.host();
        let address = name.trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| address.is_loopback() || !self.on_loopback)
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(name))
    }

    fn has_token(&self, headers: &HeaderMap) -> bool {
        let Some(expected) = &self.token_digest else { return true };
        header_text(headers, "authorization").and_then(|value| value.split_once(' ')).is_some_and(|(scheme, token)| {
            let given = digest(token.trim().as_bytes());
            scheme.eq_ignore_ascii_case("bearer")
                && verify_slices_are_equal(given.as_bytes(), expected.as_bytes()).is_ok()
        })
    }
}

/// Whether a browser has sent the request from another site's page. Browsers send `Sec-Fetch-Site` only to HTTPS and
/// loopback addresses. To other addresses they still send `Origin`, with every request that can change something.
fn is_cross_site(headers: &HeaderMap, host: &str) -> bool {
    match (header_text(headers, "sec-fetch-site"), header_text(headers, "origin")) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => !origin.split_once("://").is_some_and(|(_, from)| from.eq_ignore_ascii_case(host)),
        (None, None) => false,
    }
}

/// Reads a header. One that is present but is not text counts as empty, which no check accepts.
fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// The middleware that applies the guard to every request.
pub(super) async fn admit(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let checked = guard.check(&request);
    let mut response = match checked {
        Ok(()) => next.run(request).await,
        Err(error) => error.into_response(),
    };
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
