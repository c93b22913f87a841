//! The host that was named, or else the sessions that are in trouble.

use std::net::IpAddr;

use rds_proto::local::{Examination, SessionInfo, SessionState};

use super::{MAX_LISTED, listed, peer, quoted};
use crate::commands::doctor::evidence::{Observation, Target};
use crate::commands::doctor::finding::{Cause, Check, Finding, Severity, Subject};
use crate::commands::doctor::symptoms::Symptom;
use crate::units::{bytes, counted};

/// Whether a session is worth examining. Its state may be old news, so nothing is concluded from it.
pub fn is_in_trouble(session: &SessionInfo) -> bool {
    match session.state {
        SessionState::Up => session.is_mtu_reduced,
        SessionState::Idle => session.connections == 0 && session.last_error.is_some(),
        SessionState::Connecting | SessionState::Down => true,
    }
}

pub fn diagnose(seen: &Observation) -> Vec<Finding> {
    match &seen.target {
        None => all(seen),
        Some(Target::Peer(peer)) => one(*peer, seen),
        Some(Target::ThisHost) => vec![Check::Peer.ok("that is this host, which needs no network")],
        Some(Target::Unresolved { name, why }) => {
            let finding = Check::Peer.fault(
                Cause::UnknownHost,
                format_args!("cannot resolve {name:?}: {why}"),
                "check the spelling, /etc/hosts and the name servers, or give its address",
            );
            vec![finding.run(format_args!("getent ahosts -- {}", quoted(name)))]
        }
        Some(Target::Unusable(why)) => {
            let cure = "give the first --addr of the rdsd there";
            vec![Check::Peer.fault(Cause::NoRoute, why, cure)]
        }
    }
}

fn one(peer: IpAddr, seen: &Observation) -> Vec<Finding> {
    match seen.examinations.get(&peer) {
        Some(Ok(examination)) => examined(peer, examination, seen),
        unexamined => {
            let why = unexamined.and_then(|it| it.as_ref().err());
            let why = why.map_or("it was not asked", String::as_str);
            let message = format!("rdsd did not examine {peer}: {why}");
            let cure = "try again in a few seconds";
            vec![Check::Peer.fault(Cause::DaemonBusy, message, cure)]
        }
    }
}

fn examined(peer: IpAddr, examination: &Examination, seen: &Observation) -> Vec<Finding> {
    let mut findings = peer::diagnose(peer, examination, &seen.info);
    if examination.outcome.is_ok() {
        let is_sound = findings.iter().all(|it| it.severity == Severity::Ok);
        let stuck = session_with(peer, seen).filter(|it| is_sound && is_unconnected(it, seen));
        findings.extend(stuck.map(stuck_session));
        findings.extend(held_ports(seen).filter(|it| it.subject.peer == Some(peer)));
    }
    findings
}

fn all(seen: &Observation) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (&peer, examination) in &seen.examinations {
        let found = examination.iter().flat_map(|it| examined(peer, it, seen));
        let found = found.filter(|it| it.severity != Severity::Ok);
        findings.extend(found.map(|it| {
            let is_harmless = is_harmless(peer, &it, seen);
            it.advice_if(is_harmless)
        }));
    }
    let is_examined = |peer| matches!(seen.examinations.get(&peer), Some(Ok(_)));
    let sessions = seen.info.sessions.iter();
    let unexamined =
        Vec::from_iter(sessions.filter(|it| !is_examined(it.peer) && is_unconnected(it, seen)));
    let held = held_ports(seen).filter(|it| !it.subject.peer.is_some_and(is_examined));
    findings.extend(held.take(MAX_LISTED));
    if let Some(first) = unexamined.first() {
        let message = format!(
            "datagrams wait for {} that there was no time to examine: {}",
            counted(unexamined.len() as u64, "host"),
            listed(unexamined.iter().map(|it| it.peer))
        );
        let finding = Check::Sessions.fault(Cause::SessionDown, message, "examine each in turn");
        findings.push(finding.run(format_args!("rds-cli doctor {}", first.peer)));
    }
    if findings.is_empty() {
        let up = (seen.info.sessions.iter()).filter(|it| it.state == SessionState::Up);
        let message = format!("{} up, and none in trouble", up.count());
        findings.push(Check::Sessions.ok(message));
    }
    findings
}

/// A host that nothing here needs may have been retired, and one to join may be down for a while. But
/// one to join that is kept out leaves the cluster split for good.
fn is_harmless(peer: IpAddr, finding: &Finding, seen: &Observation) -> bool {
    let is_in_use = |it: &SessionInfo| it.queued_bytes > 0 || it.state == SessionState::Up;
    let is_away = matches!(
        finding.cause,
        Some(Cause::NothingListening | Cause::HostUnreachable | Cause::AlternateAddress)
    );
    !session_with(peer, seen).is_some_and(is_in_use)
        && (is_away || !seen.info.missing_seeds.contains(&peer))
}

fn session_with(peer: IpAddr, seen: &Observation) -> Option<&SessionInfo> {
    seen.info.sessions.iter().find(|it| it.peer == peer)
}

fn is_unconnected(session: &SessionInfo, seen: &Observation) -> bool {
    seen.symptoms.contains(&Symptom::Unconnected(session.peer))
}

fn stuck_session(session: &SessionInfo) -> Finding {
    let peer = session.peer;
    let message = format!(
        "{peer} answers, yet {} wait for a session that does not come up: {}",
        bytes(session.queued_bytes),
        session.last_error.as_deref().unwrap_or("it says nothing")
    );
    let cure = "see whether its store is full, and what the two daemons' logs say";
    (Check::Sessions.fault(Cause::SessionDown, message, cure))
        .run_on(peer, "sudo rds-cli doctor")
        .about(Subject {
            peer: Some(peer),
            ..Subject::default()
        })
}

fn held_ports(seen: &Observation) -> impl Iterator<Item = Finding> {
    seen.symptoms.iter().filter_map(|symptom| {
        let &Symptom::Held(peer, port) = symptom else {
            return None;
        };
        let session = session_with(peer, seen)?;
        let finding = Check::Ports.fault(
            Cause::CongestedPort,
            format_args!("port {port} on {peer} takes nothing, and holds senders here back"),
            "find its owner there, and have that program read",
        );
        let command = match peer::is_kernel(&session.transport) {
            true => "rds-info -k",
            false => "sudo rds-cli doctor",
        };
        Some(finding.run_on(peer, command).about(Subject {
            peer: Some(peer),
            port: Some(port),
            ..Subject::default()
        }))
    })
}
