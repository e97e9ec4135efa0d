//! Finds the paths that each file of the library names, in `use` lines, in code and in macro calls.

use std::collections::BTreeMap;

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// Each module of the library, such as `bus::store::log`, and the paths that it names. Paths into the library are
/// absolute, and start with `crate::`. Tests are left out.
pub type Library = BTreeMap<String, Vec<String>>;

pub fn library() -> Library {
    let mut sources = BTreeMap::new();
    for file in walkdir::WalkDir::new("src").into_iter().map(|entry| entry.unwrap().into_path()) {
        let Some(name) = file.to_str().unwrap().strip_suffix(".rs") else { continue };
        let parts: Vec<&str> = name.split('/').skip(1).filter(|part| *part != "mod").collect();
        if !parts.iter().any(|part| ["lib", "tests", "fuzz", "fixtures"].contains(part)) {
            sources.insert(parts.join("::"), std::fs::read_to_string(&file).unwrap());
        }
    }
    from_sources(&sources)
}

pub fn from_sources(sources: &BTreeMap<String, String>) -> Library {
    let paths_of = |module: &str, text: &str| {
        let without_tests = text.split("\nmod tests {").next().unwrap();
        let mut paths = Vec::new();
        collect_paths(without_tests.parse().unwrap(), &[], &mut paths);
        let is_child = |name: &str| sources.contains_key(&format!("{module}::{name}"));
        paths.iter().map(|path| make_absolute(path, module, is_child(&path[0]))).collect()
    };
    sources.iter().map(|(module, text)| (module.clone(), paths_of(module, text))).collect()
}

/// Adds each path of two parts or more, and each macro's name. `a::{b, c}` gives `a::b` and `a::c`.
fn collect_paths(tokens: TokenStream, prefix: &[String], paths: &mut Vec<Vec<String>>) {
    let mut tokens = tokens.into_iter().peekable();
    while let Some(token) = tokens.next() {
        let first = match token {
            TokenTree::Ident(name) => name.to_string(),
            TokenTree::Group(group) => {
                // `pub(in crate::bus)` uses nothing.
                if group.stream().into_iter().next().is_none_or(|first| first.to_string() != "in") {
                    collect_paths(group.stream(), &[], paths);
                }
                continue;
            }
            _ => continue,
        };
        let mut path = [prefix, &[first]].concat();
        let mut is_prefix = false;
        while tokens.next_if(|next| is_punct(next, ':')).is_some()
            && tokens.next_if(|next| is_punct(next, ':')).is_some()
        {
            match tokens.next() {
                Some(TokenTree::Ident(name)) => path.push(name.to_string()),
                Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Brace => {
                    collect_paths(group.stream(), &path, paths);
                    is_prefix = true;
                }
                Some(TokenTree::Punct(star)) if star.as_char() == '*' => path.push("*".to_owned()),
                _ => break,
            }
        }
        let is_macro = tokens.peek().is_some_and(|next| is_punct(next, '!'));
        if !is_prefix && (path.len() > 1 || is_macro) {
            paths.push(path);
        }
    }
}

fn is_punct(token: &TokenTree, wanted: char) -> bool {
    matches!(token, TokenTree::Punct(punct) if punct.as_char() == wanted)
}

fn make_absolute(path: &[String], module: &str, starts_at_child: bool) -> String {
    let is_relative = path[0] == "self" || path[0] == "super" || (starts_at_child && path.len() > 1);
    if !is_relative {
        return path.join("::");
    }
    let mut absolute: Vec<&str> = ["crate"].into_iter().chain(module.split("::")).collect();
    for part in path {
        match part.as_str() {
            "self" => {}
            "super" => drop(absolute.pop()),
            name => absolute.push(name),
        }
    }
    absolute.join("::")
}

/// Whether `path` is `parent`, or something inside it.
pub fn is_within(path: &str, parent: &str) -> bool {
    path.strip_prefix(parent).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}
