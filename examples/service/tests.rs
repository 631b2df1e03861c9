//! The three programs, against real databases.

use std::process::Command;

use support::postgres::Postgres;
use support::redis::Redis;
use support::server::Server;

const PROGRAMS: [&str; 3] = [
    env!("CARGO_BIN_EXE_on-tokio"),
    env!("CARGO_BIN_EXE_on-arachne"),
    env!("CARGO_BIN_EXE_on-arachne-serve"),
];

#[test]
fn each_program_answers_alike_and_stops_cleanly() {
    let (postgres, redis) = (Postgres::start(), Redis::start());
    for (program, view) in PROGRAMS.into_iter().zip(1..) {
        let server = Server::start(Command::new(program).args([
            "127.0.0.1:0",
            &postgres.url(),
            &redis.url(),
        ]));
        let get = |path: &str| {
            let mut curl = support::tools::command("curl");
            curl.args(["-q", "-sS", "--noproxy", "*", "-w", "%{http_code}"]);
            String::from_utf8(
                curl.arg(format!("http://{}{path}", server.address)).output().unwrap().stdout,
            )
            .unwrap()
        };
        assert_eq!(get("/items/7"), format!("item 7: view {view}\n200"));
        assert_eq!(get("/items/0"), "there is no item 0\n404");
        assert_eq!(get("/block/1000"), "200");
        assert!(server.terminate().success());
    }
}

#[test]
fn an_error_from_main_is_reported_as_under_tokio() {
    let [on_tokio, on_arachne, _] = PROGRAMS.map(|program| Command::new(program).output().unwrap());
    assert_eq!(on_arachne, on_tokio);
    assert_eq!(on_arachne.status.code(), Some(1));
}

#[test]
fn a_runtime_that_cannot_start_points_at_main() {
    let output = Command::new(PROGRAMS[1]).env("ARACHNE_MAX_CORES", "many").output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(text.contains("on_arachne.rs:3") && text.contains("ARACHNE_MAX_CORES"), "{text}");
}
