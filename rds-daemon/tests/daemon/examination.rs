//! What `doctor` rests on, against peers that a test plays.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::thread;

use rds_ib::{ChannelId, Endpoint, Event, Hca, ServiceId, SoftHca, Time, UdpLink};
use rds_proto::codec::{Field, Writer};
use rds_proto::limits::daemon::{
    EXAMINATION_STEP_TIME, MAX_ANSWERED_TRIALS, TRIAL_ANSWERS_PER_STEP,
};
use rds_proto::session::{SERVICE_ID, TrialQuestion, TrialRequest};
use rds_sock::DaemonClient;
use rds_sock::os::monotonic_nanos;

use crate::support::*;

#[test]
fn a_kernel_is_called_or_knocked_for_then_probed_and_its_congested_port_is_shown() {
    for kernel_is_lower in [true, false] {
        let (kernel, host) = Kernel::beside_a_host(kernel_is_lower);
        let mut client = DaemonClient::connect(Some(host.socket_path())).unwrap();
        let mut is_reached = || client.examine(kernel.ip).unwrap().outcome.is_ok();
        let _wire = thread::scope(|scope| {
            let examining = scope.spawn(&mut is_reached);
            let mut wire = kernel.answer();
            if kernel_is_lower {
                wire = kernel.call();
            }
            wire.send_map(&[5000]);
            assert!(examining.join().unwrap());
            wire
        });
        assert!(is_reached());
        assert_eq!(host.info().sessions[0].connections, 1);

        let socket = host.bind(7);
        send(&socket, b"held", kernel.at(5000));
        let held = eventually(|| host.info().sessions[0].held_ports.pop());
        assert_eq!(held.port, 5000);
    }
}

/// A host that opens trials, and keeps count of what comes of them.
struct Caller {
    hca: SoftHca<UdpLink>,
    callee: IpAddr,
    established: usize,
    answered: BTreeSet<ChannelId>,
    closed: Vec<ChannelId>,
}

fn now() -> Time {
    Time::from_nanos(monotonic_nanos())
}

impl Caller {
    fn new(from: &Host, to: &Host) -> Self {
        let addr = from.at(from.config.port);
        Self {
            hca: SoftHca::new(UdpLink::bind(addr).unwrap(), addr, 1),
            callee: to.ip(),
            established: 0,
            answered: BTreeSet::new(),
            closed: Vec::new(),
        }
    }

    fn open(&mut self) -> ChannelId {
        let endpoint = Endpoint {
            service: ServiceId(SERVICE_ID),
            private_data: TrialRequest::new(Default::default()).to_bytes(),
        };
        let path = self.hca.resolve_path(now(), self.callee).unwrap();
        let channel = self.hca.connect(now(), &endpoint, &path).unwrap();
        let before = self.established;
        self.run_until(|caller| caller.established > before);
        channel
    }

    fn ask(&mut self, channel: ChannelId) {
        let mut question = Some(TrialQuestion {
            probe_mtu: 0,
            padded: false,
        });
        self.hca.send(now(), channel, &mut |buffer| {
            let mut out = Writer::new(buffer);
            question.take().inspect(|question| out.put(question));
            out.written()
        });
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let give_up_at = now() + PATIENCE;
        while !is_done(self) {
            assert!(now() < give_up_at);
            self.hca.link_mut().set_readable(0);
            self.hca.poll(now());
            while let Some(event) = self.hca.next_event(now()) {
                match event {
                    Event::Established(_) => self.established += 1,
                    Event::Message(channel, _) => _ = self.answered.insert(channel),
                    Event::Closed(channel, _) => self.closed.push(channel),
                    _ => {}
                }
            }
            self.hca.flush(now());
            thread::yield_now();
        }
    }
}

#[test]
fn a_peer_that_opens_trials_without_end_loses_its_oldest() {
    let (here, there) = (Host::up(), Host::down());
    let mut caller = Caller::new(&there, &here);
    let opened = Vec::from_iter((0..=MAX_ANSWERED_TRIALS).map(|_| caller.open()));
    caller.run_until(|caller| !caller.closed.is_empty());
    assert_eq!(caller.closed[0], opened[0]);
    assert_eq!(here.counter("trials_displaced"), 1);
    assert_eq!(here.info().sessions, []);
}

#[test]
fn trials_that_all_keep_asking_take_turns_at_a_few_answers_a_step() {
    const STEPS: u32 = 8;
    let (here, there) = (Host::up(), Host::down());
    let mut caller = Caller::new(&there, &here);
    let count = STEPS as usize * TRIAL_ANSWERS_PER_STEP;
    let opened = Vec::from_iter((0..count).map(|_| caller.open()));

    let (began_at, mut served) = (now(), BTreeSet::new());
    let mut asking = BTreeSet::from_iter(opened);
    while served.len() < count {
        asking.iter().for_each(|&channel| caller.ask(channel));
        caller.run_until(|caller| !caller.answered.is_empty());
        asking = std::mem::take(&mut caller.answered);
        served.extend(asking.iter().copied());
    }
    let probes = here.counter("mtu_probes_sent");
    // The first may have begun before the first question.
    let steps = (now() - began_at).div_duration_f64(EXAMINATION_STEP_TIME) as u64 + 2;
    assert!(
        probes <= steps * TRIAL_ANSWERS_PER_STEP as u64,
        "{probes} in {steps}"
    );
}
