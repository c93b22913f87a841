//! A distributed lock manager with fencing tokens, which frees a dead holder's locks.
//!
//! ```text
//! cargo run -p rds-examples --bin lock-manager -- serve 4000 /var/tmp/locks
//! cargo run -p rds-examples --bin lock-manager -- hold 127.0.0.1:4000 page-17   # prints its token; Enter releases
//! ```
//!
//! Each grant has a higher token than any before it. A holder passes its token to whatever the lock
//! guards, which must refuse one lower than it has seen: `manager.rs` says when that matters.

mod client;
mod ledger;
mod manager;

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Delivered means queued, and a manager that is killed loses its queue. So a client repeats itself
/// this often, and every request is safe to repeat.
const REPEAT: Duration = Duration::from_millis(100);

/// No use is served by a message this old: it has been repeated since.
const TIME_TO_LIVE: Duration = Duration::from_secs(1);

const MAX_NAME_BYTES: usize = 255;

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Acquire { lock: String },
    Keep { lock: String, token: u64 },
    Release { lock: String, token: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
enum Answer {
    Granted { token: u64 },
    Lost,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> std::process::ExitCode {
    rds_examples::report(run().await)
}

async fn run() -> rds_examples::Outcome {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", port, directory] => {
            let port = (port.parse()).map_err(|_| format!("{port:?} is not a port"))?;
            manager::serve(port, directory.as_ref()).await
        }
        ["hold", manager, lock] => client::hold(manager, lock).await,
        _ => Err("usage: lock-manager serve PORT DIRECTORY | hold HOST:PORT LOCK".into()),
    }
}
