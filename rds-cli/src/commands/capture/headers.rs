//! The headers that a socket never sees, made again so that a record is an IP packet.

use std::net::IpAddr;

use rds_proto::codec::gid;
use rds_proto::linux::TCP_PORT;
use rds_proto::local::capture::{Form, PacketHeader};

const TCP: u8 = 6;
const UDP: u8 = 17;
/// RFC 3692 keeps it for experiments. Here it is a message of `tcp` or `verbs`.
const MESSAGE: u8 = 253;

const IPV4_BYTES: usize = 20;
const IPV6_BYTES: usize = 40;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;
const TCP_PUSH: u8 = 0x08;

/// Replaces `packet` with headers and `bytes`, and returns the length that it has when nothing is cut.
pub fn rebuild(header: &PacketHeader, bytes: &[u8], packet: &mut Vec<u8>) -> usize {
    let passage = &header.passage;
    let (mut from, mut to) = (passage.remote, passage.local);
    if let Form::Stream { channel, .. } = passage.form {
        // A port of its own keeps each connection apart.
        from.set_port(TCP_PORT);
        to.set_port(channel as u16 | 0x8000);
    }
    if passage.is_outbound {
        (from, to) = (to, from);
    }
    let ports = [from.port().to_be_bytes(), to.port().to_be_bytes()];
    let ip_bytes = match from.is_ipv4() && to.is_ipv4() {
        true => IPV4_BYTES,
        false => IPV6_BYTES,
    };
    packet.clear();
    packet.resize(ip_bytes, 0);

    let mut put_message_header = |carrier: u8, is_linux: bool, channel: u32| {
        packet.extend(b"RDS\x01");
        packet.extend([carrier, is_linux.into(), 0, 0]);
        packet.extend(channel.to_be_bytes());
        packet.extend((header.dropped as u32).to_be_bytes());
        (MESSAGE, 0, None)
    };
    let (protocol, ecn, checksum_at) = match passage.form {
        Form::TcpMessage { channel } => put_message_header(1, false, channel),
        Form::VerbsMessage { channel, is_linux } => put_message_header(2, is_linux, channel),
        Form::Udp { ecn } => {
            packet.extend(ports.as_flattened());
            packet.extend(header.whole_bytes.saturating_add(8).to_be_bytes());
            packet.extend([0; 2]);
            (UDP, ecn & 0b11, Some(6))
        }
        Form::Stream { offset, .. } => {
            packet.extend(ports.as_flattened());
            packet.extend(offset.to_be_bytes());
            // It acknowledges nothing: to a kernel that would mean delivery, which is not known.
            packet.extend([0, 0, 0, 0, 5 << 4, TCP_PUSH, 0xff, 0xff, 0, 0, 0, 0]);
            (TCP, 0, Some(16))
        }
    };
    let length = packet.len() - ip_bytes + usize::from(header.whole_bytes);
    packet.extend(bytes);

    let (ip, payload) = packet.split_at_mut(ip_bytes);
    let addresses = put_ip_header(ip, [from.ip(), to.ip()], protocol, ecn, length as u16);
    if let Some(at) = checksum_at {
        let length = (length as u16).to_be_bytes();
        let sum = checksum(&[addresses, &[0, protocol], &length, payload]);
        // To UDP, zero would mean none.
        let sum = if sum == [0; 2] && protocol == UDP {
            [0xff; 2]
        } else {
            sum
        };
        payload[at..at + 2].copy_from_slice(&sum);
    }
    ip_bytes + length
}

/// Fills in a header of zeros, and returns the part that has its two addresses.
fn put_ip_header(ip: &mut [u8], ends: [IpAddr; 2], protocol: u8, ecn: u8, length: u16) -> &[u8] {
    if let [IpAddr::V4(from), IpAddr::V4(to)] = ends {
        let [high, low] = length.saturating_add(IPV4_BYTES as u16).to_be_bytes();
        ip[..4].copy_from_slice(&[0x45, ecn, high, low]);
        (ip[6], ip[8], ip[9]) = (DONT_FRAGMENT, HOP_LIMIT, protocol);
        ip[12..].copy_from_slice([from.octets(), to.octets()].as_flattened());
        let sum = checksum(&[ip]);
        ip[10..12].copy_from_slice(&sum);
        &ip[12..]
    } else {
        let [high, low] = length.to_be_bytes();
        ip[..8].copy_from_slice(&[0x60, ecn << 4, 0, 0, high, low, protocol, HOP_LIMIT]);
        ip[8..].copy_from_slice(ends.map(gid).as_flattened());
        &ip[8..]
    }
}

/// RFC 1071's. Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let mut sum = 0;
    for part in parts {
        let (words, odd) = part.as_chunks();
        let words = words
            .iter()
            .map(|&word| u32::from(u16::from_be_bytes(word)));
        sum += words.sum::<u32>() + odd.first().map_or(0, |&byte| u32::from(byte) << 8);
    }
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    (!(sum as u16)).to_be_bytes()
}
