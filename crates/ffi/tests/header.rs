//! Checks that the committed header matches what cbindgen generates from the sources. With
//! `UPDATE_HEADER=1`, it rewrites the header instead.

use std::path::Path;
use std::{env, fs};

const VERSION_MACROS: &str = concat!(
    "\n\n#define ARACHNE_VERSION \"",
    env!("CARGO_PKG_VERSION"),
    "\"\n#define ARACHNE_VERSION_MAJOR ",
    env!("CARGO_PKG_VERSION_MAJOR"),
    "\n#define ARACHNE_VERSION_MINOR ",
    env!("CARGO_PKG_VERSION_MINOR"),
    "\n#define ARACHNE_VERSION_PATCH ",
    env!("CARGO_PKG_VERSION_PATCH"),
);

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    config.after_includes.get_or_insert_default().push_str(VERSION_MACROS);
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let (mut fresh, path) = (Vec::new(), root.join("include/arachne.h"));
    bindings.generate().unwrap().write(&mut fresh);
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &fresh).unwrap();
    }
    assert!(fs::read(path).unwrap() == fresh, "run `UPDATE_HEADER=1 cargo test -p arachne-ffi`");
}
