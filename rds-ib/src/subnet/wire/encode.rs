//! Each message as a method, an attribute and records.

use std::iter;
use std::net::IpAddr;

use rds_proto::cluster::{Mgid, Query};
use rds_proto::mad::sa::{
    InformInfo, JoinState, MemberRecord, Method, NodeRecord, NoticeRecord, PathRecord, Record,
    SaMessage, ServiceRecord, Status,
};

use super::modifier::{ACKNOWLEDGE, COMPLETE, FOLLOW, FORGET, HANDOVER, HELD, PLAIN, RENEWAL};
use super::tables::{encode_listing, node_records, service_record};
use super::{Message, Reply, Request, Subject, Title, Topic, Wish};
use crate::subnet::node::{Node, Port};

impl Message {
    /// `from` is the sender's first port.
    pub fn encode(&self, from: Port) -> SaMessage {
        match self {
            Self::Poll(info) => SaMessage::one(Method::GET, info),
            Self::Mastery(info) => SaMessage::one(Method::GET_RESPONSE, info),
            Self::Redirect(info) => {
                SaMessage::one(Method::GET_RESPONSE, info).with_status(Status::REDIRECT)
            }
            Self::Handover(nodes) => node_table(Method::SET, nodes).with_modifier(HANDOVER),
            Self::TookOver(info) => SaMessage::one(Method::SET, info).with_modifier(ACKNOWLEDGE),
            Self::Request(request) => encode_request(request, from.addr),
            Self::Reply(reply) => encode_reply(reply, from),
        }
    }
}

fn encode_request(request: &Request, from: IpAddr) -> SaMessage {
    match *request {
        Request::Attach(ref node) => node_table(Method::SET, [node]),
        Request::Complete => {
            SaMessage::blank(Method::SET, NodeRecord::ATTRIBUTE).with_modifier(COMPLETE)
        }
        Request::Wish(id, ref wish) => encode_wish(wish).with_transaction(id),
        Request::Withdraw(topic) => encode_withdrawal(topic, from),
        Request::Acknowledge(id, subject) => {
            let method = Method::REPORT_RESPONSE;
            let message = match subject {
                Subject::Service(name) => SaMessage::one(method, &service_record(name, None)),
                Subject::Member(mgid, host) => member(method, mgid, host, JoinState::FullMember),
                Subject::Node(_) | Subject::Group(_) => {
                    SaMessage::blank(method, NoticeRecord::ATTRIBUTE)
                }
            };
            message.with_transaction(id)
        }
        Request::Query(id, query) => encode_query(query, from).with_transaction(id),
    }
}

fn encode_wish(wish: &Wish) -> SaMessage {
    let modifier = |title: &Title| match title {
        Title::Renewal => RENEWAL,
        Title::Held => HELD,
        Title::Fresh => PLAIN,
    };
    match wish {
        Wish::Name(name, at, title) => {
            SaMessage::one(Method::SET, &service_record(*name, Some(*at)))
                .with_mask(ServiceRecord::MASK_WHOLE)
                .with_modifier(modifier(title))
        }
        Wish::Membership(record, title) => {
            let mlid = if record.mlid == 0 {
                0
            } else {
                MemberRecord::MASK_MLID
            };
            SaMessage::one(Method::SET, record)
                .with_mask(MemberRecord::MASK_CREATE | mlid)
                .with_modifier(modifier(title))
        }
        Wish::FollowedName(name) => SaMessage::one(Method::GET, &service_record(*name, None))
            .with_mask(ServiceRecord::MASK_NAME)
            .with_modifier(FOLLOW),
        Wish::FollowedGroup(own, known) => {
            roster(Method::SET, own, known).with_mask(MemberRecord::MASK_JOIN)
        }
        Wish::Notices => SaMessage::one(Method::SET, &InformInfo { subscribe: true }),
    }
}

fn encode_withdrawal(topic: Topic, from: IpAddr) -> SaMessage {
    let service = |name| {
        SaMessage::one(Method::DELETE, &service_record(name, None))
            .with_mask(ServiceRecord::MASK_NAME)
    };
    match topic {
        Topic::Name(name) => service(name),
        Topic::FollowedName(name) => service(name).with_modifier(FOLLOW),
        Topic::Membership(mgid) => member(Method::DELETE, mgid, from, JoinState::FullMember),
        Topic::FollowedGroup(mgid) => {
            member(Method::DELETE, mgid, from, JoinState::SendOnlyNonMember).with_modifier(FOLLOW)
        }
        Topic::Notices => SaMessage::one(Method::SET, &InformInfo { subscribe: false }),
    }
}

fn encode_query(query: Query, from: IpAddr) -> SaMessage {
    let method = Method::GET_TABLE;
    let node = |addr, lid, mask| {
        let mut node = Node::at(&[addr]);
        node.ports[0].lid = lid;
        let record = node_records(&node).next().expect("the node has a port");
        SaMessage::one(method, &record).with_mask(mask)
    };
    match query {
        Query::Nodes => SaMessage::blank(method, NodeRecord::ATTRIBUTE),
        Query::NodeByLid(lid) => node(from, lid, NodeRecord::MASK_LID),
        Query::NodeByGid(addr) => node(addr, 0, NodeRecord::MASK_PORT_GUID),
        Query::Paths(destination) => {
            let record = PathRecord {
                destination,
                source: from,
                destination_lid: 0,
                source_lid: 0,
                preference: 0,
            };
            SaMessage::one(method, &record).with_mask(PathRecord::MASK_GIDS)
        }
        Query::Services => SaMessage::blank(method, ServiceRecord::ATTRIBUTE),
        Query::Groups => SaMessage::blank(method, MemberRecord::ATTRIBUTE),
    }
}

fn encode_reply(reply: &Reply, from: Port) -> SaMessage {
    const RESPONSE: Method = Method::GET_RESPONSE;
    let service = |method, name, at| SaMessage::one(method, &service_record(name, at));
    let notice = |&trap| NoticeRecord {
        trap,
        issuer_lid: from.lid,
        issuer: from.addr,
    };
    let (id, message) = match *reply {
        Reply::Served(ref node) => (0, node_table(RESPONSE, [node]).with_modifier(COMPLETE)),
        Reply::Registered(id, name, at) => (id, service(RESPONSE, name, Some(at))),
        Reply::NameRefused(id, name, holder) => {
            let status = holder.map_or(Status::NO_RESOURCES, |_| Status::DENIED);
            (id, service(RESPONSE, name, holder).with_status(status))
        }
        Reply::Joined(id, ref record) => (id, SaMessage::one(RESPONSE, record)),
        Reply::JoinRefused(id, ref record) => (
            id,
            SaMessage::one(RESPONSE, record).with_status(Status::NO_RESOURCES),
        ),
        Reply::Resolved(id, name, at) => {
            let status = at.map_or(Status::NO_RECORDS, |_| Status::OK);
            (
                id,
                service(RESPONSE, name, at)
                    .with_status(status)
                    .with_modifier(FOLLOW),
            )
        }
        Reply::Roster(id, ref own, ref members) => (id, roster(RESPONSE, own, members)),
        Reply::View(id, ref view) => (
            id,
            SaMessage::table(Method::GET_TABLE_RESPONSE, view.iter().map(notice)),
        ),
        Reply::Answer(id, ref listing) => (id, encode_listing(listing)),
        Reply::Service(id, name, at) => (id, service(Method::REPORT, name, at)),
        Reply::Member(id, ref record) => (id, SaMessage::one(Method::REPORT, record)),
        Reply::Notice(ref trap) => (0, SaMessage::one(Method::REPORT, &notice(trap))),
        Reply::Table(ref nodes) => (0, node_table(Method::REPORT, nodes).with_modifier(COMPLETE)),
        Reply::Node(ref node) => (0, node_table(Method::REPORT, [node])),
        Reply::Forgotten(addr) => (
            0,
            node_table(Method::REPORT, [&Node::at(&[addr])]).with_modifier(FORGET),
        ),
    };
    message.with_transaction(id)
}

fn node_table<'a>(method: Method, nodes: impl IntoIterator<Item = &'a Node>) -> SaMessage {
    SaMessage::table(method, nodes.into_iter().flat_map(node_records))
}

fn member(method: Method, mgid: Mgid, host: IpAddr, state: JoinState) -> SaMessage {
    SaMessage::one(method, &MemberRecord::new(mgid.into(), host, state))
        .with_mask(MemberRecord::MASK_JOIN)
}

fn roster(method: Method, own: &MemberRecord, members: &[MemberRecord]) -> SaMessage {
    SaMessage::table(method, iter::once(own).chain(members).copied()).with_modifier(FOLLOW)
}
