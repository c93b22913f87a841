//! Packets that Linux 6.1's Soft-RoCE sent: a refused request, a handshake, SENDs and a disconnect.

use std::net::IpAddr;

use rds_proto::codec::Field;
use rds_proto::linux::{Header, Hello, Version};
use rds_proto::mad::{CmBody, CmMessage, IpHeader, PortSpace, RejectReason, Subject};
use rds_proto::roce::{
    Aeth, Bth, Flow, Opcode, Packet, StandardPacket, UDP_PORT, append_request, icrc,
};

const IPV4: &[u8] = include_bytes!("captures/rxe-cm-send.pcap");
const IPV6: &[u8] = include_bytes!("captures/rxe-cm-send-ipv6.pcap");

/// Two kernels' RDS.
const RDS: &[u8] = include_bytes!("captures/rds-ib.pcap");

struct Captured {
    ip: &'static [u8],
    payload: &'static [u8],
}

/// The RoCEv2 packets of a little-endian Ethernet pcap file.
fn packets(file: &'static [u8]) -> Vec<Captured> {
    let mut rest = &file[24..];
    let mut packets = Vec::new();
    while let Some((record, after)) = rest.split_first_chunk::<16>() {
        let length = u32::from_le_bytes(record[8..12].try_into().unwrap());
        let frame;
        (frame, rest) = after.split_at(length as usize);
        let ip = &frame[14..];
        let udp = match frame[12..14] {
            [0x08, 0x00] if ip[9] == 17 => &ip[20..],
            [0x86, 0xdd] if ip[6] == 17 => &ip[40..],
            _ => continue,
        };
        if udp[2..4] == 4791_u16.to_be_bytes() {
            packets.push(Captured {
                ip,
                payload: &udp[8..],
            });
        }
    }
    assert!(packets.len() > 10);
    packets
}

fn mads(file: &'static [u8]) -> impl Iterator<Item = &'static [u8; 256]> {
    packets(file)
        .into_iter()
        .filter_map(|packet| match Packet::parse(packet.payload) {
            Ok(Packet::Mad(mad)) => Some(mad),
            _ => None,
        })
}

fn messages(file: &'static [u8]) -> Vec<CmMessage> {
    mads(file)
        .map(|mad| CmMessage::parse(mad).unwrap())
        .collect()
}

#[test]
fn every_icrc_verifies() {
    for packet in [IPV4, IPV6].into_iter().flat_map(packets) {
        let (covered, crc) = packet.ip.split_last_chunk().unwrap();
        assert_eq!(icrc(covered), Ok(*crc));
    }
}

#[test]
fn a_udp_socket_can_check_and_make_every_icrc() {
    for Captured { ip, payload } in [IPV4, IPV6].into_iter().flat_map(packets) {
        let number = |at: usize| u16::from_be_bytes([ip[at], ip[at + 1]]);
        let udp = ip.len() - payload.len() - 8;
        let (addresses, identification) = match udp {
            20 => (
                [12, 16].map(|at| IpAddr::from(*ip[at..].first_chunk::<4>().unwrap())),
                number(4),
            ),
            _ => (
                [8, 24].map(|at| IpAddr::from(*ip[at..].first_chunk::<16>().unwrap())),
                0,
            ),
        };
        let flow = Flow {
            from: (addresses[0], number(udp)).into(),
            to: (addresses[1], UDP_PORT).into(),
        };
        assert_eq!(flow.verify(payload), Some(identification));

        let mut rebuilt = Vec::new();
        match StandardPacket::parse(payload).unwrap() {
            StandardPacket::Request(bth, bytes) => append_request(&mut rebuilt, bth, bytes),
            _ => rebuilt.extend(payload),
        }
        flow.seal(&mut rebuilt, identification);
        assert_eq!(rebuilt, payload);
    }
}

#[test]
fn ip_headers_are_written_as_the_kernel_writes_them() {
    for file in [IPV4, IPV6] {
        let CmBody::Request(request) = messages(file)[0].body else {
            panic!("no request comes first");
        };
        let header = IpHeader::parse(&request.private_data).unwrap();
        assert_eq!(
            (header.source.ip(), header.destination),
            (request.path.local, request.path.remote)
        );
        assert_eq!(header.to_private_data(&[0; 56]), request.private_data);
        assert_eq!(
            request.service,
            PortSpace::Tcp.service(request.service as u16)
        );
    }
}

#[test]
fn transport_headers_are_written_as_the_kernel_writes_them() {
    let mut acknowledgements = 0;
    for packet in [IPV4, IPV6].into_iter().flat_map(packets) {
        let (bth, rest) = Bth::parse(packet.payload).unwrap();
        assert_eq!(bth.to_bytes(), packet.payload[..Bth::BYTES]);
        if bth.opcode == Opcode::RC_ACKNOWLEDGE {
            let (aeth, _) = Aeth::parse(rest).unwrap();
            assert_eq!(
                (aeth.syndrome, &aeth.to_bytes()[..]),
                (Aeth::ACK, &rest[..Aeth::BYTES])
            );
            acknowledgements += 1;
        }
    }
    assert!(acknowledgements > 0);
}

#[test]
fn cm_messages_are_written_as_the_kernel_writes_them() {
    for mad in [IPV4, IPV6].into_iter().flat_map(mads) {
        let message = CmMessage::parse(mad).unwrap();
        let mut expected = *mad;
        // What we neither read nor write: RDMA read depths, flow control and the flow label.
        match message.body {
            CmBody::Request(_) => {
                expected[24 + 35..24 + 40].fill(0);
                expected[24 + 43] &= !1;
                expected[24 + 88..24 + 91].fill(0);
            }
            CmBody::Reply(_) => {
                expected[24 + 24..24 + 26].fill(0);
                expected[24 + 26] &= !1;
            }
            _ => {}
        }
        assert_eq!(message.to_bytes(), expected, "{message:?}");
    }
}

#[test]
fn request_without_a_listener_is_rejected_for_its_service_id() {
    let [request, reject, ..] = messages(IPV4)[..] else {
        panic!("too few messages")
    };
    let CmBody::Reject(rejection) = reject.body else {
        panic!("{reject:?}")
    };
    assert_eq!(
        (rejection.subject, rejection.reason),
        (Subject::Request, RejectReason::INVALID_SERVICE_ID)
    );
    assert_eq!(
        (reject.remote_id, reject.transaction),
        (request.local_id, request.transaction)
    );
}

#[test]
fn handshake_names_the_hosts_queue_pairs_and_psns_that_the_data_then_uses() {
    let hosts = [
        ["192.0.2.11", "192.0.2.12"],
        ["2001:db8::11", "2001:db8::12"],
    ];
    for ((file, skipped), hosts) in [(IPV4, 2), (IPV6, 0)].into_iter().zip(hosts) {
        let [req, rep, rtu, ..] = messages(file)[skipped..] else {
            panic!("too few messages")
        };
        let (CmBody::Request(request), CmBody::Reply(reply), CmBody::ReadyToUse) =
            (req.body, rep.body, rtu.body)
        else {
            panic!("not a handshake");
        };
        assert_eq!((rep.remote_id, rtu.remote_id), (req.local_id, rep.local_id));
        let mut ends = [request.path.local, request.path.remote];
        ends.sort();
        assert_eq!(ends, hosts.map(|host| host.parse::<IpAddr>().unwrap()));

        let headers = packets(file)
            .into_iter()
            .map(|packet| Bth::parse(packet.payload).unwrap().0);
        let first_sends: Vec<_> = headers
            .filter(|bth| bth.opcode == Opcode(0))
            .map(|bth| (bth.destination, bth.psn))
            .collect();
        assert!(first_sends.contains(&(request.qpn, request.starting_psn)));
        assert!(first_sends.contains(&(reply.qpn, reply.starting_psn)));
    }
}

#[test]
fn rds_hellos_and_headers_are_written_as_the_kernel_writes_them() {
    let [request, reply, ..] = mads(RDS).collect::<Vec<_>>()[..] else {
        panic!("too few messages")
    };
    let (request, reply) = (&request[24 + 140 + 36..], &reply[24 + 36..][..Hello::BYTES]);
    let hello = Hello::parse(request.try_into().unwrap(), false);
    assert_eq!(
        hello,
        Hello::new(hello.source, hello.destination, Version::V3_1)
    );
    let answer = Hello::new(hello.destination, hello.source, hello.agree().unwrap());
    assert_eq!(
        (&hello.to_bytes()[..], &answer.to_bytes()[..]),
        (request, reply)
    );

    let sends = packets(RDS)
        .into_iter()
        .map(|packet| Bth::parse(packet.payload).unwrap());
    let headers: Vec<_> = sends
        .filter(|(bth, _)| [Opcode(0), Opcode(4)].contains(&bth.opcode))
        .map(|(_, fragment)| Header::from_bytes(fragment).unwrap())
        .collect();
    assert!(headers.iter().any(Header::is_bare) && headers.iter().any(Header::is_map));
    for header in headers {
        assert_eq!(header.sealed(), header);
        assert!(header.is_bare() || header.fault().is_none());
    }
}
