//! The code behind the `rdsd` and `rds-cli` binaries. `docs/cli.md` is their manual.

mod absence;
mod commands;
mod counters;
mod daemon;
mod endpoint;
mod failure;
#[doc(hidden)]
pub mod internal;
mod key_file;
mod output;
mod owners;
mod table;
mod text;
mod trusted_file;
mod units;
mod wait;

use rds_proto::limits::programs as limits;

use std::process::ExitCode;

use clap::Parser;

use crate::output::Format;

/// Runs `rds-cli` on the arguments of this process.
pub fn cli_main() -> ExitCode {
    match commands::Cli::try_parse() {
        Ok(cli) => {
            let format = cli.format();
            failure::conclude(cli.run(), format)
        }
        Err(usage) => {
            let mut options = std::env::args_os().take_while(|arg| arg != "--");
            if usage.use_stderr() && options.any(|arg| arg == "--json") {
                failure::conclude(Err(usage.into()), Format::Json)
            } else {
                usage.exit()
            }
        }
    }
}

/// Runs `rdsd` on the arguments of this process.
pub fn daemon_main() -> ExitCode {
    match daemon::log::finish(daemon::Args::parse().run()) {
        Some(outcome) => failure::conclude(outcome, Format::Text),
        None => ExitCode::FAILURE,
    }
}
