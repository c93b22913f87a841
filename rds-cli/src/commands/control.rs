//! `rds-cli reset` and `rds-cli log-level`: steering a daemon that is running.

use rds_proto::local::LogLevel;
use serde_json::json;

use super::Globals;
use crate::daemon::log::{level_argument, level_name};
use crate::endpoint::Host;
use crate::failure::{Context, Failure, Result};
use crate::output::{Format, print_line};

#[derive(Debug, clap::Args)]
pub struct ResetArgs {
    /// The peer, by name or address
    host: Host,
}

#[derive(Debug, clap::Args)]
pub struct LogLevelArgs {
    /// The new level [default: show the present one]
    #[arg(value_parser = level_argument(), ignore_case = true)]
    level: Option<LogLevel>,
}

pub fn reset(args: ResetArgs, globals: &Globals) -> Result<()> {
    let peer = args.host.resolve(&globals.bind(0)?, 0)?.ip();
    let found = (globals.daemon()?.reset(peer))
        .context(format_args!("cannot reset the session with {peer}"))?;
    if !found {
        return Err(Failure::new(format!("there is no session with {peer}"))
            .hint("`rds-cli info sessions` lists the peers"));
    }
    print_line(match globals.format() {
        Format::Text => format!("reset the session with {peer}: what is queued stays queued"),
        Format::Json => json!({ "peer": peer }).to_string(),
    })
}

pub fn log_level(args: LogLevelArgs, globals: &Globals) -> Result<()> {
    let level = globals.daemon()?.log_level(args.level)?.map(level_name);
    let level = level.ok_or_else(|| {
        Failure::new("this daemon is part of another program, which sets the level of its log")
    })?;
    print_line(match globals.format() {
        Format::Text => level.into(),
        Format::Json => json!({ "level": level }).to_string(),
    })
}
