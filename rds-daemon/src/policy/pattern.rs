//! Patterns for the names of services and groups.

use std::fmt;
use std::str::FromStr;

use rds_proto::cluster::{Group, Mgid, Name, NameError};

/// A name, or the start of one and then `*`. A lone `*` stands for every name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamePattern(Form);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// With the group that the text stands for, be it a name or an MGID.
    Exact(Name, Mgid),
    Prefix(Name),
    Any,
}

impl NamePattern {
    pub(super) fn matches(&self, name: Name) -> bool {
        match &self.0 {
            Form::Exact(exact, _) => *exact == name,
            Form::Prefix(prefix) => name.as_str().starts_with(prefix.as_str()),
            Form::Any => true,
        }
    }

    pub(super) fn matches_group(&self, group: Group) -> bool {
        match &self.0 {
            Form::Exact(_, mgid) => *mgid == group.mgid(),
            Form::Prefix(_) => group.name().is_some_and(|name| self.matches(name)),
            Form::Any => true,
        }
    }

    pub(super) fn is_prefix(&self) -> bool {
        matches!(self.0, Form::Prefix(_))
    }
}

impl FromStr for NamePattern {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        Ok(Self(match text.strip_suffix('*') {
            Some("") => Form::Any,
            Some(prefix) => Form::Prefix(prefix.parse()?),
            None => {
                let name: Name = text.parse()?;
                Form::Exact(name, text.parse().unwrap_or(Group::from(name)).mgid())
            }
        }))
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Form::Exact(name, _) => write!(f, "{name}"),
            Form::Prefix(prefix) => write!(f, "{prefix}*"),
            Form::Any => f.write_str("*"),
        }
    }
}
