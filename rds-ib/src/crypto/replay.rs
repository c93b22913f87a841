//! What has been received before.

use std::collections::{BTreeSet, VecDeque};

use crate::Time;
use crate::limits::{COOKIE_EPOCH, COOKIE_EPOCHS, MAX_SEEN_REQUESTS, REPLAY_WINDOW_PACKETS};

/// One more than the window needs, so that it moves by whole words (RFC 6479).
const WORDS: u64 = REPLAY_WINDOW_PACKETS / 64 + 1;

/// The packet numbers of one direction of a channel. One that is too old to tell counts as seen.
#[derive(Debug)]
pub struct ReplayWindow {
    newest: u64,
    seen: [u64; WORDS as usize],
}

impl Default for ReplayWindow {
    fn default() -> Self {
        Self {
            newest: 0,
            seen: [0; WORDS as usize],
        }
    }
}

#[inline]
fn place(number: u64) -> (usize, u64) {
    ((number / 64 % WORDS) as usize, 1 << (number % 64))
}

impl ReplayWindow {
    #[inline]
    pub fn is_new(&self, number: u64) -> bool {
        let (word, bit) = place(number);
        number > self.newest
            || (self.newest - number < REPLAY_WINDOW_PACKETS && self.seen[word] & bit == 0)
    }

    /// For a genuine packet that [`is_new`](Self::is_new).
    #[inline]
    pub fn note(&mut self, number: u64) {
        for word in (self.newest / 64 + 1..=number / 64).take(WORDS as usize) {
            self.seen[(word % WORDS) as usize] = 0;
        }
        self.newest = self.newest.max(number);
        let (word, bit) = place(number);
        self.seen[word] |= bit;
    }
}

/// The envelopes of requests whose cookies are still good.
#[derive(Debug, Default)]
pub struct SeenSalts {
    salts: BTreeSet<[u8; 16]>,
    expiries: VecDeque<(Time, [u8; 16])>,
}

impl SeenSalts {
    /// Returns whether it is new.
    pub fn note(&mut self, now: Time, salt: [u8; 16]) -> bool {
        while let Some(&(expiry, old)) = self.expiries.front()
            && (expiry <= now || self.expiries.len() > MAX_SEEN_REQUESTS)
        {
            self.expiries.pop_front();
            self.salts.remove(&old);
        }
        let is_new = self.salts.insert(salt);
        if is_new {
            (self.expiries).push_back((now + COOKIE_EPOCH * COOKIE_EPOCHS as u32, salt));
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_agrees_with_a_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut window, mut seen) = (ReplayWindow::default(), BTreeSet::new());
        let mut newest = 1 << 40;
        window.note(newest);
        seen.insert(newest);
        for _ in 0..200_000 {
            let reach = [8, 200, 3 * REPLAY_WINDOW_PACKETS][random.usize(..100).saturating_sub(97)];
            let number = newest - reach + random.u64(..reach + reach / 2);
            let is_new = number + REPLAY_WINDOW_PACKETS > newest && seen.insert(number);
            assert_eq!(window.is_new(number), is_new, "{number} after {newest}");
            if is_new {
                window.note(number);
                newest = newest.max(number);
            }
        }
    }
}
