//! Channels between hosts with a cluster key, against someone who sees and sends what they like.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use rds_ib::{ChannelId, CloseReason, Hca, Key, KeyFault, Keyring, MemoryPacket};
use rds_proto::roce::{ENVELOPE_BYTES, Label, Sealed};

use crate::host::{FULL, HELLO, SERVICE};
use crate::network::{A, B, Faults, Network, address, kind, ms};

const C: usize = 2;

/// The keys with these numbers, the preferred one first. `None` for none.
fn keys(numbers: &[u8]) -> Option<Keyring> {
    let mut keys = numbers.iter().map(|&number| Key::new([number; 32]));
    Some(Keyring::new(keys.next()?, keys.next()))
}

fn with_keys(hosts: &[&[u8]]) -> Network {
    Network::new(hosts.len(), 1).with_keys(hosts.iter().map(|numbers| keys(numbers)))
}

fn connected() -> (Network, ChannelId, ChannelId) {
    let mut net = with_keys(&[&[1], &[1], &[1]]);
    let (a, b) = net.connect(A, B);
    (net, a, b)
}

fn record(net: &mut Network) -> Rc<RefCell<Vec<MemoryPacket>>> {
    let tape = Rc::<RefCell<Vec<_>>>::default();
    let recorder = tape.clone();
    net.filter(move |packet| {
        recorder.borrow_mut().push(packet.clone());
        true
    });
    tape
}

#[track_caller]
fn carry(net: &mut Network, (a, b): (ChannelId, ChannelId), count: u64) {
    let wanted = net.stream(B, b).received + count;
    net.hosts[A].queue(a, count, FULL);
    net.run_until(|net| net.stream(B, b).received == wanted);
    net.settle();
    assert_eq!(
        (net.stream(A, a).closed, net.stream(B, b).closed),
        (None, None)
    );
}

/// Every kind of packet: a whole channel's life and a lookup, then a channel that stays open.
fn eventful_life() -> (Network, (ChannelId, ChannelId), Vec<MemoryPacket>) {
    let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1).with_keys([keys(&[1]), keys(&[1])]);
    let tape = record(&mut net);
    let first = net.connect(A, B);
    carry(&mut net, first, 3);
    net.hosts[A].hca.disconnect(net.now, first.0);
    (net.hosts[A]
        .hca
        .look_up(net.now, address(B).ip(), SERVICE, &[0x5a; 128]))
    .unwrap();
    net.settle();
    let second = net.connect(A, B);
    carry(&mut net, second, 3);
    assert_eq!(net.hosts[A].counter("paths_loaded"), 2);
    assert!(matches!(net.hosts[A].answers[..], [(_, Some(_))]));
    let tape = tape.take();
    (net, second, tape)
}

/// What the consumers have been told.
fn news(net: &Network) -> String {
    let hosts = net.hosts.iter();
    let news = hosts.map(|host| {
        (
            &host.streams,
            &host.requests,
            &host.answers,
            host.counter("lookups_answered"),
        )
    });
    format!("{:?}", news.collect::<Vec<_>>())
}

#[test]
fn nothing_that_the_consumers_say_is_readable_on_the_link() {
    let (net, (a, _), tape) = eventful_life();
    assert_eq!(net.hosts[B].requests[0].2, HELLO);
    let key = net.hosts[A].hca.channel_stats(a).unwrap().key;
    assert_eq!(key, Some(Key::new([1; 32]).id()));
    // Every message, private datum and lookup is a run of one byte.
    for packet in tape {
        let longest_run = packet.bytes.chunk_by(|a, b| a == b).map(<[u8]>::len).max();
        assert!(longest_run < Some(9), "{packet:?}");
    }
}

#[test]
fn recorded_packets_have_no_effect_at_once_or_later() {
    let (mut net, channel, tape) = eventful_life();
    for pause in [0, 2_000, 10_000] {
        net.run_for(ms(pause));
        let before = news(&net);
        tape.iter().for_each(|packet| net.inject(packet.clone()));
        net.settle();
        assert_eq!(news(&net), before);
        assert_eq!(net.hosts[B].counter("channels_half_open"), 0);
        carry(&mut net, channel, 3);
    }
    assert!(net.hosts[B].counter("dropped_replayed") > 10);
    assert_eq!(net.hosts[B].counter("dropped_duplicate"), 0);

    net.restart(B);
    (tape.iter().filter(|packet| packet.to == address(B)))
        .for_each(|packet| net.inject(packet.clone()));
    net.settle();
    assert!(net.hosts[B].requests.is_empty() && net.hosts[B].counter("lookups_answered") == 0);
}

#[test]
fn an_open_channel_takes_no_cm_message_twice() {
    let mut net = Network::on_networks(&[&[0, 1], &[0, 1]], 1).with_keys([keys(&[1]), keys(&[1])]);
    let tape = record(&mut net);
    net.connect(A, B);
    net.settle();
    let mut envelopes = tape.take();
    envelopes.retain(|packet| kind(packet) == "ENVELOPE");
    let [_, challenge, _, reply, ready, load, loaded] = &envelopes[..] else {
        panic!("{} envelopes", envelopes.len());
    };
    for packet in [challenge, reply, ready, load, loaded] {
        net.inject(packet.clone());
        // An answer to a copy from elsewhere could be passed on as the channel's own word.
        let mut copy = packet.clone();
        copy.from.set_ip([192, 0, 2, 99].into());
        net.inject(copy);
    }
    net.settle();
    assert!(tape.take().is_empty(), "one was answered");
    let replays = [A, B].map(|host| net.hosts[host].counter("dropped_replayed"));
    assert_eq!(replays, [2, 2]);
}

#[test]
fn a_copy_with_any_bit_changed_that_comes_first_has_no_effect() {
    let mut net = with_keys(&[&[1], &[1]]);
    let held = Rc::<RefCell<Vec<MemoryPacket>>>::default();
    let holder = held.clone();
    net.filter(move |packet| {
        holder.borrow_mut().push(packet.clone());
        false
    });
    let mut kinds = BTreeSet::new();
    let mut pass_with_forgeries = |net: &mut Network| {
        net.run_for(ms(2));
        while let Some(packet) = { held.borrow_mut().pop() } {
            let before = news(net);
            for bit in 0..packet.bytes.len() * 8 {
                let mut forged = packet.clone();
                forged.bytes[bit / 8] ^= 1 << (bit % 8);
                net.inject(forged);
            }
            net.run_for(ms(1));
            assert_eq!(news(net), before, "a forged {}", kind(&packet));
            // What they drew: resets and notices, which the next test is about.
            held.borrow_mut().clear();
            kinds.insert(kind(&packet));
            net.inject(packet);
            net.run_for(ms(2));
        }
    };
    let a = net.open(A, B);
    pass_with_forgeries(&mut net);
    let b = net.last_request(B);
    net.hosts[A].queue(a, 1, 10);
    pass_with_forgeries(&mut net);
    assert_eq!(net.stream(B, b).received, 1);
    net.hosts[A].hca.disconnect(net.now, a);
    pass_with_forgeries(&mut net);
    assert_eq!(net.stream(B, b).closed, Some(CloseReason::Disconnected));
    assert_eq!(kinds, ["ACK", "ENVELOPE", "SEND"].into());
}

#[test]
fn a_stream_is_whole_on_a_bad_network_and_no_nonce_or_salt_repeats() {
    let (mut net, a, b) = connected();
    let tape = record(&mut net);
    net.faults = Faults {
        loss: 0.05,
        duplication: 0.05,
        corruption: 0.05,
        jitter: ms(1),
        bottleneck: None,
    };
    for _ in 0..20 {
        carry(&mut net, (a, b), 200);
        net.run_for(ms(130_000));
    }
    assert!(net.hosts[A].counter("retransmissions") > 100);
    assert!(net.hosts[A].counter("rekeys") >= 19 && net.hosts[B].counter("rekeys") >= 19);
    let mut nonces = BTreeSet::new();
    for mut packet in tape.take() {
        if let Ok(Sealed::Connected(sealed)) = Sealed::parse(&mut packet.bytes) {
            assert!(nonces.insert((packet.from, sealed.packet_number)));
        }
    }
    let (.., tape) = eventful_life();
    let salts: Vec<_> = tape
        .iter()
        .filter_map(|packet| Some(Label::of(&packet.bytes)?.salt))
        .collect();
    assert_eq!(salts.iter().collect::<BTreeSet<_>>().len(), salts.len());
}

#[test]
fn each_channel_has_keys_of_its_own() {
    let (mut net, a, _) = connected();
    let (_, other) = net.connect(A, B);
    net.hosts[A].queue(a, 1, 100);
    net.run_for(ms(5));
    let first = net.log[0].clone();
    let channels: Vec<_> = net.hosts[A].streams.keys().copied().collect();
    net.log.clear();
    net.hosts[A].queue(channels[1], 1, 100);
    net.run_for(ms(5));
    assert_eq!(net.stream(B, other).received, 1);
    assert_ne!(first.bytes[36..136], net.log[0].bytes[36..136]);
}

#[test]
fn hosts_whose_keys_differ_open_nothing_and_the_caller_learns_why() {
    for (caller, callee, fault) in [
        (&[1][..], &[2][..], KeyFault::Unknown),
        (&[1, 2], &[3, 4], KeyFault::Unknown),
        (&[], &[2], KeyFault::Required),
        (&[1], &[], KeyFault::Absent),
    ] {
        let mut net = with_keys(&[caller, callee]);
        let a = net.open(A, B);
        (net.hosts[A]
            .hca
            .look_up(net.now, address(B).ip(), SERVICE, &[0; 128]))
        .unwrap();
        net.settle();
        assert_eq!(net.stream(A, a).closed, Some(CloseReason::Key(fault)));
        assert!(net.hosts[B].requests.is_empty());
        assert!(matches!(net.hosts[A].answers[..], [(_, None)]));
        let mut sent = net.log.iter().filter(|packet| packet.from == address(A));
        assert!(caller.is_empty() || sent.all(|packet| kind(packet) == "ENVELOPE"));
    }
}

#[test]
fn a_forged_notice_does_not_end_a_call() {
    let mut net = with_keys(&[&[1], &[1]]);
    let mut is_first = true;
    net.filter(move |packet| {
        // The key's fingerprint.
        packet.bytes[24] ^= u8::from(std::mem::take(&mut is_first));
        true
    });
    net.connect(A, B);
    assert_eq!(net.hosts[B].counter("dropped_unknown_key"), 1);
}

#[test]
fn any_key_in_common_will_do() {
    for pair in [
        [&[1, 2][..], &[2][..]],
        [&[2], &[1, 2]],
        [&[1, 2], &[3, 2]],
        [&[1, 2], &[2, 1]],
    ] {
        let mut net = with_keys(&pair);
        let start = net.now;
        let channel = net.connect(A, B);
        assert!(net.now - start < ms(30));
        carry(&mut net, channel, 1);
        (net.hosts[A]
            .hca
            .look_up(net.now, address(B).ip(), SERVICE, &[0; 128]))
        .unwrap();
        net.settle();
        assert!(matches!(net.hosts[A].answers[..], [(_, Some(_))]));
    }
}

#[test]
fn adding_a_key_spares_a_channel_and_removing_its_key_closes_it() {
    let (mut net, a, b) = connected();
    for host in [A, B] {
        net.hosts[host].hca.set_keys(keys(&[2, 1]).unwrap());
    }
    carry(&mut net, (a, b), 5);
    let newer = net.connect(A, B);

    net.hosts[B].hca.set_keys(keys(&[2]).unwrap());
    net.hosts[A].queue(a, 1, 10);
    net.settle();
    assert_eq!(net.stream(B, b).received, 5);
    assert_eq!(
        net.stream(B, b).closed,
        Some(CloseReason::Key(KeyFault::Removed))
    );
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::Disconnected));
    carry(&mut net, newer, 5);
}

#[test]
fn a_call_under_a_key_that_is_no_longer_preferred_ends_at_once() {
    let mut net = with_keys(&[&[1, 2], &[1, 2]]);
    let call = net.open(A, B);
    // The challenge has come, and the second request has not arrived.
    net.run_for(net.delay * 5 / 2);
    net.hosts[A].hca.set_keys(keys(&[2, 1]).unwrap());
    net.hosts[B].hca.set_keys(keys(&[2]).unwrap());
    assert!(net.run_until(|net| net.stream(A, call).closed.is_some()) < ms(1));
    let removed = CloseReason::Key(KeyFault::Removed);
    assert_eq!(net.stream(A, call).closed, Some(removed));
}

#[test]
fn a_restarted_peer_resets_a_channel_and_no_other_host_can_be_made_to() {
    let (mut net, a, b) = connected();
    net.hosts[A].queue(a, 1, 10);
    net.run_for(ms(5));
    let mut passed_on = net.log[0].clone();
    passed_on.to = address(C);
    net.filter(|packet| {
        if packet.from == address(C) {
            packet.from = address(B);
        }
        true
    });
    net.inject(passed_on);
    carry(&mut net, (a, b), 1);
    assert_eq!(net.hosts[A].counter("dropped_bad_tag"), 1);

    net.restart(B);
    net.hosts[A].queue(a, 1, 10);
    net.run_for(ms(1));
    assert_eq!(net.stream(A, a).closed, Some(CloseReason::Disconnected));
}

#[test]
fn changing_addresses_makes_no_host_pass_for_another() {
    let swap = |packet: &mut MemoryPacket, one, other| {
        for end in [&mut packet.from, &mut packet.to] {
            *end = match *end {
                end if end == address(one) => address(other),
                end if end == address(other) => address(one),
                end => end,
            };
        }
    };
    // A's call for B is taken to C.
    let mut net = with_keys(&[&[1], &[1], &[1]]);
    net.filter(move |packet| {
        swap(packet, B, C);
        true
    });
    let a = net.open(A, B);
    net.settle();
    assert_eq!(
        net.stream(A, a).closed,
        Some(CloseReason::Key(KeyFault::OtherHost))
    );
    assert!(net.hosts[C].requests.is_empty());

    // A's call seems to come from C.
    net.filter(move |packet| {
        swap(packet, A, C);
        true
    });
    net.connect(A, B);
    assert_eq!(net.hosts[B].requests[0].1, address(A).ip());
}

#[test]
fn a_copy_from_elsewhere_does_not_shut_out_the_original() {
    let (mut net, a, b) = connected();
    net.hosts[A].queue(a, 1, 10);
    net.run_for(ms(0));
    let mut copy = net.log[0].clone();
    copy.from = address(C);
    net.inject(copy);
    net.settle();
    assert_eq!(net.stream(B, b).received, 1);
    assert_eq!(net.hosts[A].counter("retransmissions"), 0);
}

#[test]
fn a_channel_moves_to_its_alternate_path() {
    let (mut net, channel, _) = eventful_life();
    net.filter(|packet| crate::network::network_of(packet.to.ip()) != 0);
    let wanted = net.stream(B, channel.1).received + 50;
    net.hosts[A].queue(channel.0, 50, FULL);
    let took = net.run_until(|net| net.stream(B, channel.1).received == wanted);
    assert!(took < ms(200), "{took:?}");
}

#[test]
fn a_stranger_leaves_no_state_and_gets_back_no_more_than_it_sent() {
    let (.., sealed) = eventful_life();
    let mut plain = Network::pair();
    let tape = record(&mut plain);
    let channel = plain.connect(A, B);
    carry(&mut plain, channel, 1);
    (plain.hosts[A]
        .hca
        .look_up(plain.now, address(B).ip(), SERVICE, &[0; 128]))
    .unwrap();
    plain.hosts[A].hca.disconnect(plain.now, channel.0);
    plain.settle();
    assert!(
        sealed
            .iter()
            .any(|packet| packet.bytes.len() == ENVELOPE_BYTES)
    );

    for numbers in [&[][..], &[1], &[1, 2], &[3]] {
        let mut net = Network::new(2, 2).with_keys([None, keys(numbers)]);
        net.filter(|_| false);
        for mut packet in sealed.iter().cloned().chain(tape.borrow().clone()) {
            (packet.from, packet.to) = (address(A), address(B));
            let sent = packet.bytes.len();
            net.log.clear();
            net.inject(packet);
            net.settle();
            assert!(
                net.log
                    .iter()
                    .map(|answer| answer.bytes.len())
                    .sum::<usize>()
                    <= sent
            );
            let states = [
                "channels_open",
                "channels_half_open",
                "channels_in_time_wait",
                "nodes_in_path_cache",
            ];
            assert_eq!(states.map(|name| net.hosts[B].counter(name)), [0; 4]);
        }
    }
}
