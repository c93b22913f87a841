//! A daemon stops or is killed, and the next one finds its state.

use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use rds_sock::{Error, Event, Fate, Refusal};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::assert_fails;
use crate::support::*;

/// Runs `test` with a daemon that stops cleanly, and with one that is killed.
fn stopped_and_killed(test: impl Fn(Host)) {
    test(Host::up());
    test(Host::killable());
}

#[test]
fn a_socket_keeps_its_port_id_options_watches_and_descriptor() {
    stopped_and_killed(|mut host| {
        let (socket, watched) = (host.bind(7), host.bind(8));
        let (id, descriptor) = (socket.id(), socket.as_raw_fd());
        socket.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
        socket.set_linger(MOMENT).unwrap();
        socket.watch_socket(host.at(8), watched.id()).unwrap();
        assert_reaches(&socket, &socket);
        host.restart_around(|_| assert!(!socket.is_attached()));

        assert_reaches(&socket, &socket);
        assert!(socket.is_attached());
        assert_eq!(host.socket_info(7).unwrap().id, id);
        assert_eq!((socket.id(), socket.as_raw_fd()), (id, descriptor));
        assert_eq!(socket.linger(), MOMENT);
        let closed = Event::SocketClosed {
            addr: host.at(8),
            id: watched.id(),
        };
        drop(watched);
        assert_eq!(next_event(&socket), closed);
        for _ in 0..2 {
            send(&socket, &[0; SMALLEST_BUFFER], host.at(7));
        }
        wait_until(|| host.socket_info(7).unwrap().congested);
    });
}

#[test]
fn while_the_daemon_is_away_blocking_calls_wait_and_non_blocking_ones_would_block() {
    stopped_and_killed(|mut host| {
        let (socket, eager, to) = (host.bind(7), host.bind(0), host.at(7));
        socket.set_read_timeout(None).unwrap();
        eager.set_nonblocking(true).unwrap();
        thread::scope(|scope| {
            let readers = [(); 2].map(|()| blocked(scope, || recv(&socket)));
            let senders = host.restart_around(|_| {
                assert_fails!(eager.send_to(b"", to), Error::WouldBlock);
                assert_fails!(eager.recv(&mut []), Error::WouldBlock);
                assert_fails!(eager.wait_for_room(to, Some(MOMENT)), Error::TimedOut(_));
                [(); 2].map(|()| blocked(scope, || socket.send_to(b"after", to)))
            });
            assert_eq!(
                senders.map(|sender| sender.join().unwrap().unwrap()),
                [5; 2]
            );
            assert_eq!(readers.map(|reader| reader.join().unwrap()), [b"after"; 2]);
        });
    });
}

#[test]
fn applications_asleep_in_epoll_get_going_again_and_do_not_spin_meanwhile() {
    for trigger in [Trigger::Level, Trigger::Edge] {
        stopped_and_killed(|mut host| {
            let (reader, sender, to) = (host.bind(7), host.bind(0), host.at(7));
            let (input, room) = (Poller::new(&reader, trigger), Poller::new(&sender, trigger));
            let start = Instant::now();
            let sleeps = thread::scope(|scope| {
                let reading = blocked(scope, || input.drive(|| reader.recv(&mut [0; 5])));
                let sending = host.restart_around(|_| {
                    let sending = blocked(scope, || room.drive(|| sender.send_to(b"after", to)));
                    thread::sleep(3 * MOMENT);
                    sending
                });
                [reading, sending].map(|thread| thread.join().unwrap().1)
            });
            let allowed = 10 + start.elapsed().as_millis() as u64 / 10;
            assert!(sleeps.iter().all(|&sleeps| sleeps < allowed), "{sleeps:?}");
            wait_until(|| reader.recv(&mut []).is_err() && !input.wakes_within(3 * MOMENT));
        });
    }
}

#[test]
fn unread_reports_and_datagrams_survive() {
    stopped_and_killed(|mut host| {
        let socket = host.bind(7);
        send(&socket, b"unread", host.at(7));
        let id = send(&socket, b"refused", host.at(8));
        host.await_counter("datagrams_refused", 1);
        host.restart();
        assert_eq!(failures(&socket), [(id, Fate::Refused(Refusal::NoSocket))]);
        assert_eq!(recv(&socket), b"unread");
        assert_reaches(&socket, &socket);
    });
}

#[test]
fn a_reader_that_makes_room_before_it_has_the_new_daemons_answer_gets_the_rest() {
    let mut host = Host::killable();
    let (reader, sender) = (host.bind(7), host.bind(8));
    reader.set_recv_buffer_size(SMALLEST_BUFFER).unwrap();
    for number in 0..3 {
        send(&sender, &payload(number, SMALLEST_BUFFER), host.at(7));
    }
    host.await_counter("datagrams_accepted", 3);
    host.restart();
    host.process().pause();
    // This call asks to attach, and cannot have an answer.
    assert!(reader.take_report().unwrap().is_none());
    host.process().resume();
    wait_until(|| host.socket_info(7).unwrap().congested);
    host.process().await_sleep();

    let mut buffer = [0; SMALLEST_BUFFER];
    for number in 0..3 {
        promptly(|| reader.recv_from(&mut buffer)).unwrap();
        assert!(buffer[..] == payload(number, SMALLEST_BUFFER));
    }
}

#[test]
fn a_stopped_owner_keeps_its_port_and_its_datagrams_wait() {
    stopped_and_killed(|mut host| {
        let (client, owner) = (host.bind(0), Child::echo(&host, 7));
        owner.pause();
        host.restart();
        assert_fails!(host.try_bind(7), Error::PortInUse { .. });
        send(&client, b"waiting", host.at(7));
        // Long enough for the daemon to check on the owner.
        thread::sleep(Duration::from_millis(250));
        owner.resume();
        assert_eq!(recv(&client), b"waiting");
    });
}

#[test]
fn a_dead_owners_port_is_freed_whether_it_died_before_the_new_daemon_came_or_after() {
    stopped_and_killed(|mut host| {
        let (early, late) = (Child::echo(&host, 7), Child::echo(&host, 8));
        late.pause();
        host.restart_around(|_| drop(early));
        assert_eq!(host.socket_info(7), None);
        assert!(host.socket_info(8).is_some());
        drop(late);
        wait_until(|| host.socket_info(8).is_none());
        assert_reaches(&host.bind(7), &host.bind(8));
    });
}

#[test]
fn closing_with_nothing_unstored_needs_no_daemon_and_frees_the_port() {
    stopped_and_killed(|mut host| {
        let socket = host.bind(7);
        assert_reaches(&socket, &socket);
        host.restart_around(|_| promptly(|| socket.close()).unwrap());
        eventually(|| host.try_bind(7).ok());
    });
}

#[test]
fn closing_with_datagrams_in_the_ring_waits_for_the_next_daemon_or_the_linger_time() {
    let mut host = Host::killable();
    let (patient, hasty, receiver) = (host.bind(9), host.bind(0), host.bind(7));
    hasty.set_linger(Duration::ZERO).unwrap();
    host.process().pause();
    send(&patient, b"in the ring", host.at(7));
    send(&hasty, b"given up", host.at(7));
    thread::scope(|scope| {
        let closing = host.restart_around(|_| {
            assert_fails!(hasty.close(), Error::TimedOut(None));
            blocked(scope, || patient.close())
        });
        closing.join().unwrap().unwrap();
    });
    assert_eq!(recv(&receiver), b"in the ring");
    assert_reaches(&host.bind(9), &receiver);
}

#[test]
fn a_bind_that_has_returned_survives_an_immediate_kill() {
    let mut host = Host::killable();
    for _ in 0..50 {
        let socket = host.bind(7);
        host.restart();
        assert_eq!(host.socket_info(7).map(|kept| kept.id), Some(socket.id()));
        assert_reaches(&socket, &socket);
    }
}

#[test]
fn a_process_that_is_short_of_descriptors_attaches_once_it_has_some() {
    in_own_process(|| {
        let mut host = Host::killable();
        let socket = host.bind(7);
        host.restart();
        let limit = Rlimit {
            current: Some(64),
            maximum: Some(64),
        };
        setrlimit(Resource::Nofile, limit).unwrap();
        let mut hoard: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/").ok()).collect();
        socket.set_write_timeout(Some(MOMENT)).unwrap();
        while let Err(error) = socket.send_to(b"at last", host.at(7)) {
            assert!(matches!(error, Error::TimedOut(None)), "{error}");
            hoard.pop().unwrap();
        }
        assert_eq!(recv(&socket), b"at last");
    });
}

#[test]
fn a_daemon_with_a_full_backlog_does_not_block_a_non_blocking_socket() {
    let mut host = Host::up();
    let socket = host.bind(7);
    socket.set_nonblocking(true).unwrap();
    host.restart_around(|host| {
        let stuck = UnixListener::bind(host.socket_path()).unwrap();
        rustix::net::listen(&stuck, 0).unwrap();
        let _queued = UnixStream::connect(host.socket_path()).unwrap();
        thread::scope(|scope| {
            let call = scope.spawn(|| socket.recv(&mut []));
            let start = Instant::now();
            wait_until(|| call.is_finished() || start.elapsed() > PATIENCE / 4);
            let finished = call.is_finished();
            drop(stuck);
            assert!(finished);
            assert_fails!(call.join().unwrap(), Error::WouldBlock);
        });
    });
    socket.set_nonblocking(false).unwrap();
    assert_reaches(&socket, &socket);
}
