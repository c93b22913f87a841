//! What operators and clients write.

use std::fmt::{Debug, Display};
use std::net::IpAddr;
use std::str::FromStr;

use rds_cli::internal as cli;
use rds_ib::{Key, PeerRule, PeerRules};

/// In base 64.
const ZERO_KEY: &str = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";

const CONFIG_FILES: [&str; 3] = [
    "addr = ['10.0.0.1', '10.1.0.1']\nport = 7000\ninsecure = true\nallow = '10.0.0.0/8'\n\
     join = ['db1']\npeer = '10.2.0.0/16=tcp'\ncluster = 'blue'\npriority = 9\ndown-after = '1s'",
    "socket = '/run/rds.sock'\nstate-dir = 'state'\nkey-file = 'key'\n\
     [access]\nattach = ['@50', 1001]\nadmins = 0\n\
     [[reserve]]\nports = [4000, '5000-5099']\nservices = 'ledger.*'\ngroups = 'audit'\nusers = 7",
    "[quota]\nsockets = 1_000\nmemory = '256 MiB'\n[quota.user.7]\nmemory = 900_000_000",
];

fn parse<T>(text: &str) -> Option<T>
where
    T: FromStr<Err: Display> + Display + PartialEq + Debug,
{
    // An error's text must not panic either.
    let value = text.parse::<T>().map_err(|error| error.to_string()).ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
    Some(value)
}

pub fn round_trip<T>(bytes: &[u8]) -> Option<()>
where
    T: FromStr<Err: Display> + Display + PartialEq + Debug,
{
    parse::<T>(str::from_utf8(bytes).ok()?).map(drop)
}

/// The node's address, then its rules.
pub fn peer_rules(bytes: &[u8]) -> Option<()> {
    let mut words = str::from_utf8(bytes).ok()?.split(' ');
    let node: IpAddr = words.next()?.parse().ok()?;
    let rules: Vec<PeerRule> = words.map(parse).collect::<Option<_>>()?;
    PeerRules::new(node, &rules).ok()?.transport(node);
    Some(())
}

pub fn destination(bytes: &[u8]) -> Option<()> {
    cli::destination(str::from_utf8(bytes).ok()?).ok()
}

fn is_printable(error: &str) -> bool {
    !error.contains(char::is_control)
}

pub fn key_file(bytes: &[u8]) -> Option<()> {
    let parsed = cli::key_file(str::from_utf8(bytes).ok()?);
    let is_discreet = |error: &String| is_printable(error) && !error.contains(&ZERO_KEY[..8]);
    let (ids, text) = parsed
        .map_err(|error| assert!(is_discreet(&error), "{error:?}"))
        .ok()?;
    assert_eq!(cli::key_file(&text).map(|(again, _)| again), Ok(ids));
    Some(())
}

pub fn config_file(bytes: &[u8]) -> Option<()> {
    let parsed = cli::config_file(str::from_utf8(bytes).ok()?);
    let config = parsed
        .map_err(|error| assert!(is_printable(&error), "{error:?}"))
        .ok()?;
    config.check().map_err(|error| error.to_string()).ok()
}

pub fn samples() -> Vec<Vec<u8>> {
    let samples = [
        "ledger.eu-1",
        "ff15::1234",
        "ledger.*",
        "10.0.0.0/8",
        "service/ledger@[fd00::2]",
        "db1:4000",
        "10.0.0.1 10.0.0.0/8=tcp ::ffff:10.1.0.0/112=linux-roce 10.0.0.2=udp",
        "2001:db8::1 2001:db8::/32=verbs",
    ];
    let key_file = format!("# A key\nrds-key-v1:{}:{ZERO_KEY}\n", Key::new([0; _]).id());
    let samples = samples
        .into_iter()
        .chain(CONFIG_FILES)
        .chain([&key_file[..]]);
    samples.map(Vec::from).collect()
}
