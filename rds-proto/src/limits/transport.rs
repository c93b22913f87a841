//! Every size, count, rate and patience of the adapters.

use std::time::Duration;

use crate::cluster::MAX_PORTS;
use crate::roce::{ACK_OVERHEAD_BYTES, AckRange, SEND_OVERHEAD_BYTES, TAG_SURPLUS_BYTES};

/// Rules are searched one by one.
pub const MAX_PEER_RULES: usize = 1_024;

// Channels

/// Channels that are open or opening.
pub const MAX_CHANNELS: usize = 32_768;
/// Channels that peers asked for and have not confirmed. A further request displaces the oldest.
pub const MAX_HALF_OPEN: usize = 4_096;
/// Closed channels that are remembered, to answer duplicates. The oldest is forgotten first.
pub const MAX_TIME_WAIT: usize = 4_096;
pub const TIME_WAIT: Duration = Duration::from_secs(4);

// Handshake

pub const FIRST_CM_RETRY: Duration = Duration::from_millis(20);
/// The longest that a CM message or a tail-loss probe backs off to.
pub const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// How long a REQ, a REP or a DREQ is repeated, not counting pauses and slack.
pub const CM_PATIENCE: Duration = Duration::from_millis(1_500);
/// How long a SIDR_REQ is repeated, and how many may await their answers.
pub const LOOKUP_PATIENCE: Duration = Duration::from_secs(3);
pub const MAX_LOOKUPS: usize = 4_096;
/// The most that MRAs can add to one handshake.
pub const MAX_DEFERRAL: Duration = Duration::from_secs(60);
/// Answers to packets that belong to no channel: one per interval, after a burst.
pub const STRAY_ANSWER_INTERVAL: Duration = Duration::from_micros(500);
pub const STRAY_ANSWER_BURST: u32 = 256;
/// A cookie is good in the epoch that it was made in, and until this many have begun.
pub const COOKIE_EPOCH: Duration = Duration::from_secs(1);
pub const COOKIE_EPOCHS: u64 = 3;

// Keys

/// A channel replaces its sending key after this many packets, or at the first after this long.
pub const REKEY_AFTER_PACKETS: u64 = 1 << 22;
pub const REKEY_AFTER_TIME: Duration = Duration::from_secs(120);
/// A receiver follows its sender past this many keys of which it saw no packet.
pub const MAX_GENERATIONS_SKIPPED: u8 = 2;
/// A packet that this many have overtaken is taken for a replay, and so for lost.
pub const REPLAY_WINDOW_PACKETS: u64 = 1_984;
/// Requests that are remembered while their cookies last. The oldest is forgotten first.
pub const MAX_SEEN_REQUESTS: usize = 16_384;
/// Between two log lines about callers that are refused for one reason.
pub const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(10);

// Reliability

/// A sender gives up after this much silence, and no fewer probes.
pub const MAX_SILENCE: Duration = Duration::from_secs(3);
pub const MIN_PROBES: u32 = 8;
/// Repeats and probes wait longer by this many times what timers are late on average, beyond what
/// an idle host's may be, and up to the maximum.
pub const SLACK_FACTOR: u32 = 16;
pub const PUNCTUAL_LATENESS: Duration = Duration::from_millis(1);
pub const MAX_SLACK: Duration = Duration::from_millis(500);
/// The most that one timer counts for in that average, and how fast it fades while none runs.
pub const MAX_LATENESS: Duration = Duration::from_millis(64);
pub const LATENESS_HALF_LIFE: Duration = Duration::from_secs(1);
/// A receiver gives up on a gap after this much silence, long after a punctual sender would have.
pub const MAX_GAP_SILENCE: Duration = Duration::from_secs(10);
/// An acknowledgement waits this long for data to ride on, or until this many packets are owed one.
pub const ACK_DELAY: Duration = Duration::from_millis(1);
pub const ACK_EVERY_PACKETS: u32 = 16;
/// A turn that sends this much takes the acknowledgements of its other channels along, which costs
/// less than waking for them.
pub const ACK_ALONG_BYTES: usize = 16 << 10;
pub const MAX_ACK_RANGES: usize = 116;
/// From the oldest unacknowledged message to the newest.
pub const MAX_WINDOW_PACKETS: usize = 8_192;
pub const MAX_WINDOW_BYTES: usize = 8 << 20;
/// Once a message has been lost this often while others arrived, its channel sends without ECN for
/// this long.
pub const ECN_SUSPECT_LOSSES: u32 = 3;
pub const ECN_PAUSE: Duration = Duration::from_secs(60);

// Paths

/// Nodes whose ports and routes are remembered. The one least recently used is forgotten first.
pub const MAX_KNOWN_NODES: usize = 16_384;
pub const ROUTE_LIFETIME: Duration = Duration::from_secs(1);
/// Between two nodes: one for each port, and the first pairs two.
pub const MAX_WAYS: usize = 2 * MAX_PORTS - 1;
/// Once an acknowledgement is this late, a channel probes all its paths. It slows down if none answers.
pub const SUSPECT_SILENCE: Duration = Duration::from_millis(10);
pub const SEARCH_INTERVAL: Duration = Duration::from_millis(10);
pub const MAX_SEARCH_INTERVAL: Duration = Duration::from_millis(80);
/// The current path has failed once another has answered this often, and it has not.
pub const SEARCH_ECHOES: u32 = 4;
/// What LAPs and probes of a failed primary back off to, with traffic and without.
pub const BUSY_UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
pub const IDLE_UPKEEP_INTERVAL: Duration = Duration::from_secs(30);
/// A channel returns to a primary that has answered every probe for this long, and about this many.
pub const STEADY_TIME: Duration = Duration::from_secs(1);
pub const STEADY_PROBES: u32 = 10;
/// That time doubles, up to the maximum, whenever the primary fails this soon after a return.
pub const FLAP_MEMORY: Duration = Duration::from_secs(60);
pub const MAX_STEADY_TIME: Duration = Duration::from_secs(32);

// Packet sizes, as IP packets

pub const MAX_MTU: usize = 9_000;
/// What a path falls back to when larger packets vanish: IPv6's minimum.
pub const SAFE_MTU: usize = 1_280;
/// What it falls back to when those vanish too.
pub const MIN_MTU: usize = 576;
/// A packet is too big once it has been lost this often, over this long, while others arrived.
pub const BLACK_HOLE_LOSSES: u32 = 12;
pub const BLACK_HOLE_TIME: Duration = Duration::from_millis(200);
/// Between searches for a larger MTU.
pub const MTU_SEARCH_INTERVAL: Duration = Duration::from_secs(30);
/// Paths whose reduced MTU is remembered.
pub const MAX_REDUCED_PATHS: usize = 4_096;

// Memory

/// Buffers come in blocks that hold two of the largest packets, or twelve at MTU 1500.
pub const BLOCK_BYTES: usize = 18_000;
/// For unacknowledged messages. A channel that holds nothing may always take one block more.
pub const SEND_POOL_BYTES: usize = 32 << 20;
/// For messages that arrived ahead of a gap, with the same exception.
pub const REORDER_POOL_BYTES: usize = 16 << 20;
/// What a pool keeps when nothing is in use.
pub const IDLE_POOL_BYTES: usize = 4 << 20;
/// What is asked of the kernel, for each direction.
pub const SOCKET_BUFFER_BYTES: usize = 4 << 20;

// One turn

/// About what one turn receives, and what one channel sends in it: it stays in a core's cache.
pub const TURN_BYTES: usize = 256 << 10;
/// Once a turn has sent this much, each further channel sends one packet.
pub const BUSY_TURN_BYTES: usize = 4 * TURN_BYTES;
/// The buffers that one receive offers. Without offload, each takes a single packet.
pub const MIN_ARRIVALS: usize = 4;
pub const MAX_ARRIVALS: usize = 128;
pub const MAX_TIMERS_PER_TURN: usize = 1_024;
pub const COMPLETION_QUEUE_ENTRIES: usize = 64;
/// What every kernel with segmentation offload takes in one send.
pub const MAX_TRAIN_PACKETS: usize = 64;
pub const MAX_TRAIN_BYTES: usize = 65_000;

// A socket that fails

/// The pause after a receive fails.
pub const RECEIVE_RETRY: Duration = Duration::from_millis(1);
/// The first pause before a full socket is tried again.
pub const SOCKET_RETRY: Duration = Duration::from_micros(250);
/// Packets wait this long for a socket that takes nothing, and no more than this many bytes do.
pub const MAX_BACKLOG_TIME: Duration = Duration::from_millis(100);
pub const MAX_BACKLOG_BYTES: usize = 4 << 20;
/// One of several ports holds up the others for only this long.
pub const MAX_PORT_BACKLOG_TIME: Duration = Duration::from_millis(20);

// The RoCE adapter, which also keeps to those above for channels, lookups, silence and memory

/// For a handshake. A device makes its queue pair meanwhile, and Linux repeats a REP at our pace.
pub const ROCE_CM_PATIENCE: Duration = Duration::from_secs(3);
/// The ACK timeout that a REQ asks the peer to use.
pub const ROCE_PEER_ACK_TIMEOUT: Duration = Duration::from_millis(64);
/// Our own follows the round trip, down to this.
pub const ROCE_MIN_ACK_TIMEOUT: Duration = Duration::from_millis(2);
/// The least silence after which a requester that owes a packet is prompted.
pub const ROCE_MIN_PROMPT_DELAY: Duration = Duration::from_millis(10);
/// One whose own timer is this slow is prompted even if it may owe nothing, for this long after a loss.
pub const ROCE_SLOW_ACK_TIMEOUT: Duration = Duration::from_millis(500);
pub const ROCE_LOSS_MEMORY: Duration = Duration::from_secs(10);
/// What an RNR NAK asks for.
pub const ROCE_RNR_WAIT: Duration = Duration::from_millis(20);
/// Between two repeats of the handshake's last message by a channel that is stuck.
pub const ROCE_REMINDER_INTERVAL: Duration = Duration::from_millis(100);
/// Addresses that are known to have completed a handshake. The oldest is forgotten first.
pub const ROCE_MAX_PROVED: usize = 16_384;
/// In flight, and also kept beyond a gap.
pub const ROCE_MAX_WINDOW_PACKETS: usize = 1_024;
pub const ROCE_MAX_WINDOW_BYTES: usize = 1 << 20;
/// Messages that are partly received, and the buffers that are kept for reuse.
pub const ROCE_RECEIVE_BUFFERS: usize = 2_048;
pub const ROCE_SPARE_BUFFERS: usize = 256;

// The TCP carrier

/// Connections in any state, of channels and of lookups.
pub const TCP_MAX_CONNECTIONS: usize = 16_384;
/// Those that peers have not confirmed, or that are closing. A further arrival displaces the oldest.
/// Those that have shown a cluster key's tag have as many places again, to themselves.
pub const TCP_MAX_HALF_OPEN: usize = 1_024;
pub const TCP_MAX_LOOKUPS: usize = 1_024;
/// For a handshake, and for a close. TCP repeats its first SYN after a second.
pub const TCP_PATIENCE: Duration = Duration::from_secs(2);
/// The largest frame body, and the largest piece of a raw stream.
pub const TCP_MESSAGE_BYTES: usize = 16 << 10;
pub const RAW_MESSAGE_BYTES: usize = 64 << 10;
/// The largest body of the frame that proves a connection's keys: a lookup.
pub const TCP_FIRST_FRAME_BYTES: usize = 136;
/// Key agreements on one turn's arrivals.
pub const TCP_HANDSHAKES_PER_TURN: usize = 16;
/// Buffers kept for reuse, in each direction.
pub const TCP_SPARE_BUFFERS: usize = 16;
/// The reads, the accepts and the timers of one turn.
pub const TCP_STEPS_PER_TURN: usize = 256;
/// The pause after an accept fails.
pub const ACCEPT_RETRY: Duration = Duration::from_millis(50);
/// How often the kernel is asked what a raw channel's peer has acknowledged, and what that backs off to.
pub const FIRST_ACK_CHECK: Duration = Duration::from_micros(250);
pub const MAX_ACK_CHECK: Duration = Duration::from_millis(50);
/// Between two warnings about peers.
pub const TCP_LOG_INTERVAL: Duration = Duration::from_secs(1);

// The verbs adapter

/// Registered buffers, of one message each. Together they stay below the usual RLIMIT_MEMLOCK of
/// 8 MiB, against which a device counts its queues too.
pub const VERBS_SEND_BUFFERS: usize = 192;
pub const VERBS_RECEIVE_BUFFERS: usize = 192;
/// The send buffers that one channel may hold. It takes another only while more than this many are
/// free for each that it has.
pub const VERBS_SEND_DEPTH: usize = 32;
pub const VERBS_SEND_SHARE: usize = 4;
/// Channels in any state, and those that peers have asked for and not confirmed.
pub const VERBS_MAX_CHANNELS: usize = 16_384;
pub const VERBS_MAX_HALF_OPEN: usize = 1_024;
/// In each direction.
pub const VERBS_MAX_LOOKUPS: usize = 1_024;
pub const VERBS_LOOKUP_RETRY: Duration = Duration::from_secs(1);
/// For a handshake. ARP repeats its question after a second.
pub const VERBS_PATIENCE: Duration = Duration::from_secs(2);
/// For one try at the peer's link address. The kernel can miss a quick answer to ARP, and then looks
/// again only when this has passed.
pub const VERBS_RESOLVE_TIME: Duration = Duration::from_millis(100);
/// How long a closed queue pair is kept. Destroying one on rxe waits for its packets, which can wait
/// three seconds for ARP.
pub const VERBS_TIME_WAIT: Duration = Duration::from_secs(5);
/// InfiniBand's codes for 134 ms, and for 1.28 ms.
pub const VERBS_ACK_TIMEOUT: u8 = 15;
pub const VERBS_RNR_TIMER: u8 = 14;
/// The events, and the steps of handshakes, that one turn takes of each kind.
pub const VERBS_STEPS_PER_TURN: usize = 16;
/// Deadlines are looked through no more often than this.
pub const VERBS_SWEEP_INTERVAL: Duration = Duration::from_millis(50);
pub const VERBS_REOPEN_INTERVAL: Duration = Duration::from_millis(250);

/// No adapter lends a smaller send buffer.
pub const MIN_MESSAGE_BYTES: usize = 256;

const _: () = {
    let smallest_packet = MIN_MTU - 48 - TAG_SURPLUS_BYTES;
    assert!(smallest_packet >= SEND_OVERHEAD_BYTES + MIN_MESSAGE_BYTES);
    assert!(smallest_packet >= ACK_OVERHEAD_BYTES + MAX_ACK_RANGES * AckRange::BYTES);
    assert!(2 * MAX_MTU <= BLOCK_BYTES && BLOCK_BYTES <= u16::MAX as usize);
    assert!(MAX_WINDOW_PACKETS <= u16::MAX as usize);
    assert!(2 * MAX_WINDOW_BYTES <= REORDER_POOL_BYTES);
    assert!(ECN_SUSPECT_LOSSES < BLACK_HOLE_LOSSES / 2);
    assert!(TIME_WAIT.as_millis() > COOKIE_EPOCH.as_millis() * COOKIE_EPOCHS as u128);
    assert!(TIME_WAIT.as_millis() > 2 * CM_PATIENCE.as_millis());
};
