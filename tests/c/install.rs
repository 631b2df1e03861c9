//! The installed library, used from outside the checkout.

use std::fs;
use std::path::Path;
use std::process::Command;

use support::c::{libraries, run};
use support::tools;
use tempfile::TempDir;

use crate::program::in_repository;

fn installer(prefix: &Path, options: &[&str]) -> Command {
    tools::require("bash");
    tools::require("install");
    let mut install = Command::new(in_repository("crates/ffi/install"));
    install.arg("--prefix").arg(prefix).arg("--from").arg(libraries()).args(options);
    install
}

pub fn install(options: &[&str]) -> TempDir {
    let prefix = tempfile::tempdir().unwrap();
    run(&mut installer(prefix.path(), options));
    prefix
}

/// Runs a build of `fan_out.cc`, and returns whether it uses the shared library.
fn is_shared(program: &Path, libdir: &Path) -> bool {
    let printed =
        run(Command::new(program).arg("--enableArbiter=0").env("LD_LIBRARY_PATH", libdir));
    assert_eq!(printed, "499999500000\n");
    run(tools::command("readelf").arg("-d").arg(program)).contains("libarachne_ffi.so.0")
}

#[test]
fn each_way_to_link_works_with_another_libdir() {
    let (prefix, project) = (install(&["--libdir=lib/multi/arch"]), tempfile::tempdir().unwrap());
    let (libdir, project) = (prefix.path().join("lib/multi/arch"), project.path());
    fs::copy(in_repository("examples/c/fan_out.cc"), project.join("main.cc")).unwrap();
    let pkg_config = |options: &str| {
        let mut command = tools::command("pkg-config");
        run(command
            .args(options.split(' '))
            .arg("arachne")
            .env("PKG_CONFIG_PATH", libdir.join("pkgconfig")))
    };
    assert_eq!(pkg_config("--modversion").trim(), env!("CARGO_PKG_VERSION"));
    let cflags = pkg_config("--cflags");
    assert!(cflags.contains("-fstack-clash-protection"), "{cflags}");
    let compile = |flags: String| {
        run(tools::command("c++").current_dir(project).args(flags.split_whitespace()));
    };
    compile(format!("-c main.cc {cflags}"));
    for (libraries, links_shared) in [
        (pkg_config("--libs"), true),
        (pkg_config("--libs --static"), false),
        (format!("-L{} -lArachne", libdir.display()), true),
    ] {
        compile(format!("main.o {libraries} -Wl,--strip-debug"));
        assert_eq!(is_shared(&project.join("a.out"), &libdir), links_shared, "{libraries}");
    }

    let list = "cmake_minimum_required(VERSION 3.16)\nproject(user CXX)\nfind_package(Arachne REQUIRED)\n\
                add_executable(user main.cc)\ntarget_link_libraries(user Arachne::static)\n";
    fs::write(project.join("CMakeLists.txt"), list).unwrap();
    let cmake = || tools::command("cmake");
    run(cmake().current_dir(project).arg(".").env("Arachne_DIR", libdir.join("cmake/Arachne")));
    assert!(
        run(cmake().arg("--build").arg(project).arg("-v")).contains("-fstack-clash-protection")
    );
    assert!(!is_shared(&project.join("user"), &libdir));
}

#[test]
fn an_uninstall_removes_just_what_was_installed() {
    let stage = tempfile::tempdir().unwrap();
    let prefix = stage.path().join("opt/R & D");
    let staged = |options| {
        let mut command = installer(Path::new("/opt/R & D"), options);
        command.env("DESTDIR", stage.path());
        command
    };
    for _ in 0..2 {
        run(&mut staged(&["--libdir", "/opt/lib64"]));
    }
    for manual in ["share/man/man3/arachne.3", "share/doc/arachne/c.md"] {
        assert!(fs::read_to_string(prefix.join(manual)).unwrap().contains("arachne_init"));
    }
    let others = prefix.join("include/Arachne/mine.h");
    fs::write(&others, "").unwrap();
    let refusal = staged(&["--uninstall"]).output().unwrap();
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("nothing is installed"));
    run(&mut staged(&["--uninstall", "--libdir", "/opt/lib64"]));
    let left = walkdir::WalkDir::new(&stage).into_iter().map(Result::unwrap);
    let left: Vec<_> =
        left.filter(|it| !it.file_type().is_dir()).map(|it| it.into_path()).collect();
    assert_eq!(left, [others]);
}
