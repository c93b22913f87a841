//! What tshark, with our dissector, reads in `rds-cli capture`'s files and on the wire.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;

use rds_proto::codec::Field;
use rds_proto::linux::{Header, TCP_PORT};
use rds_sock::{MAX_DATAGRAM_BYTES, RdsSocket};
use system_tests::{
    Binaries, Capture, Family, KeyFile, Network, Node, PATIENCE, Process, Signal, noise, run,
};
use tempfile::NamedTempFile;

const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const BAD_CHECKSUM: &str = "0";
const GOOD_CHECKSUM: &str = "1";

/// Small ones share a run, runs span packets, and the last two are in fragments.
fn sizes() -> impl Iterator<Item = usize> + Clone {
    (0..300).map(|step| step * 7).chain([40_000, 100_000])
}

/// Each packet's values of some fields. The script must raise no error.
struct Table {
    fields: Vec<&'static str>,
    rows: Vec<Vec<String>>,
}

impl Table {
    #[track_caller]
    fn read(file: &Path, fields: &[&'static str]) -> Self {
        Self::read_with(&[], file, fields)
    }

    #[track_caller]
    fn read_with(options: &[&str], file: &Path, fields: &[&'static str]) -> Self {
        let fields = [fields, &["_ws.lua.error", "_ws.malformed"]].concat();
        let script = format!("lua_script:{REPOSITORY}/packaging/wireshark/rds.lua");
        let mut tshark = Command::new("tshark");
        tshark
            .args(["-n", "-X", &script, "-T", "fields", "-r"])
            .arg(file);
        tshark.args(options);
        for protocol in ["ip", "udp"] {
            tshark.args(["-o", &format!("{protocol}.check_checksum:true")]);
        }
        tshark.args(fields.iter().flat_map(|field| ["-e", field]));
        let text = run(&mut tshark).succeeds().text();
        let row = |line: &str| line.split('\t').map(String::from).collect();
        let rows = text.lines().map(row).collect();
        let table = Self { fields, rows };
        assert_eq!(table.values("_ws.lua.error"), set::<&str>([]));
        table
    }

    /// Those of all packets.
    fn values(&self, field: &str) -> BTreeSet<String> {
        let column = self.fields.iter().position(|&it| it == field).unwrap();
        let values = self.rows.iter().flat_map(|row| row[column].split(','));
        set(values.map(str::trim).filter(|value| !value.is_empty()))
    }
}

fn set<T: ToString>(values: impl IntoIterator<Item = T>) -> BTreeSet<String> {
    values.into_iter().map(|value| value.to_string()).collect()
}

struct Recorder(Process, NamedTempFile);

impl Recorder {
    fn start(node: &Node) -> Self {
        let file = NamedTempFile::new().unwrap();
        let mut capture = Process::spawn(node.cli(&["capture", "-w"]).arg(file.path()));
        capture.wait_for_stderr("capturing");
        Self(capture, file)
    }

    fn stop(mut self) -> NamedTempFile {
        self.0.stop(Signal::INT).succeeds().says(&[" 0 dropped"]);
        self.1
    }
}

fn bind(node: &Node, port: u16) -> RdsSocket {
    let socket = RdsSocket::bind_at(node.socket(), port).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

/// Sends from port 5000 to port 4000, and returns the sender's socket id as tshark writes it.
fn exchange(from: &Node, to: &Node) -> String {
    let (sender, receiver) = (bind(from, 5000), bind(to, 4000));
    for size in sizes() {
        sender.send_to(&noise(size), receiver.local_addr()).unwrap();
    }
    sender
        .send_to(b"the last words", receiver.local_addr())
        .unwrap();
    sender.flush_timeout(PATIENCE).unwrap();
    format!("0x{}", sender.id())
}

const SESSION_FIELDS: [&str; 9] = [
    "rdsd.srcport",
    "rdsd.dstport",
    "rdsd.socket",
    "rdsd.datagram.len",
    "rdsd.frame",
    "rdsd.unreadable",
    "_ws.col.Info",
    "ip.checksum.status",
    "udp.checksum.status",
];

#[track_caller]
fn assert_shows_the_exchange(file: &Path, socket: &str) -> Table {
    let table = Table::read_with(&["-2"], file, &SESSION_FIELDS);
    assert_eq!(table.values("rdsd.srcport"), set([5000]));
    assert_eq!(table.values("rdsd.dstport"), set([4000]));
    assert_eq!(table.values("rdsd.socket"), set([socket]));
    assert_eq!(table.values("rdsd.datagram.len"), set(sizes()));
    let frames = table.values("rdsd.frame");
    assert!(
        frames.is_superset(&set(["Hello", "Run", "More", "Ack", "Grant"])),
        "{frames:?}"
    );
    assert!(
        table
            .values("_ws.col.Info")
            .contains("5000 → 4000 Len=100000")
    );
    for fault in ["rdsd.unreadable", "_ws.malformed"] {
        assert_eq!(table.values(fault), set::<&str>([]));
    }
    table
}

fn edited(file: &Path, options: &[&str], packets: &[&str]) -> NamedTempFile {
    let copy = NamedTempFile::new().unwrap();
    let mut editcap = Command::new("editcap");
    run(editcap
        .args(options)
        .args([file, copy.path()])
        .args(packets))
    .succeeds();
    copy
}

fn joined(files: &[impl AsRef<Path>]) -> NamedTempFile {
    let whole = NamedTempFile::new().unwrap();
    let mut mergecap = Command::new("mergecap");
    mergecap.args(["-a", "-w"]).arg(whole.path());
    run(mergecap.args(files.iter().map(AsRef::as_ref))).succeeds();
    whole
}

/// Cuts their packets short, and changes bytes in them.
fn assert_damage_raises_no_error(files: &[impl AsRef<Path>]) {
    let whole = joined(files);
    let damage = [
        "-s 41",
        "-s 70",
        "-s 101",
        "-s 200",
        "-o 48 --seed 1 -E 0.02",
    ];
    let copies = damage.map(|it| edited(whole.path(), &Vec::from_iter(it.split(' ')), &[]));
    let damaged = joined(&copies);
    assert!(!Table::read(damaged.path(), &[]).rows.is_empty());
}

#[test]
#[ignore = "needs root"]
fn tshark_shows_each_datagram_and_its_ports_though_the_cluster_has_a_key() {
    let binaries = Binaries::release();
    let keys = KeyFile::generate(&binaries);
    let cases = [
        (Family::V4, "udp"),
        (Family::V6, "tcp"),
        (Family::V6, "roce"),
    ];
    let files = cases.map(|(family, transport)| {
        let mut network = Network::new(family);
        let hosts = [(); 2].map(|()| network.add_host());
        let [a, b] = [0, 1].map(|place| {
            let args = ["--peer", &format!("{}={transport}", hosts[1 - place].addr)];
            match transport {
                "roce" => Node::on_host_with(&binaries, &hosts[place], &args),
                _ => Node::on_host_keyed(&binaries, &hosts[place], &keys, &args),
            }
        });
        let recorders = [&a, &b].map(Recorder::start);
        let socket = exchange(&a, &b);
        let [sent, received] = recorders.map(Recorder::stop);
        assert_shows_the_exchange(sent.path(), &socket);
        let table = assert_shows_the_exchange(received.path(), &socket);
        for checksum in ["ip.checksum.status", "udp.checksum.status"] {
            assert!(table.values(checksum).is_subset(&set([GOOD_CHECKSUM])));
        }
        received
    });
    assert_damage_raises_no_error(&files);
}

#[test]
#[ignore = "needs root"]
fn tshark_reads_sessions_on_the_wire_also_out_of_order_and_from_the_middle_of_a_run() {
    let mut network = Network::new(Family::V4).without_offloads();
    let [a, b] = network.start_nodes();
    let mut capture = Capture::start(b.host());
    let socket = exchange(&a, &b);
    capture.stop_after(r#"frame contains "words" || frame contains "the last""#);
    assert_shows_the_exchange(capture.file(), &socket);

    let parts = ["1-49", "61-80", "50-60", "81-9999"];
    let reordered = joined(&parts.map(|part| edited(capture.file(), &["-r"], &[part])));
    assert_shows_the_exchange(reordered.path(), &socket);

    let late = edited(capture.file(), &[], &["1-100"]);
    let table = Table::read(late.path(), &SESSION_FIELDS);
    assert_eq!(table.values("rdsd.dstport"), set([4000]));
    let lengths = table.values("rdsd.datagram.len");
    assert!(
        lengths.is_subset(&set(sizes())) && lengths.contains("40000"),
        "{lengths:?}"
    );
}

#[test]
#[ignore = "needs root"]
fn tshark_reads_linuxs_header_over_tcp_and_over_infiniband() {
    const SIZES: [usize; 4] = [5, 0, 200_000, 7];
    let fields = [
        "rdsd_linux.srcport",
        "rdsd_linux.dstport",
        "rdsd_linux.len",
        "rdsd_linux.congested",
        "tcp.checksum.status",
    ];
    let mut network = Network::new(Family::V4).without_offloads();
    let [kernel, host] = [(); 2].map(|()| network.add_host());
    let rule = format!("{}=linux-tcp", kernel.addr);
    let node = Node::on_host_with(&Binaries::release(), &host, &["--peer", &rule]);
    let (mut wire, recorder) = (Capture::of(&host, "tcp"), Recorder::start(&node));

    let receiver = bind(&node, 4000);
    let mut stream = kernel.within(|| TcpStream::connect((host.addr, TCP_PORT)).unwrap());
    let mut map = [0; 8192];
    map[4242 / 8] = 1 << (4242 % 8);
    let mut bytes = [&Header::of_map().to_bytes::<48>()[..], &map].concat();
    for (sequence, size) in (1..).zip(SIZES) {
        bytes.extend(Header::of_message(sequence, 5000, 4000, size as u32).to_bytes::<48>());
        bytes.extend(if size == 7 {
            b"goodbye".to_vec()
        } else {
            noise(size)
        });
    }
    stream.write_all(&bytes).unwrap();
    for size in SIZES {
        assert_eq!(
            receiver.recv(&mut vec![0; MAX_DATAGRAM_BYTES]).unwrap(),
            size
        );
    }
    wire.stop_after(r#"frame contains "goodbye""#);
    let recorded = recorder.stop();
    for (file, option) in [
        // Or an ACK that overtakes data has tshark leave that out, as sent before.
        (wire.file(), "tcp.analyze_sequence_numbers:false"),
        (recorded.path(), "tcp.check_checksum:true"),
    ] {
        let table = Table::read_with(&["-o", option], file, &fields);
        assert!(!table.values("tcp.checksum.status").contains(BAD_CHECKSUM));
        assert_eq!(table.values("rdsd_linux.srcport"), set([0, 1, 5000]));
        assert_eq!(table.values("rdsd_linux.dstport"), set([0, 1, 4000]));
        assert_eq!(
            table.values("rdsd_linux.len"),
            set([0, 5, 7, 8192, 200_000])
        );
        assert_eq!(table.values("rdsd_linux.congested"), set([4242]));
    }

    let of_kernels = PathBuf::from(REPOSITORY).join("rds-proto/tests/captures/rds-ib.pcap");
    let table = Table::read(&of_kernels, &fields);
    assert!(
        table
            .values("rdsd_linux.dstport")
            .is_superset(&set([4000, 5003]))
    );
    assert!(table.values("rdsd_linux.len").contains("6000"));
    assert_damage_raises_no_error(&[wire.file(), recorded.path(), &of_kernels]);
}
