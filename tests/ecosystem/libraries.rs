//! tokio's libraries against real servers, with no wrapper.

use std::time::Duration;

use arachne::task::{self, JoinSet};
use axum::Router;
use axum::extract::WebSocketUpgrade;
use axum::routing::{any, get};
use deadpool_postgres::tokio_postgres::NoTls;
use deadpool_postgres::{Manager, Pool};
use futures::{SinkExt, StreamExt};
use redis::AsyncCommands;
use support::postgres::Postgres;
use support::redis::Redis;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use tower::{ServiceBuilder, ServiceExt};

use crate::http::Serving;

/// Makes 30 calls at once: from tasks, light threads and independent threads.
async fn from_everywhere<F>(call: impl Fn(i32) -> F) -> Vec<i32>
where
    F: Future<Output = i32> + Send + 'static,
{
    let mut calls: JoinSet<i32> = (0..10).map(&call).collect();
    for number in 10..30 {
        let (builder, call) = (arachne::Builder::new(), call(number));
        let builder = if number < 20 { builder } else { builder.independent() };
        let thread = builder.spawn(|| arachne::wait(call)).unwrap();
        calls.spawn(async { thread.await.unwrap() });
    }
    let mut results = calls.join_all().await;
    results.sort_unstable();
    results
}

#[arachne::test]
async fn redis_multiplexes_one_connection() {
    let server = Redis::start();
    let connection = redis::Client::open(server.url())
        .unwrap()
        .get_multiplexed_async_connection()
        .await
        .unwrap();
    let count = |_| {
        let mut connection = connection.clone();
        async move { connection.incr("count", 1).await.unwrap() }
    };
    assert_eq!(from_everywhere(count).await, Vec::from_iter(1..=30));
}

#[arachne::test]
async fn postgres_serves_a_pool() {
    let server = Postgres::start();
    let pool = Pool::builder(Manager::new(server.url().parse().unwrap(), NoTls)).max_size(3);
    let pool = pool
        .runtime(deadpool_postgres::Runtime::Tokio1)
        .wait_timeout(Some(support::PATIENCE))
        .build()
        .unwrap();
    let next = |number: i32| {
        let pool = pool.clone();
        async move {
            pool.get()
                .await
                .unwrap()
                .query_one("SELECT $1::int + 1", &[&number])
                .await
                .unwrap()
                .get(0)
        }
    };
    assert_eq!(from_everywhere(next).await, Vec::from_iter(1..=30));
}

#[arachne::test]
async fn reqwest_and_tonic_call_our_server() {
    let (_reporter, health) = tonic_health::server::health_reporter();
    let serving = Serving::start(
        Router::new().route("/", get(async |body: String| body)).fallback_service(health),
    );
    let url = format!("http://{}", serving.address);
    let http = reqwest::Client::builder().no_proxy().timeout(support::PATIENCE).build().unwrap();
    let grpc = tonic::transport::Endpoint::new(url.clone()).unwrap().connect().await.unwrap();
    let call = |number: i32| {
        let (request, mut grpc) =
            (http.get(&url).body(number.to_string()), HealthClient::new(grpc.clone()));
        async move {
            let health = grpc.check(HealthCheckRequest::default()).await.unwrap();
            assert_eq!(health.into_inner().status(), ServingStatus::Serving);
            request.send().await.unwrap().text().await.unwrap().parse().unwrap()
        }
    };
    assert_eq!(from_everywhere(call).await, Vec::from_iter(0..30));
}

#[arachne::test]
async fn a_websocket_echoes() {
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            while let Some(Ok(message)) = socket.recv().await {
                let _ = socket.send(arachne::spawn(|| message).await.unwrap()).await;
            }
        })
    };
    let serving = Serving::start(Router::new().route("/", any(echo)));
    let url = format!("ws://{}", serving.address);
    let call = |number: i32| {
        let connecting = tokio_tungstenite::connect_async(url.clone());
        async move {
            let (mut socket, _) = connecting.await.unwrap();
            socket.send(number.to_string().into()).await.unwrap();
            socket.next().await.unwrap().unwrap().to_text().unwrap().parse().unwrap()
        }
    };
    assert_eq!(from_everywhere(call).await, Vec::from_iter(0..30));
}

#[arachne::test]
async fn towers_timeout_fires() {
    let never = ServiceBuilder::new()
        .timeout(Duration::from_millis(5))
        .service_fn(|()| std::future::pending::<std::io::Result<()>>());
    let error = task::spawn(never.oneshot(())).await.unwrap().unwrap_err();
    assert!(error.is::<tower::timeout::error::Elapsed>());
}

#[arachne::test]
async fn mini_redis_runs_unchanged_and_answers_redis_cli() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port().to_string();
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = task::spawn(mini_redis::server::run(listener, stopped));
    let ask = async |words: &[&str]| {
        let mut cli = support::tools::command("redis-cli");
        cli.args(["-h", "127.0.0.1", "-p", &port]).args(words);
        String::from_utf8(arachne::process::output_async(cli).await.unwrap().stdout).unwrap()
    };
    assert_eq!(ask(&["set", "web", "silk"]).await, "OK\n");
    assert_eq!(ask(&["get", "web"]).await, "silk\n");
    assert_eq!(ask(&["set", "web", "gone", "px", "1"]).await, "OK\n");
    while ask(&["get", "web"]).await != "\n" {}
    drop(stop);
    server.await.unwrap().unwrap();
}

#[arachne::test(tokio = false)]
fn watch_broadcast_and_notify_need_no_tokio_runtime() {
    let (set, mut watched) = tokio::sync::watch::channel(0);
    let (announce, mut heard) = tokio::sync::broadcast::channel(1);
    let notify = std::sync::Arc::new(tokio::sync::Notify::new());
    let notified = notify.clone();
    task::spawn(async move {
        notified.notified().await;
        set.send(7).unwrap();
    });
    arachne::spawn(move || announce.send(*arachne::wait(watched.wait_for(|&it| it > 0)).unwrap()));
    notify.notify_one();
    assert_eq!(arachne::wait(heard.recv()), Ok(7));
    assert!(tokio::runtime::Handle::try_current().is_err());
}
