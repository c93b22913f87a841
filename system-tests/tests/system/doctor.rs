//! The causes that `doctor` knows, of those that it takes root to make. It runs outside its daemon's
//! network namespace throughout. Most cases only wait, so they share one test.

use std::fs::{self, Permissions};
use std::net::UdpSocket;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::process::Command;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{Socket, Type};
use system_tests::{
    Binaries, Diagnosis, Family, Filter, Host, KeyFile, Network, Node, Sizes, Stream, Tmpfs,
    concurrently, random_loopback, run, wait_until,
};

const NOBODY: u32 = 65_534;
const TCP: [&str; 2] = ["--peer", "0.0.0.0/0=tcp"];

#[test]
#[ignore = "needs root"]
fn doctor_names_each_fault_of_the_network_and_the_host() {
    concurrently(&[
        &port_that_drops,
        &|| port_that_rejects(Family::V4),
        &|| port_that_rejects(Family::V6),
        &tcp_port_that_drops,
        &closed_port_while_a_session_uses_up_its_icmp,
        &host_that_is_not_there,
        &name_server_that_is_silent,
        &|| black_hole(Family::V4),
        &|| black_hole(Family::V6),
        &black_hole_under_tcp,
        &loss_is_no_fault,
        &small_buffers,
        &full_store,
        &other_users,
    ]);
}

fn pair(family: Family, args: &[&str]) -> ([Node; 2], Network) {
    let (binaries, mut network) = (Binaries::release(), Network::new(family));
    let nodes = [(); 2].map(|()| Node::on_host_with(&binaries, &network.add_host(), args));
    (nodes, network)
}

/// Runs a finding's command on `host`.
fn apply(finding: &serde_json::Value, host: &Host) {
    let command = finding["command"].as_str().unwrap();
    run(host
        .command("sh")
        .args(["-ec", command.trim_start_matches("sudo ")]))
    .succeeds();
}

fn port_that_drops() {
    let ([a, b], _network) = pair(Family::V4, &[]);
    let firewall = "table inet filter { chain input { type filter hook input priority 0; \
                    udp dport 16385 drop; }; }";
    run(b.host().command("nft").arg(firewall)).succeeds();
    let sender = a.bind();
    sender.send_to(b"", (b.addr(), 0)).unwrap();
    let diagnosis = Diagnosis::of_way(&a, b.addr());
    apply(
        diagnosis.is_fault("port_filtered", "nothing comes back"),
        b.host(),
    );
    Diagnosis::of_way(&a, b.addr()).is_clean();
}

fn port_that_rejects(family: Family) {
    let ([a, b], _network) = pair(family, &[]);
    let filter = Filter::prohibit(b.host());
    Diagnosis::of_way(&a, b.addr()).is_fault("port_filtered", "a firewall rejects");
    drop(filter);
    let _filter = Filter::forbid_output(a.host(), "drop");
    Diagnosis::of_way(&a, b.addr()).is_fault("port_filtered", "this host's firewall");
}

fn tcp_port_that_drops() {
    let ([a, b], _network) = pair(Family::V4, &TCP);
    let _filter = Filter::lose_tcp(b.host(), "input", "");
    Diagnosis::of_way(&a, b.addr()).is_fault("port_filtered", "TCP port 16385");
}

fn closed_port_while_a_session_uses_up_its_icmp() {
    let mut network = Network::new(Family::V4);
    let ([a], empty) = (network.start_nodes(), network.add_host());
    let sender = a.bind();
    sender.send_to(b"hello", (empty.addr, 4000)).unwrap();
    wait_until("its calls are past ICMP's burst", || {
        a.counter("packets_sent") > 12
    });
    Diagnosis::of_way(&a, empty.addr).is_fault("nothing_listening", "UDP port 16385");
}

fn host_that_is_not_there() {
    let mut network = Network::new(Family::V4);
    let ([a], gone, beyond) = (
        network.start_nodes(),
        network.add_host(),
        network.add_host(),
    );
    gone.ip(&format!("link set {} down", Host::INTERFACE));
    Diagnosis::of_way(&a, gone.addr).is_fault("host_unreachable", "is down");
    a.host().ip(&format!("route flush dev {}", Host::INTERFACE));
    Diagnosis::of_way(&a, beyond.addr).is_fault("no_route", "has no route");
}

fn name_server_that_is_silent() {
    let mut network = Network::new(Family::V4);
    let [a] = network.start_nodes();
    let settings = tempfile::NamedTempFile::new().unwrap();
    fs::write(&settings, "nameserver 127.0.0.1\noptions timeout:30\n").unwrap();
    let diagnose = || {
        let mut cli = a.host().command("unshare");
        let script = r#"mount --bind "$0" /etc/resolv.conf; exec "$@""#;
        cli.args(["--mount", "sh", "-ec", script])
            .arg(settings.path());
        cli.arg(Binaries::release().cli)
            .arg("--socket")
            .arg(a.socket());
        Diagnosis::by(cli, Some("db1.invalid"))
    };
    diagnose().is_fault("unknown_host", "db1.invalid");
    let _server = a.host().within(|| UdpSocket::bind("127.0.0.1:53").unwrap());
    diagnose().is_fault("unknown_host", "has not answered");
}

fn black_hole(family: Family) {
    let (binaries, mut network) = (Binaries::release(), Network::new(family).without_offloads());
    let keys = KeyFile::generate(&binaries);
    let [a, b] = [(); 2].map(|()| Node::on_host_keyed(&binaries, &network.add_host(), &keys, &[]));
    let _filter = Filter::lose(b.host(), "meta length > 1402");
    Diagnosis::of_way(&b, a.addr()).is_fault("mtu_black_hole", "on the way from");
    let diagnosis = Diagnosis::of_way(&a, b.addr());
    let finding = diagnosis.is_fault("mtu_black_hole", "over 1400 bytes vanish on the way to");

    let (sender, reader) = (a.bind(), b.bind());
    sender.send_to(&[0; 10_000], reader.local_addr()).unwrap();
    sender.flush().unwrap();
    Diagnosis::of(&a).is_fault("mtu_black_hole", "over 1400 bytes");

    apply(finding, a.host());
    assert_eq!(
        Diagnosis::of_way(&a, b.addr()).is_clean().check("mtu")["mtu"],
        1400
    );
}

fn black_hole_under_tcp() {
    let ([a, b], _network) = pair(Family::V4, &TCP);
    let _filter = Filter::lose_tcp(b.host(), "input", "meta length > 1400");
    Diagnosis::of_way(&a, b.addr()).is_fault("mtu_black_hole", "tcp cannot get round");
}

fn loss_is_no_fault() {
    let mut network = Network::new(Family::V4).without_offloads();
    let [a, b] = network.start_nodes();
    let filters = [&a, &b].map(|node| Filter::lose_share(node.host(), 10));
    for _ in 0..15 {
        assert_eq!(
            Diagnosis::of_way(&a, b.addr()).is_clean().check("mtu")["mtu"],
            1500
        );
    }
    assert!(filters.iter().any(|filter| filter.packets_hit() > 0));
}

/// The limits are the whole machine's, so the daemon's socket is cut down as they would have cut it.
fn small_buffers() {
    let a = Node::on_loopback(&Binaries::release(), random_loopback(), &[]);
    assert_eq!(Diagnosis::of(&a).check("buffers")["severity"], "ok");
    let pid = Pid::from_raw(a.daemon.pid().cast_signed()).unwrap();
    let daemon = pidfd_open(pid, PidfdFlags::empty()).unwrap();
    let descriptors = (0..64).flat_map(|fd| pidfd_getfd(&daemon, fd, PidfdGetfdFlags::empty()));
    let is_its_port = |socket: &Socket| {
        let addr = socket.local_addr().ok().and_then(|addr| addr.as_socket());
        addr == Some(a.status().addr) && socket.r#type().unwrap() == Type::DGRAM
    };
    let socket = descriptors.map(Socket::from).find(is_its_port).unwrap();
    socket.set_recv_buffer_size(212_992).unwrap();

    let diagnosis = Diagnosis::of(&a);
    let finding = diagnosis.is_clean().check("buffers");
    assert_eq!(
        [&finding["severity"], &finding["cause"]],
        ["advice", "small_buffers"]
    );
    assert_eq!(
        finding["command"],
        "sudo sysctl -w net.core.rmem_max=4194304"
    );
}

fn full_store() {
    let (binaries, tmpfs) = (Binaries::release(), Tmpfs::mount(8 << 20));
    let mut network = Network::new(Family::V4);
    let (a, [b]) = (
        Node::with_state_in(&binaries, &network.add_host(), tmpfs.path()),
        network.start_nodes(),
    );
    let stream = Stream::unread(&a, &b, Sizes::Exactly(1 << 20), 16 << 20);
    wait_until("the reader's port is full, and then the store", || {
        b.status().sockets[0].congested && a.state_bytes() > 6 << 20
    });
    let diagnosis = Diagnosis::of(&a);
    let finding = diagnosis.check("store");
    assert_eq!(
        [&finding["severity"], &finding["cause"]],
        ["fault", "store_full"]
    );
    stream.sink.resume();
    stream.finish();
    Diagnosis::of(&a).is_clean();
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn other_users() {
    // A copy, since `nobody` may have no way into the checkout.
    let (binaries, home) = (Binaries::release(), tempfile::tempdir().unwrap());
    let (cli, config) = (home.path().join("rds-cli"), home.path().join("rds.toml"));
    run(Command::new("install").arg(&binaries.cli).arg(&cli)).succeeds();
    set_mode(home.path(), 0o755);
    fs::write(&config, "").unwrap();
    set_mode(&config, 0o600);
    let ([mut a, b], _network) = pair(Family::V4, &["--config", config.to_str().unwrap()]);
    let as_nobody = |socket: &Path, host: Option<&str>| {
        let mut command = Command::new("setpriv");
        command.args(["--reuid=65534", "--regid=65534", "--clear-groups"]);
        command.arg(&cli).arg("--socket").arg(socket);
        command.env("XDG_RUNTIME_DIR", home.path());
        Diagnosis::by(command, host)
    };
    let (socket, peer) = (a.socket(), b.addr().to_string());

    set_mode(socket.parent().unwrap(), 0o700);
    let diagnosis = as_nobody(&socket, None);
    apply(
        diagnosis.is_fault("no_permission", "may not enter"),
        a.host(),
    );
    set_mode(&socket, 0o600);
    as_nobody(&socket, None).is_fault("no_permission", "has mode 0600");
    set_mode(&socket, 0o666);

    // Root's congested port is none of this user's business.
    let reader = a.bind();
    let _sender = a.overfill(reader.local_addr());
    wait_until("it is congested", || {
        a.status().sockets.iter().any(|it| it.congested)
    });
    let diagnosis = as_nobody(&socket, Some(&peer));
    assert_eq!(diagnosis.is_clean().check("mtu")["mtu"], 1500);
    assert!(
        diagnosis.check("ports")["message"]
            .to_string()
            .contains("2 sockets of others")
    );

    fs::write(&config, "[access]\nattach = []").unwrap();
    a.reload();
    as_nobody(&socket, Some(&peer)).is_fault("no_permission", "may not use this daemon");

    let open_to_all = home.path().join("rds");
    fs::create_dir(&open_to_all).unwrap();
    set_mode(&open_to_all, 0o777);
    chown(home.path(), Some(NOBODY), None).unwrap();
    as_nobody(&open_to_all.join("rds.sock"), None).is_fault("untrusted_socket", "can be written");
}
