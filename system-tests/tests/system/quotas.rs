//! Users that misbehave, under the default quotas, harm no other user.

use std::fs::{self, Permissions};
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rds_proto::local::record::Terms;
use rds_proto::local::{
    Denial, FrameHeader, MAX_REPLY_BYTES, Reply, Request, UserInfo, WAKE_FRAME, decode_body,
    encode_frame,
};
use rds_sock::os::Mapping;
use rds_sock::shared::{Sender, SharedMemory, Word, layout};
use rds_sock::{DaemonClient, Error, RdsSocket};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Resource, Uid, getrlimit, setrlimit};
use system_tests::{Family, Network, Node, Sink, Sizes, Source, Stream, wait_until};

const MIB: u64 = 1 << 20;

const HONEST: u32 = 61_001;
const SCRIBBLER: u32 = 61_002;
const DEAF: u32 = 61_003;
const HOARDER: u32 = 61_004;
const PEST: u32 = 61_005;

/// The figures in `docs/quotas.md`. The first also covers the users that hold little.
const OWN_BYTES: u64 = 96 * MIB;
const SOCKET_BYTES: u64 = 32 << 10;

const BIND: Request = Request::Bind {
    port: 0,
    layout: layout::VERSION,
};

static STOP: AtomicBool = AtomicBool::new(false);
static HOARD_IS_FULL: AtomicBool = AtomicBool::new(false);

/// To the kernel each thread has a user of its own, and that is whom a connection comes from.
fn as_user<T: Send + 'static>(
    uid: u32,
    node: &Node,
    work: impl FnOnce(&Path) -> T + Send + 'static,
) -> JoinHandle<T> {
    let path = node.socket();
    thread::spawn(move || {
        let uid = Uid::from_raw(uid);
        rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        work(&path)
    })
}

fn bind_as(uid: u32, node: &Node) -> RdsSocket {
    let bind = as_user(uid, node, |path| RdsSocket::bind_at(path, 0).unwrap());
    bind.join().unwrap()
}

fn account(node: &Node, uid: u32) -> Option<UserInfo> {
    node.status().users.into_iter().find(|user| user.uid == uid)
}

fn ask(path: &Path, request: &Request) -> UnixStream {
    let mut stream = UnixStream::connect(path).unwrap();
    let mut frame = Vec::new();
    encode_frame(request, &mut frame);
    // A daemon that turns the connection away may have hung up already.
    let _ = stream.write_all(&frame);
    stream
}

/// The reply, and the last descriptor that came with it.
fn read_reply(mut stream: &UnixStream) -> (Reply, Option<OwnedFd>) {
    let mut header = [0; FrameHeader::BYTES];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let parts = &mut [IoSliceMut::new(&mut header)];
    recvmsg(stream, parts, &mut control, RecvFlags::CMSG_CLOEXEC).unwrap();
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => descriptors.last(),
        _ => None,
    });
    let header = FrameHeader::parse(header, MAX_REPLY_BYTES).unwrap();
    let mut body = vec![0; header.body_bytes];
    stream.read_exact(&mut body).unwrap();
    (decode_body(&body).unwrap(), descriptor)
}

/// Sends to itself, and writes over all but the address of its route. Returns how many sockets it used.
fn scribble(path: &Path) -> usize {
    let mut random = fastrand::Rng::with_seed(1);
    let spoil_a_socket = |_: &_| {
        let mut stream = ask(path, &BIND);
        let (Reply::Bound { addr, .. }, Some(file)) = read_reply(&stream) else {
            // The sockets that it left lingering count, and the last places are for users with few.
            return !STOP.load(SeqCst);
        };
        let (memory, mut sender) = (Mapping::open(&file).unwrap(), Sender::default());
        for _ in 0..8 {
            let permit = sender.reserve(&memory, addr, 1000, Terms::NONE);
            sender.commit(&memory, permit.unwrap());
        }
        sender.publish(&memory);
        for _ in 0..50 {
            let start = [0, layout::SEND.data, layout::RECEIVE.data][random.usize(..3)];
            let word = Word(start + 8 * random.usize(..200));
            memory.store(word, random.u64(..) >> random.u32(..64), SeqCst);
            let _ = stream.write(&WAKE_FRAME);
            thread::sleep(Duration::from_micros(100));
        }
        // So that what it leaves does not pile up, and take its quota.
        memory.store(layout::LINGER_MS, 0, SeqCst);
        !STOP.load(SeqCst)
    };
    (0..).take_while(spoil_a_socket).count()
}

/// Opens sockets without end, and returns those that it got.
fn hoard(path: &Path) -> Vec<UnixStream> {
    let (mut sockets, mut at_once) = (Vec::new(), 500);
    while !STOP.load(SeqCst) {
        for stream in Vec::from_iter((0..at_once).map(|_| ask(path, &BIND))) {
            match read_reply(&stream).0 {
                Reply::Bound { .. } => sockets.push(stream),
                Reply::Denied(Denial::Exhausted(why)) => {
                    // Its other connections count too, so it gets the last places only one by one.
                    at_once = 1;
                    let full = format!("user {HOARDER} has its quota of {} sockets", sockets.len());
                    HOARD_IS_FULL.fetch_or(why == full, SeqCst);
                }
                other => panic!("{other:?}"),
            }
        }
    }
    sockets
}

/// Asks for `info` on one connection after another, and hangs up unanswered.
fn pester(path: &Path) {
    while !STOP.load(SeqCst) {
        ask(path, &Request::Info);
    }
}

/// Sends until the socket has had no room for a while.
fn fill(socket: &RdsSocket, to: SocketAddr) {
    let datagram = vec![0; 256 << 10];
    socket
        .set_write_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    let error = (0..).find_map(|_| socket.send_to(&datagram, to).err());
    assert!(matches!(error, Some(Error::TimedOut(_))), "{error:?}");
}

/// In datagrams a second.
fn measure_rate(sink: &Sink) -> f64 {
    let (start, before) = (Instant::now(), sink.received());
    thread::sleep(Duration::from_millis(500));
    (sink.received() - before) as f64 / start.elapsed().as_secs_f64()
}

fn start_stream(from: &Node, to: &Node) -> Stream {
    let sizes = Sizes::UpTo(2000);
    let sink = Sink::stopped(bind_as(HONEST, to), sizes, 1);
    sink.resume();
    let source = Source::start(bind_as(HONEST, from), sink.addr, sizes);
    Stream { source, sink }
}

#[test]
#[ignore = "needs root"]
fn stream_is_whole_and_memory_capped_beside_users_that_scribble_never_read_and_hoard() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let mut network = Network::new(Family::V4);
    let [here, there] = network.start_nodes();
    for socket in [here.socket(), there.socket()] {
        fs::set_permissions(socket.parent().unwrap(), Permissions::from_mode(0o755)).unwrap();
    }
    let stream = start_stream(&there, &here);
    stream.advance(10_000);
    let alone = measure_rate(&stream.sink);

    let scribbler = as_user(SCRIBBLER, &here, scribble);
    let hoarder = as_user(HOARDER, &here, hoard);
    // With no quota their buffers would take twice the store.
    let (flooder, deaf) = (there.bind(), [(); 16].map(|()| bind_as(DEAF, &here)));
    for socket in &deaf {
        socket.set_send_buffer_size(64 << 20).unwrap();
        socket.set_recv_buffer_size(64 << 20).unwrap();
        fill(&flooder, socket.local_addr());
        fill(socket, socket.local_addr());
    }
    wait_until("the hoarder has its quota", || HOARD_IS_FULL.load(SeqCst));
    let beside = measure_rate(&stream.sink);
    let pest = as_user(PEST, &here, pester);
    let pestered = measure_rate(&stream.sink);

    let start = Instant::now();
    let (deaf_account, stored_bytes) = (
        account(&here, DEAF).unwrap(),
        here.status().store_used_bytes,
    );
    let info_time = start.elapsed() / 2;
    let ask_for_info = |path: &Path| DaemonClient::connect(Some(path)).unwrap().info().unwrap();
    let seen = as_user(HONEST, &here, ask_for_info).join().unwrap().users;
    assert!(seen.iter().map(|user| user.uid).eq([HONEST]), "{seen:?}");
    let second = start_stream(&here, &there);
    second.advance(1000);
    stream.wait_for_fresh_datagram();
    let state_bytes = here.state_bytes();
    STOP.store(true, SeqCst);
    let sockets = hoarder.join().unwrap();
    let spoilt = scribbler.join().unwrap();
    pest.join().unwrap();
    let passed = stream.finish() + second.finish();

    // The state file's mapped pages count twice, so the sum is an upper bound.
    let resident_bytes = here.daemon.peak_resident_bytes();
    let quota_bytes = deaf_account.memory_quota_bytes.unwrap();
    let cap_bytes = OWN_BYTES + quota_bytes + sockets.len() as u64 * SOCKET_BYTES;
    println!(
        "{passed} datagrams whole, beside {spoilt} spoilt sockets, {} hoarded and {} MiB held for a \
         user that never reads; datagrams/s: {alone:.0} alone, {beside:.0} beside them, {pestered:.0} \
         with a flood of info too, when root's took {info_time:.0?}; the daemon's peak is {} MiB \
         resident + {} MiB of state, under a cap of {} MiB",
        sockets.len(),
        deaf_account.memory_bytes / MIB,
        resident_bytes / MIB,
        state_bytes / MIB,
        cap_bytes / MIB
    );
    assert!(sockets.len() >= 10_000 || files.maximum < Some(16_384));
    assert!(here.counter("client_protocol_errors") > 0);
    assert!(deaf_account.waiting && deaf_account.memory_bytes <= quota_bytes);
    assert!(stored_bytes < here.status().store_capacity_bytes / 2);
    assert!(resident_bytes + state_bytes < cap_bytes);
    assert!(beside.min(pestered) > alone / 50.0);

    // Each waits a second at least, for a ring that is never drained.
    thread::scope(|scope| {
        for socket in deaf {
            socket.set_linger(Duration::ZERO).unwrap();
            scope.spawn(|| drop(socket));
        }
    });
}
