//! The subnet administrator's MADs, byte for byte.

use std::fmt::Debug;
use std::net::IpAddr;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use rds_proto::cluster::Group;
use rds_proto::mad::sa::{
    Assembler, ClassPortInfo, FramingError, InformInfo, JoinState, MemberRecord, Method,
    NodeRecord, NoticeRecord, PathRecord, Record, SaMessage, ServiceRecord, SmInfoRecord, SmState,
    Standing, Status, Trap,
};

const GID_1: &str = "00000000 00000000 0000ffff 0a000001";
const GID_2: &str = "00000000 00000000 0000ffff 0a000002";
/// "RD", and the start of the SHA-256 of "cache".
const MGID: &str = "ff155244 5e1ecee06a7fc06f305ae5c1";
const CACHE: &str = "6361636865";
const STANDBY: Standing = Standing {
    priority: 5,
    state: SmState::Standby,
};

fn host(number: u8) -> IpAddr {
    [10, 0, 0, number].into()
}

fn cache() -> Group {
    "cache".parse().unwrap()
}

/// Zeros, but for these hex digits at these offsets.
fn bytes(length: usize, fields: &[(usize, &str)]) -> Vec<u8> {
    let mut bytes = vec![0; length];
    for &(offset, hex) in fields {
        let hex = hex.replace(' ', "");
        for (index, byte) in bytes[offset..][..hex.len() / 2].iter_mut().enumerate() {
            *byte = u8::from_str_radix(&hex[2 * index..][..2], 16).unwrap();
        }
    }
    bytes
}

#[track_caller]
fn assert_layout<R: Record + PartialEq + Debug>(
    record: R,
    attribute: u16,
    fields: &[(usize, &str)],
) {
    let (mut emitted, expected) = (vec![0; R::STRIDE], bytes(R::STRIDE, fields));
    record.emit(&mut emitted);
    assert_eq!(
        (R::ATTRIBUTE, R::STRIDE % 8, &emitted),
        (attribute, 0, &expected)
    );
    assert_eq!(R::parse(&expected), Ok(record));
}

fn path(preference: u8) -> PathRecord {
    PathRecord {
        destination: host(2),
        source: host(1),
        destination_lid: 0x0102,
        source_lid: 0x0304,
        preference,
    }
}

#[test]
fn path_record() {
    let rest = "0102 0304 00000040 00 80 ffff 0000 83 83 92 01";
    assert_layout(path(1), 0x35, &[(8, GID_2), (24, GID_1), (40, rest)]);
}

#[test]
fn node_record() {
    let record = NodeRecord {
        lid: 0x0102,
        port_count: 2,
        node_guid: 0x11,
        port_guid: 0x22,
        port_number: 2,
        description: "db1".into(),
        gid: host(2),
        standing: STANDBY,
        down_seconds: Some(300),
    };
    let guids = "0000000000000011 0000000000000011 0000000000000022";
    let fields = [
        (0, "0102 0000 01 01 01 02"),
        (8, guids),
        (32, "0001"),
        (40, "02"),
        (44, "646231"),
        (112, GID_2),
        (128, "52 01 0000 0000012c"),
    ];
    assert_layout(record, 0x11, &fields);
}

#[test]
fn service_record() {
    let (name, holder) = (
        cache().name().unwrap(),
        Some(((host(1), 4000).into(), 0x77)),
    );
    let fields = [
        (7, "77"),
        (8, GID_1),
        (24, "ffff 0000 ffffffff"),
        (48, CACHE),
        (128, "0fa0"),
    ];
    assert_layout(ServiceRecord { name, holder }, 0x31, &fields);
    assert_layout(
        ServiceRecord { name, holder: None },
        0x31,
        &[(24, "ffff"), (48, CACHE)],
    );
}

#[test]
fn member_record() {
    let record = MemberRecord {
        mlid: 0xc001,
        proxy: true,
        port: 4000,
        fresh: true,
        ..MemberRecord::new(cache(), host(1), JoinState::FullMember)
    };
    let rest = "52445300 c001 83 00 ffff 83 92 00000040 51 80 0fa0 00 01";
    assert_layout(
        record,
        0x38,
        &[(0, MGID), (16, GID_1), (32, rest), (56, CACHE)],
    );
}

#[test]
fn sm_info_record() {
    let record = SmInfoRecord {
        lid: 7,
        guid: 0x11,
        standing: STANDBY,
        standbys: vec![host(2)],
        others: vec![host(1), host(2)],
    };
    let fields = [
        (0, "0007"),
        (11, "11"),
        (24, "52"),
        (32, "01 02"),
        (40, GID_2),
        (56, GID_1),
        (72, GID_2),
    ];
    assert_layout(record, 0x18, &fields);
}

#[test]
fn class_port_info() {
    let info = |redirect| ClassPortInfo {
        redirect,
        standing: STANDBY,
    };
    let fields = [
        (0, "0102"),
        (8, GID_1),
        (30, "ffff 00000001 80010000"),
        (72, "52"),
    ];
    assert_layout(info(Some(host(1))), 0x01, &fields);
    assert_layout(info(None), 0x01, &[(0, "0102"), (72, "52")]);
}

#[test]
fn inform_info_and_notices() {
    let fields = [(16, "ffff"), (22, "01 01 ffff ffff"), (33, "ffffff")];
    assert_layout(InformInfo { subscribe: true }, 0x03, &fields);
    let notice = |trap| NoticeRecord {
        trap,
        issuer_lid: 7,
        issuer: host(1),
    };
    let fields = [(0, "83 000004 0041 0007"), (16, GID_2), (64, GID_1)];
    assert_layout(notice(Trap::NodeDown(host(2))), 0x02, &fields);
    let fields = [
        (0, "83 000004 0042 0007"),
        (16, MGID),
        (64, GID_1),
        (80, CACHE),
    ];
    assert_layout(notice(Trap::GroupCreated(cache())), 0x02, &fields);
}

#[test]
fn a_single_mad_has_the_common_and_the_sa_header() {
    let message = SaMessage::one(Method::GET_RESPONSE, &InformInfo { subscribe: false })
        .with_status(Status::NO_RECORDS)
        .with_transaction(0x0102_0304_0506_0708)
        .with_modifier(0x12)
        .with_mask(0x1_0003);
    let header = "01 03 02 81 0300 0000 0102030405060708 0003 0000 00000012";
    let expected = bytes(56, &[(0, header), (44, "0005"), (53, "010003")]);
    assert_eq!(
        Vec::from_iter(message.mads().map(|mad| mad[..56].to_vec())),
        [expected]
    );
}

fn table(records: u8) -> SaMessage {
    SaMessage::table(Method::GET_TABLE_RESPONSE, (0..records).map(path))
}

#[test]
fn a_table_is_framed_as_rmpp_data() {
    let headers = |records| Vec::from_iter(table(records).mads().map(|mad| mad[24..36].to_vec()));
    let header = |hex| bytes(12, &[(0, hex)]);
    assert_eq!(headers(0), [header("01 01 ff 00 00000001 00000014")]);
    // Seven records of 64 bytes, and the SA header three times, are 508 bytes.
    let expected = [
        "01 01 fb 00 00000001 000001fc",
        "01 01 f9 00 00000002 00000000",
        "01 01 fd 00 00000003 00000044",
    ];
    assert_eq!(headers(7), expected.map(header));
}

#[test]
fn tables_of_any_length_are_reassembled_while_single_mads_pass() {
    let mut assembler = Assembler::new(usize::MAX);
    let single = SaMessage::one(Method::GET, &path(9));
    for records in 0..60 {
        let mut whole = Vec::new();
        for mad in table(records).mads() {
            assert_eq!(
                assembler.push(&single.mads().next().unwrap()),
                Ok(Some(single.clone()))
            );
            whole.extend(assembler.push(&mad).unwrap());
        }
        assert_eq!(whole, [table(records)]);
        assert_eq!(
            whole[0].records(),
            Ok(Vec::from_iter((0..records).map(path)))
        );
    }
}

#[test]
fn broken_framing_is_named() {
    let mads: Vec<_> = table(7).mads().collect();
    let last_error = |limit, mads: &[[u8; 256]]| {
        let mut assembler = Assembler::new(limit);
        mads.iter().find_map(|mad| assembler.push(mad).err())
    };
    let changed = |index: usize, offset: usize, byte| {
        let mut mads = mads.clone();
        mads[index][offset] = byte;
        mads
    };
    assert_eq!(last_error(448, &mads), None);
    assert_eq!(last_error(447, &mads), Some(FramingError::TooLong(447)));
    assert_eq!(last_error(448, &mads[1..]), Some(FramingError::Segment(2)));
    assert_eq!(
        last_error(448, &[mads[0], mads[2]]),
        Some(FramingError::Segment(3))
    );
    assert_eq!(
        last_error(448, &changed(2, 35, 19)),
        Some(FramingError::Length(19))
    );
    assert_eq!(
        last_error(448, &changed(2, 35, 221)),
        Some(FramingError::Length(221))
    );
    assert_eq!(
        last_error(448, &changed(0, 1, 0x07)),
        Some(FramingError::Class)
    );
}

/// Whatever parses can be written again, and then reads the same.
fn assert_stable<R: Record + PartialEq + Debug>(bytes: &[u8]) {
    if let Ok(record) = R::parse(bytes) {
        assert_eq!(SaMessage::one(Method::GET, &record).record(), Ok(record));
    }
}

#[test]
fn description_that_is_too_long_or_not_text_is_kept_as_it_is_passed_on() {
    for fill in ["41", "ff"] {
        let bytes = bytes(NodeRecord::STRIDE, &[(44, &fill.repeat(64))]);
        assert_eq!(NodeRecord::parse(&bytes).unwrap().description.len(), 63);
        assert_stable::<NodeRecord>(&bytes);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_bytes_make_a_parser_panic(
        bytes in prop::collection::vec(prop_oneof![8 => Just(0), 4 => 0..5_u8, 1 => Just(0xff), 1 => any::<u8>()], 0..256),
    ) {
        assert_stable::<PathRecord>(&bytes);
        assert_stable::<ServiceRecord>(&bytes);
        assert_stable::<MemberRecord>(&bytes);
        assert_stable::<SmInfoRecord>(&bytes);
        assert_stable::<ClassPortInfo>(&bytes);
        assert_stable::<InformInfo>(&bytes);
        assert_stable::<NoticeRecord>(&bytes);
        assert_stable::<NodeRecord>(&bytes);
    }
}
