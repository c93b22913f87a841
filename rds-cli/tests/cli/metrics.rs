use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;

use rds_proto::limits::programs::{MAX_HTTP_CONNECTIONS, MAX_HTTP_REQUEST_BYTES};
use system_tests::{Node, http_exchange, http_get, random_loopback, run, wait_until};

use crate::{assert_reaches, binaries, bind, node};

fn monitored(args: &[&str]) -> (Node, SocketAddr) {
    let addr = SocketAddr::new(random_loopback(), 9385);
    let served_at = addr.to_string();
    let args = [&["--metrics", &served_at], args].concat();
    (Node::on_loopback(&binaries(), addr.ip(), &args), addr)
}

fn status(addr: SocketAddr, path: &str) -> u16 {
    http_get(addr, path).unwrap().0
}

#[test]
fn metrics_follow_what_the_daemon_does() {
    let ((a, addr), b) = (monitored(&["--cluster", "blue"]), node());
    let peer = Node::on_loopback(&binaries(), random_loopback(), &["--cluster", "blue"]);
    assert_reaches(&a, &peer);
    let (sender, reader) = (bind(&a, 0), bind(&a, 7));
    reader.set_recv_buffer_size(4096).unwrap();
    for _ in 0..2 {
        sender.send_to(&[0; 4096], (a.addr(), 7)).unwrap();
    }
    sender.send_to(b"waits", (b.addr(), 7)).unwrap();
    let stray = std::net::UdpSocket::bind((a.addr(), 0)).unwrap();
    stray.send_to(b"noise", (a.addr(), 16385)).unwrap();

    let (version, uid) = (
        env!("CARGO_PKG_VERSION"),
        rustix::process::geteuid().as_raw(),
    );
    for line in [
        format!(
            r#"rds_node_info{{version="{version}",addr="{}",cluster="blue"}} 1"#,
            a.addr()
        ),
        format!(r#"rds_peer_up{{peer="{}"}} 1"#, peer.addr()),
        format!(r#"rds_peer_up{{peer="{}"}} 0"#, b.addr()),
        format!(r#"rds_peer_queued_bytes{{peer="{}"}} 9"#, b.addr()),
        format!(r#"rds_congested_port_unread_bytes{{port="7",uid="{uid}"}} 4"#),
        r#"rds_sockets{state="congested"} 1"#.into(),
        r#"rds_packets_dropped_total{carrier="udp",reason="malformed"} 1"#.into(),
        "rds_datagrams_accepted_total 4".into(),
        "# TYPE rds_datagrams_accepted_total counter".into(),
        "# TYPE rds_channels_open gauge".into(),
    ] {
        wait_until(&line, || {
            let (_, text) = http_get(addr, "/metrics").unwrap();
            text.lines().any(|it| it.starts_with(&line))
        });
    }
}

#[test]
fn a_node_is_healthy_at_once_and_ready_once_it_has_a_master() {
    let seed = random_loopback();
    let (_node, addr) = monitored(&["--join", &seed.to_string()]);
    assert_eq!(status(addr, "/healthz"), 200);
    let (code, why) = http_get(addr, "/readyz?verbose").unwrap();
    assert!(code == 503 && why.starts_with("no master: "), "{why}");
    let _seed = Node::on_loopback(&binaries(), seed, &[]);
    wait_until("it is ready", || status(addr, "/readyz") == 200);
}

#[test]
fn bad_requests_are_refused_and_silent_clients_hold_up_no_probe() {
    let (_node, addr) = monitored(&[]);
    let connect = |_| TcpStream::connect(addr).unwrap();
    let _silent = Vec::from_iter((0..2 * MAX_HTTP_CONNECTIONS).map(connect));
    let endless = format!("GET /{}", "x".repeat(2 * MAX_HTTP_REQUEST_BYTES));
    for (request, code) in [
        ("GET /healthz HTTP/1.1\r\nHost: a\r\n\r\n", 200),
        ("GET / HTTP/1.1\r\n\r\n", 404),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 1\r\n\r\nx", 405),
        ("\x16\x03\x01", 400),
        (&endless, 431),
    ] {
        assert_eq!(http_exchange(addr, request.as_bytes()).unwrap().0, code);
    }
    let head = http_exchange(addr, b"HEAD /metrics HTTP/1.1\r\n\r\n");
    assert_eq!(head, Some((200, String::new())));
}

#[test]
fn a_daemon_whose_metrics_port_is_taken_does_not_start() {
    let taken = TcpListener::bind((random_loopback(), 0)).unwrap();
    let (addr, directory) = (taken.local_addr().unwrap(), tempfile::tempdir().unwrap());
    let mut rdsd = Command::new(binaries().rdsd);
    rdsd.env("RDS_SOCKET", directory.path().join("rds.sock"));
    rdsd.args(["--addr", &addr.ip().to_string()]);
    run(rdsd.args(["--metrics", &addr.to_string()]))
        .exits(1)
        .says(&[&format!("cannot serve metrics at {addr}"), "in use"]);
}
