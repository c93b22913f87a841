//! Linux's dialect over InfiniBand, between two nodes that each take the other for a kernel.

use super::*;

/// Two sockets on each host.
fn kernels(seed: u64) -> (Cluster, [ClientId; 4]) {
    let mut cluster = Cluster::with(Setup {
        seed,
        linux: true,
        mtu: 9000,
        ..Setup::default()
    });
    let sockets = [A, B, A, B].map(|host| cluster.bind(host, 0));
    (cluster, sockets)
}

#[test]
fn nothing_is_lost_or_repeated_by_a_crash_at_any_write() {
    let run = |arm: &dyn Fn(&mut Cluster)| {
        let (mut cluster, [a, b, ..]) = kernels(0);
        let before = cluster.writes(A);
        arm(&mut cluster);
        cluster.send_all(a, cluster[b].addr, [10, 40 * KIB, 0, 20]);
        cluster.send_all(b, cluster[a].addr, [9 * KIB, 30]);
        cluster.run_for(ms(3000));
        let writes = cluster.writes(A) - before;
        assert_eq!(cluster[b].lengths(), [10, 40 * KIB, 0, 20]);
        assert_eq!(cluster[a].lengths(), [9 * KIB, 30]);
        cluster.finish();
        writes
    };
    let writes = run(&|_| {});
    assert!(writes > 20);
    for (write, tear) in (0..writes).flat_map(|write| [(write, false), (write, true)]) {
        println!("it dies at write {write}, torn: {tear}");
        run(&|cluster| cluster.kill_after(A, write, tear, ms(1)));
    }
}

#[test]
fn every_datagram_has_one_fate_through_loss_breaks_kills_and_cancels() {
    let (mut resent, mut repeats) = (0, 0);
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut cluster, sockets) = kernels(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        cluster.network.conditions.loss = random.f32() / 10.0;
        for _ in 0..40 {
            let (from, host) = (random.usize(..4), random.usize(..2));
            let to = cluster[sockets[(from + 1 + 2 * random.usize(..2)) % 4]].addr;
            let len = [0, 100, 4096, 30 * KIB, 300 * KIB][random.usize(..5)];
            match random.u8(..12) {
                0 => drop(cluster.break_channel(host)),
                1 => cluster.kill(host, ms(random.u64(1..20))),
                2 => cluster.cancel(sockets[from], to),
                3 => cluster.send(sockets[from], to, expiring(len, ms(2))),
                4 => cluster.set_reading(sockets[from], random.bool()),
                5 => cluster.set_buffers(sockets[from], MIB as u64, 4 * KIB as u64),
                _ => cluster.send_all(sockets[from], to, vec![len; random.usize(1..5)]),
            }
            cluster.run_for(Duration::from_micros(random.u64(..3000)));
        }
        cluster.finish();
        resent += cluster.tally().get("linux_messages_resent");
        repeats += cluster.tally().get("linux_duplicates_dropped");
    }
    assert!(resent > repeats && repeats > 0);
}

#[test]
fn hosts_that_never_answered_do_not_use_up_the_sessions() {
    let (mut cluster, [a, b, ..]) = kernels(0);
    for host in 256..256 + 8192_u16 {
        let [high, low] = host.to_be_bytes();
        let nowhere = std::net::SocketAddr::from(([198, 18, high, low], PORT));
        cluster.send(a, nowhere, expiring(8, ms(1)));
        if host % 256 == 255 {
            cluster.run_for(ms(20));
        }
    }
    cluster.run_for(ms(10_000));
    assert_eq!(cluster.info(A).sessions.len(), 8192);
    cluster.send(a, cluster[b].addr, 10);
    cluster.run_until(|cluster| cluster[b].lengths() == [10]);
}

#[test]
fn a_store_that_our_own_sends_have_filled_still_takes_a_kernels_datagrams() {
    let mut cluster = Cluster::with(Setup {
        hosts: 3,
        linux: true,
        mtu: 9000,
        store_bytes: 32 << 20,
        ..Setup::default()
    });
    let (a, b) = (cluster.bind(A, PORT), cluster.bind(B, PORT));
    cluster.network.isolate(C);
    for sender in [(); 20].map(|()| cluster.bind(A, 0)) {
        cluster.send_all(sender, cluster.addr(C, PORT), [60 * KIB; 30]);
    }
    cluster.run_for(ms(100));
    assert!(cluster.info(A).store_used_bytes > 23 << 20);
    cluster.send_all(b, cluster[a].addr, [10, MIB, 20]);
    cluster.run_until(|cluster| cluster[a].lengths() == [10, MIB, 20]);
}
