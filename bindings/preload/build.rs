fn main() {
    // Debian asks for one of every library in the loader's path.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,librds_preload.so");
    println!("cargo::rerun-if-changed=build.rs");
}
