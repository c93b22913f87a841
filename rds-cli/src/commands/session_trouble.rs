//! Asking the daemon why it has no connection with a host.

use std::net::IpAddr;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rds_proto::local::SessionState;
use rds_sock::DaemonClient;

use crate::failure::Failure;
use crate::text::printable;

/// The answer only adds a remark, so a daemon that is stuck is not waited for.
const PATIENCE: Duration = Duration::from_secs(1);

/// A sentence that gives the session's last error, unless it is up or has had none.
pub fn ask(daemon: Option<&Path>, host: IpAddr) -> Option<String> {
    let (daemon, (answer, answered)) = (daemon.map(Path::to_owned), mpsc::channel());
    let asking = move || answer.send(last_error(daemon.as_deref(), host));
    thread::Builder::new().spawn(asking).ok()?;
    let error = answered.recv_timeout(PATIENCE).ok()??;
    Some(format!("no connection with {host}: {}", printable(&error)))
}

/// Adds that sentence to the causes of `failure`.
pub fn explain(failure: Failure, daemon: Option<&Path>, host: IpAddr) -> Failure {
    match ask(daemon, host) {
        Some(trouble) => failure.caused_by(trouble),
        None => failure,
    }
}

fn last_error(daemon: Option<&Path>, host: IpAddr) -> Option<String> {
    let info = DaemonClient::connect(daemon).ok()?.info().ok()?;
    let mut sessions = info.sessions.into_iter();
    // One that has a channel has an MTU, and has got over its last error even if it is silent.
    let session =
        sessions.find(|it| it.peer == host && it.state != SessionState::Up && it.mtu == 0);
    session?.last_error
}
