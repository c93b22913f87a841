//! What systemd is told. Without it, nothing happens here.

use std::path::Path;
use std::{io, thread};

use rds_sock::{DaemonClient, Error};
use sd_notify::NotifyState;

use super::observer::Observer;

/// So that one late answer is no verdict.
const BEATS_PER_TIMEOUT: u32 = 4;

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// `status` is what `systemctl status` shows.
pub fn say_ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

pub fn say_reloading() {
    let now = NotifyState::monotonic_usec_now();
    notify(&Vec::from_iter(
        [NotifyState::Reloading].into_iter().chain(now),
    ));
}

/// Feeds the watchdog, if there is one, for as long as the event loop answers.
pub fn start_watchdog(socket: &Path) -> io::Result<()> {
    let Some(timeout) = sd_notify::watchdog_enabled() else {
        return Ok(());
    };
    let mut observer = Observer::new(socket);
    let feed = move || {
        loop {
            // A refusal is an answer too.
            if let Ok(_) | Err(Error::Exhausted(_)) = observer.ask(DaemonClient::summary) {
                notify(&[NotifyState::Watchdog]);
            }
            thread::sleep(timeout / BEATS_PER_TIMEOUT);
        }
    };
    (thread::Builder::new().name("watchdog".into()).spawn(feed)).map(drop)
}
