//! Turns a document into plain passages that remember their lines and the headings above them.

mod inline;
mod markdown;
mod rst;
mod table;

use std::ops::Range;

/// The longest code block that is kept whole. Longer ones are listings, not answers.
const MAX_CODE_LINES: usize = 10;
/// A paragraph is cut at the first sentence end after this many lines, so that a citation stays checkable.
const MAX_PARAGRAPH_LINES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    Markdown,
    Rst,
    Plain,
}

impl Format {
    /// The format that a file's name announces, or `None` if it is not a document.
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
        let announced = known.into_iter().find(|(ending, _)| lowercase.ends_with(ending)).map(|(_, format)| format);
        announced.or_else(|| (!has_extension(name)).then_some(Self::Plain))
    }
}

/// What follows the dot in `Apache-2.0`, `README.Debian` or `COPYING.LIB` is no type of file.
fn has_extension(name: &str) -> bool {
    let Some((stem, suffix)) = name.rsplit_once('.') else { return false };
    let is_variant = ["README", "LICENSE", "LICENCE", "COPYING", "NEWS", "NOTICE"].contains(&stem)
        && suffix.starts_with(char::is_uppercase);
    !is_variant && suffix.starts_with(char::is_alphabetic) && suffix.chars().all(char::is_alphanumeric)
}

/// What stands under a heading, a signature or a defined term.
#[derive(Debug)]
pub struct Section {
    pub title: String,
    pub parent: Option<usize>,
}

/// A paragraph, list item, table row or code block.
#[derive(Debug)]
pub struct Passage {
    /// Prose on one line, then any code on lines indented by four spaces. Either part may be absent.
    pub text: String,
    pub line: usize,
    pub end_line: usize,
    pub section: Option<usize>,
}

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
            // Plain text that has any structure borrows it from the same habits: underlines, bullets, indents.
            Format::Rst | Format::Plain => rst::parse(&lines, &mut builder),
        }
        builder.document
    }

    /// The sections around a passage, innermost first.
    pub fn enclosing(&self, passage: &Passage) -> impl Iterator<Item = usize> {
        std::iter::successors(passage.section, |&section| self.sections[section].parent)
    }
}

/// What ends a section. Any heading ends a definition, hence the order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Depth {
    Heading { level: usize },
    Definition { indent: usize },
}

struct Builder {
    format: Format,
    document: Document,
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
        let filled: Vec<_> = (start..).zip(lines).filter(|(_, line)| !line.is_empty()).collect();
        let margin = filled.iter().map(|(_, line)| indent(line)).min().unwrap_or(0);
        let whole = filled.len() <= MAX_CODE_LINES;
        // Markdown often documents options in one long commented listing, so its stanzas are searched too.
        if !whole && self.format != Format::Markdown {
            return;
        }
        let stanzas = filled.chunk_by(|a, b| whole || a.0 + 1 == b.0);
        for stanza in stanzas.flat_map(|stanza| stanza.chunks(MAX_CODE_LINES)) {
            let text: Vec<_> = stanza.iter().map(|(_, line)| format!("    {}", &line[margin..])).collect();
            let (text, first, end) = (text.join("\n"), stanza[0].0, stanza[stanza.len() - 1].0 + 1);
            let section = self.section();
            match self.document.passages.last_mut() {
                Some(above) if whole && above.section == section && introduces(above, first) => {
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
