//! The library's errors as `errno` values, and a line on standard error where that says too little.

use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rds_sock::Error;
use rustix::io::Errno;

/// A kind of trouble that is told at most once.
#[derive(Debug)]
pub struct Complaint(AtomicBool);

pub static NO_DAEMON: Complaint = Complaint(AtomicBool::new(false));
pub static FOREIGN_ADDRESS: Complaint = Complaint(AtomicBool::new(false));
pub static HIDDEN_SOCKETS: Complaint = Complaint(AtomicBool::new(false));
static FORBIDDEN: Complaint = Complaint(AtomicBool::new(false));
static OTHER: Complaint = Complaint(AtomicBool::new(false));

impl Complaint {
    pub fn tell(&self, what: impl Display) {
        if !self.0.swap(true, Relaxed) {
            let line = format!("librds_preload: {what}\n");
            // There is nobody else to tell.
            let _ = rustix::io::write(std::io::stderr(), line.as_bytes());
        }
    }
}

#[cold]
pub fn errno(error: Error) -> Errno {
    let (complaint, errno) = match &error {
        Error::PortInUse { .. } => return Errno::ADDRINUSE,
        Error::PortReserved | Error::NotAHost(_) => return Errno::INVAL,
        Error::AddressFamily { .. } => return Errno::OPNOTSUPP,
        Error::Interrupted => return Errno::INTR,
        Error::Io(cause) => return Errno::from_io_error(cause).unwrap_or(Errno::IO),
        // What Linux says when no transport is loaded.
        Error::NoDaemon { .. } | Error::DaemonGone => (&NO_DAEMON, Errno::ADDRNOTAVAIL),
        Error::Forbidden(_) | Error::UntrustedDaemon { .. } => (&FORBIDDEN, Errno::ACCESS),
        Error::Exhausted(_) => (&OTHER, Errno::NOBUFS),
        Error::Closed | Error::PortLost { .. } => (&OTHER, Errno::CONNRESET),
        Error::Protocol(_) => (&OTHER, Errno::PROTO),
        _ => (&OTHER, Errno::IO),
    };
    complaint.tell(error);
    errno
}
