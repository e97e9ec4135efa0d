//! Takes secrets out of text that is logged or stored.

/// Shorter settings, such as `v=1`, are no secrets, and hiding them would garble the text.
const MIN_SETTING_BYTES: usize = 8;

/// The strings that must not appear in a text.
#[derive(Default)]
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub fn add(&mut self, secret: &str) {
        if !secret.is_empty() {
            let decoded = percent_encoding::percent_decode_str(secret).decode_utf8_lossy().into_owned();
            self.0.extend([secret.to_owned(), decoded]);
            // One secret may contain another.
            self.0.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        }
    }

    /// Adds a value that may or may not be secret. `Bearer KEY` may appear without its first word.
    pub fn add_setting(&mut self, value: &str) {
        for part in [value, value.rsplit(' ').next().unwrap_or_default()] {
            if part.len() >= MIN_SETTING_BYTES {
                self.add(part);
            }
        }
    }

    /// Clip a text only after this, so that no half of a secret remains.
    pub fn redact(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for secret in &self.0 {
            text = text.replace(secret, "[redacted]");
        }
        text
    }
}
