//! A machine of the test's own: namespaces with an empty `/run`, `/tmp` and `/dev/shm`, and only loopback.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use socket2::{Domain, SockAddr, Socket, Type};
use system_tests::{Binaries, PATIENCE, Process};

/// The programs are copied first, since the checkout may be under /tmp, or closed to other users.
const SETUP: &str = r#"
    mount -t tmpfs -o mode=755 rds-test /run
    install -D -m 755 -t /run/bin "$1/rdsd" "$1/rds-cli" "$1/librds_preload.so"
    mount -t tmpfs -o mode=1777 rds-test /tmp
    mount -t tmpfs -o mode=1777 rds-test /dev/shm
    ip link set lo up
    echo ready
    exec cat
"#;

#[derive(Clone, Copy, Debug)]
pub struct User {
    pub uid: u32,
    gid: u32,
    groups: &'static [u32],
}

impl User {
    pub const fn new(uid: u32) -> Self {
        let (gid, groups) = (uid, &[]);
        Self { uid, gid, groups }
    }

    pub fn with_primary(self, gid: u32) -> Self {
        Self { gid, ..self }
    }

    /// Only for [`does`](Self::does).
    pub fn with_groups(self, groups: &'static [u32]) -> Self {
        Self { groups, ..self }
    }

    /// Runs `action` on a thread that is this user's: to the kernel, each has its own ids.
    pub fn does<T: Send>(self, action: impl FnOnce() -> T + Send) -> T {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let groups: Vec<_> = self.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
        let as_user = || {
            set_thread_groups(&groups).unwrap();
            set_thread_res_gid(gid, gid, gid).unwrap();
            set_thread_res_uid(uid, uid, uid).unwrap();
            action()
        };
        std::thread::scope(|scope| scope.spawn(as_user).join().unwrap())
    }
}

pub struct Machine {
    /// The namespaces last as long as it does.
    keeper: Process,
    root: File,
}

impl Machine {
    pub fn new() -> Self {
        let mut unshare = Command::new("unshare");
        unshare.args(["--mount", "--net", "--propagation=private"]);
        unshare.args(["sh", "-ec", SETUP, "sh"]);
        let mut keeper = Process::spawn(unshare.arg(Binaries::release().rdsd.with_file_name("")));
        keeper.wait_for_stdout("ready");
        let root = File::open(format!("/proc/{}/root", keeper.pid())).unwrap();
        Self { keeper, root }
    }

    /// How any thread of this process reaches a file of the machine. It is none of the default paths.
    pub fn path(&self, inside: &str) -> PathBuf {
        format!("/proc/self/fd/{}{inside}", self.root.as_raw_fd()).into()
    }

    /// Makes it if need be.
    pub fn make_dir(&self, inside: &str, owner: User, mode: u32) {
        let path = self.path(inside);
        fs::create_dir_all(&path).unwrap();
        chown(&path, Some(owner.uid), Some(owner.gid)).unwrap();
        set_mode(&path, mode);
    }

    /// Each of the wrappers becomes the next, so the pid is the program's.
    pub fn command(&self, user: User, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.args([
            "--mount",
            "--net",
            &format!("--target={}", self.keeper.pid()),
        ]);
        command.args([
            "setpriv",
            "--clear-groups",
            "--reuid",
            &user.uid.to_string(),
        ]);
        command.args(["--regid", &user.gid.to_string(), program]);
        command.env_remove("RDS_SOCKET").env_remove("RDS_LOG");
        command.env_remove("XDG_RUNTIME_DIR");
        command
    }

    pub fn cli(&self, user: User, args: &[&str]) -> Command {
        let mut command = self.command(user, "/run/bin/rds-cli");
        command.args(args);
        command
    }

    pub fn rdsd(&self, user: User, args: &[&str]) -> Command {
        let mut command = self.command(user, "/run/bin/rdsd");
        command.args(args);
        command
    }

    pub fn start_daemon(&self, user: User, args: &[&str]) -> Process {
        let mut daemon = Process::spawn(&mut self.rdsd(user, args));
        daemon.wait_for_stderr("ready");
        daemon
    }

    /// A socket that `user` listens at, wherever it is.
    pub fn listen(&self, user: User, inside: &str) -> StandIn {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        (socket.bind(&SockAddr::unix(self.path(inside)).unwrap())).unwrap();
        set_mode(&self.path(inside), 0o666);
        user.does(|| socket.listen(128)).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        StandIn(socket)
    }
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

pub struct StandIn(Socket);

impl StandIn {
    /// Its first bytes, or none if it hangs up without any.
    pub fn next_caller_says(&self) -> Vec<u8> {
        let mut words = [0; 64];
        let len = self.0.accept().unwrap().0.read(&mut words).unwrap();
        words[..len].to_vec()
    }
}
