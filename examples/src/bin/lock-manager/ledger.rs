//! What must outlive the manager: who holds each lock, and the last token.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::path::Path;

use rds_sock::SocketId;
use serde::{Deserialize, Serialize};

/// One socket: a later owner of its port is another client.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    pub addr: SocketAddr,
    pub id: SocketId,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Holder {
    pub client: Client,
    pub token: u64,
    /// How many ticks ago its socket closed. A restarted manager starts counting anew.
    #[serde(skip)]
    pub closed_for: Option<u32>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    pub last_token: u64,
    pub holders: BTreeMap<String, Holder>,
}

impl Ledger {
    /// A damaged file is an error: to start afresh would give out old tokens.
    pub fn load(directory: &Path) -> io::Result<Self> {
        match fs::read(directory.join("ledger.json")) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes)?),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(error),
        }
    }

    /// It blocks, and may: the manager is the only task, and must say nothing until this is done.
    pub fn save(&self, directory: &Path) -> io::Result<()> {
        let draft = directory.join("ledger.new");
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(self)?)?;
        file.sync_all()?;
        fs::rename(draft, directory.join("ledger.json"))?;
        File::open(directory)?.sync_all()
    }
}
