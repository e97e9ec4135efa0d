//! Turns a document into passages of plain text, each with its line numbers and the headings above it.
//!
//! `markdown` reads Markdown, and `rst` reads reStructuredText and plain text, with `inline` for the markup inside a
//! paragraph. `table` turns table rows into sentences. Each reader hands its blocks to a [`Builder`].
//!
//! A new format needs a variant of [`Format`], its file endings in [`Format::of`], and a reader that
//! [`Document::parse`] calls. The researcher and the reviewer share this module, so both see the same passages.

mod inline;
mod markdown;
mod rst;
mod table;

use std::ops::Range;

/// The longest code block that is kept as one passage. A longer one is too long to quote as an answer.
const MAX_CODE_LINES: usize = 10;
/// A paragraph is cut at the first sentence end after this many lines, so that a citation stays short enough
/// for a person to check. With no sentence end, it is cut at twice as many.
const MAX_PARAGRAPH_LINES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Markdown,
    Rst,
    Plain,
}

impl Format {
    /// The format that a file's name indicates, or `None` if it is not a document.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.rsplit('/').next().unwrap_or(name);
        let lowercase = name.to_lowercase();
        let known = [
            (".md", Self::Markdown),
            (".markdown", Self::Markdown),
            (".md.txt", Self::Markdown),
            (".rst", Self::Rst),
            (".rst.txt", Self::Rst),
            (".txt", Self::Plain),
            (".text", Self::Plain),
        ];
        match known.into_iter().find(|(ending, _)| lowercase.ends_with(ending)) {
            Some((_, format)) => Some(format),
            None if has_extension(name) => None,
            None => Some(Self::Plain),
        }
    }
}

/// Whether a name ends in a file type. The part after the dot in `Apache-2.0`, `README.Debian` or `COPYING.LIB` is not
/// one.
fn has_extension(name: &str) -> bool {
    let Some((stem, suffix)) = name.rsplit_once('.') else { return false };
    let is_variant = ["README", "LICENSE", "LICENCE", "COPYING", "NEWS", "NOTICE"].contains(&stem)
        && suffix.starts_with(char::is_uppercase);
    !is_variant && suffix.starts_with(char::is_alphabetic) && suffix.chars().all(char::is_alphanumeric)
}

/// The part of a document under one heading, signature or defined term.
#[derive(Debug)]
pub struct Section {
    pub title: String,
    /// The index of the section around this one.
    pub parent: Option<usize>,
}

/// A paragraph, list item, table row or code block.
#[derive(Debug)]
pub struct Passage {
    /// Prose on one line, then any code on lines indented by four spaces. Either part may be absent.
    pub text: String,
    /// The first line, counted from 1.
    pub line: usize,
    /// The last line, included.
    pub end_line: usize,
    /// The index of the innermost section around it.
    pub section: Option<usize>,
}

/// The sections and passages of one file, in the order of their lines.
#[derive(Debug, Default)]
pub struct Document {
    pub sections: Vec<Section>,
    pub passages: Vec<Passage>,
}

impl Document {
    pub fn parse(text: &str, format: Format) -> Self {
        let lines: Vec<&str> = text.lines().map(str::trim_end).collect();
        let mut builder = Builder { format, document: Self::default(), open: Vec::new() };
        match format {
            Format::Markdown => markdown::parse(&lines, &mut builder),
            // Plain text shows its structure as reStructuredText does: with underlines, bullets and indents.
            Format::Rst | Format::Plain => rst::parse(&lines, &mut builder),
        }
        builder.document
    }

    /// The sections around a passage, innermost first.
    pub fn enclosing(&self, passage: &Passage) -> impl Iterator<Item = usize> {
        std::iter::successors(passage.section, |&section| self.sections[section].parent)
    }
}

/// How deeply a section is nested. A new section ends every open one that is at least as deep. Every heading must end
/// every definition, so `Heading` sorts first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Depth {
    Heading { level: usize },
    Definition { indent: usize },
}

/// Builds a [`Document`]. A reader calls it in the order of the file: `open` for each title, and `push`, `paragraph` or
/// `code` for the text, which goes into the innermost open section.
struct Builder {
    format: Format,
    document: Document,
    /// The open sections with their indexes, outermost first.
    open: Vec<(Depth, usize)>,
}

impl Builder {
    fn close(&mut self, depth: Depth) {
        while self.open.pop_if(|(open, _)| *open >= depth).is_some() {}
    }

    fn open(&mut self, depth: Depth, title: String) {
        self.close(depth);
        let parent = self.section();
        self.open.push((depth, self.document.sections.len()));
        self.document.sections.push(Section { title, parent });
    }

    fn section(&self) -> Option<usize> {
        self.open.last().map(|&(_, section)| section)
    }

    /// What a reader sees of reStructuredText or plain text. The Markdown parser removes its markup itself.
    fn plain(&self, text: &str) -> String {
        if self.format == Format::Rst { inline::strip(text) } else { normalize(text) }
    }

    /// Adds a passage that covers `lines`, counted from 0.
    fn push(&mut self, text: String, lines: Range<usize>) {
        if text.contains(char::is_alphanumeric) {
            let section = self.section();
            self.document.passages.push(Passage { text, line: lines.start + 1, end_line: lines.end, section });
        }
    }

    fn paragraph(&mut self, lines: &[&str], start: usize) {
        for part in paragraph_parts(lines) {
            let cited = start + part.start..start + part.end;
            self.push(self.plain(&lines[part].join(" ")), cited);
        }
    }

    /// Adds code, as part of the paragraph above if that introduces it.
    fn code(&mut self, lines: &[&str], start: usize) {
        let non_empty: Vec<_> = (start..).zip(lines).filter(|(_, line)| !line.is_empty()).collect();
        let margin = non_empty.iter().map(|(_, line)| indent(line)).min().unwrap_or(0);
        let is_short = non_empty.len() <= MAX_CODE_LINES;
        // Markdown often documents options in one long commented listing, so there each group of lines between blank
        // lines becomes a passage.
        if !is_short && self.format != Format::Markdown {
            return;
        }
        let groups = non_empty.chunk_by(|(above, _), (below, _)| is_short || above + 1 == *below);
        for group in groups.flat_map(|group| group.chunks(MAX_CODE_LINES)) {
            let indented: Vec<_> = group.iter().map(|(_, line)| format!("    {}", &line[margin..])).collect();
            let text = indented.join("\n");
            let first = group[0].0;
            let end = group[group.len() - 1].0 + 1;
            let section = self.section();
            match self.document.passages.last_mut() {
                Some(above) if is_short && above.section == section && introduces(above, first) => {
                    above.text = format!("{}\n{text}", above.text);
                    above.end_line = end;
                }
                _ => self.push(text, first..end),
            }
        }
    }
}

/// The ranges of a paragraph's lines that each become a passage.
fn paragraph_parts(lines: &[&str]) -> Vec<Range<usize>> {
    let mut parts = Vec::new();
    let mut start = 0;
    while start < lines.len() {
        let limit = lines.len().min(start + 2 * MAX_PARAGRAPH_LINES);
        let sentence_end = (start + MAX_PARAGRAPH_LINES..limit).find(|&n| lines[n - 1].ends_with(['.', '!', '?']));
        let end = sentence_end.unwrap_or(limit);
        parts.push(start..end);
        start = end;
    }
    parts
}

/// Puts one space between words, and writes `---` as a dash.
fn normalize(text: &str) -> String {
    text.split_whitespace().map(|word| if word == "---" { "—" } else { word }).collect::<Vec<_>>().join(" ")
}

fn introduces(passage: &Passage, code_start: usize) -> bool {
    passage.text.ends_with(':') && code_start <= passage.end_line + 4
}

fn indent(line: &str) -> usize {
    line.len() - line.trim_start_matches([' ', '\t']).len()
}

/// The text of a list item, without its bullet or number.
fn list_item(line: &str) -> Option<&str> {
    let (marker, rest) = line.trim_start().split_once(' ')?;
    let number = marker.strip_suffix(['.', ')']).map(|number| number.trim_start_matches('('));
    let numbered = number.is_some_and(|n| n == "#" || (n.len() <= 2 && n.parse::<u8>().is_ok()));
    (numbered || matches!(marker, "-" | "*" | "+" | "•")).then(|| rest.trim_start())
}

/// The character that a line repeats, if it is an underline or a rule.
fn rule(line: &str) -> Option<char> {
    let first = line.chars().next().filter(char::is_ascii_punctuation)?;
    (line.len() >= 3 && line.chars().all(|c| c == first)).then_some(first)
}

/// The index of the first line from `start` on that is not `inside`.
fn end_of(lines: &[&str], start: usize, inside: impl Fn(&str) -> bool) -> usize {
    (start..lines.len()).find(|&n| !inside(lines[n])).unwrap_or(lines.len())
}

#[cfg(test)]
mod tests;
