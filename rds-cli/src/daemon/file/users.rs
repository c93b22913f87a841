//! The tables that speak of this host's users: `[access]`, `[[reserve]]` and `[quota]`.
//!
//! Names become numbers here, since the user database may block.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use nix::unistd::{Group, User};
use rds_daemon::{Policy, Principal, Quota, Quotas, Reservation};
use rds_proto::limits::daemon::MIN_MEMORY_QUOTA_BYTES;

use super::HOMES;
use super::value::{Fault, Result, Table, Value};
use crate::daemon::settings::parse_port;

pub const ACCESS_KEYS: &[&str] = &["attach", "admins"];
pub const RESERVE_KEYS: &[&str] = &["ports", "services", "groups", "users"];
const QUOTA_KEYS: &[&str] = &["sockets", "memory", "user"];
pub const USER_QUOTA_KEYS: &[&str] = &["sockets", "memory"];

pub fn policy(top: Table<'_>) -> Result<Policy> {
    let mut policy = Policy::default();
    if let Some(access) = top.get("access", |value| {
        value.table()?.with_keys(ACCESS_KEYS, HOMES)
    })? {
        policy.attach = access.get("attach", |value| value.list(principal))?;
        policy.admins = access.list("admins", principal)?;
    }
    policy.reservations = top.list("reserve", reservation)?;
    Ok(policy)
}

fn reservation(value: Value<'_>) -> Result<Reservation> {
    let table = value.table()?.with_keys(RESERVE_KEYS, HOMES)?;
    let mut reservation = Reservation::default();
    reservation.ports = table.list("ports", |value| value.parse_with(parse_ports))?;
    reservation.services = table.list("services", Value::parse)?;
    reservation.groups = table.list("groups", Value::parse)?;
    reservation.users = (table.get("users", |value| value.list(principal))?).ok_or_else(|| {
        value
            .fault("it does not say who it is for")
            .hint("add users")
    })?;
    if reservation.ports.is_empty()
        && reservation.services.is_empty()
        && reservation.groups.is_empty()
    {
        return Err(value
            .fault("it reserves nothing")
            .hint("add ports, services or groups"));
    }
    Ok(reservation)
}

fn parse_ports(text: &str) -> std::result::Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (parse_port(first.trim()), parse_port(last.trim())) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        (Ok(_), Ok(_)) => Err("the range runs backwards"),
        _ => Err(r#"expected a port up to 65535, or a range such as "5000-5099""#),
    }
}

fn principal(value: Value<'_>) -> Result<Principal> {
    value.parse_with(|text| match text.strip_prefix('@') {
        Some(group) => gid(group).map(Principal::Group),
        None => uid(text).map(Principal::User),
    })
}

fn uid(name: &str) -> std::result::Result<u32, String> {
    id_of("user", name, || {
        Ok(User::from_name(name)?.map(|user| user.uid.as_raw()))
    })
}

fn gid(name: &str) -> std::result::Result<u32, String> {
    id_of("group", name, || {
        Ok(Group::from_name(name)?.map(|group| group.gid.as_raw()))
    })
}

/// A number needs no entry in the database: a container's user may have none on the host.
fn id_of(
    kind: &str,
    name: &str,
    look_up: impl FnOnce() -> nix::Result<Option<u32>>,
) -> std::result::Result<u32, String> {
    name.parse().or_else(|_| match look_up() {
        Ok(Some(id)) => Ok(id),
        Ok(None) => Err(format!(
            r#"this host has no {kind} {name:?}: write a user as "alice" or 1001, and a group as "@staff" or "@50""#
        )),
        Err(errno) => Err(format!("cannot look up the {kind} {name:?}: {}", errno.desc())),
    })
}

pub fn quotas(top: Table<'_>) -> Result<Quotas> {
    let mut quotas = Quotas::default();
    if let Some(table) = top.get("quota", |value| value.table()?.with_keys(QUOTA_KEYS, HOMES))? {
        quotas.each = quota(table)?;
        quotas.users = table.get("user", users_quotas)?.unwrap_or_default();
    }
    Ok(quotas)
}

fn users_quotas(value: Value<'_>) -> Result<BTreeMap<u32, Quota>> {
    let mut quotas = BTreeMap::new();
    for (name, span, value) in value.table()?.entries() {
        let fault = |problem| Fault::new(span.clone(), problem);
        if name.starts_with('@') {
            return Err(fault(
                "a quota is one user's, and cannot be a group's".into(),
            ));
        }
        let quota = quota(value.table()?.with_keys(USER_QUOTA_KEYS, HOMES)?)?;
        let uid = uid(name).map_err(fault)?;
        if quotas.insert(uid, quota).is_some() {
            return Err(fault(format!("uid {uid} has a quota already")));
        }
    }
    Ok(quotas)
}

fn quota(table: Table<'_>) -> Result<Quota> {
    let count = |text: &str| text.parse().map_err(|_| "expected a number, such as 1000");
    let size = |text: &str| match text.parse() {
        Ok(ByteSize(bytes)) if bytes >= MIN_MEMORY_QUOTA_BYTES => Ok(bytes),
        _ => Err(r#"expected a size of 1 MiB or more, such as "256 MiB" or "1.5GB""#),
    };
    let mut quota = Quota::default();
    quota.sockets = table.get("sockets", |value| value.parse_with(count))?;
    quota.memory = table.get("memory", |value| value.parse_with(size))?;
    Ok(quota)
}
