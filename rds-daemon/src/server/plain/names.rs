//! The text of `Hold`, `Release` and `Find`, and the directory's answers to them.

use std::net::IpAddr;
use std::str::FromStr;

use rds_proto::cluster::Group;
use rds_proto::local::plain::{Code, Reply};
use rds_proto::local::question::{Answer, Holding, Question};
use rds_sock::shared::check_host;

use super::Failure;
use crate::limits::MAX_PLAIN_NAME_BYTES;

fn as_text(bytes: &[u8]) -> Result<&str, Failure> {
    (str::from_utf8(bytes).ok())
        .filter(|text| text.len() <= MAX_PLAIN_NAME_BYTES)
        .ok_or_else(|| {
            Failure::invalid(format_args!(
                "a name must be UTF-8, of at most {MAX_PLAIN_NAME_BYTES} bytes"
            ))
        })
}

fn parse<T: FromStr<Err: std::fmt::Display>>(text: &str) -> Result<T, Failure> {
    (text.parse()).map_err(|cause| Failure::invalid(format_args!("cannot use {text:?}: {cause}")))
}

pub(super) fn holding(bytes: &[u8]) -> Result<Holding, Failure> {
    let text = as_text(bytes)?;
    match text.split_once('/') {
        Some(("service", name)) => Ok(Holding::Service { name: parse(name)? }),
        Some(("group", group)) => Ok(Holding::Membership {
            group: parse(group)?,
        }),
        None if text == "cluster" => Ok(Holding::Notices),
        _ => Err(Failure::invalid(format_args!(
            "{text:?} is not service/NAME, group/NAME or cluster"
        ))),
    }
}

pub(super) fn search(bytes: &[u8], local: IpAddr) -> Result<Question, Failure> {
    let text = as_text(bytes)?;
    match text.split_once('/') {
        Some(("service", service)) => Ok(match service.split_once('@') {
            None => Question::FindService {
                name: parse(service)?,
            },
            Some((name, host)) => Question::FindServiceAt {
                name: parse(name)?,
                host: check_host(parse(host)?, local).map_err(Failure::invalid)?,
            },
        }),
        Some(("group", group)) => Ok(Question::FindGroup {
            group: parse::<Group>(group)?.mgid(),
        }),
        _ => Err(Failure::invalid(format_args!(
            "{text:?} is not service/NAME, service/NAME@ADDRESS or group/NAME"
        ))),
    }
}

pub(super) fn reply(answer: Answer, why_masterless: &str) -> Result<Reply, Failure> {
    Err(match answer {
        Answer::Done => return Ok(Reply::Done),
        Answer::Found { addr, id } => return Ok(Reply::Found { addr, id }),
        Answer::NotFound => Failure::new(
            Code::NotFound,
            "no socket has that name, or is in that group",
        ),
        Answer::Taken { holder } => {
            Failure::new(Code::InUse, format_args!("{holder} has that name"))
        }
        Answer::NoFreeMlid => Failure::new(Code::Limit, "the cluster has its limit of groups"),
        Answer::TooMany => Failure::new(
            Code::Limit,
            "the socket, its host or the master has its limit of names",
        ),
        Answer::NoMaster => Failure::new(
            Code::NoAnswer,
            format_args!("the cluster has no master: {why_masterless}"),
        ),
        Answer::Forbidden => Failure::new(
            Code::Forbidden,
            "the daemon's policy keeps that from this user",
        ),
        Answer::Silence => Failure::new(Code::NoAnswer, "that host did not answer"),
    })
}
