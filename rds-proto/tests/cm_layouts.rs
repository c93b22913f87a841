//! LAP, APR and SIDR, byte for byte. Offsets are InfiniBand's, from the MAD header's end.

use std::net::IpAddr;
use std::time::Duration;

use rds_proto::mad::*;
use rds_proto::roce::Qpn;

/// The message must be these fields and zeros, and read back the same.
#[track_caller]
fn assert_layout(body: CmBody, remote_id: u32, attribute: u8, fields: &[(usize, &[u8])]) {
    let message = CmMessage {
        class_version: 2,
        transaction: 0x1112_1314_1516_1718,
        local_id: 0x2122_2324,
        remote_id,
        body,
    };
    let mut expected = [0; MAD_BYTES];
    expected[..16].copy_from_slice(b"\x01\x07\x02\x03\0\0\0\0\x11\x12\x13\x14\x15\x16\x17\x18");
    expected[17] = attribute;
    expected[24..28].copy_from_slice(b"\x21\x22\x23\x24");
    for (offset, bytes) in fields {
        expected[24 + offset..][..bytes.len()].copy_from_slice(bytes);
    }
    assert_eq!(message.to_bytes(), expected);
    assert_eq!(CmMessage::parse(&expected), Ok(message));
}

#[test]
fn lap() {
    let load = LoadPath {
        qpn: Qpn::new(0x41_4243),
        response_timeout: TimeCode::at_least(Duration::from_secs(4)),
        path: CmPath {
            local: [192, 0, 2, 1].into(),
            remote: "2001:db8::2".parse().unwrap(),
            traffic_class: 0x51,
            hop_limit: 0x52,
            ack_timeout: TimeCode::at_least(Duration::from_secs(2)),
        },
        private_data: [0x77; 168],
    };
    let fields: [(usize, &[u8]); 8] = [
        (4, b"\x31\x32\x33\x34"),
        (12, &[0x41, 0x42, 0x43, 20 << 3]),
        (20, b"\xff\xff\xff\xff"),
        (24, b"\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\x00\x02\x01"),
        (40, b"\x20\x01\x0d\xb8\0\0\0\0\0\0\0\0\0\0\0\x02"),
        (59, b"\x51\x52"),
        (63, &[19 << 3]),
        (64, &[0x77; 168]),
    ];
    assert_layout(CmBody::LoadPath(load), 0x3132_3334, 0x19, &fields);
}

#[test]
fn apr() {
    let response = PathResponse {
        status: PathStatus::SAME_AS_CURRENT,
        private_data: [0x77; 148],
    };
    let fields: [(usize, &[u8]); 3] = [(4, b"\x31\x32\x33\x34"), (9, &[5]), (84, &[0x77; 148])];
    assert_layout(CmBody::PathResponse(response), 0x3132_3334, 0x1a, &fields);
}

#[test]
fn sidr_req() {
    let request = LookupRequest {
        service: 0x4142_4344_4546_4748,
        private_data: [0x77; 216],
    };
    let fields: [(usize, &[u8]); 3] = [(4, b"\xff\xff"), (8, b"ABCDEFGH"), (16, &[0x77; 216])];
    assert_layout(CmBody::Lookup(request), 0, 0x17, &fields);
}

#[test]
fn sidr_rep() {
    let reply = LookupReply {
        status: LookupStatus::UNSUPPORTED,
        qpn: Qpn::new(0x31_3233),
        service: 0x4142_4344_4546_4748,
        q_key: 0x5152_5354,
        private_data: [0x77; 136],
    };
    let fields: [(usize, &[u8]); 5] = [
        (4, &[1]),
        (8, b"123"),
        (12, b"ABCDEFGH"),
        (20, b"QRST"),
        (96, &[0x77; 136]),
    ];
    assert_layout(CmBody::LookupReply(reply), 0, 0x18, &fields);
}

#[test]
fn port_list_is_a_count_then_gids_and_no_count_overruns_it() {
    let ports: PortList = (1..=9)
        .map(|host| IpAddr::from([192, 0, 2, host]))
        .collect();
    let mut bytes = [0; PortList::BYTES];
    ports.emit(&mut bytes);
    assert_eq!(
        bytes[..20],
        *b"\x04\0\0\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\x00\x02\x01"
    );
    bytes[0] = 255;
    assert_eq!(PortList::parse(&bytes), ports);
}
