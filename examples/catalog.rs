//! An HTTP service in blocking style: routes, a SQLite pool, a fan-out under a deadline, spans, metrics, and a drain on `SIGTERM`.
//!
//! `cargo run --release --example catalog [ADDRESS]`, and then:
//!
//! ```sh
//! curl 127.0.0.1:8080/items/7 -X PUT -d silk
//! curl 127.0.0.1:8080/items/7
//! curl 127.0.0.1:8080/search/silk
//! curl 127.0.0.1:8080/metrics
//! ```

use std::error::Error;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use arachne::compat::hyper::{RequestBody, Server, blocking};
use arachne::net::TcpListener;
use arachne::signal::Signals;
use hyper::{Method, Request, Response, StatusCode};
use r2d2_sqlite::SqliteConnectionManager;
use rusqlite::OptionalExtension;

const SHARDS: u32 = 4;
const LONGEST_NAME: u64 = 256;

type Failure = Box<dyn Error + Send + Sync>;

/// Each shard is a database of its own.
struct Catalog(Vec<r2d2::Pool<SqliteConnectionManager>>);

impl Catalog {
    fn open(folder: &std::path::Path) -> Result<Catalog, Failure> {
        let open = |shard: u32| {
            let manager = SqliteConnectionManager::file(folder.join(format!("{shard}.db")));
            let pool = r2d2::Pool::new(manager)?;
            pool.get()?.execute("CREATE TABLE items (id INTEGER PRIMARY KEY, name TEXT)", ())?;
            Ok(pool)
        };
        (0..SHARDS).map(open).collect::<Result<_, _>>().map(Catalog)
    }

    fn route(&self, request: Request<RequestBody>) -> Result<(StatusCode, String), Failure> {
        let (head, body) = request.into_parts();
        let path: Vec<_> = head.uri.path().trim_matches('/').split('/').collect();
        Ok(match (head.method, &path[..]) {
            (method @ (Method::GET | Method::PUT), ["items", id]) => match id.parse() {
                Ok(id) if method == Method::GET => self.get(id)?,
                Ok(id) => self.put(id, body)?,
                Err(error) => {
                    (StatusCode::BAD_REQUEST, format!("the id is not a number: {error}\n"))
                }
            },
            (Method::GET, ["search", word]) => {
                (StatusCode::OK, format!("{:?}\n", self.search(word)?))
            }
            (Method::GET, ["metrics"]) => {
                (StatusCode::OK, arachne::Handle::current().metrics().prometheus().to_string())
            }
            _ => (StatusCode::NOT_FOUND, "there is no such route\n".into()),
        })
    }

    fn get(&self, id: u32) -> Result<(StatusCode, String), Failure> {
        let shard = self.0[(id % SHARDS) as usize].get()?;
        let name = shard.query_row("SELECT name FROM items WHERE id = ?", [id], |row| row.get(0));
        Ok(name
            .optional()?
            .map_or((StatusCode::NOT_FOUND, "there is no such item\n".into()), |name| {
                (StatusCode::OK, name)
            }))
    }

    fn put(&self, id: u32, body: RequestBody) -> Result<(StatusCode, String), Failure> {
        let name = io::read_to_string(body.take(LONGEST_NAME + 1));
        let Some(name) = name.ok().filter(|it| it.len() as u64 <= LONGEST_NAME) else {
            return Ok((
                StatusCode::BAD_REQUEST,
                format!("a name is up to {LONGEST_NAME} bytes of UTF-8\n"),
            ));
        };
        self.0[(id % SHARDS) as usize]
            .get()?
            .execute("REPLACE INTO items VALUES (?, ?)", (id, name))?;
        Ok((StatusCode::NO_CONTENT, String::new()))
    }

    /// Asks every shard at once. The threads inherit the request's deadline.
    fn search(&self, word: &str) -> Result<Vec<u32>, Failure> {
        let search = |shard: &r2d2::Pool<SqliteConnectionManager>| -> Result<Vec<u32>, Failure> {
            let shard = shard.get()?;
            let mut query = shard.prepare_cached("SELECT id FROM items WHERE instr(name, ?)")?;
            let running = shard.get_interrupt_handle();
            let scan = || query.query_map([word], |row| row.get(0))?.collect::<Result<_, _>>();
            Ok(arachne::on_cancel(|| running.interrupt(), scan)?)
        };
        let mut ids = Vec::new();
        arachne::scope(|scope| {
            for thread in Vec::from_iter(self.0.iter().map(|shard| scope.spawn(|| search(shard)))) {
                ids.extend(thread.join().unwrap_or_else(|cause| std::panic::resume_unwind(cause))?);
            }
            Ok::<_, Failure>(())
        })?;
        ids.sort_unstable();
        Ok(ids)
    }

    fn handle(&self, request: Request<RequestBody>) -> Response<String> {
        let (status, text) = self.route(request).unwrap_or_else(|error| {
            tracing::error!(%error, "the request failed");
            (StatusCode::INTERNAL_SERVER_ERROR, String::new())
        });
        Response::builder().status(status).body(text).expect("it has only a status")
    }
}

fn main() -> Result<(), Failure> {
    tracing_subscriber::fmt().with_writer(io::stderr).init();
    let folder = tempfile::tempdir()?;
    let (catalog, stop) = (Arc::new(Catalog::open(folder.path())?), Signals::termination()?);
    let listener =
        TcpListener::bind(std::env::args().nth(1).as_deref().unwrap_or("127.0.0.1:8080"))?;
    println!("listening on http://{}", listener.local_addr()?);
    let service = blocking(move |request| catalog.handle(request)).timeout(Duration::from_secs(5));
    let serving =
        Server::new().serve(listener, service, async move { _ = stop.recv_async().await });
    Ok(arachne::run(|| arachne::wait(serving))?)
}
