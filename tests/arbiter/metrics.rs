//! `serve --metrics`.

use std::io::{Read, Write};
use std::net::TcpStream;

use nix::sys::signal::Signal;
use support::daemon::Daemon;
use support::hold_until;

use crate::one_core;

fn with_metrics() -> (Daemon, String) {
    let (daemon, _) = one_core(&["--metrics", " 127.0.0.1:0,\r"]);
    hold_until("it logs its address", || daemon.log().contains("listening"));
    let address = daemon.log().split("address=").nth(1).unwrap().lines().next().unwrap().to_owned();
    (daemon, address)
}

fn ask(address: &str, request: &str) -> String {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), String::new());
    write!(stream, "{request} HTTP/1.1\r\nHost: arbiter\r\n\r\n").unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn it_shows_the_cores_that_each_client_wants_and_holds() {
    let (daemon, address) = with_metrics();
    let client = daemon.connect();
    client.request(3, arachne_arbiter::Priority::DEFAULT);
    let mut thread = client.enroll_current_thread().unwrap();
    let _core = thread.wait_for_core().unwrap();
    let value = |text: &str, name| {
        let line = text.lines().find(|line| line.starts_with(name))?;
        assert!(line.contains(&format!("pid=\"{}\"", std::process::id())), "{line}");
        line.rsplit(' ').next()?.parse::<u32>().ok()
    };
    hold_until("the figures are there", || {
        let text = ask(&address, "GET /metrics?any=query");
        ["arachne_arbiter_client_demand_cores", "arachne_arbiter_client_granted_cores"]
            .map(|name| value(&text, name))
            == [Some(3), Some(1)]
    });
    for (request, status) in [("GET /healthz", 200), ("GET /other", 404), ("\x01", 400)] {
        let response = ask(&address, request);
        assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{response}");
    }
}

#[test]
fn scrapers_that_stall_hold_up_neither_a_grant_nor_the_health_check() {
    let (mut daemon, address) = with_metrics();
    let stall = |_| {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(b"GET /metr").map(|()| stream)
    };
    let _stalled: Vec<_> = (0..100).map(stall).collect();
    let runtime = daemon.runtime().min_cores(1).build().unwrap();
    hold_until("it has the core", || runtime.metrics().cores() == 1);
    assert!(ask(&address, "GET /healthz").ends_with("\r\n\r\nok\n"));
    assert!(daemon.process.end_with(Signal::SIGTERM));
}
