//! The release binaries against the Linux kernel's RDS over TCP. `docs/lab.md` says how to run these.

/// Makes two tests of a function that takes a `Side`.
macro_rules! from_both_sides {
    ($check:ident) => {
        mod $check {
            use system_tests::Side;

            #[test]
            #[ignore = "needs root"]
            fn from_the_lower_address() {
                super::$check(Side::Lower);
            }

            #[test]
            #[ignore = "needs root"]
            fn from_the_higher_address() {
                super::$check(Side::Higher);
            }
        }
    };
}

mod breaks;
mod congestion;
mod delivery;
mod restart;
mod streams;
