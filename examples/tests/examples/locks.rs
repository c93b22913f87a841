//! The lock manager, while its holders, its daemons and it itself are killed.

use std::net::IpAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{env, fs, thread};

use rds_daemon::{Config, Daemon};
use system_tests::{Process, random_loopback, run, wait_until};
use tempfile::TempDir;

const PROGRAM: &str = env!("CARGO_BIN_EXE_lock-manager");

/// A host whose daemon is a process, so that it can be killed. The first has the manager.
struct Site {
    addr: IpAddr,
    directory: TempDir,
}

impl Site {
    fn new() -> Self {
        Self {
            addr: random_loopback(),
            directory: TempDir::new_in("/dev/shm").unwrap(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// This package has no `rdsd`, so the test runs itself as one.
    fn start_daemon(&self) -> Process {
        let mut daemon = Process::spawn(
            Command::new(env::current_exe().unwrap())
                .args(["--exact", "locks::be_a_daemon", "--ignored"])
                .env("SITE_ADDR", self.addr.to_string())
                .current_dir(self.directory.path()),
        );
        daemon.wait_until("ready", |_| {
            UnixStream::connect(self.path("rds.sock")).is_ok()
        });
        daemon
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(PROGRAM);
        command.env("RDS_SOCKET", self.path("rds.sock")).args(args);
        command
    }

    fn manager_command(&self) -> Command {
        self.command(&["serve", "4000", self.path("locks").to_str().unwrap()])
    }

    fn start_manager(&self) -> Process {
        // The port of a manager that was killed may not be free yet.
        let mut manager = Process::spawn(&mut self.manager_command());
        wait_until("the manager listens", || {
            if !manager.is_running() {
                assert!(manager.stderr().contains("in use"), "{}", manager.stderr());
                manager = Process::spawn(&mut self.manager_command());
            }
            manager.stderr().contains("listening on")
        });
        manager
    }

    fn ask_for(&self, lock: &str, manager: &Site) -> Process {
        Process::spawn(&mut self.command(&["hold", &format!("{}:4000", manager.addr), lock]))
    }
}

#[test]
#[ignore = "the tests here run it as a process of its own"]
fn be_a_daemon() {
    let Ok(addr) = env::var("SITE_ADDR") else {
        return;
    };
    let here = env::current_dir().unwrap();
    let mut config = Config::default();
    config.addr = addr.parse().unwrap();
    config.socket = Some(here.join("rds.sock"));
    config.state_dir = Some(here.join("state"));
    config.down_after = Duration::from_millis(300);
    Daemon::start(&config).unwrap().run().unwrap();
}

fn token_of(client: &Process) -> Option<u64> {
    let printed = String::from_utf8(client.stdout()).unwrap();
    Some(printed.strip_suffix('\n')?.parse().unwrap())
}

fn await_token(client: &mut Process) -> u64 {
    client.wait_until("it has the lock", |client| token_of(client).is_some());
    token_of(client).unwrap()
}

/// A lock with a holder, and a rival who must not get it before that one lets go.
struct Contest {
    lock: String,
    token: u64,
    holder: Process,
    rival: Process,
}

impl Contest {
    fn start(lock: &str, site: &Site, manager: &Site) -> Self {
        let mut holder = site.ask_for(lock, manager);
        let token = await_token(&mut holder);
        let mut rival = manager.ask_for(lock, manager);
        rival.wait_for_stderr("waiting");
        Self {
            lock: lock.into(),
            token,
            holder,
            rival,
        }
    }

    fn check(&mut self) {
        assert_eq!(token_of(&self.rival), None, "{} is held twice", self.lock);
        assert!(self.holder.is_running(), "{}", self.holder.stderr());
    }

    fn hand_over(mut self, end: impl FnOnce(&mut Process)) -> u64 {
        self.check();
        end(&mut self.holder);
        let token = await_token(&mut self.rival);
        assert!(token > self.token, "{token} came after {}", self.token);
        token
    }
}

fn release(holder: &mut Process) {
    drop(holder.take_stdin());
}

/// Takes and releases one lock over and over, so that faults fall in the midst of grants.
fn churn(site: &Site, manager: &Site, tokens: &Mutex<Vec<u64>>, stop: &AtomicBool) {
    while !stop.load(SeqCst) {
        let mut client = site.ask_for("busy", manager);
        // It fails if it starts while its daemon is away.
        wait_until("the busy lock is granted", || {
            token_of(&client).is_some() || !client.is_running() || stop.load(SeqCst)
        });
        let Some(token) = token_of(&client) else {
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        let mut tokens = tokens.try_lock().expect("the busy lock is held twice");
        assert!(tokens.last() < Some(&token), "{token} after {tokens:?}");
        tokens.push(token);
        // The time for which a second holder would be caught.
        thread::sleep(Duration::from_millis(20));
        drop(tokens);
        release(&mut client);
        wait_until("the holder ends", || !client.is_running());
    }
}

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillManager,
    KillDaemon(usize),
    LoseState(usize),
    /// The daemon stays away for longer than the manager's grace.
    Outage(usize),
}

#[test]
fn no_lock_is_held_twice_and_tokens_rise_whatever_is_killed() {
    use Fault::{KillDaemon, KillManager, LoseState, Outage};
    let seed = env::var("RDS_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = fastrand::Rng::with_seed(seed);
    let remote = random.usize(1..3);
    let mut rounds = [
        vec![LoseState(remote), KillDaemon(0), KillManager],
        vec![LoseState(0), KillDaemon(remote), KillManager],
        vec![Outage(3 - remote), LoseState(remote), KillManager],
    ];
    random.shuffle(&mut rounds);
    rounds.iter_mut().for_each(|faults| random.shuffle(faults));
    println!("RDS_SEED={seed}: {rounds:?}");

    let sites = [(); 3].map(|()| Site::new());
    let home = &sites[0];
    let mut daemons = sites.each_ref().map(Site::start_daemon);
    let mut manager = home.start_manager();
    let mut lasting = sites
        .each_ref()
        .map(|site| Contest::start(&site.addr.to_string(), site, home));
    let (busy_tokens, stop) = (Mutex::default(), AtomicBool::new(false));
    let mut last_token = 0;

    thread::scope(|scope| {
        let _stop = SetOnDrop(&stop);
        for site in &sites {
            scope.spawn(|| churn(site, home, &busy_tokens, &stop));
        }
        for (round, faults) in rounds.iter().enumerate() {
            let away = faults.iter().find_map(|fault| match fault {
                Outage(site) => Some(*site),
                _ => None,
            });
            for &fault in faults {
                thread::sleep(Duration::from_millis(random.u64(..150)));
                match fault {
                    KillManager => {
                        manager.kill();
                        manager = home.start_manager();
                    }
                    Outage(site) => daemons[site].kill(),
                    KillDaemon(site) | LoseState(site) => {
                        daemons[site].kill();
                        if matches!(fault, LoseState(_)) {
                            fs::remove_dir_all(sites[site].path("state")).unwrap();
                        }
                        daemons[site] = sites[site].start_daemon();
                    }
                }
            }

            // By the time that a dead holder's lock is freed, a living one's would have been too.
            let present: Vec<_> = (0..3).filter(|&site| Some(site) != away).collect();
            let site = &sites[random.choice(present).unwrap()];
            let doomed = Contest::start(&format!("doomed-{round}"), site, home);
            assert!(doomed.token > last_token);
            last_token = doomed.hand_over(Process::kill);
            if let Some(site) = away {
                manager.wait_for_stderr(&format!("{} is silent", sites[site].addr));
                daemons[site] = sites[site].start_daemon();
            }
            lasting.iter_mut().for_each(Contest::check);
        }
    });

    for contest in lasting {
        let token = contest.hand_over(release);
        assert!(token > last_token);
        last_token = token;
    }
    let grants = busy_tokens.into_inner().unwrap().len();
    println!("{grants} grants of the busy lock");
    assert!(grants > 0);
}

#[test]
fn a_client_says_that_there_is_no_manager_and_waits_for_one() {
    let site = Site::new();
    let _daemon = site.start_daemon();
    let mut client = site.ask_for("page", &site);
    client.wait_for_stderr("no socket is bound");
    let _manager = site.start_manager();
    assert_eq!(await_token(&mut client), 1);
}

#[test]
fn a_manager_does_not_start_beside_another_or_on_a_damaged_ledger() {
    let site = Site::new();
    let _daemon = site.start_daemon();
    let mut first = site.start_manager();
    run(&mut site.manager_command())
        .exits(1)
        .says(&["another manager"]);
    first.kill();
    fs::write(site.path("locks/ledger.json"), "{").unwrap();
    run(&mut site.manager_command())
        .exits(1)
        .says(&["locks: EOF"]);
}
