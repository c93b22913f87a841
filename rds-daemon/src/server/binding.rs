//! Making a connection a socket: a new one, a recovered one, or one whose state was lost.
//!
//! A bind is answered after the commit that stores it, so a port that a client knows of is kept through
//! our death. If we die before the answer, nobody holds the socket's claim and the next daemon closes it.
//!
//! An adoption is answered before the commit, since the same turn takes from the client's ring. If we die
//! between the two, the next daemon does not know the socket, and adopts it again.

use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::{Denial, Reply};
use rds_sock::os::Mapping;
use rds_sock::shared::layout;

use super::claims::Claims;
use super::client::Client;
use super::{RealNode, random_bytes};
use crate::host::Owner;
use crate::limits::MAX_SOCKET_CONNECTIONS;
use crate::policy::{Act, Credentials};

/// The oldest version of the shared memory that this daemon serves.
const OLDEST_LAYOUT: u16 = 1;

pub(super) struct Binding<'a> {
    pub now: Time,
    pub node: &'a mut RealNode,
    pub claims: &'a Claims,
    pub lifeline: BorrowedFd<'a>,
    pub client: &'a mut Client,
}

/// A socket whose client has yet to be told of it.
#[derive(Debug)]
pub(super) struct Unannounced {
    pub id: SocketId,
    addr: SocketAddr,
    token: u128,
    claim: Option<File>,
    memory: Option<OwnedFd>,
}

impl Unannounced {
    pub fn announce(
        self,
        client: &mut Client,
        lifeline: BorrowedFd<'_>,
    ) -> Result<SocketId, Denial> {
        let reply = Reply::Bound {
            addr: self.addr,
            id: self.id,
            layout: layout::VERSION,
            token: self.token,
        };
        let descriptors: Vec<_> = std::iter::once(lifeline)
            .chain(self.claim.as_ref().map(File::as_fd))
            .chain(self.memory.as_ref().map(OwnedFd::as_fd))
            .collect();
        client
            .send_with(&reply, &descriptors)
            .map_err(exhausted("pass descriptors"))?;
        Ok(self.id)
    }
}

fn check_layout(asked: u16, used: u16) -> Result<(), Denial> {
    let (oldest, newest) = (OLDEST_LAYOUT, layout::VERSION);
    (oldest..=newest)
        .contains(&used)
        .then_some(())
        .ok_or(Denial::Layout {
            oldest,
            newest,
            asked,
        })
}

fn exhausted(action: &str) -> impl Fn(io::Error) -> Denial {
    move |cause| Denial::Exhausted(format!("it cannot {action}: {cause}"))
}

impl Binding<'_> {
    pub fn bind(mut self, port: u16, newest_layout: u16) -> Result<Unannounced, Denial> {
        check_layout(newest_layout, newest_layout.min(layout::VERSION))?;
        self.permit(Act::Bind(port))?;
        let (mapping, memory) = Mapping::create().map_err(exhausted("make a socket's rings"))?;
        self.open(port, Some(memory), |node, owner| {
            node.bind(port, owner, mapping)
        })
    }

    pub fn adopt(mut self, addr: SocketAddr, layout: u16) -> Result<SocketId, Denial> {
        // Nothing is left to show that the port was ever the client's.
        self.permit(Act::Bind(addr.port()))?;
        let mapping = self.clients_memory(layout)?;
        if addr.ip() != self.node.addr() {
            return Err(Denial::OtherAddress(self.node.addr()));
        }
        let socket = self.open(addr.port(), None, |node, owner| {
            node.adopt(addr.port(), owner, mapping)
        })?;
        let id = socket.id;
        (socket.announce(self.client, self.lifeline)).inspect_err(|_| self.discard(id))
    }

    pub fn reattach(mut self, id: SocketId, token: u128, layout: u16) -> Result<SocketId, Denial> {
        let mapping = self.clients_memory(layout)?;
        let (port, _) = (self.node.detached_owner(id))
            .filter(|(_, owner)| owner.token == token)
            .ok_or(Denial::UnknownSocket)?;
        self.welcome_back(id, port, token)?;
        self.node.attach(id, mapping);
        self.node.identify(id, &self.client.credentials);
        self.node.review(id);
        Ok(id)
    }

    /// Gives a socket that has `connections` another, for a further process that shares it.
    pub fn join(
        mut self,
        id: SocketId,
        token: u128,
        layout: u16,
        connections: usize,
    ) -> Result<SocketId, Denial> {
        check_layout(layout, layout)?;
        let port = (self.node.attached_port(id, token)).ok_or(Denial::UnknownSocket)?;
        if connections >= MAX_SOCKET_CONNECTIONS {
            return Err(Denial::Exhausted(format!(
                "the socket has its limit of {MAX_SOCKET_CONNECTIONS} processes"
            )));
        }
        self.welcome_back(id, port, token)
    }

    fn permit(&mut self, act: Act) -> Result<(), Denial> {
        self.node.permit(self.now, &self.client.credentials, act)
    }

    fn welcome_back(&mut self, id: SocketId, port: u16, token: u128) -> Result<SocketId, Denial> {
        let owner = self.node.user_of(id).ok_or(Denial::UnknownSocket)?;
        self.permit(Act::Reattach { owner })?;
        let socket = Unannounced {
            id,
            addr: SocketAddr::new(self.node.addr(), port),
            token,
            claim: None,
            memory: None,
        };
        socket.announce(self.client, self.lifeline)
    }

    fn clients_memory(&mut self, layout: u16) -> Result<Mapping, Denial> {
        check_layout(layout, layout)?;
        // The kernel drops a descriptor that we have no number left for.
        let file = (self.client.take_descriptor()).ok_or_else(|| {
            Denial::Exhausted("it got no descriptor for the socket's rings".into())
        })?;
        file.map().map_err(|cause| match cause.kind() {
            io::ErrorKind::OutOfMemory => exhausted("map a socket's rings")(cause),
            _ => Denial::Memory(cause.to_string()),
        })
    }

    fn open(
        &mut self,
        port: u16,
        memory: Option<OwnedFd>,
        make: impl FnOnce(&mut RealNode, Owner) -> Result<(SocketId, SocketAddr), Denial>,
    ) -> Result<Unannounced, Denial> {
        if let Some(holder) = self.node.socket_at(port) {
            self.claims.check(self.now, self.node, holder);
        }
        let token = u128::from_ne_bytes(random_bytes().map_err(exhausted("make a token"))?);
        let (id, addr) = make(self.node, self.client.owner(token))
            .map_err(|denial| name_holder(denial, self.node, &self.client.credentials))?;
        self.node.identify(id, &self.client.credentials);
        let claim = (self.claims.issue(id))
            .map_err(exhausted("record a socket's owner"))
            .inspect_err(|_| self.discard(id))?;
        Ok(Unannounced {
            id,
            addr,
            token,
            claim: Some(claim),
            memory,
        })
    }

    fn discard(&mut self, id: SocketId) {
        self.node.discard(id);
        self.claims.revoke(id);
    }
}

/// Says which program has the port, to an `asker` who may know.
pub(super) fn name_holder(denial: Denial, node: &RealNode, asker: &Credentials) -> Denial {
    let Denial::PortInUse { addr, pid, .. } = denial else {
        return denial;
    };
    let may_know = (node.user_at(addr.port())).is_some_and(|uid| node.access().may_see(asker, uid));
    let pid = if may_know { pid } else { 0 };
    let program = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    Denial::PortInUse {
        addr,
        pid,
        program: program.trim_end().into(),
    }
}
