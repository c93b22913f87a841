//! `rds-cli keygen`: making a cluster key, and the steps of replacing one. It needs no daemon.

use std::fmt;
use std::fs::{File, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rds_daemon::KeyId;
use rustix::fs::{XattrFlags, fsetxattr};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::failure::{Context, Failure, Result};
use crate::key_file::{self, KeyFile};
use crate::output::Format;
use crate::trusted_file::{ACL_ATTRIBUTE, Reader, TrustedFile};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "To replace a key with nothing lost: --add, then --prefer the new key, then \
                        --drop the old. After each step, copy FILE to every host and send each rdsd SIGHUP."
)]
pub struct Args {
    /// The key file. Without an option it is created, and must not exist
    file: PathBuf,

    /// Add a new key, which is accepted but not yet preferred
    #[arg(long, group = "step")]
    add: bool,

    /// Make this the key that calls are made with
    #[arg(long, group = "step", value_name = "FINGERPRINT")]
    prefer: Option<String>,

    /// Remove this key, which must not be the preferred one
    #[arg(long, group = "step", value_name = "FINGERPRINT")]
    drop: Option<String>,

    /// Change nothing, and show the fingerprints
    #[arg(long, group = "step")]
    list: bool,
}

/// Not left to clap, which would repeat a whole key that was given by mistake.
fn parse_fingerprint(text: String) -> Result<KeyId> {
    let text = text.trim();
    let id = u32::from_str_radix(text, 16)
        .ok()
        .filter(|_| text.len() == 8);
    id.map(KeyId).ok_or_else(|| {
        Failure::usage("a fingerprint is eight hexadecimal digits").hint("--list shows them")
    })
}

pub fn run(args: Args, format: Format) -> Result<()> {
    let path = &args.file;
    key_file::check_name(path)?;
    let [prefer, drop] = [args.prefer, args.drop].map(|id| id.map(parse_fingerprint).transpose());
    let keys = match (prefer?, drop?) {
        _ if args.list => KeyFile::read(path, Reader::SomeDaemon)?.0,
        _ if args.add => change(path, KeyFile::add)?,
        (Some(id), _) => change(path, |keys| keys.prefer(id))?,
        (_, Some(id)) => change(path, |keys| keys.remove(id))?,
        _ => create(path).context(format_args!("cannot create {}", path.display()))?,
    };
    format.print(&Fingerprints {
        keys: keys.ids().iter().map(KeyId::to_string).collect(),
    })
}

/// The file appears whole, or not at all.
fn create(path: &Path) -> Result<KeyFile> {
    if path == Path::new("-") {
        return Err(Failure::usage("a key is never written to standard output").hint("name a file"));
    }
    let exists = || {
        Failure::new("it exists already, and was left as it is")
            .hint("--list shows its keys, and --add begins to replace them")
    };
    if path.symlink_metadata().is_ok() {
        return Err(exists());
    }
    let keys = KeyFile::generate()?;
    let draft = draft_beside(path, &keys)?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Ok(_) => sync_directory(path)?,
        Err(failed) if failed.error.kind() == ErrorKind::AlreadyExists => return Err(exists()),
        Err(failed) => return Err(failed.error.into()),
    }
    Ok(keys)
}

fn change(path: &Path, step: impl FnOnce(&mut KeyFile) -> Result<()>) -> Result<KeyFile> {
    let (mut keys, old) = KeyFile::read(path, Reader::SomeDaemon)?;
    (step(&mut keys).and_then(|()| replace(path, &old, &keys)))
        .context(format_args!("cannot change {}", path.display()))?;
    Ok(keys)
}

/// A daemon that reloads meanwhile finds the old file or the new. A link stays a link.
fn replace(path: &Path, old: &TrustedFile, keys: &KeyFile) -> Result<()> {
    let path = path.canonicalize()?;
    // Through its descriptor, so that whoever owns a directory on the way cannot send root elsewhere.
    let directory = File::open(directory_of(&path))?;
    let path = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
        .join(path.file_name().unwrap_or_default());
    let identity = |found: &Metadata| (found.dev(), found.ino());
    if old.file.try_lock().is_err()
        || identity(&path.symlink_metadata()?) != identity(&old.metadata)
    {
        return Err(Failure::new("something else is changing it").hint("look at it with --list"));
    }
    let draft = draft_beside(&path, keys)?;
    let file = draft.as_file();
    fchown(file, Some(old.metadata.uid()), Some(old.metadata.gid()))
        .context("cannot keep its owner and group")?;
    // First, since without the list the mode would let the group in.
    if let Some(acl) = &old.acl {
        fsetxattr(file, ACL_ATTRIBUTE, acl, XattrFlags::empty()).map_err(io::Error::from)?;
    }
    file.set_permissions(old.metadata.permissions())?;
    file.sync_all()?;
    draft.persist(&path).map_err(|failed| failed.error)?;
    Ok(sync_directory(&path)?)
}

fn directory_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Only its owner can ever have opened it.
fn draft_beside(path: &Path, keys: &KeyFile) -> Result<NamedTempFile> {
    let directory = directory_of(path);
    let mut draft = NamedTempFile::with_prefix_in(".rds-key-", directory).map_err(|error| {
        Failure::new(format!(
            "cannot write in {}: {}",
            (directory.read_link().as_deref().unwrap_or(directory)).display(),
            match error.kind() {
                ErrorKind::NotFound => "there is no such directory".into(),
                other => other.to_string(),
            }
        ))
        .hint("check that the directory exists, and that this user may write in it")
    })?;
    // Whatever the umask took away.
    draft
        .as_file()
        .set_permissions(Permissions::from_mode(0o600))?;
    draft.write_all(keys.to_text().as_bytes())?;
    Ok(draft)
}

fn sync_directory(path: &Path) -> io::Result<()> {
    File::open(directory_of(path))?.sync_all()
}

#[derive(Serialize)]
struct Fingerprints {
    /// The preferred one first.
    keys: Vec<String>,
}

impl fmt::Display for Fingerprints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} preferred", self.keys[0])?;
        (self.keys[1..].iter()).try_for_each(|key| write!(f, "\n{key} accepted"))
    }
}
