//! Keeps the credentials of a server out of messages.

use percent_encoding::percent_decode_str;
use reqwest::{Client, Url};

use crate::text::{clip, printable};

const MAX_MESSAGE_CHARS: usize = 1500;
/// Shorter settings, such as `v=1`, are no secrets, and hiding them would garble the message.
const MIN_SECRET_BYTES: usize = 8;

/// The strings that must not appear in a message, even when a server echoes them.
#[derive(Default)]
pub(super) struct Secrets(Vec<String>);

impl Secrets {
    pub fn add(&mut self, secret: &str) {
        if !secret.is_empty() {
            self.0.extend([secret.to_owned(), percent_decode_str(secret).decode_utf8_lossy().into_owned()]);
            // One secret may contain another.
            self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        }
    }

    /// Adds a value that may or may not be secret. A server may echo `Bearer KEY` without its first word.
    pub fn add_setting(&mut self, value: &str) {
        for part in [value, value.rsplit(' ').next().unwrap_or_default()] {
            if part.len() >= MIN_SECRET_BYTES {
                self.add(part);
            }
        }
    }

    pub fn add_url(&mut self, client: &Client, url: &Url) {
        self.add(url.password().unwrap_or(url.username()));
        for (_, value) in url.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('=')) {
            self.add_setting(value);
        }
        // The user and password travel as an encoded header.
        if let Ok(request) = client.get(url.clone()).build() {
            for value in request.headers().values().flat_map(|value| value.to_str()) {
                self.add_setting(value);
            }
        }
    }

    /// Makes a server's text safe to log. The text is clipped after the secrets are removed, so that no half of one
    /// remains.
    pub fn scrub(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in &self.0 {
            text = text.replace(secret, "[redacted]");
        }
        printable(&clip(&text, MAX_MESSAGE_CHARS))
    }
}
