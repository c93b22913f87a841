//! A whole node, facing a peer that sends anything: in our dialect, in Linux's, or to its subnet manager.
//!
//! Each of two real nodes plays that peer to the other. So there is always a live session, with
//! credit, offsets and names that fit, for a forged frame to land in.

use rds_ib::RDMA_MESSAGE_BYTES;
use rds_proto::datagram::{Refusal, SocketId};
use rds_proto::field_enum;
use rds_proto::linux::Header;
use rds_proto::session::{ControlFrame, DataFrame, RunHeader, RunKind, SocketWatch};

use crate::Counters;
use crate::script::{Blob, Edit, encode, steps};
use crate::world::{self, Dialect, Kind, Signal, Step, Tampering, World};

field_enum! {
    #[derive(Clone, Debug)]
    enum Lie as "lie" {
        /// Changes a message, or the private data of a call or a lookup, that is yet to be sent.
        Tamper { from: u8, skip: u8, edit: Edit } = 32,
        /// A message of `bytes`, then half the square of `zeros` in zeros.
        Inject { to: u8, channel: u8, zeros: u8, bytes: Blob } = 33,
        /// A message that has passed, changed and on any channel.
        Replay { to: u8, channel: u8, age: u8, edit: Edit } = 34,
    }
}

/// Over InfiniBand, Linux takes a checksum of zero for none.
pub(crate) fn drop_checksum(dialect: Dialect, message: &mut [u8]) {
    if let Some(checksum) = message
        .get_mut(30..32)
        .filter(|_| dialect == Dialect::LinuxIb)
    {
        checksum.fill(0);
    }
}

fn tell(world: &mut World, lie: Lie) {
    world.start_stopped();
    let (to, channel, mut bytes) = match lie {
        Lie::Tamper { from, skip, edit } => {
            let skip = skip % 32;
            return world.tamperings.push(Tampering { from, skip, edit });
        }
        Lie::Inject {
            to,
            channel,
            zeros,
            bytes: Blob(bytes),
        } => (
            to,
            channel,
            [bytes, vec![0; usize::from(zeros).pow(2) / 2]].concat(),
        ),
        Lie::Replay {
            to,
            channel,
            age,
            edit,
        } => {
            let mut newest_first = world.recording.iter().flatten().rev().cycle();
            let mut bytes = newest_first.nth(age.into()).cloned().unwrap_or_default();
            drop_checksum(world.dialect, &mut bytes);
            edit.reshape(&mut bytes);
            (to, channel, bytes)
        }
    };
    if world.dialect == Dialect::LinuxIb {
        bytes.truncate(RDMA_MESSAGE_BYTES);
    }
    if let Some(id) = world.channel(to, channel) {
        let kind = Kind::Message(id, 0);
        (world.daemon(to).wire.arrived).push_back(Signal { kind, bytes });
    }
}

/// Also returns every message that the nodes sent.
pub(crate) fn record(input: &[u8]) -> (Counters, Vec<Vec<u8>>) {
    let Some((&dialect, script)) = input.split_first() else {
        return Default::default();
    };
    let mut world = World::new(Dialect::pick(dialect), &[0]);
    world.recording = Some(Vec::new());
    for step in steps(script) {
        match step {
            Step::Act(act) => world.act(act),
            Step::Own(lie) => tell(&mut world, lie),
        }
    }
    world.finish()
}

pub fn run(input: &[u8]) -> Counters {
    record(input).0
}

pub(crate) fn honest_seeds() -> Vec<Vec<u8>> {
    world::seeds::<Lie>(&[vec![]])
}

pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    crate::script::insert_step(input, seed, Step::<Lie>::is_own)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let inject = |channel, zeros, bytes| Lie::Inject {
        to: 1,
        channel,
        zeros,
        bytes: Blob(bytes),
    };
    let (port, lane, limit) = (11, 7, 1 << 20);
    let header = |kind, body_bytes, datagram_bytes| DataFrame::Run {
        header: RunHeader {
            kind,
            source_port: 50,
            destination_port: port,
            body_bytes,
            datagram_bytes,
            source: SocketId::from_bits(1),
            pin: SocketId::NONE,
        },
    };
    let watch = SocketWatch {
        socket: SocketId::from_bits(1),
        watcher_port: port,
    };
    let frames = [
        DataFrame::OpenLane { port, lane },
        DataFrame::Want { port, limit },
        DataFrame::Watch { watch },
        DataFrame::SocketClosed { watch },
        DataFrame::Unwatch { watch },
        DataFrame::AckRequest { offset: 9 },
        DataFrame::Refused {
            offset: 0,
            why: Refusal::NoSocket,
        },
        header(RunKind::Whole, 8, 0),
    ];
    let control = [
        ControlFrame::Probe,
        ControlFrame::Grant { port, lane, limit },
    ];
    let kernels = [Header::of_message(9, 50, port, 8)];
    let (from, to, edit) = (0, 1, Edit::nudge(8, 1));
    world::seeds(&[
        vec![],
        vec![Lie::Tamper {
            from,
            skip: 1,
            edit,
        }],
        vec![Lie::Replay {
            to,
            channel: 0,
            age: 2,
            edit: Edit::NONE,
        }],
        vec![
            inject(0, 0, encode(&control)),
            inject(1, 4, encode(&frames)),
        ],
        vec![inject(0, 4, encode(&kernels))],
    ])
}
