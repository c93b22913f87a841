//! The groups that a listening socket joins, and the services that it stands for.

use std::time::Instant;

use rds_sock::{Group, Mgid, Name, RdsSocket};

use crate::failure::{Context, Result};
use crate::wait;

#[derive(Debug, clap::Args)]
pub struct Names {
    /// Join this group, given by name or MGID; may be repeated
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<Group>,

    /// Register this name, for senders to service/NAME; may be repeated
    #[arg(long = "service", value_name = "NAME")]
    services: Vec<Name>,
}

impl Names {
    /// Joins first, so that whoever finds a service finds it ready.
    pub fn take(&self, socket: &RdsSocket, deadline: Option<Instant>) -> Result<()> {
        for group in &self.groups {
            wait::limit_calls(socket, deadline)?;
            let joined = socket.join_group(&group.to_string());
            joined.context(format_args!("cannot join group/{group}"))?;
        }
        for name in &self.services {
            wait::limit_calls(socket, deadline)?;
            let registered = socket.register_service(name.as_str());
            registered.context(format_args!("cannot register service/{name}"))?;
        }
        Ok(())
    }

    /// The group as the user wrote it.
    pub fn group(&self, mgid: Mgid) -> Group {
        let written = self.groups.iter().find(|group| group.mgid() == mgid);
        written.copied().unwrap_or(mgid.into())
    }
}
