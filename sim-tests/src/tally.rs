//! Counts by name: of the faults injected, and of what the nodes did about them.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally(BTreeMap<String, u64>);

impl Tally {
    pub fn count(&mut self, name: &str) {
        self.add(name, 1);
    }

    pub fn add(&mut self, name: &str, amount: u64) {
        match self.0.get_mut(name) {
            Some(total) => *total += amount,
            None if amount > 0 => drop(self.0.insert(name.into(), amount)),
            None => {}
        }
    }

    pub fn merge(&mut self, other: &Self) {
        other.iter().for_each(|(name, total)| self.add(name, total));
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().map(|(name, &total)| (name.as_str(), total))
    }
}
