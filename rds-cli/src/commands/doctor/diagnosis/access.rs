//! Why the daemon cannot be asked.

use super::{quoted, user};
use crate::commands::doctor::evidence::{Barrier, Evidence, Unavailable};
use crate::commands::doctor::finding::{Cause, Check::Daemon, Finding, Subject};

const START: &str = "sudo systemctl start rds";
const RESTART: &str = "sudo systemctl restart rds";

pub fn diagnose(why: &Unavailable, evidence: &Evidence) -> Finding {
    match why {
        Unavailable::Absent { paths, why } => {
            let paths = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
            Daemon
                .fault(
                    Cause::NoDaemon,
                    format_args!("no rdsd answers at {}: {why}", paths.join(" or ")),
                    "start `rdsd`, or name its socket with --socket or RDS_SOCKET",
                )
                .run(START)
        }
        Unavailable::Stale(path) => Daemon
            .fault(
                Cause::NoDaemon,
                format_args!(
                    "{} is a stale socket: the rdsd that made it was killed, or crashed",
                    path.display()
                ),
                "start `rdsd` again, which replaces the socket and takes up what was queued; \
                 its log may say why it ended",
            )
            .run(START),
        &Unavailable::Stuck { pid, is_stopped } => stuck(pid, is_stopped),
        Unavailable::Barred(barrier) => barred(barrier, evidence),
        Unavailable::Forbidden(why) => admit(why, evidence),
        Unavailable::Untrusted { path, why } => Daemon.fault(
            Cause::UntrustedSocket,
            format_args!("{} may not be the daemon's: {why}", path.display()),
            "have root see who made it; its directory must belong to the daemon's user, \
             and be writable by nobody else",
        ),
        Unavailable::Full(why) => Daemon
            .fault(
                Cause::DaemonBusy,
                format_args!("rdsd turns this user away: {why}"),
                "close unused sockets, or raise the limit; root can still see who holds what",
            )
            .run("sudo rds-cli info users"),
        Unavailable::LocalVersion { ours, theirs } => {
            let message = format!(
                "rdsd speaks local protocol version {theirs}, and this rds-cli version {ours}"
            );
            let fault = |cure| Daemon.fault(Cause::VersionMismatch, &message, cure);
            if theirs < ours {
                fault("upgrade rdsd if need be, and restart it, which loses nothing").run(RESTART)
            } else {
                fault("use the rds-cli, and the libraries, that came with this rdsd")
            }
        }
    }
}

fn stuck(pid: Option<u32>, is_stopped: bool) -> Finding {
    let who = pid.map_or("rdsd".into(), |pid| format!("rdsd, pid {pid},"));
    match pid.filter(|_| is_stopped) {
        Some(pid) => Daemon
            .fault(
                Cause::DaemonStuck,
                format_args!("{who} has been paused by a signal"),
                "let it go on",
            )
            .run(format_args!("sudo kill -CONT {pid}")),
        None => Daemon
            .fault(
                Cause::DaemonStuck,
                format_args!("{who} does not answer: it is paused, frozen or starved"),
                "let it go on, or restart it, which loses nothing",
            )
            .run(RESTART),
    }
    .about(Subject {
        pid,
        ..Subject::default()
    })
}

fn barred(barrier: &Barrier, evidence: &Evidence) -> Finding {
    let (path, names) = (barrier.path.to_string_lossy(), &evidence.names);
    let message = format!(
        "{} may not {} {path}, which belongs to {} and has mode {:04o}",
        user(evidence.uid, names),
        if barrier.is_directory {
            "enter"
        } else {
            "connect to"
        },
        user(barrier.owner, names),
        barrier.mode,
    );
    if !barrier.is_directory {
        return admit(&message, evidence);
    }
    let cure = "let others pass through it, or have rdsd listen at /run/rds/rds.sock";
    (Daemon.fault(Cause::NoPermission, message, cure))
        .run(format_args!("sudo chmod a+x {}", quoted(&path)))
}

fn admit(message: &str, evidence: &Evidence) -> Finding {
    let entry = match evidence.names.users.get(&evidence.uid) {
        Some(name) => format!("{name:?}"),
        None => evidence.uid.to_string(),
    };
    let cure =
        format!("add {entry} to `attach` under [access] in rdsd's config file, then reload it");
    (Daemon.fault(Cause::NoPermission, message, cure)).run("sudo systemctl reload rds")
}
