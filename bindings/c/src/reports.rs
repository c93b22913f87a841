//! Learning what became of what was sent.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use libc::{sockaddr, socklen_t};
use rds_sock::{Error, Fate, Refusal};

use crate::address::{self, Addr};
use crate::arguments::{output, terminated, timeout};
use crate::failure::{Result, guard, status};
use crate::socket::{Socket, core};

/// Delivered once or not at all. Every other fate means never delivered.
pub const RDS_FATE_UNKNOWN: u32 = 1;
/// Turned away: `refusal` says why.
pub const RDS_FATE_REFUSED: u32 = 2;
/// Cancelled by rds_cancel_sent_to.
pub const RDS_FATE_CANCELLED: u32 = 3;
/// Its time to live ran out.
pub const RDS_FATE_EXPIRED: u32 = 4;
/// The host of a group's member was down.
pub const RDS_FATE_SKIPPED: u32 = 5;

/// A reason that only `text` gives, such as a limit.
pub const RDS_REFUSAL_OTHER: u32 = 1;
/// No socket is bound to the port.
pub const RDS_REFUSAL_NO_SOCKET: u32 = 2;
/// It was pinned, and another socket has the port.
pub const RDS_REFUSAL_OTHER_SOCKET: u32 = 3;
/// The group had no members.
pub const RDS_REFUSAL_EMPTY_GROUP: u32 = 4;

/// The fate of `count` datagrams in a row to one destination, from the sequence number `first`.
#[repr(C)]
pub struct Report {
    pub first: u64,
    pub count: u64,
    /// One of RDS_FATE_*.
    pub fate: u32,
    /// One of RDS_REFUSAL_*, or 0 if they were not refused.
    pub refusal: u32,
    pub destination: Addr,
    /// For a group: the one member host that this is about, unless it is about all.
    pub member: Addr,
    /// All this in words.
    pub text: [c_char; 256],
}

/// Is lent each report that a flush takes. It may use the socket but not close it, and must return.
pub type ReportHandler = Option<unsafe extern "C" fn(report: *const Report, context: *mut c_void)>;

impl From<&rds_sock::Report> for Report {
    fn from(report: &rds_sock::Report) -> Self {
        let (fate, refusal) = match report.fate() {
            Fate::Refused(Refusal::NoSocket) => (RDS_FATE_REFUSED, RDS_REFUSAL_NO_SOCKET),
            Fate::Refused(Refusal::OtherSocket) => (RDS_FATE_REFUSED, RDS_REFUSAL_OTHER_SOCKET),
            Fate::Refused(Refusal::EmptyGroup) => (RDS_FATE_REFUSED, RDS_REFUSAL_EMPTY_GROUP),
            Fate::Refused(_) => (RDS_FATE_REFUSED, RDS_REFUSAL_OTHER),
            Fate::Cancelled => (RDS_FATE_CANCELLED, 0),
            Fate::Expired => (RDS_FATE_EXPIRED, 0),
            Fate::Skipped => (RDS_FATE_SKIPPED, 0),
            _ => (RDS_FATE_UNKNOWN, 0),
        };
        Self {
            first: report.ids().next().map_or(0, |id| id.sequence()),
            count: report.count(),
            fate,
            refusal,
            destination: report.destination().into(),
            member: report.member().map_or(Addr::NONE, Addr::of_host),
            text: terminated(&report.to_string()),
        }
    }
}

/// `handler` must be safe to call with `context`.
unsafe fn hand_over(
    flushed: rds_sock::Result<()>,
    handler: ReportHandler,
    context: *mut c_void,
) -> Result<()> {
    if let (Err(Error::Undelivered(reports)), Some(handler)) = (&flushed, handler) {
        for report in reports {
            // SAFETY: the report outlives the call.
            unsafe { handler(&Report::from(report), context) };
        }
    }
    Ok(flushed?)
}

/// Waits until every datagram sent before the call is delivered or reported, even on a non-blocking
/// socket. A negative timeout is for ever, 0 only looks, and ETIMEDOUT cancels nothing.
///
/// It then takes the unread reports, and passes each to `handler` unless that is NULL. If there were
/// any, it fails with ECONNREFUSED when all are refusals, and else with EIO.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_flush(
    socket: Option<&Socket>,
    timeout_ms: i64,
    handler: ReportHandler,
    context: *mut c_void,
) -> c_int {
    status(|| {
        let flushed = core(socket)?.flush_timeout(timeout(timeout_ms).unwrap_or(Duration::MAX));
        // SAFETY: the caller pairs the handler with its context.
        unsafe { hand_over(flushed, handler, context) }
    })
}

/// Like rds_flush, for the datagrams and reports of one destination.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_flush_to(
    socket: Option<&Socket>,
    addr: *const sockaddr,
    addr_len: socklen_t,
    timeout_ms: i64,
    handler: ReportHandler,
    context: *mut c_void,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its length.
        let to = unsafe { address::read(addr, addr_len) }?;
        let flushed = core(socket)?.flush_to(to, timeout(timeout_ms));
        // SAFETY: the caller pairs the handler with its context.
        unsafe { hand_over(flushed, handler, context) }
    })
}

/// Takes a report on undelivered datagrams. Returns 1, or 0 if there is none. It never waits.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_take_report(
    socket: Option<&Socket>,
    report: *mut Report,
    report_size: usize,
) -> c_int {
    guard(-1, || {
        // SAFETY: it is null or has its size.
        let fill = unsafe { output(report, report_size, "report") }?;
        let report = core(socket)?.take_report()?;
        Ok(report.as_ref().map(Report::from).map(fill).is_some().into())
    })
}

/// Cancels every datagram to `addr` that has no fate yet. Each is reported as cancelled, or as
/// unknown if it had been transmitted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rds_cancel_sent_to(
    socket: Option<&Socket>,
    addr: *const sockaddr,
    addr_len: socklen_t,
) -> c_int {
    status(|| {
        // SAFETY: it is null or has its length.
        let to = unsafe { address::read(addr, addr_len) }?;
        Ok(core(socket)?.cancel_sent_to(to)?)
    })
}
