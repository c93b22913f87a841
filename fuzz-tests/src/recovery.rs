//! A real state file, damaged: the node must refuse it, or else run.
//!
//! The script builds the state. It may mend the checksums after its damage, so as to get past them.

use rds_daemon::internal::StoreMemory;
use rds_proto::field_enum;

use crate::script::{Edit, pick, steps};
use crate::world::{self, Dialect, Step, World};
use crate::{Counters, forgery};

field_enum! {
    #[derive(Clone, Copy, Debug)]
    enum Part as "part" {
        Record { index: u8 } = 0,
        /// The bytes of a chunk from where its queue starts.
        Queue { index: u8 } = 1,
        /// A record's bytes over another's.
        Duplicate { index: u8, onto: u8 } = 2,
        /// The header, the links, the seals or the records, without regard to their form.
        Table { index: u8 } = 3,
    }
}

field_enum! {
    #[derive(Clone, Copy, Debug)]
    enum Damage as "damage" {
        /// Kills the daemon if it is running. The next act starts another.
        Spoil { host: u8, mend: bool, part: Part, edit: Edit } = 32,
    }
}

fn spoil(file: &mut impl StoreMemory, part: Part, edit: Edit) {
    let (records, queues) = (forgery::records(file), forgery::queued_bytes(file));
    let any = |ranges: &[std::ops::Range<usize>], index: u8| {
        (!ranges.is_empty()).then(|| ranges[usize::from(index) % ranges.len()].clone())
    };
    let range = match part {
        Part::Record { index } => any(&records, index),
        Part::Queue { index } => any(&queues, index),
        Part::Duplicate { index, onto } => {
            (any(&records, index).zip(any(&records, onto))).map(|(from, onto)| {
                let body = file.bytes(from).to_vec();
                file.bytes_mut(onto.clone()).copy_from_slice(&body);
                onto
            })
        }
        Part::Table { index } => {
            let (start, len) = pick(&forgery::tables(file), index);
            Some(start..start + len)
        }
    };
    if let Some(range) = range {
        edit.apply(file.bytes_mut(range));
    }
}

pub fn run(input: &[u8]) -> Counters {
    let Some((&dialect, script)) = input.split_first() else {
        return Counters::new();
    };
    let mut world = World::new(Dialect::pick(dialect), &[]);
    for step in steps(script) {
        match step {
            Step::Act(act) => world.act(act),
            Step::Own(Damage::Spoil {
                host,
                mend,
                part,
                edit,
            }) => {
                let mut file = world.seize_store(host);
                spoil(&mut file, part, edit);
                if mend {
                    forgery::mend(&mut file);
                }
            }
        }
    }
    world.finish().0
}

pub fn mutate(input: &[u8], seed: u64) -> Vec<u8> {
    crate::script::insert_step(input, seed, Step::<Damage>::is_own)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let spoil = |host, mend, part, at| {
        let edit = Edit::nudge(at, 1);
        vec![Damage::Spoil {
            host,
            mend,
            part,
            edit,
        }]
    };
    world::seeds(&[
        spoil(0, true, Part::Record { index: 5 }, 60),
        spoil(1, true, Part::Record { index: 4 }, 40),
        spoil(0, true, Part::Queue { index: 1 }, 30),
        spoil(1, true, Part::Duplicate { index: 3, onto: 2 }, 8),
        spoil(0, false, Part::Table { index: 3 }, 20),
    ])
}
