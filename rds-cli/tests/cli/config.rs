use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rds_sock::{DaemonClient, RdsSocket};
use system_tests::{KeyFile, Node, Process, random_loopback, run};

use crate::{assert_reaches, binaries, bind, check, name_of, node, private_file};

#[test]
fn paths_are_relative_to_the_file_and_flags_override_it() {
    let (keys, addr) = (KeyFile::generate(&binaries()), random_loopback());
    let directory = Path::new(keys.path()).parent().unwrap();
    let config = tempfile::NamedTempFile::new_in(directory).unwrap();
    let text = "addr = ['192.0.2.77', '192.0.2.78']\nport = 16999\nkey-file = 'key'\n\
                socket = 'rds.sock'\nstate-dir = 'state'";
    fs::write(&config, text).unwrap();
    let mut rdsd = Command::new(binaries().rdsd);
    let mut daemon =
        Process::spawn(rdsd.args(["--config", name_of(&config), "--addr", &addr.to_string()]));
    daemon.wait_for_stderr("ready");

    let mut client = DaemonClient::connect(Some(&directory.join("rds.sock"))).unwrap();
    let info = client.info().unwrap();
    assert_eq!((info.addr, info.keys.len()), ((addr, 16999).into(), 1));
    assert!(directory.join("state").is_dir());
    // It takes nothing that the running daemon has.
    check(&["--config", name_of(&config), "--addr", &addr.to_string()]).succeeds();
}

#[test]
fn check_warns_of_what_is_left_open() {
    let keys = KeyFile::generate(&binaries());
    let policy = private_file("[access]\nattach = [1001]");
    let warnings = |args: &[&str]| check(args).exits(0).stderr;
    let open = warnings(&["--config", name_of(&policy)]);
    assert!(open.starts_with("warning: with no cluster key"), "{open}");
    assert!(warnings(&["--join", "192.0.2.1"]).contains("cannot be joined from 127.0.0.1"));
    (check(&["--state-dir", name_of(&policy)]).exits(1)).says(&["not a directory"]);
    let keyed = ["--config", name_of(&policy), "--key-file", keys.path()];
    assert_eq!(warnings(&keyed), "");
    let plain = warnings(&["--key-file", keys.path(), "--peer", "10.0.0.0/8=roce"]);
    assert!(
        plain.starts_with("warning: --peer 10.0.0.0/8=roce"),
        "{plain}"
    );
}

#[test]
fn error_shows_the_line_and_what_to_do() {
    for (line, why) in [
        ("key_file = 'key'", r#"did you mean "key-file"?"#),
        ("Adress = '127.0.0.1'", r#"did you mean "addr"?"#),
        ("zzz = 1", "the keys here are addr, port"),
        ("port = 70000", "from 1 to 65535"),
        ("port = [1, 2]", "found a list"),
        ("addr = 127.0.0.1", "straight double quotes"),
        (
            "addr = ['127.0.0.1', 'db1']",
            r#""db1" is not an IP address"#,
        ),
        ("priority = 2", "duplicate key"),
        ("down-after = 2", "such as 500ms"),
        ("peer = '10.0.0.0/8=pigeon'", "is not a transport"),
        ("down-after = '2h'", "between 100 ms and an hour"),
        ("addr = '192.0.2.1'", "--key-file"),
        ("join = '127.0.0.300'", "not a valid address"),
        ("join = '::1'", "cannot join"),
        ("metrics = 9385", "as in 127.0.0.1:9385"),
        ("log-level = 'loud'", "expected off, error"),
        ("allow = []", "every host or none"),
        ("key-file = ''", "is empty"),
        ("key-file = '~/key'", "write the path in full"),
    ] {
        let config = private_file(format!("# settings\r\npriority = 1\r\n{line}\r\n"));
        let said = [name_of(&config), &format!("line 3: {line}\n"), why];
        check(&["--config", name_of(&config)]).exits(1).says(&said);
    }
    let pasted = private_file("port\u{a0}= 7");
    check(&["--config", name_of(&pasted)])
        .exits(1)
        .says(&[r"line 1: port\u{a0}= 7"]);
    let hostile = private_file("\"\\u001b[2J\" = 1 # \u{9b}");
    let said = check(&["--config", name_of(&hostile)]).exits(1).stderr;
    assert!(!said.contains(['\x1b', '\u{9b}']), "{said:?}");
}

#[test]
fn file_that_is_unfit_as_a_whole_is_refused() {
    let refused = |path: &str, why| check(&["--config", path]).exits(1).says(&[path, why]);
    let config = private_file("");
    for (mode, is_fit) in [(0o644, true), (0o664, false), (0o646, false)] {
        fs::set_permissions(&config, Permissions::from_mode(mode)).unwrap();
        if is_fit {
            check(&["--config", name_of(&config)]).succeeds();
        } else {
            refused(name_of(&config), "chmod go-w");
        }
    }
    refused(
        name_of(&private_file("#".repeat(2 << 20))),
        "over the limit of 1 MiB",
    );
    refused(name_of(&private_file(b"\xff\xfep\0o\0r\0t\0")), "UTF-16");
    refused(
        name_of(&private_file(b"\n# caf\xe9")),
        "line 2 is not UTF-8",
    );
    refused("/nonexistent/rds.toml", "No such file");
    let deep = private_file(format!("addr = {}", "[".repeat(100_000)));
    assert!(refused(name_of(&deep), "line 1").stderr.len() < 1000);
}

#[test]
fn reload_is_all_or_nothing_and_names_what_needs_a_restart() {
    let config = private_file("");
    let mut a = Node::on_loopback(
        &binaries(),
        random_loopback(),
        &["--config", name_of(&config)],
    );
    let b = node();
    for (rest, why) in [
        ("priorty = 3", "line 2: priorty = 3"),
        (
            "port = 7\ncluster = 'blue'",
            "only a restart can change port, cluster",
        ),
    ] {
        fs::write(&config, format!("allow = '192.0.2.0/24'\n{rest}")).unwrap();
        let outcome = a.try_reload();
        assert!(
            outcome.contains("nothing has changed") && outcome.contains(why),
            "{outcome}"
        );
        assert_reaches(&a, &b);
    }
    fs::write(&config, "allow = '192.0.2.0/24'").unwrap();
    a.reload();
    run(&mut a.cli(&["send", &b.dest(4000), "hello"]))
        .exits(1)
        .says(&["--allow"]);
}

#[test]
fn hang_up_does_not_end_a_daemon_that_has_no_file() {
    let mut a = node();
    a.reload();
    assert_reaches(&a, &a);
}

#[test]
fn quota_comes_and_goes_with_a_reload() {
    let config = private_file("");
    let mut a = Node::on_loopback(
        &binaries(),
        random_loopback(),
        &["--config", name_of(&config)],
    );
    let _first = bind(&a, 0);
    let uid = rustix::process::geteuid().as_raw();
    fs::write(&config, format!("[quota.user.{uid}]\nsockets = 1")).unwrap();
    a.reload();
    let refusal = RdsSocket::bind_at(a.socket(), 0).unwrap_err().to_string();
    assert!(refusal.contains("quota"), "{refusal}");
    fs::write(&config, "").unwrap();
    a.reload();
    bind(&a, 0);
}
