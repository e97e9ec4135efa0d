//! Reads Markdown. `pulldown-cmark` parses it as CommonMark with GitHub's tables, and this module turns the parser's
//! events into sections and passages.

use std::mem::take;
use std::ops::Range;

use pulldown_cmark::{BrokenLink, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd};

use super::{Builder, Depth, end_of, normalize, paragraph_parts, table};

/// Only these tags are removed as HTML, because prose also has placeholders such as `<name>`.
const HTML_TAGS: &str = "a b br center code details div em h1 h2 h3 h4 i img kbd li ol p picture pre source span \
                         strong sub summary sup table tbody td th thead tr ul";

pub fn parse(lines: &[&str], out: &mut Builder) {
    let source = Source::new(lines);
    let mut reader = Reader { source: &source, out, text: BlockText::default(), header: Vec::new(), cells: Vec::new() };
    for (event, bytes) in events(&source.text) {
        reader.handle(event, bytes);
    }
}

/// The parser's events, each with the range of `text` that it comes from.
fn events(text: &str) -> impl Iterator<Item = (Event<'_>, Range<usize>)> {
    // `[label][target]` is read as a link even if the file does not define the target, because tools such as rustdoc
    // supply it. An index such as `m[0][1]` is no link.
    let resolve = |link: BrokenLink| {
        let is_index = text[..link.span.start].ends_with(|c: char| c.is_alphanumeric() || c == ']');
        let is_link = matches!(link.link_type, LinkType::Reference | LinkType::Collapsed) && !is_index;
        is_link.then(|| ("".into(), "".into()))
    };
    Parser::new_with_broken_link_callback(text, Options::ENABLE_TABLES, Some(resolve)).into_offset_iter()
}

/// The text that the parser reads, and the way back from its byte offsets to the file's lines, counted from 0.
struct Source<'a> {
    lines: &'a [&'a str],
    text: String,
    line_starts: Vec<usize>,
}

impl<'a> Source<'a> {
    fn new(lines: &'a [&'a str]) -> Self {
        let body_start = after_front_matter(lines);
        let mut text = String::new();
        let mut line_starts = Vec::with_capacity(lines.len());
        for (number, line) in lines.iter().enumerate() {
            line_starts.push(text.len());
            if number >= body_start {
                // The parser would end a line at a lone carriage return, but citations count only line feeds.
                text.push_str(&line.replace('\r', " "));
            }
            text.push('\n');
        }
        Self { lines, text, line_starts }
    }

    /// The lines that a range of `text` touches.
    fn lines_of(&self, bytes: &Range<usize>) -> Range<usize> {
        let first = self.line_starts.partition_point(|&start| start <= bytes.start) - 1;
        let end = self.line_starts.partition_point(|&start| start < bytes.end);
        first..end.max(first + 1)
    }
}

/// The first line after the YAML or TOML front matter. The parser's own option for front matter is not used, because
/// it also hides text between two rules further down.
fn after_front_matter(lines: &[&str]) -> usize {
    match lines.first() {
        Some(mark @ &("---" | "+++")) => lines[1..].iter().position(|line| line == mark).map_or(0, |n| n + 2),
        _ => 0,
    }
}

/// Collects the text of one block at a time, and hands each finished block to the builder.
struct Reader<'a> {
    source: &'a Source<'a>,
    out: &'a mut Builder,
    text: BlockText,
    /// The column names of the current table.
    header: Vec<String>,
    /// The finished cells of the current table row.
    cells: Vec<String>,
}

impl Reader<'_> {
    fn handle(&mut self, event: Event, bytes: Range<usize>) {
        let lines = self.source.lines_of(&bytes);
        match event {
            Event::Start(Tag::CodeBlock(kind)) => {
                self.finish_paragraph();
                let fence_lines = usize::from(matches!(kind, CodeBlockKind::Fenced(_)));
                self.text.start_at(lines.start + fence_lines);
            }
            Event::End(TagEnd::CodeBlock) => {
                let (first_line, code) = take(&mut self.text).into_verbatim();
                self.out.code(&code.lines().map(str::trim_end).collect::<Vec<_>>(), first_line);
            }
            Event::End(TagEnd::HtmlBlock) => self.finish_html(),
            Event::End(TagEnd::Heading(level)) => {
                let title = take(&mut self.text).into_plain();
                self.out.open(Depth::Heading { level: level as usize }, title);
            }
            Event::End(TagEnd::TableCell) => self.cells.push(take(&mut self.text).into_plain()),
            Event::End(TagEnd::TableHead) => self.header = take(&mut self.cells),
            Event::End(TagEnd::TableRow) => {
                self.out.push(table::row_text(&self.header, &take(&mut self.cells)), lines);
            }
            // An item of a tight list has no paragraph events, so the start of any other block ends its text.
            Event::Start(
                Tag::Paragraph
                | Tag::Heading { .. }
                | Tag::BlockQuote(_)
                | Tag::HtmlBlock
                | Tag::List(_)
                | Tag::Table(_),
            )
            | Event::End(TagEnd::Paragraph | TagEnd::Item)
            | Event::Rule => self.finish_paragraph(),
            _ => self.text.add(&event, &self.source.text, bytes, lines),
        }
    }

    fn finish_paragraph(&mut self) {
        let BlockText { first_line, lines, .. } = take(&mut self.text);
        for part in paragraph_parts(&self.source.lines[first_line..first_line + lines.len()]) {
            let cited = first_line + part.start..first_line + part.end;
            self.out.push(normalize(&lines[part].concat()), cited);
        }
    }

    /// Adds the text of an HTML block as paragraphs, since many READMEs put prose in `<p>` or `<details>`.
    fn finish_html(&mut self) {
        let (first_line, html) = take(&mut self.text).into_verbatim();
        let html = without_comments(&html);
        let lines: Vec<_> = html.lines().map(str::trim).collect();
        let mut start = end_of(&lines, 0, str::is_empty);
        while start < lines.len() {
            let end = end_of(&lines, start, |line| !line.is_empty());
            for part in paragraph_parts(&lines[start..end]) {
                let part = start + part.start..start + part.end;
                let cited = first_line + part.start..first_line + part.end;
                self.out.push(html_text(&lines[part].join(" ")), cited);
            }
            start = end_of(&lines, end, str::is_empty);
        }
    }
}

/// What a reader sees of one block, kept line by line so that a long paragraph can be cut into passages.
#[derive(Default)]
struct BlockText {
    first_line: usize,
    /// One entry for each line of the block. Text that spans lines, such as code, is in the entry where it starts.
    lines: Vec<String>,
    /// How many images are open. The description of an image is left out.
    open_images: usize,
    /// Whether the open link keeps its angle brackets. CommonMark also finds a link in `Vec<std::string>`.
    in_brackets: bool,
}

impl BlockText {
    fn start_at(&mut self, line: usize) {
        self.first_line = line;
        self.lines = vec![String::new()];
    }

    /// Adds what an event shows. `bytes` is the event's place in `source`, and `lines` its place in the file.
    fn add(&mut self, event: &Event, source: &str, bytes: Range<usize>, lines: Range<usize>) {
        let shown = match event {
            Event::Text(text) | Event::Code(text) | Event::Html(text) => text,
            Event::InlineHtml(tag) => tag_text(tag),
            Event::SoftBreak | Event::HardBreak => " ",
            // CommonMark finds emphasis in `2*3*4`. Without its stars, that would be quoted as another number.
            Event::Start(Tag::Emphasis) | Event::End(TagEnd::Emphasis)
                if source[..bytes.start].ends_with(char::is_alphanumeric) =>
            {
                "*"
            }
            Event::Start(Tag::Image { .. }) => {
                self.open_images += 1;
                ""
            }
            Event::End(TagEnd::Image) => {
                self.open_images -= 1;
                ""
            }
            Event::Start(Tag::Link { link_type: LinkType::Autolink | LinkType::Email, dest_url, .. })
                if !dest_url.starts_with("http") =>
            {
                self.in_brackets = true;
                "<"
            }
            Event::End(TagEnd::Link) if take(&mut self.in_brackets) => ">",
            Event::Start(Tag::Emphasis | Tag::Strong | Tag::Link { .. }) => "",
            _ => return,
        };
        if self.lines.is_empty() {
            self.start_at(lines.start);
        }
        let length = self.lines.len().max(lines.end.saturating_sub(self.first_line));
        self.lines.resize(length, String::new());
        if self.open_images == 0 {
            // An event that ends a span has the place of the whole span.
            let line = if matches!(event, Event::End(_)) { lines.end - 1 } else { lines.start };
            self.lines[line.saturating_sub(self.first_line)].push_str(shown);
        }
    }

    fn into_plain(self) -> String {
        normalize(&self.lines.concat())
    }

    /// The first line of a block of code or HTML, and its text with the line breaks.
    fn into_verbatim(self) -> (usize, String) {
        (self.first_line, self.lines.concat())
    }
}

/// What an HTML tag or comment shows.
fn tag_text(tag: &str) -> &str {
    let name = tag.trim_matches(['<', '/', '>']).split_whitespace().next().unwrap_or_default();
    if name == "br" {
        " "
    } else if name.starts_with("!--") || HTML_TAGS.split(' ').any(|known| known == name) {
        ""
    } else {
        tag
    }
}

/// Removes the comments from HTML and keeps their line breaks, so that the other lines keep their numbers.
fn without_comments(html: &str) -> String {
    let mut kept = String::new();
    let mut rest = html;
    while let Some((before, opened)) = rest.split_once("<!--") {
        let (comment, after) = opened.split_once("-->").unwrap_or((opened, ""));
        kept.push_str(before);
        kept.extend(comment.matches('\n'));
        rest = after;
    }
    kept + rest
}

/// What one line of HTML shows, without its tags and with its entities decoded.
fn html_text(html: &str) -> String {
    // The parser leaves an HTML block unread. After an empty element, it reads the same text as a paragraph.
    let source = format!("<i></i>{html}");
    let mut text = BlockText::default();
    for (event, bytes) in events(&source) {
        text.add(&event, &source, bytes, 0..1);
    }
    text.into_plain()
}
