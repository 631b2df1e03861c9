//! The C library, as a C programmer meets it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use support::c::{ROOT, compiler, libraries, run, static_link_flags};
use support::daemon::Daemon;
use support::redis::Redis;
use support::server::Server;
use support::tools;
use tempfile::TempDir;

fn in_repository(path: &str) -> PathBuf {
    Path::new(ROOT).join(path)
}

fn install() -> TempDir {
    tools::require("bash");
    tools::require("install");
    let prefix = tempfile::tempdir().unwrap();
    let mut install = Command::new(in_repository("crates/ffi/install"));
    run(install.arg("--prefix").arg(prefix.path()).arg("--from").arg(libraries()));
    prefix
}

fn run_cases(flags: &[&str], link: impl IntoIterator<Item = PathBuf>, is_wanted: fn(&str) -> bool) {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("cases");
    let files = fs::read_dir(in_repository("tests/c/cases")).unwrap().map(|it| it.unwrap().path());
    let sources = files.filter(|path| path.extension().is_some_and(|it| it == "c"));
    run(compiler("cc")
        .args(["-std=gnu11", "-D_GNU_SOURCE"])
        .args(flags)
        .args(sources)
        .args(link)
        .arg("-o")
        .arg(&program));
    let cases = run(&mut Command::new(&program));
    assert!(cases.lines().count() > 20, "{cases}");
    for case in cases.lines().filter(|case| is_wanted(case)) {
        let daemon = case
            .starts_with("the_arbiter")
            .then(|| Daemon::start(env!("CARGO_BIN_EXE_player"), &[]));
        let socket = daemon.as_ref().map_or(folder.path().join("no daemon"), |it| it.socket());
        // The last two would take the faults that the cases make on purpose.
        let sanitizer = "detect_stack_use_after_return=0:handle_segv=0:use_sigaltstack=0";
        run(Command::new(&program)
            .arg(case)
            .env("ARACHNE_SOCKET", socket)
            .env("ASAN_OPTIONS", sanitizer));
    }
}

#[test]
fn the_cases_pass_with_the_static_library_under_lto() {
    run_cases(&["-O2", "-flto"], static_link_flags(), |_| true);
}

#[test]
fn the_cases_pass_with_the_shared_library() {
    let prefix = install();
    let folder = prefix.path().join("lib").display().to_string();
    run_cases(
        &["-O2"],
        [
            format!("-L{folder}"),
            format!("-Wl,-rpath,{folder}"),
            "-larachne_ffi".into(),
            "-lpthread".into(),
        ]
        .map(PathBuf::from),
        |_| true,
    );
}

#[test]
fn the_cases_pass_under_address_sanitizer() {
    tools::require("libasan");
    // gcc 12's sanitizer does not lock its allocator for a fork, so a child can hang in `malloc`.
    let is_wanted = |case: &str| !case.contains("fork");
    run_cases(&["-O1", "-g", "-fsanitize=address"], static_link_flags(), is_wanted);
}

#[test]
fn the_header_is_clean_c99_and_cpp17() {
    for (name, language, standard) in [("cc", "c", "-std=c99"), ("c++", "c++", "-std=c++17")] {
        let source = in_repository("tests/c/header.c");
        run(compiler(name)
            .args(["-pedantic", "-fsyntax-only", standard, "-x", language])
            .arg(source));
    }
}

#[test]
fn the_shared_library_has_a_soname_and_exports_just_what_the_header_declares() {
    let library = libraries().join("libarachne_ffi.so");
    assert!(
        run(tools::command("readelf").arg("-d").arg(&library)).contains("[libarachne_ffi.so.0]")
    );
    let symbols = run(tools::command("nm")
        .args(["-D", "--defined-only", "--format=just-symbols"])
        .arg(library));
    let header = fs::read_to_string(in_repository("crates/ffi/include/arachne.h")).unwrap();
    assert!(symbols.lines().any(|name| name == "arachne_init"));
    for name in symbols.lines() {
        assert!(name.starts_with("arachne_") && header.contains(&format!("{name}(")), "{name}");
    }
}

#[test]
fn creating_a_thread_allocates_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("allocations");
    let wraps = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=posix_memalign";
    run(compiler("cc")
        .arg(in_repository("tests/c/allocations.c"))
        .args(static_link_flags())
        .args([wraps, "-o"])
        .arg(&program));
    assert_eq!(run(&mut Command::new(program)), "counted some at first, and then 0\n");
}

#[test]
fn handlers_may_block_in_hiredis_and_libcurl() {
    const HANDLERS: usize = 16;
    ["hiredis", "libcurl", "jemalloc"].into_iter().for_each(tools::require);
    let (folder, redis) = (tempfile::tempdir().unwrap(), Redis::start());
    let program = folder.path().join("libraries");
    run(compiler("cc")
        .arg(in_repository("tests/c/libraries.c"))
        .args(static_link_flags())
        .args(["-lhiredis", "-lcurl", "-o"])
        .arg(&program));
    for preload in ["", "libjemalloc.so.2"] {
        for option in ["--independentThreads", "--takeoverAfter=200"] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let url = format!("http://{}/", listener.local_addr().unwrap());
            let web_server = std::thread::spawn(move || {
                for client in listener.incoming().take(HANDLERS).collect::<Vec<_>>() {
                    let mut client = client.unwrap();
                    BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
                    client.write_all(b"HTTP/1.0 200 OK\r\n\r\n web").unwrap();
                }
            });
            let mut command = Command::new(&program);
            command.args([&redis.port.to_string(), &url, option, "--enableArbiter=0"]);
            assert_eq!(run(command.env("LD_PRELOAD", preload)), "spider web\n".repeat(HANDLERS));
            web_server.join().unwrap();
        }
    }
}

#[test]
fn the_examples_build_against_an_installed_prefix_and_serve_clients() {
    // The Makefile uses these.
    for name in ["cc", "pkg-config", "libevent"] {
        tools::require(name);
    }
    let (prefix, examples) = (install(), in_repository("examples/c"));
    let (made, built) = (prefix.path(), prefix.path().join("build"));
    let mut make = tools::command("make");
    make.arg("-f").arg(examples.join("Makefile")).arg("CFLAGS=-O2 -Wall -Wextra -Werror");
    run(make.current_dir(made).env("PKG_CONFIG_PATH", made.join("lib/pkgconfig")));
    run(tools::command("cmake")
        .arg("-S")
        .arg(examples)
        .arg("-B")
        .arg(&built)
        .env("CMAKE_PREFIX_PATH", made));
    run(tools::command("cmake").arg("--build").arg(&built));
    for program in [
        made.join("libevent_server"),
        made.join("thread_per_connection"),
        built.join("thread_per_connection"),
        built.join("thread_per_connection_static"),
    ] {
        let server = Server::start(Command::new(&program).args(["--enableArbiter", "0", "0"]));
        converse(&server);
        assert!(server.terminate().success(), "{program:?}");
    }
}

fn converse(server: &Server) {
    let connect = || BufReader::new(TcpStream::connect(server.address).unwrap());
    let ask = |client: &mut BufReader<TcpStream>, request: &str| {
        let mut reply = String::new();
        client
            .get_mut()
            .write_all(request.as_bytes())
            .and_then(|()| client.read_line(&mut reply))
            .map(|_| reply)
    };
    // More sleepers than there are cores, and none holds up the rest.
    let sleepers: Vec<_> = (0..40).map(|_| connect()).collect();
    sleepers.iter().for_each(|it| it.get_ref().write_all(b"sleep 99999\n").unwrap());
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let mut client = connect();
                (0..200).for_each(|_| {
                    _ = ask(&mut client, "incr\n").unwrap().trim().parse::<u32>().unwrap()
                });
            });
        }
    });
    let mut client = connect();
    assert_eq!(ask(&mut client, "incr\r\nsi").unwrap(), "1601\n");
    assert_eq!(ask(&mut client, "lk\n").unwrap(), "silk\n");
    assert_eq!(ask(&mut client, &"x".repeat(2000)).unwrap_or_default(), "");
}
