//! Building a node from its store. A new node is one whose store has no records.

use rds_ib::subnet::Subnet;
use rds_ib::{Hca, ServiceId, Time};
use rds_proto::session::SERVICE_ID;
use rds_sock::shared::{SharedMemory, layout};

use super::{Node, NodeConfig, soundness};
use crate::directory::Directory;
use crate::examination::Examinations;
use crate::host::Host;
use crate::linux::Kernels;
use crate::session::Sessions;
use crate::store::saved::{LoggedMessage, LoggedRun, Saved};
use crate::store::{Claim, Damage, Store, StoreFull, StoreMemory};

/// Each record comes after those that it refers to, and flows come oldest first.
fn recovery_order(saved: &Saved) -> (u8, u64) {
    match saved {
        Saved::Vacant | Saved::Node { .. } => (0, 0),
        Saved::Subnet { .. } | Saved::Roster { .. } => (1, 0),
        Saved::Socket { .. } => (1, 0),
        Saved::Fanout { .. } => (2, 0),
        Saved::Flow { flow } => (2, flow.id),
        Saved::Session { .. } | Saved::Kernel { .. } => (3, 0),
        Saved::Partial { .. }
        | Saved::Watch { .. }
        | Saved::Holding { .. }
        | Saved::Member { .. } => (4, 0),
    }
}

impl<M: StoreMemory, R: SharedMemory> Node<M, R> {
    /// Opens the node whose state is in `memory`, or a new one if that is all zeros.
    pub fn open(
        config: NodeConfig,
        memory: M,
        now: Time,
        hca: &mut impl Hca,
    ) -> Result<Self, Damage> {
        let (mut store, mut records) = Store::open(memory, config.store_bytes)?;
        records.sort_by_key(|(_, saved)| recovery_order(saved));
        let rules = config.peers;
        let (here, mut config) = (config.subnet.ports[0], config.subnet);
        let mut random = fastrand::Rng::with_seed(config.seed);
        config.seed = random.u64(..);
        let incarnation = match records.first() {
            Some(&(_, Saved::Node { addr, incarnation })) if addr == here => incarnation,
            Some(&(_, Saved::Node { addr, .. })) => return Err(Damage::OtherNode(addr)),
            Some(_) => return Err(Damage::Broken("it does not say whose it is")),
            None => {
                let incarnation = random.u64(1..);
                let record = store
                    .new_record(Claim::Ledger)
                    .map_err(|_| Damage::NoRoom)?;
                store.put(
                    record,
                    &Saved::Node {
                        addr: here,
                        incarnation,
                    },
                );
                store.commit();
                incarnation
            }
        };

        soundness::records(&records, here)?;
        let mut host = Host::new(here, incarnation, now, store, random);
        let cluster = config.cluster;
        let mut sessions = Sessions::new(config.down_after, cluster);
        let mut kernels = Kernels::new(rules.clone(), config.down_after);
        let remembered = records.iter().find_map(|&(record, saved)| match saved {
            Saved::Subnet { memory } => Some((record, memory)),
            _ => None,
        });
        let (memory_record, memory) = remembered.unzip();
        let mut directory = Directory::new(
            Subnet::new(config, memory, now, hca),
            cluster,
            memory_record,
        );
        for (record, saved) in records {
            match saved {
                Saved::Vacant | Saved::Node { .. } | Saved::Subnet { .. } => {}
                Saved::Socket { socket } => {
                    host.store.adopt(&socket.inbox.backlog)?;
                    host.store.adopt(&socket.reports.backlog)?;
                    soundness::outlet(&host.store, &socket.inbox, layout::RECEIVE)?;
                    soundness::outlet(&host.store, &socket.reports, layout::REPORTS)?;
                    host.add_socket(record, socket);
                }
                Saved::Flow { flow } => {
                    host.store.adopt(&flow.queue)?;
                    host.store.adopt(&flow.segments)?;
                    soundness::flow(&host.store, &flow)?;
                    host.recover_flow(record, flow)?;
                }
                Saved::Session { session } => {
                    sessions.recover(&mut host, record, session)?;
                    soundness::log::<LoggedRun, _, _>(&host, session.peer, &session.log)?;
                }
                Saved::Kernel { kernel } => {
                    kernels.recover(&mut host, record, kernel)?;
                    soundness::log::<LoggedMessage, _, _>(&host, kernel.peer, &kernel.log)?;
                }
                Saved::Partial { partial } => {
                    sessions.recover_partial(&mut host, record, partial)?
                }
                Saved::Watch { watcher, subject } => host.add_watch(record, watcher, subject),
                Saved::Holding { holding } => directory.recover(&mut host, record, holding),
                Saved::Roster { group, has_sent } => host.add_roster(record, group, has_sent),
                Saved::Member { member } => host.recover_member(record, member)?,
                Saved::Fanout { fanout } => host.add_fanout(record, fanout)?,
            }
        }
        host.store.finish_recovery();
        host.recount_all();
        // A store that holds something may yet drain. An empty one that has no room never will.
        if host.store.used_bytes() == 0 && host.store.check_room(0, Claim::Modest).is_err() {
            return Err(Damage::NoRoom);
        }
        (sessions.drop_converted(&mut host, &rules))
            .and_then(|()| kernels.drop_converted(&mut host))
            .map_err(|StoreFull| Damage::NoRoom)?;
        hca.listen(ServiceId::LINUX);
        hca.listen(ServiceId(SERVICE_ID));
        Ok(Self {
            host,
            sessions,
            kernels,
            directory,
            examinations: Examinations::new(cluster),
            rules,
            allowed: Default::default(),
            expected_by: None,
        })
    }
}
