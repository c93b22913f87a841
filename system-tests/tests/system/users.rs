//! What one user may do beside another, and who can stand at a default path.

mod machine;

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::{MetadataExt, lchown, symlink};
use std::os::unix::net::UnixStream;

use rds_sock::{Cluster, DaemonClient, Error, RdsSocket};
use system_tests::{PATIENCE, Process, Signal, run, wait_until};

use self::machine::{Machine, User};

const ROOT: User = User::new(0);
const ALICE: User = User::new(61_001);
const BOB: User = User::new(61_002);
/// The system user that a package runs the daemon as.
const RDS: User = User::new(61_009);

const SYSTEM_SOCKET: &str = "/run/rds/rds.sock";
const CONFIG: &str = "/run/rdsd.toml";

impl Machine {
    fn configure(&self, text: &str) {
        fs::write(self.path(CONFIG), text).unwrap();
    }

    fn bind(&self, user: User, socket: &str, port: u16) -> rds_sock::Result<RdsSocket> {
        user.does(|| RdsSocket::bind_at(self.path(socket), port))
    }
}

#[track_caller]
fn assert_forbidden<T: std::fmt::Debug>(outcome: rds_sock::Result<T>, text: &str) {
    assert!(
        matches!(&outcome, Err(Error::Forbidden(why)) if why.contains(text)),
        "{outcome:?}"
    );
}

fn echo(socket: &RdsSocket) -> rds_sock::Result<()> {
    socket.set_read_timeout(Some(PATIENCE))?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.send_to(b"echo", socket.local_addr())?;
    socket.recv(&mut [0; 4]).map(drop)
}

#[test]
#[ignore = "needs root"]
fn with_no_file_everyone_may_bind_but_not_low_ports_and_sees_only_their_own() {
    let machine = Machine::new();
    let _daemon = machine.start_daemon(ROOT, &[]);
    let mut alices = Process::spawn(&mut machine.cli(ALICE, &["recv", "4000"]));
    alices.wait_for_stderr("listening on");
    run(&mut machine.cli(BOB, &["send", "127.0.0.1:4000", "hello"])).succeeds();
    alices.wait_for_stdout("hello");

    run(&mut machine.cli(BOB, &["recv", "1023"]))
        .exits(1)
        .says(&["user 61002 may not bind port 1023", "[[reserve]]"]);
    let _roots = machine.bind(ROOT, SYSTEM_SOCKET, 1023).unwrap();

    let pid = format!("pid {} (rds-cli)", alices.pid());
    for (user, holder) in [(BOB, "another process"), (ALICE, &pid), (ROOT, &pid)] {
        run(&mut machine.cli(user, &["recv", "4000"]))
            .exits(1)
            .says(&[holder]);
    }
    let mut plain = BOB.does(|| UnixStream::connect(machine.path(SYSTEM_SOCKET)).unwrap());
    plain
        .write_all(b"P\x01\0\0\0\x03\0\0\0\0\x01\x0f\xa0")
        .unwrap();
    let mut answer = Vec::new();
    plain.read_to_end(&mut answer).unwrap();
    assert!(answer.ends_with(b"is held by another process"));

    for (user, shown, hidden) in [(ROOT, 2, 0), (ALICE, 1, 1), (BOB, 0, 2)] {
        let info = run(&mut machine.cli(user, &["info", "--json"])).json();
        assert_eq!(info["sockets"].as_array().unwrap().len(), shown);
        assert_eq!(info["hidden_sockets"], hidden);
    }
    let listing = run(&mut machine.cli(BOB, &["info", "sockets"])).text();
    assert!(listing.contains("2 sockets of other users are hidden"));

    run(&mut machine.cli(BOB, &["log-level"])).succeeds();
    for change in [["log-level", "off"], ["reset", "127.0.0.2"]] {
        (run(&mut machine.cli(BOB, &change)).exits(1)).says(&["user 61002 is not an admin"]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_preloaded_program_gets_eacces_sees_only_its_own_and_may_give_root_up() {
    const SCRIPT: &str = "
import os, socket
def bound(port):
    made = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    made.bind(('127.0.0.1', port))
    return made
low = bound(80)
if os.fork():
    exit(os.waitstatus_to_exitcode(os.wait()[1]))
os.setuid(61001)
low.sendto(b'still ours', ('127.0.0.1', 80))
print(low.recv(64).decode())
try:
    bound(81)
except PermissionError as refusal:
    print(refusal.errno)
own = bound(4000)
print(len(own.getsockopt(socket.SOL_RDS, 10006, 1024)) // 28)
";
    let machine = Machine::new();
    let _daemon = machine.start_daemon(ROOT, &[]);
    let mut python = machine.command(ROOT, "env");
    python.args(["LD_PRELOAD=/run/bin/librds_preload.so", "/usr/bin/python3"]);
    let finished = run(python.args(["-c", SCRIPT]))
        .succeeds()
        .says(&["may not bind port 81", "left out of RDS_INFO: 1"]);
    assert_eq!(finished.text(), "still ours\n13\n1\n");
}

#[test]
#[ignore = "needs root"]
fn only_an_admin_captures_and_only_for_as_long_as_it_is_one() {
    let machine = Machine::new();
    machine.configure("access.admins = [61001]");
    let mut daemon = machine.start_daemon(ROOT, &["--config", CONFIG]);
    let capture = |user| Process::spawn(&mut machine.cli(user, &["capture", "-w", "-"]));
    let refused = capture(BOB).finish().exits(1);
    assert!(
        refused
            .says(&["user 61002 is not an admin"])
            .stdout
            .is_empty()
    );

    let [mut alices, mut roots] = [ALICE, ROOT].map(capture);
    alices.wait_for_stderr("capturing");
    roots.wait_for_stderr("capturing");
    daemon.wait_for_stderr(&format!("capture started uid=61001 pid={}", alices.pid()));
    machine.configure("");
    daemon.signal(Signal::HUP);
    alices.finish().exits(1).says(&["no longer an admin"]);
    roots.stop(Signal::INT).succeeds();

    machine.make_dir("/run/alice", ALICE, 0o755);
    run(machine.command(ALICE, "touch").arg("/run/alice/planted")).succeeds();
    run(&mut machine.cli(ROOT, &["capture", "-w", "/run/alice/planted"]))
        .exits(1)
        .says(&["user 61001 owns it"]);

    run(machine.command(ALICE, "mkfifo").arg("/run/alice/pipe")).succeeds();
    let mut reader = Process::spawn(machine.command(ALICE, "cat").arg("/run/alice/pipe"));
    let to = |path| ["capture", "--timeout", "1ms", "-w", path];
    (run(&mut machine.cli(ROOT, &to("/run/alice/pipe"))).exits(1)).says(&["user 61001 owns it"]);
    assert!(reader.finish().stdout.is_empty());

    // As under sudo, where the pipe is that of the user's shell.
    let (_reader, writer) = std::io::pipe().unwrap();
    std::os::unix::fs::fchown(&writer, Some(61001), None).unwrap();
    let mut piped = Process::spawn_into(&mut machine.cli(ROOT, &to("/dev/stdout")), writer);
    piped.finish().succeeds();
}

#[test]
#[ignore = "needs root"]
fn users_and_groups_in_the_file_decide_and_a_reload_spares_what_is_open() {
    let (by_primary, by_supplementary) = (BOB.with_primary(61_100), BOB.with_groups(&[7, 61_100]));
    let machine = Machine::new();
    machine.configure(
        r#"
        [access]
        attach = [61001, "@61100"]
        admins = ["@61200"]
        [[reserve]]
        ports = [80]
        services = ["ledger"]
        users = ["@61100"]
        "#,
    );
    let mut daemon = machine.start_daemon(ROOT, &["--config", CONFIG]);
    let bind = |user, port| machine.bind(user, SYSTEM_SOCKET, port);
    let path = machine.path(SYSTEM_SOCKET);
    let info = |user: User| user.does(|| DaemonClient::connect(Some(&path))?.info());

    assert_forbidden(bind(BOB, 0), "may not use this daemon");
    assert_forbidden(info(BOB), "may not use this daemon");
    let nodes = BOB.does(|| Cluster::connect_at(&path)?.nodes());
    assert_forbidden(nodes, "may not use this daemon");
    assert_forbidden(bind(ALICE, 80), "reserved");
    drop(bind(by_primary, 80).unwrap());
    let (alices, bobs) = (bind(ALICE, 0).unwrap(), bind(by_supplementary, 80).unwrap());
    assert_forbidden(alices.register_service("ledger"), "service/ledger");
    assert_eq!(info(ALICE).unwrap().hidden_sockets, 1);
    assert_eq!(info(BOB.with_groups(&[61_200])).unwrap().sockets.len(), 2);

    // The next daemon learns a socket's groups again.
    daemon.kill();
    daemon = machine.start_daemon(ROOT, &["--config", CONFIG]);
    (by_supplementary.does(|| bobs.register_service("ledger"))).unwrap();

    machine.configure("[access]\nattach = [61001]");
    daemon.signal(Signal::HUP);
    daemon.wait_for_stderr("though user 61002 may not use this daemon");
    assert_forbidden(bind(by_supplementary, 0), "may not use this daemon");
    assert_forbidden(bobs.join_group("news"), "group/news");
    echo(&bobs).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_sockets_token_and_its_queue_are_of_no_use_to_another_user() {
    let machine = Machine::new();
    let mut daemon = machine.start_daemon(ROOT, &[]);
    let bind = |user, port| machine.bind(user, SYSTEM_SOCKET, port);
    let (alices, roots) = (bind(ALICE, 4000).unwrap(), bind(ROOT, 80).unwrap());
    daemon.kill();
    let _daemon = machine.start_daemon(ROOT, &[]);
    let sender = bind(ALICE, 0).unwrap();
    sender.send_to(b"for Alice", alices.local_addr()).unwrap();
    sender.flush().unwrap();

    assert!(matches!(
        bind(BOB, 4000),
        Err(Error::PortInUse { pid: 0, .. })
    ));
    assert_forbidden(BOB.does(|| echo(&alices)), "another user's socket");
    BOB.does(|| echo(&roots)).unwrap();
    drop(alices);
    // What was for Alice would not fit the echo's buffer.
    echo(&bind(BOB, 4000).unwrap()).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_system_user_serves_everyone_at_the_system_path_and_elsewhere_whom_it_is_told_to() {
    let machine = Machine::new();
    machine.make_dir("/run/rds", RDS, 0o755);
    let mut daemon = machine.start_daemon(RDS, &["--socket", SYSTEM_SOCKET]);
    run(&mut machine.cli(ALICE, &["ping", "127.0.0.1", "-c", "1"])).succeeds();
    machine.bind(RDS, SYSTEM_SOCKET, 80).unwrap();
    daemon.stop(Signal::TERM).succeeds();

    const SOCKET: &str = "/tmp/rds.sock";
    let args = ["--socket", SOCKET, "--config", CONFIG];
    let mode = || fs::metadata(machine.path(SOCKET)).unwrap().mode() & 0o777;
    machine.configure("");
    let mut daemon = machine.start_daemon(RDS, &args);
    assert_eq!(mode(), 0o600);
    machine.configure("[access]\nattach = [61001]");
    daemon.signal(Signal::HUP);
    wait_until("others can connect", || mode() == 0o666);
    let alices = machine.bind(ALICE, SOCKET, 0).unwrap();
    assert_forbidden(machine.bind(BOB, SOCKET, 0), "may not use this daemon");

    machine.configure("");
    daemon.kill();
    let _daemon = machine.start_daemon(RDS, &args);
    ALICE.does(|| echo(&alices)).unwrap();
    assert_forbidden(machine.bind(ALICE, SOCKET, 0), "may not use this daemon");
}

#[test]
#[ignore = "needs root"]
fn a_daemon_refuses_a_default_directory_that_is_not_its_alone() {
    let machine = Machine::new();
    machine.make_dir("/run/alices", ALICE, 0o700);
    machine.make_dir("/run/roots", ROOT, 0o700);
    // Anyone can write it, so the state is not kept beside a socket there.
    machine.make_dir("/tmp/open", ROOT, 0o777);
    let elsewhere = ["--socket", "/tmp/open/rds.sock"];
    let mut daemon = machine.start_daemon(ALICE, &elsewhere);
    let mut entries = fs::read_dir(machine.path("/dev/shm")).unwrap();
    let name = entries.next().unwrap().unwrap().file_name();
    let shared_state = format!("/dev/shm/{}", name.display());
    daemon.stop(Signal::TERM).succeeds();

    let beside = ["--socket", "/tmp/rds.sock"];
    for (user, args, dir, own) in [
        (ROOT, &[][..], "/run/rds", "/run/roots"),
        (ALICE, &[], "/dev/shm/rds-61001", "/run/alices"),
        (ALICE, &beside, "/tmp/rds.sock.state", "/run/alices"),
        (ALICE, &elsewhere, &shared_state, "/run/alices"),
    ] {
        let refuses = |fault: &str| {
            let refusal = run(&mut machine.rdsd(user, args)).exits(1);
            refusal.says(&[&format!("{dir} {fault}")]);
        };
        machine.make_dir(dir, BOB, 0o755);
        refuses("belongs to user 61002");
        machine.make_dir(dir, user, 0o775);
        refuses("can be written by other users");
        fs::remove_dir(machine.path(dir)).unwrap();
        symlink(own, machine.path(dir)).unwrap();
        lchown(machine.path(dir), Some(user.uid), None).unwrap();
        refuses("is a symbolic link");
        fs::remove_file(machine.path(dir)).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_client_sends_nothing_to_another_users_listener_at_a_default_path() {
    let machine = Machine::new();
    let refused = |cause: &str| {
        let refusal = run(&mut machine.cli(ALICE, &["recv", "4000"])).exits(1);
        refusal.says(&["may not be the daemon's", cause]);
    };
    for dir in ["/dev/shm/rds-61001", "/run/rds"] {
        machine.make_dir(dir, if dir == "/run/rds" { ROOT } else { ALICE }, 0o755);
        let stand_in = machine.listen(BOB, &format!("{dir}/rds.sock"));
        refused("listens there is user 61002's");
        assert_eq!(stand_in.next_caller_says(), b"");
        machine.make_dir(dir, ALICE, 0o777);
        refused("can be written by other users");
        // With a /run like this, owning a directory there proves nothing.
        machine.make_dir("/run", ROOT, 0o1777);
        machine.make_dir(dir, BOB, 0o755);
        refused("belongs to user 61002");
        machine.make_dir("/run", ROOT, 0o755);
        fs::remove_dir_all(machine.path(dir)).unwrap();
    }
}

#[test]
#[ignore = "needs root"]
fn a_socket_waits_out_a_stand_in_for_its_own_daemon() {
    let machine = Machine::new();
    let mut daemon = machine.start_daemon(ALICE, &[]);
    let mut receiver = Process::spawn(&mut machine.cli(ALICE, &["recv", "4000"]));
    receiver.wait_for_stderr("listening on");
    daemon.stop(Signal::TERM).succeeds();

    let stand_in = machine.listen(BOB, "/dev/shm/rds-61001/rds.sock");
    assert_eq!(stand_in.next_caller_says(), b"");
    drop(stand_in);
    let _daemon = machine.start_daemon(ALICE, &[]);
    run(&mut machine.cli(ALICE, &["send", "127.0.0.1:4000", "hello"])).succeeds();
    receiver.wait_for_stdout("hello");
}
