//! The processes that stand between the two ends for the contenders other than rds.

use std::path::PathBuf;

use anyhow::Result;

use super::Trial;
use crate::contender::{Contender, Setup};
use crate::testbed::Host;
use crate::worker::protocol::Role;

/// Aeron's `low-latency-c-media-driver` script, but with one thread that yields in place of three
/// that spin, since there are no cores to spare; and with more packets to a system call.
const AERON_DRIVER: [&str; 11] = [
    "AERON_THREADING_MODE=SHARED",
    "AERON_TERM_BUFFER_SPARSE_FILE=false",
    "AERON_RCV_INITIAL_WINDOW_LENGTH=2m",
    "AERON_SOCKET_SO_RCVBUF=4m",
    "AERON_SOCKET_SO_SNDBUF=4m",
    "AERON_NETWORK_PUBLICATION_MAX_MESSAGES_PER_SEND=16",
    "AERON_SENDER_IO_VECTOR_CAPACITY=16",
    "AERON_RECEIVER_IO_VECTOR_CAPACITY=16",
    "AERON_IPC_TERM_BUFFER_LENGTH=16m",
    "AERON_IPC_MTU_LENGTH=65504",
    "AERON_PERFORM_STORAGE_CHECKS=false",
];
/// Else a short sample would measure page faults.
pub const AERON_CLIENT: &str = "AERON_CLIENT_PRE_TOUCH_MAPPED_MEMORY=true";
const AERON_FRAME_ALIGNMENT: usize = 32;

impl Trial {
    /// Starts what a worker needs on its host, and returns [`Setup::daemon`].
    pub(super) fn helper_on(
        &mut self,
        host: Host,
        who: Contender,
        setup: &Setup,
        role: &Role,
    ) -> Result<Option<PathBuf>> {
        let listens = role.listens();
        let dir = self.bed.path(&format!("{}.helper", host.addr));
        match who {
            _ if who.needs_daemon() => {
                let name = format!("{}-rdsd", role.name());
                return self.daemon_on(host, who, &name).map(Some);
            }
            Contender::Relay if !matches!(role, Role::Pump { .. }) => {
                self.start_worker(who, setup.clone(), host, Role::Pump { listens })?;
            }
            Contender::Nats if listens => self.start_nats_server(host, setup)?,
            Contender::Aeron | Contender::AeronIpc if !dir.exists() => {
                let mtu = setup.udp_payload_len() / AERON_FRAME_ALIGNMENT * AERON_FRAME_ALIGNMENT;
                // IPC's messages pass the driver by, so there it leaves the processors to them.
                let idle = setup.ipc.as_ref().map_or("yield", |_| "backoff");
                let driver = std::env::current_exe()?.with_file_name("media_driver");
                let rest = [
                    format!("AERON_DIR={}", dir.display()),
                    format!("AERON_MTU_LENGTH={mtu}"),
                    format!("AERON_SHARED_IDLE_STRATEGY={idle}"),
                    driver.display().to_string(),
                ];
                let rest = rest.each_ref().map(String::as_str);
                let command = [&["env"][..], &AERON_DRIVER, &rest].concat();
                let driver = self.spawn(host, "Aeron's driver", &command)?;
                self.helpers.push(driver);
                let is_ready = |_: &mut _| Ok(dir.join("cnc.dat").exists().then_some(()));
                self.bed.wait_for("Aeron's driver", is_ready)?;
            }
            Contender::Relay | Contender::Aeron | Contender::AeronIpc => {}
            _ => return Ok(None),
        }
        Ok(Some(dir))
    }

    fn start_nats_server(&mut self, host: Host, setup: &Setup) -> Result<()> {
        let program = self.nats_server.clone();
        let (addr, port) = (host.addr.to_string(), setup.server.port().to_string());
        let command = [&program, "--addr", &addr, "--port", &port];
        let server = self.spawn(host, "nats-server", &command)?;
        self.helpers.push(server);
        self.bed.wait_for("nats-server", |bed| {
            let log = bed.process(server).log_tail();
            Ok(log.contains("Server is ready").then_some(()))
        })
    }
}
