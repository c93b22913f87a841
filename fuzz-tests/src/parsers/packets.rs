//! What crosses the network.

use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};

use rds_ib::internal::{SubnetMessage, SubnetPort};
use rds_proto::datagram::count_datagrams;
use rds_proto::linux;
use rds_proto::mad::sa::{self, Assembler, Record, SaMessage};
use rds_proto::mad::{CmBody, CmMessage, Greeting, IpHeader, MAD_BYTES, PortList};
use rds_proto::roce::{self, Flow, Packet, Sealed, StandardPacket};
use rds_proto::session::ServiceInquiry;

pub fn udp(bytes: &[u8]) -> Option<()> {
    let packet = Packet::parse(bytes).ok()?;
    match packet {
        Packet::Connected {
            bth,
            extension,
            ranges,
            message,
        } => {
            let ranges = Vec::from_iter(ranges.iter());
            let mut written = vec![0; bytes.len()];
            match message {
                None => roce::frame_ack(&mut written, bth, 0, extension, &ranges),
                Some(_) if !ranges.is_empty() => return Some(()),
                Some(message) => {
                    written[roce::SEND_HEADER_BYTES..][..message.len()].copy_from_slice(message);
                    roce::frame_send(&mut written, message.len(), bth, extension);
                }
            }
            assert_eq!(Packet::parse(&written), Ok(packet));
        }
        Packet::Mad(mad) => assert_eq!(Packet::parse(&roce::mad_packet(mad)), Ok(packet)),
        Packet::Reset { .. } => {}
    }
    Some(())
}

/// As if each had been decrypted.
pub fn sealed(bytes: &[u8]) -> Option<()> {
    let mut bytes = bytes.to_vec();
    match Sealed::parse(&mut bytes).ok()? {
        Sealed::Connected(packet) => {
            packet.restore();
            udp(&bytes[..bytes.len() - roce::TAG_SURPLUS_BYTES]);
        }
        Sealed::Envelope(envelope) => {
            let (label, letter, mut written) = (envelope.label, envelope.letter(), [0; _]);
            let again = roce::Envelope::arrange(&mut written, label, &letter).letter();
            assert_eq!((roce::Label::of(&written), again), (Some(label), letter));
        }
        Sealed::Reset { .. } => {}
    }
    Some(())
}

pub fn roce(bytes: &[u8]) -> Option<()> {
    for ip in [IpAddr::from([192, 0, 2, 1]), IpAddr::from([1; 16])] {
        let from = SocketAddr::new(ip, roce::UDP_PORT);
        let flow = Flow { from, to: from };
        if let Some(identification) = flow.verify(bytes) {
            let mut sealed = bytes.to_vec();
            flow.seal(&mut sealed, identification);
            assert_eq!(sealed, bytes);
        }
    }
    let (packet, mut written) = (StandardPacket::parse(bytes).ok()?, Vec::new());
    match packet {
        StandardPacket::Request(bth, payload) => roce::append_request(&mut written, bth, payload),
        StandardPacket::Acknowledge(bth, syndrome) => {
            let written = roce::acknowledge_packet(bth.destination, bth.psn, syndrome, 0);
            let again = StandardPacket::parse(&written);
            assert!(matches!(again, Ok(StandardPacket::Acknowledge(_, same)) if same == syndrome));
            return Some(());
        }
        StandardPacket::Mad(mad) => written.extend(roce::mad_packet(mad)),
    }
    assert_eq!(StandardPacket::parse(&written), Ok(packet));
    Some(())
}

pub fn ip(bytes: &[u8]) -> Option<()> {
    roce::icrc(bytes).ok().map(drop)
}

pub fn cm_message(bytes: &[u8]) -> Option<()> {
    let message = CmMessage::parse(bytes.first_chunk()?).ok()?;
    assert_eq!(CmMessage::parse(&message.to_bytes()), Ok(message));
    if let CmBody::Lookup(request) = message.body {
        private_data(&request.private_data);
    }
    Some(())
}

fn private_data(data: &[u8; 216]) {
    let greeting = Greeting::parse(data);
    assert_eq!(
        Greeting::parse(&greeting.to_private_data::<{ Greeting::BYTES }>()),
        greeting
    );
    if let Some(header) = IpHeader::parse(data) {
        let written: [u8; IpHeader::BYTES] = header.to_private_data(&[]);
        assert_eq!(IpHeader::parse(&written), Some(header));
    }
    let (ports, mut written) = (PortList::parse(data), [0; PortList::BYTES]);
    ports.emit(&mut written);
    assert_eq!(PortList::parse(&written), ports);
}

fn records<R: Record + PartialEq + Debug>(message: &SaMessage) {
    for record in message.records::<R>().unwrap_or_default() {
        assert_eq!(SaMessage::one(message.method, &record).record(), Ok(record));
    }
}

fn assemble(mads: impl Iterator<Item = [u8; MAD_BYTES]>) -> Option<SaMessage> {
    let mut assembler = Assembler::new(1 << 20);
    mads.map_while(|mad| assembler.push(&mad).ok())
        .flatten()
        .next()
}

pub fn subnet_messages(bytes: &[u8]) -> Option<()> {
    let sa = assemble(bytes.as_chunks().0.iter().copied())?;
    assert_eq!(assemble(sa.mads()).as_ref(), Some(&sa));
    records::<sa::NodeRecord>(&sa);
    records::<sa::PathRecord>(&sa);
    records::<sa::ServiceRecord>(&sa);
    records::<sa::MemberRecord>(&sa);
    records::<sa::SmInfoRecord>(&sa);
    records::<sa::ClassPortInfo>(&sa);
    records::<sa::InformInfo>(&sa);
    records::<sa::NoticeRecord>(&sa);
    let (addr, lid) = ([192, 0, 2, 1].into(), 1);
    let written = SubnetMessage::decode(&sa)
        .ok()?
        .encode(SubnetPort { addr, lid });
    SubnetMessage::decode(&written).expect("what is passed on can be read");
    Some(())
}

pub fn linux_header(bytes: &[u8]) -> Option<()> {
    super::field::<linux::Header>(bytes)?;
    let header: linux::Header = rds_proto::codec::Field::from_bytes(bytes).ok()?;
    assert!(header.sealed().has_sound_checksum() && header.generation() != Some(0));
    header.fault().is_none().then_some(())
}

pub fn linux_hello(bytes: &[u8]) -> Option<()> {
    for is_ipv6 in [false, true] {
        let hello = linux::Hello::parse(bytes.first_chunk()?, is_ipv6);
        assert_eq!(linux::Hello::parse(&hello.to_bytes(), is_ipv6), hello);
        assert!(hello.agree().is_none_or(linux::Version::is_spoken));
    }
    Some(())
}

pub fn datagrams(bytes: &[u8]) -> Option<()> {
    assert!(count_datagrams(bytes).ok()? as usize <= bytes.len() / 4);
    Some(())
}

/// The MADs within `packets`, and what no exchange in memory has.
pub fn samples(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    let mad = |packet: &Vec<u8>| match Packet::parse(packet) {
        Ok(Packet::Mad(mad)) => Some(mad.to_vec()),
        _ => None,
    };
    let inquiry = ServiceInquiry {
        version: 1,
        cluster: Default::default(),
        name: "ledger".parse().expect("it is a name"),
    };
    let ip_packets = [0x45, 0x60].map(|first| vec![first; 80]);
    (packets
        .iter()
        .filter_map(mad)
        .chain(ip_packets)
        .chain([crate::script::encode(&[inquiry])]))
    .collect()
}
