//! The file that holds the cluster's keys. `docs/keys.md` gives its format.
//!
//! No error quotes any of it: even a damaged line may be most of a key.

use std::fmt;
use std::io::ErrorKind;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use rds_daemon::{Key, KeyId, Keyring};
use rustix::rand::{GetRandomFlags, getrandom};

use crate::failure::{Context, Failure, Result};
use crate::limits::{MAX_KEY_FILE_BYTES, MAX_KEYS};
use crate::trusted_file::{Forbid, Reader, TrustedFile};

const MARK: &str = "rds-key-v";
const VERSION: &str = "1";
const HEADING: &str =
    "# The cluster key of rdsd. Keep it secret. Of two keys, the first is preferred.";

/// Whether `text` seems to have a key in it, and so must not be shown.
pub fn holds_key(text: &str) -> bool {
    let is_key = |rest: &str| rest.trim_start_matches(char::is_numeric).starts_with(':');
    text.split(MARK).skip(1).any(is_key)
}

/// Refuses a key that was given in place of a file's name, before an error can repeat it.
pub fn check_name(path: &Path) -> Result<()> {
    if holds_key(&path.to_string_lossy()) {
        return Err(Failure::usage("a key was given in place of a file's name")
            .hint("name the file that holds it; other users can see a command line, so replace that key"));
    }
    Ok(())
}

struct Line {
    text: String,
    key: Option<Key>,
}

/// One or two keys, and the comments among them.
pub struct KeyFile(Vec<Line>);

impl KeyFile {
    /// With one new key.
    pub fn generate() -> Result<Self> {
        let mut file = Self::parse_lines(HEADING)?;
        file.add()?;
        Ok(file)
    }

    pub fn read(path: &Path, reader: Reader) -> Result<(Self, TrustedFile)> {
        check_name(path)?;
        let read = || -> Result<_> {
            if let Err(error) = path.metadata()
                && error.kind() == ErrorKind::NotFound
            {
                return Err(Failure::new("it does not exist").hint(
                    "copy it from a host of the cluster, or make the first with `rds-cli keygen FILE`",
                ));
            }
            let file = TrustedFile::open(path, Forbid::ReadingAndWriting, reader)?;
            Ok((Self::parse(&file.read(MAX_KEY_FILE_BYTES)?)?, file))
        };
        read().context(format_args!("cannot use the key file {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let file = Self::parse_lines(text)?;
        match file.ids()[..] {
            [] => Err(Failure::new("it holds no key").hint(
                "copy it from a host of the cluster, or remove it and run `rds-cli keygen FILE`",
            )),
            [first, second] if first == second => {
                Err(Failure::new(format!("it holds the key {first} twice"))
                    .hint("delete one of the lines"))
            }
            ref ids if ids.len() > MAX_KEYS => Err(Failure::new(format!(
                "it holds {} keys, and at most {MAX_KEYS} can be valid at once",
                ids.len()
            ))
            .hint("delete the lines of those that are no longer in use")),
            _ => Ok(file),
        }
    }

    fn parse_lines(text: &str) -> Result<Self> {
        let parse = |(line, number): (&str, usize)| {
            let content = line.split('#').next().unwrap_or_default().trim();
            let key = (!content.is_empty())
                .then(|| parse_key(content))
                .transpose();
            let key = key.map_err(|fault| {
                Failure::new(format!("line {number} {fault}")).hint(
                    "copy the file again from a host of the cluster; only `rds-cli keygen` makes keys",
                )
            })?;
            let text = line.into();
            Ok(Line { text, key })
        };
        text.lines()
            .zip(1..)
            .map(parse)
            .collect::<Result<_>>()
            .map(Self)
    }

    fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.iter().filter_map(|line| line.key.as_ref())
    }

    /// The preferred one first.
    pub fn ids(&self) -> Vec<KeyId> {
        self.keys().map(Key::id).collect()
    }

    pub fn keyring(&self) -> Keyring {
        let mut keys = self.keys().cloned();
        Keyring::new(keys.next().expect("it has a key"), keys.next())
    }

    /// Makes a key, and puts it last.
    pub fn add(&mut self) -> Result<()> {
        if let [first, second] = self.ids()[..] {
            return Err(
                Failure::new(format!("it holds two keys already, {first} and {second}"))
                    .hint("finish that rotation first, with --prefer and --drop"),
            );
        }
        let mut secret = [0; Key::BYTES];
        // So short a request is filled whole or not at all.
        rustix::io::retry_on_intr(|| getrandom(&mut secret, GetRandomFlags::empty()))
            .map_err(|errno| Failure::new("cannot get random bytes").caused_by(errno))?;
        let key = Key::new(secret);
        self.0.push(Line {
            text: format!(
                "{MARK}{VERSION}:{}:{}",
                key.id(),
                BASE64_STANDARD.encode(secret)
            ),
            key: Some(key),
        });
        Ok(())
    }

    pub fn prefer(&mut self, id: KeyId) -> Result<()> {
        let (first, wanted) = (self.place_of(self.ids()[0])?, self.place_of(id)?);
        self.0.swap(first, wanted);
        Ok(())
    }

    pub fn remove(&mut self, id: KeyId) -> Result<()> {
        let place = self.place_of(id)?;
        match self.ids()[..] {
            [_] => Err(Failure::new(format!("{id} is its only key"))
                .hint("add the key that replaces it with --add")),
            [first, other] if first == id => {
                Err(Failure::new(format!("{id} is the preferred key"))
                    .hint(format!("first use --prefer {other}, and reload every host")))
            }
            _ => {
                self.0.remove(place);
                Ok(())
            }
        }
    }

    fn place_of(&self, id: KeyId) -> Result<usize> {
        let is_it = |line: &Line| line.key.as_ref().is_some_and(|key| key.id() == id);
        (self.0.iter().position(is_it))
            .ok_or_else(|| Failure::new(format!("it has no key {id}, only {}", self.keyring())))
    }

    /// With the secrets.
    pub fn to_text(&self) -> String {
        self.0.iter().flat_map(|line| [&line.text, "\n"]).collect()
    }
}

impl fmt::Debug for KeyFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.keys()).finish()
    }
}

/// The fingerprint in the line is also its checksum.
fn parse_key(line: &str) -> Result<Key, &'static str> {
    let not_a_key = "is neither a key nor a comment";
    let (version, rest) = (line
        .strip_prefix(MARK)
        .and_then(|rest| rest.split_once(':')))
    .ok_or(not_a_key)?;
    if version != VERSION {
        return Err("is a key in a format that this version does not know");
    }
    let damaged = "is a damaged key: part of it is missing or changed";
    let (fingerprint, secret) = rest.split_once(':').ok_or(damaged)?;
    let secret = BASE64_STANDARD.decode(secret).map_err(|_| damaged)?;
    let key = Key::new(secret.try_into().map_err(|_| damaged)?);
    let is_whole = key.id().to_string().eq_ignore_ascii_case(fingerprint);
    is_whole.then_some(key).ok_or(damaged)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_change_of_one_character_gives_another_key_or_shows_this_one() {
        let file = KeyFile::generate().unwrap();
        let line = &file.0[1].text;
        let secret = line.rsplit(':').next().unwrap();
        assert!(holds_key(line) && !holds_key("/etc/rds/rds-key-v2"));
        for place in 0..line.len() {
            for other in ["", "A", "0", " ", ":", "#", "\n"] {
                let mut changed = line.clone();
                changed.replace_range(place..=place, other);
                match KeyFile::parse(&changed) {
                    Ok(read) => assert_eq!(read.ids(), file.ids()),
                    Err(failure) => {
                        let said = failure.to_line();
                        assert!(!said.contains(&secret[..8]) && !said.contains(&secret[32..40]));
                    }
                }
            }
        }
    }
}
