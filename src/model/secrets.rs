//! Keeps the credentials of a server out of messages.

use reqwest::{Client, Url};

use crate::text::{self, clip, printable};

const MAX_MESSAGE_CHARS: usize = 1500;

/// The strings that must not appear in a message, even when a server echoes them.
#[derive(Default)]
pub(super) struct Secrets(text::Secrets);

impl Secrets {
    pub fn add(&mut self, secret: &str) {
        self.0.add(secret);
    }

    /// Adds a value that may or may not be secret.
    pub fn add_setting(&mut self, value: &str) {
        self.0.add_setting(value);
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
        printable(&clip(&self.0.redact(text), MAX_MESSAGE_CHARS))
    }
}
