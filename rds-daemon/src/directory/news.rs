//! Acting on what the subnet has learnt.

use std::net::SocketAddr;

use rds_ib::Hca;
use rds_ib::subnet::{Notice, SubnetEvent};
use rds_proto::cluster::{Mgid, Name};
use rds_proto::local::question::{Answer, Holding};
use rds_proto::local::record::EventRecord;
use rds_sock::shared::{SharedMemory, check_host};

use super::Directory;
use crate::host::Host;
use crate::session::Sessions;
use crate::store::saved::Saved;
use crate::store::{Claim, StoreMemory};

fn membership(group: Mgid) -> Holding {
    let group = group.into();
    Holding::Membership { group }
}

impl Directory {
    /// Returns whether there was any.
    #[inline]
    pub fn take_news<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        sessions: &mut Sessions,
        hca: &mut impl Hca,
    ) -> bool {
        let mut any = false;
        while let Some(event) = self.subnet.next_event() {
            any = true;
            self.act_on(host, sessions, hca, event);
        }
        any
    }

    fn act_on<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        sessions: &mut Sessions,
        hca: &mut impl Hca,
        event: SubnetEvent,
    ) {
        match event {
            SubnetEvent::MemoryChanged => self.save_memory(host),
            SubnetEvent::ServiceRegistered(name) => self.grant(host, Holding::Service { name }),
            SubnetEvent::ServiceLost { name, holder } => self.lose_service(
                host,
                name,
                Answer::Taken {
                    holder: holder.addr,
                },
            ),
            SubnetEvent::ServiceRefused(name) => self.lose_service(host, name, Answer::TooMany),
            SubnetEvent::ServiceResolved { name, at } => self.note_service(host, name, at),
            SubnetEvent::Joined(group) => {
                if host.groups.contains_key(&group) {
                    self.joined.insert(group);
                    self.grant(host, membership(group));
                }
            }
            SubnetEvent::JoinRefused(group) => {
                self.refuse(host, membership(group), Answer::NoFreeMlid)
            }
            SubnetEvent::MemberAdded {
                mgid,
                member,
                fresh,
            } => {
                if check_host(member.host, host.addr).ok() == Some(member.host) {
                    host.add_to_roster(mgid, SocketAddr::new(member.host, member.port), fresh);
                    sessions.vouch_for(host, member.host);
                }
            }
            SubnetEvent::MemberRemoved { mgid, host: member } => {
                self.remove_from_roster(host, mgid, member)
            }
            SubnetEvent::MemberDown { host: member } => sessions.doubt(host, member),
            SubnetEvent::MemberUp { host: member } => sessions.vouch_for(host, member),
            SubnetEvent::GroupResolved(group) => self.note_group(host, group),
            SubnetEvent::Subscribed => {
                self.subscribed = self.holdings.is_held(Holding::Notices);
                // Those who subscribed with an earlier daemon, or with no master, have heard nothing since.
                self.tell_subscribers(host, EventRecord::Missed);
                self.grant(host, Holding::Notices);
            }
            SubnetEvent::Notice(notice) => self.tell_subscribers(
                host,
                match notice {
                    Notice::NodeUp(node) => EventRecord::NodeUp { node },
                    Notice::NodeDown(node) => EventRecord::NodeDown { node },
                    Notice::GroupCreated(group) => EventRecord::GroupCreated { group },
                    Notice::GroupDeleted(group) => EventRecord::GroupDeleted { group },
                },
            ),
            SubnetEvent::Answer(id, listing) => self.note_listing(sessions, hca, id, listing),
        }
    }

    /// A socket that had the name gets an event, and one that was asking for it gets `refusal`.
    fn lose_service<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        name: Name,
        refusal: Answer,
    ) {
        let holding = Holding::Service { name };
        for socket in self.holdings.holders(holding, true) {
            host.counters.services_lost += 1;
            host.tell(socket, EventRecord::ServiceLost { name });
            self.release(host, socket, holding);
        }
        self.refuse(host, holding, refusal);
    }

    /// With no record for it, the next daemon only has less to go by.
    fn save_memory<M: StoreMemory, R: SharedMemory>(&mut self, host: &mut Host<M, R>) {
        self.memory_record =
            (self.memory_record).or_else(|| host.store.new_record(Claim::Ledger).ok());
        if let Some(record) = self.memory_record {
            let memory = self.subnet.memory();
            host.store.put(record, &Saved::Subnet { memory });
        }
    }
}
