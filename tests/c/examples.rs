//! The examples, built against an installed library, and the client libraries that servers use.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use support::c::{compiler, run, static_link_flags};
use support::redis::Redis;
use support::server::Server;
use support::tools;

use crate::install::install;
use crate::program::in_repository;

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
    for name in ["cc", "c++", "pkg-config", "libevent", "hiredis"] {
        tools::require(name);
    }
    let (prefix, examples) = (install(&[]), in_repository("examples/c"));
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
    assert_eq!(run(Command::new(made.join("fan_out")).arg("--enableArbiter=0")), "499999500000\n");
    look_up(&mut Command::new(made.join("step0_pthreads")));
    look_up(
        Command::new(made.join("step1_independent"))
            .args(["--enableArbiter=0", "--independentThreads"]),
    );
    look_up(Command::new(made.join("step2_light")).arg("--enableArbiter=0"));
}

/// Tries one step of the porting example.
fn look_up(step: &mut Command) {
    let redis = Redis::start();
    redis.set("web", "silk");
    let server = Server::start(step.args(["0", &redis.port.to_string()]));
    let ask = |keys: &str| {
        let mut client = TcpStream::connect(server.address).unwrap();
        client.write_all(keys.as_bytes()).unwrap();
        client.shutdown(std::net::Shutdown::Write).unwrap();
        std::io::read_to_string(client).unwrap()
    };
    std::thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| assert_eq!(ask(&"web\r\nfly\n".repeat(50)), "silk\n(nil)\n".repeat(50)));
        }
    });
    drop(redis);
    assert!(ask("web\nfly\n").starts_with("silk\n(error) Redis: "));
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
