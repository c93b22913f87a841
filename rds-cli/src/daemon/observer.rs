//! Asking this process's own daemon about itself, from another thread.
//!
//! It is a client like any other, so it can hold the loop no longer than they can.

use std::path::{Path, PathBuf};

use rds_proto::local::Info;
use rds_sock::{DaemonClient, Result};

#[derive(Debug)]
pub struct Observer {
    socket: PathBuf,
    /// Kept, so that it needs no new descriptor when clients have taken them all.
    client: Option<DaemonClient>,
}

impl Observer {
    pub fn new(socket: &Path) -> Self {
        Self {
            socket: socket.into(),
            client: DaemonClient::connect(Some(socket)).ok(),
        }
    }

    pub fn ask(&mut self, question: fn(&mut DaemonClient) -> Result<Info>) -> Result<Info> {
        let connect = || DaemonClient::connect(Some(&self.socket));
        let mut client = self.client.take().map_or_else(connect, Ok)?;
        // After a failure, a late answer would be taken for the next one.
        let info = question(&mut client)?;
        self.client = Some(client);
        Ok(info)
    }
}
