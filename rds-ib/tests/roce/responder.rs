//! What the adapter makes of a peer's requests.

use std::time::Duration;

use rds_ib::{CloseReason, Hca};
use rds_proto::mad::CmBody;
use rds_proto::roce::Syndrome::{Ack, InvalidRequest, NotReady, SequenceError};
use rds_proto::roce::{Aeth, Bth, Opcode, Qpn, RnrTimer, Syndrome};

use crate::host::*;
use crate::script::*;

fn prompt() -> Syndrome {
    NotReady(RnrTimer::at_least(Duration::ZERO))
}

#[test]
fn packets_make_a_message_and_a_repeat_is_acknowledged_but_not_delivered() {
    let mut script = Script::new();
    let line = script.open(20);
    let message = noise(1, 2 * MTU + 1);
    for ((number, opcode), piece) in (0..).zip([FIRST, MIDDLE, LAST]).zip(message.chunks(MTU)) {
        assert_eq!(script.answers(line), []);
        script.put_request(line, number, opcode, piece);
    }
    script.put_request(line, 3, ONLY, b"");
    assert_eq!(script.received(line), [message, Vec::new()]);
    assert_eq!(script.answers(line), [(3, Ack)]);

    script.put_request(line, 1, MIDDLE, &[0; MTU]);
    assert_eq!(script.answers(line), [(3, Ack)]);
    assert!(script.received(line).is_empty());
    assert_eq!(script.host.counter("dropped_duplicate"), 1);
}

#[test]
fn a_gap_gets_an_ack_then_one_nak_and_what_follows_it_is_kept() {
    let mut script = Script::new();
    let line = script.open(20);
    script.put_request(line, 0, FIRST, &[1; MTU]);
    script.put_request(line, 2, ONLY, b"two");
    assert_eq!(script.answers(line), [(0, Ack), (1, SequenceError)]);
    script.put_request(line, 3, ONLY, b"");
    script.put_request(line, 5, ONLY, b"five");
    assert_eq!(script.answers(line), []);

    script.put_request(line, 1, LAST, &[1]);
    assert_eq!(script.received(line), [&[1; MTU + 1][..], b"two", b""]);
    // The requester is going back already, so only a sign that it has passed 4 draws another NAK.
    assert_eq!(script.answers(line), [(3, Ack)]);
    script.put_request(line, 5, ONLY, b"five");
    assert_eq!(script.answers(line), [(3, Ack), (4, SequenceError)]);
}

#[test]
fn a_requester_that_owes_a_packet_is_prompted_and_at_last_given_up() {
    for (number, opcode, expected) in [(1, ONLY, 0), (0, FIRST, 1)] {
        let mut script = Script::new();
        let line = script.open(20);
        script.put_request(line, number, opcode, &[1; MTU]);
        script.answers(line);
        script.wait(millis(15));
        assert_eq!(
            script.answers(line),
            [(expected - 1, Ack), (expected, prompt())]
        );
        script.wait(millis(9_000));
        assert!((30..50).contains(&script.host.counter("prompts_sent")));
        assert_eq!(script.host.seen, []);
        script.wait(millis(2_000));
        assert_eq!(
            script.host.seen,
            [Seen::Closed(line.id, CloseReason::RetriesExceeded)]
        );
        script.host.assert_holds_no_memory();
    }
}

#[test]
fn only_a_requester_with_a_slow_timer_is_prompted_unasked_and_only_after_a_loss() {
    type Trouble = fn(&mut Script, Line);
    let gap: Trouble = |script, line| script.put_request(line, 1, ONLY, b"x");
    let nak: Trouble = |script, line| script.put_answer(line, 0, SequenceError);
    let cases = [
        (2_000, gap, true),
        (2_000, nak, true),
        (2_000, |_, _| {}, false),
        (64, gap, false),
    ];
    for (ack_timeout, trouble, expected) in cases {
        let mut script = Script::new();
        script.ack_timeout = millis(ack_timeout);
        let line = script.open(20);
        trouble(&mut script, line);
        for number in 0..2 {
            script.put_request(line, number, ONLY, b"x");
        }
        assert_eq!(script.answers(line), [(1, Ack)]);
        script.wait(millis(15));
        let is_prompted = script.answers(line) == [(1, Ack), (2, prompt())];
        assert_eq!(is_prompted, expected);
        script.wait(millis(11_000));
        assert_eq!(script.host.hca.next_deadline(), None);
        assert_eq!(script.host.seen, []);
    }
}

#[test]
fn an_invalid_request_is_refused_and_ends_its_channel_alone() {
    const WRITE_ONLY: Opcode = Opcode(0x0a);
    const SEND_WITH_IMMEDIATE: Opcode = Opcode(0x05);
    let too_long = [&[(FIRST, MTU)][..], &[(MIDDLE, MTU); 15], &[(LAST, 1)]].concat();
    let cases: [(&[(Opcode, usize)], &str); 10] = [
        (&[(WRITE_ONLY, 20)], "not a plain SEND"),
        (&[(SEND_WITH_IMMEDIATE, 8)], "not a plain SEND"),
        (&[(MIDDLE, MTU)], "wrong order"),
        (&[(ONLY, 1), (LAST, 1)], "wrong order"),
        (&[(FIRST, MTU), (FIRST, MTU)], "wrong order"),
        (&[(FIRST, MTU), (ONLY, 1)], "wrong order"),
        (&[(FIRST, MTU - 4)], "length"),
        (&[(ONLY, MTU + 1)], "length"),
        (&[(FIRST, MTU), (LAST, 0)], "length"),
        (&too_long, "too long"),
    ];
    for (packets, flaw) in cases {
        let mut script = Script::new();
        let (line, other) = (script.open(20), script.open(21));
        for (number, &(opcode, length)) in (0..).zip(packets) {
            script.put_request(line, number, opcode, &vec![1; length]);
        }
        let last = packets.len() as i32 - 1;
        assert_eq!(
            script.answers(line),
            [(last - 1, Ack), (last, InvalidRequest)]
        );
        assert_eq!(
            script.one_cm_message().body,
            CmBody::DisconnectRequest { qpn: Qpn::new(20) }
        );
        assert!(matches!(script.host.seen.make_contiguous(),
            [Seen::Closed(id, CloseReason::Violation(text))] if *id == line.id && text.contains(flaw)));
        let counter = if flaw == "too long" {
            "oversized_messages"
        } else {
            "invalid_requests"
        };
        assert_eq!(script.host.counter(counter), 1);
        script.put_request(other, 0, ONLY, b"alive");
        assert_eq!(script.received(other), [b"alive"]);
        script.host.assert_holds_no_memory();
    }
}

#[test]
fn each_reason_for_a_drop_has_its_counter_and_harms_nothing() {
    type Fault = fn(&mut Script, Line);
    let cases: [(&str, Fault); 9] = [
        ("malformed", |script, _| script.put(&[0; 16])),
        ("unsupported_opcode", |script, line| {
            script.put_request(line, 0, Opcode(0x81), &[0; 16])
        }),
        ("bad_crc", |script, _| {
            let mut packet = script.sealed(&rds_proto::roce::mad_packet(&[0; _]));
            packet.bytes[30] ^= 1;
            script.host.hca.link_mut().deliver(packet);
        }),
        ("unsupported_mad", |script, _| {
            script.put(&rds_proto::roce::mad_packet(&[0; _]))
        }),
        ("unknown_queue_pair", |script, line| {
            script.put_request(
                Line {
                    host_qpn: Qpn::new(5),
                    ..line
                },
                0,
                ONLY,
                b"x",
            );
        }),
        ("wrong_source", |script, line| {
            script.from = KERNEL;
            script.put_request(line, 0, ONLY, b"x");
            script.from = PEER;
        }),
        ("beyond_window", |script, line| {
            script.put_request(line, 1_024, ONLY, b"x")
        }),
        ("invalid_ack", |script, line| {
            script.put_answer(line, 0, Ack)
        }),
        ("stale_ack", |script, line| {
            script.put_answer(line, 0, InvalidRequest)
        }),
    ];
    for (reason, fault) in cases {
        let mut script = Script::new();
        let line = script.open(20);
        fault(&mut script, line);
        script.put_request(line, 0, ONLY, b"alive");
        assert_eq!(script.received(line), [b"alive"], "{reason}");
        assert_eq!(
            script.host.counter(&format!("dropped_{reason}")),
            1,
            "{reason}"
        );
    }
}

#[test]
fn with_every_receive_buffer_in_use_a_long_message_waits_and_a_short_one_passes() {
    let mut script = Script::new();
    let lines = Vec::from_iter((0..2_050).map(|number| script.open(20 + number)));
    let (&[late, brief], hoarders) = lines.split_first_chunk().unwrap();
    for &line in hoarders.iter().chain([&late]) {
        script.put_request(line, 0, FIRST, &[1; MTU]);
    }
    script.put_request(late, 1, LAST, &[1]);
    script.put_request(brief, 0, ONLY, b"short");
    assert_eq!(
        script.answers(late),
        [(-1, Ack), (0, NotReady(RnrTimer::at_least(millis(20))))]
    );
    assert_eq!(script.received(brief), [b"short"]);
    assert_eq!(script.host.counter("dropped_not_ready"), 2);

    script.put_request(hoarders[0], 1, LAST, &[1]);
    script.put_request(late, 0, FIRST, &[1; MTU]);
    script.put_request(late, 1, LAST, &[1]);
    assert_eq!(script.received(late), [[1; MTU + 1]]);
}

#[test]
fn what_is_kept_beyond_gaps_is_bounded_for_all_channels_together() {
    let mut script = Script::new();
    for number in 20..40 {
        let line = script.open(number);
        (1..1_024).for_each(|number| script.put_request(line, number, ONLY, &[1; MTU]));
        script.work();
    }
    assert!(script.host.counter("dropped_reorder_pool_full") > 0);
    assert!(script.host.counter("reorder_pool_bytes") <= 16 << 20);
}

#[test]
fn no_run_of_requests_and_answers_panics_or_leaks() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut script = Script::new();
        let line = script.open(20);
        script.host.stream(line.id).unsent = vec![vec![1; 3_000]; 30].into();
        for step in 0..100 {
            let number = (step / 3 + random.u32(..6)).wrapping_sub(2);
            let wait = RnrTimer::at_least(millis(random.u64(..3)));
            match random.u32(..40) {
                0 => script.put_request(
                    line,
                    number,
                    Opcode(random.u8(..)),
                    &vec![0; random.usize(..2 * MTU)],
                ),
                1..15 => script.put_request(line, number, ONLY, &vec![0; random.usize(..=MTU)]),
                15..30 => script.put_answer(
                    line,
                    number,
                    [Ack, SequenceError, NotReady(wait)][random.usize(..3)],
                ),
                _ => script.wait(millis(random.u64(..8))),
            }
        }
        script.wait(millis(20_000));
        script.host.assert_holds_no_memory();
    }
}

#[test]
fn an_ack_counts_the_whole_messages() {
    let mut script = Script::new();
    let line = script.open(20);
    for (number, opcode) in (0..).zip([FIRST, LAST, ONLY, FIRST]) {
        script.put_request(line, number, opcode, &[1; MTU]);
    }
    let [ack] = &script.host.work(script.now)[..] else {
        panic!("not one packet");
    };
    assert_eq!(
        Aeth::parse(&ack.bytes[Bth::BYTES..])
            .unwrap()
            .0
            .message_count,
        2
    );
}
