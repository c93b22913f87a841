//! Whether a socket's owner is alive, when its connection ended with the last daemon.
//!
//! Each owner holds the lock on an empty file of ours. Unlike a pid, that cannot be reused, and means
//! the same in every namespace.

use std::collections::{BTreeSet, VecDeque};
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_sock::shared::layout::head_note;

use super::RealNode;
use super::state_dir::OWNERS_DIR;
use crate::limits::{ABSENTEE_CHECK_TIME, ABSENTEES_PER_CHECK};

#[derive(Debug)]
pub(super) struct Claims {
    dir: PathBuf,
    /// Recovered sockets whose owners were alive at the last look, and had not come back.
    absentees: VecDeque<SocketId>,
    next_check: Time,
}

impl Claims {
    /// Closes the recovered sockets whose owners have died. It must precede the node's first turn.
    pub fn recover(state_dir: &Path, now: Time, node: &mut RealNode) -> io::Result<Self> {
        let dir = state_dir.join(OWNERS_DIR);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let mut claims = Self {
            dir,
            absentees: VecDeque::new(),
            next_check: now + ABSENTEE_CHECK_TIME,
        };
        for (id, send_head) in node.detached_sockets() {
            if claims.is_held(id) {
                // We are about to send what the last daemon took, perhaps without releasing it. If
                // the state is then lost, the owner must not take that for unsent.
                OpenOptions::new()
                    .write(true)
                    .open(claims.path(id))?
                    .set_len(head_note(send_head))?;
                claims.absentees.push_back(id);
            } else {
                node.hang_up(now, id);
            }
        }
        let kept: BTreeSet<_> = claims.absentees.iter().map(|&id| claims.path(id)).collect();
        for entry in fs::read_dir(&claims.dir)? {
            let path = entry?.path();
            if !kept.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        Ok(claims)
    }

    fn path(&self, id: SocketId) -> PathBuf {
        self.dir.join(id.to_string())
    }

    /// A locked, read-only file for the owner of a new socket. The lock goes with the descriptor.
    pub fn issue(&self, id: SocketId) -> io::Result<File> {
        OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.path(id))?;
        let claim = File::open(self.path(id))?;
        claim.try_lock()?;
        Ok(claim)
    }

    pub fn revoke(&self, id: SocketId) {
        // The next daemon removes any that stay.
        let _ = fs::remove_file(self.path(id));
    }

    /// In doubt the owner is alive, since closing its socket would discard its datagrams.
    fn is_held(&self, id: SocketId) -> bool {
        match File::open(self.path(id)) {
            Ok(claim) => claim.try_lock().is_err(),
            Err(cause) => cause.kind() != io::ErrorKind::NotFound,
        }
    }

    /// Closes the socket if it is detached and its owner has died. Returns whether it is still awaited.
    pub fn check(&self, now: Time, node: &mut RealNode, id: SocketId) -> bool {
        if node.detached_owner(id).is_none() {
            return false;
        }
        let alive = self.is_held(id);
        if !alive {
            node.hang_up(now, id);
            self.revoke(id);
        }
        alive
    }

    pub fn next_deadline(&self) -> Option<Time> {
        (!self.absentees.is_empty()).then_some(self.next_check)
    }

    /// Looks at some of the absentees, if it is time to.
    pub fn check_absentees(&mut self, now: Time, node: &mut RealNode) {
        if self.next_deadline().is_none_or(|due| now < due) {
            return;
        }
        self.next_check = now + ABSENTEE_CHECK_TIME;
        for _ in 0..self.absentees.len().min(ABSENTEES_PER_CHECK) {
            if let Some(id) = self
                .absentees
                .pop_front()
                .filter(|&id| self.check(now, node, id))
            {
                self.absentees.push_back(id);
            }
        }
    }
}
