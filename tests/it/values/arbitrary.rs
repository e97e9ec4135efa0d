//! Arbitrary JSON text, with what must come of it. It knows the right answer by how it made the text, not by parsing
//! it.

use serde_json::{Map, Value, json};

/// One JSON text.
#[derive(Debug, Clone)]
pub struct Sample {
    /// On one line.
    pub text: String,
    /// The value that must arrive, or the path that a refusal must name. A sample has at most one such place.
    pub expected: Result<Value, String>,
}

/// `VALUES_SEED` gives other samples.
pub fn seed() -> u64 {
    let seed = std::env::var("VALUES_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("VALUES_SEED={seed}");
    seed
}

/// About a quarter of them cannot be kept. `VALUES_TIMES` multiplies the count.
pub fn samples(count: usize) -> Vec<Sample> {
    let times = std::env::var("VALUES_TIMES").map_or(1, |times| times.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed());
    let sample = |index: usize| {
        let mut maker = Maker { random: &mut random };
        if index % 4 == 3 {
            let (text, path) = maker.unkept(3);
            Sample { text, expected: Err(format!("${path}")) }
        } else {
            let (text, value) = maker.kept(4);
            Sample { text, expected: Ok(value) }
        }
    };
    (0..count * times).map(sample).collect()
}

const TEXTS: &[&str] = &[
    "",
    " ",
    "$serde_json::private::RawValue",
    "$serde_json::private::Number",
    "$toml_private_datetime",
    "__proto__",
    "value",
    "blob",
    "type",
    "id",
    "items",
    "{{ 1 + 1 }}",
    "{% raw %}",
    "${HOME}",
    "<b>&amp;'</b>",
    "```json",
    "18446744073709551617",
    "007",
    "NaN",
    "null",
    "[1]",
    r"\ud83d",
    "line\r\nend\n",
    "\0\u{1b}[2J\u{7f}\u{85}",
    "\u{feff}\u{2028}\u{fffd}\u{ffff}",
    "Zoë e\u{301} 😀",
];

struct Maker<'a> {
    random: &'a mut fastrand::Rng,
}

impl Maker<'_> {
    fn kept(&mut self, depth: u32) -> (String, Value) {
        match self.random.u8(..if depth == 0 { 6 } else { 12 }) {
            0 => {
                let word = self.pick(&[Value::Null, json!(true), json!(false)]);
                (word.to_string(), word)
            }
            1..=3 => self.number(),
            4 | 5 => {
                let text = self.text();
                (self.quoted(&text), text.into())
            }
            6 | 7 => {
                let (texts, items): (Vec<_>, Vec<_>) = (0..self.random.u8(..5)).map(|_| self.kept(depth - 1)).unzip();
                (format!("[{}]", texts.join(", ")), items.into())
            }
            _ => {
                let (mut texts, mut fields) = (Vec::new(), Map::new());
                for _ in 0..self.random.u8(..5) {
                    let (key, (text, value)) = (self.text(), self.kept(depth - 1));
                    if !fields.contains_key(&key) {
                        texts.push(format!("{}: {text}", self.quoted(&key)));
                        fields.insert(key, value);
                    }
                }
                (format!("{{{}}}", texts.join(",")), fields.into())
            }
        }
    }

    fn number(&mut self) -> (String, Value) {
        let value = match self.random.u8(..6) {
            0 => json!(self.random.u64(..) >> self.random.u8(..12)),
            1 => json!(self.random.i64(..) >> self.random.u8(..64)),
            2 => self.pick(&[json!(u64::MAX), json!(i64::MIN), json!(i64::MAX), json!((1_u64 << 53) + 1), json!(0)]),
            3 => json!(self.pick(&[1.0, -0.0, 0.1 + 0.2, 1e21, 1e-7, 5e-324, f64::MAX, f64::MIN_POSITIVE])),
            4 => json!(f64::from(self.random.i32(..)) / 100.0),
            // One bit of the exponent is cleared, which keeps it finite.
            _ => json!(f64::from_bits(self.random.u64(..) & !(1 << 52))),
        };
        match value.as_f64() {
            Some(float) if value.is_f64() && self.random.bool() => (format!("{float:E}"), value),
            _ => (value.to_string(), value),
        }
    }

    fn text(&mut self) -> String {
        match self.random.u8(..40) {
            // Long enough to be stored in chunks.
            0 => self.pick(TEXTS).repeat(1000),
            1..=24 => self.pick(TEXTS).to_owned(),
            25..=32 => (0..self.random.u8(..8)).map(|_| self.random.char('\0'..='\u{ff}')).collect(),
            _ => (0..self.random.u8(..8)).map(|_| self.random.char(..)).collect(),
        }
    }

    fn quoted(&mut self, text: &str) -> String {
        if self.random.u8(..4) > 0 {
            return json!(text).to_string();
        }
        format!("\"{}\"", text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect::<String>())
    }

    /// A text with one place that cannot be kept, and the path to it.
    fn unkept(&mut self, depth: u32) -> (String, String) {
        let digits = |random: &mut fastrand::Rng, count: usize| -> String {
            (0..count).map(|_| random.char('1'..='9')).collect()
        };
        let (length, sign) = (self.random.usize(21..40), self.pick(&["", "-"]));
        let text = match self.random.u8(..if depth == 0 { 6 } else { 14 }) {
            0 => format!("{sign}{}", digits(self.random, length)),
            1 => format!("{sign}{}.{}", digits(self.random, 2), digits(self.random, length - 5)),
            2 => self.pick(&["18446744073709551616", "-9223372036854775809", "9007199254740993.0"]).to_owned(),
            3 => format!("{sign}1e{}{}", self.pick(&["", "-"]), self.random.u16(400..)),
            4 => format!(r#""cut \u{:04x} here""#, self.random.u16(0xd800..=0xdfff)),
            5 => return (r#"{"twice": 1, "twice": 2}"#.to_owned(), ".twice".to_owned()),
            6..=9 => {
                let (before, (text, path)) = (self.kept(1).0, self.unkept(depth - 1));
                return (format!("[{before}, {text}]"), format!("[1]{path}"));
            }
            _ => {
                let (before, (text, path)) = (self.kept(1).0, self.unkept(depth - 1));
                return (format!(r#"{{"before": {before}, "here": {text}}}"#), format!(".here{path}"));
            }
        };
        (text, String::new())
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }
}
