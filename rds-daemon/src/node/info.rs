//! The node's account of itself, in parts that each take little time.

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use rds_ib::Hca;
use rds_proto::datagram::SocketId;
use rds_proto::local::{Bookmark, Counter, Info, Page, SocketInfo};
use rds_sock::shared::SharedMemory;

use super::Node;
use crate::host::Socket;
use crate::limits::PAGE_ROWS;
use crate::quota::Item;
use crate::store::StoreMemory;

const LEAST_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

fn describe<R: SharedMemory>(socket: &Socket<R>) -> SocketInfo {
    let saved = &socket.saved;
    SocketInfo {
        port: saved.port,
        id: saved.id,
        pid: saved.pid,
        uid: saved.uid,
        lingering: saved.closed,
        congested: socket.congested,
        send_queue_bytes: socket.queued_bytes(),
        receive_queue_bytes: socket.unread_bytes(),
        datagrams_sent: saved.accepted_datagrams,
        datagrams_received: saved.delivered_datagrams,
        bytes_sent: saved.accepted_bytes,
        bytes_received: saved.delivered_bytes,
        receive_buffer_bytes: socket.receive_buffer_bytes(),
    }
}

/// Moves rows to `table` while there is `room`, and returns the bookmark of the first that is left.
fn fill<T>(
    table: &mut Vec<T>,
    room: &mut usize,
    mut rows: impl Iterator<Item = (Bookmark, T)>,
) -> Option<Bookmark> {
    let taken = rows.by_ref().take(*room).inspect(|_| *room -= 1);
    table.extend(taken.map(|(_, row)| row));
    rows.next().map(|(bookmark, _)| bookmark)
}

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// All of it at once, as an admin sees it.
    pub fn info(&self, hca: &impl Hca, port: u16) -> Info {
        let page = |from| Ok::<_, Infallible>(self.page(hca, 0..=u32::MAX, from));
        let Ok(info) = self.summary(hca, port, 0..=u32::MAX).with_pages(page);
        info
    }

    /// For one who may see the sockets of `users`. `port` is the adapter's. What only the driver
    /// knows is left for it to fill in.
    pub(crate) fn summary(&self, hca: &impl Hca, port: u16, users: RangeInclusive<u32>) -> Info {
        let (host, subnet) = (&self.host, &self.directory.subnet);
        let mut counters = Vec::new();
        for is_gauge in [false, true] {
            let add = &mut |name: &str, value| {
                let name = name.into();
                counters.push(Counter {
                    name,
                    value,
                    is_gauge,
                })
            };
            if is_gauge {
                subnet.gauges(add);
                hca.gauges(add);
            } else {
                host.counters.visit(add);
                subnet.counters(add);
                hca.counters(add);
            }
        }
        let own = host.accounts.iter_from(*users.start()).next();
        let own = own.filter(|account| account.allotment.sharer.uid == *users.start());
        let hidden_sockets = match users.start() == users.end() {
            true => host.sockets.len() as u64 - own.map_or(0, |own| own.used[Item::Sockets]),
            false => 0,
        };
        Info {
            addr: SocketAddr::new(host.addr, port),
            version: env!("CARGO_PKG_VERSION").into(),
            incarnation: host.incarnation,
            uptime_seconds: 0,
            cluster: None,
            master: subnet.master(),
            why_masterless: subnet.master().is_none().then(|| subnet.why_masterless()),
            missing_seeds: subnet.missing_seeds(),
            buffers: None,
            keys: Vec::new(),
            store_used_bytes: host.store.used_bytes(),
            store_capacity_bytes: host.store.capacity_bytes(),
            sockets: Vec::new(),
            hidden_sockets,
            sessions: Vec::new(),
            counters,
            users: Vec::new(),
        }
    }

    /// The rows from a bookmark on. Of sockets and accounts, only those of `users`.
    pub(crate) fn page(&self, hca: &impl Hca, users: RangeInclusive<u32>, from: Bookmark) -> Page {
        let (host, (first_uid, last_uid)) = (&self.host, users.into_inner());
        let (mut page, room) = (Page::default(), &mut { PAGE_ROWS });
        let mut table = Some(from);
        while let Some(from) = table.filter(|_| page.next.is_none()) {
            (page.next, table) = match from {
                Bookmark::Sockets { uid, id } => {
                    let first = (uid, id).max((first_uid, SocketId::NONE));
                    let rows = (host.sockets_by_user.range(first..))
                        .take_while(|&&(uid, _)| uid <= last_uid)
                        .filter_map(|&(uid, id)| {
                            let row = describe(host.sockets.get(&id)?);
                            Some((Bookmark::Sockets { uid, id }, row))
                        });
                    let then = Bookmark::Sessions { place: 0 };
                    (fill(&mut page.sockets, room, rows), Some(then))
                }
                Bookmark::Sessions { place } => {
                    let rows = (self.sessions.info(place, host, hca, &self.rules))
                        .map(|(place, row)| (Bookmark::Sessions { place }, row));
                    let then = Bookmark::Kernels {
                        peer: LEAST_ADDRESS,
                    };
                    (fill(&mut page.sessions, room, rows), Some(then))
                }
                Bookmark::Kernels { peer } => {
                    let rows = (self.kernels.info(peer, host, hca))
                        .map(|row| (Bookmark::Kernels { peer: row.peer }, row));
                    let then = Bookmark::Users { uid: 0 };
                    (fill(&mut page.sessions, room, rows), Some(then))
                }
                Bookmark::Users { uid } => {
                    let rows = (host.accounts.iter_from(uid.max(first_uid)))
                        .map(|account| account.info())
                        .take_while(|row| row.uid <= last_uid)
                        .map(|row| (Bookmark::Users { uid: row.uid }, row));
                    (fill(&mut page.users, room, rows), None)
                }
            };
        }
        page
    }
}
