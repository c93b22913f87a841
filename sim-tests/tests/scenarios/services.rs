//! A name leads to one socket, and follows it.

use rds_proto::cluster::{Listing, Query};
use rds_proto::datagram::Refusal;
use rds_proto::local::question::{Answer, Holding};
use sim_tests::Destination;

use super::*;

fn service() -> Holding {
    Holding::Service { name: name() }
}

/// A client on `A`, the holder on `B`, a rival on `C`, and the master on `D`.
fn served(setup: Setup) -> (Cluster, [ClientId; 3]) {
    let mut cluster = formed(setup);
    let clients = [A, B, C].map(|host| cluster.bind(host, PORT));
    cluster.register(clients[1], name());
    (cluster, clients)
}

#[test]
fn later_sends_follow_a_name_that_moves() {
    let (mut cluster, [client, first, second]) = served(calm(4));
    cluster.send(client, name(), 10);
    cluster.run_for(ms(50));
    let holder = cluster[first].addr;
    assert_eq!(
        cluster.ask(second, service(), true),
        Answer::Taken { holder }
    );
    cluster.ask(first, service(), false);
    cluster.run_for(ms(50));
    cluster.register(second, name());
    cluster.send(client, name(), 20);
    cluster.finish();
    assert_eq!(
        [cluster[first].lengths(), cluster[second].lengths()],
        [[10], [20]]
    );
}

#[test]
fn a_name_goes_with_its_socket_and_the_ports_next_owner_gets_nothing() {
    let (mut cluster, [client, holder, _]) = served(calm(4));
    cluster.send(client, name(), 10);
    cluster.run_for(ms(50));
    cluster.network.cut(A, B);
    cluster.send(client, name(), 20);
    cluster.die(holder);
    cluster.run_for(ms(50));
    let successor = cluster.bind(B, PORT);
    cluster.send(client, name(), 30);
    cluster.finish();
    assert_eq!(cluster[successor].seen, []);
    assert_eq!(
        fates(&cluster[client]),
        [(Fate::Refused(Refusal::OtherSocket), 1)]
    );
    assert_eq!(cluster[client].refusals, [Answer::NotFound]);
}

#[test]
fn a_sender_that_waits_for_room_follows_the_name() {
    let (mut cluster, [client, first, second]) = served(calm(4));
    cluster.set_reading(first, false);
    cluster.send_all(client, name(), [64 * KIB; 300]);
    cluster.run_for(ms(1000));
    let accepted = cluster[client].accepted as usize;
    cluster.ask(first, service(), false);
    // With no time between, so that the name is never unknown.
    cluster.pause(A, ms(100));
    cluster.run_for(ms(10));
    cluster.register(second, name());
    cluster.run_until(|c| !c[second].seen.is_empty());
    cluster.finish();
    assert_eq!(
        [first, second].map(|c| cluster[c].seen.len()),
        [accepted, 300 - accepted]
    );
}

#[test]
fn at_a_merge_one_holder_keeps_a_name_and_the_other_is_told() {
    let (mut cluster, [client, first, second]) = served(joined(4));
    cluster.network.split([C]);
    cluster.run_for(ms(5000));
    cluster.register(second, name());
    cluster.network.heal();
    cluster.await_one_view();
    cluster.send(client, name(), 10);
    cluster.finish();
    let mut seen = [first, second].map(|holder| cluster[holder].seen.clone());
    seen.sort_by_key(|seen| matches!(seen[..], [Seen::Event(_)]));
    let lost = Seen::Event(Event::ServiceLost(name()));
    assert_eq!(seen, [[datagram(&cluster[client], 10)], [lost]]);
}

#[test]
fn a_refusal_that_crosses_the_loss_of_state_leaves_no_hidden_holder() {
    for micros in (0..150).step_by(5) {
        let (mut cluster, [_, holder, _]) = served(joined(4));
        let rival = cluster.bind(B, PORT + 1);
        cluster.set_reattach_time(holder, ms(50));
        cluster.run_for(ms(10));
        cluster.begin_call(rival, service(), true);
        cluster.run_for(Duration::from_micros(micros));
        cluster.wipe(B, ms(1));
        cluster.run_for(ms(100));
        cluster.await_one_view();
        cluster.finish();
    }
}

#[test]
fn a_name_outlives_its_daemon_and_its_daemons_state() {
    for end in [Cluster::kill, Cluster::wipe] {
        let (mut cluster, [client, holder, _]) = served(joined(4));
        end(&mut cluster, B, ms(3000));
        cluster.run_for(ms(5000));
        cluster.send(client, name(), 10);
        cluster.run_for(ms(100));
        assert_eq!(cluster[holder].seen, [datagram(&cluster[client], 10)]);
        let Ok(Listing::Services(services)) = cluster.query(C, Query::Services) else {
            panic!("the services are not listed");
        };
        assert_eq!(services[0].id, cluster[holder].id);
        cluster.finish();
    }
}

#[test]
fn with_no_master_a_host_is_asked_itself_and_all_else_says_why_it_fails() {
    let mut cluster = masterless(1);
    let [client, holder] = [A, B].map(|host| cluster.bind(host, PORT));
    let start = cluster.now();
    cluster.register(holder, name());
    assert!(cluster.now() - start < ms(5100));

    cluster.send(client, Destination::ServiceAt(name(), cluster.ip(B)), 10);
    let took = cluster.run_until(|c| c[holder].lengths() == [10]);
    assert!(took < ms(10), "{took:?}");
    let failures = [
        (
            Destination::ServiceAt("other".parse().unwrap(), cluster.ip(B)),
            Answer::NotFound,
        ),
        (
            Destination::ServiceAt(name(), cluster.ip(C)),
            Answer::Silence,
        ),
        (name().into(), Answer::NoMaster),
        (group().into(), Answer::NoMaster),
    ];
    for (to, answer) in failures {
        cluster.send(client, to, 20);
        cluster.run_until(|c| c[client].blocked_on().next().is_none());
        assert_eq!(cluster[client].refusals.last(), Some(&answer), "{to:?}");
    }
    let membership = Holding::Membership { group: group() };
    assert_eq!(cluster.ask(client, membership, true), Answer::NoMaster);
    let why = cluster[client].why_masterless();
    assert!(why.contains(&cluster.ip(C).to_string()), "{why}");
    assert!(cluster.query(A, Query::Nodes).is_err());

    cluster.heal();
    cluster.await_one_view();
    cluster.send(client, name(), 30);
    cluster.finish();
    assert_eq!(cluster[holder].lengths(), [10, 30]);
}

#[test]
fn killing_any_daemon_at_any_write_costs_a_service_nothing() {
    // Returns how many writes the victim made.
    let exchange = |victim, kill_at: Option<u64>| {
        let mut cluster = formed(calm(3));
        let [client, first, second] = [A, B, C].map(|host| cluster.bind(host, PORT));
        let before = cluster.writes(victim);
        kill_at.inspect(|&at| cluster.kill_after(victim, at, at % 2 == 1, ms(5)));
        for holder in [first, second] {
            // The last holder's host may not have told the master yet.
            while cluster.ask(holder, service(), true) != Answer::Done {
                cluster.run_for(ms(100));
            }
            cluster.send(client, name(), 10);
            cluster.run_until(|c| c[holder].lengths() == [10]);
            cluster.ask(holder, service(), false);
        }
        let writes = cluster.writes(victim) - before;
        cluster.finish();
        writes
    };
    for victim in [A, B, C] {
        for kill_at in 0..exchange(victim, None) {
            println!("host {victim} is killed at write {kill_at}");
            exchange(victim, Some(kill_at));
        }
    }
}
