//! Completions and man pages.

use std::fs;
use std::process::Command;

use tempfile::tempdir;

use crate::{cli, name_of};

/// What bash offers for the last of `words`, as it calls the function that the script registered.
fn offers(options: &[&str], words: &[&str]) -> String {
    const COMPLETE: &str = r#"
        source "$0"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        [[ $(complete -p "$1") =~ -F\ ([^ ]+) ]]
        "${BASH_REMATCH[1]}" "$1" "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"
        echo -n "${COMPREPLY[*]}""#;
    let script = cli(&["completions", "bash"]).args(options).output();
    let directory = tempdir().unwrap();
    let file = directory.path().join("script");
    fs::write(&file, script.unwrap().stdout).unwrap();
    let bash = Command::new("bash")
        .args(["-c", COMPLETE, name_of(&file)])
        .args(words)
        .output();
    String::from_utf8(bash.unwrap().stdout).unwrap()
}

#[test]
fn bash_completes_commands_and_options_but_no_hidden_command() {
    assert_eq!(offers(&[], &["rds-cli", "dem"]), "demo");
    assert_eq!(offers(&[], &["rds-cli", "send", "--rep"]), "--reply");
    assert_eq!(offers(&[], &["rds-cli", "send", "--js"]), "--json");
    assert_eq!(offers(&[], &["rds-cli", "bench", "pi"]), "pingpong");
    assert_eq!(offers(&["--rdsd"], &["rdsd", "--key"]), "--key-file");
}

#[test]
fn every_command_that_help_shows_has_a_man_page() {
    let directory = tempdir().unwrap();
    let made = cli(&["man-pages", name_of(&directory)]).status().unwrap();
    assert!(made.success());
    let page = |name| fs::read_to_string(directory.path().join(name));
    assert!(page("man8/rdsd.8").unwrap().contains(r"\-\-key\-file"));
    assert!(page("man1/rds-cli-bench-stream.1").is_ok());
    assert!(page("man1/rds-cli-man-pages.1").is_err());
}
