//! What an examination says of the way to one host.

use std::net::IpAddr;
use std::time::Duration;

use rds_ib::{Carrier, KeyId, Transport};
use rds_proto::limits::transport::MIN_MTU;
use rds_proto::local::{Contact, Examination, Info, Obstacle, PacketSizes};
use rds_proto::{linux, roce};

use super::host::keys;
use crate::commands::doctor::finding::{Cause, Check, Finding, Subject};
use crate::units::Micros;

/// The largest packet that IPv6 promises to carry, and that tunnels leave room for.
const SAFE_MTU: u32 = rds_proto::limits::transport::SAFE_MTU as u32;

pub fn is_kernel(transport: &str) -> bool {
    transport.parse().is_ok_and(Transport::is_linux)
}

/// The way that was tried.
struct Way<'a> {
    peer: IpAddr,
    info: &'a Info,
    transport: &'a str,
    /// In the lower case that tools take.
    protocol: &'static str,
    port: u16,
}

pub fn diagnose(peer: IpAddr, examination: &Examination, info: &Info) -> Vec<Finding> {
    let transport = &examination.transport;
    let (protocol, port) = match transport.parse() {
        Ok(Transport::LinuxTcp) => ("tcp", linux::TCP_PORT),
        Ok(Transport::Tcp) => ("tcp", info.addr.port()),
        Ok(other) if other.carrier() != Carrier::Udp => ("udp", roce::UDP_PORT),
        _ => ("udp", info.addr.port()),
    };
    let way = Way {
        peer,
        info,
        transport,
        protocol,
        port,
    };
    let mut findings = match &examination.outcome {
        Ok(contact) => Vec::from_iter(
            [way.contact(contact)]
                .into_iter()
                .chain(way.packets(contact)),
        ),
        Err(obstacle) => vec![way.obstacle(obstacle)],
    };
    (findings.iter_mut()).for_each(|finding| finding.subject.peer = Some(peer));
    findings
}

impl Way<'_> {
    fn contact(&self, contact: &Contact) -> Finding {
        let (peer, transport) = (self.peer, self.transport);
        let time = match contact.round_trip_us {
            0 => String::new(),
            micros => format!(" in {}", Micros::from(Duration::from_micros(micros))),
        };
        let proof = (contact.key).map_or("unauthenticated".into(), |key| {
            format!("with key {}", KeyId(key))
        });
        Check::Peer.ok(format_args!(
            "{peer} answers over {transport}{time}, {proof}"
        ))
    }

    fn packets(&self, contact: &Contact) -> Option<Finding> {
        let peer = self.peer;
        let (finding, mtu) = match contact.packets {
            PacketSizes::Untested => return None,
            PacketSizes::Whole { mtu } => {
                let message = format!("packets of {mtu} bytes pass both ways");
                (Check::Mtu.ok(message), Some(mtu))
            }
            PacketSizes::Cut {
                route_mtu,
                outward,
                inward,
            } => {
                let direction = match (outward < route_mtu, inward < route_mtu) {
                    (true, true) => "to and from",
                    (true, false) => "to",
                    (false, _) => "from",
                };
                let mtu = outward.min(inward).max(MIN_MTU as u32);
                let message = format!(
                    "packets of over {mtu} bytes vanish on the way {direction} {peer}, though the \
                     routes allow {route_mtu}; sessions stall until they have found that out"
                );
                (self.black_hole(message, mtu), Some(mtu))
            }
            PacketSizes::Stalled { route_mtu } => {
                let message = format!(
                    "small messages reach {peer} and come back, but packets of {route_mtu} bytes \
                     vanish, and {} cannot get round that",
                    self.transport
                );
                (self.black_hole(message, SAFE_MTU), None)
            }
        };
        Some(finding.about(Subject {
            mtu,
            ..Subject::default()
        }))
    }

    fn black_hole(&self, message: String, mtu: u32) -> Finding {
        let peer = self.peer;
        let cure = "raise the MTU of the switch or tunnel that drops them, or lower the route's";
        (Check::Mtu.fault(Cause::MtuBlackHole, message, cure)).run(format_args!(
            r"sudo ip route replace {peer} $(ip -o route get {peer} | grep -oE '(via|dev) \S+') mtu {mtu}"
        ))
    }

    fn obstacle(&self, obstacle: &Obstacle) -> Finding {
        let (peer, here, transport) = (self.peer, self.info.addr.ip(), self.transport);
        let port = format!("{} port {}", self.protocol.to_uppercase(), self.port);
        let open = |chain| {
            let (protocol, port) = (self.protocol, self.port);
            format!("sudo nft insert rule inet filter {chain} {protocol} dport {port} accept")
        };
        let fault = |cause, message: String, cure: &str| Check::Peer.fault(cause, message, cure);
        match obstacle {
            Obstacle::NotAllowed => fault(
                Cause::NotAllowed,
                format!("{peer} is outside this host's --allow"),
                "add it to `allow` in rdsd's config file, then reload it",
            )
            .run("sudo systemctl reload rds"),
            Obstacle::NoRoute(_) if here.is_loopback() && !peer.is_loopback() => fault(
                Cause::NoRoute,
                format!("rdsd serves only {here}, from which {peer} cannot be reached"),
                "restart it with this host's --addr, and a --key-file",
            )
            .run("ip -brief address"),
            Obstacle::NoRoute(why) => fault(
                Cause::NoRoute,
                format!("{here} has no route to {peer}: {why}"),
                "check the address, bring the link up, or add a route",
            )
            .run(format_args!("ip route get {peer} from {here}")),
            Obstacle::Unreachable => fault(
                Cause::HostUnreachable,
                format!("the network cannot reach {peer}: it is down, unplugged, or not that address"),
                "check the address, the host and its link, and any firewall that rejects",
            )
            .run(format_args!("ping -c 3 {peer}")),
            Obstacle::BlockedHere => fault(
                Cause::PortFiltered,
                format!("this host's firewall lets nothing out to {port} of {peer}"),
                "open the port here, in both directions",
            )
            .run(open("output")),
            Obstacle::Prohibited => fault(
                Cause::PortFiltered,
                format!("a firewall rejects what is sent to {port} of {peer}"),
                "open the port on both hosts, and on any firewall between them",
            )
            .run_on(peer, open("input")),
            Obstacle::Silence => fault(
                Cause::PortFiltered,
                format!("nothing comes back from {port} of {peer}, not even a refusal"),
                &format!(
                    "open the port there, here (by the same command) and on any firewall between; if it is open, \
                     see that {peer} is up, that its rdsd is not paused, and that its --allow and \
                     --peer rules let {here} in over {transport}"
                ),
            )
            .run_on(peer, open("input")),
            Obstacle::PortClosed => {
                let message = format!("{peer} is up, and says that {port} is closed");
                self.nothing_listening(message)
            }
            Obstacle::HangsUp => fault(
                Cause::CallRefused,
                format!("{peer} takes connections to {port}, and ends them without a word"),
                &format!("see that its --allow has {here}, and that a --peer rule there gives {here} the same transport"),
            ),
            Obstacle::WrongKey => self.wrong_key(
                format!("{peer} has another cluster key; this host has {}", keys(self.info)),
                "copy one key file to both hosts, and reload them; this shows the fingerprints there",
            ),
            Obstacle::NoKeyHere => self.wrong_key(
                format!("{peer} requires a cluster key, and this host has none"),
                "copy the key file from there, and restart rdsd here with --key-file",
            ),
            Obstacle::NoKeyThere => self.wrong_key(
                format!("{peer} has no cluster key, and this host has {}", keys(self.info)),
                "copy this host's key file there, and restart that rdsd with --key-file",
            ),
            Obstacle::OtherCluster => fault(
                Cause::WrongCluster,
                match &self.info.cluster {
                    Some(name) => format!("{peer} is not in this host's cluster, {name:?}"),
                    None => format!("{peer} is in a cluster with a name, and this host is not"),
                },
                "give both the same --cluster, and restart the one that changes; this shows its name there",
            )
            .run_on(peer, "rds-cli doctor"),
            &Obstacle::SessionVersion { ours, oldest, newest } => {
                let theirs = match oldest == newest {
                    true => format!("session version {newest}"),
                    false => format!("session versions {oldest} to {newest}"),
                };
                self.mismatch(&theirs, ours, newest)
            }
            &Obstacle::TransportVersion { ours, theirs } => {
                self.mismatch(&format!("transport version {theirs}"), ours, theirs)
            }
            Obstacle::AlternateOf(node) => fault(
                Cause::AlternateAddress,
                format!("{peer} is an alternate address of {node}, and datagrams for it are refused"),
                &format!("send to {node}; its other addresses take over by themselves"),
            )
            .run(format_args!("rds-cli doctor {node}")),
            Obstacle::Other(why) => fault(
                Cause::CallRefused,
                format!("a call to {port} of {peer} failed: {why}"),
                "see that RDS is what listens there, and what its log says",
            ),
        }
    }

    fn nothing_listening(&self, message: String) -> Finding {
        let (cure, command) = match (is_kernel(self.transport), self.protocol) {
            (true, "tcp") => (
                "load the kernel's RDS there".into(),
                "sudo modprobe rds_tcp",
            ),
            (true, _) => (
                "load the kernel's RDS there".into(),
                "sudo modprobe rds_rdma",
            ),
            (false, _) => (
                format!(
                    "start rdsd there; if it runs, see that it has --addr {}, --port {} and {} for \
                     this host, and that no firewall rejects the port",
                    self.peer,
                    self.info.addr.port(),
                    self.transport,
                ),
                "sudo systemctl start rds",
            ),
        };
        (Check::Peer.fault(Cause::NothingListening, message, cure)).run_on(self.peer, command)
    }

    fn wrong_key(&self, message: String, cure: &str) -> Finding {
        (Check::Peer.fault(Cause::WrongKey, message, cure)).run_on(self.peer, "rds-cli doctor")
    }

    fn mismatch(&self, speaks: &str, ours: u8, theirs: u8) -> Finding {
        let peer = self.peer;
        let older = match theirs < ours {
            true => peer.to_string(),
            false => "this host".into(),
        };
        Check::Peer.fault(
            Cause::VersionMismatch,
            format_args!("{peer} speaks {speaks}, and this host version {ours}"),
            format_args!("upgrade rdsd on {older}, and restart it, which loses nothing"),
        )
    }
}
