//! What the adapter sends, and how it takes a peer's answers.

use std::time::Duration;

use rds_ib::{CloseReason, Hca, TransmitError};
use rds_proto::roce::Syndrome::{Ack, NotReady, RemoteAccessError, SequenceError};
use rds_proto::roce::{RnrTimer, StandardPacket};

use crate::host::*;
use crate::script::*;

/// A channel whose host has this many messages of one packet to send.
fn sending(messages: usize) -> (Script, Line) {
    let mut script = Script::new();
    let line = script.open(20);
    script.host.stream(line.id).unsent = vec![vec![1; 100]; messages].into();
    (script, line)
}

#[test]
fn a_message_is_cut_padded_solicited_and_sealed_for_its_place_in_a_train() {
    let (mut script, line) = sending(0);
    let message = noise(1, 2 * MTU + 1);
    script.host.stream(line.id).unsent = [message.clone(), vec![2; 6]].into();
    let mut payloads = Vec::new();
    let packets = script.take(|packet, identification| {
        let StandardPacket::Request(bth, payload) = packet else {
            return None;
        };
        payloads.extend_from_slice(payload);
        Some((
            bth.opcode,
            bth.pad_bytes,
            bth.solicited,
            bth.ack_request,
            identification,
        ))
    });
    let expected = [
        (FIRST, 0, false, false, 0),
        (MIDDLE, 0, false, false, 1),
        (LAST, 3, true, false, 2),
        (ONLY, 2, true, true, 0),
    ];
    assert_eq!(packets, expected);
    assert_eq!(payloads, [message, vec![2; 6]].concat());
}

#[test]
fn the_window_grows_with_acks_and_a_nak_shrinks_it_and_goes_back_once() {
    let (mut script, line) = sending(200);
    assert_eq!(script.sends(), Vec::from_iter(0..16));
    script.put_answer(line, 15, Ack);
    assert_eq!(script.sends(), Vec::from_iter(16..48));
    script.put_answer(line, 16, SequenceError);
    assert_eq!(script.sends(), Vec::from_iter(16..38));
    script.put_answer(line, 16, SequenceError);
    assert_eq!(script.sends(), []);
    // A responder that kept the rest may acknowledge more than was repeated.
    script.put_answer(line, 47, Ack);
    assert_eq!(script.sends(), Vec::from_iter(48..71));
}

#[test]
fn a_window_that_ends_inside_a_message_asks_for_an_acknowledgement() {
    let (mut script, line) = sending(0);
    script.host.stream(line.id).unsent = vec![vec![1; 10 * MTU]; 2].into();
    let packets = script.take(|packet, _| match packet {
        StandardPacket::Request(bth, _) => Some((bth.opcode, bth.ack_request)),
        _ => None,
    });
    assert_eq!((packets.len(), packets[15]), (16, (MIDDLE, true)));
}

#[test]
fn a_timeout_repeats_the_oldest_and_the_newest_packet_and_follows_the_round_trip() {
    let (mut script, line) = sending(5);
    script.sends();
    script.wait(millis(2));
    assert_eq!(script.sends(), [0, 4]);
    script.put_answer(line, 4, Ack);

    script.host.stream(line.id).unsent.push_back(vec![1]);
    script.wait(millis(1));
    script.put_answer(line, 5, Ack);
    script.host.stream(line.id).unsent.push_back(vec![1]);
    assert_eq!(script.sends(), [5, 6]);
    script.wait(Duration::from_micros(2_900));
    assert_eq!(script.sends(), []);
    script.wait(Duration::from_micros(200));
    assert_eq!(script.sends(), [6]);
}

#[test]
fn an_rnr_wait_is_kept_despite_a_sequence_nak_and_may_go_on_without_end() {
    let (mut script, line) = sending(5);
    script.sends();
    for _ in 0..100 {
        script.put_answer(line, 1, NotReady(RnrTimer::at_least(millis(80))));
        script.put_answer(line, 1, SequenceError);
        script.wait(millis(81));
        assert_eq!(script.sends(), []);
        script.wait(millis(1));
        assert_eq!(script.sends(), [1]);
    }
    // The time spent waiting is not held against it.
    script.wait(millis(2_000));
    script.sends();
    script.put_answer(line, 1, Ack);
    assert_eq!(script.sends(), [2, 3, 4]);
    assert_eq!(script.host.seen, []);
}

#[test]
fn a_silent_caller_that_gave_one_retry_is_given_up_by_time() {
    let (mut script, line) = sending(1);
    script.wait(millis(2_900));
    assert!((15..25).contains(&script.sends().len()));
    assert_eq!(script.host.seen, []);
    script.wait(millis(400));
    assert_eq!(
        script.host.seen,
        [Seen::Closed(line.id, CloseReason::RetriesExceeded)]
    );
}

#[test]
fn a_fatal_nak_ends_the_channel() {
    let (mut script, line) = sending(2);
    script.work();
    script.put_answer(line, 1, RemoteAccessError);
    script.work();
    assert!(matches!(
        script.host.seen[0],
        Seen::Closed(_, CloseReason::Violation(_))
    ));
    assert_eq!(script.host.counter("fatal_naks_received"), 1);
    script.host.assert_holds_no_memory();
}

#[test]
fn what_the_socket_refuses_is_counted_and_sent_later() {
    use TransmitError::{Blocked, Failed, OffloadFailed};
    for (error, counter) in [
        (Blocked, "full"),
        (Failed, "error"),
        (OffloadFailed, "error"),
    ] {
        let (mut script, line) = sending(2);
        script.host.hca.link_mut().set_send_error(Some(error));
        assert_eq!(script.sends(), []);
        assert_eq!(script.host.counter(&format!("unsent_socket_{counter}")), 2);
        script.host.hca.link_mut().set_send_error(None);
        script.wait(millis(2));
        assert_eq!(script.sends(), [0, 1]);
        assert_eq!(
            script
                .host
                .hca
                .channel_stats(line.id)
                .unwrap()
                .retransmissions,
            2
        );
    }
}

#[test]
fn once_the_shared_memory_is_used_up_each_channel_sends_a_message_at_a_time() {
    let mut script = Script::new();
    let lines = Vec::from_iter((20..1_020).map(|number| script.open(number)));
    for line in &lines {
        script.host.stream(line.id).unsent = vec![vec![1; 15 * MTU]; 2].into();
    }
    script.sends();
    let (first, last) = (lines[0], lines[999]);
    assert_eq!(
        [first, last].map(|line| script.host.stream(line.id).unsent.len()),
        [0, 1]
    );
    script.put_answer(last, 14, Ack);
    assert_eq!(script.sends(), Vec::from_iter(15..30));
}
