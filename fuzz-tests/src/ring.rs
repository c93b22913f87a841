//! The daemon's side of sockets whose clients write anything, anywhere in their mappings, between
//! turns. An honest socket beside them streams to both hosts, and must lose nothing.

use std::sync::atomic::Ordering::Relaxed;

use rds_proto::field_enum;
use rds_sock::shared::{SharedMemory, Word, layout};

use crate::Counters;
use crate::script::{Blob, Change, Edit, pick, steps};
use crate::world::{self, Client, Dialect, Step, World, route};

field_enum! {
    /// Only the last can reach everywhere. The others lead the fuzzer to what the daemon reads.
    #[derive(Clone, Copy, Debug)]
    enum Place as "place" {
        Setting { word: u8 } = 0,
        RingWord { ring: u8, word: u8 } = 1,
        Route { route: u8, word: u8 } = 2,
        BeforeTail { words: u8 } = 3,
        Anywhere { word: u32 } = 4,
    }
}

field_enum! {
    #[derive(Clone, Debug)]
    enum Abuse as "abuse" {
        Scribble { client: u8, place: Place, edit: Edit } = 32,
        /// A record that is framed well, and holds anything.
        Record { client: u8, route: u8, kind: u8, body: Blob } = 33,
        /// Offers its memory, as it now is, for another socket.
        Adopt { client: u8 } = 34,
    }
}

impl Place {
    fn word(self, client: &Client) -> Word {
        use layout::*;
        match self {
            Self::Setting { word } => {
                let words = [
                    ATTENTION,
                    RECEIVE_BUFFER,
                    LINGER_MS,
                    ATTACHMENTS,
                    READ_BYTES,
                    READ_DATAGRAMS,
                    SETTLED_BYTES,
                    NAME_CHANGES,
                    GROUP_BUDGET,
                ];
                pick(&words, word)
            }
            Self::RingWord { ring, word } => {
                let ring = pick(&[SEND, RECEIVE, REPORTS], ring);
                let words = [
                    ring.tail(),
                    ring.head(),
                    ring.closed(),
                    ring.claim(),
                    ring.trimming(),
                ];
                pick(&words, word)
            }
            Self::Route { route: index, word } => {
                Word(route(index).1.destination() + usize::from(word % 8) * 8)
            }
            Self::BeforeTail { words } => {
                let position = client.ring.tail().wrapping_sub(8 * u64::from(words));
                Word(SEND.data + position as usize % SEND.capacity)
            }
            Self::Anywhere { word } => Word(word as usize * 8 % TOTAL_BYTES),
        }
    }
}

fn commit(world: &mut World, abuse: Abuse) -> Option<()> {
    world.start_stopped();
    world.has_sound_rings = false;
    match abuse {
        Abuse::Scribble {
            client,
            place,
            edit,
        } => {
            let client = world.client(client)?;
            let word = place.word(client);
            let mut bytes = client.memory.load(word, Relaxed).to_be_bytes();
            edit.apply(&mut bytes);
            (client.memory).store(word, u64::from_be_bytes(bytes), Relaxed);
        }
        Abuse::Record {
            client,
            route,
            kind,
            body,
        } => world.put(client, u32::from(route) << 16 | u32::from(kind), &body.0),
        Abuse::Adopt { client: index } => {
            let memory = world.client(index)?.memory.clone();
            let node = &mut world.daemon(World::host_of(index)).node;
            let (id, _) = node
                .adopt(0, world::owner(world::SCRIPTED_USER), memory)
                .ok()?;
            world.client(index)?.id = id;
        }
    }
    Some(())
}

pub fn run(input: &[u8]) -> Counters {
    let Some((&dialect, script)) = input.split_first() else {
        return Counters::new();
    };
    let dialect = Dialect::pick(dialect);
    let mut world = World::new(dialect, if dialect.is_ours() { &[0, 1] } else { &[0] });
    for step in steps(script) {
        match step {
            Step::Act(act) => world.act(act),
            Step::Own(abuse) => _ = commit(&mut world, abuse),
        }
    }
    world.finish().0
}

pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    crate::script::insert_step(input, seed, Step::<Abuse>::is_own)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let scribble = |client, place, by| Abuse::Scribble {
        client,
        place,
        edit: Edit {
            at: 0,
            log_width: 3,
            change: Change::NearZero { by },
        },
    };
    let record = Abuse::Record {
        client: 0,
        route: 4,
        kind: 1,
        body: Blob(vec![1; 24]),
    };
    world::seeds(&[
        vec![scribble(0, Place::BeforeTail { words: 2 }, 1)],
        vec![scribble(2, Place::RingWord { ring: 1, word: 1 }, 248)],
        vec![scribble(0, Place::Route { route: 4, word: 6 }, 255), record],
        vec![
            scribble(0, Place::Setting { word: 6 }, 8),
            Abuse::Adopt { client: 0 },
        ],
    ])
}
