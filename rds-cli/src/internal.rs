//! The parsers of what operators write, for the fuzzers. No promise of stability covers it.
//!
//! An error is the line that the operator would see.

use std::path::Path;

use rds_daemon::{Config, KeyId};

use crate::endpoint::Destination;
use crate::key_file::KeyFile;

pub fn config_file(text: &str) -> Result<Config, String> {
    let parsed = crate::daemon::file::parse(text, Path::new("/etc/rds"));
    Ok(parsed.map_err(|failure| failure.to_line())?.config)
}

/// Its keys, and its text as it would be written back.
pub fn key_file(text: &str) -> Result<(Vec<KeyId>, String), String> {
    let file = KeyFile::parse(text).map_err(|failure| failure.to_line())?;
    Ok((file.ids(), file.to_text()))
}

pub fn destination(text: &str) -> Result<(), String> {
    text.parse::<Destination>().map(drop)
}
