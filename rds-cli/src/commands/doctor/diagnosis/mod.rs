//! From evidence to findings. It does no I/O, and reads no clock.

mod access;
mod host;
mod peer;
mod sessions;
#[cfg(test)]
mod tests;

pub use self::sessions::is_in_trouble;
use super::evidence::{Evidence, Names};
use super::finding::Finding;

/// How many findings or names of one kind are given one by one.
const MAX_LISTED: usize = 8;

pub fn diagnose(evidence: &Evidence) -> Vec<Finding> {
    match &evidence.daemon {
        Err(why) => vec![access::diagnose(why, evidence)],
        Ok(seen) => {
            let mut findings = host::diagnose(seen, evidence);
            findings.extend(sessions::diagnose(seen));
            findings
        }
    }
}

/// `user alice (1001)`, or `user 1001`.
fn user(uid: u32, names: &Names) -> String {
    match names.users.get(&uid) {
        Some(name) => format!("user {name} ({uid})"),
        None => format!("user {uid}"),
    }
}

/// `text` as one word for a shell.
fn quoted(text: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-:".contains(c);
    if text.chars().all(is_plain) {
        text.into()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// The first few of `items`, and how many more there are.
fn listed(items: impl ExactSizeIterator<Item = impl ToString>) -> String {
    let more = items.len().saturating_sub(MAX_LISTED);
    let first = Vec::from_iter(items.take(MAX_LISTED).map(|item| item.to_string())).join(", ");
    match more {
        0 => first,
        _ => format!("{first} and {more} more"),
    }
}
