//! The config file. `docs/config.md` is its manual.

mod users;
mod value;

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rds_daemon::Config;
use toml::de::DeTable;

use self::value::{Fault, Table, Value};
use super::log::{parse_format, parse_level};
use super::settings::{
    Settings, parse_cpu, parse_metrics_addr, parse_peer_rule, parse_port, parse_priority,
};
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
    "busy-poll",
    "cpu",
    "metrics",
    "log-level",
    "log-format",
    "access",
    "reserve",
    "quota",
];

/// A line that is added at the end of a file falls under its last heading.
const HOMES: &[(&str, &[&str])] = &[
    ("at the top, above the first [heading]", TOP_KEYS),
    ("under [access]", users::ACCESS_KEYS),
    ("under [[reserve]]", users::RESERVE_KEYS),
    ("under [quota]", users::USER_QUOTA_KEYS),
];

#[derive(Debug, Default)]
pub struct ConfigFile {
    pub config: Config,
    /// As the file has them, with those that are no part of `config`.
    pub settings: Settings,
    text: String,
}

impl ConfigFile {
    /// Shows a fault of the whole configuration at the line of the setting that it is about.
    pub fn locate(&self, error: &rds_daemon::Error) -> Option<Failure> {
        let document = DeTable::parse(&self.text).ok()?;
        let mut entries = Table(document.get_ref()).entries().into_iter();
        let (_, span, _) = entries.find(|(key, ..)| Some(*key) == error.setting())?;
        let failure = Fault::new(span, error.problem()).locate(&self.text);
        Some(error.hint().into_iter().fold(failure, Failure::hint))
    }
}

/// The headline of any fault in the file.
pub fn cannot_use(path: &Path) -> String {
    format!("cannot use the config file {}", path.display())
}

pub fn read(path: &Path, reader: Reader) -> Result<ConfigFile> {
    key_file::check_name(path)?;
    let read = || {
        let text = TrustedFile::open(path, Forbid::Writing, reader)?.read(MAX_CONFIG_FILE_BYTES)?;
        parse(&text, path.parent().unwrap_or(path))
    };
    read().context(cannot_use(path))
}

/// Paths are relative to `directory`.
pub fn parse(text: &str, directory: &Path) -> Result<ConfigFile> {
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
        config.policy = users::policy(top)?;
        config.quotas = users::quotas(top)?;
        Ok(ConfigFile {
            config,
            settings,
            text: text.into(),
        })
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
    let truth = |text: &str| {
        text.to_ascii_lowercase()
            .parse()
            .map_err(|_| "expected true or false")
    };
    let insecure = top.get("insecure", |value| match value.parse_with(truth)? {
        true if key_file.is_some() => Err(value
            .fault("this contradicts key-file")
            .hint("leave it out: with a key, any address may be served")),
        insecure => Ok(insecure),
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
        busy_poll: (top.get("busy-poll", |value| value.parse_with(truth))?).unwrap_or(false),
        cpu: top.get("cpu", |value| value.parse_with(parse_cpu))?,
        metrics: top.get("metrics", |value| value.parse_with(parse_metrics_addr))?,
        log_level: top.get("log-level", |value| value.parse_with(parse_level))?,
        log_format: top.get("log-format", |value| value.parse_with(parse_format))?,
    })
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};
    use rds_daemon::Principal::{Group, User};

    use super::*;

    fn parsed(text: &str) -> Config {
        parse(text, Path::new("/etc/rds")).unwrap().config
    }

    #[test]
    fn every_flag_is_a_key() {
        let command = Settings::augment_args(Command::new("rdsd"));
        let flags = command.get_arguments().filter_map(|flag| flag.get_long());
        let keys: Vec<_> = flags.chain(["access", "reserve", "quota"]).collect();
        assert_eq!(keys, TOP_KEYS);
    }

    #[test]
    fn busy_polling_is_off_unless_the_file_asks_for_it() {
        let mode = |text| Some(parsed(text)).map(|config| (config.busy_poll, config.cpu));
        assert_eq!(mode(""), Some((false, None)));
        assert_eq!(mode("busy-poll = true\ncpu = 3"), Some((true, Some(3))));
    }

    #[test]
    fn every_key_reaches_its_setting_however_it_is_written() {
        let clean = r#"
            addr = ["fd00::1", "fd01::1"]
            port = 7000
            socket = "/run/rds.sock"
            state-dir = "state"
            insecure = true
            allow = ["fd00::/8"]
            join = ["db1"]
            peer = ["fd02::/16=tcp"]
            cluster = "Blue"
            priority = 9
            down-after = "500ms"
            [access]
            attach = ["@root", 1001]
            admins = ["root", "@50"]
            [[reserve]]
            ports = [4000, "5000-5099"]
            services = ["ledger.*"]
            groups = ["audit"]
            users = [1001]
            [quota]
            sockets = 1000
            memory = "4 MiB"
            [quota.user.root]
            memory = "4MB"
        "#;
        let config = parsed(clean);
        fn one<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> Vec<T> {
            vec![text.parse().unwrap()]
        }
        assert_eq!(
            (vec![config.addr], &config.alternate_addrs),
            (one("fd00::1"), &one("fd01::1"))
        );
        assert_eq!(
            (config.port, config.priority, config.insecure),
            (7000, 9, true)
        );
        assert_eq!(config.socket, Some("/run/rds.sock".into()));
        assert_eq!(config.state_dir, Some("/etc/rds/state".into()));
        assert_eq!(
            (&config.allow, &config.join),
            (&one("fd00::/8"), &one("db1"))
        );
        assert_eq!(
            (&config.peers, config.cluster),
            (&one("fd02::/16=tcp"), "Blue".parse().ok())
        );
        assert_eq!(config.down_after.as_millis(), 500);
        let (policy, quotas) = (&config.policy, &config.quotas);
        assert_eq!(policy.attach, Some(vec![Group(0), User(1001)]));
        assert_eq!(policy.admins, [User(0), Group(50)]);
        let reserved = &policy.reservations[0];
        assert_eq!(reserved.ports, [4000..=4000, 5000..=5099]);
        assert_eq!(
            (&reserved.services, &reserved.groups),
            (&one("ledger.*"), &one("audit"))
        );
        assert_eq!(reserved.users, [User(1001)]);
        assert_eq!(
            (quotas.each.sockets, quotas.each.memory),
            (Some(1000), Some(4 << 20))
        );
        assert_eq!(
            (quotas.users[&0].sockets, quotas.users[&0].memory),
            (None, Some(4_000_000))
        );

        for (tidy, typed) in [
            ("\n", " \r\n"),
            ("7000", "' 7000'"),
            ("true", "'True'"),
            ("fd0", "FD0"),
            ("=tcp", " = TCP "),
            ("500ms", "0.5 S"),
            (r#"["db1"]"#, "'db1'"),
            ("5000-5099", "5000 - 5099"),
            ("[[reserve]]", "[reserve]"),
            ("1000", "1_000"),
            ("4 MiB", "4mib"),
            (r#""4MB""#, "4_000_000"),
        ] {
            assert!(clean.contains(tidy));
            let same = parsed(&clean.replace(tidy, typed));
            assert_eq!(format!("{same:?}"), format!("{config:?}"), "{typed}");
        }
    }

    #[test]
    fn slip_in_a_table_is_named_with_its_line() {
        for (text, said) in [
            ("[access]\nallow = '10.0.0.0/8'", "belongs at the top"),
            ("\nadmins = 0", "belongs under [access]"),
            ("\n[acess]", r#"did you mean "access"?"#),
            ("[access]\nattach = 'no such person'", "has no user"),
            ("[access]\nattach = -1", "has no user"),
            ("[access]\nadmins = '@no such people'", "has no group"),
            ("\n[[reserve]]\nports = 7", "who it is for"),
            ("\n[[reserve]]\nusers = 7", "reserves nothing"),
            ("[[reserve]]\nports = '9-7'", "backwards"),
            ("[quota]\nmemory = '1,024 MB'", "expected a size"),
            ("[quota]\nmemory = 256", "1 MiB or more"),
            ("\njoin = 'db1, db2'", "expected one host"),
            ("[quota]\nmemory = 1.5", "a fraction"),
            ("[quota.user.0]\n[quota.user.root]", "has a quota already"),
            ("key-file = 'key'\ninsecure = true", "contradicts"),
        ] {
            let error = parse(text, Path::new("")).unwrap_err().to_line();
            assert!(
                error.starts_with("line 2: ") && error.contains(said),
                "{error}"
            );
        }
    }

    #[test]
    fn example_in_the_manual_is_sound() {
        let manual = include_str!("../../../../docs/config.md");
        let example = manual
            .split("```")
            .nth(1)
            .unwrap()
            .strip_prefix("toml")
            .unwrap();
        let mut config = parsed(example);
        config.insecure = true;
        config.check().unwrap();
    }
}
