//! Asking one host about a service, with SIDR.

use std::array;

use rds_ib::{Hca, LookupData, LookupId, OpenError, ServiceId};

use crate::host::SERVICE;
use crate::network::{A, B, Network, address, address_on, ms};

fn question() -> LookupData {
    array::from_fn(|i| i as u8)
}

fn ask(net: &mut Network, service: ServiceId) -> Result<LookupId, OpenError> {
    net.hosts[A]
        .hca
        .look_up(net.now, address(B).ip(), service, &question())
}

#[test]
fn lookup_is_two_messages_and_carries_data_both_ways() {
    for qpn in [Some(0x12_3456), None] {
        let mut net = Network::pair();
        net.hosts[B].served_qpn = qpn;
        let id = ask(&mut net, SERVICE).unwrap();
        net.settle();
        assert_eq!(net.trace(), "SIDR_REQ> <SIDR_REP");
        let reversed = array::from_fn(|i| 127 - i as u8);
        assert_eq!(net.hosts[A].answers, [(id, Some((qpn, reversed)))]);
    }
}

#[test]
fn service_that_nobody_listens_on_is_unsupported() {
    let mut net = Network::pair();
    net.hosts[B].served_qpn = Some(7);
    let id = ask(&mut net, ServiceId(1)).unwrap();
    net.settle();
    assert_eq!(net.hosts[A].answers, [(id, Some((None, [0; 128])))]);
}

#[test]
fn lookup_is_repeated_until_answered_and_ends_once() {
    for lost in ["SIDR_REQ", "SIDR_REP"] {
        let mut net = Network::pair();
        net.faults.duplication = 1.0;
        net.drop_first(lost);
        ask(&mut net, SERVICE).unwrap();
        net.settle();
        assert!(matches!(net.hosts[A].answers[..], [(_, Some(_))]));
    }
}

#[test]
fn lookup_of_a_silent_host_ends_after_three_seconds() {
    let mut net = Network::pair();
    net.filter(|_| false);
    let id = ask(&mut net, SERVICE).unwrap();
    let took = net.run_until(|net| !net.hosts[A].answers.is_empty());
    assert!((ms(3_000)..ms(3_300)).contains(&took));
    assert_eq!(net.hosts[A].answers, [(id, None)]);
}

#[test]
fn lookup_takes_the_alternate_path_but_no_other_nodes_answer() {
    for (owner, answered) in [(B, true), (2, false)] {
        let mut net = Network::on_networks(&[&[0, 1], &[0, 1], &[0, 1]], 1);
        net.hosts[A]
            .hca
            .learn_ports(&[address(B).ip(), address_on(owner, 1).ip()]);
        net.darken(0);
        ask(&mut net, SERVICE).unwrap();
        net.settle();
        assert_eq!(net.hosts[A].answers[0].1.is_some(), answered);
    }
}

#[test]
fn lookups_and_their_answers_are_limited() {
    let mut net = Network::pair();
    assert!((0..4_096).all(|_| ask(&mut net, SERVICE).is_ok()));
    let refusal = ask(&mut net, SERVICE);
    assert!(matches!(
        refusal,
        Err(OpenError::TooManyLookups { limit: 4_096 })
    ));
    net.run_for(ms(1));
    assert!((256..260).contains(&net.hosts[B].counter("lookups_answered")));
}
