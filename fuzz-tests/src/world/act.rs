//! The steps that a script can take without breaking any rule. They build the state that a target's
//! own steps then abuse.

use std::sync::atomic::Ordering::Relaxed;

use rds_proto::cluster::{Group, Query};
use rds_proto::codec::{DecodeError, Field, Reader, Writer, largest};
use rds_proto::datagram::{MAX_DATAGRAM_BYTES, SocketId};
use rds_proto::field_enum;
use rds_proto::local::question::{Holding, Question, QuestionRecord};
use rds_proto::local::record::{SendTag, Subject, Terms};
use rds_sock::shared::{RingError, SharedMemory, layout};

use super::client::{destinations, name};
use super::{ADDRS, CLIENTS, Host, Kind, World};
use crate::script::{pick, span};

field_enum! {
    /// Each number picks among what there is, modulo its count. The first half of the clients are on
    /// the first host, and the first routes lead to the clients.
    #[derive(Clone, Copy, Debug)]
    pub enum Act as "act" {
        Run { span: u8 } = 0,
        /// Each daemon takes so many turns, which leaves exchanges half done.
        Turns { count: u8 } = 1,
        /// Time passes, and no daemon runs.
        Pause { span: u8 } = 2,
        Send { client: u8, route: u8, size: u8, more: u8 } = 3,
        SendOnTerms { client: u8, route: u8, size: u8, life: u8, pin: u8 } = 4,
        Read { client: u8 } = 5,
        Cancel { client: u8, route: u8, spared: u8 } = 6,
        Watch { client: u8, subject: u8, wanted: bool } = 7,
        Ask { client: u8, question: u8, about: u8 } = 8,
        SetBuffer { client: u8, log_bytes: u8 } = 9,
        Close { client: u8, linger_ms: u16 } = 10,
        Bind { client: u8 } = 11,
        Query { host: u8, query: u8 } = 12,
        Break { channel: u8 } = 13,
        Partition { is_cut: bool } = 14,
        /// The next act starts another daemon.
        Stop { host: u8, is_clean: bool, owners_are_away: bool } = 15,
        Reattach { host: u8 } = 16,
        LoseState { host: u8 } = 17,
        FillDisk { host: u8, is_full: bool } = 18,
    }
}

/// An act, or one of a target's own steps, whose tags must differ.
#[derive(Clone, Debug)]
pub enum Step<T> {
    Act(Act),
    Own(T),
}

impl<T> Step<T> {
    pub fn is_own(&self) -> bool {
        matches!(self, Self::Own(_))
    }
}

impl<T: Field> Field for Step<T> {
    const BYTES: usize = largest(&[Act::BYTES, T::BYTES]);

    fn put(&self, writer: &mut Writer<'_>) {
        match self {
            Self::Act(act) => writer.put(act),
            Self::Own(own) => writer.put(own),
        }
    }

    fn get(reader: &mut Reader<'_>) -> Result<Self, DecodeError> {
        match reader.clone().get::<Act>() {
            Ok(_) => reader.get().map(Self::Act),
            Err(_) => reader.get().map(Self::Own),
        }
    }
}

/// Most are small, since large ones are slow.
fn datagram_bytes(size: u8) -> usize {
    match usize::from(size) {
        size @ ..200 => size,
        size @ ..245 => (size - 199) * 211,
        size @ ..255 => (size - 244) * 16_381,
        _ => MAX_DATAGRAM_BYTES,
    }
}

fn question(kind: u8, about: u8) -> Question {
    let (name, host) = (name(about), pick(&ADDRS, about / 2));
    let group = Group::from(name);
    let holdings = [
        Holding::Service { name },
        Holding::Membership { group },
        Holding::Notices,
    ];
    let (holding, group) = (pick(&holdings, about / 2), group.mgid());
    let questions = [
        Question::Hold { holding },
        Question::Release { holding },
        Question::Resume { holding },
        Question::FindService { name },
        Question::FindServiceAt { name, host },
        Question::FindGroup { group },
    ];
    pick(&questions, kind)
}

impl World {
    pub fn act(&mut self, act: Act) {
        self.start_stopped();
        match act {
            Act::Run { span: code } => self.run_for(span(code)),
            Act::Turns { count } => (0..=count % 16).for_each(|_| _ = self.step()),
            Act::Pause { span: code } => self.now = self.now + span(code),
            Act::Send {
                client,
                route,
                size,
                more,
            } => (0..=more % 32).for_each(|_| self.send(client, route, size, Terms::NONE)),
            Act::SendOnTerms {
                client,
                route,
                size,
                life,
                pin,
            } => {
                let pinned = self.clients.get(usize::from(pin) % (2 * CLIENTS));
                let terms = Terms {
                    deadline: (self.now + span(life)).as_nanos(),
                    pin: pinned.map_or(SocketId::NONE, |client| client.id),
                };
                self.send(client, route, size, terms);
            }
            Act::Read { client } => {
                let must_be_sound = self.has_sound_rings;
                match self.client(client).map(|client| client.read()) {
                    Some(Err(fault @ RingError::Corrupt { .. })) if must_be_sound => {
                        panic!("the daemon broke a client's ring: {fault:?}")
                    }
                    _ => {}
                }
            }
            Act::Cancel {
                client,
                route,
                spared,
            } => _ = self.client(client).map(|it| it.cancel(route, spared)),
            Act::Watch {
                client,
                subject,
                wanted,
            } => self.watch(client, subject, wanted),
            Act::Ask {
                client,
                question: kind,
                about,
            } => {
                let (ticket, question) = (self.now.as_nanos(), question(kind, about));
                let record = QuestionRecord { ticket, question };
                let bytes = record.to_bytes::<{ QuestionRecord::BYTES }>();
                self.put(client, SendTag::Question.to_bits(), &bytes);
            }
            Act::SetBuffer { client, log_bytes } => {
                if let Some(client) = self.client(client) {
                    let bytes = 1 << (log_bytes % 32);
                    client.memory.store(layout::RECEIVE_BUFFER, bytes, Relaxed);
                }
            }
            Act::Close { client, linger_ms } => self.close(client, linger_ms),
            Act::Bind { client } => self.bind_again(client),
            Act::Query { host, query } => {
                let other = pick(&ADDRS, query / 8);
                let queries = [
                    Query::Nodes,
                    Query::NodeByLid((query / 8).into()),
                    Query::NodeByGid(other),
                    Query::Paths(other),
                    Query::Services,
                    Query::Groups,
                ];
                let _ = self.daemon(host).node.query(pick(&queries, query % 8));
            }
            Act::Break { channel } => {
                if let Some(id) = self.channel(0, channel) {
                    for host in 0..2 {
                        (self.daemon(host).wire.arrived).push_back(Kind::Close(id).into());
                    }
                }
            }
            Act::Partition { is_cut } => self.is_cut = is_cut,
            Act::Stop {
                host,
                is_clean,
                owners_are_away,
            } => self.stop(host, is_clean).owners_are_away = owners_are_away,
            Act::Reattach { host } => self.reattach(host % 2),
            Act::LoseState { host } => {
                self.witness = None;
                *self.stop(host, false) = Host::new();
            }
            Act::FillDisk { host, is_full } => self.host(host).disk.full.set(is_full),
        }
    }

    fn send(&mut self, client: u8, route: u8, size: u8, terms: Terms) {
        let len = datagram_bytes(size);
        if let Some(left) = self.bytes_left.checked_sub(len) {
            self.bytes_left = left;
            _ = self.client(client).map(|it| it.send(route, len, terms));
        }
    }

    pub fn put(&mut self, client: u8, tag: u32, body: &[u8]) {
        _ = self.client(client).map(|client| client.put(tag, body, 0));
    }

    fn watch(&mut self, client: u8, subject: u8, wanted: bool) {
        let index = usize::from(subject / 3) % CLIENTS;
        let (addr, id) = (destinations()[index], self.clients[index].id);
        let subjects = [
            Subject::Socket { addr, id },
            Subject::Peer { peer: addr.ip() },
            Subject::AllPeers,
        ];
        let tag = pick(&[SendTag::Unwatch, SendTag::Watch], wanted.into());
        let bytes = pick(&subjects, subject).to_bytes::<{ Subject::BYTES }>();
        self.put(client, tag.to_bits(), &bytes);
    }
}
