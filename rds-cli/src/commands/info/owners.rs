//! The names of users and processes, which the daemon knows only by number.

use std::collections::HashMap;
use std::fs;

use nix::unistd::User;

/// Looks each number up once: the user database may be across a network.
#[derive(Debug, Default)]
pub struct Owners {
    users: HashMap<u32, Option<String>>,
    processes: HashMap<u32, Option<String>>,
}

impl Owners {
    pub fn user(&mut self, uid: u32) -> Option<String> {
        let look_up = || Some(User::from_uid(uid.into()).ok()??.name);
        self.users.entry(uid).or_insert_with(look_up).clone()
    }

    pub fn process(&mut self, pid: u32) -> Option<String> {
        let look_up = || {
            let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
            Some(String::from_utf8_lossy(name.trim_ascii_end()).into_owned())
        };
        self.processes.entry(pid).or_insert_with(look_up).clone()
    }

    /// Pids are used again, so their names hold only for a moment.
    pub fn forget_processes(&mut self) {
        self.processes.clear();
    }
}
