//! One host, and a peer whose every packet the test writes and reads.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use rds_ib::{ChannelId, Ecn, Hca, MemoryPacket, Time};
use rds_proto::mad::*;
use rds_proto::roce::*;

use crate::host::*;

pub const PEER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 2));
pub const KERNEL: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 3));
pub const STRANGER: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 4));
pub const MTU: usize = 1024;
pub const GUID: u64 = 0x0a0b;
/// The peer's starting PSN, which soon wraps.
pub const FIRST_PSN: Psn = Psn::new(0xff_fffe);

pub const FIRST: Opcode = Opcode::RC_SEND_FIRST;
pub const MIDDLE: Opcode = Opcode::RC_SEND_MIDDLE;
pub const LAST: Opcode = Opcode::RC_SEND_LAST;
pub const ONLY: Opcode = Opcode::RC_SEND_ONLY;

/// A channel that the peer opened. Packets are numbered from 0 in each direction.
#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub id: ChannelId,
    /// The peer's communication ID, which is also its queue pair number.
    pub number: u32,
    pub host_id: u32,
    pub host_qpn: Qpn,
    pub host_psn: Psn,
}

pub struct Script {
    pub host: Host,
    pub now: Time,
    /// Whom the script plays.
    pub from: IpAddr,
    /// What the peer's REQs give as its ACK timeout.
    pub ack_timeout: Duration,
    sent: Vec<MemoryPacket>,
}

pub fn cm(local_id: u32, remote_id: u32, body: CmBody) -> CmMessage {
    CmMessage {
        class_version: CmMessage::CLASS_VERSION,
        transaction: 99,
        local_id,
        remote_id,
        body,
    }
}

impl Script {
    pub fn new() -> Self {
        let rules = ["192.0.2.2=roce", "192.0.2.3=linux-roce"];
        Self {
            host: Host::new("192.0.2.1", 1500, &rules, 1),
            now: Time::ZERO,
            from: PEER,
            ack_timeout: millis(64),
            sent: Vec::new(),
        }
    }

    /// Seals a packet as Soft-RoCE would: from a port of its own, and with an identification.
    pub fn sealed(&self, packet: &[u8]) -> MemoryPacket {
        let (from, to) = (
            SocketAddr::new(self.from, 0xc123),
            SocketAddr::new(self.host.ip, UDP_PORT),
        );
        let mut bytes = packet.to_vec();
        Flow { from, to }.seal(&mut bytes, 0x1234);
        MemoryPacket {
            from,
            to,
            ecn: Ecn::NotCapable,
            bytes,
        }
    }

    pub fn put(&mut self, packet: &[u8]) {
        let packet = self.sealed(packet);
        self.host.hca.link_mut().deliver(packet);
    }

    pub fn put_cm(&mut self, message: CmMessage) {
        self.put(&mad_packet(&message.to_bytes()));
    }

    pub fn put_request(&mut self, line: Line, number: u32, opcode: Opcode, payload: &[u8]) {
        let bth = Bth {
            ack_request: Position::of(opcode).is_some_and(|position| position.last),
            ..Bth::new(opcode, line.host_qpn, line.host_psn.advance(number))
        };
        let mut packet = Vec::new();
        append_request(&mut packet, bth, payload);
        self.put(&packet);
    }

    pub fn put_answer(&mut self, line: Line, number: u32, syndrome: Syndrome) {
        self.put(&acknowledge_packet(
            line.host_qpn,
            FIRST_PSN.advance(number),
            syndrome,
            0,
        ));
    }

    pub fn work(&mut self) {
        self.sent.extend(self.host.work(self.now));
    }

    /// Lets time pass, with a turn at each deadline.
    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.work();
        while let Some(at) = self.host.hca.next_deadline().filter(|&at| at <= end) {
            self.now = at;
            self.work();
        }
        self.now = end;
    }

    /// Takes, of what the host has sent by now, the packets that `pick` wants. It also gets each
    /// one's IPv4 identification.
    pub fn take<T>(
        &mut self,
        mut pick: impl FnMut(StandardPacket<'_>, u16) -> Option<T>,
    ) -> Vec<T> {
        self.work();
        let mut picked = Vec::new();
        self.sent.retain(
            |&MemoryPacket {
                 from,
                 to,
                 ecn,
                 ref bytes,
             }| {
                assert_eq!((to.port(), ecn), (UDP_PORT, Ecn::NotCapable));
                let identification = Flow { from, to }.verify(bytes).expect("a right ICRC");
                let found = pick(StandardPacket::parse(bytes).unwrap(), identification);
                found.map(|found| picked.push(found)).is_none()
            },
        );
        picked
    }

    pub fn cm_messages(&mut self) -> Vec<CmMessage> {
        self.take(|packet, _| match packet {
            StandardPacket::Mad(mad) => Some(CmMessage::parse(mad).unwrap()),
            _ => None,
        })
    }

    #[track_caller]
    pub fn one_cm_message(&mut self) -> CmMessage {
        let messages = self.cm_messages();
        assert_eq!(messages.len(), 1, "{messages:?}");
        messages[0]
    }

    /// The host's ACKs and NAKs on a line.
    pub fn answers(&mut self, line: Line) -> Vec<(i32, Syndrome)> {
        self.take(|packet, _| match packet {
            StandardPacket::Acknowledge(bth, syndrome) if bth.destination.get() == line.number => {
                Some((bth.psn.offset_from(line.host_psn), syndrome))
            }
            _ => None,
        })
    }

    /// The numbers of the host's SEND packets.
    pub fn sends(&mut self) -> Vec<i32> {
        self.take(|packet, _| match packet {
            StandardPacket::Request(bth, _) => Some(bth.psn.offset_from(FIRST_PSN)),
            _ => None,
        })
    }

    pub fn ip_header(&self) -> IpHeader {
        IpHeader {
            source: SocketAddr::new(self.from, 5),
            destination: self.host.ip,
        }
    }

    /// A REQ as a kernel's would be, with one retry.
    pub fn request(&self, qpn: u32) -> Request {
        Request {
            service: 0x0106_0007,
            guid: GUID,
            qpn: Qpn::new(qpn),
            starting_psn: FIRST_PSN,
            remote_response_timeout: TimeCode::default(),
            local_response_timeout: TimeCode::default(),
            retry_count: 1,
            rnr_retry_count: 7,
            max_cm_retries: 15,
            mtu_code: 3,
            path: CmPath {
                local: self.from,
                remote: self.host.ip,
                traffic_class: 0,
                hop_limit: 64,
                ack_timeout: TimeCode::at_least(self.ack_timeout),
            },
            private_data: self.ip_header().to_private_data(&[5; 56]),
        }
    }

    /// Calls the host, and returns its communication ID and its REP.
    pub fn call(&mut self, number: u32) -> (u32, Reply) {
        self.put_cm(cm(number, 0, CmBody::Request(self.request(number))));
        let message = self.one_cm_message();
        let CmBody::Reply(reply) = message.body else {
            panic!("{message:?}");
        };
        assert_eq!((message.remote_id, message.transaction), (number, 99));
        (message.local_id, reply)
    }

    pub fn open(&mut self, number: u32) -> Line {
        let (host_id, reply) = self.call(number);
        self.put_cm(cm(number, host_id, CmBody::ReadyToUse));
        self.work();
        Line {
            id: self.host.established(),
            number,
            host_id,
            host_qpn: reply.qpn,
            host_psn: reply.starting_psn,
        }
    }

    pub fn received(&mut self, line: Line) -> Vec<Vec<u8>> {
        self.work();
        std::mem::take(&mut self.host.stream(line.id).received)
    }
}
