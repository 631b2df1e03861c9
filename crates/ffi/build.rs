//! Gives the shared library its soname.

use std::os::unix::fs::symlink;
use std::path::PathBuf;

/// The C interface is only ever added to, so this version never changes.
const SONAME: &str = "libarachne_ffi.so.0";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // A program linked against the build folder looks there for the soname, so add a link.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    if let Some(profile) = out.ancestors().nth(3).filter(|folder| folder.join("deps").is_dir()) {
        let _ = symlink("libarachne_ffi.so", profile.join(SONAME));
    }
}
