fn main() {
    // The number changes only if a program built against an older `rds.h` could break.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,librds.so.0");
    println!("cargo::rerun-if-changed=build.rs");
}
