//! The options that tell `muster batch` how to read a file that is ambiguous.

use std::path::Path;

use clap::{Args, ValueEnum};
use encoding_rs::Encoding;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Where the file leaves it open")]
pub(super) struct Options {
    /// What the file is; by default its extension and content tell
    #[arg(long)]
    pub format: Option<Format>,
    /// The encoding of a file with no byte order mark, such as windows-1251 or shift_jis
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    pub encoding: Option<&'static Encoding>,
    /// What separates cells: one character, or tab
    #[arg(long, value_name = "CHAR", value_parser = parse_delimiter)]
    pub delimiter: Option<u8>,
    /// What a quote at the start of a cell is
    #[arg(long, value_name = "MEANING")]
    pub quotes: Option<Quotes>,
    /// The line that names the columns; 0 for a list of single values with no header
    #[arg(long, value_name = "LINE")]
    pub header_row: Option<usize>,
    /// The decimal mark in number columns
    #[arg(long, value_name = "MARK")]
    pub decimal: Option<Decimal>,
    /// How to read 01/02/2024 in date columns
    #[arg(long, value_name = "ORDER")]
    pub date_order: Option<DateOrder>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Format {
    /// One JSON value a line
    Jsonl,
    /// One JSON array, with an input in each item
    Json,
    /// A table with a header
    Csv,
    /// The same, with tabs
    Tsv,
}

impl Format {
    pub fn from_extension(file: &Path) -> Option<Self> {
        match file.extension()?.to_str()?.to_lowercase().as_str() {
            "jsonl" | "ndjson" => Some(Self::Jsonl),
            "json" => Some(Self::Json),
            "csv" => Some(Self::Csv),
            "tsv" | "tab" => Some(Self::Tsv),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Quotes {
    /// It encloses the cell, as spreadsheets write it
    Enclose,
    /// It is part of the cell, as databases write TSV
    Text,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum Decimal {
    /// 1,234.5
    #[value(alias = ".")]
    Point,
    /// 1.234,5
    #[value(alias = ",")]
    Comma,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(super) enum DateOrder {
    /// The day first
    Dmy,
    /// The month first
    Mdy,
}

fn parse_encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(name.as_bytes())
        .ok_or("use a name such as utf-8, utf-16le, windows-1250, macintosh, shift_jis, gbk or euc-kr")
}

pub(super) fn parse_delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | br"\t" | b"\t" => Ok(b'\t'),
        [mark] if mark.is_ascii_punctuation() && *mark != b'"' => Ok(*mark),
        _ => Err("use one punctuation mark such as , or ; or the word tab"),
    }
}
