//! Shell completions and man pages, made from the same definitions as `--help`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use super::Cli;
use crate::daemon;
use crate::failure::{Context, Failure, Result};

#[derive(Debug, clap::Args)]
#[command(after_help = "For this bash session: source <(rds-cli completions bash)")]
pub struct CompletionsArgs {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,

    /// Complete rdsd's arguments instead
    #[arg(long)]
    rdsd: bool,
}

#[derive(Debug, clap::Args)]
pub struct ManPagesArgs {
    /// Where to make man1/ and man8/
    directory: PathBuf,
}

pub fn completions(args: CompletionsArgs) -> Result<()> {
    let mut program = if args.rdsd {
        daemon::Args::command()
    } else {
        without_hidden_commands(&Cli::command())
    };
    let name = program.get_name().to_owned();
    // Through memory, since the generator panics at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, name, &mut script);
    let mut script = String::from_utf8_lossy(&script).into_owned();
    if args.shell == Shell::Bash {
        // clap_complete 4.6 spells a hyphen in the program's name in two ways, which never match.
        script = script.replace("rds__subcmd__cli", "rds__cli");
    }
    (io::stdout().write_all(script.as_bytes())).map_err(Failure::output)
}

/// The generators would offer them, and clap cannot take a command away.
fn without_hidden_commands(cli: &Command) -> Command {
    Command::new("rds-cli")
        .version(env!("CARGO_PKG_VERSION"))
        .args(cli.get_arguments())
        .subcommands(cli.get_subcommands().filter(|it| !it.is_hide_set()))
}

pub fn man_pages(args: ManPagesArgs) -> Result<()> {
    for (program, section) in [(Cli::command(), "1"), (daemon::Args::command(), "8")] {
        let directory = args.directory.join(format!("man{section}"));
        let mut program = program.disable_help_subcommand(true);
        program.build();
        fs::create_dir_all(&directory)
            .and_then(|()| write_pages(&program, section, &directory))
            .context(format_args!("cannot write in {}", directory.display()))?;
    }
    Ok(())
}

fn write_pages(command: &Command, section: &str, directory: &Path) -> io::Result<()> {
    Man::new(command.clone())
        .section(section)
        // An empty date would be left out, and the next two would move up.
        .date(" ")
        .source(concat!("rds ", env!("CARGO_PKG_VERSION")))
        .manual("Reliable Datagram Sockets")
        .generate_to(directory)?;
    (command.get_subcommands().filter(|it| !it.is_hide_set()))
        .try_for_each(|command| write_pages(command, section, directory))
}
