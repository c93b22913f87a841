//! The subnet administrator's records are InfiniBand's, by an independent reading. tshark looks for
//! MADs only in datagrams for QP 1, so here each is put into one.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::process::Command;

use rds_proto::cluster::Group;
use rds_proto::mad::sa::{
    ClassPortInfo, InformInfo, JoinState, MemberRecord, Method, NodeRecord, NoticeRecord,
    PathRecord, SaMessage, ServiceRecord, SmInfoRecord, SmState, Standing, Status, Trap,
};
use rds_proto::roce::mad_packet;
use system_tests::run;

const STANDING: Standing = Standing {
    priority: 5,
    state: SmState::Master,
};

fn host(number: u8) -> IpAddr {
    [10, 0, 0, number].into()
}

fn cache() -> Group {
    "cache".parse().unwrap()
}

/// A capture of raw IP, with one packet to RoCEv2's port.
fn pcap(payload: &[u8]) -> Vec<u8> {
    const RAW_IP: u32 = 101;
    let length = 28 + payload.len() as u16;
    let headers = [
        0xa1b2_c3d4,
        0x0002_0004,
        0,
        0,
        65_535,
        RAW_IP,
        0,
        0,
        length.into(),
        length.into(),
    ];
    let ip = [0x4500, length, 0, 0x4000, 0x4011, 0, 0x0a00, 1, 0x0a00, 2];
    let udp = [4791, 4791, length - 20, 0];
    let headers = headers.into_iter().flat_map(u32::to_be_bytes);
    let words = ip.into_iter().chain(udp).flat_map(u16::to_be_bytes);
    headers
        .chain(words)
        .chain(payload.iter().copied())
        .collect()
}

/// Each field's name follows `infiniband.`.
#[track_caller]
fn assert_tshark_reads(message: &SaMessage, expected: &[(&str, &str)]) {
    let file = tempfile::NamedTempFile::with_prefix("rds-records-").unwrap();
    fs::write(&file, pcap(&mad_packet(&message.mads().next().unwrap()))).unwrap();
    let mut tshark = Command::new("tshark");
    tshark
        .args(["-n", "-Y", "!_ws.malformed", "-T", "fields", "-r"])
        .arg(file.path());
    for (field, _) in expected {
        tshark.args(["-e", &format!("infiniband.{field}")]);
    }
    let text = run(&mut tshark).succeeds().text().to_owned();
    let values = text.trim_end_matches('\n').split('\t');
    let read: Vec<_> = expected
        .iter()
        .map(|&(field, _)| field)
        .zip(values)
        .collect();
    assert_eq!(read, expected);
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_a_path_record() {
    let record = PathRecord {
        destination: host(2),
        source: "fd00::1".parse().unwrap(),
        destination_lid: 0x0102,
        source_lid: 0x0304,
        preference: 1,
    };
    let message = SaMessage::table(Method::GET_TABLE_RESPONSE, [record])
        .with_transaction(77)
        .with_mask(PathRecord::MASK_GIDS);
    assert_tshark_reads(
        &message,
        &[
            ("mad.mgmtclass", "0x03"),
            ("mad.method", "0x92"),
            ("mad.transactionid", "0x000000000000004d"),
            ("rmpp.segmentnumber", "0x00000001"),
            ("rmpp.payloadlength", "0x00000054"),
            ("sa.attributeoffset", "0x0008"),
            ("sa.componentmask", "0x000000000000000c"),
            ("pathrecord.dgid", "::ffff:10.0.0.2"),
            ("pathrecord.sgid", "fd00::1"),
            ("pathrecord.dlid", "0x0102"),
            ("pathrecord.slid", "0x0304"),
            ("pathrecord.hoplimit", "0x40"),
            ("pathrecord.reversible", "0x01"),
            ("pathrecord.p_key", "0xffff"),
            ("pathrecord.mtu", "0x03"),
            ("pathrecord.rate", "0x03"),
            ("pathrecord.packetlifetime", "0x12"),
            ("pathrecord.preference", "0x01"),
        ],
    );
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_a_service_record() {
    let record = ServiceRecord {
        name: "locks/main".parse().unwrap(),
        holder: Some(((host(2), 4000).into(), 0x1122_3344_5566_7788)),
    };
    let name: String = "locks/main"
        .bytes()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    // tshark files these fields under another record's name, and gives the name in hex.
    assert_tshark_reads(
        &SaMessage::one(Method::SET, &record),
        &[
            ("mad.attributeid", "0x0031"),
            ("linkrecord.serviceid", "0x1122334455667788"),
            ("linkrecord.servicegid", "::ffff:10.0.0.2"),
            ("linkrecord.servicep_key", "0xffff"),
            ("linkrecord.servicelease", "0xffffffff"),
            ("linkrecord.servicename", &format!("{name:0<128}")),
        ],
    );
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_a_multicast_member_record() {
    let record = MemberRecord {
        mlid: 0xc001,
        port: 4000,
        ..MemberRecord::new(cache(), host(2), JoinState::SendOnlyNonMember)
    };
    assert_tshark_reads(
        &SaMessage::one(Method::SET, &record),
        &[
            (
                "mcmemberrecord.mgid",
                &Ipv6Addr::from(cache().mgid()).to_string(),
            ),
            ("mcmemberrecord.portgid", "::ffff:10.0.0.2"),
            ("mcmemberrecord.q_key", "0x52445300"),
            ("mcmemberrecord.mlid", "0xc001"),
            ("mcmemberrecord.mtu", "0x03"),
            ("mcmemberrecord.p_key", "0xffff"),
            ("mcmemberrecord.scope", "0x05"),
            ("mcmemberrecord.joinstate", "0x04"),
        ],
    );
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_a_node_record() {
    let record = NodeRecord {
        lid: 0x0102,
        port_count: 2,
        node_guid: 0x11,
        port_guid: 0x22,
        port_number: 2,
        description: "db1".into(),
        gid: host(2),
        standing: STANDING,
        down_seconds: None,
    };
    assert_tshark_reads(
        &SaMessage::table(Method::GET_TABLE_RESPONSE, [record]),
        &[
            ("sa.lid", "0x0102"),
            ("nodeinfo.nodetype", "0x01"),
            ("nodeinfo.numports", "0x02"),
            ("nodeinfo.nodeguid", "0x0000000000000011"),
            ("nodeinfo.portguid", "0x0000000000000022"),
            ("nodeinfo.localportnum", "0x02"),
            ("nodedescription.nodestring", "db1"),
        ],
    );
}

#[test]
#[ignore = "needs tshark"]
fn tshark_reads_the_records_of_elections_and_notices() {
    let info = SmInfoRecord {
        lid: 7,
        guid: 0x11,
        standing: STANDING,
        standbys: vec![host(2)],
        others: Vec::new(),
    };
    assert_tshark_reads(
        &SaMessage::one(Method::GET_RESPONSE, &info),
        &[
            ("sminfo.guid", "0x0000000000000011"),
            ("sminfo.priority", "0x05"),
            ("sminfo.smstate", "0x03"),
        ],
    );
    let info = ClassPortInfo {
        redirect: Some(host(1)),
        standing: STANDING,
    };
    assert_tshark_reads(
        &SaMessage::one(Method::GET_RESPONSE, &info).with_status(Status::REDIRECT),
        &[
            ("mad.status", "0x0002"),
            ("classportinfo.redirectgid", "::ffff:10.0.0.1"),
        ],
    );
    assert_tshark_reads(
        &SaMessage::one(Method::SET, &InformInfo { subscribe: true }),
        &[
            ("informinfo.subscribe", "0x01"),
            ("informinfo.trapnumberdeviceid", "0xffff"),
        ],
    );
    let notice = NoticeRecord {
        trap: Trap::NodeDown(host(2)),
        issuer_lid: 7,
        issuer: host(1),
    };
    assert_tshark_reads(
        &SaMessage::one(Method::REPORT, &notice),
        &[
            ("notice.trapnumberdeviceid", "0x0041"),
            ("notice.issuerlid", "0x0007"),
            ("trap.gidaddr", "::ffff:10.0.0.2"),
        ],
    );
}
