//! Short programs that use Reliable Datagram Sockets. They are in `src/bin`:
//!
//! - `echo-server` and `echo-client` use the host's `rdsd`;
//! - `embedded-node` brings its own;
//! - `replicated-cache` uses a service, a group and the cluster's events;
//! - `lock-manager` uses tokio, typed messages and watches of sockets.

use std::error::Error;
use std::process::ExitCode;

pub type Outcome = Result<(), Box<dyn Error>>;

/// Prints an error as a sentence, where returning it from `main` would print its `Debug` form.
pub fn report(outcome: Outcome) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
