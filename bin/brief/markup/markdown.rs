//! The blocks of a Markdown file.

use super::{Builder, Depth, end_of, indent, list_item, rule, table};

pub fn parse(lines: &[&str], out: &mut Builder) {
    let lines: Vec<_> = lines.iter().map(|line| unquote(line)).collect();
    let mut at = after_front_matter(&lines);
    let mut in_list = false;
    while at < lines.len() {
        if !lines[at].is_empty() {
            in_list = list_item(lines[at]).is_some() || (in_list && indent(lines[at]) > 0);
        }
        at = block(&lines, at, in_list, out);
    }
}

/// Reads the block at `at`, and returns the line after it.
fn block(lines: &[&str], at: usize, in_list: bool, out: &mut Builder) -> usize {
    let line = lines[at].trim_start();
    let next = lines.get(at + 1).copied().unwrap_or_default();
    if line.is_empty() || is_link_target(line) {
        at + 1
    } else if let Some(fence) = fence(line) {
        let end = end_of(lines, at + 1, |line| !line.trim_start().starts_with(fence));
        out.code(&lines[at + 1..end], at + 1);
        end + 1
    } else if is_indented(lines[at]) && !in_list {
        let end = end_of(lines, at + 1, |line| line.is_empty() || is_indented(line));
        out.code(&lines[at..end], at);
        end
    } else if rule(line).is_some() {
        at + 1
    } else if line.starts_with("<!--") {
        end_of(lines, at, |line| !line.contains("-->")) + 1
    } else if let Some((level, title)) = heading(line) {
        out.open(Depth::Heading { level }, out.plain(title));
        at + 1
    } else if let (Some(mark @ ('=' | '-')), false) = (rule(next), in_list) {
        out.open(Depth::Heading { level: if mark == '=' { 1 } else { 2 } }, out.plain(line));
        at + 2
    } else if line.contains('|') && next.contains('|') && next.chars().all(|c| "|-: ".contains(c)) {
        table::piped(lines, at, out)
    } else {
        let end = end_of(lines, at + 1, continues);
        let mut paragraph = lines[at..end].to_vec();
        paragraph[0] = list_item(line).unwrap_or(line);
        out.paragraph(&paragraph, at);
        end
    }
}

fn continues(line: &str) -> bool {
    let line = line.trim_start();
    let starts_block = list_item(line).or(fence(line)).is_some() || heading(line).is_some() || rule(line).is_some();
    !(line.is_empty() || line.starts_with('|') || starts_block)
}

fn after_front_matter(lines: &[&str]) -> usize {
    match lines.first() {
        Some(mark @ &("---" | "+++")) => lines[1..].iter().position(|line| line == mark).map_or(0, |n| n + 2),
        _ => 0,
    }
}

fn unquote(line: &str) -> &str {
    if line == ">" { "" } else { line.strip_prefix("> ").unwrap_or(line) }
}

fn is_indented(line: &str) -> bool {
    line.starts_with("    ") || line.starts_with('\t')
}

fn is_link_target(line: &str) -> bool {
    line.starts_with('[') && line.split_once("]: ").is_some_and(|(_, target)| !target.contains(' '))
}

fn fence(line: &str) -> Option<&str> {
    let mark = line.chars().next().filter(|c| matches!(c, '`' | '~'))?;
    let language = line.trim_start_matches(mark);
    let fence = &line[..line.len() - language.len()];
    (fence.len() >= 3 && !language.contains('`')).then_some(fence)
}

fn heading(line: &str) -> Option<(usize, &str)> {
    let (marks, title) = line.split_once(' ')?;
    ((1..=6).contains(&marks.len()) && marks.bytes().all(|b| b == b'#'))
        .then(|| (marks.len(), title.trim_end_matches('#').strip_suffix(' ').unwrap_or(title)))
}
