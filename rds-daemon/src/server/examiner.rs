//! Clients' requests to examine a host: how many and how often, and the part of it that needs a socket.

use std::collections::BTreeMap;
use std::net::IpAddr;

use rds_ib::{Carrier, Scout, Time};
use rds_proto::local::{Denial, Examination};
use rds_proto::roce;

use super::RealNode;
use crate::limits::{
    EXAMINATION_BURST, EXAMINATION_INTERVAL, EXAMINATION_STEP_TIME, MAX_EXAMINATIONS,
    MAX_EXAMINATIONS_OF_USER,
};
use crate::policy::Credentials;
use crate::session::is_another_host;

#[derive(Debug)]
struct Asker {
    client: usize,
    uid: u32,
    host: IpAddr,
}

#[derive(Debug)]
pub(super) struct Examiner {
    port: u16,
    /// Those that ask about one host share its examination, and so do not compete for its ICMP.
    askers: Vec<Asker>,
    /// When each user's examinations so far will have been paid for.
    paid_at: BTreeMap<u32, Time>,
    scouts: BTreeMap<IpAddr, Scout>,
    scouted_at: Time,
}

impl Examiner {
    /// `port` is that of the `udp` transport.
    pub fn new(port: u16) -> Self {
        Self {
            port,
            askers: Vec::new(),
            paid_at: BTreeMap::new(),
            scouts: BTreeMap::new(),
            scouted_at: Time::ZERO,
        }
    }

    pub fn begin(
        &mut self,
        now: Time,
        node: &mut RealNode,
        (client, who): (usize, &Credentials),
        host: IpAddr,
    ) -> Result<(), Denial> {
        if !is_another_host(host, node.addr()) {
            return Err(Denial::Forbidden(format!(
                "{host} is not the address of another host"
            )));
        }
        self.charge(now, who.uid, node.access().is_admin(who))?;
        let uid = who.uid;
        self.askers.push(Asker { client, uid, host });
        node.examine(now, host);
        Ok(())
    }

    fn charge(&mut self, now: Time, uid: u32, is_admin: bool) -> Result<(), Denial> {
        let own = self.askers.iter().filter(|asker| asker.uid == uid).count();
        let room = MAX_EXAMINATIONS / if is_admin { 1 } else { 2 };
        if own >= MAX_EXAMINATIONS_OF_USER || self.askers.len() >= room {
            let why = "too many hosts are being examined";
            return Err(Denial::Exhausted(why.into()));
        }
        self.paid_at.retain(|_, paid_at| *paid_at > now);
        let paid_at = self.paid_at.entry(uid).or_insert(now);
        if *paid_at - now >= EXAMINATION_INTERVAL * EXAMINATION_BURST {
            let why = format!("user {uid} has hosts examined too often");
            return Err(Denial::Exhausted(why));
        }
        *paid_at = *paid_at + EXAMINATION_INTERVAL;
        Ok(())
    }

    /// The clients whose answers are ready. The node asks for a turn at each step, so this needs no timer.
    #[inline]
    pub fn take_answers(
        &mut self,
        clock: fn() -> Time,
        node: &mut RealNode,
    ) -> Vec<(usize, Examination)> {
        let mut answers = Vec::new();
        if self.askers.is_empty() {
            return answers;
        }
        while let Some((host, examination)) = node.examinations().next_finished() {
            self.scouts.remove(&host);
            let askers = self.askers.extract_if(.., |asker| asker.host == host);
            answers.extend(askers.map(|asker| (asker.client, examination.clone())));
        }
        self.scout(clock(), node);
        answers
    }

    /// Linux sends each host one ICMP error a second, for whichever packet comes first. A session's
    /// calls would get nearly all of them, were the scout's datagrams not far more frequent.
    fn scout(&mut self, now: Time, node: &mut RealNode) {
        if now - self.scouted_at < EXAMINATION_STEP_TIME * 3 / 4 {
            return;
        }
        self.scouted_at = now;
        for (host, transport) in Vec::from_iter(node.examinations().silent(now)) {
            let port = match transport.carrier() {
                Carrier::Udp => self.port,
                Carrier::Roce => roce::UDP_PORT,
                _ => continue,
            };
            if !self.scouts.contains_key(&host)
                && let Ok(scout) = Scout::open(node.addr(), (host, port).into())
            {
                self.scouts.insert(host, scout);
            }
            if let Some(obstacle) = self.scouts.get(&host).and_then(Scout::try_again) {
                node.examinations().explain_silence(host, obstacle);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_gets_a_burst_and_then_a_trickle_and_others_are_not_held_up() {
        let mut examiner = Examiner::new(1);
        let mut flood = |now, uid| {
            let granted = (0..1000).filter(|_| examiner.charge(now, uid, false).is_ok());
            granted.count() as u32
        };
        assert_eq!(flood(Time::ZERO, 7), EXAMINATION_BURST);
        assert_eq!(flood(Time::ZERO + EXAMINATION_INTERVAL * 3, 7), 3);
        assert_eq!(flood(Time::ZERO, 8), EXAMINATION_BURST);
    }

    #[test]
    fn users_cannot_take_the_places_of_admins() {
        let mut examiner = Examiner::new(1);
        let mut fill = |uid, is_admin| {
            while examiner.charge(Time::ZERO, uid, is_admin).is_ok() {
                let (client, host) = (0, [127, 0, 0, 2].into());
                examiner.askers.push(Asker { client, uid, host });
            }
            examiner.askers.len()
        };
        assert_eq!(fill(1, false), MAX_EXAMINATIONS_OF_USER);
        let all_users = (2..100).map(|uid| fill(uid, false)).max().unwrap();
        assert_eq!(all_users, MAX_EXAMINATIONS / 2);
        assert_eq!(fill(0, true), all_users + MAX_EXAMINATIONS_OF_USER);
    }
}
