//! This host's own health.

use rds_ib::KeyId;
use rds_proto::local::{Info, SocketBuffers, SocketInfo, UserInfo};

use super::{MAX_LISTED, listed, user};
use crate::commands::doctor::evidence::{Evidence, Names, Observation};
use crate::commands::doctor::finding::{Cause, Check, Finding, Subject};
use crate::commands::doctor::symptoms::Symptom;
use crate::units::{bytes, counted};

/// The store holds the first senders back at half.
const STORE_WARNING_PERCENT: u64 = 40;

pub fn diagnose(seen: &Observation, evidence: &Evidence) -> Vec<Finding> {
    let mut findings = vec![daemon(seen)];
    findings.extend(seen.info.buffers.as_ref().map(buffers));
    findings.push(store(seen));
    findings.extend(seen.users.iter().filter_map(|it| quota(it, seen, evidence)));
    findings.extend(ports(seen, &evidence.names));
    findings.extend(cluster(seen));
    findings
}

/// `key 1a2b3c4d`, or `no key`.
pub fn keys(info: &Info) -> String {
    let keys = Vec::from_iter(info.keys.iter().map(|&key| KeyId(key).to_string()));
    match keys.len() {
        0 => "no key".into(),
        1 => format!("key {}", keys[0]),
        _ => format!("keys {}", keys.join(" and ")),
    }
}

fn daemon(seen: &Observation) -> Finding {
    let info = &seen.info;
    Check::Daemon.ok(format_args!(
        "rdsd {} at {} serves {}, with {}",
        info.version,
        seen.socket.display(),
        info.addr,
        keys(info)
    ))
}

fn buffers(buffers: &SocketBuffers) -> Finding {
    let (receive, send, wanted) = (
        buffers.receive_bytes,
        buffers.send_bytes,
        buffers.wanted_bytes,
    );
    let has = format!("{} to receive and {} to send", bytes(receive), bytes(send));
    let limits = [("rmem_max", receive), ("wmem_max", send)];
    let low = limits.iter().filter(|(_, size)| *size < wanted);
    let settings = Vec::from_iter(low.map(|(name, _)| format!("net.core.{name}={wanted}")));
    if settings.is_empty() {
        return Check::Buffers.ok(has);
    }
    let message = format!(
        "the UDP socket has {has}, of {} each that it asks for, so bulk streams are slower",
        bytes(wanted)
    );
    let cure = "raise the kernel's limits, also in /etc/sysctl.d, then restart rdsd";
    (Check::Buffers.fault(Cause::SmallBuffers, message, cure))
        .run(format_args!("sudo sysctl -w {}", settings.join(" ")))
        .advice_if(true)
}

fn store(seen: &Observation) -> Finding {
    let (used, capacity) = (seen.info.store_used_bytes, seen.info.store_capacity_bytes);
    let usage = format!("{} of {} used", bytes(used), bytes(capacity));
    let is_filling = used * 100 >= capacity * STORE_WARNING_PERCENT;
    let is_full = seen.symptoms.contains(&Symptom::StoreFull);
    let message = match (is_full, is_filling) {
        (false, false) => return Check::Store.ok(usage),
        (false, true) => format!("the store is filling, with {usage}; senders wait from half"),
        (true, true) => format!("senders wait for room in the store, with {usage}"),
        (true, false) => format!(
            "senders wait for room in the store, with only {usage}: the file system of \
             --state-dir may be full"
        ),
    };
    let cure = "mend the hosts and the readers that datagrams are queued for, and see that the \
                file system of --state-dir has 1 GiB for it";
    (Check::Store.fault(Cause::StoreFull, message, cure))
        .run("rds-cli info")
        .advice_if(!is_full)
}

fn quota(account: &UserInfo, seen: &Observation, evidence: &Evidence) -> Option<Finding> {
    let (uid, is_ours) = (account.uid, account.uid == evidence.uid);
    // This command's own connection counts as one.
    let sockets = account.sockets.saturating_sub(is_ours.into());
    let is_waiting = seen.symptoms.contains(&Symptom::Waiting(uid));
    let (setting, state) = if is_waiting {
        let quota = bytes(account.memory_quota_bytes?);
        let (sending, unread) = (bytes(account.sending_bytes), bytes(account.receiving_bytes));
        let state = format!(
            "waits at its memory quota of {quota}: {sending} is on its way, and {unread} unread"
        );
        ("memory", state)
    } else {
        let quota = account.socket_quota.filter(|&quota| sockets >= quota)?;
        let quota = counted(quota, "socket");
        (
            "sockets",
            format!("has its quota of {quota}, and can bind no more"),
        )
    };
    let finding = Check::Quotas.fault(
        Cause::UserAtQuota,
        format_args!("{} {state}", user(uid, &evidence.names)),
        format_args!(
            "free some, or raise `{setting}` under [quota.user.{uid}] in rdsd's config file and reload it"
        ),
    );
    let subject = Subject {
        uid: Some(uid),
        user: evidence.names.users.get(&uid).cloned(),
        ..Subject::default()
    };
    let finding = finding.run("rds-cli info sockets").about(subject);
    Some(finding.advice_if(!is_waiting && !is_ours))
}

fn ports(seen: &Observation, names: &Names) -> Vec<Finding> {
    let is_congested = |it: &&SocketInfo| seen.symptoms.contains(&Symptom::Congested(it.id));
    let congested = Vec::from_iter(seen.info.sockets.iter().filter(is_congested));
    if congested.is_empty() {
        return vec![match seen.info.hidden_sockets {
            0 => Check::Ports.ok("none here is congested"),
            hidden => Check::Ports.ok(format_args!(
                "none of this user's is congested; only an admin can check the {} of others",
                counted(hidden, "socket")
            )),
        }];
    }
    let (first, rest) = congested.split_at(congested.len().min(MAX_LISTED));
    let mut findings = Vec::from_iter(first.iter().map(|it| congested_port(it, seen, names)));
    if !rest.is_empty() {
        let ports = listed(rest.iter().map(|it| it.port));
        let message = format!("so are the ports {ports}");
        let finding = Check::Ports.fault(Cause::CongestedPort, message, "see who owns them");
        findings.push(finding.run("rds-cli info sockets"));
    }
    findings
}

fn congested_port(socket: &SocketInfo, seen: &Observation, names: &Names) -> Finding {
    let pid = Some(socket.pid).filter(|&pid| pid != 0);
    let process = pid.and_then(|pid| names.processes.get(&pid));
    let owner = match (pid, process) {
        (Some(pid), Some(process)) => format!("pid {pid} ({process})"),
        (Some(pid), None) => format!("pid {pid}"),
        (None, _) => "a process in another PID namespace".into(),
    };
    let (conduct, cure) = match seen.symptoms.contains(&Symptom::Unread(socket.id)) {
        true => ("is not reading", "have that program read, or end it"),
        false => (
            "reads too slowly",
            "have that program read faster, or send it less",
        ),
    };
    let message = format!(
        "port {} holds its senders back, with {} unread: {owner} of {} {conduct}",
        socket.port,
        bytes(socket.receive_queue_bytes),
        user(socket.uid, names),
    );
    let finding = Check::Ports.fault(Cause::CongestedPort, message, cure);
    match pid {
        Some(pid) => finding.run(format_args!("ps -o pid,user,stat,wchan,args -p {pid}")),
        None => finding,
    }
    .about(Subject {
        port: Some(socket.port),
        pid,
        process: process.cloned(),
        uid: Some(socket.uid),
        user: names.users.get(&socket.uid).cloned(),
        ..Subject::default()
    })
}

/// Nothing is said of a master that has only just gone.
fn cluster(seen: &Observation) -> Option<Finding> {
    let info = &seen.info;
    if let Some(master) = info.master {
        let name = (info.cluster.as_ref()).map_or(String::new(), |name| format!(" of {name:?}"));
        return Some(Check::Cluster.ok(match master == info.addr.ip() {
            true => format!("this host is the master{name}"),
            false => format!("{master} is the master{name}"),
        }));
    }
    seen.symptoms.get(&Symptom::Masterless)?;
    let why = info.why_masterless.as_deref().unwrap_or("none is known");
    let finding = Check::Cluster.fault(
        Cause::NoMaster,
        format_args!("without a master, services and groups do not work: {why}"),
        "mend what keeps this host from those that --join names, or start rdsd on one of them",
    );
    Some(finding.advice_if(seen.target.is_some()))
}
