//! Where a capture goes. It holds everyone's datagrams in the clear, so a file is kept private.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::failure::{Context, Failure, Result};

const PRIVATE: u32 = 0o600;

/// The file system of the pipes that have no name.
const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

pub enum Destination<'a> {
    Stdout,
    Path(&'a Path),
}

impl<'a> Destination<'a> {
    /// Refuses what can be refused without touching anything.
    pub fn check(path: &'a Path) -> Result<Self> {
        if path != Path::new("-") {
            return Ok(Self::Path(path));
        }
        refuse_terminal(&io::stdout())?;
        Ok(Self::Stdout)
    }

    pub fn open(self) -> Result<Output> {
        let (file, name) = match self {
            Self::Stdout => (stdout().map_err(Failure::output)?, "standard output".into()),
            Self::Path(path) => {
                let name = path.display().to_string();
                let file = open_private(path).context(format!("cannot write to {name}"))?;
                (file, name)
            }
        };
        Ok(Output { file, name })
    }
}

fn stdout() -> io::Result<File> {
    Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
}

fn refuse_terminal(output: &impl IsTerminal) -> Result<()> {
    if output.is_terminal() {
        return Err(
            Failure::usage("a capture is binary, and is not written to a terminal")
                .hint("give -w a file, or pipe it: `rds-cli capture -w - | tshark -r -`"),
        );
    }
    Ok(())
}

/// A device is taken as it is, and so is a pipe with no name, which nobody else can have planted.
fn open_private(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.write(true).create(true).mode(PRIVATE);
    let file = options.truncate(false).open(path)?;
    refuse_terminal(&file)?;
    let metadata = file.metadata()?;
    let is_named_pipe = metadata.file_type().is_fifo()
        && !rustix::fs::fstatfs(&file).is_ok_and(|it| it.f_type == PIPEFS_MAGIC);
    let owner = metadata.uid();
    if (metadata.is_file() || is_named_pipe) && owner != rustix::process::geteuid().as_raw() {
        return Err(
            Failure::new(format!("user {owner} owns it, and could read it"))
                .hint("remove it, choose another name, or redirect `-w -` to it"),
        );
    }
    if metadata.is_file() {
        file.set_permissions(Permissions::from_mode(PRIVATE))?;
        file.set_len(0)?;
    }
    Ok(file)
}

pub struct Output {
    file: File,
    name: String,
}

/// A write that failed, after this many bytes.
pub struct ShortWrite(pub usize, pub Failure);

impl Output {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// By whatever name.
    pub fn is_stdout(&self) -> bool {
        let identity = |file: &File| file.metadata().ok().map(|it| (it.dev(), it.ino()));
        stdout().is_ok_and(|stdout| identity(&stdout) == identity(&self.file))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), ShortWrite> {
        let mut written = 0;
        while written < bytes.len() {
            match self.file.write(&bytes[written..]) {
                Ok(0) => {
                    return Err(ShortWrite(
                        written,
                        self.explain(ErrorKind::WriteZero.into()),
                    ));
                }
                Ok(length) => written += length,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(ShortWrite(written, self.explain(error))),
            }
        }
        Ok(())
    }

    fn explain(&self, error: io::Error) -> Failure {
        match error.kind() {
            ErrorKind::BrokenPipe => Failure::output(error),
            _ => Failure::new(format!("cannot write to {}", self.name)).caused_by(error),
        }
    }

    /// Takes back the last `bytes` that were written, and says whether that could be done.
    pub fn take_back(&mut self, bytes: usize) -> bool {
        let end = self.file.seek(SeekFrom::Current(-(bytes as i64)));
        bytes == 0 || end.and_then(|end| self.file.set_len(end)).is_ok()
    }
}

impl AsFd for Output {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
