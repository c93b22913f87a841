//! Telling which of the datagrams that arrive are answers.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;

use crate::endpoint::Target;

pub struct Answers {
    count: u64,
    source: Source,
}

enum Source {
    /// The addresses sent to: one, unless a service has moved.
    Asked {
        last: Option<SocketAddr>,
        all: HashSet<SocketAddr>,
    },
    /// How many answers each member has given. Its nth is taken to be for the nth datagram.
    Members(HashMap<SocketAddr, u64>),
}

impl Answers {
    pub fn new(target: &Target) -> Self {
        let source = match target {
            Target::Group(_) => Source::Members(HashMap::new()),
            _ => Source::Asked {
                last: None,
                all: HashSet::new(),
            },
        };
        Self { count: 0, source }
    }

    /// How many datagrams have been answered.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn expect_from(&mut self, addr: SocketAddr) {
        if let Source::Asked { last, all } = &mut self.source
            && last.replace(addr) != Some(addr)
        {
            all.insert(addr);
        }
    }

    /// Notes an arrival, and says whether to print it: all but a group's later answers.
    pub fn admit(&mut self, from: SocketAddr) -> bool {
        match &mut self.source {
            Source::Asked { last, all } => {
                self.count += u64::from(*last == Some(from) || all.contains(&from));
                true
            }
            Source::Members(members) => {
                let given = members.entry(from).or_default();
                *given += 1;
                let is_first = *given > self.count;
                self.count += u64::from(is_first);
                is_first
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_of_a_groups_answers_to_each_datagram_counts() {
        let mut answers = Answers::new(&Target::Group("g".parse().unwrap()));
        let admitted = [1, 2, 2, 1, 3, 1].map(|port| answers.admit(([10, 0, 0, 1], port).into()));
        assert_eq!(admitted, [true, false, true, false, false, true]);
        assert_eq!(answers.count(), 3);
    }
}
