//! Defines an adapter's counters, with one for every reason that it drops a packet.

macro_rules! counters {
    (prefix $prefix:literal events { $($event:ident,)* }) => {
        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub $event: u64,)*
        }

        impl Counters {
            pub fn visit(&self, visit: &mut dyn FnMut(&'static str, u64)) {
                $(visit(concat!($prefix, stringify!($event)), self.$event);)*
            }
        }
    };
    (
        prefix $prefix:literal
        events { $($event:ident,)* }
        drops { $($(#[$why:meta])* $reason:ident => $drop:ident,)* }
    ) => {
        /// Why a received packet was discarded.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum DropReason {
            $($(#[$why])* $reason,)*
        }

        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub $event: u64,)*
            $($drop: u64,)*
        }

        impl Counters {
            pub fn count_drop(&mut self, reason: DropReason) {
                match reason {
                    $(DropReason::$reason => self.$drop += 1,)*
                }
            }

            pub fn visit(&self, visit: &mut dyn FnMut(&'static str, u64)) {
                $(visit(concat!($prefix, stringify!($event)), self.$event);)*
                $(visit(concat!($prefix, stringify!($drop)), self.$drop);)*
            }
        }
    };
}

pub(crate) use counters;
