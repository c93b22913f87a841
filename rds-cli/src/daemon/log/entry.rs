//! One event of the log, as JSON and as the journal takes it.

use std::fmt;
use std::time::SystemTime;

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Level};

use crate::text::{json, printable};

#[derive(Debug)]
pub struct Entry {
    level: Level,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Entry {
    pub fn of(event: &Event<'_>) -> Self {
        let mut entry = Self {
            level: *event.metadata().level(),
            ..Self::error(String::new())
        };
        event.record(&mut entry);
        entry
    }

    pub fn error(message: String) -> Self {
        Self {
            level: Level::ERROR,
            message,
            fields: Vec::new(),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        (json(self) + "\n").into_bytes()
    }

    /// A datagram of `NAME=value` lines. No value has a newline, so none can pass for another field.
    pub fn to_journal(&self) -> Vec<u8> {
        let priority = match self.level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        // `journalctl` shows only the message, so that has the fields too.
        let (mut message, mut fields) = (printable(&self.message), String::new());
        for (name, value) in &self.fields {
            let value = value.as_str().map_or_else(|| value.to_string(), printable);
            message += &format!(" {name}={value}");
            fields += &format!("RDS_{}={value}\n", name.to_ascii_uppercase());
        }
        format!("PRIORITY={priority}\nSYSLOG_IDENTIFIER=rdsd\nMESSAGE={message}\n{fields}").into()
    }

    fn add(&mut self, field: &Field, value: impl Into<Value>) {
        match (field.name(), value.into()) {
            ("message", Value::String(message)) => self.message = message,
            named => self.fields.push(named),
        }
    }
}

impl Visit for Entry {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.add(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }
}

impl Serialize for Entry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let time = humantime::format_rfc3339_micros(SystemTime::now().max(SystemTime::UNIX_EPOCH));
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("time", &time.to_string())?;
        map.serialize_entry("level", &self.level.as_str().to_ascii_lowercase())?;
        map.serialize_entry("message", &self.message)?;
        for (name, value) in &self.fields {
            map.serialize_entry(name, value)?;
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_pass_for_a_field_of_the_journal() {
        let entry = Entry {
            level: Level::WARN,
            message: "refused\nPRIORITY=0".into(),
            fields: vec![("uid", 7.into()), ("name", "a\n_UID=0".into())],
        };
        assert_eq!(
            String::from_utf8(entry.to_journal()).unwrap(),
            "PRIORITY=4\nSYSLOG_IDENTIFIER=rdsd\n\
             MESSAGE=refused\\x0aPRIORITY=0 uid=7 name=a\\x0a_UID=0\n\
             RDS_UID=7\nRDS_NAME=a\\x0a_UID=0\n"
        );
    }
}
