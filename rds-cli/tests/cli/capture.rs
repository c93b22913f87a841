//! `rds-cli capture`. What Wireshark makes of its files is tested in the system suite.

use std::fs::{self, Permissions};
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use pcap_file::pcapng::blocks::enhanced_packet::EnhancedPacketBlock;
use pcap_file::pcapng::blocks::interface_statistics::InterfaceStatisticsOption;
use pcap_file::pcapng::{Block, PcapNgParser};
use rds_proto::limits::daemon::{CAPTURE_BACKLOG_BYTES, MAX_CAPTURES};
use rds_proto::roce::{MAD_PACKET_BYTES, Packet};
use rustix::pty::{self, OpenptFlags};
use system_tests::{Finished, KeyFile, Node, PATIENCE, Process, Signal, random_loopback, run};

use crate::{assert_reaches, binaries, bind, deliver, name_of, node, private_file, receive};

const IP_AND_UDP_BYTES: usize = 28;

/// A file of whole blocks, of which the last is statistics that agree with the rest.
struct Recording {
    packets: Vec<EnhancedPacketBlock<'static>>,
    dropped: u64,
}

impl Recording {
    #[track_caller]
    fn parse(file: &[u8]) -> Self {
        let (mut rest, mut parser) = PcapNgParser::new(file).unwrap();
        let mut packets = Vec::new();
        let statistics = loop {
            let block;
            (rest, block) = parser.next_block(rest).unwrap();
            match block {
                Block::EnhancedPacket(packet) => packets.push(packet.into_owned()),
                Block::InterfaceStatistics(statistics) => break statistics.options,
                _ => {}
            }
        };
        assert!(rest.is_empty());
        let written = InterfaceStatisticsOption::IsbUsrDeliv(packets.len() as u64);
        assert!(statistics.contains(&written), "{statistics:?}");
        let dropped = statistics.iter().find_map(|option| match option {
            InterfaceStatisticsOption::IsbIfDrop(dropped) => Some(*dropped),
            _ => None,
        });
        let dropped = dropped.unwrap();
        Self { packets, dropped }
    }

    /// Of `capture --json -w -`, whose summary must agree too.
    #[track_caller]
    fn of(capture: Finished) -> Self {
        let recording = Self::parse(&capture.stdout);
        let (packets, dropped) = (recording.packets.len(), recording.dropped);
        capture.says(&[&format!(r#"{{"packets":{packets},"dropped":{dropped}}}"#)]);
        recording
    }

    /// The source of each packet that has `text`.
    fn sources_of(&self, text: &[u8]) -> Vec<IpAddr> {
        let packets = self.packets.iter().map(|packet| &packet.data);
        let having = packets.filter(|data| data.windows(text.len()).any(|part| part == text));
        having.map(|data| address_at(data, 12)).collect()
    }
}

fn address_at(packet: &[u8], offset: usize) -> IpAddr {
    IpAddr::from(*packet[offset..].first_chunk::<4>().unwrap())
}

fn start(command: &mut Command) -> Process {
    let mut capture = Process::spawn(command);
    capture.wait_for_stderr("capturing");
    capture
}

fn capture(node: &Node, args: &[&str]) -> Process {
    start(node.cli(&["capture", "--json", "-w", "-"]).args(args))
}

fn carry(from: &Node, to: &Node, datagram: &[u8], times: usize) {
    let (sender, receiver) = (bind(from, 0), bind(to, 0));
    for _ in 0..times {
        sender.send_to(datagram, receiver.local_addr()).unwrap();
        assert!(receive(&receiver).0 == datagram);
    }
    sender.flush_timeout(PATIENCE).unwrap();
}

fn keyed(keys: &KeyFile, args: &[&str]) -> Node {
    let args = [&keys.args(), args].concat();
    Node::on_loopback(&binaries(), random_loopback(), &args)
}

#[test]
fn both_directions_are_in_the_clear_on_every_transport_that_has_the_key() {
    let keys = KeyFile::generate(&binaries());
    for rule in ["127.0.0.0/8=udp", "127.0.0.0/8=tcp"] {
        let [a, b] = [(); 2].map(|()| keyed(&keys, &["--peer", rule]));
        let mut capture = capture(&a, &[]);
        carry(&a, &b, b"a question", 1);
        carry(&b, &a, b"an answer", 1);
        let recording = Recording::of(capture.stop(Signal::TERM).succeeds());
        assert_eq!(recording.sources_of(b"a question")[0], a.addr(), "{rule}");
        assert_eq!(recording.sources_of(b"an answer")[0], b.addr(), "{rule}");
        assert_eq!(recording.dropped, 0);
    }
}

#[test]
fn a_keyed_packet_is_recorded_without_its_tag_or_envelope_and_a_strangers_without_its_body() {
    let keys = [(); 2].map(|()| KeyFile::generate(&binaries()));
    let [a, b, stranger] = [0, 0, 1].map(|key| keyed(&keys[key], &[]));
    let mut of_b = capture(&a, &["--peer", &b.addr().to_string()]);
    let mut of_stranger = capture(&a, &["--peer", &stranger.addr().to_string(), "-c", "1"]);
    let _ping = Process::spawn(&mut stranger.cli(&["ping", &a.addr().to_string()]));
    let unopened = Recording::of(of_stranger.finish().succeeds()).packets;
    let (label, body) = unopened[0].data[IP_AND_UDP_BYTES..].split_at(48);
    assert_eq!((label[20], body), (0x90, &[0; 424 - 48][..]));

    carry(&a, &b, &[7; 100_000], 1);
    let mut mads = 0;
    for packet in Recording::of(of_b.stop(Signal::INT).succeeds()).packets {
        let ends = [12, 16].map(|offset| address_at(&packet.data, offset));
        assert!(ends == [a.addr(), b.addr()] || ends == [b.addr(), a.addr()]);
        let payload = &packet.data[IP_AND_UDP_BYTES..];
        if let Packet::Mad(_) = Packet::parse(payload).unwrap() {
            assert_eq!(payload.len(), MAD_PACKET_BYTES);
            mads += 1;
        } else {
            assert!(payload.ends_with(&[0; 4]));
        }
    }
    // Two channels, each with a REQ, a challenge, the REQ again, a REP and an RTU.
    assert!(mads >= 10, "{mads}");
}

#[test]
fn it_has_as_many_packets_as_the_daemon_counts() {
    let [mut a, b] = [node(), node()];
    let mut capture = capture(&a, &["--snaplen", "100"]);
    carry(&a, &b, &[7; 300_000], 2);
    let counted = || a.counter("packets_sent") + a.counter("packets_received");
    let before = counted();
    let finished = capture.stop(Signal::INT).succeeds();
    let packets = Recording::of(finished).packets;
    assert!((before..=counted()).contains(&(packets.len() as u64)));
    assert!(packets.iter().any(|packet| packet.original_len > 1000));
    for packet in packets {
        assert_eq!(packet.data.len(), packet.original_len.min(100) as usize);
    }
    a.daemon.wait_for_stderr("capture ended");
}

#[test]
fn a_stopped_client_holds_nothing_up_and_is_told_what_it_missed() {
    let [a, b] = [node(), node()];
    let mut capture = capture(&a, &[]);
    capture.signal(Signal::STOP);
    carry(&a, &b, &[7; 1 << 20], 2 * (CAPTURE_BACKLOG_BYTES >> 20));
    capture.signal(Signal::CONT);
    let finished = capture.stop(Signal::INT).succeeds();
    let megabytes = finished.stdout.len() >> 20;
    assert!((7..=9).contains(&megabytes), "{megabytes}");
    assert!(Recording::of(finished.says(&["did not keep up"])).dropped > 0);
}

#[test]
fn captures_past_the_limit_are_refused_and_leave_their_file_alone() {
    let a = node();
    let mut captures = [(); MAX_CAPTURES].map(|()| capture(&a, &[]));
    let file = private_file("earlier");
    let one_more = ["capture", "-w", name_of(&file), "--timeout", "1ms"];
    run(&mut a.cli(&one_more))
        .exits(1)
        .says(&["limit of 4 captures", &captures[0].pid().to_string()]);
    assert_eq!(fs::read(&file).unwrap(), b"earlier");

    captures[0].kill();
    system_tests::wait_until("its place is free", || {
        run(&mut a.cli(&one_more)).status.success()
    });
}

#[test]
fn the_file_is_private_and_an_empty_one_is_explained() {
    let a = node();
    let directory = tempfile::tempdir().unwrap();
    let (new, old) = (directory.path().join("new"), private_file([1; 10_000]));
    fs::set_permissions(&old, Permissions::from_mode(0o644)).unwrap();
    let _receiver = bind(&a, 4000);
    for path in [&new, old.path()] {
        let mut capture = start(&mut a.cli(&["capture", "-w", name_of(&path)]));
        deliver(&a, &[b"stays at home"]);
        (capture.stop(Signal::INT).succeeds()).says(&["0 packets written, 0 dropped", "one host"]);
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(
            Recording::parse(&fs::read(path).unwrap())
                .packets
                .is_empty()
        );
    }
    let mut short = capture(&a, &["--count", "2", "--timeout", "10ms"]);
    Recording::of(short.finish().exits(1).says(&["0 of 2 packets"]));
}

#[test]
fn a_file_that_cannot_grow_ends_whole() {
    let [a, b] = [node(), node()];
    let file = private_file("");
    let cli = a.cli(&["capture", "-w", name_of(&file)]);
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -f 100; exec "$@""#, "sh"]);
    let mut capture = start(limited.arg(cli.get_program()).args(cli.get_args()));
    carry(&a, &b, &[7; 200_000], 1);
    let finished = capture.finish().exits(1);
    let recording = Recording::parse(&fs::read(&file).unwrap());
    let summary = format!("{} packets written", recording.packets.len());
    finished.says(&["cannot write to", &summary]);
    assert!(recording.dropped > 0);
}

#[test]
fn it_ends_whole_when_the_daemon_does() {
    for (signal, cause) in [(Signal::TERM, "stopped"), (Signal::KILL, "hung up")] {
        let [mut a, b] = [node(), node()];
        let mut capture = capture(&a, &[]);
        assert_reaches(&a, &b);
        capture.wait_for_stdout("hello");
        a.daemon.stop(signal);
        Recording::of(capture.finish().exits(1).says(&["cut short", cause]));
    }
}

#[test]
fn it_refuses_a_terminal_and_ends_quietly_when_its_reader_leaves() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let screen = pty::openpt(flags).unwrap();
    pty::unlockpt(&screen).unwrap();
    let a = node();
    for name in ["-", "/dev/stdout"] {
        let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
        let mut capture = Process::spawn_into(&mut a.cli(&["capture", "-w", name]), terminal);
        capture
            .finish()
            .exits(2)
            .says(&["not written to a terminal"]);
    }

    let (reader, writer) = std::io::pipe().unwrap();
    let mut capture = Process::spawn_into(&mut a.cli(&["capture", "-w", "-"]), writer);
    capture.wait_for_stderr("capturing");
    drop(reader);
    capture.finish().succeeds();
}
