//! The private data with which a channel is asked for, or refused.

use std::fmt;

use rds_proto::cluster::ClusterId;
use rds_proto::codec::Field;

use crate::{CloseReason, KeyFault, PrivateData};

const VERSION: u8 = 1;

rds_proto::field_struct! {
    /// A request carries the sender's own, and so does a rejection.
    #[derive(Clone, Copy, Debug)]
    pub struct Greeting {
        version: u8,
        cluster: ClusterId,
    }
}

impl Greeting {
    pub fn new(cluster: ClusterId) -> Self {
        Self {
            version: VERSION,
            cluster,
        }
    }

    /// Why the host that sent `theirs` is not one to talk to.
    pub fn objection(self, theirs: &PrivateData) -> Option<Failure> {
        match Self::from_bytes(theirs).ok()? {
            Self { version, .. } if version != self.version => Some(Failure::OtherVersion),
            Self { cluster, .. } if cluster != self.cluster => Some(Failure::OtherCluster),
            _ => None,
        }
    }

    /// What the end of a dialled channel says of the host.
    pub fn failure(self, reason: CloseReason) -> Failure {
        match reason {
            // An RDMA device's connection manager rejects with zeros.
            CloseReason::Rejected([0, ..]) => Failure::Refuses,
            CloseReason::Rejected(theirs) => self.objection(&theirs).unwrap_or(Failure::Refuses),
            CloseReason::VersionMismatch { .. } => Failure::OtherVersion,
            CloseReason::Refused(_) => Failure::Refuses,
            CloseReason::Key(fault) => Failure::Key(fault),
            _ => Failure::Silent,
        }
    }
}

/// Why a host has not led to a master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Silent,
    NoRoute,
    NotAllowed,
    Unauthenticated,
    Refuses,
    Key(KeyFault),
    OtherCluster,
    OtherVersion,
    Masterless,
    /// Its master is another host.
    NotMaster,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Silent => "does not answer",
            Self::NoRoute => "has no route from here, or is a kernel by the peer rules",
            Self::NotAllowed => "is outside this host's --allow",
            Self::Unauthenticated => "has a transport that cannot carry the cluster key",
            Self::Key(fault) => return write!(f, "cannot be talked to ({fault})"),
            Self::Refuses => "refuses the connection",
            Self::OtherCluster => "is of another cluster",
            Self::OtherVersion => "speaks another version",
            Self::Masterless => "has no master either",
            Self::NotMaster => "points to another host",
        })
    }
}
