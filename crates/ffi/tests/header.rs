//! Checks that the committed header matches what cbindgen generates from the sources. With
//! `UPDATE_HEADER=1`, it rewrites the header instead.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let (mut fresh, path) = (Vec::new(), root.join("include/arachne.h"));
    bindings.generate().unwrap().write(&mut fresh);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &fresh).unwrap();
    }
    assert!(fs::read(path).unwrap() == fresh, "run `UPDATE_HEADER=1 cargo test -p arachne-ffi`");
}
