//! `rds-cli doctor`: what is wrong, and what to do about it.
//!
//! [`gather`] collects evidence against the clock. [`diagnosis`] is a pure function of that evidence.

mod diagnosis;
mod evidence;
mod finding;
mod gather;
mod machine;
mod symptoms;

use self::finding::Report;
use super::Globals;
use crate::endpoint::Host;
use crate::failure::{Failure, Result};
use crate::units::counted;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A name or an IP address, to check the way to [default: the hosts whose sessions are in trouble, and missing hosts to join]
    host: Option<Host>,
}

pub fn run(args: Args, globals: &Globals) -> Result<()> {
    let host = args.host.as_ref().map(Host::as_str);
    let evidence = gather::gather(globals.socket.clone(), host);
    let report = Report::new(host, diagnosis::diagnose(&evidence));
    let printed = globals.format().print(&report);
    // The exit status is the verdict, whether or not the report was read to its end.
    match report.faults {
        0 => printed,
        faults => Err(Failure::new(format!("found {}", counted(faults, "fault")))),
    }
}
