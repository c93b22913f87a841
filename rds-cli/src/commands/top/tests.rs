use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use insta::assert_snapshot;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode::{self, Char, Down, End, Enter, Left, PageUp, Right, Tab};

use super::columns::SortKey;
use super::controls::Controls;
use super::draw;
use super::model::{HISTORY_SAMPLES, Model};
use super::monitor::Monitor;
use super::sampler::Sample;
use crate::commands::info::samples::{bare, session, socket, troubled};
use crate::commands::info::view::Node;
use crate::failure::Failure;

const SECOND: Duration = Duration::from_secs(1);

struct Top {
    now: Instant,
    monitor: Monitor,
    controls: Controls,
}

impl Top {
    /// Has seen one of `samples` each second.
    fn after(samples: impl IntoIterator<Item = Node>) -> Self {
        let now = Instant::now();
        let mut top = Self {
            now,
            monitor: Monitor::new(SECOND, now),
            controls: Controls::new(SortKey::State, false),
        };
        samples.into_iter().for_each(|node| top.see(node));
        top
    }

    fn see(&mut self, node: Node) {
        self.now += SECOND;
        let taken = self.now;
        self.monitor
            .take(Ok(Sample { taken, node }.into()))
            .unwrap();
    }

    fn model(&self) -> &Model {
        self.monitor.model().unwrap()
    }

    fn press(&mut self, keys: &[KeyCode]) -> &mut Self {
        for &key in keys {
            self.controls.press(key, self.monitor.model().unwrap());
        }
        self
    }

    fn screen(&mut self, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let (monitor, controls) = (&self.monitor, &mut self.controls);
        let drawn =
            terminal.draw(|frame| draw::all(frame.buffer_mut(), monitor, controls, self.now));
        drawn.unwrap();
        terminal.backend().to_string()
    }

    fn selected_peer(&mut self) -> String {
        let peers = &self.monitor.model().unwrap().peers;
        let (rows, index) = self.controls.peers.locate(peers);
        rows[index].id.clone()
    }
}

/// A thousand peers with long addresses, and as many sockets. The later ones are the busier.
fn crowded(second: u64) -> Node {
    let address = |host| Ipv6Addr::new(0x2001, 0xdb8, 0x85a3, 0x8d3, 0x1319, 0x8a2e, 0x370, host);
    let sent = |index| u64::from(index) * 1000 * second;
    Node {
        sessions: Vec::from_iter((1..=1000).map(|it| session(address(it), sent(it)))),
        sockets: Vec::from_iter((1..=1000).map(|it| socket(4000 + it, "worker", sent(it)))),
        ..bare(second)
    }
}

#[test]
fn troubled_host() {
    let mut top = Top::after((0..30).map(troubled));
    assert_snapshot!("troubled", top.screen(80, 24));
    assert_snapshot!("troubled_wide", top.screen(132, 20));
    assert_snapshot!("troubled_small", top.screen(40, 8));
    assert_snapshot!("one_peer", top.press(&[Down, Enter]).screen(80, 24));
    assert_snapshot!(
        "one_socket",
        top.press(&[Tab, Left]).press(&[Char('r')]).screen(80, 24)
    );
}

#[test]
fn host_whose_sockets_are_all_hidden() {
    let hiding = |second| Node {
        hidden_sockets: 7,
        ..bare(second)
    };
    assert_snapshot!("hidden", Top::after((0..2).map(hiding)).screen(80, 12));
}

#[test]
fn thousand_rows_scroll() {
    let mut top = Top::after((0..3).map(crowded));
    top.screen(80, 24);
    assert_snapshot!("crowded", top.press(&[End, PageUp]).screen(80, 24));
}

#[test]
fn daemon_that_is_silent_or_gone_is_told_of_until_it_is_back() {
    let mut top = Top::after((0..10).map(troubled));
    top.now += 3 * SECOND;
    assert!(top.screen(80, 24).contains("may be paused"));
    top.monitor
        .take(Err(Failure::new("no daemon at /run/rds/rds.sock")))
        .unwrap();
    assert_snapshot!("away", top.screen(80, 12));
    top.see(troubled(13));
    assert!(!top.screen(80, 24).contains("NO DAEMON"));
    let known = Vec::from_iter(top.model().history.newest_first().map(|it| it.is_some()));
    assert_eq!(known[..5], [true, false, false, false, true]);
    assert_eq!(
        top.model()
            .rates
            .as_ref()
            .unwrap()
            .network
            .retransmissions_per_s,
        40.0
    );
}

#[test]
fn any_size_can_be_drawn_and_a_single_line_tells_the_trouble() {
    let mut tops = [
        Top::after((0..3).map(troubled)),
        Top::after([bare(0)]),
        Top::after([]),
    ];
    for top in &mut tops {
        for width in [1, 2, 7, 20, 60] {
            for height in [1, 2, 3, 5, 8, 12, 20] {
                top.screen(width, height);
            }
        }
    }
    assert!(tops[0].screen(500, 100).contains("did not answer"));
    assert_eq!(tops[0].screen(11, 1), "\"1 peer down\"\n");
}

#[test]
fn restarted_daemon_gives_no_rate_until_its_second_sample() {
    let young = |second| Node {
        uptime_seconds: second,
        ..troubled(second)
    };
    let reborn = |second| Node {
        incarnation: "another".into(),
        ..troubled(second)
    };
    for [first, second] in [[0, 1].map(young), [6, 7].map(reborn)] {
        let mut top = Top::after([troubled(5), first]);
        assert!(top.model().rates.is_none() && top.model().peers[0].rates.is_none());
        top.see(second);
        assert_eq!(
            top.model().rates.as_ref().unwrap().drops_per_s["dropped_bad_tag"],
            3.0
        );
    }
}

#[test]
fn counts_that_start_afresh_make_no_spike() {
    let mut after = troubled(101);
    let lossy = &mut after.sessions[1];
    (lossy.connections, lossy.retransmissions, lossy.sent_bytes) = (2, 7, lossy.sent_bytes / 2);
    after.sockets[0].id = "the port's next owner".into();
    let top = Top::after([troubled(100), after]);
    let rates = top.model().peers[1].rates.unwrap();
    assert_eq!(
        (rates.retransmissions_per_s, rates.sent_bytes_per_s),
        (7.0, 0.0)
    );
    assert!(top.model().sockets[0].rates.is_none());
}

#[test]
fn history_is_bounded_and_ends_with_its_row() {
    let mut top = Top::after((0..200).map(troubled));
    top.now += 1_000_000 * SECOND;
    top.see(troubled(200));
    assert_eq!(
        top.model().peers[0].history.newest_first().count(),
        HISTORY_SAMPLES
    );
    top.see(bare(201));
    top.see(troubled(202));
    assert_eq!(top.model().peers[0].history.newest_first().count(), 1);
}

#[test]
fn each_key_puts_its_own_row_first() {
    let mut top = Top::after((0..3).map(troubled));
    // State, out, in, round trip, resent, queued, and round to the address.
    for host in [4, 2, 2, 3, 3, 4, 2] {
        assert_eq!(
            top.selected_peer(),
            Ipv4Addr::new(10, 0, 0, host).to_string()
        );
        top.press(&[Right]);
    }
    top.controls = Controls::new(SortKey::Rtt, true);
    assert_eq!(top.selected_peer(), "10.0.0.4");
}

#[test]
fn selection_follows_its_row_and_outlives_it() {
    let mut top = Top::after((0..3).map(troubled));
    assert_eq!(top.press(&[End]).selected_peer(), "10.0.0.2");
    let mut node = troubled(3);
    node.sessions[0].state = node.sessions[2].state;
    top.see(node);
    assert_eq!(top.selected_peer(), "10.0.0.2");
    let mut node = troubled(4);
    node.sessions.drain(..2);
    top.see(node);
    assert_eq!(top.selected_peer(), "10.0.0.4");
}

#[test]
fn peer_is_blocked_only_when_its_port_has_taken_nothing_for_a_whole_interval() {
    let mut top = Top::after((0..3).map(troubled));
    assert!(!top.screen(80, 24).contains("BLOCKED"));
    let mut node = troubled(3);
    node.sessions[1].held_ports[0].mark = 2;
    top.see(node);
    let screen = top.press(&[Down]).screen(80, 24);
    for part in [
        "1 peer blocked",
        "10.0.0.3 BLOCKED",
        "port 4000 takes nothing",
    ] {
        assert!(screen.contains(part), "no {part:?} in {screen}");
    }
}
