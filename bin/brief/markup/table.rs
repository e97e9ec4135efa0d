//! Tables. Each row becomes a passage that names its columns, so that it reads on its own.

use std::ops::Range;

use super::{Builder, end_of};

/// Reads a reStructuredText table drawn with `+---+`, and returns the line after it.
pub fn grid(lines: &[&str], start: usize, out: &mut Builder) -> usize {
    let end = end_of(lines, start + 1, |line| line.trim_start().starts_with(['+', '|']));
    let mut header = Vec::new();
    let mut current = Vec::new();
    let mut first = start + 1;
    for (n, line) in lines.iter().enumerate().take(end).skip(start + 1) {
        if line.trim_start().starts_with('|') {
            append_cells(&mut current, cells(line));
            continue;
        }
        if line.contains("+=") {
            header = std::mem::take(&mut current);
        } else {
            push_row(&header, &std::mem::take(&mut current), first..n, out);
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
    let mut header = Vec::new();
    let mut rows: Vec<(Vec<String>, Range<usize>)> = Vec::new();
    for (n, line) in lines.iter().enumerate().take(end).skip(start + 1) {
        if *line == border {
            // The rows above an inner border are the header.
            for (cells, _) in rows.drain(..) {
                append_cells(&mut header, cells);
            }
            continue;
        }
        let ends = columns.iter().skip(1).chain([&usize::MAX]);
        let cells: Vec<String> =
            columns.iter().zip(ends).map(|(&from, &to)| line.chars().take(to).skip(from).collect()).collect();
        match rows.last_mut() {
            // A line whose first cell is empty continues the row above.
            Some((above, lines)) if cells[0].trim().is_empty() => {
                append_cells(above, cells);
                lines.end = n + 1;
            }
            _ => rows.push((cells, n..n + 1)),
        }
    }
    for (cells, lines) in rows {
        push_row(&header, &cells, lines, out);
    }
    end + 1
}

fn cells(line: &str) -> Vec<String> {
    let line = line.trim().replace("\\|", "\0");
    let inner = line.strip_prefix('|').unwrap_or(&line);
    inner.strip_suffix('|').unwrap_or(inner).split('|').map(|cell| cell.replace('\0', "|")).collect()
}

/// Appends the cells of one more line to the cells of a row.
fn append_cells(row: &mut Vec<String>, continued: Vec<String>) {
    row.resize(row.len().max(continued.len()), String::new());
    for (cell, more) in row.iter_mut().zip(continued) {
        cell.push(' ');
        cell.push_str(more.trim());
    }
}

fn push_row(header: &[String], cells: &[String], lines: Range<usize>, out: &mut Builder) {
    let plain = |cells: &[String]| cells.iter().map(|cell| out.plain(cell)).collect::<Vec<_>>();
    out.push(row_text(&plain(header), &plain(cells)), lines);
}

/// A row as one sentence, such as `Name: timeout; Default: 45 s.` The header and the cells must be free of markup.
pub fn row_text(header: &[String], cells: &[String]) -> String {
    let mut named = Vec::new();
    for (column, cell) in cells.iter().enumerate().filter(|(_, cell)| !cell.is_empty()) {
        let cell = cell.strip_suffix('.').filter(|_| cell.contains(' ')).unwrap_or(cell);
        match header.get(column) {
            Some(name) if !name.is_empty() => named.push(format!("{name}: {cell}")),
            _ => named.push(cell.to_owned()),
        }
    }
    format!("{}.", named.join("; "))
}
