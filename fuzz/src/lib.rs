//! libFuzzer's entry points for a module of `fuzz-tests`.

/// A function of `fuzz-tests`. For linting, which that crate gets with the workspace, it is any
/// function of the type that `fuzz_tests::Target` gives.
#[macro_export]
macro_rules! logic {
    ($module:ident::$name:ident: $type:ty) => {{
        #[cfg(feature = "linked")]
        let function: $type = fuzz_tests::$module::$name;
        #[cfg(not(feature = "linked"))]
        let function: $type = Option::expect(std::hint::black_box(None), "it is not linked");
        function
    }};
}

#[macro_export]
macro_rules! target {
    ($module:ident) => {
        libfuzzer_sys::fuzz_target!(|input: &[u8]| {
            $crate::logic!($module::run: fn(&[u8]) -> Vec<(String, u64)>)(input);
        });
    };
}

/// For a target whose input is a script. Half of the mutations are the module's own.
#[macro_export]
macro_rules! scripted_target {
    ($module:ident) => {
        $crate::target!($module);

        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], len: usize, max_len: usize, seed: u32| {
            if seed.is_multiple_of(2) {
                return libfuzzer_sys::fuzzer_mutate(data, len, max_len);
            }
            let mutate = $crate::logic!($module::mutate: fn(&[u8], u64) -> Vec<u8>);
            let mutant = mutate(&data[..len], seed.into());
            let len = mutant.len().min(max_len);
            data[..len].copy_from_slice(&mutant[..len]);
            len
        });
    };
}
