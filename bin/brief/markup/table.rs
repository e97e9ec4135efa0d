//! Tables. Each row becomes a passage that names its columns, so that it reads on its own.

use std::ops::Range;

use super::{Builder, end_of};

/// Reads a Markdown table whose header is at `start`, and returns the line after it.
pub fn piped(lines: &[&str], start: usize, out: &mut Builder) -> usize {
    let end = end_of(lines, start + 2, |line| line.contains('|'));
    let header = cells(lines[start]);
    for (n, line) in lines.iter().enumerate().take(end).skip(start + 2) {
        row(&header, &cells(line), n..n + 1, out);
    }
    end
}

/// Reads a reStructuredText table drawn with `+---+`, and returns the line after it.
pub fn grid(lines: &[&str], start: usize, out: &mut Builder) -> usize {
    let end = end_of(lines, start + 1, |line| line.trim_start().starts_with(['+', '|']));
    let (mut header, mut current, mut first) = (Vec::new(), Vec::new(), start + 1);
    for (n, line) in lines.iter().enumerate().take(end).skip(start + 1) {
        if line.trim_start().starts_with('|') {
            extend(&mut current, cells(line));
            continue;
        }
        if line.contains("+=") {
            header = std::mem::take(&mut current);
        } else {
            row(&header, &std::mem::take(&mut current), first..n, out);
        }
        first = n + 1;
    }
    end
}

/// Reads a reStructuredText table ruled with `===  ===`, and returns the line after it.
pub fn ruled(lines: &[&str], start: usize, out: &mut Builder) -> usize {
    let border = lines[start];
    let closes = |n: usize| lines[n] == border && lines.get(n + 1).is_none_or(|next| next.is_empty());
    let Some(end) = (start + 1..lines.len()).find(|&n| closes(n)) else { return start + 1 };
    let columns: Vec<_> = format!(" {border}").match_indices(" =").map(|(at, _)| at).collect();
    let (mut header, mut rows) = (Vec::new(), Vec::<(Vec<String>, Range<usize>)>::new());
    for (n, line) in lines.iter().enumerate().take(end).skip(start + 1) {
        let ends = columns.iter().skip(1).chain([&usize::MAX]);
        let cells: Vec<String> =
            columns.iter().zip(ends).map(|(&from, &to)| line.chars().take(to).skip(from).collect()).collect();
        match rows.last_mut() {
            _ if *line == border => rows.drain(..).for_each(|(cells, _)| extend(&mut header, cells)),
            Some((above, lines)) if cells[0].trim().is_empty() => {
                extend(above, cells);
                lines.end = n + 1;
            }
            _ => rows.push((cells, n..n + 1)),
        }
    }
    for (cells, lines) in rows {
        row(&header, &cells, lines, out);
    }
    end + 1
}

fn cells(line: &str) -> Vec<String> {
    let line = line.trim().replace("\\|", "\0");
    let inner = line.strip_prefix('|').unwrap_or(&line);
    inner.strip_suffix('|').unwrap_or(inner).split('|').map(|cell| cell.replace('\0', "|")).collect()
}

fn extend(row: &mut Vec<String>, continued: Vec<String>) {
    row.resize(row.len().max(continued.len()), String::new());
    for (cell, more) in row.iter_mut().zip(continued) {
        cell.push(' ');
        cell.push_str(more.trim());
    }
}

fn row(header: &[String], cells: &[String], lines: Range<usize>, out: &mut Builder) {
    let named = cells.iter().enumerate().filter_map(|(column, cell)| {
        let (name, cell) = (header.get(column).map(|name| out.plain(name)).unwrap_or_default(), out.plain(cell));
        let cell = cell.strip_suffix('.').filter(|_| cell.contains(' ')).unwrap_or(&cell);
        (!cell.is_empty()).then(|| if name.is_empty() { cell.to_owned() } else { format!("{name}: {cell}") })
    });
    let text = named.collect::<Vec<_>>().join("; ");
    out.push(format!("{text}."), lines);
}
