//! Sessions: one with each peer, outliving the channels that carry it.
//!
//! A session is a stream of runs in each direction. Its [`Stream`] is stored, and its [`Connection`]
//! is not: a new connection resumes from the offsets in the two greetings.

mod agenda;
mod connection;
mod dial;
mod failure;
mod first_calls;
mod grants;
mod greeting;
mod inbound;
mod lanes;
mod liveness;
mod loose_ends;
mod outbound;
mod stream;
mod table;
mod upkeep;

use std::time::Duration;

use rds_ib::Time;

use self::connection::Connection;
pub use self::dial::is_another_host;
use self::failure::Failure;
use self::first_calls::FirstCall;
pub use self::liveness::{Liveness, Verdict};
use self::loose_ends::LooseEnds;
use self::stream::Stream;
pub use self::table::Sessions;
use crate::timers::Alarm;

/// A session's place in the table. Places are reused, so whatever holds one drops it with the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SessionKey(usize);

#[derive(Debug)]
struct Session {
    stream: Stream,
    connection: Option<Connection>,
    liveness: Liveness,
    /// When the first channel of the latest connection came up.
    connected_at: Time,
    first_call: FirstCall,
    redial_at: Time,
    backoff: Duration,
    /// `redial_at` was put off for the peer's own call, which happens once between our calls.
    deferred: bool,
    /// It calls once though no socket needs it to: after a recovery, say, since the peer may be waiting.
    announcing: bool,
    /// Since when gaps for its members have been waiting for a connection.
    owes_gaps_since: Option<Time>,
    loose_ends: LooseEnds,
    connections: u64,
    last_failure: Option<Failure>,
    alarm: Alarm,
    /// It is in the table's list of those to serve this turn.
    due: bool,
}
