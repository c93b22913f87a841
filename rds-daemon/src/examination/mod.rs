//! Examining the way to a host, for `rds-cli doctor`. `docs/doctor.md` describes it.
//!
//! A daemon is tried on a channel of its own, a trial, so what is found is true now, and no session is
//! made or disturbed. A kernel would take a second connection for a new first, so its session is used.

mod answering;
mod call;
mod measurement;
mod size_search;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;

use rds_ib::{
    AllowList, ChannelId, CloseReason, Hca, KeyFault, MtuProbes, OpenError, PeerRules, Time,
    Transport,
};
use rds_proto::cluster::ClusterId;
use rds_proto::codec::{Field, Writer};
use rds_proto::local::{Contact, Examination, Obstacle, PacketSizes};
use rds_proto::session::{Rejection, TrialRequest, VERSION};
use rds_sock::shared::SharedMemory;

use self::answering::Answering;
use self::call::Call;
use self::measurement::Measurement;
use crate::host::Host;
use crate::limits::{EXAMINATION_CALL_TIME, EXAMINATION_STEP_TIME, SCOUT_DELAY};
use crate::linux::Kernels;
use crate::session::is_another_host;
use crate::store::StoreMemory;

type Outcome = Result<Contact, Obstacle>;

#[derive(Debug)]
enum Stage {
    Calling(Call),
    Measuring(Measurement),
    AwaitingKernel,
}

#[derive(Debug)]
struct Case {
    transport: Transport,
    began_at: Time,
    stage: Stage,
    /// What an event has decided, for the next step to act on.
    obstacle: Option<Obstacle>,
}

impl Case {
    fn channel(&self) -> Option<ChannelId> {
        match &self.stage {
            Stage::Calling(call) => call.channel,
            Stage::Measuring(measurement) => Some(measurement.channel),
            Stage::AwaitingKernel => None,
        }
    }
}

#[derive(Debug)]
pub struct Examinations {
    cluster: ClusterId,
    /// The driver limits how many.
    cases: BTreeMap<IpAddr, Case>,
    finished: VecDeque<(IpAddr, Examination)>,
    answering: Answering,
    /// Everything takes its next step together, so that the rest of the time costs one comparison.
    step_at: Option<Time>,
}

impl Examinations {
    pub fn new(cluster: ClusterId) -> Self {
        Self {
            cluster,
            cases: BTreeMap::new(),
            finished: VecDeque::new(),
            answering: Answering::default(),
            step_at: None,
        }
    }

    /// Starts on `peer`, unless that is being examined already.
    pub fn begin(&mut self, now: Time, peer: IpAddr, rules: &PeerRules) {
        let transport = rules.transport(peer);
        self.cases.entry(peer).or_insert_with(|| Case {
            transport,
            began_at: now,
            stage: if transport.is_linux() {
                Stage::AwaitingKernel
            } else {
                Stage::Calling(Call::default())
            },
            obstacle: None,
        });
        self.step_at.get_or_insert(now);
    }

    #[inline]
    pub fn next_finished(&mut self) -> Option<(IpAddr, Examination)> {
        self.finished.pop_front()
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Time> {
        self.step_at
    }

    /// The hosts that have been silent for long enough to ask ICMP why.
    pub fn silent(&self, now: Time) -> impl Iterator<Item = (IpAddr, Transport)> {
        let is_silent = move |case: &Case| match &case.stage {
            _ if now - case.began_at < SCOUT_DELAY => false,
            Stage::Calling(call) => call.key_hint.is_none(),
            Stage::Measuring(_) => false,
            Stage::AwaitingKernel => true,
        };
        let silent = self.cases.iter().filter(move |(_, case)| is_silent(case));
        silent.map(|(&peer, case)| (peer, case.transport))
    }

    /// Takes the word of the driver on a silent host.
    pub fn explain_silence(&mut self, peer: IpAddr, obstacle: Obstacle) {
        if let Some(case) = self.cases.get_mut(&peer) {
            case.obstacle.get_or_insert(obstacle);
        }
    }

    pub fn owns(&self, channel: ChannelId) -> bool {
        self.answering.owns(channel)
            || (self.cases.values()).any(|case| case.channel() == Some(channel))
    }

    fn case_of(&mut self, channel: ChannelId) -> Option<&mut Case> {
        (self.cases.values_mut()).find(|case| case.channel() == Some(channel))
    }

    pub fn on_request<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        (channel, peer): (ChannelId, IpAddr),
        request: TrialRequest,
    ) {
        let rejection = if !is_another_host(peer, host.addr) {
            Rejection::Malformed
        } else if request.cluster != self.cluster {
            Rejection::OtherCluster
        } else {
            self.step_at.get_or_insert(host.now + EXAMINATION_STEP_TIME);
            let has_displaced = self.answering.accept(host.now, hca, channel);
            host.counters.trials_displaced += u64::from(has_displaced);
            return;
        };
        hca.reject(host.now, channel, &rejection.to_bytes());
    }

    pub fn on_established(&mut self, now: Time, channel: ChannelId) {
        if let Some(case) = self.case_of(channel) {
            case.stage = Stage::Measuring(Measurement::new(now, channel));
        }
    }

    pub fn on_message(&mut self, channel: ChannelId, message: &[u8]) {
        match self.case_of(channel).map(|case| &mut case.stage) {
            Some(Stage::Measuring(measurement)) => measurement.on_message(message),
            _ => self.answering.on_message(channel, message),
        }
    }

    pub fn on_closed(&mut self, now: Time, channel: ChannelId, reason: CloseReason) {
        let Some(case) = self.case_of(channel) else {
            return self.answering.on_closed(channel);
        };
        match &mut case.stage {
            Stage::Calling(call) => case.obstacle = call.on_closed(now, reason),
            Stage::Measuring(measurement) => measurement.on_closed(reason),
            Stage::AwaitingKernel => {}
        }
    }

    #[inline]
    pub fn turn<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        kernels: &mut Kernels,
        allowed: &AllowList,
    ) {
        if self.step_at.is_some_and(|at| at <= host.now) {
            self.step(host, hca, kernels, allowed);
        }
    }

    #[cold]
    fn step<M: StoreMemory, R: SharedMemory>(
        &mut self,
        host: &mut Host<M, R>,
        hca: &mut impl Hca,
        kernels: &mut Kernels,
        allowed: &AllowList,
    ) {
        let now = host.now;
        self.answering.step(now, hca);
        self.cases.retain(|&peer, case| {
            let is_late = now - case.began_at >= EXAMINATION_CALL_TIME;
            let outcome = match (case.obstacle.take(), &mut case.stage) {
                _ if !allowed.allows(peer) => Some(Err(Obstacle::NotAllowed)),
                (Some(obstacle), _) => Some(Err(obstacle)),
                (None, Stage::Measuring(measurement)) => measurement.step(now, hca),
                (None, Stage::Calling(call)) if is_late => Some(Err(call.give_up())),
                (None, Stage::Calling(call)) => {
                    call.step(now, hca, peer, self.cluster).err().map(Err)
                }
                (None, Stage::AwaitingKernel) if is_late => Some(Err(Obstacle::Silence)),
                (None, Stage::AwaitingKernel) => kernels.examine(host, hca, peer, case.began_at),
            };
            let Some(outcome) = outcome else {
                return true;
            };
            if let Some(channel) = case.channel() {
                hca.disconnect(now, channel);
            }
            let transport = case.transport.to_string();
            (self.finished).push_back((peer, Examination { transport, outcome }));
            false
        });
        let is_busy = !self.cases.is_empty() || !self.answering.is_empty();
        self.step_at = is_busy.then(|| now + EXAMINATION_STEP_TIME);
    }
}

pub fn contact(hca: &impl Hca, channel: ChannelId, packets: PacketSizes) -> Contact {
    let stats = hca.channel_stats(channel).unwrap_or_default();
    Contact {
        round_trip_us: stats.round_trip.as_micros() as u64,
        key: stats.key.map(|key| key.0),
        packets,
    }
}

pub fn obstacle_to_opening(error: &OpenError) -> Obstacle {
    match error {
        OpenError::NoRoute { cause, .. } => Obstacle::NoRoute(cause.to_string()),
        OpenError::NotAllowed { .. } => Obstacle::NotAllowed,
        _ => Obstacle::Other(error.to_string()),
    }
}

/// What it means that a call ended so. Silence means nothing yet.
pub fn obstacle_to_calling(reason: CloseReason) -> Option<Obstacle> {
    use std::io::ErrorKind::*;
    Some(match reason {
        CloseReason::NoAnswer => return None,
        CloseReason::Rejected(data) => match Rejection::from_bytes(&data) {
            Ok(Rejection::OtherCluster) => Obstacle::OtherCluster,
            Ok(Rejection::Version { newest, oldest }) => Obstacle::SessionVersion {
                ours: VERSION,
                oldest,
                newest,
            },
            Ok(rejection) => Obstacle::Other(rejection.to_string()),
            Err(_) => Obstacle::Other(reason.to_string()),
        },
        CloseReason::VersionMismatch { ours, theirs } => {
            Obstacle::TransportVersion { ours, theirs }
        }
        CloseReason::Key(KeyFault::Unknown) => Obstacle::WrongKey,
        CloseReason::Key(KeyFault::Required) => Obstacle::NoKeyHere,
        CloseReason::Key(KeyFault::Absent) => Obstacle::NoKeyThere,
        CloseReason::OtherAddress(node) => Obstacle::AlternateOf(node),
        CloseReason::Io(ConnectionRefused) => Obstacle::PortClosed,
        CloseReason::Io(HostUnreachable | NetworkUnreachable) => Obstacle::Unreachable,
        CloseReason::Io(PermissionDenied) => Obstacle::Prohibited,
        _ => Obstacle::Other(reason.to_string()),
    })
}

/// Sends one message of a trial. Returns false if the channel cannot take it now.
fn send(
    hca: &mut impl Hca,
    now: Time,
    channel: ChannelId,
    message: &impl Field,
    padded: bool,
) -> bool {
    let mut is_sent = false;
    hca.send(now, channel, &mut |buffer| {
        if std::mem::replace(&mut is_sent, true) {
            return 0;
        }
        let mut out = Writer::new(buffer);
        out.put(message);
        if padded {
            out.claim(out.room()).fill(0);
        }
        out.written()
    });
    is_sent
}

/// Sends a probe as large as the route allows, and one of `also_mtu` unless that is zero.
fn send_probes(
    hca: &mut impl Hca,
    now: Time,
    channel: ChannelId,
    probes: Option<MtuProbes>,
    also_mtu: u32,
) {
    let Some(probes) = probes else {
        return;
    };
    hca.probe_mtu(now, channel, probes.route_mtu);
    if also_mtu != 0 {
        hca.probe_mtu(now, channel, also_mtu);
    }
}
