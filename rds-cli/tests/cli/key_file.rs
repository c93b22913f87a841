use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::process::Command;

use system_tests::{Finished, KeyFile, run};

use crate::{binaries, check, cli, name_of, private_file};

fn key_line(path: &str) -> String {
    let text = fs::read_to_string(path).unwrap();
    text.lines().last().unwrap().into()
}

#[track_caller]
fn assert_keeps_secret(said: &Finished, line: &str) {
    let part = &line.rsplit(':').next().unwrap()[..12];
    assert!(
        !said.text().contains(part) && !said.stderr.contains(part),
        "{said:?}"
    );
}

#[test]
fn keygen_makes_a_private_file_shows_only_its_fingerprint_and_never_overwrites() {
    let directory = tempfile::tempdir().unwrap();
    let [key, link, nowhere] = ["key", "link", "nowhere"].map(|name| directory.path().join(name));
    let script = r#"umask 0 && exec "$0" keygen key"#;
    let mut shell = Command::new("sh");
    let made = run(shell
        .args(["-c", script])
        .arg(binaries().cli)
        .current_dir(&directory))
    .succeeds();
    let line = key_line(name_of(&key));
    assert_eq!(
        made.text(),
        format!("{} preferred\n", line.split(':').nth(1).unwrap())
    );
    assert_keeps_secret(&made, &line);
    assert_eq!(key.metadata().unwrap().mode() & 0o777, 0o600);
    assert_ne!(line, key_line(KeyFile::generate(&binaries()).path()));

    symlink(&nowhere, &link).unwrap();
    for taken in [&key, &link] {
        run(&mut cli(&["keygen", name_of(taken)]))
            .exits(1)
            .says(&["exists already"]);
    }
    run(&mut cli(&["keygen", name_of(&nowhere.join("key"))]))
        .exits(1)
        .says(&["nowhere", "hint:"]);
    assert_eq!(key_line(name_of(&key)), line);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}

#[test]
fn steps_of_a_rotation_keep_the_mode_the_comments_and_a_link_and_refuse_to_be_skipped() {
    let keys = KeyFile::generate(&binaries());
    let (old, real) = (keys.fingerprint(), format!("{}.real", keys.path()));
    fs::rename(keys.path(), &real).unwrap();
    symlink(&real, keys.path()).unwrap();
    fs::write(&real, format!("# staging\n{}", key_line(&real))).unwrap();
    fs::set_permissions(&real, Permissions::from_mode(0o400)).unwrap();
    let refuses = |options: &[&str], why| {
        let before = fs::read(&real).unwrap();
        run(cli(&["keygen", keys.path()]).args(options))
            .exits(1)
            .says(&[why]);
        assert_eq!(fs::read(&real).unwrap(), before);
    };

    refuses(&["--drop", &old], "its only key");
    let [first, new] = keys.keygen(&["--add"]).try_into().unwrap();
    assert_eq!(first, old);
    refuses(&["--add"], "two keys already");
    refuses(&["--drop", &old], "first use --prefer");
    refuses(&["--prefer", "00000000"], "has no key 00000000");
    for _ in 0..2 {
        assert_eq!(keys.keygen(&["--prefer", &new]), [&*new, &*old]);
    }
    assert_eq!(keys.keygen(&["--drop", &old.to_uppercase()]), [&*new]);

    assert!(
        fs::read_to_string(&real)
            .unwrap()
            .starts_with("# staging\n")
    );
    assert!(key_line(&real).contains(&new));
    assert_eq!(fs::metadata(&real).unwrap().mode() & 0o777, 0o400);
}

#[test]
fn key_file_as_an_editor_saves_it_is_the_same_key() {
    let keys = KeyFile::generate(&binaries());
    let line = key_line(keys.path());
    let saved = private_file(format!(
        "\u{feff}\r\n# old\r  {line}\t# ours\r\n\r\n# the end"
    ));
    let checked = check(&["--addr", "192.0.2.77", "--key-file", name_of(&saved)]).succeeds();
    assert!(checked.text().contains(&keys.fingerprint()));
}

#[test]
fn unfit_key_file_is_refused_with_its_cause_and_its_cure_and_none_of_its_text() {
    let keys = KeyFile::generate(&binaries());
    let line = key_line(keys.path());
    let refused = |path: &str, why: &[&str]| {
        let said = check(&["--key-file", path])
            .exits(1)
            .says(why)
            .says(&[path, "hint:"]);
        assert_keeps_secret(&said, &line);
    };
    let others = [(); 2].map(|()| key_line(KeyFile::generate(&binaries()).path()));
    for (contents, why) in [
        ("# nothing\n".into(), "holds no key"),
        (
            format!("\n{}", &line[..line.len() - 5]),
            "line 2 is a damaged key",
        ),
        (line.replace("-v1:", "-v2:"), "this version does not know"),
        (
            line.rsplit(':').next().unwrap().into(),
            "neither a key nor a comment",
        ),
        (format!("{line}\n{line}"), "twice"),
        (format!("{line}\n{}", others.join("\n")), "holds 3 keys"),
        (format!("{line}\n\0"), "binary"),
        (
            format!("{line}\n{}", "#".repeat(20_000)),
            "over the limit of 16 KiB",
        ),
    ] {
        refused(name_of(&private_file(contents)), &[why]);
    }
    for mode in [0o640, 0o620, 0o604, 0o602] {
        fs::set_permissions(keys.path(), Permissions::from_mode(mode)).unwrap();
        refused(
            keys.path(),
            &[&format!("its mode is {mode:04o}"), "chmod 600"],
        );
    }
    let directory = tempfile::tempdir().unwrap();
    let pipe = directory.path().join("pipe");
    refused(name_of(&pipe), &["does not exist", "keygen"]);
    run(Command::new("mkfifo").args(["-m", "600"]).arg(&pipe)).succeeds();
    refused(name_of(&pipe), &["it is a pipe"]);
    refused(name_of(&directory), &["it is a directory"]);
}

#[test]
fn key_in_the_wrong_place_is_not_repeated() {
    let keys = KeyFile::generate(&binaries());
    let line = key_line(keys.path());
    let config = private_file(format!("key-file = {line}"));
    for said in [
        check(&["--key-file", &line]).exits(2),
        check(&["--config", keys.path()])
            .exits(1)
            .says(&["line 2 holds a cluster key"]),
        check(&["--config", name_of(&config)]).exits(1),
        run(&mut cli(&["keygen", keys.path(), "--prefer", &line])).exits(2),
    ] {
        assert_keeps_secret(&said, &line);
    }
}

#[test]
fn key_and_insecure_exclude_each_other_but_a_key_on_the_command_line_prevails() {
    let keys = KeyFile::generate(&binaries());
    check(&["--key-file", keys.path(), "--insecure"]).exits(2);
    let keyed = private_file(format!("key-file = {:?}", keys.path()));
    check(&["--config", name_of(&keyed), "--insecure"])
        .exits(1)
        .says(&["contradicts"]);
    let insecure = private_file("insecure = true");
    let checked = check(&["--config", name_of(&insecure), "--key-file", keys.path()]).succeeds();
    assert!(checked.text().contains(&keys.fingerprint()));
}
