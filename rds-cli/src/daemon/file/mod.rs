//! The config file. `docs/config.md` is its manual.

mod value;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rds_daemon::Config;
use toml::de::DeTable;

use self::value::{Table, Value};
use super::settings::{Settings, parse_peer_rule, parse_port, parse_priority};
use crate::failure::{Context, Failure, Result};
use crate::key_file;
use crate::limits::MAX_CONFIG_FILE_BYTES;
use crate::trusted_file::{Forbid, Reader, TrustedFile};
use crate::units::parse_duration;

const TOP_KEYS: &[&str] = &[
    "addr",
    "port",
    "socket",
    "state-dir",
    "key-file",
    "insecure",
    "allow",
    "join",
    "peer",
    "cluster",
    "priority",
    "down-after",
];

/// A line that is added at the end of a file falls under its last heading.
const HOMES: &[(&str, &[&str])] = &[("at the top, above the first [heading]", TOP_KEYS)];

/// The settings, and the key file that is still to be read.
pub fn read(path: &Path, reader: Reader) -> Result<(Config, Option<PathBuf>)> {
    key_file::check_name(path)?;
    let read = || {
        let text = TrustedFile::open(path, Forbid::Writing, reader)?.read(MAX_CONFIG_FILE_BYTES)?;
        parse(&text, path.parent().unwrap_or(path))
    };
    read().context(format_args!(
        "cannot use the config file {}",
        path.display()
    ))
}

/// Paths are relative to `directory`.
fn parse(text: &str, directory: &Path) -> Result<(Config, Option<PathBuf>)> {
    if let Some(index) = text.lines().position(key_file::holds_key) {
        return Err(
            Failure::new(format!("line {} holds a cluster key", index + 1))
                .hint("keep the key in a file of its own, and name that with key-file"),
        );
    }
    let parse = || -> value::Result<_> {
        let document = DeTable::parse(text)?;
        let top = Table(document.get_ref()).with_keys(TOP_KEYS, HOMES)?;
        let settings = settings(top, directory)?;
        let mut config = Config::default();
        settings.apply_to(&mut config);
        Ok((config, settings.key_file))
    };
    parse().map_err(|fault| fault.locate(text))
}

fn settings(top: Table<'_>, directory: &Path) -> value::Result<Settings> {
    let path = |value: Value<'_>| {
        let path = value.parse::<PathBuf>()?;
        if path.starts_with("~") {
            return Err(value
                .fault("only a shell knows what ~ stands for")
                .hint("write the path in full"));
        }
        Ok(directory.join(path))
    };
    let key_file = top.get("key-file", path)?;
    let insecure = top.get("insecure", |value| {
        let truth = |text: &str| {
            text.to_ascii_lowercase()
                .parse()
                .map_err(|_| "expected true or false")
        };
        match value.parse_with(truth)? {
            true if key_file.is_some() => Err(value
                .fault("this contradicts key-file")
                .hint("leave it out: with a key, any address may be served")),
            insecure => Ok(insecure),
        }
    })?;
    let allow = top.get("allow", |value| match value.list(Value::parse)? {
        prefixes if prefixes.is_empty() => Err(value
            .fault("an empty list could mean every host or none")
            .hint(
                "leave the line out to allow all, or give this host's address to allow no other",
            )),
        prefixes => Ok(prefixes),
    })?;
    let address =
        |text: &str| (text.parse::<IpAddr>()).map_err(|_| format!("{text:?} is not an IP address"));
    let duration = |text: &str| parse_duration(&text.to_ascii_lowercase());
    Ok(Settings {
        addr: top.list("addr", |value| value.parse_with(address))?,
        port: top.get("port", |value| value.parse_with(parse_port))?,
        socket: top.get("socket", path)?,
        state_dir: top.get("state-dir", path)?,
        key_file,
        insecure: insecure.unwrap_or(false),
        allow: allow.unwrap_or_default(),
        join: top.list("join", Value::parse)?,
        peer: top.list("peer", |value| value.parse_with(parse_peer_rule))?,
        cluster: top.get("cluster", Value::parse)?,
        priority: top.get("priority", |value| value.parse_with(parse_priority))?,
        down_after: top.get("down-after", |value| value.parse_with(duration))?,
    })
}
