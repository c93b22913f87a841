//! What all commands share: how they fail.

use std::io;

use serde_json::Value;
use system_tests::{Process, run};

use crate::{cli, node};

#[test]
fn missing_daemon_is_named_by_every_command() {
    for args in [
        &["send", "127.0.0.1:4000", "hello"][..],
        &["recv", "4000"],
        &["ping", "127.0.0.1"],
        &["info"],
        &["nodes"],
        &["paths", "127.0.0.1"],
        &["services"],
        &["groups"],
        &["watch"],
        &["bench", "serve", "4000"],
        &["bench", "stream", "127.0.0.1:4000"],
    ] {
        run(&mut cli(args))
            .exits(1)
            .says(&["error: ", "/nonexistent/rds.sock", "hint: ", "rdsd"]);
    }
}

#[test]
fn port_in_use_is_named_with_its_owner() {
    let a = node();
    let owner = a.listen(&["recv", "4000"]);
    let pid = format!("pid {}", owner.pid());
    for args in [
        &["recv", "4000"][..],
        &["send", &a.dest(1), "hello", "--from", "4000"],
    ] {
        run(&mut a.cli(args))
            .exits(1)
            .says(&["4000", &pid, "hint: "]);
    }
}

#[test]
fn oversized_or_missing_file_is_named() {
    let send = |file| run(&mut cli(&["send", "127.0.0.1:4000", "--file", file])).exits(1);
    send("/dev/zero").says(&["cannot send /dev/zero", "at most 1 MiB", "hint: "]);
    send("/nonexistent/a").says(&["cannot read /nonexistent/a", "caused by: No such file"]);
}

#[test]
fn destination_of_the_other_address_family_is_named() {
    run(&mut node().cli(&["send", "[::1]:4000", "hello"]))
        .exits(1)
        .says(&["::1", "IPv4"]);
}

#[test]
fn wrong_usage_exits_with_2_and_shows_the_right_form() {
    for (args, advice) in [
        (&[][..], "Usage:"),
        (&["send", "db1", "hello"], "HOST:PORT"),
        (&["send", "::1:4000", "hello"], "[fd00::2]:4000"),
        (
            &["send", "db1:4000", "hello", "--file", "f"],
            "cannot be used with",
        ),
        (&["send", "service/", "hello"], "cannot be empty"),
        (&["send", "service/a b", "hello"], "cannot hold ' '"),
        (&["send", "service/db@db1:4000", "hello"], "without a port"),
        (&["send", "group/2001:db8::1", "hello"], "multicast address"),
        (&["send", "groups/a", "hello"], "group/NAME"),
        (&["recv", "0", "--service", "db@db1"], "cannot hold '@'"),
        (&["recv", "0", "--group", &"g".repeat(64)], "limit of 63"),
        (&["recv", "0", "--events"], "needs --json"),
        (&["nodes", "--lid", "65536"], "0x11"),
        (&["bench", "pingpong", "group/g"], "bench stream"),
        (&["recv", "65536"], "65535"),
        (&["recv", "4000", "--timeout", "2"], "500ms or 2s"),
        (&["ping", "db1:4000"], "without a port"),
        (&["info", "socket"], "sockets"),
        (
            &["bench", "stream", "db1:4000", "--size", "2MiB"],
            "at most 1 MiB",
        ),
    ] {
        run(&mut cli(args)).exits(2).says(&[advice]);
    }
}

#[test]
fn errors_are_json_on_standard_error_wherever_the_option_stands() {
    for (args, status, named) in [
        (&["--json", "info"][..], 1, "/nonexistent/rds.sock"),
        (
            &["info", "--socket", "/nonexistent/other", "--json"],
            1,
            "/nonexistent/other",
        ),
        (&["recv", "--json"], 2, "<PORT>"),
    ] {
        let failed = run(&mut cli(args)).exits(status);
        let failure: Value = serde_json::from_str(&failed.stderr).unwrap();
        assert!(
            failure["error"].as_str().unwrap().contains(named),
            "{failure}"
        );
        assert!(
            failure["causes"].is_array() && failure["hint"].is_string(),
            "{failure}"
        );
        assert_eq!(failed.text(), "");
    }
}

#[test]
fn closed_pipe_is_a_quiet_exit() {
    let a = node();
    for args in [&["info"][..], &["ping", &a.addr().to_string()]] {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        assert_eq!(
            Process::spawn_into(&mut a.cli(args), writer)
                .finish()
                .succeeds()
                .stderr,
            ""
        );
    }
}
