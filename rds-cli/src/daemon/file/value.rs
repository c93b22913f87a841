//! TOML values as people write them, and faults that know their place in the text.

use std::fmt::Display;
use std::ops::Range;
use std::str::FromStr;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::failure::Failure;

/// How much of a line an error shows on each side of its fault.
const SHOWN_CHARACTERS: usize = 60;

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Debug)]
pub struct Fault {
    offset: usize,
    problem: String,
    hint: Option<String>,
}

impl Fault {
    pub fn new(span: Range<usize>, problem: impl Display) -> Self {
        Self {
            offset: span.start,
            problem: problem.to_string(),
            hint: None,
        }
    }

    pub fn hint(self, hint: impl Display) -> Self {
        let hint = Some(hint.to_string());
        Self { hint, ..self }
    }

    /// Names and shows its line of `text`.
    pub fn locate(self, text: &str) -> Failure {
        let (before, after) = text.split_at(text.floor_char_boundary(self.offset));
        let number = before.split('\n').count();
        let left: Vec<_> = before.chars().rev().take_while(|&c| c != '\n').collect();
        let right = after.chars().take_while(|&c| c != '\n');
        let shown = left.into_iter().take(SHOWN_CHARACTERS).rev();
        let line: String = shown.chain(right.take(SHOWN_CHARACTERS)).collect();
        // What was pasted from a web page may have spaces that only look right.
        let show = |c: char| match c {
            ' ' | '\t' => " ".into(),
            _ if c.is_whitespace() || ('\u{200b}'..='\u{200f}').contains(&c) => {
                c.escape_unicode().to_string()
            }
            _ => c.to_string(),
        };
        let line: String = line.trim_ascii().chars().map(show).collect();
        let failure = Failure::new(format!("line {number}: {line}")).caused_by(self.problem);
        match self.hint {
            Some(hint) => failure.hint(hint),
            None => failure,
        }
    }
}

impl From<toml::de::Error> for Fault {
    fn from(error: toml::de::Error) -> Self {
        Self::new(error.span().unwrap_or_default(), error.message())
            .hint("the file is TOML: write `key = value`, with text in straight double quotes and lists in [brackets]")
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Value<'a>(&'a Spanned<DeValue<'a>>);

impl<'a> Value<'a> {
    pub fn fault(self, problem: impl Display) -> Fault {
        Fault::new(self.0.span(), problem)
    }

    fn unexpected(self, expected: &str) -> Fault {
        let found = match self.0.get_ref() {
            DeValue::Array(_) => "a list",
            DeValue::Table(_) => "a table",
            DeValue::Float(_) => "a number with a fraction",
            DeValue::Datetime(_) => "a date or a time",
            _ => "a single value",
        };
        self.fault(format!("expected {expected}, and found {found}"))
    }

    /// Reads it as the text of a flag would be read, so a number may be in quotes.
    pub fn parse_with<T, E: Display>(
        self,
        parse: impl FnOnce(&str) -> std::result::Result<T, E>,
    ) -> Result<T> {
        let text = match self.0.get_ref() {
            DeValue::String(text) => text.trim().into(),
            DeValue::Boolean(truth) => truth.to_string(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map_err(|_| self.fault("the number is too large"))?
                .to_string(),
            _ => return Err(self.unexpected("text or a whole number")),
        };
        if text.is_empty() {
            return Err(self
                .fault("the value is empty")
                .hint("leave the line out for the default"));
        }
        parse(&text).map_err(|problem| self.fault(problem))
    }

    pub fn parse<T: FromStr<Err: Display>>(self) -> Result<T> {
        self.parse_with(str::parse)
    }

    /// One value stands for a list of one.
    pub fn list<T>(self, read: impl FnMut(Self) -> Result<T>) -> Result<Vec<T>> {
        let items = self.0.get_ref().as_array();
        let items = items.map_or(std::slice::from_ref(self.0), |items| items.as_ref());
        items.iter().map(Value).map(read).collect()
    }

    pub fn table(self) -> Result<Table<'a>> {
        let table = self.0.get_ref().as_table();
        table
            .map(Table)
            .ok_or_else(|| self.unexpected("a table, under a [heading]"))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Table<'a>(pub &'a DeTable<'a>);

impl<'a> Table<'a> {
    /// Each key, its place and its value, in the order of the file.
    pub fn entries(self) -> Vec<(&'a str, Range<usize>, Value<'a>)> {
        let entries = self.0.iter();
        let entries = entries.map(|(key, value)| (&**key.get_ref(), key.span(), Value(value)));
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|(_, span, _)| span.start);
        entries
    }

    /// Refuses a key that is not among `known`. `homes` says where the file's other keys belong.
    pub fn with_keys(self, known: &[&str], homes: &[(&str, &[&str])]) -> Result<Self> {
        let mut entries = self.entries().into_iter();
        let Some((key, span, _)) = entries.find(|(key, ..)| !known.contains(key)) else {
            return Ok(self);
        };
        let hint = match (
            homes.iter().find(|(_, keys)| keys.contains(&key)),
            nearest(key, known),
        ) {
            (Some((home, _)), _) => format!("{key:?} belongs {home}"),
            (_, Some(near)) => format!("did you mean {near:?}?"),
            _ => format!("the keys here are {}", known.join(", ")),
        };
        Err(Fault::new(span, format!("unknown key {key:?}")).hint(hint))
    }

    /// Reads the value of `key`, if it is there.
    pub fn get<T>(self, key: &str, read: impl FnOnce(Value<'a>) -> Result<T>) -> Result<Option<T>> {
        self.0.get(key).map(Value).map(read).transpose()
    }

    /// Reads the list at `key`, which is empty if it is not there.
    pub fn list<T>(self, key: &str, read: impl FnMut(Value<'a>) -> Result<T>) -> Result<Vec<T>> {
        Ok(self.get(key, |value| value.list(read))?.unwrap_or_default())
    }
}

fn nearest<'k>(key: &str, known: &[&'k str]) -> Option<&'k str> {
    let key = key.to_ascii_lowercase();
    let likeness = known.iter().map(|&it| (strsim::jaro_winkler(&key, it), it));
    let (likeness, nearest) = likeness.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (likeness > 0.75).then_some(nearest)
}
