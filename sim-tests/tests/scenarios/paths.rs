//! With two networks, either may go silent.

use rds_proto::cluster::{Listing, Query};
use rds_proto::datagram::Refusal;
use sim_tests::Way;

use super::*;

/// Sends a datagram every millisecond, and returns the longest time that none arrived.
fn stream(cluster: &mut Cluster, [sender, receiver]: [ClientId; 2], millis: u64) -> Duration {
    let (mut longest, mut last) = (Duration::ZERO, cluster.now());
    for _ in 0..millis {
        let before = cluster[receiver].seen.len();
        cluster.send(sender, cluster[receiver].addr, 2 * KIB);
        cluster.run_for(ms(1));
        longest = longest.max(cluster.now() - last);
        if cluster[receiver].seen.len() > before {
            last = cluster.now();
        }
    }
    longest
}

/// Whether the session from `A` to `B` uses the primary path, and whether the other is loaded.
fn path_state(cluster: &mut Cluster) -> (bool, bool) {
    let Ok(Listing::Paths(paths)) = cluster.query(A, Query::Paths(cluster.ip(B))) else {
        panic!("the paths are not listed");
    };
    (paths[0].active, paths.iter().any(|path| path.armed))
}

#[test]
fn a_stream_pauses_under_200_ms_when_either_network_goes_silent_with_no_master() {
    let mut cluster = masterless(2);
    let ends = [A, B].map(|host| cluster.bind(host, PORT));
    cluster.run_for(ms(5000));
    stream(&mut cluster, ends, 100);
    let mut longest = Duration::ZERO;
    for round in 0..20 {
        let (host, way) = ([A, B][round % 2], [Way::Both, Way::In, Way::Out][round % 3]);
        for network in [0, 1] {
            assert_eq!(
                path_state(&mut cluster),
                (network == 0, true),
                "round {round}"
            );
            cluster.network.darken(host, network, way);
            let pause = stream(&mut cluster, ends, 300);
            assert!(
                pause < ms(200),
                "round {round}, network {network}: {pause:?}"
            );
            longest = longest.max(pause);
            cluster.network.light(host, network);
            // Time to load the other path again, and too little to return to it.
            stream(&mut cluster, ends, 700);
        }
    }
    println!("the longest pause was {longest:?}");
    assert_eq!(cluster.counter(A, "connections_failed"), 0);
    cluster.finish();
    assert_eq!(
        cluster[ends[1]].seen.len() as u64,
        cluster[ends[0]].accepted
    );
}

#[test]
fn a_stream_returns_to_the_primary_once_that_is_steady() {
    let mut cluster = formed(Setup {
        networks: 2,
        ..calm(3)
    });
    let ends = [A, B].map(|host| cluster.bind(host, PORT));
    stream(&mut cluster, ends, 100);
    cluster.network.darken(B, 0, Way::Both);
    stream(&mut cluster, ends, 3000);
    assert_eq!(path_state(&mut cluster), (false, true));
    cluster.network.heal();
    assert!(stream(&mut cluster, ends, 15_000) < ms(10));
    assert_eq!(path_state(&mut cluster), (true, true));
    cluster.finish();
}

#[test]
fn a_sender_restarted_with_its_primary_network_dark_uses_the_other() {
    let mut cluster = masterless(2);
    let [sender, receiver] = [A, B].map(|host| cluster.bind(host, PORT));
    stream(&mut cluster, [sender, receiver], 10);
    cluster.run_for(ms(100));
    cluster.network.darken(A, 0, Way::Both);
    cluster.kill(A, ms(10));
    cluster.send(sender, cluster[receiver].addr, 10);
    let took = cluster.run_until(|c| c[receiver].lengths().ends_with(&[10]));
    assert!(took < ms(1000), "{took:?}");
    cluster.finish();
}

#[test]
fn the_master_tells_the_way_to_a_stranger_whose_primary_network_is_dark() {
    let mut cluster = formed(Setup {
        networks: 2,
        ..joined(8)
    });
    let [sender, receiver] = [3, 4].map(|host| cluster.bind(host, PORT));
    cluster.network.darken(3, 0, Way::Both);
    cluster.run_for(ms(2000));
    cluster.send(sender, cluster[receiver].addr, 10);
    let took = cluster.run_until(|c| c[receiver].lengths() == [10]);
    assert!(took < ms(2000), "{took:?}");
    cluster.finish();
}

#[test]
fn the_whole_primary_network_fails_and_the_cluster_does_not_notice() {
    let mut cluster = formed(Setup {
        networks: 2,
        ..calm(4)
    });
    let sender = cluster.bind(A, PORT);
    let members = [B, C].map(|host| member(&mut cluster, host));
    cluster.watch_cluster(sender);
    cluster.send(sender, group(), 10);
    cluster.run_for(ms(1000));
    (A..=D).for_each(|host| cluster.network.darken(host, 0, Way::Both));
    for _ in 0..100 {
        cluster.send(sender, group(), 10);
        cluster.run_for(ms(100));
    }
    assert_eq!(members.map(|m| cluster[m].seen.len()), [101; 2]);
    assert_eq!(cluster.master_of(A), D);
    cluster.finish();
    assert_eq!(cluster[sender].seen, []);
}

#[test]
fn a_datagram_for_an_alternate_address_is_refused() {
    let mut cluster = formed(Setup {
        networks: 2,
        ..calm(3)
    });
    let [sender, receiver] = [A, B].map(|host| cluster.bind(host, PORT));
    cluster.send(
        sender,
        std::net::SocketAddr::new(cluster.alternate_ip(B), PORT),
        10,
    );
    cluster.send(sender, cluster[receiver].addr, 20);
    cluster.finish();
    assert_eq!(
        fates(&cluster[sender]),
        [(Fate::Refused(Refusal::AlternateAddress), 1)]
    );
    assert_eq!(cluster[receiver].lengths(), [20]);
}
