//! The blocks of a reStructuredText file, with the directives of Sphinx.

use super::{Builder, Depth, Format, end_of, indent, list_item, rule, table};

/// Directives whose body is code.
const CODE: &str = "code code-block sourcecode doctest testcode parsed-literal";
/// Directives that are skipped with their body.
const HIDDEN: &str = "audit-event codeauthor contents figure highlight image include index literalinclude math meta \
                      moduleauthor productionlist program raw sectionauthor tabularcolumns testcleanup testoutput \
                      testsetup toctree";
/// Directives that wrap ordinary text, and whose argument is not part of it.
const WRAPPERS: &str = "container csv-table glossary list-table only rst-class table";
/// Directives whose argument is the start of their text.
const NOTES: &str = "attention caution danger error hint impl-detail important note seealso tip warning";
/// Directives about versions and platforms, each with the words that open its passage.
const LABELS: [(&str, &str); 5] = [
    ("versionadded", "New in version"),
    ("versionchanged", "Changed in version"),
    ("deprecated", "Deprecated since version"),
    ("deprecated-removed", "Deprecated since, and removed in, versions"),
    ("availability", "Availability:"),
];
/// Directives whose name belongs to the current module.
const MEMBERS: &str = "class coroutinefunction data decorator exception function";

pub fn parse(lines: &[&str], out: &mut Builder) {
    let mut parser = Parser { lines, out, underlines: Vec::new(), module: "" };
    let mut at = 0;
    while at < lines.len() {
        at = if lines[at].is_empty() { at + 1 } else { parser.block(at) };
    }
}

struct Parser<'a> {
    lines: &'a [&'a str],
    out: &'a mut Builder,
    /// Underline characters in order of first use, which is what gives a heading its level.
    underlines: Vec<char>,
    /// The Python module that the last `module` or `currentmodule` directive named; empty if there is none.
    module: &'a str,
}

/// Unless its comment says otherwise, each method reads the block at `at`, and returns the line after it.
impl<'a> Parser<'a> {
    fn block(&mut self, at: usize) -> usize {
        let line = self.lines[at].trim_start();
        let margin = indent(self.lines[at]);
        let next = self.lines.get(at + 1).copied().unwrap_or_default();
        self.out.close(Depth::Definition { indent: margin });
        if let Some((name, argument)) = directive(line) {
            self.directive(at, name, argument)
        } else if line == ".." || line.starts_with(".. ") {
            self.end_of_body(at + 1, margin)
        } else if line.starts_with("+-") && line.ends_with('+') {
            table::grid(self.lines, at, self.out)
        } else if line.contains("= ") && line.chars().all(|c| c == '=' || c == ' ') {
            table::ruled(self.lines, at, self.out)
        } else if rule(line).is_some() {
            at + 1
        } else if let Some(mark) = rule(next) {
            if !self.underlines.contains(&mark) {
                self.underlines.push(mark);
            }
            let level = self.underlines.iter().take_while(|&&known| known != mark).count();
            self.out.open(Depth::Heading { level }, self.out.plain(line));
            at + 2
        } else if line.starts_with(">>>") {
            let end = end_of(self.lines, at + 1, |line| !line.is_empty());
            self.out.code(&self.lines[at..end], at);
            end
        } else if indent(next) > margin && is_term(line) {
            self.out.open(Depth::Definition { indent: margin }, self.out.plain(line));
            at + 1
        } else {
            self.paragraph(at, list_item(line).unwrap_or(line))
        }
    }

    fn paragraph(&mut self, at: usize, first: &str) -> usize {
        let mut end = at + 1;
        while end < self.lines.len() && self.continues(at, end) {
            end += 1;
        }
        let mut lines = self.lines[at..end].to_vec();
        lines[0] = first;
        self.out.paragraph(&lines, at);
        if !self.lines[end - 1].ends_with("::") {
            return end;
        }
        // The code after `::` is indented further than the text, which in a list item starts after the bullet.
        let bullet_width = if end == at + 1 && list_item(self.lines[at]).is_some() { 2 } else { 0 };
        let margin = indent(self.lines[end - 1]) + bullet_width;
        let code_end = self.end_of_body(end, margin);
        self.out.code(&self.lines[end..code_end], end);
        code_end
    }

    /// Whether the line `at` belongs to the paragraph that begins at `start`.
    fn continues(&self, start: usize, at: usize) -> bool {
        let above = self.lines[at - 1];
        let line = self.lines[at].trim_start();
        let may_list = list_item(self.lines[start]).is_some() || above.ends_with(':');
        // Plain text often has one fact on each line. A short line was not wrapped, so it ends its paragraph.
        let unwrapped = self.out.format == Format::Plain && above.len() < 55 && !line.starts_with(char::is_lowercase);
        !(line.is_empty() || line.starts_with(".. ") || unwrapped || (may_list && list_item(line).is_some()))
    }

    fn directive(&mut self, at: usize, name: &str, argument: &'a str) -> usize {
        let margin = indent(self.lines[at]);
        let after_options = end_of(self.lines, at + 1, |line| indent(line) > margin && is_option(line));
        if is_listed(CODE, name) {
            let end = self.end_of_body(after_options, margin);
            self.out.code(&self.lines[after_options..end], after_options);
            end
        } else if is_listed(HIDDEN, name) {
            self.end_of_body(at + 1, margin)
        } else if is_listed("module currentmodule", name) {
            self.module = if argument == "None" { "" } else { argument };
            end_of(self.lines, at + 1, |line| indent(line) > margin)
        } else if is_listed(WRAPPERS, name) || argument.is_empty() {
            after_options
        } else if is_listed(NOTES, name) {
            self.paragraph(at, argument)
        } else if let Some((_, label)) = LABELS.iter().find(|(known, _)| *known == name) {
            self.labelled(at, label, argument)
        } else {
            self.definition(at, name)
        }
    }

    /// A note on a version. It stays one passage, because without its label "The default is 3" would seem to be
    /// current.
    fn labelled(&mut self, at: usize, label: &str, argument: &str) -> usize {
        let body_end = self.end_of_body(at + 1, indent(self.lines[at]));
        let end = (at..body_end).rfind(|&n| !self.lines[n].is_empty()).unwrap_or(at) + 1;
        let punctuation = if argument.contains(' ') || label.ends_with(':') {
            ""
        } else if end > at + 1 {
            ":"
        } else {
            "."
        };
        let text = format!("{label} {argument}{punctuation} {}", self.lines[at + 1..end].join(" "));
        self.out.push(self.out.plain(&text), at..end);
        end
    }

    /// One or more signatures that share the description below them.
    fn definition(&mut self, at: usize, name: &str) -> usize {
        let margin = indent(self.lines[at]);
        let is_same_directive = |line: &str| directive(line.trim_start()).is_some_and(|(other, _)| other == name);
        let is_signature =
            |line: &str| indent(line) > margin + 3 || (indent(line) == margin && is_same_directive(line));
        let end = end_of(self.lines, at + 1, is_signature);
        let mut title = String::new();
        for line in self.lines[at..end].iter().filter(|line| !is_option(line)).map(|line| line.trim_start()) {
            let signature = directive(line).map_or(line, |(_, argument)| argument);
            let wrapped = title.matches('(').count() > title.matches(')').count();
            if !title.is_empty() {
                title.push_str(if wrapped { " " } else { ", " });
            }
            let qualified = self.module.is_empty() || signature.split('.').next() == self.module.split('.').next();
            if !wrapped && !qualified && is_listed(MEMBERS, name) && margin == 0 {
                title.push_str(self.module);
                title.push('.');
            }
            title.push_str(signature.replace('\\', "").trim_end());
        }
        self.out.open(Depth::Definition { indent: margin }, title);
        end_of(self.lines, end, |line| indent(line) > margin && is_option(line))
    }

    /// The first line from `start` on that is neither empty nor indented beyond `margin`.
    fn end_of_body(&self, start: usize, margin: usize) -> usize {
        end_of(self.lines, start, |line| line.is_empty() || indent(line) > margin)
    }
}

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|known| known == name)
}

/// The name and the argument of a line such as `.. function:: walk(top)`.
fn directive(line: &str) -> Option<(&str, &str)> {
    let (name, argument) = line.strip_prefix(".. ")?.split_once("::")?;
    (!name.contains(' ')).then(|| (name.strip_prefix("py:").unwrap_or(name), argument.trim()))
}

fn is_option(line: &str) -> bool {
    let word = line.split_whitespace().next().unwrap_or_default();
    word.len() > 2 && word.starts_with(':') && word.ends_with(':') && !word.contains('`')
}

/// Whether a line with indented text right below it names what that text defines.
fn is_term(line: &str) -> bool {
    let is_field = line.starts_with(':') && !line.split(' ').next().is_some_and(|word| word.contains('`'));
    list_item(line).is_none() && !is_field && line.split(' ').count() <= 6 && !line.ends_with(['.', ','])
}
