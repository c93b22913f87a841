//! A user at its quota waits, loses nothing, and holds nobody else up.

use rds_proto::local::UserInfo;

use super::*;

const QUOTA: u64 = 4 << 20;
const GREEDY: u32 = 1;
const OTHER: u32 = 2;

/// What a queue may pass its part of the quota by: one turn's batch, with its chunks.
const BATCH_BYTES: u64 = 384 << 10;

fn with_quota(hosts: usize) -> Cluster {
    Cluster::with(Setup {
        hosts,
        memory_quota: Some(QUOTA),
        ..Setup::default()
    })
}

fn bind_as(cluster: &mut Cluster, user: u32, host: usize) -> ClientId {
    cluster.user = user;
    cluster.bind(host, 0)
}

fn account(cluster: &Cluster, host: usize, uid: u32) -> UserInfo {
    let mut users = cluster.info(host).users.into_iter();
    users.find(|user| user.uid == uid).unwrap()
}

#[track_caller]
fn assert_passes(cluster: &mut Cluster, from: ClientId, to: ClientId) {
    let expected = cluster[to].seen.len() + 100;
    cluster.send_all(from, cluster[to].addr, [KIB; 100]);
    let took = cluster.run_until(|c| c[to].seen.len() == expected);
    assert!(took < ms(50), "{took:?}");
}

#[test]
fn a_user_that_sends_to_a_dead_host_stops_at_its_quota_even_across_a_restart() {
    let mut cluster = with_quota(3);
    let dead = bind_as(&mut cluster, 0, C);
    cluster.network.isolate(C);
    for _ in 0..8 {
        let sender = bind_as(&mut cluster, GREEDY, A);
        cluster.send_all(sender, cluster[dead].addr, [16 * KIB; 64]);
    }
    cluster.run_for(ms(100));
    let before = account(&cluster, A, GREEDY);
    assert!(before.waiting);
    let stored = cluster.info(A).store_used_bytes;
    assert!((QUOTA / 4..QUOTA / 8 * 3 + BATCH_BYTES).contains(&stored));

    cluster.kill(A, ms(1));
    cluster.run_for(ms(100));
    let after = account(&cluster, A, GREEDY);
    assert_eq!(after.sending_bytes, before.sending_bytes);
    assert_eq!(cluster.info(A).store_used_bytes, stored);

    let [near, far] = [A, B].map(|host| bind_as(&mut cluster, OTHER, host));
    assert_passes(&mut cluster, near, far);
    let own = bind_as(&mut cluster, GREEDY, A);
    assert_passes(&mut cluster, far, own);
    cluster.finish();
    assert_eq!(cluster[dead].seen.len(), 8 * 64);
}

#[test]
fn stopped_readers_hold_their_users_quota_at_most_and_leave_room_for_its_other_ports() {
    let mut cluster = with_quota(2);
    let sender = bind_as(&mut cluster, 0, B);
    let stopped = [(); 8].map(|()| bind_as(&mut cluster, GREEDY, A));
    for reader in stopped {
        cluster.set_reading(reader, false);
        cluster.send_all(sender, cluster[reader].addr, [16 * KIB; 64]);
    }
    cluster.run_for(ms(3000));
    let sockets = cluster.info(A).sockets;
    let unread: u64 = sockets.iter().map(|it| it.receive_queue_bytes).sum();
    assert!((QUOTA / 4..QUOTA / 8 * 3).contains(&unread), "{unread}");
    for user in [OTHER, GREEDY] {
        let reader = bind_as(&mut cluster, user, A);
        assert_passes(&mut cluster, sender, reader);
    }
    cluster.finish();
    assert!(stopped.iter().all(|&c| cluster[c].seen.len() == 64));
}

#[test]
fn a_user_at_its_quota_both_ways_on_two_hosts_drains_into_itself() {
    let mut cluster = with_quota(2);
    let clients = [A, A, A, B, B, B].map(|host| bind_as(&mut cluster, GREEDY, host));
    clients.iter().for_each(|&c| cluster.set_reading(c, false));
    // First to the other host, then to its own.
    for is_local in [false, true] {
        for (from, to) in clients
            .iter()
            .flat_map(|&from| clients.map(|to| (from, to)))
        {
            let to = cluster[to].addr;
            if (cluster[from].addr.ip() == to.ip()) == is_local {
                cluster.send_all(from, to, [MIB / 2, KIB, 0]);
            }
        }
        cluster.run_for(ms(250));
    }
    for host in [A, B] {
        let user = account(&cluster, host, GREEDY);
        assert!(
            user.sending_bytes.min(user.receiving_bytes) > QUOTA / 4,
            "{user:?}"
        );
    }
    cluster.finish();
    assert!(clients.iter().all(|&c| cluster[c].seen.len() == 6 * 3));
}

#[test]
fn a_socket_that_closes_at_its_quota_is_not_kept_open_by_what_waits_for_it_to_read() {
    let mut cluster = with_quota(1);
    let [socket, reader] = [(); 2].map(|()| bind_as(&mut cluster, GREEDY, A));
    cluster.set_reading(socket, false);
    cluster.send_all(socket, cluster[socket].addr, [256 * KIB; 14]);
    cluster.send(socket, cluster[reader].addr, 10);
    cluster.run_for(ms(100));
    assert_eq!(cluster[reader].seen, []);
    cluster.close(socket);
    let took = cluster.run_until(|c| c[reader].lengths() == [10]);
    assert!(took < ms(10), "{took:?}");
    cluster.finish();
}

#[test]
fn sockets_that_wait_at_one_quota_take_turns() {
    let mut cluster = with_quota(2);
    slow_down(&mut cluster);
    let receiver = bind_as(&mut cluster, 0, B);
    let senders = [(); 8].map(|()| bind_as(&mut cluster, GREEDY, A));
    for sender in senders {
        cluster.send_all(sender, cluster[receiver].addr, [32 * KIB; 64]);
    }
    cluster.run_for(ms(800));
    let shares = senders.map(|sender| bytes_from(&cluster[receiver], &cluster[sender]));
    assert!(shares.iter().all(|&share| share > MIB / 4), "{shares:?}");
    cluster.finish();
}

#[test]
fn a_quota_that_is_taken_up_by_credit_too_small_to_use_does_not_stop_large_datagrams() {
    let mut cluster = with_quota(9);
    let first_owner = cluster.bind(A, PORT);
    let senders = Vec::from_iter((1..9).map(|host| cluster.bind(host, SOURCE_PORT)));
    for &sender in &senders {
        cluster.send_all(sender, cluster.addr(A, PORT), [200 * KIB; 4]);
    }
    cluster.run_until(|c| c[first_owner].seen.len() == 4 * senders.len());
    cluster.close(first_owner);
    cluster.run_for(ms(10));
    cluster.user = GREEDY;
    let heir = cluster.bind(A, PORT);
    assert!(account(&cluster, A, GREEDY).receiving_bytes > QUOTA / 8 * 3);
    for &sender in &senders {
        cluster.send(sender, cluster[heir].addr, MIB);
    }
    cluster.finish();
    assert_eq!(cluster[heir].lengths(), [MIB; 8]);
}

#[test]
fn rings_that_have_been_read_give_their_pages_back_at_once_when_their_user_is_short() {
    let mut cluster = with_quota(2);
    let sender = bind_as(&mut cluster, 0, B);
    let readers = [(); 24].map(|()| bind_as(&mut cluster, GREEDY, A));
    for reader in readers {
        cluster.send(sender, cluster[reader].addr, MIB / 2);
        cluster.run_until(|c| c[reader].seen.len() == 1);
    }
    cluster.run_for(ms(10));
    let resident: usize = readers.iter().map(|&c| cluster[c].ring_bytes()).sum();
    assert!(resident < QUOTA as usize + MIB, "{resident}");
    cluster.finish();
}
