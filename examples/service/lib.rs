//! An ordinary tokio service. Nothing here knows of Arachne.
//!
//! `cargo run --release -p arachne-service --bin on-arachne -- ADDRESS POSTGRES_URL REDIS_URL`
//!
//! | Path | Does |
//! |---|---|
//! | `/items/7` | Reads the item's name from PostgreSQL, and counts the view in Redis |
//! | `/block/10000` | Blocks for so many microseconds, as a synchronous library might |
//! | `/compute/10000` | Computes for that long |
//! | `/primes` | Counts primes in 200 tasks |

use std::error::Error;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Manager, Pool};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use tokio::signal::unix::{SignalKind, signal};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

const SCHEMA: &str = "CREATE TABLE IF NOT EXISTS items (id int PRIMARY KEY, name text NOT NULL);
    INSERT INTO items SELECT id, 'item ' || id FROM generate_series(1, 1000) id ON CONFLICT DO NOTHING";

#[derive(Clone)]
struct Stores {
    postgres: Pool,
    redis: MultiplexedConnection,
}

pub struct Service {
    pub address: String,
    pub router: Router,
}

impl Service {
    /// Connects to the databases that the command line names.
    pub async fn from_arguments() -> Result<Service> {
        let [address, postgres, redis] =
            <[_; 3]>::try_from(Vec::from_iter(std::env::args().skip(1)))
                .map_err(|_| "give three arguments: ADDRESS POSTGRES_URL REDIS_URL")?;
        let postgres = Pool::builder(Manager::new(postgres.parse()?, NoTls)).max_size(8).build()?;
        postgres.get().await?.batch_execute(SCHEMA).await?;
        let redis = redis::Client::open(redis)?.get_multiplexed_async_connection().await?;
        let router = Router::new()
            .route("/items/{id}", get(item))
            .route(
                "/block/{micros}",
                get(async |Path(it)| std::thread::sleep(Duration::from_micros(it))),
            )
            .route("/compute/{micros}", get(compute))
            .route("/primes", get(primes))
            .with_state(Stores { postgres, redis });
        Ok(Service { address, router })
    }

    /// Serves with axum's own server, until `SIGTERM`.
    pub async fn serve(self) -> Result<()> {
        let (listener, stop) = (tokio::net::TcpListener::bind(self.address).await?, termination()?);
        println!("listening on http://{}", listener.local_addr()?);
        Ok(axum::serve(listener, self.router).with_graceful_shutdown(stop).await?)
    }
}

pub fn termination() -> Result<impl Future<Output = ()> + Send + 'static> {
    let mut signals = signal(SignalKind::terminate())?;
    Ok(async move { _ = signals.recv().await })
}

type Answer = std::result::Result<String, (StatusCode, String)>;

fn failed(error: impl ToString) -> (StatusCode, String) {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

async fn item(State(mut stores): State<Stores>, Path(id): Path<i32>) -> Answer {
    let client = stores.postgres.get().await.map_err(failed)?;
    let query =
        client.prepare_cached("SELECT name FROM items WHERE id = $1").await.map_err(failed)?;
    let row = client.query_opt(&query, &[&id]).await.map_err(failed)?;
    drop(client);
    let row = row.ok_or_else(|| (StatusCode::NOT_FOUND, format!("there is no item {id}\n")))?;
    let views: u64 = stores.redis.incr(format!("views:{id}"), 1).await.map_err(failed)?;
    Ok(format!("{}: view {views}\n", row.get::<_, &str>(0)))
}

async fn compute(Path(micros): Path<u64>) {
    let (mut left, mut last) = (Duration::from_micros(micros), Instant::now());
    while !left.is_zero() {
        // A long step is time for which the thread had no CPU.
        let before = std::mem::replace(&mut last, Instant::now());
        left = left.saturating_sub((last - before).min(Duration::from_micros(1)));
    }
}

async fn primes() -> Answer {
    const SLICE: u32 = 10_000;
    let is_prime = |&it: &u32| it > 1 && (2..=it.isqrt()).all(|by| !it.is_multiple_of(by));
    let count =
        |at| tokio::spawn(async move { (at * SLICE..(at + 1) * SLICE).filter(is_prime).count() });
    let mut total = 0;
    for task in (0..200).map(count).collect::<Vec<_>>() {
        total += task.await.map_err(failed)?;
    }
    Ok(format!("{total}\n"))
}
