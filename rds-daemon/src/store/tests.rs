use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::ops::Range;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rds_proto::datagram::SocketId;
use rds_proto::session::{RunHeader, RunKind};

use super::saved::{Saved, SavedPartial};
use super::*;

const CAPACITY: u64 = 16 << 20;

/// Memory that outlives its store, on a file system with `room` bytes left.
#[derive(Debug)]
struct Disk {
    bytes: Vec<u8>,
    room: usize,
    keeper: Rc<RefCell<Vec<u8>>>,
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.keeper.replace(std::mem::take(&mut self.bytes));
    }
}

impl StoreMemory for Disk {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.bytes[range]
    }

    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        &mut self.bytes[range]
    }

    fn store_word(&mut self, offset: usize, value: u64) {
        self.bytes[offset..][..8].copy_from_slice(&value.to_le_bytes());
    }

    fn back(&mut self, range: Range<usize>) -> bool {
        self.room
            .checked_sub(range.len())
            .map(|room| self.room = room)
            .is_some()
    }

    fn discard(&mut self, range: Range<usize>) {
        self.bytes[range]
            .iter_mut()
            .step_by(4096)
            .take(64)
            .for_each(|byte| *byte = 0);
    }
}

struct File(Rc<RefCell<Vec<u8>>>);

impl File {
    fn new() -> Self {
        Self(Rc::new(RefCell::new(vec![0; store_file_bytes(CAPACITY)])))
    }

    fn try_open(&self, room: usize) -> Result<(Store<Disk>, RecordId, Queue), Damage> {
        let disk = Disk {
            bytes: self.0.take(),
            room,
            keeper: self.0.clone(),
        };
        let (mut store, records) = Store::open(disk, CAPACITY)?;
        let (id, queue) = match records[..] {
            [(id, Saved::Partial { partial })] => (id, partial.bytes),
            [] => (store.new_record(Claim::Modest).unwrap(), Queue::default()),
            _ => panic!("unexpected records: {records:?}"),
        };
        store.adopt(&queue)?;
        store.finish_recovery();
        Ok((store, id, queue))
    }

    fn open(&self) -> (Store<Disk>, RecordId, Queue) {
        self.try_open(usize::MAX).unwrap()
    }
}

fn holding(bytes: Queue) -> Saved {
    let first = RunHeader {
        kind: RunKind::First,
        source_port: 2,
        destination_port: 3,
        body_bytes: 4,
        datagram_bytes: 5,
        source: SocketId::NONE,
        pin: SocketId::NONE,
    };
    Saved::Partial {
        partial: SavedPartial {
            peer: Ipv4Addr::LOCALHOST.into(),
            first,
            bytes,
        },
    }
}

fn contents(store: &Store<Disk>, queue: &Queue) -> Vec<u8> {
    let mut bytes = vec![0; queue.len() as usize];
    store.read(queue, &mut queue.front(), &mut bytes);
    bytes
}

#[derive(Clone, Debug)]
enum Step {
    Append(usize),
    Pop(usize),
    Put,
    Commit,
    Trim,
    Crash,
}

fn step() -> impl Strategy<Value = Step> {
    let size = || prop_oneof![0..100usize, 0..50_000usize, Just(BLOCK_BYTES)];
    prop_oneof![
        3 => size().prop_map(Step::Append),
        3 => size().prop_map(Step::Pop),
        1 => Just(Step::Put),
        2 => Just(Step::Commit),
        1 => Just(Step::Trim),
        1 => Just(Step::Crash),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_crash_leaves_exactly_the_last_commit(steps in prop::collection::vec(step(), 1..80)) {
        let file = File::new();
        let (mut store, mut id, mut queue) = file.open();
        let (mut model, mut committed) = (VecDeque::new(), VecDeque::new());
        let mut random = fastrand::Rng::with_seed(7);
        for step in steps {
            match step {
                Step::Append(len) => {
                    let mut bytes = vec![0; len];
                    random.fill(&mut bytes);
                    store.check_room(len as u64, Claim::Modest).unwrap();
                    store.append(&mut queue, &bytes);
                    model.extend(bytes);
                }
                Step::Pop(len) => {
                    let end = queue.start() + model.drain(..len.min(model.len())).count() as u64;
                    store.pop_to(&mut queue, end);
                }
                Step::Put => store.put(id, &holding(queue)),
                Step::Commit => {
                    store.put(id, &holding(queue));
                    store.commit();
                    committed = model.clone();
                    let spanned = queue.end().div_ceil(BLOCK_BYTES as u64) - queue.start() / BLOCK_BYTES as u64;
                    let expected = if queue.is_empty() { 0 } else { spanned * BLOCK_BYTES as u64 };
                    prop_assert_eq!(store.used_bytes(), expected);
                }
                Step::Trim => drop(store.trim()),
                Step::Crash => {
                    drop(store);
                    (store, id, queue) = file.open();
                    model = committed.clone();
                }
            }
            prop_assert!(model == contents(&store, &queue));
        }
    }
}

/// Appends until `claim` is refused, and returns the queue's length.
fn fill(store: &mut Store<Disk>, queue: &mut Queue, claim: Claim) -> u64 {
    while store.check_room(BLOCK_BYTES as u64, claim).is_ok() {
        store.append(queue, &[1; BLOCK_BYTES]);
    }
    queue.len()
}

#[test]
fn each_claim_leaves_room_for_the_more_urgent_ones() {
    for file_system_room in [usize::MAX, 5 << 20] {
        let file = File::new();
        let (mut store, _, mut queue) = file.try_open(file_system_room).unwrap();
        let reached = [Claim::Modest, Claim::Promised, Claim::Ledger]
            .map(|claim| fill(&mut store, &mut queue, claim));
        assert!(
            0 < reached[0] && reached[0] < reached[1] && reached[1] < reached[2],
            "{reached:?}"
        );
        assert!(reached[2] <= CAPACITY.min(file_system_room as u64));
    }
}

#[test]
fn promised_room_is_kept_from_new_data() {
    let file = File::new();
    let (mut store, _, mut queue) = file.open();
    store.promise(CAPACITY / 4);
    assert!(fill(&mut store, &mut queue, Claim::Bulk) <= CAPACITY / 4);
}

#[test]
fn a_damaged_or_newer_store_is_refused() {
    let record = Geometry::with_capacity(CAPACITY).records;
    let cases = [
        (header::MAGIC, Damage::Broken("it is not a state file")),
        (header::VERSION, Damage::Version(FORMAT_VERSION ^ 2)),
        (
            header::CHUNK_COUNT,
            Damage::Broken("the file's size is not the one in its header"),
        ),
        (
            header::COMMITTED,
            Damage::Broken("its records are not those of its last commit"),
        ),
        (record + 40, Damage::Broken("a record fails its checksum")),
        (
            Geometry::LINKS,
            Damage::Broken("a queue's chain misses its last chunk"),
        ),
    ];
    for (offset, damage) in cases {
        let file = File::new();
        let (mut store, id, mut queue) = file.open();
        store.check_room(0, Claim::Ledger).unwrap();
        store.append(&mut queue, &[1; BLOCK_BYTES + 1]);
        store.put(id, &holding(queue));
        store.commit();
        drop(store);
        file.0.borrow_mut()[offset] ^= 2;
        assert_eq!(file.try_open(usize::MAX).err(), Some(damage));
    }
}

#[test]
fn a_wiped_header_or_record_does_not_pass_for_an_empty_store() {
    let record = Geometry::with_capacity(CAPACITY).records;
    let count = header::RECORD_COUNT;
    for wiped in [0..4096, count..count + 8, record..record + 4096] {
        let file = File::new();
        let (mut store, id, queue) = file.open();
        store.put(id, &holding(queue));
        store.commit();
        drop(store);
        file.0.borrow_mut()[wiped.clone()].fill(0);
        assert!(
            matches!(file.try_open(usize::MAX), Err(Damage::Broken(_))),
            "{wiped:?}"
        );
    }
}
