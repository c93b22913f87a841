//! The release binaries against Linux's RDS and Soft-RoCE. `docs/lab.md` says how to run these.

/// Makes a test of a function that takes a `Case`, for each case of the transports named.
macro_rules! over {
    ($($transport:ident),+ => $check:ident) => {
        mod $check {
            $(over!(@$transport $check);)+
        }
    };
    (@linux_tcp $check:ident) => {
        over!(@test $check, linux_tcp_from_the_lower_address, TCP_LOWER);
        over!(@test $check, linux_tcp_from_the_higher_address, TCP_HIGHER);
    };
    (@linux_roce $check:ident) => {
        over!(@test $check, linux_roce_daemon_first, ROCE_DAEMON_FIRST);
        over!(@test $check, linux_roce_kernel_first, ROCE_KERNEL_FIRST);
    };
    (@test $check:ident, $name:ident, $case:ident) => {
        #[test]
        #[ignore = "needs root"]
        fn $name() {
            super::$check(crate::case::Case::$case);
        }
    };
}

mod breaks;
mod case;
mod congestion;
mod delivery;
mod loss;
mod restart;
mod socket_calls;
mod streams;
mod verbs;
mod verbs_adapter;
