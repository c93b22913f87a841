use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rds_proto::datagram::SocketId;
use rds_proto::local::{
    Contact, Examination, HeldPort, Info, Obstacle, PacketSizes, SessionInfo, SessionState,
    SocketInfo, UserInfo,
};

use super::*;
use crate::commands::doctor::evidence::{Barrier, Observation, Target, Unavailable};
use crate::commands::doctor::finding::{Cause, Report, Severity};
use crate::commands::doctor::symptoms::Course;

const PEER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 2));
const ME: u32 = 1001;

fn info() -> Info {
    Info {
        addr: ([10, 0, 0, 1], 16385).into(),
        version: "1.0.0".into(),
        incarnation: 1,
        uptime_seconds: 60,
        cluster: None,
        master: Some(PEER),
        why_masterless: None,
        missing_seeds: Vec::new(),
        buffers: None,
        keys: vec![0xabcd],
        store_used_bytes: 0,
        store_capacity_bytes: 1 << 30,
        sockets: Vec::new(),
        hidden_sockets: 0,
        sessions: Vec::new(),
        counters: Vec::new(),
        users: Vec::new(),
    }
}

fn session(state: SessionState, queued_bytes: u64) -> SessionInfo {
    SessionInfo {
        peer: PEER,
        state,
        transport: "udp".into(),
        key: None,
        connections: 1,
        path: None,
        mtu: 0,
        round_trip_us: 0,
        window_bytes: 0,
        retransmissions: 0,
        queued_bytes,
        sent_bytes: 0,
        received_bytes: 0,
        last_error: Some("an old error".into()),
        is_mtu_reduced: false,
        held_ports: Vec::new(),
    }
}

fn congested(datagrams_received: u64, receive_queue_bytes: u64) -> Info {
    let socket = SocketInfo {
        port: 4000,
        id: SocketId::NONE,
        pid: 77,
        uid: ME,
        lingering: false,
        congested: true,
        send_queue_bytes: 0,
        receive_queue_bytes,
        datagrams_sent: 0,
        datagrams_received,
        bytes_sent: 0,
        bytes_received: 0,
        receive_buffer_bytes: 4 << 20,
    };
    Info {
        sockets: vec![socket],
        ..info()
    }
}

/// Three seconds of looks at a daemon, each of which finds what `look` gives for its number.
fn watch(look: impl Fn(u64) -> Info) -> Observation {
    let mut course = Course::default();
    for number in 0..30 {
        course.observe(&look(number), &look(number + 1), Duration::from_millis(100));
    }
    Observation {
        socket: "/run/rds/rds.sock".into(),
        info: look(30),
        users: look(0).users,
        symptoms: course.lasting(),
        target: None,
        examinations: BTreeMap::new(),
    }
}

fn examined(mut seen: Observation, outcome: Result<PacketSizes, Obstacle>) -> Observation {
    let outcome = outcome.map(|packets| Contact {
        round_trip_us: 120,
        key: Some(0xabcd),
        packets,
    });
    let transport = "udp".into();
    (seen.examinations).insert(PEER, Ok(Examination { transport, outcome }));
    seen
}

fn findings(daemon: Result<Observation, Unavailable>) -> Vec<Finding> {
    let names = Names {
        users: [(ME, "alice".into())].into(),
        processes: [(77, "led\x1bger".into())].into(),
    };
    diagnose(&Evidence {
        daemon,
        uid: ME,
        names,
    })
}

fn troubles(seen: Observation) -> Vec<(Severity, Cause)> {
    let findings = findings(Ok(seen)).into_iter();
    (findings.filter_map(|it| Some((it.severity, it.cause?)))).collect()
}

#[test]
fn report_names_a_ports_owner_in_harmless_text() {
    let mut seen = examined(
        watch(|_| congested(9, 4 << 20)),
        Ok(PacketSizes::Whole { mtu: 1500 }),
    );
    seen.target = Some(Target::Peer(PEER));
    assert_eq!(
        Report::new(None, findings(Ok(seen))).to_string(),
        r"ok      daemon: rdsd 1.0.0 at /run/rds/rds.sock serves 10.0.0.1:16385, with key 0000abcd
ok      store: 0 B of 1 GiB used
ok      cluster: 10.0.0.2 is the master
ok      peer: 10.0.0.2 answers over udp in 120.0 µs, with key 0000abcd
ok      MTU: packets of 1500 bytes pass both ways
FAULT   congested port: port 4000 holds its senders back, with 4 MiB unread: pid 77 (led\x1bger) of user alice (1001) is not reading
        cure: have that program read, or end it
        run here:
          ps -o pid,user,stat,wchan,args -p 77"
    );
}

#[test]
fn port_that_is_always_full_is_a_fault_only_if_it_takes_nothing() {
    assert_eq!(troubles(watch(|look| congested(look / 5, 4 << 20))), []);
    let slow = findings(Ok(watch(|look| congested(9, (4 << 20) - look))));
    assert!(
        slow.iter()
            .any(|it| it.message.ends_with("reads too slowly"))
    );

    let held = |mark| {
        let mut session = session(SessionState::Up, 100);
        session.held_ports.push(HeldPort { port: 4000, mark });
        Info {
            sessions: vec![session],
            ..info()
        }
    };
    assert_eq!(troubles(watch(|look| held(look / 5))), []);
    assert_eq!(
        troubles(watch(|_| held(7))),
        [(Severity::Fault, Cause::CongestedPort)]
    );
}

#[test]
fn session_is_judged_by_a_fresh_examination_and_by_whether_anything_waits_for_it() {
    let down = |queued| {
        watch(|_| Info {
            sessions: vec![session(SessionState::Down, queued)],
            ..info()
        })
    };
    let (silent, sound) = (Err(Obstacle::Silence), Ok(PacketSizes::Untested));
    assert_eq!(troubles(examined(down(0), sound.clone())), []);
    assert_eq!(
        troubles(examined(down(0), silent.clone())),
        [(Severity::Advice, Cause::PortFiltered)]
    );
    assert_eq!(
        troubles(examined(down(5), silent)),
        [(Severity::Fault, Cause::PortFiltered)]
    );
    assert_eq!(
        troubles(examined(down(5), sound)),
        [(Severity::Fault, Cause::SessionDown)]
    );
    assert_eq!(troubles(down(5)), [(Severity::Fault, Cause::SessionDown)]);
}

#[test]
fn master_that_has_only_just_gone_and_a_store_that_is_only_filling_are_no_faults() {
    let flapping = watch(|look| Info {
        master: (look < 25).then_some(PEER),
        ..info()
    });
    assert_eq!(troubles(flapping), []);
    let filling = watch(|_| Info {
        store_used_bytes: 450 << 20,
        ..info()
    });
    assert_eq!(troubles(filling), [(Severity::Advice, Cause::StoreFull)]);
}

#[test]
fn quota_of_sockets_leaves_out_the_askers_connection_and_is_advice_for_other_users() {
    let with = |uid, sockets| {
        let user = UserInfo {
            uid,
            sockets,
            socket_quota: Some(10),
            memory_bytes: 0,
            memory_quota_bytes: None,
            sending_bytes: 0,
            receiving_bytes: 0,
            queue_quota_bytes: None,
            waiting: false,
        };
        troubles(watch(|_| Info {
            users: vec![user.clone()],
            ..info()
        }))
    };
    assert_eq!(with(ME, 10), []);
    assert_eq!(with(ME, 11), [(Severity::Fault, Cause::UserAtQuota)]);
    assert_eq!(with(ME + 1, 10), [(Severity::Advice, Cause::UserAtQuota)]);
}

#[test]
fn path_in_a_command_stays_one_word() {
    let barrier = Barrier {
        path: "/srv/it's; $(reboot)".into(),
        is_directory: true,
        owner: 0,
        mode: 0o700,
    };
    let command = findings(Err(Unavailable::Barred(barrier)))
        .remove(0)
        .command;
    assert_eq!(
        command.unwrap(),
        r"sudo chmod a+x '/srv/it'\''s; $(reboot)'"
    );
}
