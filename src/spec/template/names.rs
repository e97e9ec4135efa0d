//! The names that a template reads, such as `steps.research.output` and `steps["fetch-data"].output`.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use minijinja::machinery::{self, Token};
use serde_json::Value;

use super::hooks::ENVIRONMENT;
use super::{bare, explain, number};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    keys: Vec<String>,
    /// Whether a key is written in brackets.
    pub has_brackets: bool,
    /// The keys that were meant, if `steps.fetch-data` is one name and no subtraction.
    meant: Option<Vec<String>>,
}

impl Name {
    /// The name that `expression` is, if it is nothing else.
    pub fn of(expression: &str) -> Option<Self> {
        let chain = Chain::at(expression, 0);
        let is_all = chain.span.end == expression.len() && chain.needs_brackets.is_none();
        (is_all && is_identifier(&chain.keys[0])).then(|| chain.name())
    }

    /// The variable, and then each key below it.
    pub fn keys(&self) -> Vec<&str> {
        self.keys.iter().map(String::as_str).collect()
    }

    /// The name that was meant, if the text around this one is a name that needs brackets.
    pub fn meant(&self) -> Option<Self> {
        Some(Self { keys: self.meant.clone()?, has_brackets: true, meant: None })
    }

    /// A remedy for an error about this name, preceded by how to write the name that may have been meant.
    pub fn remedy(&self, otherwise: String) -> String {
        match self.meant() {
            Some(meant) => format!("{}; otherwise, {otherwise}", meant.suggestion()),
            None => otherwise,
        }
    }

    pub fn suggestion(&self) -> String {
        format!("write `{self}` if you mean that, since Jinja takes such a name only in brackets")
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.keys[0])?;
        self.keys[1..].iter().try_for_each(|key| match is_identifier(key) {
            true => write!(f, ".{key}"),
            false => write!(f, "[{}]", Value::from(key.as_str())),
        })
    }
}

/// The names that the strings of a manifest value read.
pub(crate) fn names_in_value(template: &Value) -> Result<BTreeSet<Name>, String> {
    let children: Vec<&Value> = match template {
        Value::String(text) => {
            let compiled = ENVIRONMENT.template_from_str(text).map_err(|error| explain(text, false, &error))?;
            return names(text, false, compiled.undeclared_variables(true));
        }
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    children.into_iter().try_fold(BTreeSet::new(), |names, child| Ok(&names | &names_in_value(child)?))
}

pub(crate) fn names_in_expression(expression: &str) -> Result<BTreeSet<Name>, String> {
    let source = bare(expression);
    let compiled = ENVIRONMENT.compile_expression(source).map_err(|error| explain(source, true, &error))?;
    names(source, true, compiled.undeclared_variables(true))
}

/// MiniJinja knows which variables come from outside, and follows them through dots. This adds brackets.
fn names(
    source: &str,
    is_expression: bool,
    dotted: impl IntoIterator<Item = String>,
) -> Result<BTreeSet<Name>, String> {
    number::check_literals(source, is_expression).map_err(|error| error.about(source).to_string())?;
    let chains = chains(source, is_expression);
    let follows_brackets = !tests_for_absence(source, is_expression);
    let mut names = BTreeSet::new();
    for dotted in dotted.into_iter().filter(|name| ENVIRONMENT.globals().all(|(global, _)| global != name)) {
        let keys: Vec<String> = dotted.split('.').map(str::to_owned).collect();
        let plain = Name { keys, has_brackets: false, meant: None };
        let mut uses = chains.iter().filter(|chain| chain.dotted(source) == dotted).peekable();
        if uses.peek().is_none() {
            names.insert(plain.clone());
        }
        for chain in uses {
            let around = chains.iter().find(|it| it.needs_brackets.is_some() && it.span.contains(&chain.span.start));
            let name = Some(chain.name()).filter(|name| name.has_brackets && follows_brackets);
            let name = name.unwrap_or_else(|| plain.clone());
            names.insert(Name { meant: around.map(|around| around.keys.clone()), ..name });
        }
    }
    Ok(names)
}

/// Brackets are how a template asks for something that may not be there: `steps["a"] is defined`, `"a" in steps`.
fn tests_for_absence(source: &str, is_expression: bool) -> bool {
    let tokens: Vec<_> = tokens(source, is_expression).map(|(token, _)| token).collect();
    tokens.windows(2).any(|pair| {
        matches!(
            pair,
            [Token::Ident("is" | "not"), Token::Ident("defined" | "undefined")]
                | [Token::Pipe, Token::Ident("default" | "d")]
                | [Token::Str(_), Token::Ident("in" | "not")]
        )
    })
}

/// How to write the name at `place`, if it looks like one that needs brackets.
pub(super) fn suggestion_at(source: &str, is_expression: bool, place: Range<usize>) -> Option<String> {
    let touches = |chain: &Chain| chain.span.start <= place.end && place.start <= chain.span.end;
    let chain = chains(source, is_expression).into_iter().find(|it| it.needs_brackets.is_some() && touches(it))?;
    Some(Name { keys: chain.keys, has_brackets: true, meant: None }.suggestion())
}

/// The tokens up to the first error, each with its place.
pub(super) fn tokens(source: &str, is_expression: bool) -> impl Iterator<Item = (Token<'_>, Range<usize>)> {
    let tokens = machinery::tokenize(source, is_expression, ENVIRONMENT.syntax().clone()).map_while(Result::ok);
    tokens.map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
}

fn chains(source: &str, is_expression: bool) -> Vec<Chain> {
    let mut chains = Vec::new();
    let mut follows_dot = false;
    for (token, span) in tokens(source, is_expression) {
        if matches!(token, Token::Ident(_)) && !follows_dot {
            chains.push(Chain::at(source, span.start));
        }
        follows_dot = matches!(token, Token::Dot);
    }
    chains
}

/// A variable and the keys after it, read as a person would, who takes `-` for a part of a name.
struct Chain {
    span: Range<usize>,
    keys: Vec<String>,
    /// The position of the first key in brackets.
    bracketed: Option<usize>,
    /// The position of the first key that follows a dot and is no identifier.
    needs_brackets: Option<usize>,
}

impl Chain {
    fn at(source: &str, start: usize) -> Self {
        let (variable, mut rest) = split_word(&source[start..], is_of_identifier);
        let mut chain = Self { span: 0..0, keys: vec![variable.to_owned()], bracketed: None, needs_brackets: None };
        loop {
            let position = chain.keys.len();
            let key;
            if let Some(dotted) = dotted_key(rest) {
                (key, rest) = dotted;
                chain.needs_brackets = chain.needs_brackets.or((!is_identifier(key)).then_some(position));
            } else if let Some(quoted) = quoted_key(rest) {
                (key, rest) = quoted;
                chain.bracketed = chain.bracketed.or(Some(position));
            } else {
                return Self { span: start..source.len() - rest.len(), ..chain };
            }
            chain.keys.push(key.to_owned());
        }
    }

    /// What MiniJinja calls it: the start, as far as it is identifiers and dots.
    fn dotted<'s>(&self, source: &'s str) -> &'s str {
        let (text, _) = split_word(&source[self.span.clone()], |c| is_of_identifier(c) || c == '.');
        let index = text.match_indices('.').find(|(dot, _)| text[dot + 1..].starts_with(|c: char| c.is_ascii_digit()));
        index.map_or(text, |(dot, _)| &text[..dot])
    }

    /// The keys as far as there is no doubt about them.
    fn name(&self) -> Name {
        let keys = self.keys[..self.needs_brackets.unwrap_or(self.keys.len())].to_vec();
        Name { has_brackets: self.bracketed.is_some_and(|position| position < keys.len()), keys, meant: None }
    }
}

/// `.key`, and what follows it.
fn dotted_key(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('.')?;
    let (word, _) = split_word(text, |c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    Some(text.split_at(word.trim_end_matches('-').len())).filter(|(key, _)| !key.is_empty())
}

/// `["key"]`, and what follows it.
fn quoted_key(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('[')?.trim_start();
    let quote = text.chars().next().filter(|quote| matches!(quote, '"' | '\''))?;
    let (key, rest) = text[1..].split_once(quote).filter(|(key, _)| !key.contains('\\'))?;
    Some((key, rest.trim_start().strip_prefix(']')?))
}

fn split_word(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

fn is_of_identifier(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_identifier(key: &str) -> bool {
    key.starts_with(|first: char| !first.is_ascii_digit()) && key.chars().all(is_of_identifier)
}
