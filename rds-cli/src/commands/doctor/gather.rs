//! Collecting the evidence, in bounded time: whatever may block runs in a thread that can be left behind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use rds_proto::local::{Examination, Info, VERSION};
use rds_sock::{DaemonClient, Error};

use super::diagnosis::is_in_trouble;
use super::evidence::{Evidence, Names, Observation, Target, Unavailable};
use super::machine;
use super::symptoms::{Course, Symptom};
use crate::owners::{process_name, user_name};

/// With the time for names, it keeps the promise of 10 s.
const OBSERVATION_TIME: Duration = Duration::from_millis(8500);
const NAMING_TIME: Duration = Duration::from_millis(500);
/// For one answer of the daemon's, and for the resolver's.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long it goes on looking for the sake of symptoms that come and go.
const WATCH_TIME: Duration = Duration::from_secs(3);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// With no host named. It leaves some of the user's limit for another command.
const MAX_EXAMINED: usize = 12;

/// What `work` gives, unless `deadline` comes first.
fn by<T: Send + 'static>(
    deadline: Instant,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (result, received) = mpsc::channel();
    let worker = thread::Builder::new().spawn(move || drop(result.send(work())));
    worker.ok()?;
    let left = deadline.saturating_duration_since(Instant::now());
    received.recv_timeout(left).ok()
}

pub fn gather(socket: Option<PathBuf>, host: Option<&str>) -> Evidence {
    let (deadline, uid) = (
        Instant::now() + OBSERVATION_TIME,
        rustix::process::geteuid().as_raw(),
    );
    let (mut uids, mut pids) = (BTreeSet::from([uid]), BTreeSet::new());
    let daemon = Daemon::connect(socket).and_then(|daemon| {
        let shares_pids = daemon.pid.is_some();
        let seen = daemon.observe(host, deadline)?;
        uids.extend(seen.users.iter().map(|user| user.uid));
        for socket in seen.info.sockets.iter().filter(|it| it.congested) {
            uids.insert(socket.uid);
            // Where the daemon itself cannot be seen, its pids are other processes' here.
            pids.extend(shares_pids.then_some(socket.pid));
        }
        Ok(seen)
    });
    if let Err(Unavailable::Barred(barrier)) = &daemon {
        uids.insert(barrier.owner);
    }
    let named = |ids: BTreeSet<u32>, name: fn(u32) -> Option<String>| {
        let look_up = move || {
            ids.into_iter()
                .filter_map(|id| Some((id, name(id)?)))
                .collect()
        };
        by(Instant::now() + NAMING_TIME / 2, look_up).unwrap_or_default()
    };
    let names = Names {
        users: named(uids, user_name),
        processes: named(pids, process_name),
    };
    Evidence { daemon, uid, names }
}

struct Daemon {
    /// A look that never returned has taken it along.
    client: Option<DaemonClient>,
    socket: PathBuf,
    pid: Option<u32>,
}

impl Daemon {
    fn connect(socket: Option<PathBuf>) -> Result<Self, Unavailable> {
        let connect = move || {
            let socket = socket.as_deref();
            DaemonClient::connect(socket).map_err(|error| machine::explain(error, socket))
        };
        let client =
            by(Instant::now() + PATIENCE, connect).ok_or_else(|| machine::stuck(None))??;
        Ok(Self {
            socket: client.socket_path().to_owned(),
            pid: client.daemon_pid(),
            client: Some(client),
        })
    }

    /// None if it has not answered by `deadline`.
    fn look(&mut self, deadline: Instant) -> Result<Option<Info>, Unavailable> {
        let ask = |mut client: DaemonClient| by(deadline, move || (client.info(), client));
        let Some((info, client)) = self.client.take().and_then(ask) else {
            return Ok(None);
        };
        let other_version = client.other_version();
        self.client = Some(client);
        info.map(Some).map_err(|error| match other_version {
            Some(theirs) => Unavailable::LocalVersion {
                ours: VERSION,
                theirs,
            },
            None => machine::explain(error, Some(&self.socket)),
        })
    }

    fn observe(
        mut self,
        host: Option<&str>,
        deadline: Instant,
    ) -> Result<Observation, Unavailable> {
        let patience = || (Instant::now() + PATIENCE).min(deadline);
        let mut info = (self.look(patience())?).ok_or_else(|| machine::stuck(self.pid))?;
        let mut looked_at = Instant::now();
        let users = info.users.clone();
        let target = host.map(|host| resolve(host, info.addr.ip(), patience()));
        let peers = match target {
            Some(Target::Peer(peer)) => vec![peer],
            Some(_) => Vec::new(),
            None => worst_peers(&info),
        };
        let (found, findings) = mpsc::channel();
        for &peer in &peers {
            let (found, socket) = (found.clone(), self.socket.clone());
            let work = move || drop(found.send((peer, examine(&socket, peer))));
            // Without a thread, it is one that the time ran out for.
            let _ = thread::Builder::new().spawn(work);
        }

        let (mut course, mut examinations) = (Course::default(), BTreeMap::new());
        let mut watch_until = Instant::now() + WATCH_TIME;
        while Instant::now() + 2 * LOOK_INTERVAL < deadline {
            thread::sleep(LOOK_INTERVAL);
            for (peer, examination) in findings.try_iter() {
                // Only from now on is it known that the session could be up.
                if is_reached(&examination) {
                    course.forget(Symptom::Unconnected(peer));
                    watch_until = Instant::now() + WATCH_TIME;
                }
                examinations.insert(peer, examination);
            }
            let later = match self.look(patience())? {
                Some(later) => later,
                None if looked_at.elapsed() < PATIENCE => break,
                None => return Err(machine::stuck(self.pid)),
            };
            // Two looks far apart say little of the time between them.
            course.observe(&info, &later, looked_at.elapsed().min(3 * LOOK_INTERVAL));
            (info, looked_at) = (later, Instant::now());
            let matters = |symptom| match symptom {
                Symptom::Unconnected(peer) => {
                    examinations.get(&peer).map_or(host.is_none(), is_reached)
                }
                Symptom::Held(peer, _) => host.is_none() || peers.contains(&peer),
                _ => true,
            };
            let is_in_doubt = looked_at < watch_until && course.doubtful().any(matters);
            if examinations.len() == peers.len() && !is_in_doubt {
                break;
            }
        }
        for peer in peers {
            (examinations.entry(peer)).or_insert_with(|| Err("the time ran out".into()));
        }
        Ok(Observation {
            socket: self.socket,
            info,
            users,
            symptoms: course.lasting(),
            target,
            examinations,
        })
    }
}

fn is_reached(examination: &Result<Examination, String>) -> bool {
    examination.as_ref().is_ok_and(|it| it.outcome.is_ok())
}

fn resolve(host: &str, local: IpAddr, deadline: Instant) -> Target {
    let name = host.to_owned();
    by(deadline, move || machine::resolve(&name, local)).unwrap_or_else(|| Target::Unresolved {
        name: host.into(),
        why: format!("the resolver has not answered in {} s", PATIENCE.as_secs()),
    })
}

/// Some of the hosts to join that are missing, and of the sessions in trouble those for which most waits.
fn worst_peers(info: &Info) -> Vec<IpAddr> {
    let mut sessions = Vec::from_iter(info.sessions.iter().filter(|it| is_in_trouble(it)));
    sessions.sort_by_key(|it| Reverse(it.queued_bytes));
    let mut peers = Vec::from_iter(info.missing_seeds.iter().copied().take(MAX_EXAMINED / 3));
    for session in sessions {
        if peers.len() < MAX_EXAMINED && !peers.contains(&session.peer) {
            peers.push(session.peer);
        }
    }
    peers
}

/// Has the daemon examine `peer`, and waits its turn if that is at a limit.
fn examine(socket: &Path, peer: IpAddr) -> Result<Examination, String> {
    let give_up_at = Instant::now() + PATIENCE;
    loop {
        match DaemonClient::connect(Some(socket)).and_then(|mut client| client.examine(peer)) {
            Err(Error::Exhausted(_)) if Instant::now() < give_up_at => thread::sleep(LOOK_INTERVAL),
            outcome => return outcome.map_err(|error| error.problem()),
        }
    }
}
