//! The daemon's limits and timings.

use std::ops::RangeInclusive;
use std::time::Duration;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The room for queued datagrams. The file is sparse, so only what is in use takes memory.
pub const STORE_BYTES: u64 = 1024 * MIB;

/// Stored records: one for each socket, flow, session, watch, name, member and half-received datagram.
pub const MAX_RECORDS: u32 = 256 * 1024;

/// A socket or a peer that holds more of the store than this is the first to wait when it fills.
pub const MODEST_HOLDING_BYTES: u64 = 2 * MIB;

/// A smaller file system gets a smaller store, so that its stages still come in order, but no
/// smaller than this.
pub const MIN_STORE_BYTES: u64 = 32 * MIB;

/// Changes of deadline or pin among one socket's unsettled datagrams, and how many expire in a turn.
pub const MAX_SEGMENTS: u64 = 256 * 1024;
pub const EXPIRIES_PER_TURN: usize = 1024;

/// The least time that the ring of a client that has gone is given to drain, whatever its linger time.
pub const MIN_DRAIN_TIME: Duration = Duration::from_secs(1);

/// The first and the longest wait before calling a peer only to free what its stream still keeps.
pub const FIRST_LOOSE_END_WAIT: Duration = Duration::from_secs(1);
pub const MAX_LOOSE_END_WAIT: Duration = Duration::from_secs(3600);

/// Connections to the Unix socket.
pub const MAX_CLIENTS: u64 = 65_536;

/// A sixteenth of the clients' places are only for root and the daemon's own user, but at least this many.
pub const MIN_CLIENTS_KEPT_BACK: u64 = 48;

/// The mappings that no client gets: an allocator that finds none left ends the process.
pub const MAPPINGS_KEPT_BACK: u64 = 1024;

/// By default a user may have three quarters of the other places, but no more than this.
pub const MAX_DEFAULT_SOCKET_QUOTA: u64 = 16_384;

/// The last eighth of those places is for users that have fewer sockets than this.
pub const MODEST_SOCKETS: u64 = 32;

/// Connections that are let in past a limit on sockets, to be told of it or to ask for `info`.
pub const SPARE_CONNECTIONS: u64 = 4;

/// A user's memory quota by default, and the least that it may be set to.
pub const DEFAULT_MEMORY_QUOTA_BYTES: u64 = 512 * MIB;
pub const MIN_MEMORY_QUOTA_BYTES: u64 = MIB;

/// A user with a smaller memory quota may take only half of any table that all users share.
pub const WHOLE_TABLES_QUOTA_BYTES: u64 = STORE_BYTES;

/// What a record counts for in a quota, with its indexes.
pub const RECORD_CHARGE_BYTES: u64 = KIB;

/// The copies of one datagram for a group may take this much, however small its sender's quota.
pub const MIN_FANOUT_BYTES: u64 = 4 * MIB;

/// A user whose quota is taken up by credit that nobody uses gets one more grant in this time.
pub const OVERDRAFT_INTERVAL: Duration = Duration::from_millis(100);

/// Between log lines that say that one user waits at its quota.
pub const QUOTA_LOG_INTERVAL: Duration = Duration::from_secs(60);

/// For connections that have no socket: the time that a turn gives them, the time that they may take
/// before they must pause for as long as they took, and the longest such pause.
pub const REQUEST_TURN_TIME: Duration = Duration::from_micros(250);
pub const REQUEST_BURST_TIME: Duration = Duration::from_millis(4);
pub const MAX_REQUEST_PAUSE: Duration = Duration::from_millis(100);

/// The sockets, sessions and users that one reply tells of.
pub const PAGE_ROWS: usize = 128;

/// How many connections one turn accepts.
pub const ACCEPTS_PER_TURN: usize = 256;

/// How often a listener that the system has no descriptor or memory for is tried again.
pub const ACCEPT_RETRY_TIME: Duration = Duration::from_millis(50);

/// Replies that clients have yet to read, over all of them.
pub const MAX_UNSENT_REPLY_BYTES: usize = 64 << 20;

/// For a client that speaks plain frames: what one read takes, unless a frame is longer; and how much
/// news, and how much in answers, may wait to be written. The last frame may overshoot.
pub const PLAIN_BATCH_BYTES: usize = 64 << 10;

/// The same once its user is short of memory. So much is part of what any socket may cost.
pub const LEAN_BATCH_BYTES: usize = 4 << 10;

/// Its requests in one turn.
pub const PLAIN_FRAMES_PER_TURN: usize = 1024;

/// The text of its names: more than any takes, and little enough to repeat in an error.
pub const MAX_PLAIN_NAME_BYTES: usize = 256;

/// Its flushes that have no answer yet.
pub const MAX_PLAIN_FLUSHES: usize = 16;

/// How long its requests may wait for it to read, before its connection is ended.
pub const PLAIN_UNREAD_TIME: Duration = Duration::from_secs(10);

/// How often such waits are looked at, and how long its idle buffers are kept.
pub const PLAIN_SWEEP_TIME: Duration = Duration::from_secs(1);

/// Sessions. Past it an idle one is forgotten, or if none is idle the newcomer is refused.
pub const MAX_SESSIONS: usize = 8192;

/// Ports below it are for admins, and are never chosen for port 0.
pub const FIRST_PUBLIC_PORT: u16 = 1024;

/// The reservations, ranges of ports, patterns, users and groups in a policy, all told.
pub const MAX_POLICY_ENTRIES: usize = 16_384;

/// The supplementary groups of a client's process.
pub const MAX_USER_GROUPS: usize = 4096;

/// Where `bind` with port 0 looks first.
pub const EPHEMERAL_PORTS: RangeInclusive<u16> = 32_768..=65_535;

/// What one socket may move from its ring, or to it, in one turn.
pub const TURN_BYTES: u64 = 256 * KIB;

/// One with many destinations may move this much for each, up to the maximum, since it takes as much
/// to fill a batch of packets.
pub const FLOW_TURN_BYTES: u64 = 64 * KIB;
pub const MAX_TURN_BYTES: u64 = MIB;

/// What a session may have transmitted and not yet acknowledged, in bytes and in runs.
pub const MAX_UNACKED_BYTES: u64 = 32 * MIB;
pub const MAX_UNACKED_RUNS: u64 = 65_536;

/// Small frames that one channel may have waiting. Past it the connection starts afresh.
pub const MAX_WAITING_FRAMES: usize = 512 * 1024;

/// Sockets of this host that one peer may watch.
pub const MAX_PEER_WATCHES: usize = MAX_RECORDS as usize;

/// The credit that a lane starts with, and the most that it is given ahead of need.
pub const ALLOWANCE_BYTES: u64 = 16 * KIB;
pub const MAX_LANE_WINDOW_BYTES: u64 = 4 * MIB;

/// A lane's window grows if it needs credit again within this time, and otherwise shrinks.
pub const BUSY_LANE_TIME: Duration = Duration::from_millis(50);

/// A lane that carried nothing for between one and two of these hands its credit back.
pub const IDLE_LANE_TIME: Duration = Duration::from_secs(1);

/// One that was never granted any stays open, while its connection has no more than this many.
pub const KEPT_LANES: usize = 8;

/// With this much credit out for one port, large datagrams for it wait for some to be used.
pub const MAX_PORT_CREDIT_BYTES: u64 = 32 * MIB;

/// No port's queue passes this, whatever peers do. Credit keeps honest ones far below it.
pub const MAX_INBOX_BYTES: u64 = 256 * MIB;

/// Unsent answers to pings: for one pinging socket, and how many such sockets.
pub const MAX_PONG_BYTES: u64 = 64 * KIB;
pub const MAX_PONG_FLOWS: usize = 4096;

/// An acknowledgement waits this long for data to ride on, unless this much has arrived.
pub const ACK_DELAY: Duration = Duration::from_millis(1);
pub const ACK_BYTES: u64 = 256 * KIB;

/// How long a peer that owes an answer may be silent before it is reported down.
pub const DOWN_AFTER: Duration = Duration::from_millis(1500);

/// A peer that only holds credit is probed after this much silence, to get the credit back.
pub const CREDIT_PROBE_TIME: Duration = Duration::from_secs(5);

/// A turn this much later than asked for means that this process was paused, not the peers.
pub const PAUSE_TIME: Duration = Duration::from_millis(200);

/// The first and the longest wait before dialling again. Each is shortened at random by up to half.
pub const FIRST_BACKOFF: Duration = Duration::from_millis(4);
pub const MAX_BACKOFF: Duration = Duration::from_millis(400);

/// First calls to peers: a burst, then one for each interval.
pub const CALL_BURST: u32 = 4;
pub const CALL_INTERVAL: Duration = Duration::from_micros(250);

/// A pause is added, up to the maximum, of the lesser of these multiples: of how late the daemon's own
/// timer was, beyond what epoll's rounding explains, and of how long the last handshake took.
pub const CALL_LATENESS_FACTOR: u32 = 64;
pub const CALL_TIME_FACTOR: u32 = 16;
pub const PUNCTUAL_CALL_LATENESS: Duration = Duration::from_micros(1250);
pub const MAX_CALL_PAUSE: Duration = Duration::from_millis(500);

/// The master is asked for another way to a peer that leaves a call unanswered for this long.
pub const UNREACHED_TIME: Duration = Duration::from_millis(100);

/// How long an idle socket's rings are watched in busy-poll mode.
pub const BUSY_POLL_PATIENCE: Duration = Duration::from_millis(100);

/// While the loop watches rings and UDP ports: the longest time between turns, and how long their
/// input may keep it from looking for other events.
pub const WATCH_TIME: Duration = Duration::from_micros(25);
pub const EVENT_INTERVAL: Duration = Duration::from_micros(100);

/// A connection that lasted this long makes the next wait the shortest again.
pub const STEADY_CONNECTION_TIME: Duration = Duration::from_secs(1);

/// A stopping daemon takes this many more turns at most, enough to empty a full ring.
pub const STOP_TURNS: usize = 64;

/// How long both channels and the greeting may take.
pub const SETUP_TIME: Duration = Duration::from_secs(5);

/// How often work that found the store full is tried again.
pub const STORE_RETRY_TIME: Duration = Duration::from_millis(10);

/// How long memory lies unused before it is given back, and how many sockets do so in one turn.
pub const TIDY_TIME: Duration = Duration::from_secs(2);
pub const TIDY_SOCKETS: usize = 32;

/// The pause before more is given back, when one turn could not give it all.
pub const TIDY_PAUSE: Duration = Duration::from_millis(10);

/// The time between rounds of sealing stored chunks with a checksum, and the most that one seals.
pub const SEAL_TIME: Duration = Duration::from_millis(10);
pub const SEAL_CHUNKS: usize = 512;

/// How often the owners of recovered sockets that have not come back are checked for life, and how
/// many each time. A bind of such a port checks at once.
pub const ABSENTEE_CHECK_TIME: Duration = Duration::from_millis(100);
pub const ABSENTEES_PER_CHECK: usize = 64;

/// A call of ours that the peer's own finds unanswered for this long is made again at once.
pub const STALE_CALL_TIME: Duration = Duration::from_millis(20);

/// What may be written to a kernel's connection and not yet acknowledged, before the last datagram.
pub const MAX_UNACKED_KERNEL_BYTES: u64 = MIB;

/// A kernel goes on sending what it had queued for a congested port. Past this much over the port's
/// buffer, its connection is not read.
pub const MAX_KERNEL_OVERRUN_BYTES: u64 = 32 * MIB;

/// How long a kernel is called, after a knock or a lost connection.
pub const KERNEL_CALL_BACK_TIME: Duration = Duration::from_secs(600);

/// A kernel has one probe outstanding at most.
pub const MAX_OWED_PROBE_ANSWERS: u32 = 16;

/// Examinations of hosts that are awaited: by one user, and by all. Half are only for admins.
pub const MAX_EXAMINATIONS_OF_USER: usize = 16;
pub const MAX_EXAMINATIONS: usize = 64;

/// Those that one user can start: a burst, then one for each interval.
pub const EXAMINATION_BURST: u32 = 32;
pub const EXAMINATION_INTERVAL: Duration = Duration::from_millis(100);

/// The time between an examination's steps, each of which sends at most three packets to a host.
pub const EXAMINATION_STEP_TIME: Duration = Duration::from_millis(10);

/// How long it calls, which outlasts the 3 s of ARP; and how long it then tries large packets.
pub const EXAMINATION_CALL_TIME: Duration = Duration::from_secs(4);
pub const EXAMINATION_MEASURE_TIME: Duration = Duration::from_secs(3);

/// The silence after which it asks ICMP for the reason.
pub const SCOUT_DELAY: Duration = Duration::from_millis(500);

/// The rounds of a trial, and those in which a size must be lost to be taken for too big.
pub const MAX_TRIAL_ROUNDS: u32 = 64;
pub const BLACK_HOLE_ROUNDS: u32 = 16;

/// Where there are no MTU probes, a large message is taken for lost only after both of these.
pub const STALL_TIME: Duration = Duration::from_millis(2500);
pub const STALL_ROUND_TRIPS: u32 = 10;

/// Other hosts' trials that are answered at a time, and for how long each.
pub const MAX_ANSWERED_TRIALS: usize = 256;
pub const TRIAL_ANSWER_TIME: Duration = Duration::from_secs(6);

/// How many of them get an answer in one step.
pub const TRIAL_ANSWERS_PER_STEP: usize = 16;

/// Of a peer's ports, how many are looked at to see whether they hold senders back, and how many are listed.
pub const MAX_PORTS_SEARCHED: usize = 1024;
pub const MAX_HELD_PORTS: usize = 8;

/// What needs the cluster's master fails once the node has had none for this long.
pub const MASTER_WAIT: Duration = Duration::from_secs(5);

/// Questions of one socket that await an answer, and of all sockets that await another host's.
pub const MAX_OPEN_QUESTIONS: usize = 256;
pub const MAX_HOST_LOOKUPS: usize = 1024;

/// Sockets of this host in one group.
pub const MAX_LOCAL_MEMBERS: usize = 256;

/// The copies of one datagram for a group may take one part in this many of the store.
pub const FANOUT_SHARE: u64 = 4;

/// What one socket has on its way to all the hosts of a group may take one part in this many.
pub const GROUP_WINDOW_SHARE: u64 = 16;

/// However many hosts a group has, this much is copied to each at a time, if it is waiting.
pub const MIN_FANOUT_BATCH_BYTES: u64 = 4 * KIB;

/// At the limit on groups that are sent to, one unused for this long makes way for another.
pub const ROSTER_IDLE_TIME: Duration = Duration::from_secs(60);

/// Hosts to join through, as given, and the addresses of them that are used.
pub const MAX_JOINS: usize = 64;
pub const MAX_SEEDS: usize = 256;
pub const MAX_ALLOWED_PREFIXES: usize = 16_384;

/// The first and the longest wait before such a host's name is resolved again.
pub const FIRST_RESOLVE_WAIT: Duration = Duration::from_millis(250);
pub const MAX_RESOLVE_WAIT: Duration = Duration::from_secs(5);

/// Log lines that one user or one peer can cause: a burst, then one for each interval.
pub const LOG_BURST: u32 = 20;
pub const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// How many users, and how many peers, have such a limit each. The rest share one.
pub const MAX_LOG_CAUSES: usize = 64;

/// Captures at once; what each may have waiting for its client; and what it is sent in one turn.
pub const MAX_CAPTURES: usize = 4;
pub const CAPTURE_BACKLOG_BYTES: usize = 8 << 20;
pub const CAPTURE_TURN_BYTES: usize = 512 << 10;

/// How many processes may share one socket. Each wake-up is a system call for each of them.
pub const MAX_SOCKET_CONNECTIONS: usize = 1024;

/// Descriptors of one user that are not rings, and are still being closed. Past it none is taken.
pub const MAX_DISPOSALS_OF_USER: usize = 16;

/// What is read from a connection that is ending, to see that no descriptor is left in it.
pub const LAST_READS: usize = 4;
pub const LAST_READ_BYTES: usize = 4096;

/// Ended connections that may hold descriptors, and are not yet closed. Past it none is accepted.
pub const MAX_UNDISPOSED_CONNECTIONS: usize = 32;

/// How long closing one of those may wait.
pub const DISPOSAL_INTERRUPT_TIME: Duration = Duration::from_micros(200);
