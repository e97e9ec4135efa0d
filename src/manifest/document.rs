//! A TOML file, kept with its text so that an error can name the line that it is about.

use std::ops::Range;
use std::path::Path;

use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::deserializer::{Item, ReadError, ReadErrorKind};
use super::env;
use super::files::{display_path, read_text};
use crate::error::{Error, Excerpt, Result};
use crate::spec::DefinitionError;
use crate::text::suggest;

/// Says whether to keep the key at a path, such as `["agents", "writer"]`.
type KeyFilter<'a> = &'a dyn Fn(&[&str]) -> bool;

pub(super) struct Document {
    /// The name of the file, as errors show it.
    file: String,
    text: String,
}

impl Document {
    pub fn new(file: &str, text: String) -> Self {
        Self { file: file.to_owned(), text }
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self::new(&display_path(path), read_text(path)?))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        self.parse_part(&|_| true)
    }

    /// Parses the file as if it had only the keys whose path is `wanted`. An error still names its line in the whole
    /// file.
    pub fn parse_part<T: DeserializeOwned>(&self, wanted: KeyFilter<'_>) -> Result<T> {
        let mut table = DeTable::parse(&self.text).map_err(|error| self.explain_syntax(&error))?;
        retain_wanted(table.get_mut(), &[], wanted);
        for (key, value) in table.get_mut().iter_mut() {
            self.expand_shared_settings(&mut vec![key.get_ref().to_string()], value)?;
        }
        let root = Spanned::new(table.span(), DeValue::Table(table.into_inner()));
        T::deserialize(Item::root(root, &self.text)).map_err(|error| self.explain(error))
    }

    /// Returns every key, known or not, with `${VAR}` left in place.
    pub fn as_written(&self) -> Result<serde_json::Value> {
        toml::from_str(&self.text).map_err(|error| self.explain_syntax(&error))
    }

    fn explain_syntax(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or_default();
        let mut explained = Error::usage(error.message().trim());
        let line = self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        let is_odd_space = |c: &char| c.is_whitespace() && !c.is_ascii();
        if let Some(space) = self.text.lines().nth(line).and_then(|line| line.chars().find(is_odd_space)) {
            explained = explained.help(format!("this line has U+{:04X}, which only looks like a space", space as u32));
        }
        self.at(explained, span)
    }

    /// Expands `${VAR}` in the settings that every process uses, which `READ_BY_ALL` in `variables.rs` lists too. Any
    /// other value is expanded later by the process that uses it, so that no process needs the secrets of another.
    fn expand_shared_settings(&self, path: &mut Vec<String>, value: &mut Spanned<DeValue<'_>>) -> Result<()> {
        let span = value.span();
        let keys: Vec<&str> = path.iter().map(String::as_str).collect();
        let shared = matches!(
            keys[..],
            ["name" | "venv"]
                | ["limits", _]
                | ["agents" | "teams", _, "timeout"]
                | ["workflows" | "teams", _, "deadline"]
        );
        match value.get_mut() {
            DeValue::String(text) if shared => *text = env::expand(text).map_err(|error| self.at(error, span))?.into(),
            DeValue::Array(items) => items.iter_mut().try_for_each(|item| self.expand_shared_settings(path, item))?,
            DeValue::Table(fields) => {
                for (key, field) in fields.iter_mut() {
                    path.push(key.get_ref().to_string());
                    self.expand_shared_settings(path, field)?;
                    path.pop();
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Adds a remedy and a line to an error of the deserializer.
    fn explain(&self, error: ReadError) -> Error {
        let explained = Error::usage(error.to_string());
        let explained = match error.kind {
            ReadErrorKind::UnknownKey { key: wrong, valid } | ReadErrorKind::UnknownValue { value: wrong, valid } => {
                explained.help(suggest(&wrong, valid))
            }
            ReadErrorKind::MissingKey(_) => explained.help("add it"),
            ReadErrorKind::LossyValue(_) => explained.help("put it in quotes, so that it is passed on as a string"),
            ReadErrorKind::Unexpected { .. } | ReadErrorKind::Other(_) => explained,
        };
        self.at(explained, error.span.unwrap_or_default())
    }

    /// Points the error at the deepest key of its path that the file has.
    pub fn locate(&self, DefinitionError { path, error }: DefinitionError) -> Error {
        let mut span = 0..0;
        if let Ok(table) = DeTable::parse(&self.text) {
            let root = DeValue::Table(table.into_inner());
            let mut value = &root;
            for key in &path {
                let child = match value {
                    DeValue::Array(items) => key.parse().ok().and_then(|index: usize| items.get(index)),
                    other => other.get(key.as_str()),
                };
                let Some(child) = child else { break };
                span = child.span();
                value = child.get_ref();
            }
        }
        self.at(error, span)
    }

    fn at(&self, error: Error, span: Range<usize>) -> Error {
        error.at(Excerpt { file: self.file.clone(), text: self.text.clone(), span })
    }
}

/// Removes the keys that are not `wanted`, at any depth. `outer` is the path of `table`.
fn retain_wanted(table: &mut DeTable<'_>, outer: &[&str], wanted: KeyFilter<'_>) {
    for (key, mut value) in std::mem::take(table) {
        let path = [outer, &[key.get_ref().as_ref()]].concat();
        if wanted(&path) {
            if let DeValue::Table(inner) = value.get_mut() {
                retain_wanted(inner, &path, wanted);
            }
            table.insert(key, value);
        }
    }
}
