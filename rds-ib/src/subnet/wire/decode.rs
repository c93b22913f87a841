//! What a method, an attribute and records mean.

use rds_proto::cluster::Query;
use rds_proto::mad::sa::{
    ClassPortInfo, InformInfo, JoinState, MemberRecord, Method, NodeRecord, NoticeRecord,
    PathRecord, Record, SaMessage, ServiceRecord, SmInfoRecord, Status,
};

use super::modifier::{ACKNOWLEDGE, COMPLETE, FOLLOW, FORGET, HANDOVER, HELD, PLAIN, RENEWAL};
use super::tables::{decode_listing, nodes, service};
use super::{Message, Reply, Request, Subject, Title, Topic, Wish};
use crate::subnet::node::Node;

const SM_INFO: u16 = SmInfoRecord::ATTRIBUTE;
const NODE: u16 = NodeRecord::ATTRIBUTE;
const PATH: u16 = PathRecord::ATTRIBUTE;
const SERVICE: u16 = ServiceRecord::ATTRIBUTE;
const MEMBER: u16 = MemberRecord::ATTRIBUTE;
const NOTICE: u16 = NoticeRecord::ATTRIBUTE;

impl Message {
    /// The error is the status with which to answer, if `sa` is a request.
    pub fn decode(sa: &SaMessage) -> Result<Self, Status> {
        Ok(match (sa.method, sa.attribute, sa.modifier) {
            (Method::GET, SM_INFO, PLAIN) => Self::Poll(sa.record()?),
            (Method::GET_RESPONSE, SM_INFO, PLAIN) if sa.status == Status::OK => {
                Self::Mastery(sa.record()?)
            }
            (_, ClassPortInfo::ATTRIBUTE, _) if sa.status == Status::REDIRECT => {
                Self::Redirect(sa.record()?)
            }
            (Method::SET, NODE, HANDOVER) => Self::Handover(nodes(sa)?),
            (Method::SET, SM_INFO, ACKNOWLEDGE) => Self::TookOver(sa.record()?),
            (Method::GET_RESPONSE | Method::GET_TABLE_RESPONSE | Method::REPORT, ..) => {
                Self::Reply(decode_reply(sa)?)
            }
            _ => Self::Request(decode_request(sa)?),
        })
    }
}

fn decode_request(sa: &SaMessage) -> Result<Request, Status> {
    let id = sa.transaction;
    let wish = |wish| Request::Wish(id, wish);
    let needs = |mask| {
        (sa.mask & mask == mask)
            .then_some(sa)
            .ok_or(Status::TOO_FEW_COMPONENTS)
    };
    let name = || Ok::<_, Status>(service(needs(ServiceRecord::MASK_NAME)?)?.0);
    let member = |mask, state| {
        let record: MemberRecord = needs(mask)?.record()?;
        (record.state == state)
            .then_some(record)
            .ok_or(Status::INVALID_REQUEST)
    };
    let title = || match sa.modifier {
        RENEWAL => Ok(Title::Renewal),
        HELD => Ok(Title::Held),
        PLAIN => Ok(Title::Fresh),
        _ => Err(Status::UNSUPPORTED),
    };
    Ok(match (sa.method, sa.attribute, sa.modifier) {
        (Method::SET, NODE, PLAIN) => Request::Attach(one_node(sa)?),
        (Method::SET, NODE, COMPLETE) => Request::Complete,

        (Method::GET, SERVICE, FOLLOW) => wish(Wish::FollowedName(name()?)),
        (Method::SET, SERVICE, _) => {
            let (name, at) = service(needs(ServiceRecord::MASK_WHOLE)?)?;
            wish(Wish::Name(
                name,
                at.ok_or(Status::INVALID_REQUEST)?,
                title()?,
            ))
        }
        (Method::DELETE, SERVICE, PLAIN) => Request::Withdraw(Topic::Name(name()?)),
        (Method::DELETE, SERVICE, FOLLOW) => Request::Withdraw(Topic::FollowedName(name()?)),

        (Method::SET, MEMBER, FOLLOW) => {
            let own = member(MemberRecord::MASK_JOIN, JoinState::SendOnlyNonMember)?;
            wish(Wish::FollowedGroup(own, after_first(sa)?))
        }
        (Method::SET, MEMBER, _) => {
            let record = member(MemberRecord::MASK_CREATE, JoinState::FullMember)?;
            wish(Wish::Membership(record, title()?))
        }
        (Method::DELETE, MEMBER, PLAIN) => {
            let record = member(MemberRecord::MASK_JOIN, JoinState::FullMember)?;
            Request::Withdraw(Topic::Membership(record.group.mgid()))
        }
        (Method::DELETE, MEMBER, FOLLOW) => {
            let record = member(MemberRecord::MASK_JOIN, JoinState::SendOnlyNonMember)?;
            Request::Withdraw(Topic::FollowedGroup(record.group.mgid()))
        }

        (Method::SET, InformInfo::ATTRIBUTE, PLAIN) => match sa.record()? {
            InformInfo { subscribe: true } => wish(Wish::Notices),
            InformInfo { subscribe: false } => Request::Withdraw(Topic::Notices),
        },
        (Method::REPORT_RESPONSE, SERVICE, PLAIN) => {
            Request::Acknowledge(id, Subject::Service(service(sa)?.0))
        }
        (Method::REPORT_RESPONSE, MEMBER, PLAIN) => {
            let record: MemberRecord = sa.record()?;
            Request::Acknowledge(id, Subject::Member(record.group.mgid(), record.host))
        }
        (Method::GET_TABLE, _, PLAIN) => Request::Query(id, decode_query(sa)?),
        _ => return Err(Status::UNSUPPORTED),
    })
}

fn decode_query(sa: &SaMessage) -> Result<Query, Status> {
    Ok(match (sa.attribute, sa.mask) {
        (NODE, 0) => Query::Nodes,
        (NODE, NodeRecord::MASK_LID) => Query::NodeByLid(sa.record::<NodeRecord>()?.lid),
        (NODE, NodeRecord::MASK_PORT_GUID) => Query::NodeByGid(sa.record::<NodeRecord>()?.gid),
        (PATH, PathRecord::MASK_GIDS) => Query::Paths(sa.record::<PathRecord>()?.destination),
        (SERVICE, 0) => Query::Services,
        (MEMBER, 0) => Query::Groups,
        (PATH, 0) => return Err(Status::TOO_FEW_COMPONENTS),
        (NODE | PATH | SERVICE | MEMBER, _) => return Err(Status::INVALID_REQUEST),
        _ => return Err(Status::UNSUPPORTED),
    })
}

fn decode_reply(sa: &SaMessage) -> Result<Reply, Status> {
    const RESPONSE: Method = Method::GET_RESPONSE;
    const OK: Status = Status::OK;
    let id = sa.transaction;
    Ok(match (sa.method, sa.attribute, sa.modifier, sa.status) {
        (RESPONSE, NODE, COMPLETE, OK) => Reply::Served(one_node(sa)?),
        (RESPONSE, SERVICE, PLAIN, OK) => {
            let (name, at) = service(sa)?;
            Reply::Registered(id, name, at.ok_or(Status::INVALID_REQUEST)?)
        }
        (RESPONSE, SERVICE, PLAIN, Status::DENIED | Status::NO_RESOURCES) => {
            service(sa).map(|(name, holder)| Reply::NameRefused(id, name, holder))?
        }
        (RESPONSE, SERVICE, FOLLOW, OK | Status::NO_RECORDS) => {
            service(sa).map(|(name, at)| Reply::Resolved(id, name, at))?
        }
        (RESPONSE, MEMBER, PLAIN, OK) => Reply::Joined(id, sa.record()?),
        (RESPONSE, MEMBER, PLAIN, Status::NO_RESOURCES) => Reply::JoinRefused(id, sa.record()?),
        (RESPONSE, MEMBER, FOLLOW, OK) => Reply::Roster(id, sa.record()?, after_first(sa)?),

        (Method::GET_TABLE_RESPONSE, NOTICE, PLAIN, OK) => {
            let records = sa.records::<NoticeRecord>()?;
            Reply::View(id, records.iter().map(|record| record.trap).collect())
        }
        (Method::GET_TABLE_RESPONSE, _, PLAIN, OK) => Reply::Answer(id, decode_listing(sa)?),

        (Method::REPORT, SERVICE, PLAIN, OK) => {
            service(sa).map(|(name, at)| Reply::Service(id, name, at))?
        }
        (Method::REPORT, MEMBER, PLAIN, OK) => Reply::Member(id, sa.record()?),
        (Method::REPORT, NOTICE, PLAIN, OK) => Reply::Notice(sa.record::<NoticeRecord>()?.trap),
        (Method::REPORT, NODE, COMPLETE, OK) => Reply::Table(nodes(sa)?),
        (Method::REPORT, NODE, PLAIN, OK) => Reply::Node(one_node(sa)?),
        (Method::REPORT, NODE, FORGET, OK) => Reply::Forgotten(one_node(sa)?.addr()),
        _ => return Err(Status::UNSUPPORTED),
    })
}

fn one_node(sa: &SaMessage) -> Result<Node, Status> {
    let [node] = nodes(sa)?.try_into().map_err(|_| Status::INVALID_REQUEST)?;
    Ok(node)
}

/// The members in a roster, which follow the follower's own record.
fn after_first(sa: &SaMessage) -> Result<Vec<MemberRecord>, Status> {
    Ok(sa.records()?.into_iter().skip(1).collect())
}
