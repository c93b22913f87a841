//! What the targets whose input is a script have in common.

/// The entry points for one module of `fuzz-tests`. Half of the mutations are the module's own.
#[macro_export]
macro_rules! scripted_target {
    ($module:ident) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(fuzz_tests::$module::run(input)));

        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, max_len: usize, seed: u32| {
            if seed.is_multiple_of(2) {
                return libfuzzer_sys::fuzzer_mutate(data, len, max_len);
            }
            let mutant = fuzz_tests::$module::mutate(&data[..len], seed.into());
            let len = mutant.len().min(max_len);
            data[..len].copy_from_slice(&mutant[..len]);
            len
        });
    };
}
