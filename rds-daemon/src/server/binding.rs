//! Making a connection a socket: a new one, a recovered one, or one whose state was lost.
//!
//! The reply goes out before the commit that stores the socket. If we die between the two, the client
//! holds a socket that the next daemon does not know, and has it adopted. The other order would leave
//! a stored socket that nobody owns.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rds_ib::Time;
use rds_proto::datagram::SocketId;
use rds_proto::local::{Denial, Reply};
use rds_sock::os::Mapping;
use rds_sock::shared::layout;

use super::claims::Claims;
use super::client::Client;
use super::{RealNode, random_bytes};
use crate::host::Owner;

/// The oldest version of the shared memory that this daemon serves.
const OLDEST_LAYOUT: u16 = 1;

pub(super) struct Binding<'a> {
    pub now: Time,
    pub node: &'a mut RealNode,
    pub claims: &'a Claims,
    pub lifeline: BorrowedFd<'a>,
    pub client: &'a mut Client,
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
    pub fn bind(mut self, port: u16, newest_layout: u16) -> Result<SocketId, Denial> {
        check_layout(newest_layout, newest_layout.min(layout::VERSION))?;
        let (mapping, memory) = Mapping::create().map_err(exhausted("make a socket's rings"))?;
        self.open(port, Some(memory.as_fd()), |node, owner| {
            node.bind(port, owner, mapping)
        })
    }

    pub fn adopt(mut self, addr: SocketAddr, layout: u16) -> Result<SocketId, Denial> {
        let mapping = self.clients_memory(layout)?;
        if addr.ip() != self.node.addr() {
            return Err(Denial::OtherAddress(self.node.addr()));
        }
        self.open(addr.port(), None, |node, owner| {
            node.adopt(addr.port(), owner, mapping)
        })
    }

    pub fn reattach(mut self, id: SocketId, token: u128, layout: u16) -> Result<SocketId, Denial> {
        let mapping = self.clients_memory(layout)?;
        let (port, _) = (self.node.detached_owner(id))
            .filter(|(_, owner)| owner.token == token)
            .ok_or(Denial::UnknownSocket)?;
        self.confirm(
            id,
            SocketAddr::new(self.node.addr(), port),
            token,
            &[self.lifeline],
        )?;
        self.node.attach(id, mapping);
        Ok(id)
    }

    fn clients_memory(&mut self, layout: u16) -> Result<Mapping, Denial> {
        check_layout(layout, layout)?;
        // The kernel drops a descriptor that we have no number left for.
        let file = (self.client.take_descriptor()).ok_or_else(|| {
            Denial::Exhausted("it got no descriptor for the socket's rings".into())
        })?;
        Mapping::open(&file).map_err(|cause| match cause.kind() {
            io::ErrorKind::OutOfMemory => exhausted("map a socket's rings")(cause),
            _ => Denial::Memory(cause.to_string()),
        })
    }

    fn open(
        &mut self,
        port: u16,
        memory: Option<BorrowedFd<'_>>,
        make: impl FnOnce(&mut RealNode, Owner) -> Result<(SocketId, SocketAddr), Denial>,
    ) -> Result<SocketId, Denial> {
        if let Some(holder) = self.node.socket_at(port) {
            self.claims.check(self.now, self.node, holder);
        }
        let token = u128::from_ne_bytes(random_bytes().map_err(exhausted("make a token"))?);
        let (id, addr) = make(
            self.node,
            Owner {
                token,
                ..self.client.owner
            },
        )
        .map_err(name_holder)?;
        let confirmed = self
            .claims
            .issue(id)
            .map_err(exhausted("record a socket's owner"))
            .and_then(|claim| {
                let descriptors: Vec<_> = [self.lifeline, claim.as_fd()]
                    .into_iter()
                    .chain(memory)
                    .collect();
                self.confirm(id, addr, token, &descriptors)
            });
        if confirmed.is_err() {
            self.node.discard(id);
            self.claims.revoke(id);
        }
        confirmed.map(|()| id)
    }

    fn confirm(
        &mut self,
        id: SocketId,
        addr: SocketAddr,
        token: u128,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), Denial> {
        let reply = Reply::Bound {
            addr,
            id,
            layout: layout::VERSION,
            token,
        };
        self.client
            .send_with(&reply, descriptors)
            .map_err(exhausted("pass descriptors"))
    }
}

fn name_holder(denial: Denial) -> Denial {
    let Denial::PortInUse { addr, pid, .. } = denial else {
        return denial;
    };
    let program = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    Denial::PortInUse {
        addr,
        pid,
        program: program.trim_end().into(),
    }
}
