//! Reads the imports in the text of a Python module. No I/O.
//!
//! This is no parser, since it must also work on a file with a syntax error. It may take a line of a docstring for an
//! import, which at worst causes a needless restart.

/// A module that uses one of these may load any other.
const LOADERS: [&str; 6] =
    ["import_module(", "__import__(", "spec_from_file_location(", "SourceFileLoader(", "run_path(", "run_module("];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Imports {
    /// Dotted names. A relative one begins with dots. `from a import b` gives `a.b`, since `b` may be a module.
    pub names: Vec<String>,
    /// Whether the module may add folders to `sys.path`.
    pub changes_path: bool,
    /// Whether it loads modules whose names it computes.
    pub is_dynamic: bool,
}

pub(super) fn read_imports(text: &str) -> Imports {
    let lines: Vec<_> = text.lines().map(|line| line.split('#').next().unwrap_or_default()).collect();
    let code = lines.join("\n").replace("\\\n", " ");
    let changes_path = code.contains("sys.path") || code.contains("addsitedir(");
    let mut imports = Imports { changes_path, ..Imports::default() };

    let mut statements = code.split(['\n', ';', ':']);
    while let Some(statement) = statements.next() {
        match statement.split_whitespace().collect::<Vec<_>>()[..] {
            ["import", ref rest @ ..] => imports.names.extend(listed_names(&rest.join(" ")).map(str::to_owned)),
            ["from", package, ref rest @ ..] => {
                let Some(mut list) = rest.join(" ").strip_prefix("import").map(str::to_owned) else { continue };
                if list.contains('(') && !list.contains(')') {
                    list.extend(statements.clone().take_while(|line| !line.contains(')')));
                    list.extend(statements.clone().find(|line| line.contains(')')));
                }
                let dot = if package.ends_with('.') { "" } else { "." };
                imports.names.push(package.to_owned());
                imports.names.extend(listed_names(&list).map(|name| format!("{package}{dot}{name}")));
            }
            _ => {}
        }
    }
    for loader in LOADERS {
        for arguments in code.split(loader).skip(1) {
            match constant_name(arguments).filter(|_| loader == "import_module(") {
                Some(name) => imports.names.push(name.to_owned()),
                None => imports.is_dynamic = true,
            }
        }
    }
    imports.names.retain(|name| is_dotted_name(name));
    imports
}

pub(super) fn is_dotted_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '.')
}

/// The names in a list such as `(a as b, c)`, without their aliases.
fn listed_names(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '(', ')']).filter_map(|item| item.split_whitespace().next())
}

/// The name in arguments such as `"a.b")`.
fn constant_name(arguments: &str) -> Option<&str> {
    let (name, rest) = arguments.trim_start().strip_prefix(['"', '\''])?.split_once(['"', '\''])?;
    (is_dotted_name(name) && rest.trim_start().starts_with(')')).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_import_is_found() {
        let text = "import a.b as c, d  # import no
from e import (f,  # (why)
    g as h,
    i)
from . import j; from ..k import *
def broken(:
    try: import l, \\
        m
    importlib.import_module('n.o')";
        let names = ["a.b", "d", "e", "e.f", "e.g", "e.i", ".", ".j", "..k", "l", "m", "n.o"];
        assert_eq!(read_imports(text), Imports { names: names.map(str::to_owned).into(), ..Imports::default() });
    }

    #[test]
    fn a_computed_name_is_dynamic() {
        for text in ["import_module(name)", "import_module('plugins.' + name)", "import_module(f'p.{name}')"] {
            assert!(read_imports(text).is_dynamic, "{text}");
        }
    }
}
