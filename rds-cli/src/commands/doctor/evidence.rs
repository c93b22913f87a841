//! All that a diagnosis rests on, as plain values.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::PathBuf;

use rds_proto::local::{Examination, Info, UserInfo};

use super::symptoms::Symptom;

#[derive(Debug)]
pub struct Evidence {
    pub daemon: Result<Observation, Unavailable>,
    /// The user who asks.
    pub uid: u32,
    pub names: Names,
}

/// Those that could be found in time.
#[derive(Debug, Default)]
pub struct Names {
    pub users: BTreeMap<u32, String>,
    pub processes: BTreeMap<u32, String>,
}

/// Why the daemon told nothing.
#[derive(Debug)]
pub enum Unavailable {
    /// With the system's words.
    Absent {
        paths: Vec<PathBuf>,
        why: String,
    },
    /// The socket is there, and nothing listens at it.
    Stale(PathBuf),
    /// Something listens, and does not answer.
    Stuck {
        pid: Option<u32>,
        is_stopped: bool,
    },
    /// The mode of the socket, or of a directory on the way to it, keeps this user out.
    Barred(Barrier),
    /// By its policy, in its words.
    Forbidden(String),
    Untrusted {
        path: PathBuf,
        why: String,
    },
    /// It is at a limit, which the text names.
    Full(String),
    LocalVersion {
        ours: u8,
        theirs: u8,
    },
}

#[derive(Debug)]
pub struct Barrier {
    pub path: PathBuf,
    pub is_directory: bool,
    pub owner: u32,
    pub mode: u32,
}

/// What a daemon that answers has told.
#[derive(Debug)]
pub struct Observation {
    pub socket: PathBuf,
    /// Its latest account of itself.
    pub info: Info,
    /// From its first, when this command had only one connection.
    pub users: Vec<UserInfo>,
    /// Those that have lasted.
    pub symptoms: BTreeSet<Symptom>,
    /// None if no host was named.
    pub target: Option<Target>,
    /// An error says why the daemon did not examine that host.
    pub examinations: BTreeMap<IpAddr, Result<Examination, String>>,
}

/// What the host that was named stands for.
#[derive(Debug)]
pub enum Target {
    Peer(IpAddr),
    ThisHost,
    Unresolved {
        name: String,
        why: String,
    },
    /// An address that this daemon could never send to.
    Unusable(String),
}
