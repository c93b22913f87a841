//! Quotas, given to the user that runs the tests: it has none by default, as the daemon's own.

use std::io::Write;
use std::thread;

use rds_daemon::{Daemon, Quota};
use rds_proto::cluster::Query;
use rds_proto::local::{Denial, Reply, Request, UserInfo};
use rds_sock::{Error, MAX_DATAGRAM_BYTES};

use crate::assert_fails;
use crate::support::plain::{BIND, LIMIT, PlainClient};
use crate::support::*;

const MIB: u64 = 1 << 20;

fn uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

fn give_quota(host: &mut Host, sockets: Option<u32>, memory: Option<u64>) {
    let mut quota = Quota::default();
    (quota.sockets, quota.memory) = (sockets, memory);
    host.config.quotas.users.insert(uid(), quota);
}

fn host_with(sockets: Option<u32>, memory: Option<u64>) -> Host {
    let mut host = Host::down();
    give_quota(&mut host, sockets, memory);
    host.start();
    host
}

fn account(host: &Host) -> UserInfo {
    host.info().users.remove(0)
}

#[test]
fn every_kind_of_connection_and_socket_counts_against_the_quota() {
    let (host, dead) = (host_with(Some(4), None), Host::down());
    let refusal = format!("user {} has its quota of 4 sockets", uid());
    let (bound, _silent) = (host.bind(0), RawClient::connect(&host));
    let plain = PlainClient::bind(&host, 7);
    let lingering = host.bind(0);
    send(&lingering, b"late", dead.at(7));
    lingering.close().unwrap();

    assert_fails!(host.try_bind(0), Error::Exhausted(why) if why == refusal);
    let newcomer = PlainClient::connect(&host);
    newcomer.write(&plain::frame(0, BIND, &[0, 0]));
    let (code, _, text) = newcomer.last_words();
    assert!(code == LIMIT && text.contains(&refusal), "{code}: {text}");
    assert_eq!(host.counter("quota_refusals"), 2);
    assert!(host.log().contains(&refusal));
    assert_reaches(&bound, &bound);

    drop(plain);
    assert_reaches(&eventually(|| host.try_bind(0).ok()), &bound);
}

#[test]
fn connections_that_say_nothing_are_turned_away_soon_past_the_quota() {
    let host = host_with(Some(4), None);
    let mut silent = Vec::from_iter((0..9).map(|_| RawClient::connect(&host)));
    let reply = silent[8].read_reply();
    assert!(matches!(reply, Reply::Denied(Denial::Exhausted(why)) if why.contains("quota of 4")));
    assert!(matches!(
        silent[7].ask(&Request::Info, None),
        Reply::Info(_)
    ));
}

#[test]
fn recovered_sockets_count_and_come_back_even_under_a_lower_quota() {
    let mut host = Host::up();
    let sockets = Vec::from_iter((0..12).map(|_| host.bind(0)));
    give_quota(&mut host, Some(2), None);
    host.restart();
    assert_fails!(host.try_bind(0), Error::Exhausted(why) if why.contains("quota of 2"));
    for socket in &sockets {
        assert_reaches(socket, socket);
    }
    // The connection that asks is one more.
    wait_until(|| account(&host).sockets == 13);
}

#[test]
fn a_reload_that_raises_the_quota_lets_a_waiting_sender_go_on() {
    let (mut host, dead) = (host_with(None, Some(MIB)), Host::down());
    let (socket, data) = (host.bind(0), payload(1, 512 << 10));
    for _ in 0..4 {
        send(&socket, &data, dead.at(7));
    }
    wait_until(|| account(&host).waiting);
    assert!(host.counter("datagrams_accepted") < 4);
    give_quota(&mut host, None, Some(64 * MIB));
    host.reload();
    host.await_counter("datagrams_accepted", 4);
}

#[test]
fn plain_clients_short_of_memory_hold_little_and_still_pass_the_largest_datagrams() {
    let host = host_with(None, Some(4 * MIB));
    let clients = Vec::from_iter((10..18).map(|port| (port, PlainClient::bind(&host, port))));
    let data = payload(1, MAX_DATAGRAM_BYTES);
    let mut most_bytes = 0;
    thread::scope(|scope| {
        let echo = |(port, client): &(u16, PlainClient)| {
            client.send(host.at(*port), &data);
            assert!(client.recv() == data);
        };
        let threads = Vec::from_iter(clients.iter().map(|it| scope.spawn(move || echo(it))));
        wait_until(|| {
            // It is refused while the user's replies are at their quota.
            let mut asker = rds_sock::DaemonClient::connect(Some(host.socket_path())).unwrap();
            if let Ok(info) = asker.info() {
                most_bytes = info.users[0].memory_bytes.max(most_bytes);
            }
            threads.iter().all(|thread| thread.is_finished())
        });
    });
    assert!(most_bytes < 10 * MIB, "{most_bytes}");
}

#[test]
fn a_user_gets_half_of_the_names_and_of_the_groups_that_are_sent_to() {
    let host = host_with(None, Some(512 * MIB));
    let socket = host.bind(0);
    let name = |number| format!("name-{number}");
    for number in 0..512 {
        socket.register_service(name(number).as_str()).unwrap();
        socket.join_group(name(number).as_str()).unwrap();
        send(&socket, b"", format!("group/{}", name(number)).as_str());
    }
    assert_fails!(socket.register_service("extra"), Error::TooManyNames);
    socket.join_group("extra").unwrap();
    assert_fails!(socket.send_to(b"", "group/extra"), Error::TooManyNames);
    assert_eq!(host.counter("quota_refusals"), 2);

    socket.unregister_service("name-0").unwrap();
    socket.register_service("extra").unwrap();
}

/// One whose questions for the master stay open, since it has none.
fn masterless_host(dead: &Host) -> Host {
    let mut host = Host::down();
    host.config.join = vec![dead.ip().to_string()];
    give_quota(&mut host, None, Some(512 * MIB));
    host.start();
    host
}

#[test]
fn a_user_gets_only_its_share_of_the_services_that_are_being_looked_for() {
    let dead = Host::down();
    for place in [String::new(), format!("@{}", dead.ip())] {
        let host = masterless_host(&dead);
        let sockets = Vec::from_iter((0..32).map(|_| host.bind(0)));
        let mut names = (0..).map(|number| format!("service/name-{number}{place}"));
        // A table that is merely full refuses too, but that is not counted here.
        wait_until(|| {
            for socket in sockets.iter().cycle().take(256) {
                socket.set_nonblocking(true).unwrap();
                assert!(socket.send_to(b"", names.next().unwrap().as_str()).is_err());
            }
            host.counter("quota_refusals") > 0
        });
    }
}

#[test]
fn a_user_gets_only_its_share_of_the_queries_that_await_the_master() {
    let host = masterless_host(&Host::down());
    let mut askers = Vec::new();
    wait_until(|| {
        for _ in 0..32 {
            let asker = RawClient::connect(&host);
            send_frame(&asker.stream, &frame(&Request::Query(Query::Nodes)), None);
            askers.push(asker);
        }
        host.counter("quota_refusals") > 0
    });
}

#[test]
fn watches_past_the_quota_wait_but_do_not_hold_up_a_close() {
    let (host, dead) = (host_with(None, Some(MIB)), Host::down());
    let socket = host.bind(0);
    for port in 2..1000 {
        socket.watch_socket(dead.at(port), socket.id()).unwrap();
    }
    wait_until(|| account(&host).waiting);
    assert!(account(&host).memory_bytes < MIB);
    promptly(|| socket.close()).unwrap();
}

#[test]
fn a_flood_of_bad_clients_leaves_a_few_log_lines_and_the_count_of_the_rest() {
    let host = Host::up();
    for _ in 0..200 {
        let mut client = RawClient::connect(&host);
        client.stream.write_all(&[1, 9, 9, 9, 9, 9, 9, 9]).unwrap();
        client.last_words();
    }
    let logged = host.log().matches("dropping a client").count() as u64;
    assert!(logged < 100, "{logged}");
    assert_eq!(host.counter("log_lines_suppressed"), 200 - logged);
    let told = |line: &str| {
        line.rsplit_once('=')?
            .1
            .rsplit('m')
            .next()?
            .parse::<u64>()
            .ok()
    };
    wait_until(|| {
        let log = host.log();
        let lines = log.lines().filter(|line| line.contains("left out"));
        lines.filter_map(told).sum::<u64>() == 200 - logged
    });
}

#[test]
fn a_memory_quota_without_its_unit_is_refused_at_the_start() {
    let mut host = Host::down();
    give_quota(&mut host, None, Some(256));
    let error = Daemon::start(&host.config).unwrap_err().to_string();
    assert!(
        error.contains("256 bytes") && error.contains("1 MiB"),
        "{error}"
    );
}
