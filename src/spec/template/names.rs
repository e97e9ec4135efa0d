//! Finds the names that a template reads, such as `steps.research.output` and `steps["fetch-data"].output`.
//!
//! Ids may contain hyphens, but Jinja reads `steps.fetch-data` as a subtraction. So this also finds the name that the
//! author probably intended, and errors suggest writing it in brackets.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;

use minijinja::machinery::{self, Token};
use serde_json::Value;

use super::hooks::ENVIRONMENT;
use super::{Syntax, explain, number, strip_braces};

/// A variable that a template reads, with the keys that it reads below it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Name {
    keys: Vec<String>,
    /// Whether a key is written in brackets.
    pub has_brackets: bool,
    /// The keys that the author intended, if this name is part of a text such as `steps.fetch-data`.
    intended: Option<Vec<String>>,
}

impl Name {
    /// Parses an expression that is one name and nothing else.
    pub fn of(expression: &str) -> Option<Self> {
        let chain = Chain::at(expression, 0);
        let is_all = chain.span.end == expression.len() && chain.needs_brackets.is_none();
        (is_all && is_identifier(&chain.keys[0])).then(|| chain.name())
    }

    /// The variable, and then each key below it.
    pub fn keys(&self) -> Vec<&str> {
        self.keys.iter().map(String::as_str).collect()
    }

    /// Returns the name that the author probably intended, if this one is part of a name that needs brackets.
    pub fn intended(&self) -> Option<Self> {
        Some(Self { keys: self.intended.clone()?, has_brackets: true, intended: None })
    }

    /// Builds the remedy for an error about this name. If another name may have been intended, the remedy first says
    /// how to write that one.
    pub fn remedy(&self, otherwise: String) -> String {
        match self.intended() {
            Some(intended) => format!("{}; otherwise, {otherwise}", intended.suggestion()),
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
        for key in &self.keys[1..] {
            if is_identifier(key) {
                write!(f, ".{key}")?;
            } else {
                write!(f, "[{}]", Value::from(key.as_str()))?;
            }
        }
        Ok(())
    }
}

/// Returns the names that the strings of a manifest value read. It fails if one of the strings does not compile.
pub(crate) fn names_in_value(template: &Value) -> Result<BTreeSet<Name>, String> {
    let children: Vec<&Value> = match template {
        Value::String(text) => {
            let compiled =
                ENVIRONMENT.template_from_str(text).map_err(|error| explain(text, Syntax::Template, &error))?;
            return names(text, Syntax::Template, compiled.undeclared_variables(true));
        }
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    };
    let mut found = BTreeSet::new();
    for child in children {
        found.extend(names_in_value(child)?);
    }
    Ok(found)
}

pub(crate) fn names_in_expression(expression: &str) -> Result<BTreeSet<Name>, String> {
    let source = strip_braces(expression);
    let compiled =
        ENVIRONMENT.compile_expression(source).map_err(|error| explain(source, Syntax::Expression, &error))?;
    names(source, Syntax::Expression, compiled.undeclared_variables(true))
}

/// Completes the names that MiniJinja has found. MiniJinja knows which variables come from outside the template, but
/// follows them only through dots. This also follows them through brackets.
fn names(source: &str, syntax: Syntax, dotted: impl IntoIterator<Item = String>) -> Result<BTreeSet<Name>, String> {
    number::check_literals(source, syntax).map_err(|error| error.about(source).to_string())?;
    let chains = chains(source, syntax);
    let follows_brackets = !tests_for_absence(source, syntax);
    let mut names = BTreeSet::new();
    for dotted in dotted.into_iter().filter(|name| ENVIRONMENT.globals().all(|(global, _)| global != name)) {
        let keys: Vec<String> = dotted.split('.').map(str::to_owned).collect();
        let plain = Name { keys, has_brackets: false, intended: None };
        let mut uses = chains.iter().filter(|chain| chain.dotted(source) == dotted).peekable();
        if uses.peek().is_none() {
            names.insert(plain.clone());
        }
        for chain in uses {
            let around = chains.iter().find(|it| it.needs_brackets.is_some() && it.span.contains(&chain.span.start));
            let full = chain.name();
            let name = if full.has_brackets && follows_brackets { full } else { plain.clone() };
            names.insert(Name { intended: around.map(|around| around.keys.clone()), ..name });
        }
    }
    Ok(names)
}

/// Whether the template tests for something that may not be there, as in `steps["a"] is defined` or `"a" in steps`. In
/// such a template, a key in brackets need not exist, so brackets are not followed.
fn tests_for_absence(source: &str, syntax: Syntax) -> bool {
    let tokens: Vec<_> = tokens(source, syntax).map(|(token, _)| token).collect();
    tokens.windows(2).any(|pair| {
        matches!(
            pair,
            [Token::Ident("is" | "not"), Token::Ident("defined" | "undefined")]
                | [Token::Pipe, Token::Ident("default" | "d")]
                | [Token::Str(_), Token::Ident("in" | "not")]
        )
    })
}

/// Says how to write the name at `place`, if it looks like one that needs brackets.
pub(super) fn suggestion_at(source: &str, syntax: Syntax, place: Range<usize>) -> Option<String> {
    let touches = |chain: &Chain| chain.span.start <= place.end && place.start <= chain.span.end;
    let chain = chains(source, syntax).into_iter().find(|it| it.needs_brackets.is_some() && touches(it))?;
    Some(Name { keys: chain.keys, has_brackets: true, intended: None }.suggestion())
}

/// Returns the tokens up to the first syntax error, each with its place in `source`.
pub(super) fn tokens(source: &str, syntax: Syntax) -> impl Iterator<Item = (Token<'_>, Range<usize>)> {
    let tokens =
        machinery::tokenize(source, syntax == Syntax::Expression, ENVIRONMENT.syntax().clone()).map_while(Result::ok);
    tokens.map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
}

fn chains(source: &str, syntax: Syntax) -> Vec<Chain> {
    let mut chains = Vec::new();
    let mut follows_dot = false;
    for (token, span) in tokens(source, syntax) {
        if matches!(token, Token::Ident(_)) && !follows_dot {
            chains.push(Chain::at(source, span.start));
        }
        follows_dot = matches!(token, Token::Dot);
    }
    chains
}

/// A variable and the keys after it, read as a person would read them: `-` counts as a part of a key.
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
        let (variable, mut rest) = split_word(&source[start..], is_identifier_char);
        let mut chain = Self { span: 0..0, keys: vec![variable.to_owned()], bracketed: None, needs_brackets: None };
        loop {
            let position = chain.keys.len();
            let key;
            if let Some(dotted) = dotted_key(rest) {
                (key, rest) = dotted;
                if !is_identifier(key) {
                    chain.needs_brackets.get_or_insert(position);
                }
            } else if let Some(quoted) = quoted_key(rest) {
                (key, rest) = quoted;
                chain.bracketed.get_or_insert(position);
            } else {
                return Self { span: start..source.len() - rest.len(), ..chain };
            }
            chain.keys.push(key.to_owned());
        }
    }

    /// Returns the name that MiniJinja reports for this chain: its start, as far as that is identifiers and dots.
    fn dotted<'s>(&self, source: &'s str) -> &'s str {
        let (text, _) = split_word(&source[self.span.clone()], |c| is_identifier_char(c) || c == '.');
        let index = text.match_indices('.').find(|(dot, _)| text[dot + 1..].starts_with(|c: char| c.is_ascii_digit()));
        index.map_or(text, |(dot, _)| &text[..dot])
    }

    /// Returns the name up to the first key that needs brackets. Up to there, Jinja reads the chain as a person does.
    fn name(&self) -> Name {
        let keys = self.keys[..self.needs_brackets.unwrap_or(self.keys.len())].to_vec();
        Name { has_brackets: self.bracketed.is_some_and(|position| position < keys.len()), keys, intended: None }
    }
}

/// Splits `.key` off the start of a text. Returns the key and the rest.
fn dotted_key(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('.')?;
    let (word, _) = split_word(text, |c| c.is_alphanumeric() || matches!(c, '_' | '-'));
    Some(text.split_at(word.trim_end_matches('-').len())).filter(|(key, _)| !key.is_empty())
}

/// Splits `["key"]` off the start of a text. Returns the key and the rest.
fn quoted_key(text: &str) -> Option<(&str, &str)> {
    let text = text.strip_prefix('[')?.trim_start();
    let quote = text.chars().next().filter(|quote| matches!(quote, '"' | '\''))?;
    let (key, rest) = text[1..].split_once(quote).filter(|(key, _)| !key.contains('\\'))?;
    Some((key, rest.trim_start().strip_prefix(']')?))
}

fn split_word(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()))
}

fn is_identifier_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_identifier(key: &str) -> bool {
    key.starts_with(|first: char| !first.is_ascii_digit()) && key.chars().all(is_identifier_char)
}
