//! A Redis server on loopback.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Stdio};

/// It is killed when this is dropped.
pub struct Redis {
    child: Child,
    pub port: u16,
}

impl Redis {
    pub fn start() -> Redis {
        // Another process may take the port before the server does.
        (0..10).find_map(|_| Redis::try_start()).expect("redis-server did not start")
    }

    fn try_start() -> Option<Redis> {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut command = crate::tools::command("redis-server");
        command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]);
        command.env_remove("LD_PRELOAD").stdout(Stdio::piped());
        let mut redis = Redis { child: command.spawn().unwrap(), port };
        let mut log = BufReader::new(redis.child.stdout.as_mut().unwrap()).lines();
        log.any(|line| line.unwrap().contains("Ready to accept")).then_some(redis)
    }

    pub fn set(&self, key: &str, value: &str) {
        let mut client = crate::tools::command("redis-cli");
        let reply = crate::c::run(client.args(["-p", &self.port.to_string(), "SET", key, value]));
        assert_eq!(reply, "OK\n");
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
