//! `kill -9` at a chosen write.

use std::cell::Cell;
use std::panic::resume_unwind;

/// What a daemon's stack unwinds with when it is killed.
#[derive(Clone, Copy, Debug)]
pub struct Crash {
    /// It died half way through a write.
    pub torn: bool,
}

#[derive(Debug, Default)]
pub struct Fuse {
    writes: Cell<u64>,
    /// How many writes will have been made when the daemon dies, and whether the next is torn.
    lit: Cell<Option<(u64, bool)>>,
}

impl Fuse {
    /// How many writes the host's daemons have made.
    pub fn writes(&self) -> u64 {
        self.writes.get()
    }

    pub fn light(&self, writes_left: u64, tear: bool) {
        self.lit.set(Some((self.writes() + writes_left, tear)));
    }

    pub fn put_out(&self) {
        self.lit.set(None);
    }

    /// Called before a write that is all or nothing.
    #[inline]
    pub fn burn(&self) {
        self.burn_or_tear(|| false);
    }

    /// Called before any other write. `tear` does part of it, and returns whether it could.
    #[inline]
    pub fn burn_or_tear(&self, tear: impl FnOnce() -> bool) {
        if let Some((_, tearing)) = self.lit.get().filter(|&(at, _)| at == self.writes()) {
            self.put_out();
            let torn = tearing && tear();
            resume_unwind(Box::new(Crash { torn }));
        }
        self.writes.set(self.writes() + 1);
    }
}
