//! The names of users and processes, which the daemon knows only by number.

use std::collections::HashMap;
use std::fs;

use nix::unistd::User;

pub fn user_name(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}

pub fn process_name(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
}

/// Looks each number up once: the user database may be across a network.
#[derive(Debug, Default)]
pub struct Owners {
    users: HashMap<u32, Option<String>>,
    /// None if the daemon's pids mean nothing here.
    processes: Option<HashMap<u32, Option<String>>>,
}

impl Owners {
    /// Precedes each answer of a daemon, since pids are used again. Where the daemon itself cannot
    /// be seen, as from a container, its pids are other processes' here.
    pub fn meet(&mut self, daemon_pid: Option<u32>) {
        self.processes = daemon_pid.map(|_| HashMap::new());
    }

    pub fn user(&mut self, uid: u32) -> Option<String> {
        let name = self.users.entry(uid).or_insert_with(|| user_name(uid));
        name.clone()
    }

    pub fn process(&mut self, pid: u32) -> Option<String> {
        let name = self.processes.as_mut()?.entry(pid);
        name.or_insert_with(|| process_name(pid)).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pids_of_a_daemon_that_cannot_be_seen_are_given_no_names() {
        let (mut owners, pid) = (Owners::default(), std::process::id());
        owners.meet(Some(1));
        assert!(owners.process(pid).is_some());
        owners.meet(None);
        assert_eq!(owners.process(pid), None);
    }
}
