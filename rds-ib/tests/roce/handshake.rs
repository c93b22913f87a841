//! The connection manager, against what Linux's does.

use rds_ib::{CloseReason, Event, Hca, OpenError, ServiceId};
use rds_proto::mad::*;
use rds_proto::roce::Qpn;

use crate::host::*;
use crate::script::*;

#[track_caller]
fn reason(message: CmMessage) -> u16 {
    match message.body {
        CmBody::Reject(rejection) => rejection.reason.0,
        other => panic!("{other:?} is no REJ"),
    }
}

/// Has the host call the kernel. Returns its REQ, and a REP for it.
fn call_kernel(script: &mut Script, number: u32) -> (Request, CmMessage) {
    script.from = KERNEL;
    script
        .host
        .connect(script.now, KERNEL, ServiceId::LINUX)
        .unwrap();
    let message = script.one_cm_message();
    let CmBody::Request(request) = message.body else {
        panic!("{message:?}");
    };
    let reply = Reply {
        guid: GUID,
        qpn: Qpn::new(20),
        starting_psn: FIRST_PSN,
        ack_delay: TimeCode::default(),
        rnr_retry_count: 7,
        private_data: [9; _],
    };
    (request, cm(number, message.local_id, CmBody::Reply(reply)))
}

#[test]
fn a_call_to_a_kernel_is_as_the_rdma_cm_makes_it_and_every_rep_gets_an_rtu() {
    let mut script = Script::new();
    let (request, reply) = call_kernel(&mut script, 30);
    assert_eq!((request.service, request.mtu_code), (0x0106_48ca, 3));
    assert_eq!((request.retry_count, request.rnr_retry_count), (6, 7));
    assert_eq!(request.path.ack_timeout.duration().as_nanos(), 4096 << 14);
    let header = IpHeader::parse(&request.private_data).unwrap();
    assert_eq!(
        (header.source.ip(), header.destination),
        (script.host.ip, KERNEL)
    );
    assert_eq!(request.private_data[36..], [7; 56]);
    for _ in 0..2 {
        script.put_cm(reply);
        let answer = script.one_cm_message();
        assert_eq!((answer.body, answer.remote_id), (CmBody::ReadyToUse, 30));
    }
    assert_eq!(script.host.seen.pop_front(), Some(Seen::Replied([9; _])));
    let id = script.host.established();
    assert_eq!(script.host.seen, []);

    // Had both been lost, the kernel would take no data.
    script.host.stream(id).unsent.push_back(vec![1]);
    script.wait(millis(50));
    assert_eq!(script.one_cm_message().body, CmBody::ReadyToUse);
}

#[test]
fn a_kernels_call_is_told_once_and_each_repeat_gets_the_latest_answer() {
    let mut script = Script::new();
    let (_, reply) = call_kernel(&mut script, 30);
    script.put_cm(reply);
    script.cm_messages();
    script.host.seen.clear();
    script.host.accepts = false;
    let request = Request {
        service: 0x0106_48ca,
        ..script.request(21)
    };
    let request = cm(20, 0, CmBody::Request(request));
    script.put_cm(request);
    script.put_cm(request);
    assert_eq!(script.cm_messages(), []);
    let Some(Seen::Request(id, ServiceId::LINUX, data)) = script.host.seen.pop_front() else {
        panic!("no request");
    };
    assert_eq!(data, [5; _]);
    let answer = |script: &mut Script| {
        let first = script.one_cm_message();
        script.put_cm(request);
        assert_eq!(script.one_cm_message(), first);
        first.body
    };
    script.host.hca.defer(script.now, id, millis(500));
    assert!(matches!(answer(&mut script), CmBody::Wait { .. }));
    script.host.hca.accept_with(script.now, id, &[8; _]);
    assert!(
        matches!(answer(&mut script), CmBody::Reply(reply) if reply.private_data[..56] == [8; 56])
    );
    script.host.hca.disconnect(script.now, id);
    assert!(matches!(answer(&mut script), CmBody::Reject(_)));
    assert_eq!(script.host.seen, []);
}

#[test]
fn a_rep_is_repeated_until_the_first_data_establishes() {
    let mut script = Script::new();
    let other = script.open(21);
    let (_, reply) = script.call(20);
    script.wait(millis(25));
    assert_eq!(script.one_cm_message().body, CmBody::Reply(reply));
    let mut line = Line {
        host_qpn: reply.qpn,
        host_psn: reply.starting_psn,
        ..other
    };
    script.put_request(line, 0, ONLY, b"early");
    script.wait(millis(5_000));
    line.id = script.host.established();
    assert_eq!(script.received(line), [b"early"]);
    assert_eq!(script.cm_messages(), []);
}

#[test]
fn an_address_that_never_completed_a_handshake_gets_one_answer_for_each_request() {
    let mut script = Script::new();
    let first = script.call(20);
    script.wait(millis(1_000));
    assert_eq!(script.cm_messages(), []);
    assert_eq!(script.call(20), first);
    script.wait(millis(10_000));
    assert_eq!(script.cm_messages(), []);
    assert_eq!(script.host.counter("channels"), 0);
    assert_eq!(script.host.hca.next_deadline(), None);
}

#[test]
fn a_flawed_request_is_rejected_for_its_flaw_and_never_told() {
    type Flaw = fn(&mut Request);
    let cases: [(Flaw, u16); 9] = [
        (|request| request.service += 1, 8),
        (|request| request.service = 0x0111_0007, 8),
        // Of the other dialect.
        (|request| request.service = 0x0106_48ca, 8),
        (|request| request.path.local = STRANGER, 12),
        (|request| request.path.remote = STRANGER, 12),
        (|request| request.private_data[0] = 0x10, 5),
        (|request| request.mtu_code = 4, 26),
        (|request| request.mtu_code = 0, 26),
        (|request| request.mtu_code = 15, 26),
    ];
    let mut script = Script::new();
    script.host.accepts = false;
    for (flaw, expected) in cases {
        let mut request = script.request(20);
        flaw(&mut request);
        script.put_cm(cm(20, 0, CmBody::Request(request)));
        let answer = script.one_cm_message();
        assert_eq!((reason(answer), answer.remote_id), (expected, 20));
    }
    let request = cm(20, 0, CmBody::Request(script.request(20)));
    script.put_cm(CmMessage {
        class_version: 1,
        ..request
    });
    assert_eq!(reason(script.one_cm_message()), 31);
    assert_eq!(script.host.counter("dropped_wrong_version"), 1);

    script.from = STRANGER;
    script.put_cm(cm(20, 0, CmBody::Request(script.request(20))));
    assert_eq!(script.cm_messages(), []);
    assert_eq!(script.host.counter("dropped_other_transport"), 2);
    assert_eq!(
        (script.host.seen.len(), script.host.counter("channels")),
        (0, 0)
    );
    for (peer, service) in [
        (STRANGER, SERVICE),
        (KERNEL, SERVICE),
        (PEER, ServiceId::LINUX),
    ] {
        let refusal = script.host.connect(script.now, peer, service);
        assert!(matches!(refusal, Err(OpenError::NoRoute { .. })));
    }
}

#[test]
fn a_queue_pair_that_is_offered_again_ends_its_stale_channel() {
    let mut script = Script::new();
    let line = script.open(20);
    script.put_cm(cm(21, 0, CmBody::Request(script.request(20))));
    let [dreq, rej] = script.cm_messages()[..] else {
        panic!("not two messages");
    };
    assert!(matches!(dreq.body, CmBody::DisconnectRequest { .. }) && dreq.remote_id == 20);
    assert_eq!(reason(rej), 10);
    assert_eq!(
        script.host.seen,
        [Seen::Closed(line.id, CloseReason::Disconnected)]
    );
    script.put_cm(cm(22, 0, CmBody::Request(script.request(20))));
    assert!(matches!(script.one_cm_message().body, CmBody::Reply(_)));

    let mut script = Script::new();
    for number in [30, 31] {
        script.host.seen.clear();
        let (_, reply) = call_kernel(&mut script, number);
        script.put_cm(reply);
        script.cm_messages();
    }
    assert!(matches!(
        script.host.seen[1],
        Seen::Closed(_, CloseReason::Refused(10))
    ));
    assert_eq!(script.host.counter("channels"), 0);
}

#[test]
fn a_dreq_must_name_the_queue_pair_and_is_answered_even_when_unknown() {
    let mut script = Script::new();
    let line = script.open(20);
    let dreq = |qpn| cm(20, line.host_id, CmBody::DisconnectRequest { qpn });
    script.put_cm(dreq(Qpn::new(5)));
    assert_eq!((script.cm_messages().len(), script.host.seen.len()), (0, 0));
    for _ in 0..2 {
        script.put_cm(dreq(line.host_qpn));
        assert_eq!(
            script.one_cm_message(),
            cm(line.host_id, 20, CmBody::DisconnectReply)
        );
        script.wait(millis(5_000));
    }
    assert_eq!(script.host.counter("dropped_unknown_communication_id"), 1);
    assert_eq!(
        script.host.seen,
        [Seen::Closed(line.id, CloseReason::Disconnected)]
    );
}

#[test]
fn our_dreq_is_repeated_until_its_drep() {
    let mut script = Script::new();
    let line = script.open(20);
    script.host.hca.disconnect(script.now, line.id);
    script.put_request(line, 0, ONLY, b"late");
    script.wait(millis(70));
    assert_eq!(script.cm_messages().len(), 3);
    script.put_cm(cm(20, line.host_id, CmBody::DisconnectReply));
    script.wait(millis(5_000));
    assert_eq!(
        (script.cm_messages().len(), script.host.hca.next_deadline()),
        (0, None)
    );
    assert_eq!(script.host.counter("dropped_not_established"), 1);
}

#[test]
fn another_start_has_another_guid_and_other_ids() {
    let [first, second] = [1, 2].map(|seed| {
        let mut script = Script::new();
        script.host = Host::new("192.0.2.1", 1500, &["192.0.2.2=roce"], seed);
        let (id, reply) = script.call(20);
        [reply.guid, id.into(), reply.qpn.get().into()]
    });
    assert!(first.iter().zip(second).all(|(&one, other)| one != other));
}

#[test]
fn floods_of_requests_displace_the_oldest_and_get_few_answers() {
    let mut script = Script::new();
    let line = script.open(19);
    for number in 20..10_020 {
        script.put_cm(cm(number, 0, CmBody::Request(script.request(number))));
        script.put_cm(cm(number, 0, CmBody::ReadyToUse));
    }
    script.work();
    assert_eq!(script.host.counter("half_open"), 4_096);
    assert_eq!(script.host.counter("half_open_displaced"), 10_000 - 4_096);
    assert_eq!(script.host.counter("rejects_sent"), 256);
    // Only the later of those that were displaced are remembered, so the first is new again.
    for (number, more) in [(5_000, 0), (20, 1)] {
        script.put_cm(cm(number, 0, CmBody::Request(script.request(number))));
        script.work();
        assert_eq!(
            script.host.counter("half_open_displaced"),
            10_000 - 4_096 + more
        );
    }
    script.wait(millis(10_000));
    assert_eq!(
        (
            script.host.counter("channels"),
            script.host.hca.next_deadline()
        ),
        (1, None)
    );
    script.put_request(line, 0, ONLY, b"alive");
    assert_eq!(script.received(line), [b"alive"]);
}

#[test]
fn a_lookup_is_sidr_in_the_udp_port_space() {
    let mut script = Script::new();
    (script.host.hca.look_up(script.now, PEER, SERVICE, &[1; _])).unwrap();
    let question = script.one_cm_message();
    let CmBody::Lookup(request) = question.body else {
        panic!("{question:?}");
    };
    assert_eq!(
        (request.service, &request.private_data[36..164]),
        (0x0111_0007, &[1; 128][..])
    );

    // The host is asked its own question, and hears its own answer.
    script.put_cm(question);
    script.work();
    let Some(Seen::Lookup(from, data)) = script.host.seen.pop_front() else {
        panic!("no lookup");
    };
    assert_eq!(data, [1; _]);
    (script.host.hca).answer_lookup(script.now, from, None, &[2; _]);
    let answer = script.one_cm_message();
    assert_eq!(answer.transaction, question.transaction);
    for (from, told) in [(KERNEL, 0), (PEER, 1), (PEER, 1)] {
        script.from = from;
        script.put_cm(answer);
        script.work();
        assert_eq!(script.host.seen.len(), told);
    }
    assert_eq!(script.host.seen, [Seen::LookedUp(Some((None, [2; _])))]);
}

#[test]
fn a_caller_asks_anew_for_each_smaller_mtu_and_then_gives_up() {
    let mut script = Script::new();
    let id = script.host.connect(script.now, PEER, SERVICE).unwrap();
    for code in [3, 2, 1] {
        let message = script.one_cm_message();
        assert!(matches!(message.body, CmBody::Request(request) if request.mtu_code == code));
        let rejection = Rejection::new(Subject::Request, RejectReason::INVALID_MTU, &[]);
        // The second is for a request that is no longer made.
        (0..2).for_each(|_| script.put_cm(cm(0, message.local_id, CmBody::Reject(rejection))));
    }
    assert_eq!(script.cm_messages(), []);
    assert_eq!(
        script.host.seen,
        [Seen::Closed(id, CloseReason::Refused(26))]
    );
}

#[test]
fn lookups_past_the_limit_are_refused_until_some_end() {
    let mut script = Script::new();
    let ask = |script: &mut Script| script.host.hca.look_up(script.now, PEER, SERVICE, &[1; _]);
    assert!((0..4_096).all(|_| ask(&mut script).is_ok()));
    assert!(matches!(
        ask(&mut script),
        Err(OpenError::TooManyLookups { limit: 4_096 })
    ));
    script.wait(millis(3_500));
    assert_eq!(script.host.seen, vec![Seen::LookedUp(None); 4_096]);
    assert!(ask(&mut script).is_ok());
}

#[test]
fn a_consumer_that_dislikes_the_reply_and_disconnects_hears_no_more() {
    let mut script = Script::new();
    let (_, reply) = call_kernel(&mut script, 30);
    script.put_cm(reply);
    let (hca, now) = (&mut script.host.hca, script.now);
    hca.poll(now);
    let Some(Event::Replied(id, _)) = hca.next_event(now) else {
        panic!("no reply");
    };
    hca.disconnect(now, id);
    script.wait(millis(10_000));
    assert_eq!(script.host.seen, []);
}
