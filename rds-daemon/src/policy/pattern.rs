//! Patterns for the names of services and groups.

use std::fmt;
use std::str::FromStr;

use rds_proto::cluster::{Name, NameError};

/// A name, or the start of one and then `*`. A lone `*` stands for every name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamePattern(Form);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    Exact(Name),
    Prefix(Name),
    Any,
}

impl FromStr for NamePattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Ok(Self(match text.strip_suffix('*') {
            Some("") => Form::Any,
            Some(prefix) => Form::Prefix(prefix.parse()?),
            None => Form::Exact(text.parse()?),
        }))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::Exact(name) => write!(f, "{name}"),
            Form::Prefix(prefix) => write!(f, "{prefix}*"),
            Form::Any => f.write_str("*"),
        }
    }
}
