//! Where UDP is blocked, the `tcp` transport keeps every promise.

use std::time::Instant;

use system_tests::{
    Binaries, Family, Filter, Host, Network, Node, Sizes, Stream, run, wait_for_cluster, wait_until,
};

/// Gives the TCP packets that arrive at `host` a verdict, for as long as `meanwhile` runs.
fn with_tcp_verdict(host: &Host, verdict: &str, meanwhile: impl FnOnce()) {
    let rules = format!(
        "table inet broken {{
             chain packets {{ type filter hook input priority 0; meta l4proto tcp {verdict}; }}
         }}"
    );
    run(host.command("nft").arg(rules)).succeeds();
    meanwhile();
    run(host.command("nft").arg("delete table inet broken")).succeeds();
}

#[test]
#[ignore = "needs root"]
fn with_udp_blocked_streams_survive_resets_a_partition_and_kills() {
    for family in [Family::V4, Family::V6] {
        let mut network = Network::new(family);
        let hosts = [(); 2].map(|()| network.add_host());
        let blocks = hosts.each_ref().map(|host| Filter::lose(host, ""));
        let seed = hosts[0].addr.to_string();
        let mut nodes = [(0, "15"), (1, "0")].map(|(place, priority)| {
            let rule = format!("{}=tcp", hosts[1 - place].addr);
            let args = ["--peer", &rule, "--join", &seed, "--priority", priority];
            Node::on_host_with(&Binaries::release(), &hosts[place], &args)
        });
        wait_for_cluster(&nodes.each_ref(), &nodes[0]);
        let streams = [
            Stream::start(&nodes[0], &nodes[1], Sizes::UpTo(100_000)),
            Stream::start(&nodes[1], &nodes[0], Sizes::UpTo(200)),
        ];
        let resume = || streams.iter().map(Stream::wait_for_fresh_datagram).max();
        let break_connections = |at: &Node, verdict, witness: &Node| {
            let (failed, start) = (witness.counter("connections_failed"), Instant::now());
            with_tcp_verdict(at.host(), verdict, || {
                wait_until("the connection ends", || {
                    witness.counter("connections_failed") > failed
                });
            });
            start.elapsed()
        };
        resume();

        for round in 0..10 {
            break_connections(
                &nodes[round % 2],
                "reject with tcp reset",
                &nodes[1 - round % 2],
            );
            resume();
        }
        let noticed = break_connections(&nodes[0], "drop", &nodes[0]);
        let healed = resume();
        assert!(noticed.as_secs() < 10, "silence took {noticed:?} to notice");
        let mut slowest = None;
        for round in 0..10 {
            nodes[round % 2].daemon.kill();
            nodes[round % 2].restart();
            slowest = slowest.max(resume());
        }

        wait_for_cluster(&nodes.each_ref(), &nodes[0]);
        let counts = streams.map(Stream::finish);
        println!(
            "{family:?}: a partition ended the connection in {noticed:.1?}, and traffic resumed \
             {:.1?} after it; within {:.1?} after each kill; datagrams checked: {counts:?}",
            healed.unwrap(),
            slowest.unwrap()
        );
        assert_eq!(blocks.each_ref().map(Filter::packets_seen), [0, 0]);
    }
}
